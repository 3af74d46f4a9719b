"""What dynamic programming asks of a model, answered for each kind.

Contexts whose transitions are the same form a group: a latent state, or in a tabular model one
context. A `stage` is one step of a policy: action codes [x] or probabilities [x, a].
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import scipy.sparse as sp

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.frozen import read_only
from bmdp_fast.data.ids import terminal_codes
from bmdp_fast.linalg.multigrid import solve_chain
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.occupancy import next_states, state_chain, state_totals
from bmdp_fast.models.tabular_mdp import TabularMDP

Model = BlockMDP | TabularMDP


class Dynamics(ABC):
    """The transitions of a model, as linear maps."""

    def __init__(self, model: Model, groups: Ints) -> None:
        self.model = model
        self.groups = read_only(groups)
        self.n_groups = int(groups.max()) + 1
        self.terminal = terminal_codes(model.context_ids, model.terminal_contexts)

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
        super().__init__(model, model.decoding)
        n = model.n_contexts
        parts = model.emissions, model.decoding, np.arange(n + 1, dtype=np.int32)
        self.emissions = sp.csc_array(parts, shape=(model.n_states, n))

    def ahead(self, values: Floats) -> Floats:
        return np.ascontiguousarray((self.model.transitions @ (self.emissions @ values)).T)

    def advance(self, masses: Floats, stage: Array) -> Floats:
        return next_states(self.model, state_totals(self.model, masses, stage)) @ self.emissions

    def _system(self, stage: Array, discount: float) -> Floats:
        chain = state_chain(self.model, state_totals(self.model, self.model.emissions, stage))
        return np.eye(len(chain)) - discount * chain

    def solve(self, stage: Array, gains: Floats, discount: float, guess: Floats | None) -> Floats:
        states = np.linalg.solve(self._system(stage, discount), self.emissions @ gains)
        return gains + discount * select((self.model.transitions @ states).T[self.groups], stage)

    def visits(self, stage: Array, discount: float) -> Floats:
        second = next_states(self.model, state_totals(self.model, self.model.initial, stage))
        states = np.linalg.solve(self._system(stage, discount).T, discount * second)
        return self.model.initial + states @ self.emissions


class SparseDynamics(Dynamics):
    """A sparse table, whose rows hand whatever mass they lack to a Block MDP.

    Row ``x * A + a`` of `table` is mixed with ``spare[x, a]`` of that row in `backing`. With
    `pooled`, it is also mixed with ``borrowed[x, a]`` times ``pooled[x]``.
    """

    def __init__(
        self,
        model: Model,
        table: Any,
        spare: Floats,
        backing: BlockMDP,
        pooled: Any = None,
        borrowed: Floats | None = None,
    ) -> None:
        super().__init__(model, np.arange(model.n_contexts, dtype=np.int32))
        self.table, self.spare, self.backing = table, spare, BlockDynamics(backing)
        self.pooled, self.borrowed = pooled, borrowed
        self.backed = bool(spare.any())

    def ahead(self, values: Floats) -> Floats:
        means = (self.table @ values).reshape(self.spare.shape)
        if self.backed:
            means += self.spare * self.backing.ahead(values)[self.backing.groups]
        if self.borrowed is not None:
            means += self.borrowed * (self.pooled @ values)[:, None]
        return means

    def chain(self, stage: Array) -> sp.csr_array:
        """Return the sparse part of the chain of contexts."""
        n, n_actions = self.spare.shape
        if stage.ndim == 1:
            chain = self.table[np.arange(n) * n_actions + stage]
        else:
            parts = np.array(stage).ravel(), np.arange(stage.size), np.arange(n + 1) * n_actions
            chain = sp.csr_array(parts, shape=(n, stage.size)) @ self.table
        if self.borrowed is not None:
            chain = chain + sp.diags_array(select(self.borrowed, stage)) @ self.pooled
        return sp.csr_array(chain)

    def _spared(self, stage: Array) -> sp.csr_array:
        """Return the mass [x, s * A + a] that each context hands to the backing model."""
        n, n_actions = self.spare.shape
        cells = self.backing.groups.astype(np.int64) * n_actions
        if stage.ndim == 1:
            parts = select(self.spare, stage), cells + stage, np.arange(n + 1)
        else:
            cells = cells[:, None] + np.arange(n_actions)
            parts = (stage * self.spare).ravel(), cells.ravel(), np.arange(n + 1) * n_actions
        return sp.csr_array(parts, shape=(n, self.backing.n_groups * n_actions))

    def _emit(self, cells: Floats) -> Floats:
        states = next_states(self.backing.model, cells.reshape(self.backing.n_groups, -1))
        return states @ self.backing.emissions

    def advance(self, masses: Floats, stage: Array) -> Floats:
        return masses @ self.chain(stage) + self._emit(masses @ self._spared(stage))

    def solve(self, stage: Array, gains: Floats, discount: float, guess: Floats | None) -> Floats:
        chain = discount * self.chain(stage)
        if not self.backed:
            return solve_chain(chain, gains, guess=guess).values
        spared = discount * self._spared(stage)
        return solve_chain(
            chain, gains, low_rank=lambda v: spared @ self.backing.ahead(v).ravel(), guess=guess
        ).values

    def visits(self, stage: Array, discount: float) -> Floats:
        spared = discount * self._spared(stage).T
        found = solve_chain(
            discount * self.chain(stage).T,
            self.model.initial,
            low_rank=lambda masses: self._emit(spared @ masses),
        )
        return np.maximum(found.values, 0)


def select(table: Array, stage: Array) -> Array:
    """Return the entry of each row of `table` [x, a] that a policy picks, or their mean."""
    if stage.ndim == 1:
        return table[np.arange(len(stage)), stage]
    return np.einsum("xa,xa->x", table, stage)


def tabular_dynamics(model: TabularMDP) -> SparseDynamics:
    """Return the table, backed by one state that emits the fallback."""
    unknown = (np.diff(model._indptr) == 0).reshape(model.n_contexts, model.n_actions)
    one_state = np.ones((model.n_actions, 1, 1)), np.zeros(model.n_contexts, np.int32)
    backing = BlockMDP(*one_state, model.fallback)
    return SparseDynamics(model, model._table, unknown.astype(np.float64), backing)


def dynamics_of(model: Any) -> Dynamics:
    """Return the dynamics of either kind of model."""
    if isinstance(model, BlockMDP):
        return BlockDynamics(model)
    if isinstance(model, TabularMDP):
        return tabular_dynamics(model)
    raise TypeError(
        f"model must be a BlockMDP or a TabularMDP, got {type(model).__name__}. "
        "A fitted decoder keeps its own in model_."
    )
