"""The MDP with no latent states: a sparse table of transitions for each action."""

import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import ArrayLike

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.arguments import (
    SUM_TOLERANCE,
    check_distributions,
    check_probabilities,
    check_shape,
    divisors,
)
from bmdp_fast.data.episodes import Episodes, ends_anywhere
from bmdp_fast.data.labelled import Labelled
from bmdp_fast.io.readers import as_counts
from bmdp_fast.tables.ids import check_vocabulary, terminal_codes
from bmdp_fast.tables.labels import by_labels


class TabularMDP(Labelled):
    """An MDP in which every context has transitions of its own.

    Parameters
    ----------
    transitions : sequence of (n, n) matrices, sparse or dense, or one such matrix
        ``transitions[a][x, y]`` is P(y | x, a). A row of zeros is a pair that nothing is known of.
        Frames are aligned by their labels, and a dict of matrices has the actions as its keys.
    initial : (n,) array, optional
        The distribution of first contexts. None is uniform.
    fallback : (n,) array, optional
        The distribution of the next context after a row of zeros. None is uniform.
    terminal_contexts : collection of ids, optional
        Contexts that absorb and pay nothing.
    context_ids, action_ids : sorted arrays of ids, optional
        They default to ``0, 1, ...``.

    Examples
    --------
    >>> from bmdp_fast import Episodes
    >>> model = TabularMDP.from_counts(Episodes.from_arrays([["a", "b", "a", "a"]]))
    >>> model.transitions[0].toarray()
    array([[0.5, 0.5],
           [1. , 0. ]])
    """

    initial: Floats
    fallback: Floats
    _indptr: Ints  # Row x * n_actions + a of a CSR matrix.
    _targets: Ints
    _probabilities: Floats

    def __init__(
        self,
        transitions: Any,
        initial: ArrayLike | None = None,
        *,
        fallback: ArrayLike | None = None,
        terminal_contexts: Any = None,
        context_ids: ArrayLike | None = None,
        action_ids: ArrayLike | None = None,
    ) -> None:
        transitions, context_ids, action_ids = by_labels(transitions, context_ids, action_ids)
        parts = _matrices(transitions)
        n, n_actions = parts[0].shape[0], len(parts)
        ids = check_vocabulary("context_ids", context_ids, n)
        terminal = terminal_codes(ids, terminal_contexts)
        entries = []
        for action, part in enumerate(parts):
            values = check_probabilities(f"transitions[{action}].data", part.data)
            totals: Array = np.bincount(part.row, values, n)
            if (off := (totals > 0) & (np.abs(totals - 1) > SUM_TOLERANCE)).any():
                raise ValueError(
                    f"Rows of transitions must sum to one, but row {off.argmax()} of action "
                    f"{action} sums to {totals[off.argmax()]:g}. For counts use from_counts."
                )
            kept = (values > 0) & ~np.isin(part.row, terminal)
            rows = np.concatenate([part.row[kept], terminal]).astype(np.int64)
            values = values[kept] / divisors(totals)[part.row[kept]]
            entries.append(
                (
                    np.concatenate([values, np.ones(len(terminal))]),
                    rows * n_actions + action,
                    np.concatenate([part.col[kept], terminal]),
                )
            )
        values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
        table = sp.csr_array((values, (rows, columns)), shape=(n * n_actions, n))
        index = np.int32 if max(table.nnz, n * n_actions) < 2**31 else np.int64
        self._set(
            initial=_distribution("initial", initial, n),
            fallback=_distribution("fallback", fallback, n),
            terminal_contexts=ids[terminal],
            context_ids=ids,
            action_ids=check_vocabulary("action_ids", action_ids, n_actions),
            _indptr=table.indptr.astype(index),
            _targets=table.indices.astype(index),
            _probabilities=table.data,
        )

    @classmethod
    def from_counts(cls, counts: Any) -> Self:
        """Estimate the model from `TransitionCounts`, `Episodes` or a frame of steps.

        Probabilities are observed frequencies. A pair that was never tried leads to a context
        drawn from all the log's arrivals; ``plan(..., counts=..., min_count=1)`` avoids those.
        """
        if isinstance(counts, Episodes) and ends_anywhere(counts):
            warnings.warn(
                "Some episodes terminated outside the terminal contexts. A TabularMDP goes on from "
                "there, so its values are wrong; SmoothedMDP.from_counts keeps such endings.",
                stacklevel=2,
            )
        counts = as_counts(counts)
        if not counts.n_transitions:
            raise ValueError("counts holds no transition, so there is nothing to estimate.")
        matrices = counts.matrices
        arrivals = sum(matrix.sum(axis=0) for matrix in matrices)
        starts = counts.starts if counts.starts.any() else sum(m.sum(axis=1) for m in matrices)
        return cls(
            [sp.diags_array(1 / np.maximum(m.sum(axis=1), 1)) @ m for m in matrices],
            starts / np.sum(starts),
            fallback=arrivals / np.sum(arrivals),
            terminal_contexts=counts.terminal_contexts,
            context_ids=counts.context_ids,
            action_ids=counts.action_ids,
        )

    @property
    def transitions(self) -> list[sp.csr_array]:
        """A new CSR matrix for each action."""
        table = table_of(self)
        return [table[action :: self.n_actions].copy() for action in range(self.n_actions)]

    def to_frame(self) -> pd.DataFrame:
        """Return a row a possible transition: context, action, next_context and probability."""
        rows = np.repeat(np.arange(len(self._indptr) - 1), np.diff(self._indptr))
        return pd.DataFrame(
            {
                "context": self.context_ids[rows // self.n_actions],
                "action": self.action_ids[rows % self.n_actions],
                "next_context": self.context_ids[self._targets],
                "probability": self._probabilities,
            }
        )

    def __repr__(self) -> str:
        return (
            f"TabularMDP({self.n_contexts} contexts, {self.n_actions} actions, "
            f"{len(self._targets)} possible transitions)"
        )


def table_of(model: TabularMDP) -> sp.csr_array:
    """Return the probabilities as one matrix [context * n_actions + action, next context]."""
    shape = model.n_contexts * model.n_actions, model.n_contexts
    return sp.csr_array((model._probabilities, model._targets, model._indptr), shape=shape)


def _matrices(transitions: Any) -> list[sp.coo_array]:
    if sp.issparse(transitions):
        transitions = [transitions]
    if not isinstance(transitions, list | tuple | np.ndarray) or not len(transitions):
        raise TypeError(
            f"transitions must be a square matrix or a list of them, got {transitions!r:.60}. "
            "For a log use TabularMDP.from_counts."
        )
    single = np.ndim(transitions[0]) < 2
    parts = [sp.coo_array(matrix) for matrix in ([transitions] if single else transitions)]
    shapes = sorted({part.shape for part in parts})
    if len(shapes) != 1 or shapes[0] != (shapes[0][0],) * 2 or not shapes[0][0]:
        raise ValueError(f"transitions must be square and of one shape, got shapes {shapes}.")
    return parts


def _distribution(name: str, values: ArrayLike | None, size: int) -> Floats:
    array = check_probabilities(name, np.full(size, 1 / size) if values is None else values)
    check_shape(name, array, (size,), meaning="one per context")
    return check_distributions(name, array)
