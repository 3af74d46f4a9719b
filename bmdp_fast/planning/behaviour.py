"""How a log was made: its policy, what it reveals, and the states that its actions tell apart."""

import numpy as np
from scipy.special import gammaln, xlogy

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast.data.steps import Steps, tally
from bmdp_fast.models.smoothed_mdp import SmoothedMDP, pooled_counts
from bmdp_fast.models.smoothing import Pooled

STRENGTHS = 4.0 ** np.arange(-5, 8)  # Imaginary observations in a prior; the best is taken.
MAX_TUNING = 100_000  # Cells that choose a strength.
AVOIDED = 0.05  # A chance this far below the usual one is no chance.
SPLIT_ROUNDS = 5
MIN_TRIALS = 10  # Of an action by a group of contexts, before it can be called like another group.


def logged_behaviour(model: SmoothedMDP) -> Floats:
    """Return the chance [x, a] of each action: a context's own, backing off to its state's."""
    pooled = pooled_counts(model)
    tries, by_state = pooled.tries, pooled.flows.sum(axis=2)
    by_state = by_state + (tries.sum(axis=0) + 1) / (tries.sum() + model.n_actions)
    cells = np.flatnonzero(tries)
    contexts, actions = np.divmod(cells[:: len(cells) // MAX_TUNING + 1], model.n_actions)
    states, visits, totals = model.decoding[contexts], tries.sum(axis=1), by_state.sum(axis=1)
    counts, prior = tries[contexts, actions], (by_state[states, actions] - 1) / (totals[states] - 1)
    left_out = [
        counts @ np.log((counts - 1 + strength * prior) / (visits[contexts] - 1 + strength))
        for strength in STRENGTHS[::-1]
    ]
    strength = STRENGTHS[::-1][np.argmax(np.round(left_out, 6))]  # A tie favours the state.
    prior = (strength * by_state / totals[:, None])[model.decoding]
    return (tries + prior) / (visits + strength)[:, None]


def reveal_odds(model: SmoothedMDP, steps: Steps) -> Floats | None:
    """Return each cell's chance of revealing its reward, over the usual one, or None if all do.

    It backs off to the action's. It is 0 where the log evidently never reveals that reward. Only
    the revealed `steps` of the model matter.
    """
    pooled, steps = pooled_counts(model), steps.take(~np.isnan(steps.rewards))
    if len(steps.rewards) in (0, pooled.visits.sum()):
        return None
    terminal = np.isin(model.context_ids, model.terminal_contexts)
    ends = (pooled.table @ np.append(terminal, 1.0)).reshape(pooled.tries.shape)
    expected = sum(
        tries * np.count_nonzero(kind) / max(tries.sum(), 1)
        for tries, kind in ((ends, steps.endings), (pooled.tries - ends, ~steps.endings))
    )
    shown = tally(steps.sources, steps.actions, None, pooled.tries.shape)
    by_action = (shown.sum(axis=0) + 0.5) / (np.sum(expected, axis=0) + 0.5)
    cells = np.flatnonzero(expected)
    cells = cells[:: len(cells) // MAX_TUNING + 1]
    counts, means = shown.ravel()[cells], np.ravel(expected * by_action)[cells]
    size = STRENGTHS[::-1, None]
    ways = gammaln(counts + size) - gammaln(size)  # A negative binomial, but for a constant.
    fits = (ways + xlogy(counts, means / (size + means)) - size * np.log1p(means / size)).sum(1)
    strength = STRENGTHS[::-1][np.argmax(fits)]
    odds = by_action * (shown + strength) / (expected * by_action + strength)
    return np.where((shown == 0) & (odds < AVOIDED), 0, odds)


def split_by_actions(pooled: Pooled) -> Ints:
    """Divide states whose contexts differ in their favourite action.

    Two states that differ mainly in which action works look alike to the decoder if each is seldom
    seen with the other's. Their contexts' choices give them away. But a state stays whole if its
    contexts are shown to fare alike, since pooling helps most where they try different things.
    """
    labels = pooled.states[:-1].copy()
    size = int(labels.max()) + 1
    order = np.argsort(labels, kind="stable")
    waiting = np.split(order, np.cumsum(np.bincount(labels))[:-1])
    while waiting:
        members = waiting.pop()
        side = _two_habits(pooled.tries[members])
        if side is not None and not _shown_alike(pooled, members, side):
            labels[members[side]], size = size, size + 1
            waiting += [members[side], members[~side]]
    return labels


def _two_habits(tries: Floats) -> Bools | None:
    """Return a division of contexts by their favourite action, if the evidence favours one."""
    if np.count_nonzero(tries.sum(axis=1)) < 2:
        return None
    expected = np.outer(tries.sum(axis=1), tries.sum(axis=0) / tries.sum())
    excess = tries - expected
    side = excess[:, np.sum(excess**2 / (expected + 1), axis=0).argmax()] > 0
    for _ in range(SPLIT_ROUNDS):
        counts, size, before = np.array([~side, side]) @ tries + 0.5, np.count_nonzero(side), side
        logs = np.log(counts / counts.sum(axis=1, keepdims=True))
        side = tries @ (logs[1] - logs[0]) > np.log((len(side) - size + 0.5) / (size + 0.5))
        if (side == before).all():
            break
    counts, prior = np.array([~side, side]) @ tries, np.full(tries.shape[1], 0.5)
    if not counts.any(axis=1).all() or counts[0].argmax() == counts[1].argmax():
        return None
    naming = _evidence(np.bincount(side) * 1.0, np.ones(2))
    gain = _evidence(counts, prior) - _evidence(counts.sum(axis=0), prior) + naming
    return side if gain > 0 else None


def _shown_alike(pooled: Pooled, members: Ints, side: Bools) -> bool:
    """Tell whether the action that each side favours is shown to lead the other side alike."""
    tries = pooled.tries[members]
    favourites = [np.argmax(~side @ tries), np.argmax(side @ tries)]
    cells = (members[:, None] * tries.shape[1] + favourites).ravel()
    # These rows are too few to repay SciPy's indexing.
    lifted, width = pooled.lifted, pooled.lifted.shape[1]
    sizes = lifted.indptr[cells + 1] - lifted.indptr[cells]
    entries = np.arange(sizes.sum()) + np.repeat(lifted.indptr[cells + 1] - sizes.cumsum(), sizes)
    places = (
        np.repeat((2 * side[:, None] + [0, 1]).ravel() * width, sizes) + lifted.indices[entries]
    )
    flows = np.bincount(places, lifted.data[entries], 4 * width).reshape(4, width)
    if flows.sum(axis=1).min() < MIN_TRIALS:
        return False
    flows = flows[:, flows.any(axis=0)]
    priors = STRENGTHS[:, None] * flows.sum(axis=0) / flows.sum()
    apart, together = (_evidence(counts, priors) for counts in (flows, flows[:2] + flows[2:]))
    return together >= apart


def _evidence(counts: Array, priors: Floats) -> float:
    """Return the Dirichlet-multinomial log-probability of rows of counts, under the best prior."""
    counts, priors = np.atleast_2d(counts), np.atleast_2d(priors)[:, None]
    rows = gammaln(counts.sum(axis=1) + priors.sum(axis=2)) - gammaln(priors.sum(axis=2))
    cells = gammaln(counts + priors) - gammaln(priors)
    return float(np.max(cells.sum(axis=(1, 2)) - rows.sum(axis=1)))
