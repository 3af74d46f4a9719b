"""The MDP with no latent states: a sparse table of transitions for each action."""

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
from bmdp_fast._support.frozen import replaced
from bmdp_fast.data.counts import Entries, flagged_entries
from bmdp_fast.data.endings import with_dead_ends
from bmdp_fast.data.labelled import Labelled
from bmdp_fast.data.steps import tally
from bmdp_fast.io.readers import as_counts
from bmdp_fast.models.endings import check_endings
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
    endings : (n, A) or (n,) array, optional
        The chance that a decision ends the episode, wherever it leads. The transitions are then
        those of episodes that go on. The attribute is (n, A), or None if all are zero.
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
    endings: Floats | None
    _indptr: Ints  # Row x * n_actions + a of a CSR matrix.
    _targets: Ints
    _probabilities: Floats

    def __init__(
        self,
        transitions: Any,
        initial: ArrayLike | None = None,
        *,
        fallback: ArrayLike | None = None,
        endings: ArrayLike | None = None,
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
        self._set(endings=check_endings(self, endings))

    @classmethod
    def from_counts(cls, counts: Any) -> Self:
        """Estimate the model from `TransitionCounts`, `Episodes` or a frame of steps.

        Probabilities are observed frequencies, and a context that ends too many episodes for
        chance and is never left is terminal. A pair that was never tried does what the log's
        transitions do on the whole; ``plan(..., counts=..., min_count=1)`` avoids those.
        """
        counts = with_dead_ends(as_counts(counts))
        if not counts.n_transitions:
            raise ValueError("counts holds no transition, so there is nothing to estimate.")
        entries, ended = flagged_entries(counts)
        shape = counts.n_contexts, counts.n_actions
        tries = tally(entries.sources, entries.actions, entries.counts, shape)
        endings, going, known = None, entries, entries
        if ended.any():
            ends = tally(entries.sources, entries.actions, entries.counts * ended, shape)
            endings = np.where(tries > 0, ends / np.maximum(tries, 1), ends.sum() / tries.sum())
            # A pair that always ended the episode keeps its row, on which no value depends.
            known = entries.take(~ended | (endings[entries.sources, entries.actions] == 1))
            going = entries if ended.all() else entries.take(~ended)
        arrivals = np.bincount(going.targets, going.counts, counts.n_contexts)
        starts = counts.starts if counts.starts.any() else tries.sum(axis=1)
        return cls(
            _frequencies(known, shape),
            starts / np.sum(starts),
            fallback=arrivals / np.sum(arrivals),
            endings=endings,
            terminal_contexts=counts.terminal_contexts,
            context_ids=counts.context_ids,
            action_ids=counts.action_ids,
        )

    @property
    def transitions(self) -> list[sp.csr_array]:
        """A new CSR matrix for each action."""
        table = table_of(self)
        return [table[action :: self.n_actions].copy() for action in range(self.n_actions)]

    def without_endings(self) -> Self:
        """Return the model in which only the terminal contexts end an episode."""
        return replaced(self, endings=None)

    def to_frame(self) -> pd.DataFrame:
        """Return a row a possible transition: context, action, next_context and probability.

        A model with `endings` has them in a further column, ending.
        """
        rows = np.repeat(np.arange(len(self._indptr) - 1), np.diff(self._indptr))
        frame = pd.DataFrame(
            {
                "context": self.context_ids[rows // self.n_actions],
                "action": self.action_ids[rows % self.n_actions],
                "next_context": self.context_ids[self._targets],
                "probability": self._probabilities,
            }
        )
        return frame if self.endings is None else frame.assign(ending=self.endings.flat[rows])

    def __repr__(self) -> str:
        return (
            f"TabularMDP({self.n_contexts} contexts, {self.n_actions} actions, "
            f"{len(self._targets)} possible transitions)"
        )


def table_of(model: TabularMDP) -> sp.csr_array:
    """Return the probabilities as one matrix [context * n_actions + action, next context]."""
    shape = model.n_contexts * model.n_actions, model.n_contexts
    return sp.csr_array((model._probabilities, model._targets, model._indptr), shape=shape)


def _frequencies(entries: Entries, shape: tuple[int, int]) -> list[sp.csr_array]:
    """Return, for each action, the share of a context's transitions that reach each other."""
    n, n_actions = shape
    rows = entries.actions.astype(np.int64) * n + entries.sources
    shares = entries.counts / np.bincount(rows, entries.counts)[rows]
    table = sp.csr_array((shares, (rows, entries.targets)), shape=(n_actions * n, n))
    return [table[action * n : (action + 1) * n] for action in range(n_actions)]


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
