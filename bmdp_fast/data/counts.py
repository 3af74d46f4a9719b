"""How often each transition occurred: all that the decoder needs to know of a log."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import ArrayLike

from bmdp_fast._kernels.counting import Edges
from bmdp_fast._kernels.types import Array, Bools, Ints
from bmdp_fast._support.arguments import (
    as_array,
    check_codes,
    check_floats,
    check_number,
    check_range,
    check_shape,
    first_offender,
)
from bmdp_fast._support.frozen import replaced
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast.data.edges import check_size, count_edges, count_type
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.labelled import Labelled, terminals_of
from bmdp_fast.tables import ids as vocabulary
from bmdp_fast.tables.labels import by_labels
from bmdp_fast.tables.markers import Markers, Missing


class Entries(NamedTuple):
    """Transitions as columns of codes, with the number of times that each occurred."""

    sources: Ints
    actions: Ints
    targets: Ints
    counts: Ints

    def take(self, rows: Array) -> "Entries":
        """Return some of the rows."""
        return Entries._make(column[rows] for column in self)

    def joined(self, other: "Entries") -> "Entries":
        """Return these rows, and then the other's."""
        return Entries._make(map(np.concatenate, zip(self, other, strict=True)))


class TransitionCounts(Labelled):
    """Sparse counts of (context, action, next context), of first contexts and of endings.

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
    _endings: Ints  # `Entries` of those that ended an episode outside the terminal contexts.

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
        counts = counts_from_edges(
            count_edges(episodes, n_jobs),
            np.bincount(episodes.contexts[episodes.offsets[:-1]], minlength=episodes.n_contexts),
            episodes.context_ids,
            episodes.action_ids,
            episodes.terminal_contexts,
        )
        if not len(ended := np.flatnonzero(episodes.terminated)):
            return counts
        ended = ended[episodes.offsets[ended + 1] - episodes.offsets[ended] > 1]
        last = episodes.offsets[ended + 1] - 1
        actions = 0 * last if episodes.actions is None else episodes.actions[last - ended - 1]
        sources, targets = episodes.contexts[last - 1], episodes.contexts[last]
        return with_marked_endings(counts, Entries(sources, actions, targets, np.ones_like(last)))

    @classmethod
    def from_transitions(
        cls,
        contexts: ArrayLike,
        actions: ArrayLike | None,
        next_contexts: ArrayLike,
        counts: ArrayLike | None = None,
        terminated: ArrayLike | None = None,
        *,
        terminal_contexts: Any = None,
        missing: Missing = None,
    ) -> "TransitionCounts":
        """Sum transitions given as columns of ids. Each occurred `counts` times, or once.

        `terminated` flags the rows whose transitions ended their episodes for good, and
        `terminal_contexts` has the ids that always end one.
        Those with a value in `missing` are left out, as in `Episodes.from_arrays`.
        """
        markers = Markers.of(missing)
        columns = {"context": contexts, "action": actions, "next_context": next_contexts}
        marked = [
            markers.flag(role, as_array(ids, object if isinstance(ids, list) else None))
            for role, ids in columns.items()
            if ids is not None and markers.values(role)
        ]
        if marked:
            kept = ~np.any(marked, axis=0)
            rest: list[Any] = [
                pd.Series(column).to_numpy()[kept] if np.iterable(column) else column
                for column in (contexts, actions, next_contexts, counts, terminated)
            ]
            contexts, actions, next_contexts, counts, terminated = rest
        source_ids, sources = vocabulary.encode("contexts", contexts)
        target_ids, targets = vocabulary.encode("next_contexts", next_contexts)
        context_ids = vocabulary.union("context", source_ids, target_ids)
        action_ids, codes = vocabulary.encode(
            "actions", np.zeros(sources.shape, np.int64) if actions is None else actions
        )
        terminal = context_ids[vocabulary.terminal_codes(context_ids, terminal_contexts)]
        if missing := markers.assuming(context_ids, terminal):
            return cls.from_transitions(
                contexts,
                actions,
                next_contexts,
                counts,
                terminated,
                terminal_contexts=terminal_contexts,
                missing=missing,
            )
        markers.check("action", action_ids)
        return counts_from_codes(
            sources=vocabulary.lookup(context_ids, "contexts", source_ids)[sources],
            actions=codes,
            targets=vocabulary.lookup(context_ids, "next_contexts", target_ids)[targets],
            counts=np.ones(sources.shape, np.int64) if counts is None else counts,
            terminated=terminated,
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
        ids, ended = (self.context_ids, self.action_ids), marked_endings(self)
        train, starts = stacked_of(self, *ids)
        test, places = train.copy(), _places(self, ended)
        test.data[places] -= ended.counts
        test.data, test_starts, test_endings = (
            rng.binomial(whole, test_size) for whole in (test.data, starts, ended.counts)
        )
        test.data[places] += test_endings
        train.data -= test.data

        def part(stacked: sp.csr_array, starts: Ints, endings: Ints) -> TransitionCounts:
            counts = counts_from_stacked(stacked, starts, *ids, self.terminal_contexts)
            return with_marked_endings(counts, ended._replace(counts=endings))

        return (
            part(train, starts - test_starts, ended.counts - test_endings),
            part(test, test_starts, test_endings),
        )

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each distinct transition: context, action, next_context and count.

        If any ended an episode for good, the column terminated flags those, in rows of their own.
        """
        (sources, actions, targets, counts), terminated = flagged_entries(self)
        terminated |= np.isin(targets, terminals_of(self))
        columns = {
            "context": self.context_ids[sources],
            "action": self.action_ids[actions],
            "next_context": self.context_ids[targets],
            "count": counts.astype(np.int64),
        }
        return pd.DataFrame(columns | ({"terminated": terminated} if terminated.any() else {}))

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
        # A context that is terminal in one log may be left in the other. Its endings still hold.
        terminal = [
            name
            for part, rest in ((self, other), (other, self))
            if len(part.terminal_contexts)
            for name in np.setdiff1d(part.terminal_contexts, _left_contexts(rest))
        ]
        total = counts_from_stacked(ours + theirs, our_starts + their_starts, *ids, terminal)
        first, second = (_recoded(all_endings(part), part, total) for part in (self, other))
        return with_marked_endings(total, first.joined(second))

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
    return without_endings(result)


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
    codes = _check_terminals(edges, context_ids, terminal)
    return counts_from_edges(edges, starts, context_ids, action_ids, context_ids[codes])


def _check_terminals(edges: Edges, context_ids: Array, terminal: Any) -> Ints:
    codes = vocabulary.terminal_codes(context_ids, terminal)
    for code in codes:
        if (edges[1][edges[0][code] : edges[0][code + 1]] != code).any():
            raise ValueError(
                f"Transitions leave the terminal context {context_ids[code]}. Remove them, or "
                "leave that context out of terminal_contexts."
            )
    return codes


def counts_from_codes(
    *,
    sources: Ints,
    actions: Ints,
    targets: Ints,
    counts: ArrayLike,
    context_ids: Array,
    action_ids: Array,
    terminated: ArrayLike | None = None,
    starts: ArrayLike | None = None,
    terminal_contexts: Any = None,
) -> TransitionCounts:
    """Check and sum rows of codes, as `flagged_entries` returns them."""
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
    result = counts_from_stacked(stacked, firsts, context_ids, action_ids, terminal_contexts)
    if terminated is None:
        return result
    flags = check_codes("terminated", terminated, 2).astype(bool)
    check_shape("terminated", flags, (sources.size,), meaning="as long as contexts")
    return with_marked_endings(result, Entries(sources, actions, targets, tallies).take(flags))


def with_marked_endings(counts: TransitionCounts, ended: Entries) -> TransitionCounts:
    """Return counts in which `ended`, which are some of their transitions, ended their episodes.

    Reaching a terminal context always does, so such transitions need no mark and get none.
    """
    ended = ended.take((ended.counts > 0) & ~np.isin(ended.targets, terminals_of(counts)))
    shape = counts.n_contexts or 1, counts.n_actions, counts.n_contexts or 1
    cells, rows = np.unique(np.ravel_multi_index(ended[:3], shape), return_inverse=True)
    sums = np.zeros(len(cells), np.int64)
    np.add.at(sums, rows, ended.counts)
    return replaced(counts, _endings=np.stack([*np.unravel_index(cells, shape), sums]))


def without_endings(counts: TransitionCounts) -> TransitionCounts:
    """Return the same transitions, of which only those to a terminal context end an episode."""
    return replaced(counts, _endings=np.empty((4, 0), np.int64))


def with_starts(counts: TransitionCounts, starts: Ints) -> TransitionCounts:
    """Return the same transitions with other first contexts."""
    return replaced(counts, starts=starts)


def with_terminal_contexts(counts: TransitionCounts, terminal_contexts: Any) -> TransitionCounts:
    """Return counts with other terminal contexts."""
    codes = _check_terminals(edges_of(counts), counts.context_ids, terminal_contexts)
    result = replaced(counts, terminal_contexts=counts.context_ids[codes])
    return with_marked_endings(result, marked_endings(counts))


def edges_of(counts: TransitionCounts) -> Edges:
    """Return the arrays as the kernels take them."""
    return counts._indptr, counts._targets, counts._actions, counts._counts


def entries_of(counts: TransitionCounts) -> Entries:
    """Return the context, action and next context codes and the count of each entry."""
    sources = np.repeat(np.arange(counts.n_contexts, dtype=np.int32), np.diff(counts._indptr))
    return Entries(sources, counts._actions.astype(np.int32), counts._targets, counts._counts)


def marked_endings(counts: TransitionCounts) -> Entries:
    """Return the transitions that ended an episode in a context that is not terminal."""
    return Entries._make(counts._endings)


def all_endings(counts: TransitionCounts) -> Entries:
    """Return the transitions that ended an episode, in a terminal context or any other."""
    if not len(counts.terminal_contexts):
        return marked_endings(counts)
    entries = entries_of(counts)
    absorbed = entries.take(np.isin(entries.targets, terminals_of(counts)))
    return marked_endings(counts).joined(absorbed)


def flagged_entries(counts: TransitionCounts) -> tuple[Entries, Bools]:
    """Return the entries and which are `marked_endings`, with two rows for one that varies."""
    entries, ended = entries_of(counts), marked_endings(counts)
    flags = np.zeros(len(entries.counts), dtype=bool)
    if not len(ended.counts):
        return entries, flags
    places, going = _places(counts, ended), entries.counts.copy()
    going[places] -= ended.counts
    rows = zip(entries._replace(counts=going), ended, strict=True)
    entries = Entries._make(np.insert(column, places + 1, added) for column, added in rows)
    kept = entries.counts > 0
    return entries.take(kept), np.insert(flags, places + 1, True)[kept]


def _places(counts: TransitionCounts, some: Entries) -> Ints:
    """Return where some of the counts' transitions stand among `entries_of`."""
    if not len(some.counts):
        return np.empty(0, np.int64)
    shape = counts.n_contexts, counts.n_actions, counts.n_contexts
    cells, wanted = (np.ravel_multi_index(rows[:3], shape) for rows in (entries_of(counts), some))
    return np.searchsorted(cells, wanted)


def _recoded(entries: Entries, counts: TransitionCounts, larger: TransitionCounts) -> Entries:
    """Return entries of `counts` in the codes of counts that have all their ids."""
    contexts = vocabulary.lookup(larger.context_ids, "context_ids", counts.context_ids)
    actions = vocabulary.lookup(larger.action_ids, "action_ids", counts.action_ids)
    sources, chosen, targets, repeats = entries
    return Entries(contexts[sources], actions[chosen], contexts[targets], repeats)


def _left_contexts(counts: TransitionCounts) -> Array:
    """Return the ids, other than terminal ones, from which some transition starts."""
    left = np.diff(counts._indptr) > 0
    left[terminals_of(counts)] = False
    return counts.context_ids[left]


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
