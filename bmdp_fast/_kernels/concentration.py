"""Sums of a function along simulated episodes, none of which is stored."""

import numpy as np

from bmdp_fast._kernels.jit import lean_kernel
from bmdp_fast._kernels.simulation import AliasTable, draw
from bmdp_fast._kernels.streams import scramble, uniform
from bmdp_fast._kernels.types import Floats, Ints


@lean_kernel
def sum_episodes(
    initial: AliasTable,
    transitions: AliasTable,
    emissions: AliasTable,
    actions: AliasTable,
    decoding: Ints,
    function: Floats,
    shape: tuple[int, int, int],
    seed: np.uint64,
    episodes: tuple[int, int],
    totals: Floats,
) -> None:
    """Add the sum of `function` [h, x] along each of a run of episodes to its trial's total.

    `shape` is the episodes in a trial, their length, and the steps of the policy, whose table
    `actions` has the row ``h * n + x``; with no steps, its one row serves every context.
    ``totals[0]`` is the trial of the first episode.
    """
    n_episodes, length, n_stages = shape
    n_states = len(emissions[0]) - 1
    for episode in range(episodes[0], episodes[1]):
        stream = scramble(seed, episode)
        context = draw(initial, 0, uniform(stream, 0))
        state, total = decoding[context], function[0, context]
        for step in range(length - 1):
            row = min(step, n_stages - 1) * len(decoding) + context if n_stages else 0
            action = draw(actions, row, uniform(stream, 3 * step + 1))
            state = draw(transitions, action * n_states + state, uniform(stream, 3 * step + 2))
            context = draw(emissions, state, uniform(stream, 3 * step + 3))
            total += function[min(step + 1, len(function) - 1), context]
        totals[episode // n_episodes - episodes[0] // n_episodes] += total
