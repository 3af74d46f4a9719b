"""How often each transition occurred: all that the decoder needs to know of a log."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import ArrayLike

from bmdp_fast._kernels.counting import Edges
from bmdp_fast._kernels.types import Array, Ints
from bmdp_fast._support.arguments import (
    check_floats,
    check_number,
    check_range,
    check_shape,
    first_offender,
)
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast.data.edges import check_size, count_edges, count_type
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.labelled import Labelled
from bmdp_fast.tables import ids as vocabulary
from bmdp_fast.tables.labels import by_labels


class TransitionCounts(Labelled):
    """Sparse counts of (context, action, next context), and of first contexts.

    Build one with `from_episodes`, `from_transitions`, `from_matrices` or `bmdp_fast.read_counts`.
    ``a + b`` merges two by id, and ``a == b`` compares them.

    Attributes
    ----------
    starts : (n_contexts,) array
        Episodes that began in each context; zeros where the source had no episodes.
    context_ids, action_ids, terminal_contexts : arrays
        As in `Episodes`.

    Examples
    --------
    >>> counts = TransitionCounts.from_episodes(Episodes.from_arrays([["a", "b", "a", "b"]]))
    >>> (counts + counts).matrices[0].toarray()
    array([[0, 4],
           [2, 0]])
    """

    starts: Ints
    _indptr: Ints
    _targets: Ints
    _actions: Ints
    _counts: Ints

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("Build TransitionCounts with one of its from_ methods, or read_counts.")

    @classmethod
    def from_episodes(cls, episodes: Episodes, *, n_jobs: int | None = 1) -> "TransitionCounts":
        """Count the transitions of a log, on `n_jobs` threads."""
        if not isinstance(episodes, Episodes):
            raise TypeError(
                f"episodes must be Episodes, got {type(episodes).__name__}. "
                "See Episodes.from_arrays and Episodes.from_frame."
            )
        return counts_from_edges(
            count_edges(episodes, n_jobs),
            np.bincount(episodes.contexts[episodes.offsets[:-1]], minlength=episodes.n_contexts),
            episodes.context_ids,
            episodes.action_ids,
            episodes.terminal_contexts,
        )

    @classmethod
    def from_transitions(
        cls,
        contexts: ArrayLike,
        actions: ArrayLike | None,
        next_contexts: ArrayLike,
        counts: ArrayLike | None = None,
        *,
        terminal_contexts: Any = None,
    ) -> "TransitionCounts":
        """Sum transitions given as columns of ids. Each occurred `counts` times, or once.

        `terminal_contexts` has the ids that end an episode.
        """
        source_ids, sources = vocabulary.encode("contexts", contexts)
        target_ids, targets = vocabulary.encode("next_contexts", next_contexts)
        context_ids = vocabulary.union("context", source_ids, target_ids)
        action_ids, codes = vocabulary.encode(
            "actions", np.zeros(sources.shape, np.int64) if actions is None else actions
        )
        return counts_from_codes(
            sources=vocabulary.lookup(context_ids, "contexts", source_ids)[sources],
            actions=codes,
            targets=vocabulary.lookup(context_ids, "next_contexts", target_ids)[targets],
            counts=np.ones(sources.shape, np.int64) if counts is None else counts,
            context_ids=context_ids,
            action_ids=action_ids if len(action_ids) else np.zeros(1, np.int64),
            terminal_contexts=terminal_contexts,
        )

    @classmethod
    def from_matrices(
        cls,
        matrices: Any,
        *,
        starts: ArrayLike | None = None,
        context_ids: ArrayLike | None = None,
        action_ids: ArrayLike | None = None,
        terminal_contexts: Any = None,
    ) -> "TransitionCounts":
        """Take one square matrix of counts, sparse or dense, or a sequence with one per action.

        `context_ids` and `action_ids` must be sorted; they default to ``0, 1, ...``. Frames are
        aligned by their labels, and a dict of matrices has the actions as its keys. `starts` counts
        the episodes that begin in each context, and `terminal_contexts` has the ids that end one.
        """
        matrices, context_ids, action_ids = by_labels(matrices, context_ids, action_ids)
        single = sp.issparse(matrices) or (len(matrices) and np.ndim(matrices[0]) == 1)
        parts = [sp.coo_array(matrix) for matrix in ([matrices] if single else matrices)]
        shapes = sorted({part.shape for part in parts})
        if len(shapes) != 1 or shapes[0] != (shapes[0][0],) * 2:
            raise ValueError(f"matrices must be square and of one shape, got shapes {shapes}.")
        check_size(shapes[0][0], len(parts))
        for part in (part for part in parts if part.dtype.kind == "f" and (part.data % 1).any()):
            if np.isin(np.round(part.sum(axis=1), 2), (0, 1)).all():
                raise ValueError(
                    "The matrix holds probabilities, which do not say how much was observed. "
                    "Multiply each row by the number of visits to its context, and round."
                )
        return counts_from_codes(
            sources=np.concatenate([part.row for part in parts]),
            actions=np.repeat(np.arange(len(parts)), [part.nnz for part in parts]),
            targets=np.concatenate([part.col for part in parts]),
            counts=np.concatenate([part.data for part in parts]),
            context_ids=vocabulary.check_vocabulary("context_ids", context_ids, shapes[0][0]),
            action_ids=vocabulary.check_vocabulary("action_ids", action_ids, len(parts)),
            starts=starts,
            terminal_contexts=terminal_contexts,
        )

    @property
    def n_transitions(self) -> int:
        """Number of transitions, repeats included."""
        return int(self._counts.sum(dtype=np.int64))

    @property
    def matrices(self) -> list[sp.csr_array]:
        """A new CSR matrix for each action: ``matrices[a][x, y]`` counts steps from x to y."""
        sources, actions, targets, counts = entries_of(self)
        n = self.n_contexts
        rows = actions.astype(np.int64) * n + sources
        shape = self.n_actions * n, n
        stacked = sp.csr_array((counts.astype(np.int64), (rows, targets)), shape=shape)
        return [stacked[action * n : (action + 1) * n] for action in range(self.n_actions)]

    def split(
        self, test_size: float = 0.2, *, random_state: Seed = None
    ) -> tuple["TransitionCounts", "TransitionCounts"]:
        """Return training and test counts. Each transition is held out with chance `test_size`.

        `random_state` seeds the draw.
        """
        test_size = check_number("test_size", test_size, 0, 1, ends="()")
        rng = as_generator(random_state)
        ids = self.context_ids, self.action_ids
        train, starts = stacked_of(self, *ids)
        test = train.copy()
        test.data, test_starts = (
            rng.binomial(train.data, test_size),
            rng.binomial(starts, test_size),
        )
        train.data -= test.data
        return (
            counts_from_stacked(train, starts - test_starts, *ids, self.terminal_contexts),
            counts_from_stacked(test, test_starts, *ids, self.terminal_contexts),
        )

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each distinct transition: context, action, next_context and count."""
        sources, actions, targets, counts = entries_of(self)
        return pd.DataFrame(
            {
                "context": self.context_ids[sources],
                "action": self.action_ids[actions],
                "next_context": self.context_ids[targets],
                "count": counts.astype(np.int64),
            }
        )

    def __add__(self, other: "TransitionCounts") -> "TransitionCounts":
        if not isinstance(other, TransitionCounts):
            return NotImplemented
        ids = (
            vocabulary.union("context", self.context_ids, other.context_ids),
            vocabulary.union("action", self.action_ids, other.action_ids),
        )
        check_size(*map(len, ids))
        if self.n_transitions + other.n_transitions >= 2**62:
            raise ValueError("Cannot merge counts whose total reaches 2^62.")
        (ours, our_starts), (theirs, their_starts) = stacked_of(self, *ids), stacked_of(other, *ids)
        terminal = [*self.terminal_contexts, *other.terminal_contexts]
        return counts_from_stacked(ours + theirs, our_starts + their_starts, *ids, terminal)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TransitionCounts):
            return NotImplemented
        return all(np.array_equal(value, vars(other)[name]) for name, value in vars(self).items())

    def __repr__(self) -> str:
        return (
            f"TransitionCounts({self.n_transitions} transitions, {self.n_contexts} contexts, "
            f"{self.n_actions} actions)"
        )


# How the rest of the package builds and reads counts, by code. None of this is public.


def counts_from_edges(
    edges: Edges, starts: Ints, context_ids: Array, action_ids: Array, terminal: Array
) -> TransitionCounts:
    """Take over arrays in the layout of the counting kernels, unchecked."""
    result = object.__new__(TransitionCounts)
    result._set(**dict(zip(("_indptr", "_targets", "_actions", "_counts"), edges, strict=True)))
    result._set(
        starts=starts,
        context_ids=context_ids,
        action_ids=action_ids,
        terminal_contexts=terminal,
    )
    return result


def counts_from_stacked(
    stacked: Any, starts: Ints, context_ids: Array, action_ids: Array, terminal: Any
) -> TransitionCounts:
    """Build from a CSR matrix, which is consumed, whose column is action * n + next context."""
    stacked.sum_duplicates()
    stacked.eliminate_zeros()
    actions, targets = np.divmod(stacked.indices, len(context_ids) or 1)
    edges = (
        stacked.indptr.astype(np.int64),
        targets.astype(np.int32),
        actions.astype(np.uint16),
        stacked.data.astype(count_type(stacked.data.max(initial=0))),
    )
    codes = vocabulary.terminal_codes(context_ids, terminal)
    for code in codes:
        if (targets[edges[0][code] : edges[0][code + 1]] != code).any():
            raise ValueError(
                f"Transitions leave the terminal context {context_ids[code]}. Remove them, or "
                "leave that context out of terminal_contexts."
            )
    return counts_from_edges(edges, starts, context_ids, action_ids, context_ids[codes])


def counts_from_codes(
    *,
    sources: Ints,
    actions: Ints,
    targets: Ints,
    counts: ArrayLike,
    context_ids: Array,
    action_ids: Array,
    starts: ArrayLike | None = None,
    terminal_contexts: Any = None,
) -> TransitionCounts:
    """Check and sum rows of codes, as `entries_of` returns them."""
    context_ids = vocabulary.check_vocabulary("context_ids", context_ids)
    action_ids = vocabulary.check_vocabulary("action_ids", action_ids)
    n_contexts, n_actions = len(context_ids), len(action_ids)
    check_size(n_contexts, n_actions)
    tallies = _whole("counts", counts)
    for name, array in (("actions", actions), ("next_contexts", targets), ("counts", tallies)):
        check_shape(name, array, (sources.size,), meaning="as long as contexts")
    check_range("contexts", sources, n_contexts)
    check_range("actions", actions, n_actions)
    check_range("next_contexts", targets, n_contexts)
    firsts = np.zeros(n_contexts, np.int64) if starts is None else _whole("starts", starts)
    check_shape("starts", firsts, (n_contexts,), meaning="one per context")
    columns = actions.astype(np.int64) * n_contexts + targets
    shape = n_contexts, n_actions * n_contexts
    stacked = sp.csr_array((tallies, (sources, columns)), shape=shape)
    return counts_from_stacked(stacked, firsts, context_ids, action_ids, terminal_contexts)


def edges_of(counts: TransitionCounts) -> Edges:
    """Return the arrays as the kernels take them."""
    return counts._indptr, counts._targets, counts._actions, counts._counts


def entries_of(counts: TransitionCounts) -> tuple[Ints, Ints, Ints, Ints]:
    """Return the context, action and next context codes and the count of each entry."""
    sources = np.repeat(np.arange(counts.n_contexts, dtype=np.int32), np.diff(counts._indptr))
    return sources, counts._actions.astype(np.int32), counts._targets, counts._counts


def stacked_of(
    counts: TransitionCounts, context_ids: Array, action_ids: Array
) -> tuple[sp.csr_array, Ints]:
    """Return a matrix for `counts_from_stacked`, and the starts, in larger vocabularies."""
    n = len(context_ids)
    contexts = vocabulary.lookup(context_ids, "context_ids", counts.context_ids)
    actions = vocabulary.lookup(action_ids, "action_ids", counts.action_ids).astype(np.int64)
    sizes, starts = np.zeros(n + 1, np.int64), np.zeros(n, np.int64)
    sizes[contexts + 1], starts[contexts] = np.diff(counts._indptr), counts.starts
    columns = (actions * n)[counts._actions] + contexts[counts._targets]
    parts = counts._counts.astype(np.int64), columns, np.cumsum(sizes)
    return sp.csr_array(parts, shape=(n, len(action_ids) * n)), starts


def _whole(name: str, values: ArrayLike) -> Ints:
    numbers = check_floats(name, values)
    if (bad := (numbers < 0) | (numbers != np.floor(numbers))).any():
        raise ValueError(
            f"{name} must be whole numbers, zero or more, but {first_offender(name, numbers, bad)}."
        )
    if numbers.sum() >= 2**62:
        raise ValueError(f"{name} must total less than 2^62, got {numbers.sum():g}.")
    given = np.asarray(values)
    return (given if given.dtype.kind in "iu" else numbers).astype(np.int64)
