"""Collecting a log adaptively, so that it is easy to decode.

Appendix K.2 of the decoding paper sketches the idea: explore uniformly, estimate the model, then
play the policy that maximises its rate. A policy designed on a wrong model starves the very
actions that would correct it, so here the switch waits until the decoding can be trusted, every
round designs afresh, and a share of the actions stays uniform.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from bmdp_fast._support.arguments import check_integer, check_number
from bmdp_fast._support.progress import progress_bar
from bmdp_fast._support.seeds import Seed, as_generator, draw_seed
from bmdp_fast.data.episodes import Episodes, revised
from bmdp_fast.decoding.core import fit_states
from bmdp_fast.decoding.decoder import LatentStateDecoder
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.theory import exploration_policy

Collector = Callable[[int, pd.DataFrame | None], Episodes]


class Exploration(NamedTuple):
    """What `explore` returns.

    Attributes
    ----------
    episodes : Episodes
        All that were collected, in order.
    decoder : LatentStateDecoder
        Fitted to them.
    rounds : DataFrame
        A row per round: its `episodes`, whether its policy was `adaptive`, and the decoder's
        `n_states` and `expected_error` after it.
    """

    episodes: Episodes
    decoder: LatentStateDecoder
    rounds: pd.DataFrame


def explore(
    source: BlockMDP | Collector,
    n_episodes: int,
    *,
    episode_length: int,
    n_states: int | str = "auto",
    n_rounds: int = 8,
    trusted_error: float = 0.3,
    uniform_share: float = 0.1,
    progress: bool = False,
    random_state: Seed = None,
    n_jobs: int | None = 1,
) -> Exploration:
    """Collect episodes in rounds, each with the policy that best reveals the latent states.

    Parameters
    ----------
    source : BlockMDP or callable
        A model to simulate, or ``collect(n_episodes, policy)``, which returns `Episodes`. The
        policy is None for uniform actions, or a frame of probabilities with a row for each context
        id and a column for each action id seen so far. Act uniformly in a context that it lacks.
    n_episodes : int
        The budget, shared evenly among the rounds.
    episode_length : int
        Contexts in an episode.
    n_states : int or "auto"
    n_rounds : int
    trusted_error : float in [0, 1]
        Stay uniform until the decoder finds structure, and expects a smaller error than this.
    uniform_share : float in [0, 1]
        The share of actions that stay uniform after that.
    progress : bool
    random_state : int, Generator, RandomState or None
    n_jobs : int
        Threads. The result does not depend on it.

    Returns
    -------
    Exploration

    Examples
    --------
    >>> blind, telling = np.full((2, 2), 0.5), [[0.9, 0.1], [0.1, 0.9]]
    >>> model = BlockMDP([blind, telling, blind], np.arange(200) % 2)
    >>> found = explore(model, 400, episode_length=21, n_states=2, n_rounds=2, random_state=0)
    >>> found.rounds.adaptive.tolist(), bool(np.mean(found.episodes.actions == 1) > 0.6)
    ([False, True], True)
    """
    n_episodes = check_integer("n_episodes", n_episodes)
    n_rounds = min(check_integer("n_rounds", n_rounds), n_episodes)
    episode_length = check_integer("episode_length", episode_length, at_least=2)
    trusted_error = check_number("trusted_error", trusted_error, 0, 1)
    uniform_share = check_number("uniform_share", uniform_share, 0, 1)
    if n_states != "auto":
        check_integer("n_states", n_states)
    rng = as_generator(random_state)
    collect = _collector(source, episode_length, np.random.default_rng(draw_seed(rng)), n_jobs)
    log, policy, rounds = None, None, []
    with progress_bar(progress, "Exploring", total=n_rounds, unit="round") as advance:
        for index in range(n_rounds):
            size, last = (n_episodes + index) // n_rounds, index == n_rounds - 1
            batch = collect(size, policy)
            if not isinstance(batch, Episodes):
                raise TypeError(f"source must return Episodes, got {type(batch).__name__}.")
            log = batch if log is None else log + batch
            # A cold fit can leave an early mistake behind, and can change the number of states.
            decoder = LatentStateDecoder(n_states, random_state=draw_seed(rng), n_jobs=n_jobs)
            if last:
                decoder.fit(log)
            else:  # Early rounds are expected to find nothing.
                fit_states(decoder, log)
            rounds.append(
                (len(batch), policy is not None, decoder.n_states_, decoder.expected_error_)
            )
            policy = None
            if not last and decoder.has_structure_ and decoder.expected_error_ < trusted_error:
                policy = _design(decoder, n_episodes, episode_length, uniform_share)
            advance(1)
    assert log is not None
    table = pd.DataFrame(rounds, columns=["episodes", "adaptive", "n_states", "expected_error"])
    return Exploration(revised(log, episode_ids=None), decoder, table.rename_axis("round"))


def _collector(
    source: BlockMDP | Collector, episode_length: int, rng: np.random.Generator, n_jobs: int | None
) -> Collector:
    if isinstance(source, BlockMDP):
        return lambda size, policy: source.simulate(
            size, episode_length, policy=policy, random_state=rng, n_jobs=n_jobs
        )
    if not callable(source):
        raise TypeError(
            "source must be a BlockMDP or a function collect(n_episodes, policy), "
            f"got {type(source).__name__}."
        )
    return source


def _design(
    decoder: LatentStateDecoder, n_episodes: int, episode_length: int, uniform_share: float
) -> pd.DataFrame:
    """Return the best policy for the decoded model, averaged over each context's posterior."""
    model = decoder.model_.without_endings()
    by_state = np.empty((model.n_states, model.n_actions))
    by_state[model.decoding] = exploration_policy(model, n_episodes, episode_length=episode_length)
    chances = decoder.predict_proba(model.context_ids) @ by_state
    return pd.DataFrame(
        (1 - uniform_share) * chances + uniform_share / model.n_actions,
        index=pd.Index(model.context_ids, name="context"),
        columns=pd.Index(model.action_ids, name="action"),
    )
