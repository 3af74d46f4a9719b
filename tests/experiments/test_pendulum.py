import pytest

from bmdp_fast.experiments import pendulum


def test_every_method_trains_and_is_reported(capsys):
    pytest.importorskip("stable_baselines3")
    pendulum.main(["--steps", "120", "--seeds", "1"])
    lines = capsys.readouterr().out.splitlines()[-4:]
    for method, line in zip(pendulum.METHODS, lines, strict=True):
        assert line.startswith(method)
        assert -2000 < float(line.split()[-2]) < 0
