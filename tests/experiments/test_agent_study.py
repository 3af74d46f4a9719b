import pandas as pd
import pytest

from bmdp_fast.experiments import agent_study
from bmdp_fast.experiments.planning_agent import TaskSize, steps_to_target

SIZE = TaskSize(60, 15, max_steps=40_000, drift_at=8000)


def test_completion_is_faster_than_averages_on_low_rank_rewards():
    tabular = steps_to_target("rank 3", "tabular", 0, SIZE, optimism=4, prior=0.1)
    assert 2 * steps_to_target("rank 3", "pamc", 0, SIZE, optimism=8) < tabular < SIZE.max_steps
    assert steps_to_target("low overlap", "tabular", 0, SIZE, optimism=4, prior=0.1) > 2 * tabular
    assert steps_to_target("rank 3", "tabular", 0, SIZE, optimism=0, prior=0.1) == SIZE.max_steps


def test_drift_detection_pays():
    watchful, blind = (
        steps_to_target("drift", "pamc", 0, SIZE, optimism=8, detect_drift=on)
        for on in (True, False)
    )
    assert 1.5 * watchful < blind


def test_every_ablation_runs():
    for task, ablations in agent_study.ABLATIONS.items():
        for options in ablations.values():
            size = TaskSize(60, 15, max_steps=300, drift_at=250)
            steps = steps_to_target(task, "pamc", 0, size, optimism=4, **options)
            assert steps == (1200 if task == "low overlap" else 300)


def test_the_command(tmp_path, capsys, monkeypatch):
    grids = {"tabular": {"optimism": [0, 4], "prior": [0.1]}, "pamc": {"optimism": [4]}}
    monkeypatch.setattr(agent_study, "GRIDS", grids)
    arguments = "--task spikes --seeds 2 --tuning-seeds 1 --contexts 15 --actions 5 --no-ablations"
    agent_study.main([*arguments.split(), "-o", str(tmp_path / "study.csv")])
    (row,) = pd.read_csv(tmp_path / "study.csv").itertuples()
    assert row.speed_up == pytest.approx(row.tabular_steps / row.steps, rel=0.01)
    assert row.low < row.speed_up < row.high
    assert "speed_up" in capsys.readouterr().out
