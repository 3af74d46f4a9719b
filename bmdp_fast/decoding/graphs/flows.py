"""Arithmetic on flows: the transitions M [action, state, next state] between latent states.

With p and q at their best, the log-likelihood of a labelling is, up to a constant,

    sum of M_a(s, t) log( M_a(s, t) / (M_a(s, .) M(., t)) )

Everything here is measured in nats above the model with one state.
"""

import numpy as np

from bmdp_fast._kernels import flows as kernels
from bmdp_fast._kernels.types import Floats
from bmdp_fast._kernels.vectors import padded

STRENGTHS = 2.0 ** np.arange(-2, 15, 2)  # Imaginary transitions per row of p.
SMALL_COUNTS = 32  # Whole counts below this are looked up, since lgamma is slow.


def gain(flows: Floats) -> float:
    """Return the profile log-likelihood."""
    return kernels.gain(np.ascontiguousarray(flows))


def arrival_shares(flows: Floats) -> Floats:
    """Return each state's share of the arrivals, never zero."""
    arrivals = flows.sum(axis=(0, 1)) + 0.5
    return arrivals / arrivals.sum()


def smoothed(flows: Floats, strength: float = 1.0) -> Floats:
    """Return p, with `strength` imaginary transitions per row that follow the arrival shares."""
    rows = flows + strength * arrival_shares(flows)
    return rows / rows.sum(axis=2, keepdims=True)


def affinities(flows: Floats, strength: float = 1.0) -> Floats:
    """Return how much likelier than chance each transition is."""
    return smoothed(flows, strength) / arrival_shares(flows)


def marginal_gain(flows: Floats) -> tuple[float, float]:
    """Return the log-likelihood with p integrated out, and the prior strength that maximises it.

    Each row of p has a Dirichlet prior centred on the arrival shares.
    """
    shares, known = np.empty(flows.shape[2]), np.empty((SMALL_COUNTS, flows.shape[2]))
    return kernels.best_marginal_gain(np.ascontiguousarray(flows), shares, STRENGTHS, known)


def as_table(leaving: Floats, arriving: Floats, fill: float, dtype: type = np.float32) -> Floats:
    """Lay out two arrays [action, state, next state] as a kernel's table."""
    n_actions, size, _ = leaving.shape
    table: Floats = np.full((2 * n_actions, size, padded(size)), fill, dtype)
    table[:n_actions, :, :size] = leaving.transpose(0, 2, 1)
    table[n_actions:, :, :size] = arriving
    return table


def tables(flows: Floats, dtype: type) -> tuple[Floats, Floats, Floats]:
    """Return the flows as a table, its margins [action + 1, state] and its diagonal.

    The margins are the departures by each action, and then the arrivals.
    """
    n_actions, size, _ = flows.shape
    margins: Floats = np.zeros((n_actions + 1, padded(size)), dtype)
    margins[:-1, :size], margins[-1, :size] = flows.sum(axis=2), flows.sum(axis=(0, 1))
    diagonal: Floats = np.zeros((n_actions, padded(size)), dtype)
    diagonal[:, :size] = flows.diagonal(axis1=1, axis2=2)
    return as_table(flows, flows, 0, dtype), margins, diagonal
