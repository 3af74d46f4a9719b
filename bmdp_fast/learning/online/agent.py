"""The loop of rounds: play some episodes, update the model, and plan with optimism."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Bools, Ints
from bmdp_fast._support.notebook import Bundle, bundle
from bmdp_fast._support.progress import progress_bar
from bmdp_fast._support.seeds import draw_seed
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.trajectories import Trajectories
from bmdp_fast.encoding.layers import noise_scaling
from bmdp_fast.learning.offline.learned import LearnedPolicy, with_encoder
from bmdp_fast.learning.offline.policy import learn_policy
from bmdp_fast.learning.online.layered import LayeredExplorer
from bmdp_fast.learning.online.pooled import PooledExplorer
from bmdp_fast.learning.online.record import EpisodeBuffer, Played
from bmdp_fast.planning.plans import Plan
from bmdp_fast.tables import ids as vocabulary

RANDOM_EPISODES = 10  # Per action, before the first plan, and at most a tenth of the budget.

# From observations, their steps and the actions that each allows, to action codes.
Chooser = Callable[[Array, Ints, Bools | None], Ints]


class OnlineResult(NamedTuple):
    """What `learn_online` returns. ``print(result)`` gives the policy's report.

    Attributes
    ----------
    policy : LearnedPolicy
        Learned from the whole log, with no optimism. `bmdp_fast.save` stores it.
    log : Episodes or Trajectories
        All that was played, in the order in which the episodes ended.
    curve : DataFrame
        A row per episode: its `round`, its `steps`, its `reward` in all while exploring, and the
        numbers of `contexts` and `states` that were known when it was played.
    interrupted : bool
    """

    policy: LearnedPolicy
    log: Episodes | Trajectories
    curve: pd.DataFrame
    interrupted: bool

    @property
    def plan(self) -> Plan:
        """The policy's plan."""
        return self.policy.plan

    @property
    def encoder(self) -> Any:
        """The policy's encoder, or None."""
        return self.policy.encoder

    def act(self, observations: Any, step: int = 0) -> Array:
        """Return the action for each observation in a batch, at the given step of a horizon."""
        return self.policy.act(observations, step)

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        return bundle(str(self), self.curve.reset_index())

    def __str__(self) -> str:
        return str(self.policy)


class Setting(NamedTuple):
    """What the agent must know of an environment.

    `names` has the value behind each code of a discrete observation, and grows as they are seen.
    """

    n_actions: int
    first_action: int
    n_parallel: int
    names: dict[Any, int] | None


@single_threaded()
def learn_by_playing(
    play: Callable[[Chooser], Iterator[Played]],
    setting: Setting,
    n_episodes: int,
    horizon: int | None,
    discount: float,
    progress: bool,
    rng: np.random.Generator,
) -> OnlineResult:
    """Explore for the episodes that `play` yields, at most `n_episodes`, and learn a policy."""
    record, discrete = EpisodeBuffer(n_episodes, setting.n_actions), setting.names is not None
    explorer: LayeredExplorer | PooledExplorer | None = None

    def choose(observations: Array, steps: Ints, allowed: Bools | None) -> Ints:
        if explorer is not None:
            return explorer.choose(observations, steps, allowed)
        if allowed is None:
            return rng.integers(setting.n_actions, size=len(steps))
        return np.where(allowed, rng.random(allowed.shape), -1).argmax(axis=1)

    def start() -> LayeredExplorer | PooledExplorer:
        if horizon and not discrete and (scaling := noise_scaling(record.trajectories(), rng)):
            return LayeredExplorer(record, scaling, horizon, discount, rng)
        return PooledExplorer(record, discrete, horizon, discount, rng)

    episodes, interrupted = play(choose), False
    size, rounds = min(RANDOM_EPISODES * setting.n_actions, n_episodes // 10), [(0, 0, 0)]
    try:
        with progress_bar(progress, "Exploring", total=n_episodes, unit="episode") as advance:
            while True:
                # A plan can change only between the steps that all the copies take together.
                size = -(-max(size, 1) // setting.n_parallel) * setting.n_parallel
                for episode in islice(episodes, size):
                    record.add(episode)
                    advance(1)
                if record.n_episodes - rounds[-1][0] < size or record.n_episodes == n_episodes:
                    break
                explorer = explorer or start()
                explorer.update()
                size = explorer.round_size()
                rounds.append((record.n_episodes, *explorer.sizes))
    except KeyboardInterrupt:
        if not record.n_episodes:
            raise
        interrupted = True
    log = _log(record, setting)
    task: dict[str, Any] = {
        "horizon": horizon,
        "discount": discount,
        "random_state": draw_seed(rng),
    }
    if isinstance(explorer, LayeredExplorer) and isinstance(log, Trajectories):
        encoder = explorer.encoder()
        note = f"Encoder: {explorer.sizes[0]:,} contexts, and each step has its own."
        policy = with_encoder(learn_policy(encoder.encode(log), **task), encoder, note)
    else:
        policy = learn_policy(log, **task, available=_offered(record, log))
    return OnlineResult(policy, log, _curve(log, rounds), interrupted)


def _log(record: EpisodeBuffer, setting: Setting) -> Episodes | Trajectories:
    if setting.names is None:
        return record.trajectories(setting.first_action)
    ids, codes = vocabulary.encode("observations", np.fromiter(setting.names, dtype=object))
    return record.episodes(codes[record.observations[: record.n_rows]], ids, setting.first_action)


def _offered(record: EpisodeBuffer, log: Episodes | Trajectories) -> Bools | None:
    """Return the actions that any masks ever allowed in each discrete context."""
    if isinstance(log, Trajectories):
        return None
    barred = record.barred(slice(record.n_rows), log.contexts, log.n_contexts)
    return None if barred is None else ~barred


def _curve(log: Episodes | Trajectories, rounds: list[tuple[int, int, int]]) -> pd.DataFrame:
    assert log.rewards is not None
    starts, contexts, states = np.transpose(rounds)
    at, steps = np.searchsorted(starts, np.arange(len(log)), side="right") - 1, log.lengths - 1
    rewards = np.add.reduceat(np.nan_to_num(log.rewards), np.cumsum(steps) - steps)
    columns = {"steps": steps, "reward": rewards, "contexts": contexts[at], "states": states[at]}
    return pd.DataFrame({"round": at, **columns}).rename_axis("episode")
