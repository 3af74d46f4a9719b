import re
from pathlib import Path

import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast.cli import main


def run(command):
    return main(command.split())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("simulate --contexts 90 --states 3 --episodes 300 --truth truth.csv") == 0
    return tmp_path


@pytest.mark.parametrize("options", ["", "--states 3 --method spectral --jobs 2"])
def test_a_simulated_log_is_decoded(capsys, options):
    assert run(f"decode episodes.csv {options}") == 0
    truth, labels = pd.read_csv("truth.csv"), pd.read_csv("labels.csv")
    assert bf.misclassification_rate(truth.state, labels.state) == 0
    printed = capsys.readouterr().out
    assert "States: 3" in printed
    assert "table backing off to blocks" in printed


def test_features_label_an_id_that_is_not_in_the_log(capsys):
    truth = pd.read_csv("truth.csv")
    table = pd.DataFrame({"id": range(91), "colour": [*truth.state, truth.state[0]]})
    table.assign(colour="c" + table.colour.astype(str)).to_csv("features.csv", index=False)
    assert run("decode episodes.csv --context-features features.csv") == 0
    labels = pd.read_csv("labels.csv")
    assert labels["name"][90] == labels["name"][0] == f"colour=c{truth.state[0]}"
    assert run("decode episodes.csv --context-features features.csv --scheduler unused") == 1
    assert "--context-features needs the log in one process" in capsys.readouterr().err


def test_results_can_be_stored_and_drawn(folder):
    assert run("decode episodes.csv -o out.tsv --save decoder.bmdp --plot out.png") == 0
    assert bf.load("decoder.bmdp").labels_.tolist() == pd.read_table("out.tsv").state.tolist()
    assert (folder / "out.png").read_bytes().startswith(b"\x89PNG")


def test_the_simulated_log_serves_every_command(capsys):
    assert run("complete episodes.csv --no-robust") == run("plan episodes.csv") == 0
    assert "policy does better" in capsys.readouterr().out
    assert len(pd.read_csv("completed.csv")) == 3 * len(pd.read_csv("policy.csv")) == 270


def test_it_says_once_which_columns_it_took(folder, capsys):
    rows = [f"1,2024-03-0{9 - day},{day},{day % 2},x" for day in range(9)]
    (folder / "web.csv").write_text("\n".join(["session,created_at,time,state,page", *rows]))
    assert run("decode web.csv --states 1 --no-check") == 0
    line = "Columns: episode=session, step=created_at, context=state. Ignored: time, page."
    assert capsys.readouterr().out.count(line) == 1


def test_a_tiny_log_gets_a_warning_on_one_line(folder, capsys):
    (folder / "tiny.csv").write_text("episode,context\n0,a\n0,b\n")
    assert run("decode tiny.csv") == 0
    printed = capsys.readouterr()
    assert printed.err.startswith("bmdp-fast: warning: Found no latent structure")
    assert printed.err.count("\n") == 1
    assert "No model check" in printed.out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("decode missing.csv", "missing.csv"),
        ("decode episodes.csv --states 500", "only 90 contexts"),
        ("decode episodes.csv --terminal 999", "999"),
        ("decode episodes.csv --column context=word", "word"),
        ("decode episodes.csv -o episodes.csv", "would replace the log"),
        ("decode episodes.csv --save episodes.csv", "would replace the log"),
        ("decode episodes.csv --save labels.csv", "would replace the --output"),
        ("decode episodes.csv --plot states.foo", "End its name in"),
        ("simulate --reveal 10", "--reveal"),
        ("decode episodes.csv -o nowhere/labels.csv", "nowhere"),
        ("simulate --model symmetric --states 4", "does not apply"),
        ("simulate --episodes 0", "at least 1"),
    ],
)
def test_bad_input_gets_one_line_and_a_failing_status(capsys, command, message):
    assert run(command) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("labels.csv").exists()


def test_a_bad_flag_gets_one_line_too(capsys):
    with pytest.raises(SystemExit, match="2"):
        run("decode episodes.csv --states some")
    assert capsys.readouterr().err.count("\n") == 1


def test_many_states_are_summarised_and_the_cap_is_named(capsys):
    assert run("simulate --contexts 200 --states 20 --episodes 4000 -o many.csv") == 0
    assert run("decode many.csv --max-states 16") == 0
    printed, labels = capsys.readouterr(), pd.read_csv("labels.csv")
    assert "stopped at 16 states" in printed.err
    assert "Merged into 8 states" in printed.out
    assert len(re.findall(r"(?m)^ +\d+  \d[\d, ]* +\d+ +[\d.]+%", printed.out)) == 8
    assert (labels.state.nunique(), labels.group.nunique()) == (16, 8)
    assert labels.groupby("state").group.nunique().max() == 1


@pytest.mark.parametrize(("choice", "modelled"), [("auto", True), ("no", False)])
def test_lingering_is_reported(capsys, choice, modelled):
    steps = pd.read_csv("episodes.csv")[["episode", "context"]]
    steps.loc[steps.index.repeat(2)].to_csv("slow.csv", index=False)
    assert run(f"decode slow.csv --lingering {choice} --max-states 4") == 0
    printed = capsys.readouterr().out
    assert ("Contexts linger: 5" in printed) == modelled
    assert ("--lingering yes" in printed) != modelled
