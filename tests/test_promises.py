"""What every part of the package promises to the program that embeds it."""

import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import bmdp_fast as bf
from bmdp_fast._support.extras import require
from bmdp_fast._support.threads import single_threaded

PACKAGE = Path(bf.__file__).parent
MODEL = bf.generators.dirichlet_mdp(300, 5, 3, zipf=0.7, random_state=0)
LOG = MODEL.simulate(150, 21, random_state=0)
REWARDS = np.random.default_rng(0).random((5, 3))[MODEL.decoding]
CELLS = np.column_stack(LOG.transitions()[:2])
SEEN = REWARDS[tuple(CELLS.T)] + np.random.default_rng(0).normal(0, 0.1, len(CELLS))

JOBS = {
    "simulate": lambda **given: MODEL.simulate(9000, 40, **given).contexts,
    "decode": lambda **given: bf.LatentStateDecoder(5, **given).fit(LOG).posteriors_,
    "select": lambda **given: bf.LatentStateDecoder(**given).fit(LOG).posteriors_,
    "complete": lambda **given: bf.RewardCompleter(**given).fit(CELLS, SEEN).predict(CELLS),
}


def python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", JOBS)
def test_one_seed_gives_one_result_on_any_threads_and_leaves_no_trace(name, capfd):
    job = JOBS[name]
    wanted = job(random_state=0)
    before = np.random.get_state()[1].tolist(), threadpool_info(), np.geterr(), [*warnings.filters]  # noqa: NPY002
    n_threads = threading.active_count()
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(lambda n_jobs: job(random_state=0, n_jobs=n_jobs), [1, 2, 3]):
            np.testing.assert_array_equal(found, wanted)
    after = np.random.get_state()[1].tolist(), threadpool_info(), np.geterr(), [*warnings.filters]  # noqa: NPY002
    assert after == before
    assert threading.active_count() <= n_threads
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState])
def test_generators_of_both_kinds_are_seeds(name, kind):
    np.testing.assert_array_equal(
        JOBS[name](random_state=kind(1)), JOBS[name](random_state=kind(1))
    )


@pytest.mark.parametrize("method", ["auto", "spectral"])
def test_threads_that_share_a_large_climb_change_nothing(monkeypatch, method):
    for module in ("graphs.graph", "decoder"):
        monkeypatch.setattr(f"bmdp_fast.decoding.{module}.THREADED_EDGES", 1)
    log = bf.generators.dirichlet_mdp(20_000, 3, 2, random_state=0).simulate(
        30_000, 21, random_state=0
    )
    one, two = (
        bf.LatentStateDecoder(3, method=method, random_state=0, n_jobs=n).fit(log) for n in (1, 2)
    )
    np.testing.assert_array_equal(one.posteriors_, two.posteriors_)


@pytest.mark.parametrize("method", ["auto", "spectral"])
def test_a_small_fit_starts_no_thread(monkeypatch, method):
    log = MODEL.simulate(10_000, 21, random_state=0)
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("A thread was started."))
    assert bf.LatentStateDecoder(5, method=method, random_state=0, n_jobs=4).fit(log).has_structure_


@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_episodes_changes_nothing(seed):
    shuffled = LOG[np.random.default_rng(seed).permutation(len(LOG))]
    one, two = (bf.LatentStateDecoder(5, random_state=seed).fit(log) for log in (LOG, shuffled))
    np.testing.assert_array_equal(one.posteriors_, two.posteriors_)
    assert str(one.check(LOG)) == str(two.check(shuffled))


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_workers_give_the_parents_result(start):
    decoder = bf.LatentStateDecoder(5, random_state=0, n_jobs=2).fit(LOG)
    completer = bf.RewardCompleter(random_state=0, n_jobs=2).fit(CELLS, SEEN)
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        decoded = pool.submit(decoder.fit, LOG).result(timeout=300)
        completed = pool.submit(completer.fit, CELLS, SEEN).result(timeout=300)
    np.testing.assert_array_equal(decoded.posteriors_, decoder.posteriors_)
    np.testing.assert_array_equal(completed.predict(CELLS), completer.predict(CELLS))


def test_blas_stays_on_one_thread_until_the_last_caller_leaves():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        outside, first, second = threads(), single_threaded(), single_threaded()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == outside


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_ctrl_c_stops_a_search_that_would_take_hours(n_jobs, request):
    # Python discards an interrupt that lands in a collector's callback, and Hypothesis adds one.
    gc.disable()
    request.addfinalizer(gc.enable)
    noise = bf.generators.dirichlet_mdp(5000, 1, 3).simulate(2000, 21, random_state=0)
    decoder, running = (
        bf.LatentStateDecoder(12, effort=1000, n_jobs=n_jobs),
        set(threading.enumerate()),
    )
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        decoder.fit(noise)
    timer.join()
    signal.signal(signal.SIGINT, handler)
    assert set(threading.enumerate()) <= running
    assert not hasattr(decoder, "labels_")


def test_it_runs_where_no_cache_can_be_written(tmp_path):
    copy = shutil.copytree(
        PACKAGE, tmp_path / "bmdp_fast", ignore=shutil.ignore_patterns("__pycache__")
    )
    # A file in a folder's place blocks even root.
    (blocked := copy / "_kernels" / "__pycache__").touch()
    env = os.environ | dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    code = "import bmdp_fast as bf; print(bf.__file__, bf.Episodes.from_arrays([1, 2]).split()[0])"
    assert python(code, cwd=tmp_path, env=env).startswith(str(copy))
    assert not list(tmp_path.rglob("*.nbc"))


def test_importing_and_help_load_no_numerical_library():
    code = (
        "import sys, bmdp_fast.cli\n"
        "try: bmdp_fast.cli.main(['--help'])\n"
        "except SystemExit: print({'numpy', 'pandas', 'numba', 'sklearn'} & set(sys.modules))"
    )
    assert python(code).endswith("set()\n")


def test_a_missing_extra_names_its_install_command():
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        require("no_such_module", "plot")
