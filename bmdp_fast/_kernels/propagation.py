"""One sweep of belief propagation, which also gathers what EM needs.

The likelihood of a labelling is a product of affinities w_a(s, t), one for each transition, times
a term that charges every state for the transitions it leads us to expect. That term couples all
contexts weakly, and enters as a field that follows the beliefs. Tables are as in `sweeps`.

A sweep in a fixed order visits an edge's two ends in turn, so one slot per edge is enough: each end
reads the other's cavity distribution there and leaves its own. A repeated transition counts as
parallel edges that share the slot. The later end, which has fewer edges, adds the edge to the
expected flows. What it hears is mostly a single state, so with many states most terms are skipped.

A hub moves the field by itself, and would flee from its own weight on every sweep. So it is taken
out of the field while it chooses, pays for its own expected self-loops, and takes one state only.
"""

import numpy as np

from bmdp_fast._kernels.flows import fill_shares
from bmdp_fast._kernels.jit import lean_inline, lean_kernel
from bmdp_fast._kernels.types import Floats, Ints, signed, unsigned
from bmdp_fast._kernels.vectors import (
    WIDTH,
    exp,
    largest,
    load,
    log,
    maximum,
    prefetch,
    splat,
    store,
    total,
)

# The contexts in the order of a sweep, their visits, and where the ends of each begin. Then for
# each end of an edge its channel, its count, its slot, and its role.
Ends = tuple[Ints, Floats, Ints, Ints, Floats, Ints, Ints]
# Flat tables [action + 1, state]: the expected departures, with the arrivals as one more row; the
# float32 changes not yet added to them; their shares of all transitions; and the field. Last come
# float32 sums of cavities [channel, neighbour's state, state]. Times the affinities they are flows.
Sums = tuple[Floats, Floats, Floats, Floats, Floats]
# The rows of a table that are taken at a time, its rows for each channel, and its width.
Shape = tuple[int, int, int]

EARLIER, LATER, LOOP, IDLE = range(4)  # Roles. A self-loop acts at one end, and the other is idle.
FLOOR = -30.0  # Least log-belief: products of two beliefs stay clear of slow, subnormal floats.
SURE = 1e-10  # With less belief in any other state, no one message can matter to a context.
UNHEARD = 1e-6  # Eight states that each have less of a cavity are left out of its message.
FEW = WIDTH // 2  # Up to so many states, a table has only half the rows.
LOOK_AHEAD = 32  # Ends whose slots, scattered in memory, are sent for early.
RENEWALS = 32  # Of the field in a sweep. One that lags behind the beliefs makes them oscillate.


@lean_kernel
def fill_affinities(flows: Floats, shares: Floats, table: Floats) -> None:
    """Write the affinities of some flows as a table, with one imaginary transition in each row.

    `shares` is scratch, for the states' shares of the arrivals.
    """
    n_actions, n_states = len(flows), len(shares)
    fill_shares(flows, shares)
    for action in range(n_actions):
        for state in range(n_states):
            row = 1.0
            for target in range(n_states):
                row += flows[action, state, target]
            for target in range(n_states):
                affinity = (flows[action, state, target] / shares[target] + 1) / row
                table[action, target, state] = table[n_actions + action, state, target] = affinity


@lean_kernel
def add_mass(ends: Ends, beliefs: Floats, mass: Floats) -> None:
    """Add the expected departures [action, state] to `mass`, and the arrivals to its last row."""
    order, _, starts, channels, weights, _, _ = ends
    for index in range(len(order)):
        for end in range(starts[index], starts[index + 1]):
            row, weight = min(channels[end], len(mass) - 1), float(weights[end])
            for state in range(mass.shape[1]):
                mass[row, state] += weight * beliefs[order[index], state]


@lean_inline
def _add_product(
    table: Floats, row: int, shares: Floats, start: int, out: Floats, at: int, shape: Shape
) -> None:
    """Add to `out` from `at` the table's rows from `row`, weighted by `shares` from `start`."""
    depth, n_rows, width = shape
    for block in range(0, n_rows, depth):
        if width == WIDTH or largest(load(shares, start + block)) > UNHEARD:
            for lane in range(0, width, WIDTH):
                product = load(out, at + lane)
                for other in range(depth):
                    share = splat(shares[unsigned(start + block + other)])
                    product = product + share * load(table, (row + block + other) * width + lane)
                store(out, at + lane, product)


@lean_inline
def _renew_field(table: Floats, sums: Sums, n_transitions: float, shape: Shape) -> None:
    """Move the recent changes into the mass, and work out each state's charge for a transition."""
    mass, recent, shares, field, _ = sums
    n_actions, (_, n_rows, width), scale = len(table) // 2, shape, 1 / n_transitions
    for cell in range(len(mass)):
        mass[cell] += recent[cell]
        shares[cell], recent[cell], field[cell] = mass[cell] * scale, 0, 0
    for channel in range(2 * n_actions):
        own, far = (channel, n_actions) if channel < n_actions else (n_actions, channel - n_actions)
        _add_product(table, channel * n_rows, shares, far * width, field, own * width, shape)


@lean_inline
def _lift_hub(
    ends: Ends,
    index: int,
    table: Floats,
    beliefs: Floats,
    mass: Floats,
    work: Floats,
    n_transitions: float,
) -> None:
    """Take a hub out of the mass, and add its expected self-loops to the charges in `work`."""
    order, _, starts, channels, weights, _, _ = ends
    n_actions, arrivals = len(table) // 2, 0.0
    for end in range(starts[index], starts[index + 1]):
        arrivals += weights[end] * (channels[end] >= n_actions) / n_transitions
    for end in range(starts[index], starts[index + 1]):
        row = min(channels[end], n_actions)
        for state in range(table.shape[1]):
            mass[row * table.shape[2] + state] -= weights[end] * beliefs[order[index], state]
            if row < n_actions:
                work[1, state] += weights[end] * arrivals * table[row, state, state]


@lean_inline
def _hold(
    ends: Ends,
    index: int,
    state: int,
    table: Floats,
    beliefs: Floats,
    cavities: Floats,
    pairs: Floats,
    norms: Floats,
    origin: int,
) -> None:
    """Do a sweep's sums for a context that stays sure of `state`, and needs no other's message."""
    order, _, starts, channels, weights, slots, roles = ends
    n_actions, width, own = len(table) // 2, table.shape[2], order[index] * table.shape[2]
    for end in range(starts[index], starts[index + 1]):
        channel, slot = signed(channels[end]), signed(slots[end]) * width
        if roles[end] >= LOOP:
            within = table[channel, state, state] if roles[end] == LOOP else np.float32(1)
            norms[end - origin] = within * within
            pairs[channel, state, state] += weights[end] * (roles[end] == LOOP) / within
            continue
        # The table from the other end has a row where ours has a column.
        mirror = channel + (n_actions if channel < n_actions else -n_actions)
        row, heard = (mirror * width + state) * width, splat(0)
        for lane in range(0, width, WIDTH):
            heard = heard + load(cavities, slot + lane) * load(table, row + lane)
        norms[end - origin] = message = total(heard)
        share = splat(weights[end] * (roles[end] == LATER) / message)
        for lane in range(0, width, WIDTH):
            store(pairs, row + lane, load(pairs, row + lane) + share * load(cavities, slot + lane))
            store(cavities, slot + lane, load(beliefs, own + lane))


@lean_inline
def _sweep(
    ends: Ends,
    span: tuple[int, int],
    classes: Ints,
    log_priors: Floats,
    table: Floats,
    beliefs: Floats,
    cavities: Floats,
    sure: Ints,
    sums: Sums,
    scratch: tuple[Floats, Floats, Floats],
    n_transitions: float,
    shape: Shape,
) -> tuple[float, float]:
    order, visits, starts, channels, weights, slots, roles = ends
    (mass, recent, _, field, pairs), (depth, n_rows, width) = sums, shape
    messages, norms, work = scratch  # Rows of work: log-belief, charge, change in belief.
    n_actions, origin = len(table) // 2, starts[span[0]]
    evidence, change, pending, last = 0.0, 0.0, n_transitions, unsigned(len(slots) - 1)
    for index in range(span[0], span[1]):
        context, begin, stop = order[index], starts[index], starts[index + 1]
        if width > WIDTH and sure[index] >= 0:
            _hold(ends, index, signed(sure[index]), table, beliefs, cavities, pairs, norms, origin)
            evidence += log_priors[classes[context], sure[index]]
            continue
        for lane in range(0, width, WIDTH):
            store(work, lane, load(log_priors, classes[unsigned(context)] * width + lane))
            store(work, width + lane, splat(0))
        hub = visits[index] * visits[index] > 4 * n_transitions
        if hub:
            _lift_hub(ends, index, table, beliefs, mass, work, n_transitions)
        if hub or pending * RENEWALS > n_transitions:
            _renew_field(table, sums, n_transitions, shape)
            pending = 0.0
        pending += visits[index]

        for end in range(begin, stop):
            at, own = unsigned(end), (end - begin) * width
            channel, weight = signed(channels[at]), splat(weights[at])
            prefetch(cavities, signed(slots[min(at + unsigned(LOOK_AHEAD), last)]) * width)
            for lane in range(0, width, WIDTH):
                store(messages, own + lane, splat(roles[at] >= LOOP))
            if roles[at] < LOOP:
                slot = signed(slots[at]) * width
                _add_product(table, channel * n_rows, cavities, slot, messages, own, shape)
            elif roles[at] == LOOP:
                for state in range(n_rows):
                    messages[unsigned(own + state)] = table[channel, state, state]
            row = min(channel, n_actions) * width
            for lane in range(0, width, WIDTH):
                store(work, lane, load(work, lane) + weight * log(load(messages, own + lane)))
                charge = load(work, width + lane) + weight * load(field, row + lane)
                store(work, width + lane, charge)

        top, weight = splat(-np.inf), splat(0)
        for lane in range(0, width, WIDTH):
            store(work, lane, load(work, lane) - load(work, width + lane))
            top = maximum(top, load(work, lane))
        peak, chosen = largest(top), False
        for state in range(width if hub else 0):
            if chosen or work[0, state] < peak:
                work[0, state] = -np.inf
            chosen = chosen or work[0, state] == peak
        for lane in range(0, width, WIDTH):
            belief = exp(maximum(load(work, lane) - splat(peak), splat(FLOOR)))
            store(work, lane, belief)
            weight = weight + belief
        weight, charge, moved = splat(total(weight)), splat(0), splat(0)
        for lane in range(0, width, WIDTH):
            belief = load(work, lane) / weight
            step = belief - load(beliefs, context * width + lane)
            store(work, lane, belief)
            store(work, 2 * width + lane, belief if hub else step)
            store(beliefs, context * width + lane, belief)
            charge, moved = (
                charge + belief * load(work, width + lane),
                moved + maximum(step, splat(0)),
            )
        evidence = evidence + peak + total(charge + log(weight) * splat(1 / WIDTH))
        change += total(moved) * visits[index]
        if width > WIDTH:
            doubt = splat(0)
            for lane in range(0, width, WIDTH):
                doubt = maximum(doubt, load(work, lane) * (splat(1) - load(work, lane)))
            for state in range(width if largest(doubt) < SURE and largest(moved) < SURE else 0):
                sure[index] = state if work[0, state] == 1 else sure[index]

        for end in range(begin, stop):
            at, own = unsigned(end), (end - begin) * width
            channel, slot, weight = (
                signed(channels[at]),
                signed(slots[at]) * width,
                splat(weights[at]),
            )
            row, norm = min(channel, n_actions) * width, splat(0)
            for lane in range(0, width, WIDTH):
                step = weight * load(work, 2 * width + lane)
                store(recent, row + lane, load(recent, row + lane) + step)
                cavity = load(work, lane) / load(messages, own + lane)
                store(messages, own + lane, cavity)
                norm = norm + cavity
            # With one vector of states, adding zeros costs less than a branch that is not foreseen.
            weight = splat(weights[at] * (roles[at] == LATER))
            for block in range(0, n_rows if width == WIDTH or roles[at] == LATER else 0, depth):
                if width == WIDTH or largest(load(cavities, slot + block)) > UNHEARD:
                    for lane in range(0, width, WIDTH):
                        cavity = weight * load(messages, own + lane)
                        for other in range(depth):
                            cell = (channel * n_rows + block + other) * width + lane
                            pair = splat(cavities[unsigned(slot + block + other)]) * cavity
                            store(pairs, cell, load(pairs, cell) + pair)
            norms[unsigned(end - origin)] = overlap = total(norm)
            if roles[at] >= LOOP:
                norms[unsigned(end - origin)] = 1
                for state in range(n_rows if roles[at] == LOOP else 0):
                    pairs[channel, state, state] += weights[at] * messages[own + state]
            for lane in range(0, width, WIDTH):
                store(cavities, slot + lane, load(messages, own + lane) / splat(overlap))
    return evidence, change


@lean_kernel
def propagate(
    ends: Ends,
    span: tuple[int, int],
    classes: Ints,
    log_priors: Floats,
    table: Floats,
    beliefs: Floats,
    cavities: Floats,
    sure: Ints,
    sums: Sums,
    scratch: tuple[Floats, Floats, Floats],
    n_transitions: float,
    flows: Floats,
) -> tuple[float, float, float]:
    """Update the beliefs of a `span` of the order, and add its expected transitions to `flows`.

    Context x has the prior ``log_priors[classes[x]]``. Return the span's part of the Bethe evidence
    and of the change in beliefs, and the number of transitions that all the beliefs now predict.

    With more than eight states, a context that stays certain has its state noted in `sure`, by its
    place in the order. It is then held there, at a tenth of the cost, until that is reset to -1.
    """
    state = ends, span, classes, log_priors, table, beliefs, cavities, sure, sums, scratch
    _, n_rows, width = table.shape
    # With a constant shape, the loops over states are compiled away.
    if n_rows == FEW:
        evidence, change = _sweep(*state, n_transitions, (FEW, FEW, WIDTH))
    elif n_rows == WIDTH:
        evidence, change = _sweep(*state, n_transitions, (WIDTH, WIDTH, WIDTH))
    else:
        evidence, change = _sweep(*state, n_transitions, (WIDTH, width, width))
    weights, norms, origin = ends[4], scratch[1], ends[2][span[0]]
    n_ends = ends[2][span[1]] - origin
    store(norms, n_ends, splat(1))
    for end in range(0, n_ends, WIDTH):  # Each edge is met from both ends.
        evidence += total(load(weights, origin + end) * log(load(norms, end))) / 2

    mass, recent, _, _, pairs = sums
    (n_actions, n_states, _), expected = flows.shape, 0.0
    for action in range(n_actions):
        for source in range(n_states):
            departures = mass[action * width + source] + recent[action * width + source]
            for target in range(n_states):
                out, back = (action, target, source), (n_actions + action, source, target)
                flows[action, source, target] += (pairs[out] + pairs[back]) * table[back]
                pairs[out] = pairs[back] = 0
                arrivals = mass[n_actions * width + target] + recent[n_actions * width + target]
                expected += departures * table[back] * arrivals
    return evidence, change, expected / n_transitions


@lean_kernel
def probe(
    ends: Ends,
    span: tuple[int, int],
    couplings: Floats,
    leanings: Floats,
    cavities: Floats,
    mean: Floats,
    n_transitions: float,
) -> None:
    """One sweep of linearised propagation between two states, a separate guess in each lane.

    `couplings` [channel, lane] say how strongly an action keeps (+) or swaps (-) the state.
    `leanings` [context, lane] and `cavities` lie in [-1, 1]; `mean` follows the former's average.
    """
    order, visits, starts, channels, weights, slots, roles = ends
    zero, one, centre = splat(0), splat(1), load(mean, 0)
    for index in range(span[0], span[1]):
        field, own = zero, (unsigned(starts[index]), unsigned(starts[index + 1]))
        for end in range(*own):
            if roles[end] < LOOP:
                heard = load(cavities, signed(slots[end]) * WIDTH) - centre
                field = field + splat(weights[end]) * load(couplings, channels[end] * WIDTH) * heard
        for end in range(*own):
            slot = signed(slots[end]) * WIDTH
            rest = field - load(couplings, channels[end] * WIDTH) * (load(cavities, slot) - centre)
            store(cavities, slot, rest / maximum(one, maximum(rest, zero - rest)))
        leaning = field / maximum(one, maximum(field, zero - field))
        step = leaning - load(leanings, order[index] * WIDTH)
        centre = centre + step * splat(visits[index] / (2 * n_transitions))
        store(leanings, order[index] * WIDTH, leaning)
    store(mean, 0, centre)


@lean_kernel
def normalise(
    scores: Floats,
    contexts: Ints,
    classes: Ints,
    log_priors: Floats,
    labels: Ints,
    posteriors: Floats,
    confusion: Floats,
) -> None:
    """Turn the scores and priors of `contexts` into posteriors.

    Minus the log-posterior of each label is added to `confusion` [label, likeliest other state].
    """
    width = scores.shape[1]
    for context in contexts:
        row, prior = context * width, classes[context] * width
        top, weight = splat(-np.inf), splat(0)
        for lane in range(0, width, WIDTH):
            top = maximum(top, load(scores, row + lane) + load(log_priors, prior + lane))
        top = splat(largest(top))
        for lane in range(0, width, WIDTH):
            gap = load(scores, row + lane) + load(log_priors, prior + lane) - top
            belief = exp(maximum(gap, splat(FLOOR)))
            store(posteriors, row + lane, belief)
            weight = weight + belief
        weight = splat(1 / total(weight))
        for lane in range(0, width, WIDTH):
            store(posteriors, row + lane, load(posteriors, row + lane) * weight)
        own = signed(labels[context])
        if posteriors[context, own] < 0.9999:
            rival, chance = own, np.float32(0)
            for state in range(len(confusion)):
                if posteriors[context, state] > chance and state != own:
                    rival, chance = state, posteriors[context, state]
            # A label that is not the likeliest is evidence of nothing, so it counts as a coin toss.
            confusion[own, rival] -= np.log(max(posteriors[context, own], 0.5))
