"""Sampling of episodes, with Walker's alias method for O(1) draws."""

import numpy as np

from bmdp_fast._kernels.jit import lean_inline, lean_kernel
from bmdp_fast._kernels.streams import scramble, uniform
from bmdp_fast._kernels.types import Floats, Ints, signed, unsigned
from bmdp_fast._kernels.vectors import prefetch

# Distribution d owns slots offsets[d] .. offsets[d + 1]. A draw picks a slot, and returns
# outcomes[slot, 0] with probability thresholds[slot] and outcomes[slot, 1] otherwise.
AliasTable = tuple[Ints, Floats, Ints]


@lean_kernel
def fill_alias(offsets: Ints, thresholds: Floats, outcomes: Ints, stack: Ints) -> None:
    """Turn probabilities, given in `thresholds`, into alias tables (Vose, 1991)."""
    for group in range(len(offsets) - 1):
        start, stop = offsets[group], offsets[group + 1]
        small, large, likeliest = start, stop, start
        for slot in range(start, stop):
            thresholds[slot] *= stop - start
            if thresholds[slot] > thresholds[likeliest]:
                likeliest = slot
            if thresholds[slot] < 1:
                stack[small] = slot
                small += 1
            else:
                large -= 1
                stack[large] = slot
        # A slot left over by rounding must not fall back on an impossible outcome.
        for slot in range(start, stop):
            outcomes[slot, 1] = outcomes[likeliest, 0]
        while small > start and large < stop:
            poor, rich = stack[small - 1], stack[large]
            outcomes[poor, 1] = outcomes[rich, 0]
            thresholds[rich] -= 1 - thresholds[poor]
            if thresholds[rich] < 1:
                large += 1
                stack[small - 1] = rich
            else:
                small -= 1


@lean_inline
def draw(table: AliasTable, group: int, chance: float) -> int:
    """Draw from one distribution of a table, given a uniform number."""
    offsets, thresholds, outcomes = table
    start = offsets[unsigned(group)]
    position = chance * (offsets[unsigned(group + 1)] - start)
    whole = signed(position)
    slot = unsigned(start + whole)
    return outcomes[slot, unsigned(position - whole >= thresholds[slot])]


@lean_inline
def _choose(chances: Floats, chance: float) -> int:
    """Draw an action; if rounding leaves `chance` unspent, the last possible one."""
    action = 0
    for candidate in range(len(chances)):
        action = candidate if (chances[candidate] > 0) & (chance >= 0) else action
        chance -= chances[candidate]
    return action


@lean_kernel
def simulate_block(
    initial: AliasTable,
    transitions: AliasTable,
    emissions: AliasTable,
    decoding: Ints,
    n_actions: int,
    choices: Ints,
    chances: Floats,
    seed: np.uint64,
    episodes: tuple[int, int],
    steps: tuple[int, int],
    contexts: Ints,
    actions: Ints,
    scratch: tuple[Ints, Ints, Ints, Floats],
) -> None:
    """Fill a block of `contexts` and `actions`, whose earlier steps are already there.

    The policy is `choices` [h, x] or `chances` [h, x, a], whichever is not empty, or else uniform.
    """
    n_states = len(emissions[0]) - 1
    streams, states, slots, parts = scratch
    offsets, thresholds, outcomes = emissions
    # Episodes advance in teams, a stage at a time, so their waits for memory overlap.
    for leader in range(episodes[0], episodes[1], len(states)):
        team = unsigned(min(len(states), episodes[1] - leader))
        seen, taken = contexts[leader:], actions[leader:]
        for member in range(team):
            streams[member] = scramble(seed, leader + signed(member))
            if steps[0] == 0:
                seen[member, 0] = draw(initial, 0, uniform(streams[member], 0))
        for member in range(team):
            states[member] = decoding[unsigned(seen[member, steps[0]])]
        for step in range(steps[0], steps[1]):
            now, later = unsigned(step), unsigned(step + 1)
            for member in range(team):
                chance = uniform(streams[member], 3 * step + 1)
                if len(choices):
                    action = signed(choices[min(step, len(choices) - 1), seen[member, now]])
                elif len(chances):
                    action = _choose(
                        chances[min(step, len(chances) - 1), seen[member, now]], chance
                    )
                else:
                    action = signed(chance * n_actions)
                taken[member, now] = action
                slots[member] = action * n_states + states[member]
            for member in range(team):
                chance = uniform(streams[member], 3 * step + 2)
                states[member] = draw(transitions, slots[member], chance)
            for member in range(team):
                state = unsigned(states[member])
                size = offsets[state + unsigned(1)] - offsets[state]
                position = uniform(streams[member], 3 * step + 3) * size
                slots[member] = offsets[state] + signed(position)
                prefetch(thresholds, slots[member])
                prefetch(outcomes, 2 * slots[member])
                parts[member] = position - signed(position)
            for member in range(team):
                slot = unsigned(slots[member])
                seen[member, later] = outcomes[slot, unsigned(parts[member] >= thresholds[slot])]
