"""What every part of the package promises to the program that embeds it.

`JOBS` has one small job for each estimator and main function, and each promise is tried on all.
"""

import gc
import inspect
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpydoc.docscrape import NumpyDocString
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

import bmdp_fast as bf
from bmdp_fast._support.extras import require
from bmdp_fast._support.seeds import as_generator
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.integrations import gym

PACKAGE = Path(bf.__file__).parent


class Job:
    """A call of a public function on some data, or the fit of an estimator.

    `run` stands in for a call that takes more than one line. `ask` gets answers from a result, to
    count beside its attributes. `shuffle` has the positions in `data` of whatever lists episodes.
    """

    def __init__(self, public, *data, run=None, ask=None, shuffle=(), **options):
        self.public, self.data, self.options = public, data, options
        self.data_as_given = contents(data)
        self.run, self.ask, self.shuffle = run or public, ask, shuffle
        self.takes = inspect.signature(public).parameters
        self.fits = inspect.isclass(public) and run is None

    def settings(self, **given):
        given = {"random_state": 0} | given
        return self.options | {name: given[name] for name in given if name in self.takes}

    def __call__(self, data=None, **given):
        data, settings = data or self.data, self.settings(**given)
        return self.public(**settings).fit(*data) if self.fits else self.run(*data, **settings)

    def outcome(self, result):
        return contents([result, self.ask and self.ask(result)])


def contents(value):
    """Return all that a result shows, as arrays in lists and dicts."""
    if isinstance(value, pd.DataFrame | pd.Series):
        return contents(value.reset_index(allow_duplicates=True).to_dict("list"))
    if sp.issparse(value):
        return value.toarray()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.copy()
    if isinstance(value, list | tuple | np.ndarray):
        return [contents(item) for item in value]
    if isinstance(value, dict):
        varying = {"n_jobs", "random_state", "seconds"}
        return {name: contents(item) for name, item in value.items() if name not in varying}
    if type(value).__module__.startswith("bmdp_fast"):
        return contents({name: item for name, item in vars(value).items() if name[0] != "_"})
    return value


def shape_rewards(contexts, actions, rewards, **options):
    pamc = bf.PAMC(**options)
    pamc.observe(contexts, actions, rewards)
    pamc.refit()
    return pamc


def through_a_file(write, read, name):
    def run(value, **options):
        with TemporaryDirectory() as folder:
            write(value, Path(folder, name))
            return read(Path(folder, name), **options)

    return run


def in_an_environment(function):
    def run(*arguments, **options):
        env = gym.BlockMDPEnv(SMALL, SMALL_REWARDS, episode_length=21)
        return function(env, *arguments, **options)

    return run


def write_csv(frame, path):
    frame.to_csv(path, index=False)


def draw(size, random_state):
    return {"largest": np.random.default_rng(random_state).random(size).max()}


def sweep_on_threads(*arguments, **options):
    with joblib.parallel_config("threading"):
        return bf.sweep(*arguments, **options)


RNG = np.random.default_rng(0)
MODEL = bf.generators.dirichlet_mdp(300, 5, 3, zipf=0.7, random_state=0)
LOG = MODEL.simulate(150, 21, random_state=0)
COUNTS = bf.TransitionCounts.from_episodes(LOG)
REWARDS = RNG.random((5, 3))[MODEL.decoding]
CELLS = np.column_stack(LOG.transitions()[:2])
SEEN = REWARDS[tuple(CELLS.T)] + RNG.normal(0, 0.1, len(CELLS))

SMALL = bf.BlockMDP([[[0.9, 0.1], [0.1, 0.9]], [[0.2, 0.8], [0.8, 0.2]]], np.arange(12) % 2)
SMALL_REWARDS = np.array([[0, 0.2], [1, 0.5]])[SMALL.decoding]
PAID = SMALL.simulate(60, 11, random_state=0)
PAIRS = np.column_stack(PAID.transitions()[:2])
PAY = SMALL_REWARDS[tuple(PAIRS.T)] + RNG.normal(0, 0.1, len(PAIRS))
PAID = PAID.with_rewards(np.where(RNG.random(len(PAY)) < 0.7, PAY, np.nan))
FEATURES = np.c_[SMALL.decoding, np.arange(12)].astype(float)
POINTS = (PAID.contexts % 2)[:, None] * [1, 0] + RNG.normal(0, 0.1, (len(PAID.contexts), 2))
VECTORS = bf.Trajectories(
    POINTS.reshape(60, 11, 2), PAID.actions.reshape(60, 10), PAY.reshape(60, 10)
)
SEGMENTS = PAIRS.reshape(2, -1, 2, 2)
PREFERRED = np.subtract(*PAY.reshape(2, -1, 2).sum(axis=2)) + RNG.logistic(size=150) > 0
SPIKED = np.outer(np.linspace(1, 2, 20), np.linspace(1, 2, 15)) + 50 * (RNG.random((20, 15)) < 0.02)
VECTOR_FRAME = PAID.to_frame().drop(columns="context").assign(x=POINTS[:, 0], y=POINTS[:, 1])

JOBS = {
    # The estimators.
    "decode": Job(bf.LatentStateDecoder, LOG, n_states=5, ask=lambda d: d.posteriors_, shuffle=[0]),
    "select": Job(bf.LatentStateDecoder, LOG, ask=lambda d: d.posteriors_, shuffle=[0]),
    "spectral": Job(bf.LatentStateDecoder, PAID, n_states=2, method="spectral", shuffle=[0]),
    "complete": Job(bf.RewardCompleter, CELLS, SEEN, ask=lambda c: c.to_frame(), shuffle=[0, 1]),
    "compare": Job(
        bf.PreferenceCompleter, *SEGMENTS, PREFERRED, ask=lambda c: c.to_frame(), shuffle=[0, 1, 2]
    ),
    "encode": Job(bf.TemporalEncoder, VECTORS, ask=lambda e: e.transform(POINTS), shuffle=[0]),
    "k-means": Job(bf.KMeansDiscretizer, POINTS, n_bins=4, ask=lambda d: d(POINTS), shuffle=[0]),
    "quantiles": Job(bf.QuantileDiscretizer, POINTS, ask=lambda d: d(POINTS), shuffle=[0]),
    "shape a table": Job(
        bf.PAMC,
        *PAIRS.T,
        PAID.rewards,
        n_contexts=12,
        n_actions=2,
        run=shape_rewards,
        ask=lambda pamc: pamc.shaped_rewards(*PAIRS.T),
    ),
    "shape on features": Job(
        bf.PAMC,
        POINTS[:200],
        PAIRS[:200, 1],
        PAID.rewards[:200],
        run=shape_rewards,
        ask=lambda pamc: pamc.shaped_rewards(POINTS[:200], PAIRS[:200, 1]),
    ),
    # Logs and files.
    "count": Job(bf.TransitionCounts.from_episodes, LOG, ask=lambda c: c.to_frame(), shuffle=[0]),
    "split counts": Job(bf.TransitionCounts.split, COUNTS, ask=lambda parts: parts[1].to_frame()),
    "split a log": Job(bf.Episodes.split, LOG),
    "read episodes": Job(
        bf.read_episodes, PAID.to_frame(), run=through_a_file(write_csv, bf.read_episodes, "a.csv")
    ),
    "read counts": Job(
        bf.read_counts,
        PAID.to_frame(),
        run=through_a_file(write_csv, bf.read_counts, "a.csv"),
        ask=lambda c: c.to_frame(),
    ),
    "read vectors": Job(
        bf.read_trajectories,
        VECTOR_FRAME,
        run=through_a_file(write_csv, bf.read_trajectories, "a.csv"),
    ),
    "save and load": Job(bf.save, PAID, run=through_a_file(bf.save, bf.load, "a.bmdp")),
    # Models and plans.
    "generate": Job(bf.generators.dirichlet_mdp, 30, 3, 2),
    "simulate": Job(bf.BlockMDP.simulate, MODEL, 9000, 40),
    "corrupt": Job(
        bf.generators.corrupt, LOG, MODEL, episode_rate=0.3, context_rate=0.5, action_rate=0.5
    ),
    "smooth": Job(
        bf.SmoothedMDP.from_counts,
        COUNTS,
        np.array(MODEL.decoding),
        ask=lambda model: model.predict_proba(*CELLS[:9].T),
    ),
    "match": Job(bf.misclassification_rate, np.array(MODEL.decoding), np.arange(300) % 5),
    "plan": Job(bf.plan, MODEL, REWARDS, discount=0.9),
    "plan many": Job(bf.plan_many, MODEL, [REWARDS, -REWARDS], horizon=5),
    "evaluate": Job(bf.evaluate_policy, MODEL, np.arange(300) % 3, REWARDS, discount=0.9),
    "estimate": Job(bf.estimate_value, pd.Series(1, range(12)), PAID, discount=0.9, shuffle=[1]),
    "learn": Job(bf.learn_policy, PAID, discount=0.9, ask=lambda p: p.to_frame(), shuffle=[0]),
    "learn on features": Job(
        bf.learn_policy, VECTORS, discount=0.9, ask=lambda p: p.act(POINTS), shuffle=[0]
    ),
    "explore": Job(bf.explore, SMALL, 60, episode_length=11, n_states=2, n_rounds=2),
    "collect": Job(gym.collect_episodes, 10, run=in_an_environment(gym.collect_episodes)),
    "learn online": Job(gym.learn_online, 16, run=in_an_environment(gym.learn_online)),
    # Rewards.
    "audit": Job(bf.audit_rewards, CELLS[:200], SEEN[:200]),
    "relabel": Job(bf.relabel_rewards, PAID),
    "robust PCA": Job(bf.robust_pca, SPIKED),
    "shares": Job(
        bf.propensities.mixed_shares, *PAIRS.T, FEATURES, n_actions=2, mix="auto", shuffle=[0, 1]
    ),
    # Theory and experiments.
    "rates": Job(bf.theory.rate_function, MODEL, episode_length=10),
    "design": Job(bf.theory.exploration_policy, SMALL, episode_length=10),
    "check a bound": Job(
        bf.theory.check_bernstein, SMALL, FEATURES[:, 0], 10, episode_length=10, n_trials=200
    ),
    "concentration": Job(bf.theory.count_concentration, SMALL, PAID, shuffle=[1]),
    "sweep": Job(bf.sweep, draw, {"size": [3, 30]}, repeats=2, run=sweep_on_threads),
}
FITS = [name for name, job in JOBS.items() if job.fits]
every_job = pytest.mark.parametrize("name", JOBS)


def run(name, **given):
    return JOBS[name](**given)


first_result = cache(run)


@cache
def first_outcome(name):
    return JOBS[name].outcome(first_result(name))


def assert_the_same(name, result):
    np.testing.assert_equal(JOBS[name].outcome(result), first_outcome(name))


@cache
def native_pools():
    return ThreadpoolController()


def global_state():
    return {
        "NumPy's generator": pickle.dumps(np.random.get_state()),  # noqa: NPY002
        "Python's generator": random.getstate(),
        "NumPy's settings": (np.geterr(), np.get_printoptions()),
        "native threads": native_pools().info(),
        "threads": {thread for thread in threading.enumerate() if not thread.daemon},
        "warnings": [*warnings.filters],
        "environment": dict(os.environ),
        "Ctrl-C": signal.getsignal(signal.SIGINT),
    }


def test_every_estimator_and_main_function_has_a_job():
    values = {name: getattr(bf, name) for name in bf.__all__}
    wanted = {name for name, value in values.items() if inspect.isfunction(value)} - {"load"}
    wanted |= {name for name, value in values.items() if hasattr(value, "fit")}
    assert wanted <= {job.public.__name__ for job in JOBS.values()}


@every_job
def test_one_seed_gives_one_result_on_any_threads_and_leaves_no_trace(name, capfd):
    first_outcome(name)
    with native_pools().limit(limits=2):  # From one thread, a limit left behind would not show.
        before = global_state()
        with ThreadPoolExecutor(2) as pool:
            counts = [2, 3] if "n_jobs" in JOBS[name].takes else [1, 1]
            for result in pool.map(lambda n_jobs: run(name, n_jobs=n_jobs), counts):
                assert_the_same(name, result)
        assert global_state() == before
    assert capfd.readouterr() == ("", "")


@every_job
def test_no_input_is_changed_and_the_result_pickles(name):
    result = first_result(name)
    np.testing.assert_equal(contents(JOBS[name].data), JOBS[name].data_as_given)
    assert_the_same(name, pickle.loads(pickle.dumps(result)))


@pytest.mark.parametrize("name", [name for name in JOBS if "random_state" in JOBS[name].takes])
def test_generators_of_both_kinds_are_seeds(name):
    seeds = np.random.RandomState(1), as_generator(np.random.RandomState(1))
    one, two = (JOBS[name].outcome(run(name, random_state=seed)) for seed in seeds)
    np.testing.assert_equal(one, two)


@pytest.mark.parametrize("name", [name for name in JOBS if JOBS[name].shuffle])
def test_the_order_of_episodes_changes_nothing(name):
    job = JOBS[name]
    order = np.random.default_rng(0).permutation(len(job.data[job.shuffle[0]]))
    data = [value[order] if at in job.shuffle else value for at, value in enumerate(job.data)]
    assert_the_same(name, job(data))


@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_episodes_changes_no_model_check(seed):
    shuffled = LOG[np.random.default_rng(seed).permutation(len(LOG))]
    one, two = (bf.LatentStateDecoder(5, random_state=seed).fit(log) for log in (LOG, shuffled))
    np.testing.assert_array_equal(one.posteriors_, two.posteriors_)
    assert str(one.check(LOG)) == str(two.check(shuffled))


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")
def test_workers_give_the_parents_result(start, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])  # A spawned worker imports this module.
    for name in JOBS:
        first_outcome(name)
    for name in ("decode", "complete", "k-means"):  # A child hangs on threads that its parent left.
        run(name, n_jobs=2)
    with multiprocessing.get_context(start).Pool(1) as pool:
        for name in JOBS:
            assert_the_same(name, pool.apply_async(run, [name], {"n_jobs": 2}).get(timeout=300))


@pytest.mark.parametrize("name", FITS)
def test_an_estimator_keeps_scikit_learns_contract(name):
    job = JOBS[name]
    estimator = job.public(**job.settings())
    parameters, shown = estimator.get_params(), repr(estimator)
    assert parameters == vars(estimator)
    assert parameters.keys() == job.takes.keys()
    assert job.public().set_params(**parameters).get_params() == parameters
    assert eval(shown, {job.public.__name__: job.public}).get_params() == parameters
    with pytest.raises(ValueError, match="Invalid parameter 'unheard_of'"):
        estimator.set_params(unheard_of=1)

    assert estimator.fit(*job.data) is estimator
    assert (estimator.get_params(), repr(estimator)) == (parameters, shown)
    learned = {field for field in vars(estimator) if field[0] != "_"} - parameters.keys()
    documented = NumpyDocString(inspect.getdoc(job.public))["Attributes"]
    documented = {field for each in documented for field in (each.name or each.type).split(", ")}
    assert learned <= documented, learned - documented
    assert all(field.endswith("_") and hasattr(estimator, field) for field in documented)

    blank = pickle.loads(pickle.dumps(clone(estimator)))
    assert vars(blank) == parameters
    assert_the_same(name, blank.fit(*job.data))
    assert_the_same(name, estimator.fit(*job.data))


@pytest.mark.parametrize("public", dict.fromkeys(JOBS[name].public for name in FITS))
def test_every_method_says_when_the_estimator_is_not_fitted(public):
    methods = {name for name, _ in inspect.getmembers(public, inspect.isfunction) if name[0] != "_"}
    for name in methods - set(dir(BaseEstimator)):
        if name.startswith(("fit", "partial_fit", "set_")):
            continue
        method = getattr(public(), name)
        needed = [p for p in inspect.signature(method).parameters.values() if p.default is p.empty]
        with pytest.raises(NotFittedError):
            method(*[PAIRS] * len(needed))


@pytest.mark.parametrize("name", [name for name in JOBS if JOBS[name].public is bf.PAMC])
def test_a_clone_of_pamc_starts_afresh_with_the_same_settings(name):
    used = run(name)
    blank = clone(used)
    assert blank.n_steps == 0
    assert blank.get_params() == used.get_params() == bf.PAMC(**used.get_params()).get_params()
    blank.observe(*JOBS[name].data)
    blank.refit()
    assert_the_same(name, blank)


def count_calls(function, interrupt_at=None):
    """Return how often `function` enters the package's code. Press Ctrl-C at one of those times."""
    n_calls, tracer = 0, sys.gettrace()

    def trace(frame, *_):
        nonlocal n_calls
        code = frame.f_code
        # Generators are left out: Python discards an interrupt in one that is being collected.
        if code.co_filename.startswith(str(PACKAGE)) and not code.co_flags & inspect.CO_GENERATOR:
            n_calls += 1
            if n_calls == interrupt_at:
                raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(tracer)
    return n_calls


@every_job
def test_ctrl_c_gets_through_and_leaves_no_trace(name):
    first_outcome(name)
    job = JOBS[name]
    halfway = count_calls(job) // 2
    estimator = job.public(**job.settings()) if job.fits else None

    def work():
        result = estimator.fit(*job.data) if job.fits else job()
        if getattr(result, "interrupted", False):  # Learning online returns what it has so far.
            raise KeyboardInterrupt

    with native_pools().limit(limits=2):
        before = global_state()
        with pytest.raises(KeyboardInterrupt):
            count_calls(work, halfway)
        assert global_state() == before
    if job.fits:
        assert not [field for field in vars(estimator) if field.endswith("_")]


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


@pytest.mark.parametrize("method", ["auto", "spectral"])
def test_threads_that_share_a_large_climb_change_nothing(monkeypatch, method):
    for module in ("graphs.graph", "core"):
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


def test_blas_is_limited_by_one_thread_and_restored_by_another():
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        outside, first, second = threads(), single_threaded(), single_threaded()
        pool.submit(first.__enter__).result()
        assert threads() == {1}
        with second:
            pool.submit(first.__exit__, None, None, None).result()
        assert threads() == outside


def python(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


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
