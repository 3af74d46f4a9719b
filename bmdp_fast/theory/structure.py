"""Constants of a Block MDP that do not depend on how it is explored."""

import warnings

import numpy as np
from scipy.spatial.distance import pdist

from bmdp_fast._kernels.types import Floats
from bmdp_fast._support.arguments import check_integer
from bmdp_fast._support.threads import single_threaded, spans
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.occupancy import check_block_mdp
from bmdp_fast.theory.behaviour import arrival_table

MAX_EXACT_STATES = 20  # The exact search tries 2^(S - 1) vectors of signs: half a million here.


def largest_ratio(highs: Floats, lows: Floats) -> float:
    """Return the largest of ``highs / lows``, which is infinite if any of `lows` is zero."""
    with np.errstate(over="ignore"):
        return float(np.max(highs / lows)) if np.all(lows > 0) else np.inf


def emission_range(model: BlockMDP) -> tuple[Floats, Floats]:
    """Return each state's largest and smallest emission."""
    highs, lows = np.zeros(model.n_states), np.ones(model.n_states)
    np.maximum.at(highs, model.decoding, model.emissions)
    np.minimum.at(lows, model.decoding, model.emissions)
    return highs, lows


def sign_vectors(size: int, start: int, stop: int) -> Floats:
    """Return some corners of [-1, 1]^size. The first half has one of each opposite pair."""
    return 1.0 - 2 * (np.arange(start, stop)[:, None] >> np.arange(size) & 1)


def regularity(model: BlockMDP, *, steps: int = 1) -> float:
    """Return the least eta for which the model is eta-regular (Assumption 3).

    That is the largest ratio of two states' sizes, of two entries in a row or a column of a
    transition matrix, or of two emissions of a state. A zero probability makes it infinite.
    Appendix L asks less: that each action's matrix be regular when raised to the power `steps`.

    Examples
    --------
    >>> regularity(BlockMDP([[0.8, 0.2], [0.2, 0.8]], [0, 0, 1]))
    4.0
    >>> gap = BlockMDP([[0, 1], [0.5, 0.5]], [0, 1])
    >>> regularity(gap), regularity(gap, steps=2)
    (inf, 3.0)
    """
    check_block_mdp(model, endings=True)
    p = np.linalg.matrix_power(model.transitions, check_integer("steps", steps))
    sizes = np.bincount(model.decoding)
    return max(
        float(sizes.max() / sizes.min()),
        largest_ratio(p.max(axis=1), p.min(axis=1)),
        largest_ratio(p.max(axis=2), p.min(axis=2)),
        largest_ratio(*emission_range(model)),
    )


def separability(model: BlockMDP) -> float:
    """Return gamma: the least l1 distance between two states' backward probabilities.

    Those are the chances of each previous state and action, all taken as equally likely beforehand
    (Definition 4). A positive gamma implies positive rates, but not the reverse. A state that
    nothing leads to gives zero, and a model of one state infinity.

    Examples
    --------
    >>> round(separability(BlockMDP([[0.8, 0.2], [0.2, 0.8]], [0, 1])), 6)
    1.2
    """
    into = arrival_table(check_block_mdp(model, endings=True).transitions)
    totals = into.sum(axis=1, keepdims=True)
    return float(pdist(into / totals, "cityblock").min(initial=np.inf)) if totals.all() else 0.0


@single_threaded()
def controllability(model: BlockMDP) -> float:
    """Return Lambda, which measures how much the choice of action matters (Theorem 4).

    It is the largest, over state values v in [-1, 1]^S, of the mean over states of the gap between
    the best and the worst action's expected v. Every corner of the cube is tried for up to 20
    states. Beyond that a local search gives a lower bound, with a warning.

    Examples
    --------
    >>> controllability(BlockMDP([np.eye(2), np.full((2, 2), 0.5)], [0, 1]))
    1.0
    """
    p, n_states = check_block_mdp(model, endings=True).transitions, model.n_states
    if n_states <= MAX_EXACT_STATES:
        blocks = spans(2 ** (n_states - 1), 2**20 // (n_states * len(p)) + 1)
        gaps = (np.ptp(p @ sign_vectors(n_states, *block).T, axis=0) for block in blocks)
        return float(max(gap.mean(axis=0).max() for gap in gaps))
    warnings.warn(
        f"With {n_states} states, more than {MAX_EXACT_STATES}, the result is a lower bound.",
        stacklevel=3,
    )
    best, states = 0.0, np.arange(n_states)
    for values in np.random.default_rng(0).choice([-1.0, 1.0], (200, n_states)):
        reached = -1.0
        while (gap := np.ptp(ahead := p @ values, axis=0).mean()) > reached:
            pull = p[ahead.argmax(axis=0), states] - p[ahead.argmin(axis=0), states]
            reached, values = gap, np.where(pull.sum(axis=0) > 0, 1.0, -1.0)
        best = max(best, float(reached))
    return best
