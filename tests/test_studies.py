"""Each study runs for a few steps and resumes, if its packages are there."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
STUDIES = ROOT / "examples" / "studies"
SMALL = "--steps 200 --width 8 --episodes 1 --seeds 1"
SB3 = "stable_baselines3"

# Other people's environments and agents warn of their own affairs, and a hundred steps are too few
# for the encoder to find anything.
pytestmark = pytest.mark.filterwarnings(
    "ignore::bmdp_fast.NoStructureWarning",
    "ignore:::(gym|d3rlpy|metaworld|mini|pygame|glfw|pkg_resources|ale_py|mujoco|torch).*",
)


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(STUDIES)
    yield importlib.import_module
    for script in STUDIES.glob("*.py"):
        sys.modules.pop(script.stem, None)


@pytest.mark.parametrize(
    ("study", "packages", "options", "n_methods"),
    [
        ("control", [SB3], "--env Pendulum-v1 --reveal 0.5", 5),
        ("games", [SB3], "--withheld CartPole-v1 --sparse FrozenLake-v1 --reveal 0.5", 10),
        ("games", [SB3, "minatar", "minigrid"], "--methods PAMC --reveal 0.2", 1),
        ("many_tasks", [SB3, "metaworld"], "--tasks reach-v3 push-v3 --reveal 0.25", 6),
        ("offline", ["d3rlpy", "gymnasium_robotics"], "--steps 6 --log-size 300 --reveal 0.2", 5),
        ("preferences", [SB3], "--pairs 40 --log-size 400", 5),
    ],
    ids=["control", "games", "real games", "many_tasks", "offline", "preferences"],
)
def test_a_study_runs_and_resumes(study, packages, options, n_methods, load, tmp_path):
    for package in packages:
        pytest.importorskip(package)
    arguments = [*SMALL.split(), *options.split(), "--out", str(tmp_path)]
    load(study).main(arguments)
    table = pd.read_csv(tmp_path / f"{study}.csv")
    assert table["method"].nunique() == n_methods
    assert np.isfinite(table["score"]).all()
    if study in ("control", "many_tasks", "offline"):
        r2 = table.groupby("method")["r2"].mean()
        assert r2.drop(["random actions", "full rewards", "zeros"]).min() > r2["zeros"]
    load(study).main(arguments)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / f"{study}.csv"), table)


def test_the_margin_is_that_of_a_t_interval(load):
    trials = pd.DataFrame({"method": "PAMC", "score": [1.0, 2.0, 3.0]})
    row = load("common").summary(trials).loc["PAMC"]
    assert (row["score"], row["margin"]) == pytest.approx((2, 4.303 / 3**0.5), abs=1e-3)
