import re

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
    assert "coverage of the intervals" in out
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
    assert "propensity ** -0.5" in out
    assert (len(found), "low" in found) == (table["reward"].isna().sum(), False)


def test_features_add_a_context(table):
    pd.DataFrame(PHI, index=[f"c{row:02}" for row in range(41)]).to_csv("phi.csv", index_label="id")
    assert complete("--context-features", "phi.csv", "--no-intervals") == 0
    np.testing.assert_allclose(pd.read_csv("completed.csv")["reward"][-15:], TRUE[40], atol=0.15)


def test_text_features(table):
    kinds = np.where(PHI[:, 0] > 0, "warm|dry", "cold|dry")
    pd.DataFrame({"id": [f"c{row:02}" for row in range(41)], "kind": kinds}).to_csv(
        "phi.csv", index=False
    )
    assert complete("--context-features", "phi.csv", "--no-intervals", "--save", "fit.bmdp") == 0
    found = pd.read_csv("completed.csv")
    assert np.corrcoef(found["reward"][-15:], TRUE[kinds == kinds[40]].mean(axis=0))[0, 1] > 0.9
    np.testing.assert_allclose(bf.load("fit.bmdp").predict(found), found["reward"])


@pytest.mark.parametrize("more", [[], ["--unobserved"]])
def test_top_lists_the_head_of_each_context(table, more):
    assert (
        complete("--no-intervals", *more)
        == complete("--no-intervals", "--top", "2", "-o", "top.csv", *more)
        == 0
    )
    whole, top = pd.read_csv("completed.csv"), pd.read_csv("top.csv")
    assert whole["count"].any() != bool(more)
    best = whole.sort_values(["context", "reward"], ascending=[True, False]).groupby("context")
    pd.testing.assert_frame_equal(top.drop(columns="rank"), best.head(2).reset_index(drop=True))


def test_a_large_output_is_announced_and_too_large_a_one_refused_before_the_fit(
    table, capsys, monkeypatch, tmp_path
):
    monkeypatch.setattr("bmdp_fast.cli.complete.MANY_ROWS", 600)
    monkeypatch.setattr("bmdp_fast.cli.complete.MEGABYTE", 1)
    assert complete() == 0
    said = re.search(r"The output will have 600 rows, about ([\d,]+) MB", capsys.readouterr().out)
    size = (tmp_path / "completed.csv").stat().st_size
    assert int(said[1].replace(",", "")) == pytest.approx(size, rel=0.15)
    monkeypatch.setattr("bmdp_fast.completion.pairs.MAX_PAIRS", 599)
    monkeypatch.delattr(bf.RewardCompleter, "fit")
    assert complete() == 1
    assert "(--top)" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "n_warnings"), [("action_prob", 0), ("propensity_score", 1)])
def test_a_bandit_log_has_probabilities_of_actions(table, capsys, name, n_warnings):
    log = pd.concat([table.drop(columns="propensity").dropna()] * 3).assign(**{name: 1 / 15})
    log.to_csv("table.csv", index=False)
    assert complete("--audit") == 0
    out, errors = capsys.readouterr()
    assert "Overlap is poor" not in out
    assert errors.count("read as probabilities of actions") == n_warnings


def test_plot(table, tmp_path):
    pytest.importorskip("matplotlib")
    assert complete("--plot", "report.png") == 0
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "table.csv"], "would replace the table"),
        (["--coverage", "90"], "--coverage"),
        (["--top", "0"], "--top"),
        (["--rank", "99"], "above the shape"),
    ],
)
def test_errors_take_one_line(table, capsys, arguments, message):
    assert complete(*arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
