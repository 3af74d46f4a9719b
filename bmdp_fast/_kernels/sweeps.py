"""Sweeps over hard labels.

A graph is a pair of `Edges`, leaving and arriving. A *channel* is an action seen from one end:
channel a leaves by action a, and channel A + a arrives by it. Tables are indexed
[channel, neighbour's state, own state], with the last axis padded to whole vectors.

A graph may be a shard, whose rows are the contexts from `origin` on. Neighbours and `labels` then
go by context, and all else by row.
"""

import math

import numpy as np

from bmdp_fast._kernels.counting import Edges
from bmdp_fast._kernels.jit import lean_inline, lean_kernel
from bmdp_fast._kernels.types import Floats, Ints, signed, unsigned
from bmdp_fast._kernels.vectors import (
    WIDTH,
    Vector,
    largest,
    load,
    log,
    maximum,
    prefetch,
    splat,
    store,
    total,
)

# Transitions between states as a table; the growth of each of its cells on one more transition;
# its diagonal and its row sums [action, state]; and its column sums [state].
Blocks = tuple[Floats, Floats, Floats, Floats, Floats]
# One context's transitions [channel, 2^k >= width]; its self-loops and departures [action]; room to
# list the cells and the actions in use; and room [3, term] for the terms of its own state's score.
# Between contexts the transitions and loops are zero, and the departures -1, which marks an action
# as not yet listed.
Tally = tuple[Floats, Floats, Floats, Ints, Ints, Floats]

_COUNTS = np.arange(1024.0)  # Most counts are small, and a look-up costs less than a logarithm.
_UNIT_GROWTH = np.diff(_COUNTS * np.log(np.maximum(_COUNTS, 1))).astype(np.float32)


@lean_inline
def _label(labels: Ints, neighbours: Ints, entry: int) -> int:
    """Return a neighbour's label, and send for one that will be needed soon."""
    ahead = min(unsigned(entry) + unsigned(48), unsigned(len(neighbours) - 1))
    prefetch(labels, neighbours[ahead])
    return labels[np.uint32(neighbours[entry])]


@lean_inline
def _send_for_edges(edges: Edges, row: int) -> None:
    """Send for the edges a few rows on, a cache line at a time.

    Once the labels outgrow the cache, the processor no longer does so well enough by itself.
    """
    indptr, neighbours, actions, weights = edges
    for entry in range(indptr[row] + 512, indptr[row + 1] + 512, 16):
        prefetch(neighbours, entry)
        prefetch(actions, entry)
        prefetch(weights, entry)


@lean_kernel
def sum_rows(edges: Edges, origin: int, start: int, stop: int, sums: Ints, loops: Ints) -> None:
    """Sum the transitions of a range of rows and, unless `loops` is empty, those to themselves."""
    indptr, neighbours, _, weights = edges
    for row in range(start, stop):
        entries, result = (unsigned(indptr[row]), unsigned(indptr[row + 1])), 0
        for entry in range(*entries):
            result += weights[entry]
        sums[row], result = result, 0
        if len(loops):
            for entry in range(*entries):
                result += weights[entry] * (neighbours[entry] == origin + row)
            loops[row] = result


@lean_kernel
def count_blocks(
    forward: Edges, origin: int, start: int, stop: int, labels: Ints, counts: Ints
) -> None:
    """Add the transitions that leave a range of rows to counts [state, action, next state]."""
    indptr, targets, actions, weights = forward
    for context in range(start, stop):
        own = counts[labels[origin + context]]
        _send_for_edges(forward, context)
        for entry in range(unsigned(indptr[context]), unsigned(indptr[context + 1])):
            own[actions[entry], _label(labels, targets, entry)] += weights[entry]


@lean_kernel
def recount_blocks(
    graph: tuple[Edges, Edges], movers: Ints, before: Ints, after: Ints, counts: Ints
) -> None:
    """Add to counts [state, action, next state] the change that some contexts' moves make."""
    for index in range(len(movers)):
        old, new = before[movers[index]], after[movers[index]]
        for side in range(2):
            indptr, neighbours, actions, weights = graph[side]
            for entry in range(
                unsigned(indptr[movers[index]]), unsigned(indptr[movers[index] + 1])
            ):
                # All sources move first, and then all targets.
                if side == 0:
                    other = _label(before, neighbours, entry)
                    counts[old, actions[entry], other] -= weights[entry]
                    counts[new, actions[entry], other] += weights[entry]
                else:
                    other = _label(after, neighbours, entry)
                    counts[other, actions[entry], old] -= weights[entry]
                    counts[other, actions[entry], new] += weights[entry]


@lean_inline
def _choose(scores: Floats, context: int, own: int, first: int, n_states: int) -> tuple[int, float]:
    """Return the best state from `first` on other than `own`, and how far `own` leads it."""
    rival, top = own, np.float32(-np.inf)
    for state in range(first, n_states):
        score = scores[context, unsigned(state)]
        if score > top and state != own:
            rival, top = state, score
    return rival, scores[context, unsigned(own)] - top


@lean_kernel
def score_contexts(
    graph: tuple[Edges, Edges],
    origin: int,
    contexts: Ints,
    labels: Ints,
    table: Floats,
    first: int,
    scores: Floats,
    leads: Floats,
    best: Ints,
) -> None:
    """Sum a table row for each transition of a context; its best state from `first` on wins.

    `leads` gets the lead of each context's present state over the best other, which is negative if
    it moves. With `labels` as `best`, later contexts see the moves of earlier ones.
    """
    n_states, width = table.shape[1], table.shape[2]
    last = width - WIDTH
    for index in range(len(contexts)):
        context = contexts[index]
        start = context * width
        # The first and last vectors stay in registers, and are all that most tables have.
        low = high = splat(0)
        for lane in range(WIDTH, last, WIDTH):
            store(scores, start + lane, low)
        for side in range(2):
            indptr, neighbours, actions, weights = graph[side]
            half = side * (len(table) // 2) * n_states
            _send_for_edges(graph[side], context)
            entries = unsigned(indptr[context]), unsigned(indptr[context + 1])
            for entry in range(*entries):
                other = _label(labels, neighbours, entry)
                row = (half + signed(actions[entry]) * n_states + other) * width
                weight = splat(weights[entry])
                low = low + weight * load(table, row)
                high = high + weight * load(table, row + last)
            if last > WIDTH:
                for entry in range(*entries):
                    other = labels[np.uint32(neighbours[entry])]
                    row = (half + signed(actions[entry]) * n_states + other) * width
                    weight = splat(weights[entry])
                    for lane in range(WIDTH, last, WIDTH):
                        term = weight * load(table, row + lane)
                        store(scores, start + lane, load(scores, start + lane) + term)
        store(scores, start, low)
        store(scores, start + last, high)
        own = signed(labels[origin + context])
        rival, leads[context] = _choose(scores, context, own, first, n_states)
        best[context] = rival if leads[context] < 0 else own


@lean_inline
def _growth(old: Vector, added: Vector) -> Vector:
    """Return f(old + added) - f(old) for f(x) = x log x, without subtracting large numbers."""
    one = splat(1)
    ratio = added / maximum(old, one)
    near = one + ratio
    log1p = log(near) + (ratio - (near - one)) / near
    return added * log(maximum(old + added, one)) + old * log1p


@lean_kernel
def unit_growths(table: Floats, growths: Floats) -> None:
    """Fill in the growth of every cell on one more transition."""
    for cell in range(0, table.size, WIDTH):
        store(growths, cell, _growth(load(table, cell), splat(1)))


@lean_inline
def _add(blocks: Blocks, channel: int, other: int, state: int, count: float) -> None:
    """Add to the transitions between two states, as both of their ends see them."""
    table, growths = blocks[0], blocks[1]
    mirror = channel + (len(table) // 2 if 2 * channel < len(table) else -(len(table) // 2))
    cell = unsigned(channel), unsigned(other), unsigned(state)
    image = unsigned(mirror), unsigned(state), unsigned(other)
    table[cell] = table[image] = new = table[cell] + count
    small = new < len(_UNIT_GROWTH)
    growth = _UNIT_GROWTH[unsigned(max(new, 0))] if small else math.log(new + 0.5) + 1
    growths[cell] = growths[image] = growth


@lean_inline
def _shift(
    blocks: Blocks, tally: Tally, used: tuple[int, int, int], arrivals: float, to: int, sign: float
) -> None:
    """Add a tallied context to a state, or with `sign` -1 take it away."""
    table, _, diagonal, leaving, arriving = blocks
    cells, loops, departures, used_cells, used_actions, _ = tally
    n_cells, n_used, bits = used
    for index in range(n_cells):
        channel, other = used_cells[index] >> bits, used_cells[index] & ((1 << bits) - 1)
        _add(blocks, channel, other, to, sign * cells[unsigned(channel), unsigned(other)])
    for index in range(n_used):
        action = used_actions[index]
        _add(blocks, action, to, to, sign * loops[action])
        diagonal[action, to] = table[action, to, to]
        leaving[action, to] += sign * departures[action]
    arriving[to] += sign * arrivals


@lean_inline
def _score_others(
    blocks: Blocks,
    tally: Tally,
    used: tuple[int, int, int],
    arrivals: float,
    own: int,
    scores: Floats,
    start: int,
) -> None:
    """Write from `start` the gain on adding a tallied context to each state but its own."""
    table, growths, diagonal, leaving, arriving = blocks
    cells, loops, departures, used_cells, used_actions, _ = tally
    n_cells, n_used, bits = used
    n_actions, n_states, width, stride = len(loops), table.shape[1], table.shape[2], cells.shape[1]
    for lane in range(0, width, WIDTH):
        store(scores, start + lane, splat(0) - _growth(load(arriving, lane), splat(arrivals)))
    for position in range(n_cells):
        channel, other = used_cells[position] >> bits, used_cells[position] & (stride - 1)
        count, row = cells[unsigned(channel), unsigned(other)], (channel * n_states + other) * width
        if count == 1 and other != own:
            for lane in range(0, width, WIDTH):
                store(scores, start + lane, load(scores, start + lane) + load(growths, row + lane))
            continue
        # Cells that have the context's own state at the far end still count its other transitions.
        mirror = (channel + (n_actions if channel < n_actions else -n_actions)) * stride
        for lane in range(0, width, WIDTH):
            old = load(table, row + lane)
            if other == own:
                old = maximum(old - load(cells, mirror + lane), splat(0))
            store(scores, start + lane, load(scores, start + lane) + _growth(old, splat(count)))
    for position in range(n_used):
        action = used_actions[position]
        for lane in range(0, width if departures[action] > 0 else 0, WIDTH):
            old = load(leaving, action * width + lane)
            gain = load(scores, start + lane) - _growth(old, splat(departures[action]))
            # Transitions within the new state, out, in and loops, all land in one cell.
            out = load(cells, action * stride + lane)
            back = load(cells, (n_actions + action) * stride + lane)
            if loops[action] > 0 or largest(out * back) > 0:
                old = load(diagonal, action * width + lane)
                gain = gain + _growth(old + out, back + splat(loops[action])) - _growth(old, back)
            store(scores, start + lane, gain)


@lean_inline
def _term(terms: Floats, index: int, whole: float, part: float, sign: float) -> int:
    """Note a count, of which `part` is the context's; return the next index."""
    at = unsigned(index)
    terms[0, at], terms[1, at], terms[2, at] = max(whole - part, 0), part, sign
    return index + 1


@lean_inline
def _score_own(
    blocks: Blocks, tally: Tally, used: tuple[int, int, int], arrivals: float, own: int
) -> float:
    """Return the gain on adding a tallied context to its own state, as if it were not yet there."""
    table, _, diagonal, leaving, arriving = blocks
    cells, loops, departures, used_cells, used_actions, terms = tally
    n_cells, n_used, bits = used
    count = _term(terms, 0, arriving[own], arrivals, -1)
    for position in range(n_cells):
        channel = unsigned(used_cells[position] >> bits)
        other = unsigned(used_cells[position] & ((1 << bits) - 1))
        if signed(other) != own:
            whole = table[channel, other, unsigned(own)]
            count = _term(terms, count, whole, cells[channel, other], 1)
    for position in range(n_used):
        action = used_actions[position]
        within = cells[action, own] + cells[len(loops) + action, own] + loops[action]
        count = _term(terms, count, diagonal[action, own], within, 1)
        count = _term(terms, count, leaving[action, own], departures[action], -1)
    for row in range(3):
        store(terms, row * terms.shape[1] + count, splat(0))
    gain, room = splat(0), terms.shape[1]
    for at in range(0, count, WIDTH):
        gain = gain + load(terms, 2 * room + at) * _growth(load(terms, at), load(terms, room + at))
    return total(gain)


@lean_kernel
def exchange(
    graph: tuple[Edges, Edges],
    origin: int,
    contexts: Ints,
    labels: Ints,
    first: int,
    blocks: Blocks,
    tally: Tally,
    scores: Floats,
    leads: Floats,
    moving: bool,
) -> float:
    """Move each context in turn to its likeliest state from `first` on; return the total gain.

    `scores` gets the exact change in the profile log-likelihood on adding the context to a state,
    and `leads` is as in `score_contexts`. A context that stays writes nothing to the blocks.
    Unless `moving`, all stay, and a negative lead marks those that would move.
    """
    cells, loops, departures, used_cells, used_actions, _ = tally
    n_actions, n_states, width = len(loops), blocks[0].shape[1], blocks[0].shape[2]
    bits = signed(0)
    while 1 << bits < cells.shape[1]:
        bits += 1
    gain = 0.0
    for index in range(len(contexts)):
        context = contexts[index]
        n_cells, n_used, arrivals, visits = 0, 0, 0.0, 0.0
        for side in range(2):
            indptr, neighbours, actions, weights = graph[side]
            for entry in range(unsigned(indptr[context]), unsigned(indptr[context + 1])):
                action, weight = actions[entry], float(weights[entry])
                visits += weight
                arrivals += side * weight
                if neighbours[entry] == origin + context:
                    loops[action] = weight
                else:
                    channel = unsigned(side * n_actions + action)
                    other = _label(labels, neighbours, entry)
                    used_cells[unsigned(n_cells)] = signed(channel) << bits | other
                    n_cells += cells[channel, other] == 0
                    cells[channel, other] += weight
                used_actions[unsigned(n_used)] = action
                n_used += departures[action] < 0
                departures[action] = max(departures[action], 0.0) + (1 - side) * weight
        used, own = (n_cells, n_used, bits), signed(labels[origin + context])
        _score_others(blocks, tally, used, arrivals, own, scores, context * width)
        scores[context, own] = _score_own(blocks, tally, used, arrivals, own)
        rival, lead = _choose(scores, context, own, first, n_states)
        # The margin is well above float32's rounding, so every move is a true gain.
        moves = lead < -2e-5 * visits
        leads[context] = lead if moves else max(lead, 0)
        if moves and moving:
            _shift(blocks, tally, used, arrivals, own, -1.0)
            _shift(blocks, tally, used, arrivals, rival, 1.0)
            labels[origin + context], gain = rival, gain - lead
        for position in range(n_cells):
            cells[used_cells[position] >> bits, used_cells[position] & ((1 << bits) - 1)] = 0
        for position in range(n_used):
            loops[used_actions[position]], departures[used_actions[position]] = 0, -1
    return gain
