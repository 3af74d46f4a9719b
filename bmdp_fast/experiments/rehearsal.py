"""A tiny run of every job, which leaves every kernel compiled and in the cache.

Numba compiles a kernel for the types that it is called with, so real calls are the one sure list.
"""

import warnings
from importlib.util import find_spec

import numpy as np

from bmdp_fast import theory
from bmdp_fast._support.progress import progress_bar
from bmdp_fast.completion.completer import RewardCompleter
from bmdp_fast.completion.convex.robust_pca import robust_pca
from bmdp_fast.completion.preferences.completer import PreferenceCompleter
from bmdp_fast.data.counts import TransitionCounts
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.trajectories import Trajectories
from bmdp_fast.decoding.decoder import LatentStateDecoder
from bmdp_fast.encoding.discretizers import KMeansDiscretizer
from bmdp_fast.evaluation.checked_plans import plan
from bmdp_fast.learning.offline.policy import learn_policy
from bmdp_fast.linalg.alternating import CELLS_PER_CHUNK, TILED_RANK
from bmdp_fast.models.generators import dirichlet_mdp
from bmdp_fast.models.tabular_mdp import TabularMDP
from bmdp_fast.planning.planner import evaluate_policy
from bmdp_fast.shaping.pamc import PAMC

WIDE_KEYS = 2**22  # Contexts whose transitions are counted by keys of 64 bits.
MODEL = dirichlet_mdp(240, 3, 4, concentration=0.3, random_state=0)
REWARDS = np.random.default_rng(0).random((3, 4))[MODEL.decoding]


def _log(n_episodes: int) -> Episodes:
    log = MODEL.simulate(n_episodes, 11, random_state=0)
    return log.with_rewards(np.random.default_rng(0).normal(REWARDS[log.transitions()[:2]], 0.1))


def _decode() -> None:
    for log in (_log(400), _log(80)):  # A scant log takes belief propagation.
        decoder = LatentStateDecoder(random_state=0).fit(log)
        decoder.check(log)
        decoder.score_samples(log)
    LatentStateDecoder(3, memory_limit=0, random_state=0).fit(_log(50))
    LatentStateDecoder(3, context_features=REWARDS, random_state=0).fit(log)
    LatentStateDecoder(3, method="spectral", random_state=0).fit(_log(400))
    for kind in (np.float32, np.float64):
        KMeansDiscretizer(2, random_state=0).fit_transform(REWARDS.astype(kind))
    LatentStateDecoder(random_state=0).fit(_log(400)).coarsen(2)


def _count_many_contexts() -> None:
    TransitionCounts.from_episodes(Episodes.from_arrays([0, 1], n_contexts=WIDE_KEYS))


def _decode_in_shards() -> None:
    if find_spec("distributed"):
        import dask.dataframe

        from bmdp_fast.integrations.dask import decode

        frame = dask.dataframe.from_pandas(_log(80).to_frame())
        with dask.config.set(scheduler="synchronous"):
            decode(frame, 3, random_state=0, shard_size=700)


def _complete() -> None:
    log = _log(200)
    cells, rewards = np.column_stack(log.transitions()[:2]), np.asarray(log.rewards)
    for values in (rewards, rewards > 0.5, np.exp(4 * rewards)):
        completer = RewardCompleter(random_state=0).fit(cells, values)
        completer.to_frame()
        completer.top(2)
    first, second = cells.reshape(2, -1, 1, 2)
    PreferenceCompleter(random_state=0).fit(first, second, np.greater(*rewards.reshape(2, -1)))
    robust_pca(REWARDS[:20])


def _complete_in_tiles() -> None:
    table = np.random.default_rng(0).normal(size=(CELLS_PER_CHUNK // 100 + 1, 100))
    completer = RewardCompleter(TILED_RANK, weight_power=0, calibration_size=0, random_state=0)
    completer.fit(np.argwhere(table), table.ravel())


def _shape() -> None:
    log = _log(100)
    contexts, actions, _ = log.transitions()
    rewards = np.where(np.arange(len(actions)) % 2, np.asarray(log.rewards), np.nan)
    for pamc, seen in ((PAMC(240, 4), contexts), (PAMC(), REWARDS[contexts])):
        for _ in range(2):
            pamc.observe(seen, actions, rewards)
            pamc.refit()
        pamc.shaped_rewards(seen, actions)


def _plan() -> None:
    for model in (MODEL, TabularMDP.from_counts(_log(400))):
        plan(model, REWARDS, discount=0.9)
        for policy in (plan(model, REWARDS, horizon=2), None):
            evaluate_policy(model, policy, REWARDS, horizon=2)


def _learn() -> None:
    log = _log(40)
    learn_policy(log, random_state=0)
    points = np.random.default_rng(0).normal(REWARDS[log.contexts], 0.05).reshape(40, 11, -1)
    steps = (np.asarray(column).reshape(40, 10) for column in (log.actions, log.rewards))
    learn_policy(Trajectories(points, *steps), random_state=0).act(points[0])


def _bound() -> None:
    theory.rate_function(MODEL, episode_length=10)
    theory.check_bernstein(MODEL, REWARDS[:, 0], 10, episode_length=10, n_trials=10)


def rehearse(progress: bool = False) -> None:
    """Run each job once, and discard the results."""
    jobs = (
        _decode,
        _count_many_contexts,
        _decode_in_shards,
        _complete,
        _complete_in_tiles,
        _shape,
        _plan,
        _learn,
        _bound,
    )
    with (
        warnings.catch_warnings(action="ignore"),
        progress_bar(progress, "Compiling", total=len(jobs), unit="job") as advance,
    ):
        for job in jobs:
            job()
            advance(1)
