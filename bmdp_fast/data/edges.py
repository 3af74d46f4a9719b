"""Transitions grouped by context: the layout that counts keep and the decoder's kernels read."""

from typing import Any

import numpy as np

from bmdp_fast._kernels import counting
from bmdp_fast._kernels.counting import Edges
from bmdp_fast._kernels.types import Ints
from bmdp_fast._support.frozen import read_only
from bmdp_fast._support.threads import spans, thread_map, threads_for
from bmdp_fast.data.episodes import Episodes, kernel_arrays

MAX_ACTIONS = 2**16  # An edge keeps its action in 16 bits.
CHUNK = 2**19  # Rows dealt in one kernel call: milliseconds of work, so that Ctrl-C gets a turn.
BUCKET = 2**16  # Items in a bucket, where their number allows. So many are sorted within the cache.
CLAIM = 2**25  # Bytes of fresh memory mapped in one call, which again takes milliseconds.
# Rows are dealt to at most 2,048 places at once, so that their cursors stay in the fastest cache.
MAX_BUCKET_BITS = MAX_DIGIT_BITS = 11


def check_size(n_contexts: int, n_actions: int) -> None:
    """Refuse a table whose cells cannot be numbered in 62 bits."""
    bits = 2 * (n_contexts - 1).bit_length() + (n_actions - 1).bit_length()
    if n_actions > MAX_ACTIONS or bits > 62:
        raise ValueError(
            f"Cannot count transitions of {n_contexts:,} contexts and {n_actions:,} actions: the "
            f"limits are {MAX_ACTIONS:,} actions and contexts^2 x actions of about 2^62."
        )


def count_type(largest: int) -> type[np.signedinteger[Any]]:
    """Return the narrowest type for counts; the narrow one saves a third of the memory."""
    return np.int32 if largest < 2**31 else np.int64


def frozen_edges(edges: Edges) -> Edges:
    """Return read-only views."""
    indptr, neighbours, actions, counts = map(read_only, edges)
    return indptr, neighbours, actions, counts


def _allocate(n_contexts: int, size: int, counts: Any) -> Edges:
    indptr = np.zeros(n_contexts + 1, np.int64)
    return indptr, np.empty(size, np.int32), np.empty(size, np.uint16), np.empty(size, counts)


def _claim(array: Ints, n_jobs: int | None) -> None:
    """Have a large array's pages mapped, in short calls. Else the first deal would map them all."""
    if array.nbytes > CLAIM:
        pieces = np.array_split(array[:: 4096 // array.itemsize], array.nbytes // CLAIM + 1)
        thread_map(lambda piece: piece.fill(0), pieces, n_jobs)


def _bucket_bits(size: int) -> int:
    return min((size // BUCKET).bit_length(), MAX_BUCKET_BITS)


def _place(cursors: Ints) -> list[int]:
    """Turn sizes [chunk, bucket] into first slots, in place, and return the buckets' bounds."""
    ends = np.cumsum(cursors.T).reshape(cursors.shape[::-1]).T
    cursors[:] = ends - cursors
    return [0, *ends[-1].tolist()]


def count_edges(episodes: Episodes, n_jobs: int | None) -> Edges:
    """Return the distinct transitions, sorted by context, action and next context."""
    check_size(episodes.n_contexts, episodes.n_actions)
    n_jobs = threads_for(n_jobs, episodes.n_transitions, CHUNK)
    action_bits = (episodes.n_actions - 1).bit_length()
    context_bits = (episodes.n_contexts - 1).bit_length()
    total_bits = action_bits + 2 * context_bits
    # Keys of 32 bits take half the memory and fewer passes, which is worth some extra buckets.
    narrow = total_bits - 32 <= MAX_BUCKET_BITS
    bucket_bits = max(_bucket_bits(episodes.n_transitions), (total_bits - 32) * narrow)
    bucket_bits = min(bucket_bits, total_bits)
    bits = action_bits, context_bits, total_bits - bucket_bits
    keys: Ints = np.empty(episodes.n_transitions, np.uint32 if narrow else np.uint64)

    chunks = spans(len(episodes.contexts), CHUNK) or [(0, 0)]
    cursors = np.zeros((len(chunks), 2**bucket_bits), np.int64)
    log = kernel_arrays(episodes)

    def deal(chunk: int, into: Ints) -> None:
        episode = int(np.searchsorted(episodes.offsets, chunks[chunk][0], side="right")) - 1
        own = cursors[chunk].copy()  # Threads must not share a cache line.
        counting.deal_transitions(*log, episode, chunks[chunk], bits, own, into)
        cursors[chunk] = own

    thread_map(lambda chunk: deal(chunk, keys[:0]), range(len(chunks)), n_jobs)
    bounds = _place(cursors)
    _claim(keys, n_jobs)
    thread_map(lambda chunk: deal(chunk, keys), range(len(chunks)), n_jobs)
    buckets = np.flatnonzero(np.diff(bounds)).tolist()

    # With NumPy's sort, counting takes three times as long on an AMD processor with AVX-512.
    n_digits = -(-bits[2] // MAX_DIGIT_BITS)
    digit_bits = -(-bits[2] // max(n_digits, 1))

    def sort(bucket: int) -> int:
        own = keys[bounds[bucket] : bounds[bucket + 1]]
        tallies = np.zeros((n_digits, 2**digit_bits), np.int64)
        return counting.sort_keys(own, np.empty_like(own), tallies, digit_bits)

    firsts = np.cumsum([0, *thread_map(sort, buckets, n_jobs)]).tolist()
    edges = _allocate(episodes.n_contexts, firsts[-1], count_type(len(keys)))
    # A context's entries can span buckets, so each bucket notes its ends apart.
    row_bits = max(bits[2] - action_bits - context_bits, 0)

    def unpack(index: int) -> Ints:
        bucket = buckets[index]
        ends = np.zeros(2**row_bits, np.int64)
        own = keys[bounds[bucket] : bounds[bucket + 1]]
        counting.unpack_runs(own, bucket, bits, firsts[index], ends, *edges[1:])
        return ends

    for bucket, ends in zip(buckets, thread_map(unpack, range(len(buckets)), n_jobs), strict=True):
        first = (bucket << bits[2]) >> (action_bits + context_bits)
        rows = edges[0][first + 1 : first + 1 + len(ends)]
        rows[:] = ends[: len(rows)]
    np.maximum.accumulate(edges[0], out=edges[0])
    return frozen_edges(edges)


def reverse_edges(forward: Edges, n_jobs: int | None) -> Edges:
    """Return the same transitions grouped by next context, then by context and action."""
    n_contexts, size = len(forward[0]) - 1, len(forward[1])
    n_jobs = threads_for(n_jobs, size, CHUNK)
    shift = min(max((n_contexts - 1).bit_length() - _bucket_bits(size), 0), 16)
    cuts = np.searchsorted(forward[0], np.arange(CHUNK, size, CHUNK)).tolist()
    chunks = list(zip([0, *cuts], [*cuts, n_contexts], strict=True))
    cursors = np.zeros((len(chunks), ((n_contexts - 1) >> shift) + 1), np.int64)
    edges = _allocate(n_contexts, size, forward[3].dtype)
    rests = np.empty(size, np.uint16)

    def deal(chunk: int, into: Ints) -> None:
        own = cursors[chunk].copy()
        counting.deal_reversed(forward, chunks[chunk], shift, own, into, edges)
        cursors[chunk] = own

    thread_map(lambda chunk: deal(chunk, rests[:0]), range(len(chunks)), n_jobs)
    bounds = _place(cursors)
    for array in (rests, *edges[1:]):
        _claim(array, n_jobs)
    thread_map(lambda chunk: deal(chunk, rests), range(len(chunks)), n_jobs)

    def order(bucket: int) -> None:
        own = slice(bounds[bucket], bounds[bucket + 1])
        ends = edges[0][1 + (bucket << shift) : 1 + (bucket + 1 << shift)]
        dealt = edges[1][own].copy(), edges[2][own].copy(), edges[3][own].copy()
        counting.order_bucket(rests[own], own.start, dealt, (ends, *edges[1:]))

    thread_map(order, range(len(bounds) - 1), n_jobs)
    return frozen_edges(edges)
