"""The long-run share of time in each context.

This is the limit of the time average from ``model.initial``, which exists for every finite chain.
Each closed class gets its chance of being reached, spread by its own stationary distribution.
Both come from linear solves, so periods do not matter.

Between two visits to one node, the anchor, the visits to each other node are in proportion to its
share. A solve finds those only if every node gets back to the anchor soon. So each part that is
slow to get back has an anchor too, the chain is watched only while it is at an anchor, and that
small chain is solved by an elimination that loses no digit, however weak its links.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from scipy.sparse.csgraph import connected_components

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.linalg.multigrid import solve_chain
from bmdp_fast.models.dynamics import Model, SparseDynamics, dynamics_of, has_endings, select
from bmdp_fast.models.endings import endings_error
from bmdp_fast.models.occupancy import (
    check_block_mdp,
    next_states,
    policy_stages,
    state_chain,
    state_totals,
)

ANCHOR_STEPS = 100  # Enough to find a common node, which need not be the commonest.
MAX_RETURN_TIME = 1e9  # The visits' relative error is at most this many times their residual.
RESIDUAL = 1e-14  # Relative to a node's own visits: a few dozen roundings.
ERROR = 1e-6  # Of the shares. A residual that cannot add up to so much is left.
MAX_ROUNDS = 100  # A solve gains six digits or more, and floats span about 300.
WEAK = 1e-6  # Of a node's likeliest move. A part with no likelier way out is anchored at once.
MAX_ELIMINATED = 2000  # Exact elimination is dense and cubic: seconds at this size.
MAX_WORK = 1e8  # Anchors times transitions, since each anchor takes its own solves: minutes.


@single_threaded()
def stationary_distribution(model: Model, policy: ArrayLike | None = None) -> Floats:
    """Return the long-run share of time in each context, starting from ``model.initial``.

    The chain may be periodic or disconnected. Transient contexts get zero. Parts that exchange
    very rarely get their true shares, or else a ValueError says why they cannot.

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
    if has_endings(model):
        raise endings_error()
    stage = policy_stages(policy, model, None)[0]
    if not isinstance(dynamics, SparseDynamics):
        blocks = check_block_mdp(model)
        chain = state_chain(blocks, state_totals(blocks, blocks.emissions, stage))
        second = next_states(blocks, state_totals(blocks, blocks.initial, stage))
        return long_run(chain, second)[blocks.decoding] * blocks.emissions
    absorbing = np.isin(dynamics.groups, dynamics.terminal)
    chain = dynamics.chain(stage) + sp.diags_array(absorbing.astype(np.float64))
    if not select(dynamics.shares.spare, stage).any():
        return long_run(chain, model.initial)
    # The blocks lead through a node per state, which keeps the chain sparse and takes no time.
    size = dynamics.emissions.shape[0]
    onward = sp.csr_array(dynamics.to_states(stage) @ np.eye(size))
    chain = sp.block_array([[chain, onward], [dynamics.emissions, None]])
    return long_run(chain, np.append(model.initial, np.zeros(size)), n_timed=model.n_contexts)


def long_run(chain: Any, start: Floats, *, n_timed: int | None = None) -> Floats:
    """Return the limiting time average of a stochastic matrix, on its first `n_timed` nodes."""
    # Staying put only scales a node's share. Without it, no chance is one minus another.
    moves = sp.csr_array(chain)
    moves = moves - sp.diags_array(moves.diagonal())
    n_classes, classes = connected_components(moves, connection="strong")
    leaky = _can_be_left(moves, classes)
    transient, closed = np.flatnonzero(leaky[classes]), np.flatnonzero(~leaky[classes])
    if n_classes - leaky.sum() == 1:
        reached: Array = (~leaky).astype(np.float64)
    else:
        arrivals = _arrivals(moves, transient, start)
        reached = np.bincount(classes[closed], arrivals[closed], n_classes)
    shares = np.zeros(len(start))
    shares[closed] = _shares(moves[closed][:, closed], classes[closed])
    shares, classes = shares[:n_timed], classes[:n_timed]
    totals = np.bincount(classes, shares, n_classes)
    return shares * (reached / reached.sum() / np.where(totals > 0, totals, 1))[classes]


def _can_be_left(moves: sp.csr_array, parts: Ints) -> Bools:
    """Flag the parts from which some move leads to another."""
    edges = moves.tocoo()
    leaving = parts[edges.row] != parts[edges.col]
    return np.bincount(parts[edges.row[leaving]], minlength=parts.max() + 1) > 0


def _arrivals(moves: sp.csr_array, transient: Ints, start: Floats) -> Floats:
    """Return numbers in proportion to the chance that each closed node is the first one reached.

    They follow from the shares of a chain which then starts again, by way of one more node.
    """
    rows, closed = moves[transient], np.ones(len(start))
    closed[transient] = 0
    leaving, entering = sp.coo_array((rows @ closed)[:, None]), sp.coo_array(start[transient][None])
    again = sp.block_array([[rows[:, transient], leaving], [entering, None]], format="csr")
    classes = connected_components(again, connection="strong")[1]
    met = np.flatnonzero(classes == classes[-1])
    shares = _shares(again[met][:, met], classes[met])
    return shares[-1] * start + shares[:-1] @ rows[met[:-1]]


def _shares(moves: sp.csr_array, classes: Ints) -> Floats:
    """Return numbers in proportion to the shares within each class. All the classes are closed."""
    pace = moves.sum(axis=1)
    pace[pace == 0] = 1
    jumps = sp.csr_array(sp.diags_array(1 / pace) @ moves)
    anchored = _anchors(jumps)
    split = np.bincount(classes, anchored) > 1
    visits = (anchored & ~split[classes]).astype(np.float64)
    others = np.flatnonzero(~anchored & ~split[classes])
    negligible = ERROR / MAX_RETURN_TIME * pace.min() / pace.max()
    visits[others] = _visits(jumps[others][:, others], (visits @ jumps)[others], negligible)
    for each in np.flatnonzero(split):
        own = np.flatnonzero(classes == each)
        visits[own] = _visits_among_anchors(jumps[own][:, own], anchored[own])
    return visits / pace


def _anchors(jumps: sp.csr_array) -> Bools:
    """Flag a few nodes, at least one in each class, of which every other node soon reaches one.

    They are much visited ones, since a rare one is not reached soon.
    """
    strong, likeliest = jumps.copy(), jumps.max(axis=1).toarray()
    strong.data *= strong.data >= WEAK * np.repeat(likeliest, np.diff(jumps.indptr))
    strong.eliminate_zeros()
    masses, backward = np.ones(jumps.shape[0]), sp.csr_array(jumps.T)
    for _ in range(ANCHOR_STEPS):
        masses = (masses + backward @ masses) / 2
    anchored = np.zeros(len(masses), dtype=bool)
    anchored[_heaviest_in_traps(strong, masses)] = True
    for _ in range(MAX_ROUNDS):
        others = np.flatnonzero(~anchored)
        # Giving up at this rate keeps the system solvable, and the times under the limit.
        inner = (1 - 1 / MAX_RETURN_TIME) * jumps[others][:, others]
        times = solve_chain(inner, np.ones(len(others))).values
        if not (slow := times > MAX_RETURN_TIME / 2).any():
            return anchored
        masses, nodes = solve_chain(inner.T, slow.astype(np.float64)).values[slow], others[slow]
        anchored[nodes[_heaviest_in_traps(strong[nodes][:, nodes], masses)]] = True
    raise _too_rarely(f"more than {MAX_ROUNDS} searches keep finding more such parts")


def _heaviest_in_traps(moves: sp.csr_array, masses: Floats) -> Ints:
    """Return the node with the most mass in each part that no move leaves."""
    parts = connected_components(moves, connection="strong")[1]
    heaviest = np.lexsort((masses, parts))[np.cumsum(np.bincount(parts)) - 1]
    return heaviest[~_can_be_left(moves, parts)]


def _visits_among_anchors(jumps: sp.csr_array, anchored: Bools) -> Floats:
    """Return numbers in proportion to the shares of an irreducible chain with several anchors."""
    if len(anchored) <= MAX_ELIMINATED:
        return _eliminate(jumps.toarray())
    anchors, others = np.flatnonzero(anchored), np.flatnonzero(~anchored)
    if len(anchors) > MAX_ELIMINATED or len(anchors) * jumps.nnz > MAX_WORK:
        raise _too_rarely(f"{len(anchors):,} such parts are too many at this size")
    inner, entering = jumps[others][:, others], jumps[anchors][:, others]
    leaving, watched = jumps[others][:, anchors], jumps[anchors][:, anchors].toarray()
    for row in range(len(anchors)):
        watched[row] += _visits(inner, entering[[row]].toarray()[0], 0) @ leaving
    visits = np.zeros(len(anchored))
    visits[anchors] = _eliminate(watched)
    visits[others] = _visits(inner, visits[anchors] @ entering, 0)
    return visits


def _visits(inner: sp.csr_array, entering: Floats, negligible: float) -> Floats:
    """Return the expected visits to each node of a substochastic chain, the rarest ones too.

    A solve is only right to within a share of its largest number. So what it leaves unbalanced at
    rarer nodes is solved for in turn, until the total of that is `negligible`.
    """
    visits, backward = np.zeros(len(entering)), sp.csr_array(inner.T)
    for done in range(MAX_ROUNDS):
        residual = entering + backward @ visits - visits
        # The allowance grows, or rounding at a settled node would again drown the rarer ones.
        residual[np.abs(residual) <= done * RESIDUAL * visits + np.finfo(float).tiny] = 0
        if np.abs(residual).sum() <= negligible:
            return visits
        visits = np.maximum(visits + solve_chain(backward, residual).values, 0)
    raise _too_rarely("the visits to the contexts between them do not settle")


def _too_rarely(cause: str) -> ValueError:
    return ValueError(
        f"Parts of the chain exchange so rarely that their shares cannot be found: {cause}. "
        "Decode the chain first, or take each part on its own."
    )


def _eliminate(chain: Floats) -> Floats:
    """Return an irreducible chain's shares, without subtracting (Grassmann, Taksar and Heyman)."""
    for node in range(len(chain) - 1, 0, -1):
        leaving, entering = chain[node, :node].sum(), np.flatnonzero(chain[:node, node])
        if leaving < np.finfo(float).tiny or not len(entering):
            raise _too_rarely("the chance of a crossing is too small for a float")
        chain[:node, node] /= leaving
        chain[entering, :node] += np.outer(chain[entering, node], chain[node, :node])
    # Shares on a barrier may be too small for a float, while those beyond it are large.
    logs = np.zeros(len(chain))
    for node in range(1, len(chain)):
        entering = np.flatnonzero(chain[:node, node])
        logs[node] = np.logaddexp.reduce(logs[entering] + np.log(chain[entering, node]))
    return np.exp(logs - logs.max())
