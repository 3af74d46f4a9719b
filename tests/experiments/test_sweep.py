import os
import re
import signal
import subprocess
import sys
from functools import partial

import joblib
import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf


@pytest.fixture
def trial():
    # Defined here so that it is pickled by value: workers cannot import this module.
    def trial(size, random_state, fatal=None, marker=None):
        if size == fatal and not (marker and marker.exists()):
            if marker:
                marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"draw": np.random.default_rng(random_state).random() / size}

    return trial


def run(function, sizes=(1, 2, 3), **options):
    options = {"repeats": 2, "random_state": 0} | options
    return bf.sweep(function, {"size": sizes}, **options).drop(columns="seconds")


def test_a_trials_seed_depends_on_the_trial_alone(trial):
    table = run(trial)
    assert table.columns.tolist() == ["size", "repeat", "random_state", "draw", "error_message"]
    assert table.random_state.is_unique
    wider = run(trial, np.array([9, 3, 2, 1]), repeats=3)
    assert len(table.merge(wider)) == 6
    assert len(table.merge(run(trial, random_state=1))) == 0


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_backends_agree(trial, backend):
    with joblib.parallel_config(backend, n_jobs=2):
        pd.testing.assert_frame_equal(run(trial), run(trial, n_jobs=1))


def test_numbers_rows_and_lists_of_grids():
    grid = [{"a": [1]}, {"a": [2], "b": ["x", "y"]}]
    assert bf.sweep(lambda a, random_state, b="": a * len(b), grid).value.tolist() == [0, 2, 2]
    table = bf.sweep(lambda a, random_state: [{"k": k} for k in range(a)], {"a": [1, 2]})
    assert table[["a", "k"]].to_numpy().tolist() == [[1, 0], [2, 0], [2, 1]]


def test_a_failure_is_recorded_and_not_tried_again(tmp_path, capsys):
    calls = []

    def fragile(size, random_state):
        calls.append(size)
        return 1 / size

    for _ in range(2):
        with pytest.warns(UserWarning, match="1 of 2 trials failed"):
            table = run(fragile, [0, 1], repeats=1, journal=tmp_path / "journal", progress=True)
        assert table.error_message[0].startswith("ZeroDivisionError")
        assert table.value[1] == 1
    assert calls == [0, 1]
    assert "2/2" in capsys.readouterr().err


KILLED = """
import os, sys, bmdp_fast as bf
def trial(size, random_state):
    return os.kill(os.getpid(), 9) if size == 3 else 0
bf.sweep(trial, {"size": [1, 2, 3, 4]}, journal=sys.argv[1])
"""


def test_a_killed_sweep_resumes_and_reruns_nothing(tmp_path):
    journal = tmp_path / "journal"
    assert subprocess.run([sys.executable, "-c", KILLED, journal]).returncode == -9
    journal.write_bytes(journal.read_bytes() + b'{"key": "[[[\\"si')

    def trial(size, random_state):
        return size

    for _ in range(2):
        assert bf.sweep(trial, {"size": [1, 2, 3, 4]}, journal=journal).value.tolist() == [
            0,
            0,
            3,
            4,
        ]


def test_a_journal_of_format_1_resumes(tmp_path):
    (tmp_path / "journal").write_text(
        '{"bmdp_fast_sweep": 1, "function": "<lambda>", "seed": 5}\n'
        '{"key": "[[[\\"a\\", 1]], 0]", "rows": [{"value": 7}], "seconds": 1, '
        '"error_message": null}\n'
    )
    table = bf.sweep(
        lambda a, random_state: random_state, {"a": [1, 2]}, journal=tmp_path / "journal"
    )
    assert table.value.tolist() == [7, 2077379330]


def test_someone_elses_file_is_left_alone(trial, tmp_path):
    journal, other = tmp_path / "journal", tmp_path / "notes"
    run(trial, journal=journal)
    with pytest.raises(ValueError, match="another function or random_state"):
        run(trial, journal=journal, random_state=1)
    for text in ("precious", "precious\nnotes"):
        other.write_text(text)
        with pytest.raises(ValueError, match="not part of a sweep's journal"):
            run(trial, journal=other)
        assert other.read_text() == text


def test_a_trial_that_kills_its_process_is_recorded(trial):
    with pytest.warns(UserWarning, match="A worker died|1 of 3 trials failed"):
        table = run(partial(trial, fatal=2), repeats=1, n_jobs=2)
    assert table.error_message.notna().tolist() == [False, True, False]


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
def test_a_dask_cluster_survives_a_killed_worker(trial, tmp_path):
    from distributed import Client

    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    function = partial(trial, fatal=2, marker=tmp_path / "killed")
    with Client(n_workers=2, threads_per_worker=1, **options), joblib.parallel_config("dask"):
        table = run(function, repeats=4, journal=tmp_path / "journal")
    assert (tmp_path / "killed").exists()
    pd.testing.assert_frame_equal(table, run(trial, repeats=4))
    assert len((tmp_path / "journal").read_text().splitlines()) == 13


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"size": 3}, "list of values"),
        ({"size": "abc"}, "list of values"),
        ({"size": [object()]}, "Pass a name"),
        ({"repeat": [1]}, "Rename"),
        ([1, 2], "dict of lists"),
    ],
)
def test_bad_grids_are_named(trial, grid, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bf.sweep(trial, grid)


def test_a_journal_knows_what_is_bound_to_the_function(trial, tmp_path):
    run(partial(trial, fatal=8), journal=tmp_path / "journal")
    with pytest.raises(ValueError, match="another function"):
        run(partial(trial, fatal=9), journal=tmp_path / "journal")


def total(k, random_state, data):
    return float(np.sum(data))


@pytest.mark.parametrize("kind", [np.array, pd.Series])
def test_a_journal_knows_the_data_bound_to_its_function(tmp_path, kind):
    def run(values):
        function = partial(total, data=kind(values))
        return bf.sweep(function, {"k": [1]}, journal=tmp_path / "j.jsonl", random_state=0)

    assert run([1, 2]).equals(run([1, 2]))  # The seconds are equal too, so it ran once.
    with pytest.raises(ValueError, match="other bound data"):
        run([1, 3])


def test_a_journal_that_names_only_the_types_of_bound_data_resumes(tmp_path):
    def total(data, size, random_state):
        return data[:size].sum()

    path, function = tmp_path / "journal.jsonl", partial(total, np.arange(5))
    bf.sweep(function, {"size": [3]}, journal=path, random_state=0)
    path.write_text(re.sub(r"ndarray \w+", "ndarray", path.read_text()).replace("3}]", "7}]"))
    with pytest.warns(UserWarning, match="taken on trust"):
        assert bf.sweep(function, {"size": [3]}, journal=path, random_state=0).value.tolist() == [7]
