import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast.cli import main

MODEL = bf.generators.symmetric_mdp(60, random_state=0)


@pytest.fixture(autouse=True)
def _log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = MODEL.simulate(400, 21, random_state=0)
    log.with_rewards(MODEL.decoding[log.transitions()[0]]).to_frame().to_csv("log.csv", index=False)


def test_it_writes_the_policy_and_prints_the_report(capsys, tmp_path):
    assert main(["plan", "log.csv", "--plot", "plan.png"]) == 0
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    assert np.array_equal(pd.read_csv("policy.csv").action, 1 - MODEL.decoding)
    assert "gain over the logged behaviour" in capsys.readouterr().out


def test_options_and_a_stored_result(capsys):
    options = "--states 2 --horizon 3 --discount 0.5 --test-size 0 -o out.csv --save result.bmdp"
    assert main(["plan", "log.csv", *options.split()]) == 0
    report, stored = capsys.readouterr().out, bf.load("result.bmdp")
    assert "horizon 3, discount 0.5" in report
    assert "not been checked" in report
    assert str(stored) in report
    assert pd.read_csv("out.csv").action.tolist() == stored.to_frame().action.tolist()


def test_the_blocks_alone_keep_episodes_back(capsys):
    assert main(["plan", "log.csv", "--model", "block", "--pessimism", "0"]) == 0
    assert "1,600 held out" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [(["-o", "log.csv"], "would replace the log"), (["--column", "reward="], "reveals no reward")],
)
def test_mistakes_get_one_line(options, message, capsys):
    assert main(["plan", "log.csv", *options]) == 1
    assert message in capsys.readouterr().err


def test_the_actions_on_features_join_to_the_rows_of_the_file():
    rng, rows = np.random.default_rng(0), np.arange(200)
    log = pd.DataFrame({"episode": rows // 4, "step": rows % 4 + 1, "age": rng.normal(size=200)})
    log = log.assign(action=rng.integers(2, size=200), reward=log.age, terminal=log.step == 4)
    (log := log.sample(frac=1, random_state=0)).to_csv("steps.csv", index=False)
    main(["plan", "steps.csv", "--vectors", "--test-size", "0"])
    written = pd.read_csv("policy.csv")[["episode", "step", "logged"]]
    assert written.to_numpy().tolist() == log[["episode", "step", "action"]].to_numpy().tolist()
