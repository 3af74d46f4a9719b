"""No command destroys a user's file, and each can be run twice."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bmdp_fast.cli import main

SIMULATE = "simulate --contexts 20 --episodes 30 --length 5"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command):
    return main(command.split())


@pytest.mark.parametrize(
    "command",
    [
        "decode logs -o logs/mine.csv",
        "plan logs --save logs/../logs/mine.csv",
        "decode link.csv -o logs/mine.csv",
        "complete other.csv --action-features logs/mine.csv --outliers link.csv",
        "simulate -o logs/mine.csv --truth link.csv",
    ],
)
def test_no_input_is_replaced(command, capsys):
    Path("logs").mkdir()
    Path("logs/mine.csv").write_text("mine")
    os.symlink("logs/mine.csv", "link.csv")
    assert run(command) == 1
    assert "would replace" in capsys.readouterr().err
    assert Path("logs/mine.csv").read_text() == "mine"


def test_only_a_command_s_own_default_output_is_replaced(capsys):
    assert run(SIMULATE) == run(SIMULATE + " --seed 1") == 0
    edited = Path("episodes.csv").read_text() + "99,0,1,,\n"
    Path("episodes.csv").write_text(edited)
    assert run(SIMULATE) == 1
    assert "--output episodes.csv" in capsys.readouterr().err
    assert Path("episodes.csv").read_text() == edited
    assert run(SIMULATE + " -o episodes.csv") == run(SIMULATE) == 0


def test_a_result_in_the_log_s_folder_is_not_read_as_a_log():
    assert run(SIMULATE) == run("decode . --no-check --states 2") == 0
    labels = Path("labels.csv").read_text()
    assert run("decode . --no-check --states 2") == 0
    assert Path("labels.csv").read_text() == labels


def test_the_labels_of_vectors_name_their_rows():
    rng = np.random.default_rng(0)
    state = (rng.random(400) < 0.1).cumsum() % 2
    log = pd.DataFrame({"session": np.repeat(["west", "east"], 200), "step": np.arange(400) + 7})
    log[["u", "v"]] = state[:, None] + rng.normal(0, 0.05, (400, 2))
    log = log.assign(truth=state).drop(50).sample(frac=1, random_state=0)
    log.drop(columns="truth").to_csv("log.csv", index=False)
    assert run("decode log.csv --vectors --gaps split --no-check --states 2") == 0
    labels = pd.read_csv("labels.csv")
    assert labels["line"].tolist() == list(range(2, 401))
    np.testing.assert_array_equal(labels[["episode", "step"]], log[["session", "step"]])
    assert np.mean(labels["state"].to_numpy() == log["truth"].to_numpy()) in (0, 1)
