"""What dynamic programming asks of a model, answered for each kind.

Contexts whose transitions are the same form a group: a latent state, or one context in the other
models and in one with endings. A `stage` is one step of a policy: action codes [x] or probabilities
[x, a].
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from bmdp_fast._kernels.planning import take_rows
from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.frozen import read_only
from bmdp_fast.data.labelled import terminals_of
from bmdp_fast.linalg.multigrid import Operator, solve_chain
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.occupancy import chances, going_totals, next_states, state_chain
from bmdp_fast.models.smoothed_mdp import SmoothedMDP, pooled_counts
from bmdp_fast.models.tabular_mdp import TabularMDP, table_of

Model = BlockMDP | TabularMDP | SmoothedMDP
ROUNDING = 1e-12  # A smaller chance of ending is none.


class Dynamics(ABC):
    """The transitions of a model, as linear maps."""

    def __init__(self, model: Model, groups: Ints) -> None:
        self.model = model
        self.groups = read_only(groups)
        self.n_groups = int(groups.max()) + 1
        self.terminal = terminals_of(model)

    def expect(self, values: Floats) -> Floats:
        """Return the mean of `values` at the next context, [x, a]."""
        means = self.ahead(values)
        return means if isinstance(self, SparseDynamics) else means[self.groups]

    def endings(self) -> Floats:
        """Return the chance [x, a] that a decision ends the episode."""
        going = np.ones(len(self.groups))
        going[self.terminal] = 0
        chances = 1 - self.expect(going)
        chances[chances < ROUNDING] = chances[self.terminal] = 0
        return chances

    @abstractmethod
    def ahead(self, values: Floats) -> Floats:
        """Return the mean of `values` at the next context, [group, a]."""

    @abstractmethod
    def advance(self, masses: Floats, stage: Array) -> Floats:
        """Return the mass of each context one step later."""

    @abstractmethod
    def solve(self, stage: Array, gains: Floats, discount: float, guess: Floats | None) -> Floats:
        """Return the discounted sum of `gains` [x], from each context."""

    @abstractmethod
    def visits(self, stage: Array, discount: float) -> Floats:
        """Return the discounted number of visits to each context."""


class BlockDynamics(Dynamics):
    """Each map costs O(n + S^2 A), and a solve is dense in the states."""

    model: BlockMDP

    def __init__(self, model: BlockMDP) -> None:
        n = model.n_contexts
        groups = model.decoding if model.endings is None else np.arange(n, dtype=np.int32)
        super().__init__(model, groups)
        parts = model.emissions, model.decoding, np.arange(n + 1, dtype=np.int32)
        self.emissions = sp.csc_array(parts, shape=(model.n_states, n))

    def ahead(self, values: Floats) -> Floats:
        return self._ahead_of_states(self.emissions @ values)

    def _ahead_of_states(self, states: Floats) -> Floats:
        model = self.model
        means = np.ascontiguousarray((model.transitions @ states).T)
        return means if model.endings is None else (1 - model.endings) * means[model.decoding]

    def advance(self, masses: Floats, stage: Array) -> Floats:
        return next_states(self.model, going_totals(self.model, masses, stage)) @ self.emissions

    def _system(self, stage: Array, discount: float) -> Floats:
        chain = state_chain(self.model, going_totals(self.model, self.model.emissions, stage))
        return np.eye(len(chain)) - discount * chain

    def solve(self, stage: Array, gains: Floats, discount: float, guess: Floats | None) -> Floats:
        states = np.linalg.solve(self._system(stage, discount), self.emissions @ gains)
        return gains + discount * select(self._ahead_of_states(states)[self.groups], stage)

    def visits(self, stage: Array, discount: float) -> Floats:
        second = next_states(self.model, going_totals(self.model, self.model.initial, stage))
        states = np.linalg.solve(self._system(stage, discount).T, discount * second)
        return self.model.initial + states @ self.emissions


class Shares(NamedTuple):
    """What each part of a `SparseDynamics` counts for in each cell [x, a]. None is nothing.

    `own` weighs the cell's row of the table, and `context` the rows of all the context's actions.
    `lifted` weighs the cell's next states, and `spare` the blocks' row for its state.
    """

    own: Floats | None
    context: Floats | None
    lifted: Floats | None
    spare: Floats


class SparseDynamics(Dynamics):
    """A sparse table [x * A + a, y], mixed with blocks. Rows lack the chance of an ending.

    The blocks are a `decoding`, `blocks` [s * A + a, t] and `emissions` [y]. `lifted` is the table
    summed over the next contexts of each state. Terminal contexts lead nowhere.
    """

    def __init__(
        self,
        model: Model,
        table: sp.csr_array,
        shares: Shares,
        decoding: Ints,
        blocks: Floats,
        emissions: Floats,
        lifted: sp.csr_array | None = None,
    ) -> None:
        n = model.n_contexts
        super().__init__(model, np.arange(n, dtype=np.int32))
        self.table, self.shares, self.lifted = table, shares, lifted
        self.decoding, self.blocks = decoding, blocks
        parts = emissions, decoding, np.arange(n + 1, dtype=np.int32)
        self.emissions = sp.csc_array(parts, shape=(blocks.shape[1], n))
        for share in shares:
            if share is not None:
                share[self.terminal] = 0
        self.backed = bool(shares.spare.any())

    def ahead(self, values: Floats) -> Floats:
        own, context, lifted, spare = self.shares
        if own is None:
            means = np.zeros(spare.shape)
        else:
            sums = (self.table @ values).reshape(spare.shape)
            means = own * sums
            if context is not None:
                means += context * sums.sum(axis=1, keepdims=True)
        if self.backed:
            states = self.emissions @ values
            means += spare * (self.blocks @ states).reshape(len(states), -1)[self.decoding]
            if lifted is not None:
                means += lifted * (self.lifted @ states).reshape(spare.shape)
        return means

    def _pick(self, share: Floats, stage: Array, columns: Ints | None = None) -> sp.csr_array:
        """Return a policy's weights [x, g * A + a], where g is x itself or ``columns[x]``."""
        n, n_actions = share.shape
        groups, size = (self.groups, n) if columns is None else (columns, self.blocks.shape[1])
        cells = groups.astype(np.int32 if share.size < 2**31 else np.int64) * n_actions
        if stage.ndim == 1:
            parts = select(share, stage), cells + stage, np.arange(n + 1, dtype=cells.dtype)
        else:
            cells = cells[:, None] + np.arange(n_actions, dtype=cells.dtype)
            rows = np.arange(n + 1, dtype=cells.dtype) * n_actions
            parts = (stage * share).ravel(), cells.ravel(), rows
        return sp.csr_array(parts, shape=(n, size * n_actions))

    def _table_weights(self, stage: Array) -> sp.csr_array | None:
        own, context = self.shares[:2]
        if own is None or context is None:
            return None if own is None else self._pick(own, stage)
        weights = chances(stage, own.shape[1]) * own + select(context, stage)[:, None]
        return self._pick(weights, np.broadcast_to(1.0, own.shape))

    def chain(self, stage: Array, discount: float = 1.0) -> sp.csr_array:
        """Return the part [x, y] of a policy's discounted chain that comes from the table."""
        own, table, shape = self.shares.own, self.table, (self.n_groups,) * 2
        if own is None:
            return sp.csr_array(shape)
        if stage.ndim > 1 or self.shares.context is not None:
            return discount * (self._table_weights(stage) @ table)
        rows = np.arange(0, own.size, own.shape[1]) + stage
        indptr = np.zeros(len(rows) + 1, table.indptr.dtype)
        np.cumsum(table.indptr[1:].take(rows) - table.indptr.take(rows), out=indptr[1:])
        indices, data = np.empty(indptr[-1], table.indices.dtype), np.empty(indptr[-1])
        starts, targets, values = map(read_only, (table.indptr, table.indices, table.data))
        take_rows(starts, targets, values, rows, discount * own.take(rows), indices, data)
        return sp.csr_array((data, indices, indptr), shape=shape)

    def through_states(self, stage: Array, discount: float) -> Operator | None:
        """Return the map that the rest of that chain makes of values, if there is a rest."""
        if not self.backed:
            return None
        onward = discount * self.to_states(stage)
        return lambda values: onward @ (self.emissions @ values)

    def to_states(self, stage: Array) -> LinearOperator:
        """Return the rest of a policy's chain, as far as the next state: [x, t]."""
        spared = self._pick(self.shares.spare, stage, self.decoding)
        if spared.shape[0] < spared.shape[1]:  # The product is smaller than the blocks.
            operator = aslinearoperator(spared @ self.blocks)
        else:
            operator = aslinearoperator(spared) @ aslinearoperator(self.blocks)
        if self.shares.lifted is None:
            return operator
        return operator + aslinearoperator(self._pick(self.shares.lifted, stage) @ self.lifted)

    def advance(self, masses: Floats, stage: Array) -> Floats:
        weights = self._table_weights(stage)
        moved = self.to_states(stage).rmatvec(masses) @ self.emissions
        return moved if weights is None else moved + masses @ weights @ self.table

    def solve(self, stage: Array, gains: Floats, discount: float, guess: Floats | None) -> Floats:
        chain, rest = self.chain(stage, discount), self.through_states(stage, discount)
        return solve_chain(chain, gains, low_rank=rest, guess=guess).values

    def visits(self, stage: Array, discount: float) -> Floats:
        onward = discount * self.to_states(stage).H
        found = solve_chain(
            self.chain(stage, discount).T,
            self.model.initial,
            low_rank=lambda masses: self.emissions.T @ (onward @ masses),
        )
        return np.maximum(found.values, 0)


def select(table: Array, stage: Array) -> Array:
    """Return the entry of each row of `table` [x, a] that a policy picks, or their mean."""
    if stage.ndim == 1:
        if table.flags.c_contiguous:  # One index is thrice as quick as two.
            return table.take(np.arange(0, table.size, table.shape[1]) + stage)
        return table[np.arange(len(stage)), stage]
    return np.einsum("xa,xa->x", table, stage)


def _tabular_dynamics(model: TabularMDP) -> SparseDynamics:
    """Return the table, backed by one state that emits the fallback."""
    table, shape = table_of(model), (model.n_contexts, model.n_actions)
    unknown = (np.diff(table.indptr) == 0).reshape(shape)
    going = np.ones(shape) if model.endings is None else 1 - model.endings
    shares = Shares(going, None, None, going * unknown)
    one_state = np.zeros(shape[0], np.int32), np.ones((shape[1], 1)), model.fallback
    return SparseDynamics(model, table, shares, *one_state)


def _smoothed_dynamics(model: SmoothedMDP) -> SparseDynamics:
    """Unroll the levels of `models.smoothing`, leaving out those with an infinite weight."""
    pooled, (alpha, beta, _, gamma) = pooled_counts(model), model.weights
    tries, delta = pooled.tries, model.deltas[model.decoding, None]
    left = 1 / (1 + tries / alpha)
    own = None if min(alpha, beta) == np.inf else left / alpha
    context = lifted = None
    if own is not None and beta < np.inf:
        context = left / (tries.sum(axis=1, keepdims=True) - tries + beta)
        own, left = own - context, beta * context
    if delta.min() < np.inf:
        lifted, left = left / (tries + delta), left / (1 + tries / delta)
    n, size = model.n_contexts, len(pooled.flows)
    return SparseDynamics(
        model,
        sp.csr_array((tries.size, n)) if own is None else pooled.table[:, :-1],
        Shares(own, context, lifted, left),
        model.decoding,
        pooled.transitions(gamma)[:, :, :-1].reshape(-1, size),
        pooled.emissions()[:-1],
        None if lifted is None else pooled.lifted[:, :-1],
    )


def has_endings(model: Model) -> bool:
    """Tell whether a model's episodes can end outside its terminal contexts."""
    if isinstance(model, SmoothedMDP):
        return bool(pooled_counts(model).arrivals[-1])
    return model.endings is not None


def dynamics_of(model: Any) -> Dynamics:
    """Return the dynamics of any kind of model."""
    if isinstance(model, BlockMDP):
        return BlockDynamics(model)
    if isinstance(model, TabularMDP):
        return _tabular_dynamics(model)
    if isinstance(model, SmoothedMDP):
        return _smoothed_dynamics(model)
    raise TypeError(
        f"model must be a BlockMDP or a TabularMDP or a SmoothedMDP, got {type(model).__name__}. "
        "A fitted decoder keeps its own in model_."
    )
