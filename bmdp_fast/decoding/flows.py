"""Arithmetic on flows: the transitions M [action, state, next state] between latent states.

With p and q at their best, the log-likelihood of a labelling is, up to a constant,

    sum of M_a(s, t) log( M_a(s, t) / (M_a(s, .) M(., t)) )

Everything here is measured in nats above the model with one state.
"""

import numpy as np

from bmdp_fast._kernels import flows as kernels
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._kernels.vectors import padded

STRENGTHS = [2.0**power for power in range(-2, 15, 2)]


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
    flows, shares = np.ascontiguousarray(flows), arrival_shares(flows)
    return max((kernels.marginal_gain(flows, shares, strength), strength) for strength in STRENGTHS)


def as_table(leaving: Floats, arriving: Floats, fill: float, dtype: type = np.float32) -> Floats:
    """Lay out two arrays [action, state, next state] as a kernel's table."""
    n_actions, size, _ = leaving.shape
    table: Floats = np.full((2 * n_actions, size, padded(size)), fill, dtype)
    table[:n_actions, :, :size] = leaving.transpose(0, 2, 1)
    table[n_actions:, :, :size] = arriving
    return table


def merge_losses(flows: Floats, first: int) -> Floats:
    """Return the log-likelihood lost by merging each pair of states; infinite before `first`."""
    losses = np.full(flows.shape[1:], np.inf)
    tables = np.ascontiguousarray(flows), flows.sum(axis=2), flows.sum(axis=(0, 1))
    for state in range(first, len(losses)):
        kernels.merge_losses(*tables, state, state + 1, losses)
    return losses


def naming_costs(sizes: Floats) -> Floats:
    """Return, for each pair of states, the nats needed to say which of the two a context is in."""
    return _xlogx(sizes[:, None] + sizes) - _xlogx(sizes[:, None]) - _xlogx(sizes)


def merge_down(flows: Floats, first: int, size: int) -> Ints:
    """Merge the most alike free states until `size` states remain; return each one's group."""
    groups, flows, losses = np.arange(flows.shape[1]), flows.copy(), merge_losses(flows, first)
    merged = np.zeros(len(groups), dtype=bool)
    for _ in range(len(groups) - size):
        kept, gone = sorted(divmod(int(losses.argmin()), len(groups)))
        groups[groups == gone], merged[gone] = kept, True
        flows[:, kept] += flows[:, gone]
        flows[:, :, kept] += flows[:, :, gone]
        flows[:, gone] = flows[:, :, gone] = 0
        # Other pairs' losses change little, so only those of the merged state are renewed.
        kernels.merge_losses(flows, flows.sum(axis=2), flows.sum(axis=(0, 1)), kept, first, losses)
        losses[merged] = losses[:, merged] = np.inf
    return (np.cumsum(~merged) - 1)[groups].astype(np.uint16)
