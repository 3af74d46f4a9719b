"""The long-run share of time in each context.

This is the limit of the time average from ``model.initial``, which exists for every finite chain.
Each closed class gets its chance of being reached, spread by its own stationary distribution.
Both come from linear solves, so periods do not matter.
"""

import warnings
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from scipy.sparse.csgraph import connected_components

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.linalg.multigrid import solve_chain
from bmdp_fast.models.dynamics import Model, SparseDynamics, dynamics_of, select
from bmdp_fast.models.occupancy import (
    check_block_mdp,
    next_states,
    policy_stages,
    state_chain,
    state_totals,
)
from bmdp_fast.models.smoothed_mdp import SmoothedMDP, pooled_counts

ANCHOR_STEPS = 100  # Enough to find a common node, which need not be the commonest.
MAX_RETURN_TIME = 1e10  # A solve's relative error is about this many roundings.
MAX_ELIMINATED = 2000  # Exact elimination is dense and cubic: seconds at this size.


@single_threaded()
def stationary_distribution(model: Model, policy: ArrayLike | None = None) -> Floats:
    """Return the long-run share of time in each context, starting from ``model.initial``.

    The chain may be periodic or disconnected. Transient contexts get zero.

    Parameters
    ----------
    model : BlockMDP, TabularMDP or SmoothedMDP
    policy : array, optional
        Action codes [x] or probabilities [x, a]. None is uniform.

    Examples
    --------
    >>> from bmdp_fast import TabularMDP
    >>> swap_or_stay = TabularMDP([[0, 1, 0], [1, 0, 0], [0, 0, 1]], initial=[0.8, 0, 0.2])
    >>> stationary_distribution(swap_or_stay)
    array([0.4, 0.4, 0.2])
    """
    dynamics = dynamics_of(model)
    stage = policy_stages(policy, model, None)[0]
    if not isinstance(dynamics, SparseDynamics):
        blocks = check_block_mdp(model)
        chain = state_chain(blocks, state_totals(blocks, blocks.emissions, stage))
        second = next_states(blocks, state_totals(blocks, blocks.initial, stage))
        return long_run(chain, second)[blocks.decoding] * blocks.emissions
    absorbing = np.isin(dynamics.groups, dynamics.terminal)
    chain = dynamics.chain(stage) + sp.diags_array(absorbing.astype(np.float64))
    if isinstance(model, SmoothedMDP) and pooled_counts(model).arrivals[-1]:
        raise ValueError(
            "The model's episodes end outside its terminal contexts, so in the long run they are "
            "in no context. Build it from TransitionCounts, which hold no endings."
        )
    if not select(dynamics.shares.spare, stage).any():
        return long_run(chain, model.initial)
    # The blocks lead through a node per state, which keeps the chain sparse and takes no time.
    size = dynamics.emissions.shape[0]
    onward = sp.csr_array(dynamics.to_states(stage) @ np.eye(size))
    chain = sp.block_array([[chain, onward], [dynamics.emissions, None]])
    return long_run(chain, np.append(model.initial, np.zeros(size)), n_timed=model.n_contexts)


def long_run(chain: Any, start: Floats, *, n_timed: int | None = None) -> Floats:
    """Return the limiting time average of a stochastic matrix, on its first `n_timed` nodes."""
    chain = sp.csr_array(chain, copy=True)
    chain.eliminate_zeros()
    n_classes, classes = connected_components(chain, connection="strong")
    edges = chain.tocoo()
    leaky = np.zeros(n_classes, dtype=bool)
    leaky[classes[edges.row[classes[edges.row] != classes[edges.col]]]] = True
    transient, closed = np.flatnonzero(leaky[classes]), np.flatnonzero(~leaky[classes])

    reached = np.zeros(n_classes)
    if n_classes - leaky.sum() == 1:
        reached[~leaky] = 1
    else:
        arrivals = start + _visits(chain, transient, start) @ chain
        reached = np.bincount(classes[closed], arrivals[closed], n_classes)

    # Between two visits to an anchor, the visits to a node are in proportion to its share.
    anchors = _anchors(chain, classes)[~leaky]
    shares = np.zeros(len(start))
    shares[anchors] = 1
    others = np.setdiff1d(closed, anchors)
    reliable = _returns_soon(chain[others][:, others])
    if reliable or len(closed) > MAX_ELIMINATED:
        if not reliable:
            warnings.warn(
                "Parts of the chain exchange so rarely that their shares may be wrong. Above "
                f"{MAX_ELIMINATED} contexts there is no exact method: decode the chain first.",
                stacklevel=4,
            )
        shares += _visits(chain, others, shares @ chain)
    else:
        for closed_class in np.flatnonzero(~leaky):
            own = np.flatnonzero(classes == closed_class)
            shares[own] = _eliminate(chain[own][:, own].toarray())
    shares, classes = shares[:n_timed], classes[:n_timed]
    totals = np.bincount(classes, shares, n_classes)
    return shares * (reached / reached.sum() / np.where(totals > 0, totals, 1))[classes]


def _returns_soon(chain: Any) -> bool:
    """Tell whether every node leaves a substochastic chain soon enough for a solve to be sound."""
    try:
        times = solve_chain(chain, np.ones(chain.shape[0])).values
    except np.linalg.LinAlgError:
        return False
    return bool(((times > 0) & (times < MAX_RETURN_TIME)).all())


def _eliminate(chain: Floats) -> Floats:
    """Return an irreducible chain's shares, without subtracting (Grassmann, Taksar and Heyman)."""
    for node in range(len(chain) - 1, 0, -1):
        chain[:node, node] /= chain[node, :node].sum()
        entering = np.flatnonzero(chain[:node, node])
        chain[entering, :node] += np.outer(chain[entering, node], chain[node, :node])
    shares = np.ones(len(chain))
    for node in range(1, len(chain)):
        shares[node] = shares[:node] @ chain[:node, node]
        shares[: node + 1] /= max(shares[node], 1)
    return shares


def _visits(chain: Any, nodes: Ints, entering: Floats) -> Floats:
    """Return the expected visits to each of `nodes` before the chain first leaves them."""
    visits = np.zeros(len(entering))
    visits[nodes] = solve_chain(chain[nodes][:, nodes].T, entering[nodes]).values
    return np.maximum(visits, 0)


def _anchors(chain: Any, classes: Ints) -> Ints:
    """Return a much visited node of each class: a rare one makes the solve ill-conditioned."""
    masses, backward = np.ones(len(classes)), sp.csr_array(chain.T)
    for _ in range(ANCHOR_STEPS):
        masses = (masses + backward @ masses) / 2
    order = np.lexsort((masses, classes))
    return order[np.cumsum(np.bincount(classes)) - 1]
