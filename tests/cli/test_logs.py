"""The options for reading a log reach the readers."""

import argparse
import os
import subprocess
import sys

import pytest

import bmdp_fast as bf
from bmdp_fast.cli.logs import add_log_arguments, read_log, read_log_counts


@pytest.fixture
def parse(tmp_path):
    def parse(text, *options):
        (tmp_path / "log.csv").write_text(text)
        parser = argparse.ArgumentParser()
        add_log_arguments(parser)
        return parser.parse_args([str(tmp_path / "log.csv"), *options])

    return parse


def test_options(parse):
    text = "visit,t,page,action\n1,0,5,a\n1,1,6,a\n1,3,5,a\n1,4,7,\n"
    options = "--column episode=visit --column context=page --column action= --gaps split"
    episodes, _ = read_log(parse(text, *options.split(), "--terminal", "7"))
    assert (episodes.lengths.tolist(), episodes.actions) == ([2, 2], None)
    assert episodes.terminal_contexts.tolist() == [7]
    lagged, _ = read_log(parse("1,2,3\n", "--layout", "lines", "--lag", "2"))
    assert lagged.lengths.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("episode,context,reward\n0,a,junk\n0,b,1\n", bf.Episodes),
        ("episode,state,next_state\n0,a,b\n", bf.Episodes),
        ("1\n2\n", bf.Episodes),
        ("state,next_state\na,b\n", bf.TransitionCounts),
        ("state,next_state,count\na,b,1\n", bf.TransitionCounts),
        (",a,b\na,0,1\nb,0,0\n", bf.TransitionCounts),
    ],
)
def test_episodes_where_the_file_has_them(parse, text, kind):
    log = read_log_counts(parse(text))[0]
    assert isinstance(log, kind)
    assert log.n_transitions == 1


def test_endings_can_be_declared(parse):
    text = "episode,context,action,reward\n0,a,x,0\n0,b,y,2\n"
    assert read_log(parse(text, "--terminated"))[0].rewards.tolist() == [0, 2]
    assert read_log(parse(text, "--layout", "bandit"))[0].lengths.tolist() == [2, 2]


def test_markers_can_be_declared(parse):
    text = "episode,context,action,reward\n0,2,1,-999\n0,3,NA,0\n0,2,1,0\n0,-1,,\n"
    log, _ = read_log(parse(text, "--missing", "NA", "-1", "reward=-999"))
    assert (log.lengths.tolist(), str(log.rewards)) == ([2, 1], "[nan]")
    assert read_log(parse(text, "--missing"))[0].context_ids.tolist() == [-1, 2, 3]


def test_names_and_encoding(parse, tmp_path):
    args = parse("", "--names", "episode, context", "--encoding", "cp1251")
    (tmp_path / "log.csv").write_text("1,дом\n1,поиск\n", encoding="cp1251")
    assert read_log_counts(args)[0].context_ids.tolist() == ["дом", "поиск"]


def test_a_large_log_is_counted_in_chunks(parse, monkeypatch):
    monkeypatch.setattr("bmdp_fast.cli.logs.LARGE_LOG_BYTES", 10)
    assert isinstance(read_log_counts(parse("episode,context\n0,a\n0,b\n"))[0], bf.TransitionCounts)


def test_a_pipe_is_read_once(parse):
    args = parse("")
    reader, writer = os.pipe()
    os.write(writer, b"episode,context\n0,a\n0,b\n")
    os.close(writer)
    args.log = f"/dev/fd/{reader}"
    assert read_log_counts(args)[0].n_transitions == 1
    os.close(reader)


def test_a_column_needs_its_role(parse, capsys):
    with pytest.raises(SystemExit):
        parse("", "--column", "word")
    assert "ROLE=NAME" in capsys.readouterr().err


def test_importing_it_loads_no_numerical_library():
    code = "import sys, bmdp_fast.cli.logs; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
