"""Arithmetic on flows: the transitions M [action, state, next state] between latent states.

With p and q at their best, the log-likelihood of a labelling is, up to a constant,

    sum of M_a(s, t) log( M_a(s, t) / (M_a(s, .) M(., t)) )

Everything here is measured in nats above the model with one state.
"""

import numpy as np
from scipy.special import gammaln

from bmdp_fast._kernels.types import Floats
from bmdp_fast._kernels.vectors import padded

STRENGTHS = 2.0 ** np.arange(-2, 13)


def _xlogx(values: Floats) -> Floats:
    return values * np.log(np.maximum(values, 1e-300))


def gain(flows: Floats) -> float:
    """Return the profile log-likelihood."""
    margins = _xlogx(flows.sum(axis=2)).sum() + _xlogx(flows.sum(axis=(0, 1))).sum()
    return float(_xlogx(flows).sum() - margins + _xlogx(flows.sum()))


def arrival_shares(flows: Floats) -> Floats:
    """Return each state's share of the arrivals, never zero."""
    arrivals = flows.sum(axis=(0, 1)) + 0.5
    return arrivals / arrivals.sum()


def smoothed(flows: Floats, strength: float = 1.0) -> Floats:
    """Return p, with `strength` imaginary transitions a row that follow the arrival shares."""
    rows = flows + strength * arrival_shares(flows)
    return rows / rows.sum(axis=2, keepdims=True)


def affinities(flows: Floats) -> Floats:
    """Return how much likelier than chance each transition is."""
    return smoothed(flows) / arrival_shares(flows)


def marginal_gain(flows: Floats) -> tuple[float, float]:
    """Return the log-likelihood with p integrated out, and the prior strength that maximises it.

    Each row of p has a Dirichlet prior centred on the arrival shares.
    """
    shares, used = arrival_shares(flows), flows > 1e-3
    cells, rows = flows[used], flows.sum(axis=2).ravel()
    strengths = STRENGTHS[:, None]
    columns = np.nonzero(used)[2]
    values = (
        gammaln(cells + strengths * shares[columns]).sum(axis=1)
        - gammaln(strengths * shares) @ np.bincount(columns, minlength=len(shares))
        - (gammaln(rows + strengths) - gammaln(strengths)).sum(axis=1)
    )
    return float(values.max() - cells @ np.log(shares[columns])), float(STRENGTHS[values.argmax()])


def as_table(leaving: Floats, arriving: Floats, fill: float, dtype: type = np.float32) -> Floats:
    """Lay out two arrays [action, state, next state] as a kernel's table."""
    n_actions, size, _ = leaving.shape
    table: Floats = np.full((2 * n_actions, size, padded(size)), fill, dtype)
    table[:n_actions, :, :size] = leaving.transpose(0, 2, 1)
    table[n_actions:, :, :size] = arriving
    return table


def _pooling(rows: Floats, state: int) -> Floats:
    """Return the rise in the sum of x log x on adding row `state` to each row."""
    used = np.flatnonzero(rows[state] > 0)
    rows = rows[:, used]
    apart = _xlogx(rows).sum(axis=1)
    return _xlogx(rows + rows[state]).sum(axis=1) - apart - apart[state]


def merge_losses(flows: Floats, state: int) -> Floats:
    """Return the log-likelihood lost by merging `state` with each other state."""
    size = flows.shape[1]
    rows, columns = flows.transpose(1, 0, 2), flows.transpose(2, 0, 1)
    change = (
        _pooling(rows.reshape(size, -1), state)
        + _pooling(columns.reshape(size, -1), state)
        - _pooling(rows.sum(axis=2), state)
        - _pooling(columns.sum(axis=(1, 2))[:, None], state)
    )
    # Rows and columns were pooled apart, but the pair's four own cells become one.
    ours, theirs = flows[:, state, state, None], flows.diagonal(axis1=1, axis2=2)
    out, back = flows[:, state], flows[:, :, state]
    plus = _xlogx(
        np.stack(np.broadcast_arrays(ours + theirs + out + back, ours, theirs, out, back))
    )
    minus = _xlogx(np.stack([ours + out, theirs + back, ours + back, theirs + out]))
    losses = -change - plus.sum(axis=(0, 1)) + minus.sum(axis=(0, 1))
    losses[state] = np.inf
    return losses


def all_merge_losses(flows: Floats, first: int) -> Floats:
    """Return `merge_losses` for every pair, infinite where either state is before `first`."""
    losses = np.full(flows.shape[1:], np.inf)
    for state in range(first, len(losses)):
        losses[state, first:] = merge_losses(flows, state)[first:]
    return losses


def naming_costs(sizes: Floats) -> Floats:
    """Return, for each pair of states, the nats needed to say which of the two a context is in."""
    return _xlogx(sizes[:, None] + sizes) - _xlogx(sizes[:, None]) - _xlogx(sizes)


def regrouped(flows: Floats, groups: np.ndarray) -> Floats:
    """Return the flows once state s has joined group ``groups[s]``."""
    member = np.eye(groups.max() + 1)[groups]
    return member.T @ flows @ member


def merge_down(flows: Floats, first: int, size: int) -> np.ndarray:
    """Merge the most alike free states until `size` states remain; return each one's group."""
    groups = np.arange(flows.shape[1])
    losses = all_merge_losses(flows, first)
    while len(losses) > size:
        # Other pairs' losses change little, so only those of the merged state are renewed.
        kept, gone = sorted(np.unravel_index(losses.argmin(), losses.shape))
        step = np.insert(np.arange(len(losses) - 1), gone, kept)
        flows, groups = regrouped(flows, step), step[groups]
        losses = np.delete(np.delete(losses, gone, axis=0), gone, axis=1)
        losses[kept, first:] = losses[first:, kept] = merge_losses(flows, int(kept))[first:]
    return groups
