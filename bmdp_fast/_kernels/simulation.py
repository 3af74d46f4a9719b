"""Sampling of episodes, with Walker's alias method for O(1) draws."""

import numpy as np

from bmdp_fast._kernels.jit import lean_inline, lean_kernel
from bmdp_fast._kernels.streams import scramble, uniform
from bmdp_fast._kernels.types import Floats, Ints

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
    start = offsets[np.uint64(group)]
    position = chance * (offsets[np.uint64(group + 1)] - start)
    whole = np.int64(position)
    slot = np.uint64(start + whole)
    return outcomes[slot, np.uint64(position - whole >= thresholds[slot])]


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
) -> None:
    """Fill a block of `contexts` and `actions`, whose earlier steps are already there.

    The policy is `choices` [h, x] or `chances` [h, x, a], whichever is not empty, or else uniform.
    """
    n_states = len(emissions[0]) - 1
    for episode in range(episodes[0], episodes[1]):
        stream = scramble(seed, episode)
        if steps[0] == 0:
            contexts[episode, 0] = draw(initial, 0, uniform(stream, 0))
        context = contexts[episode, steps[0]]
        state = decoding[context]
        for step in range(steps[0], steps[1]):
            chance = uniform(stream, 3 * step + 1)
            if len(choices):
                action = np.int64(choices[min(step, len(choices) - 1), context])
            elif len(chances):
                stage, action = min(step, len(chances) - 1), np.int64(0)
                for candidate in range(n_actions):
                    if chances[stage, context, candidate] > 0 and chance >= 0:
                        action = np.int64(candidate)
                    chance -= chances[stage, context, candidate]
            else:
                action = np.int64(chance * n_actions)
            state = draw(transitions, action * n_states + state, uniform(stream, 3 * step + 2))
            context = draw(emissions, state, uniform(stream, 3 * step + 3))
            actions[episode, step] = action
            contexts[episode, step + 1] = context
