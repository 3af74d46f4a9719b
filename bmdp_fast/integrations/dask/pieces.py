"""The counts of one partition, and their way into shards by context."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from bmdp_fast._kernels.counting import Edges
from bmdp_fast._kernels.types import Array, Ints
from bmdp_fast.data.counts import Entries as Transitions
from bmdp_fast.data.counts import TransitionCounts, all_endings, edges_of
from bmdp_fast.data.edges import count_type, frozen_edges, reverse_edges
from bmdp_fast.decoding.graphs.graph import Shard
from bmdp_fast.decoding.graphs.sharded import as_shard
from bmdp_fast.tables import ids as vocabulary

BIN_BITS = 16  # Shards are cut between so many bits' worth of equal ranges of codes.

Vocabulary = tuple[Array, Array]  # Of contexts, and of actions.
Entries = tuple[Ints, Ints, Ints, Ints]  # Rows of a shard, neighbours, actions and counts.


class Piece(NamedTuple):
    """Counts in the narrowest types, since every piece waits until all the ids are known.

    `contexts` and `actions` hold ids, and after `recoded` their codes in the whole log. If
    `has_end`, the last context is the end context, whose id is also unknown until then. `ended`
    has the transitions that ended an episode, since only the whole log shows what is terminal.
    """

    contexts: Array
    actions: Array
    starts: Ints
    sizes: Ints
    entries: tuple[Ints, Ints, Ints]
    has_end: bool
    ended: Transitions


def _narrow(values: Array) -> Array:
    if vocabulary.is_text(values) or values.min(initial=0) < 0:
        return values
    return values.astype(np.min_scalar_type(values.max(initial=0)))


def as_piece(counts: TransitionCounts, *, has_end: bool = False) -> Piece:
    """Pack counts."""
    indptr, targets, actions, weights = edges_of(counts)
    ended = all_endings(counts)
    ended = ended.take(ended.targets < counts.n_contexts - has_end)
    return Piece(
        _narrow(counts.context_ids[: counts.n_contexts - has_end]),
        counts.action_ids[: counts.n_actions if len(targets) else 0],
        *(_narrow(counts.starts), _narrow(np.diff(indptr))),
        (_narrow(targets), _narrow(actions), _narrow(weights)),
        has_end,
        Transitions._make(map(_narrow, ended)),
    )


def ids_of(piece: Piece) -> Vocabulary:
    """Return a piece's ids, without the end context."""
    return piece.contexts, piece.actions


def unite(*vocabularies: Vocabulary) -> Vocabulary:
    """Merge vocabularies whose ids are of one kind."""
    contexts, actions = zip(*vocabularies, strict=True)
    return union(contexts), union(actions)


def union(parts: Sequence[Array]) -> Array:
    """Merge sorted ids of one kind."""
    if not (filled := [vocabulary.as_ids("ids", part) for part in parts if len(part)]):
        return np.empty(0, np.int64)
    ids = np.sort(np.concatenate(filled), kind="stable")  # That merges runs which are sorted.
    return ids[np.append(True, ids[1:] != ids[:-1])]


def recoded(piece: Piece, whole: Vocabulary) -> Piece:
    """Replace a piece's ids by their codes. The end context's follows all the others."""
    contexts, actions = (
        np.searchsorted(ids, own.astype(ids.dtype))
        for ids, own in zip(whole, ids_of(piece), strict=True)
    )
    contexts = np.append(contexts, len(whole[0])) if piece.has_end else contexts
    return piece._replace(contexts=contexts.astype(np.int32), actions=_narrow(actions))


def first_contexts(piece: Piece) -> tuple[Ints, Ints]:
    """Return the codes of the contexts in which episodes began, and how many did."""
    rows = np.flatnonzero(piece.starts)
    return piece.contexts[rows], piece.starts[rows]


def endings(piece: Piece) -> Transitions:
    """Return the transitions that ended an episode, in the codes of the whole log."""
    sources, actions, targets, counts = piece.ended
    return Transitions(
        piece.contexts[sources], piece.actions[actions], piece.contexts[targets], counts
    )


def _bin_shift(n_contexts: int) -> int:
    return max(n_contexts.bit_length() - BIN_BITS, 0)


def loads(piece: Piece, n_contexts: int) -> Array:
    """Count the ends of edges in each bin of codes."""
    degrees = piece.sizes + np.bincount(piece.entries[0], minlength=len(piece.sizes))
    return np.bincount(piece.contexts >> _bin_shift(n_contexts), degrees, 2**BIN_BITS)


def even_cuts(total_loads: Array, n_contexts: int, n_shards: int) -> list[int]:
    """Return the bounds of at most `n_shards` ranges of codes with about equal loads."""
    below = np.cumsum(total_loads)
    bins = np.searchsorted(below, np.linspace(0, below[-1], n_shards + 1)[1:-1]) + 1
    return sorted({0, n_contexts, *np.minimum(bins << _bin_shift(n_contexts), n_contexts).tolist()})


def into_buckets(piece: Piece, cuts: list[int]) -> list[tuple[Entries, Entries]]:
    """Return, for each shard, the piece's transitions that leave it and those that reach it."""
    targets, actions, weights = piece.entries
    indptr = np.append(0, np.cumsum(piece.sizes, dtype=np.int64))
    wide = weights.astype(count_type(weights.max(initial=0)))
    leaving = frozen_edges((indptr, targets.astype(np.int32), actions.astype(np.uint16), wide))
    arriving = reverse_edges(leaving, 1)
    bounds = np.searchsorted(piece.contexts, cuts)

    def part(edges: Edges, origin: int, start: int, stop: int) -> Entries:
        own, sizes = slice(edges[0][start], edges[0][stop]), np.diff(edges[0][start : stop + 1])
        rows = np.repeat(_narrow(piece.contexts[start:stop] - origin), sizes)
        neighbours, actions = piece.contexts[edges[1][own]], piece.actions[edges[2][own]]
        return rows, neighbours, actions, _narrow(edges[3][own])

    return [
        (part(leaving, origin, *span), part(arriving, origin, *span))
        for origin, span in zip(cuts, pairwise(bounds), strict=False)
    ]


def assemble(
    parts: list[tuple[Entries, Entries]], start: int, stop: int, n_contexts: int, n_actions: int
) -> Shard:
    """Sum the parts that were sent to the contexts from `start` to `stop`."""

    def summed(side: Sequence[Entries]) -> Edges:
        rows, neighbours, actions, weights = map(np.concatenate, zip(*side, strict=True))
        columns = actions.astype(count_type(n_actions * n_contexts)) * n_contexts + neighbours
        weights = weights.astype(count_type(int(weights.sum())))
        shape = stop - start, n_actions * n_contexts
        table = sp.csr_array((weights, (rows.astype(np.int32), columns)), shape=shape)
        actions, neighbours = np.divmod(table.indices, n_contexts)
        return (
            table.indptr.astype(np.int64),
            neighbours.astype(np.int32, copy=False),
            actions.astype(np.uint16),
            table.data.astype(count_type(table.data.max(initial=0))),
        )

    return as_shard(start, *(summed(side) for side in zip(*parts, strict=True)))
