"""Sweeps over hard labels.

A graph is a pair of `Edges`, leaving and arriving. A *channel* is an action seen from one end:
channel a leaves by action a, and channel A + a arrives by it. Tables are indexed
[channel, neighbour's state, own state], with the last axis padded to whole vectors.
"""

import numpy as np

from bmdp_fast._kernels.counting import Edges
from bmdp_fast._kernels.jit import lean_inline, lean_kernel
from bmdp_fast._kernels.types import Floats, Ints, signed, unsigned
from bmdp_fast._kernels.vectors import WIDTH, Vector, load, log, maximum, prefetch, splat, store

# Transitions between states as a table; its diagonal and its row sums [action, state]; and its
# column sums [state].
Blocks = tuple[Floats, Floats, Floats, Floats]
# One context's transitions [channel, 2^k >= width]; its self-loops and departures [action]; and
# room to list the cells and the actions in use. Between contexts the transitions and loops are
# zero, and the departures -1, which marks an action as not yet listed.
Tally = tuple[Floats, Floats, Floats, Ints, Ints]


@lean_inline
def _label(labels: Ints, neighbours: Ints, entry: int) -> int:
    """Return a neighbour's label, and send for one that will be needed soon."""
    ahead = min(unsigned(entry) + unsigned(48), unsigned(len(neighbours) - 1))
    prefetch(labels, neighbours[ahead])
    return labels[np.uint32(neighbours[entry])]


@lean_kernel
def count_blocks(forward: Edges, start: int, stop: int, labels: Ints, counts: Ints) -> None:
    """Add the transitions that leave a range of contexts to counts [state, action, next state]."""
    indptr, targets, actions, weights = forward
    for context in range(start, stop):
        own = counts[labels[context]]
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


@lean_kernel
def score_contexts(
    graph: tuple[Edges, Edges],
    contexts: Ints,
    labels: Ints,
    table: Floats,
    first: int,
    scores: Floats,
    best: Ints,
) -> None:
    """Sum a table row for each transition of a context; its best state from `first` on wins."""
    n_states, width = table.shape[1], table.shape[2]
    for index in range(len(contexts)):
        context = contexts[index]
        for lane in range(0, width, WIDTH):
            even = odd = splat(0)
            for side in range(2):
                indptr, neighbours, actions, weights = graph[side]
                origin = side * (len(table) // 2) * n_states * width + lane
                for entry in range(unsigned(indptr[context]), unsigned(indptr[context + 1])):
                    row = signed(actions[entry]) * n_states + _label(labels, neighbours, entry)
                    # Two sums in turn, so that one addition need not wait for the last.
                    even, odd = (
                        odd,
                        even + splat(weights[entry]) * load(table, origin + row * width),
                    )
            store(scores, context * width + lane, even + odd)
        winner = signed(labels[context])
        top = scores[context, winner]
        for state in range(first, n_states):
            score = scores[context, unsigned(state)]
            winner = state if score > top else winner
            top = max(score, top)
        best[index] = winner


@lean_inline
def _growth(old: Vector, added: Vector) -> Vector:
    """Return f(old + added) - f(old) for f(x) = x log x, without subtracting large numbers."""
    one = splat(1)
    ratio = added / maximum(old, one)
    near = one + ratio
    log1p = log(near) + (ratio - (near - one)) / near
    return added * log(maximum(old + added, one)) + old * log1p


@lean_inline
def _shift(
    blocks: Blocks, tally: Tally, used: tuple[int, int, int], arrivals: float, to: int, sign: float
) -> None:
    """Add a tallied context to a state, or with `sign` -1 take it away."""
    table, diagonal, leaving, arriving = blocks
    cells, loops, departures, used_cells, used_actions = tally
    n_cells, n_used, bits = used
    n_actions, state = len(loops), unsigned(to)
    for index in range(n_cells):
        channel = unsigned(used_cells[index] >> bits)
        other = unsigned(used_cells[index] & ((1 << bits) - 1))
        mirror = signed(channel) + (n_actions if signed(channel) < n_actions else -n_actions)
        table[channel, other, state] += sign * cells[channel, other]
        table[unsigned(mirror), state, other] += sign * cells[channel, other]
    for index in range(n_used):
        action = used_actions[index]
        table[action, state, state] += sign * loops[action]
        table[n_actions + action, state, state] += sign * loops[action]
        diagonal[action, state] = table[action, state, state]
        leaving[action, state] += sign * departures[action]
    arriving[state] += sign * arrivals


@lean_kernel
def exchange(
    graph: tuple[Edges, Edges],
    contexts: Ints,
    labels: Ints,
    first: int,
    blocks: Blocks,
    tally: Tally,
    scores: Floats,
) -> int:
    """Move each context in turn to its likeliest state from `first` on, and count the moves.

    `scores` gets the exact change in the profile log-likelihood on adding the context to a state.
    """
    table, diagonal, leaving, arriving = blocks
    cells, loops, departures, used_cells, used_actions = tally
    n_actions, n_states, width, stride = len(loops), table.shape[1], table.shape[2], cells.shape[1]
    bits = signed(0)
    while 1 << bits < stride:
        bits += 1
    moves = 0
    for index in range(len(contexts)):
        context = contexts[index]
        n_cells, n_used, arrivals, visits = 0, 0, 0.0, 0.0
        for side in range(2):
            indptr, neighbours, actions, weights = graph[side]
            for entry in range(unsigned(indptr[context]), unsigned(indptr[context + 1])):
                action, weight = actions[entry], float(weights[entry])
                visits += weight
                arrivals += side * weight
                if neighbours[entry] == context:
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
        used, own = (n_cells, n_used, bits), signed(labels[context])
        _shift(blocks, tally, used, arrivals, own, -1.0)

        for lane in range(0, width, WIDTH):
            gain = splat(0) - _growth(load(arriving, lane), splat(arrivals))
            for position in range(n_cells):
                channel, other = used_cells[position] >> bits, used_cells[position] & (stride - 1)
                old = load(table, (signed(channel) * n_states + other) * width + lane)
                gain = gain + _growth(old, splat(cells[unsigned(channel), unsigned(other)]))
            for position in range(n_used):
                action = used_actions[position]
                if departures[action] > 0:
                    # Transitions within the new state, out, in and loops, all land in one cell.
                    old = load(diagonal, action * width + lane)
                    out = load(cells, action * stride + lane)
                    back = load(cells, (n_actions + action) * stride + lane)
                    gain = gain + _growth(old + out, back + splat(loops[action]))
                    gain = gain - _growth(old, back)
                    old = load(leaving, action * width + lane)
                    gain = gain - _growth(old, splat(departures[action]))
            store(scores, context * width + lane, gain)

        # The margin is well above float32's rounding, so every move is a true gain.
        winner, top = own, scores[context, own] + 2e-5 * visits
        for state in range(first, n_states):
            if scores[context, state] > top:
                winner, top = state, scores[context, state]
        moves += winner != own
        labels[context] = winner
        _shift(blocks, tally, used, arrivals, winner, 1.0)
        for position in range(n_cells):
            cells[used_cells[position] >> bits, used_cells[position] & (stride - 1)] = 0
        for position in range(n_used):
            loops[used_actions[position]], departures[used_actions[position]] = 0, -1
    return moves
