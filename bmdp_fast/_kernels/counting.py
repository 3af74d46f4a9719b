"""Counting transitions, and reversing them, in pieces that fit the cache.

Both jobs first deal their items into buckets of neighbouring contexts and then order each bucket
alone. Scattering straight to the final places would miss the cache on every item.
"""

from bmdp_fast._kernels.jit import lean_kernel
from bmdp_fast._kernels.types import Array, Ints, signed, unsigned
from bmdp_fast._kernels.vectors import prefetch

# For context x, entries indptr[x] .. indptr[x + 1] of (neighbours, actions, counts).
Edges = tuple[Ints, Ints, Ints, Ints]


@lean_kernel
def deal_transitions(
    offsets: Ints,
    contexts: Ints,
    actions: Ints,
    episode: int,
    rows: tuple[int, int],
    bits: tuple[int, int, int],
    cursors: Ints,
    keys: Array,
) -> None:
    """Pack the transitions that leave `rows` as (context, action, next) keys, by bucket.

    `episode` holds the first row. `bits` are the widths of an action, a context and a key without
    its bucket. With `keys` empty, only advance `cursors`, which counts the buckets.
    """
    action_bits, context_bits, key_bits = bits
    mask = (1 << key_bits) - 1
    while episode < len(offsets) - 1 and offsets[episode] < rows[1]:
        for row in range(max(offsets[episode], rows[0]), min(offsets[episode + 1] - 1, rows[1])):
            action = actions[unsigned(row - episode)] if len(actions) else 0
            cell = signed(contexts[unsigned(row)]) << action_bits | action
            key = cell << context_bits | contexts[unsigned(row + 1)]
            bucket = unsigned(key >> key_bits)
            if len(keys):
                prefetch(keys, cursors[bucket] + 16)
                keys[unsigned(cursors[bucket])] = key & mask
            cursors[bucket] += 1
        episode += 1


@lean_kernel
def sort_keys(keys: Array, spare: Array, tallies: Ints, digit_bits: int) -> int:
    """Sort by radix, a pass for each row of `tallies`, which are zero. Count the distinct keys."""
    mask = (1 << digit_bits) - 1
    source, target = keys, spare
    for digit in range(len(tallies)):
        slots, shift, start = tallies[digit], digit * digit_bits, 0
        for position in range(len(source)):
            slots[unsigned(signed(source[position]) >> shift & mask)] += 1
        for value in range(len(slots)):
            slots[value], start = start, start + slots[value]
        for position in range(len(source)):
            value = unsigned(signed(source[position]) >> shift & mask)
            target[unsigned(slots[value])] = source[position]
            slots[value] += 1
        source, target = target, source
    distinct, previous = 0, -1
    for position in range(len(keys)):
        keys[position] = source[position]
        distinct += signed(source[position]) != previous
        previous = signed(source[position])
    return distinct


@lean_kernel
def unpack_runs(
    keys: Array,
    bucket: int,
    bits: tuple[int, int, int],
    entry: int,
    ends: Ints,
    targets: Ints,
    actions: Ints,
    counts: Ints,
) -> None:
    """Write each run of equal keys as one entry, and where each of the bucket's contexts ends."""
    action_bits, context_bits, key_bits = bits
    previous, count = -1, 0
    entry -= 1
    for position in range(len(keys)):
        key = bucket << key_bits | signed(keys[position])
        fresh = signed(key != previous)
        entry += fresh
        count = count * (1 - fresh) + 1
        slot = unsigned(entry)
        targets[slot] = key & ((1 << context_bits) - 1)
        actions[slot] = (key >> context_bits) & ((1 << action_bits) - 1)
        counts[slot] = count
        ends[unsigned(signed(keys[position]) >> (context_bits + action_bits))] = entry + 1
        previous = key


@lean_kernel
def deal_reversed(
    forward: Edges, sources: tuple[int, int], shift: int, cursors: Ints, rests: Ints, dealt: Edges
) -> None:
    """Deal the entries of `sources` into buckets of 2**shift targets, whose low bits go to `rests`.

    With `rests` empty, only advance `cursors`, which counts the buckets.
    """
    indptr, targets, actions, counts = forward
    _, dealt_sources, dealt_actions, dealt_counts = dealt
    if not len(rests):
        for entry in range(indptr[sources[0]], indptr[sources[1]]):
            cursors[unsigned(targets[unsigned(entry)] >> shift)] += 1
        return
    for source in range(sources[0], sources[1]):
        for entry in range(unsigned(indptr[source]), unsigned(indptr[source + 1])):
            bucket = unsigned(targets[entry] >> shift)
            slot = unsigned(cursors[bucket])
            cursors[bucket] += 1
            # There are too many buckets for the processor to foresee their writes by itself.
            prefetch(rests, slot + unsigned(32))
            prefetch(dealt_sources, slot + unsigned(16))
            prefetch(dealt_actions, slot + unsigned(32))
            prefetch(dealt_counts, slot + unsigned(16))
            rests[slot] = targets[entry] & ((1 << shift) - 1)
            dealt_sources[slot] = source
            dealt_actions[slot] = actions[entry]
            dealt_counts[slot] = counts[entry]


@lean_kernel
def order_bucket(rests: Ints, start: int, dealt: tuple[Ints, Ints, Ints], ordered: Edges) -> None:
    """Order one bucket by target, stably, from `start`. `ordered[0]` gets each target's end."""
    ends, sources, actions, counts = ordered
    for position in range(len(rests)):
        ends[unsigned(rests[position])] += 1
    for target in range(len(ends)):
        size = ends[target]
        ends[target] = start
        start += size
    for position in range(len(rests)):
        rest = unsigned(rests[position])
        slot = unsigned(ends[rest])
        ends[rest] += 1
        sources[slot] = dealt[0][position]
        actions[slot] = dealt[1][position]
        counts[slot] = dealt[2][position]
