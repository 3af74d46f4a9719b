import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast.cli import main

rng = np.random.default_rng(0)
PHI = rng.normal(size=(41, 2))
TRUE = PHI @ rng.normal(size=(2, 15))


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(1)
    rows, columns = np.indices((40, 15)).reshape(2, -1)
    rewards = TRUE[:40].ravel() + 0.05 * rng.normal(size=600)
    rewards[rng.random(600) < 0.4] = np.nan
    rewards[0] = 99
    frame = pd.DataFrame({"context": [f"c{row:02}" for row in rows], "arm": columns})
    frame = frame.assign(reward=rewards, propensity=0.6)
    frame.to_csv("table.csv", index=False)
    return frame


def complete(*arguments):
    return main(["complete", "table.csv", "--column", "action=arm", *arguments])


def test_completes_the_whole_table(table, capsys):
    assert complete("--audit", "--outliers", "wild.csv", "--save", "fit.bmdp") == 0
    out = capsys.readouterr().out
    assert "Rank: 2" in out
    assert "held-out coverage" in out
    found = pd.read_csv("completed.csv")
    np.testing.assert_allclose(found["reward"], TRUE[:40].ravel(), atol=0.3)
    assert (found["low"] < found["high"]).all()
    assert pd.read_csv("wild.csv")["reward"][0] == 99
    np.testing.assert_allclose(bf.load("fit.bmdp").predict(found), found["reward"])


def test_options(table, capsys):
    options = "--rank", "1", "--weight-power", "0.5", "--no-intervals", "--unrevealed"
    assert complete(*options, "-o", "out.csv") == 0
    out, found = capsys.readouterr().out, pd.read_csv("out.csv")
    assert "Rank: 1" in out
    assert "power: 0.5" in out
    assert (len(found), "low" in found) == (table["reward"].isna().sum(), False)


def test_features_add_a_context(table):
    pd.DataFrame(PHI, index=[f"c{row:02}" for row in range(41)]).to_csv("phi.csv", index_label="id")
    assert complete("--context-features", "phi.csv", "--no-intervals") == 0
    np.testing.assert_allclose(pd.read_csv("completed.csv")["reward"][-15:], TRUE[40], atol=0.15)


def test_plot(table, tmp_path):
    pytest.importorskip("matplotlib")
    assert complete("--plot", "report.png") == 0
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "table.csv"], "would replace the table"),
        (["--coverage", "90"], "--coverage"),
        (["--rank", "99"], "above the shape"),
    ],
)
def test_errors_take_one_line(table, capsys, arguments, message):
    assert complete(*arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
