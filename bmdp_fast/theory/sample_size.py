"""The decoding error to expect from a log, and the log to collect for an error.

Theorem 1's bound is too loose to size an experiment, so this predicts the error of the best test
for one context when the transitions and all the other labels are known. Good decoders come close
to it once most labels are right.

Each visit to x shows the state and action before it and the state after it. Visits are nearly
Poisson, so the likelihood ratio L of a rival state has the explicit moments

    E[L^z] = exp(visits * (overlap(z) - 1)),    overlap(z) = sum of P^(1 - z) P_rival^z

and the chance of confusing the two is half of E[min(1, L)], a Mellin integral of them. Rivals are
combined by adding their odds.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.arguments import check_integer, check_number
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.occupancy import next_states
from bmdp_fast.theory.behaviour import Behaviour, arrival_table, terminal_states

MAX_EPISODES = 2**50  # An error that this many leave stands for one that no log removes.
SAMPLED_PAIRS = 20_000  # Of a context and a rival state, so that the cost is the same for any n.
LINES = np.linspace(0.1, 0.9, 9)  # The real parts from which each integral's is chosen.
N_NODES = 48  # Of the midpoint rule, which converges quickly on these smooth integrands.


@single_threaded()
def expected_error(
    model: BlockMDP, n_episodes: int, *, episode_length: int, policy: ArrayLike | None = None
) -> float:
    """Return the share of contexts that a good decoder should mislabel, unvisited ones included.

    It is an approximation for large n, and optimistic above about 0.1, where a real decoder
    suffers from the errors in its other labels.

    Parameters
    ----------
    model : BlockMDP
    n_episodes, episode_length : int
        The paper's T and H.
    policy : array, optional
        The behaviour policy, as in `BlockMDP.simulate`. None is uniform.

    Examples
    --------
    >>> from bmdp_fast.models.generators import symmetric_mdp
    >>> round(expected_error(symmetric_mdp(1000), 500, episode_length=21), 3)
    0.014
    """
    n_episodes = check_integer("n_episodes", n_episodes)
    return _error_curve(Behaviour(model, policy, episode_length))(n_episodes)


@single_threaded()
def episodes_needed(
    model: BlockMDP, error: float, *, episode_length: int, policy: ArrayLike | None = None
) -> int:
    """Return the fewest episodes whose `expected_error` is at most `error`.

    Raises ValueError if no log can be decoded so well. `policy` and `episode_length` are as in
    `expected_error`.

    Examples
    --------
    >>> from bmdp_fast.models.generators import symmetric_mdp
    >>> episodes_needed(symmetric_mdp(1000), 0.01, episode_length=21)
    562
    """
    error = check_number("error", error, 1e-12, 1, ends="[)")
    curve = _error_curve(Behaviour(model, policy, episode_length))
    if (floor := curve(MAX_EPISODES)) > error:
        raise ValueError(
            f"No number of episodes brings the error to {error:g}: it stays near {floor:.3g}, "
            "because under this policy some states look alike or some contexts are never visited."
        )
    low, high = 0, 1
    while curve(high) > error:
        low, high = high, 4 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if curve(middle) > error else (low, middle)
    return high


def _error_curve(behaviour: Behaviour) -> Callable[[int], float]:
    model = behaviour.model
    middle = behaviour.later(behaviour.second)
    into = arrival_table(model.transitions) * (behaviour.opening + middle).ravel()
    into /= np.maximum(into.sum(axis=1, keepdims=True), 1e-300)
    # An episode's first context has no step before it, and its last none after it.
    middles = middle.sum(axis=1)
    lasts = np.maximum(next_states(model, behaviour.opening + middle) - middles, 0)
    states = np.setdiff1d(np.arange(model.n_states), terminal_states(model))
    sizes = np.bincount(model.decoding)
    angles = (np.arange(N_NODES) + 0.5) * np.pi / (2 * N_NODES)
    parts = []
    for state in states if len(states) > 1 else ():
        contexts, weights = _sample(model, state, max(SAMPLED_PAIRS // len(states) ** 2, 24))
        emitted, own = model.emissions[contexts], behaviour.own(contexts)
        mean = own[:, 1:].mean(axis=1) if own.shape[1] > 1 else own[:, 0]
        # Expected decisions [x, a] in mid-episode and at the start, and visits [x] at the end.
        visits = (
            middles[state] * emitted[:, None] * mean,
            model.initial[contexts, None] * own[:, 0],
            lasts[state] * emitted,
        )
        exponents, kernels = [], []
        for rival in states[states != state]:
            pair = into[[state, rival]], model.transitions[:, [state, rival]]
            # The integrand cancels least along the line through its saddle point.
            line = LINES[np.argmin(weights @ _log_moments(LINES, *pair, visits))]
            z = line + 0.5j * np.tan(angles)
            kernel = 1 / (z * (1 - z) * np.cos(angles) ** 2)
            kernels.append(kernel / kernel.real.sum() * (sizes[rival] / sizes[state]) ** z)
            exponents.append(_log_moments(z, *pair, visits))
        parts.append((weights / model.n_contexts, np.array(exponents), np.array(kernels)))

    def curve(n_episodes: int) -> float:
        total = 0.0
        for weights, exponents, kernels in parts:
            pairs = (np.exp(n_episodes * exponents) @ kernels[..., None])[..., 0].real
            pairs = np.clip(pairs / 2, 0, 0.5)
            odds = (pairs / (1 - pairs)).sum(axis=0)
            total += weights @ (odds / (1 + odds))
        return float(total)

    return curve


def _log_moments(
    z: Array, into: Floats, exits: Floats, visits: tuple[Floats, Floats, Floats]
) -> Array:
    """Return log E[L^z] for one episode, [x, z]."""
    before, after = _overlap(z, into[0], into[1]), _overlap(z, exits[:, 0], exits[:, 1])
    middle, first, last = visits
    logs = middle @ _less_one(before * after) + first @ _less_one(after)
    return logs + last[:, None] * _less_one(before)


def _less_one(overlap: Array) -> Array:
    """Subtract one. Rounding must not pass for evidence, however many episodes there are."""
    return np.where(np.abs(overlap - 1) < 1e-12, 0, overlap - 1)


def _overlap(z: Array, ours: Floats, theirs: Floats) -> Array:
    both = (ours > 0) & (theirs > 0)
    ratios = np.log(np.where(both, theirs, 1) / np.where(both, ours, 1))
    return ((ours * both)[..., None, :] @ np.exp(ratios[..., None] * z))[..., 0, :]


def _sample(model: BlockMDP, state: int, size: int) -> tuple[Ints, Floats]:
    """Return contexts that stand for a state's, and how many each stands for.

    Small errors come from the rarest contexts, so those are sampled most densely.
    """
    contexts = np.flatnonzero(model.decoding == state)
    contexts = contexts[np.argsort(model.emissions[contexts], kind="stable")]
    size = min(size, 400)
    even = np.linspace(0, len(contexts), size + 1)
    edges = np.unique(np.append(even, np.geomspace(1, len(contexts), size // 3)).round())
    return contexts[((edges[:-1] + edges[1:]) // 2).astype(np.int64)], np.diff(edges)
