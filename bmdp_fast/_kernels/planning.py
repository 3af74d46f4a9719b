"""One Bellman backup, and taking and sweeping the chain that a policy makes of a table.

`ahead` [g, a] is the value of what follows action a in any context of group g: a latent state in a
Block MDP, a single context in a tabular one.
"""

import numpy as np

from bmdp_fast._kernels.jit import lean_kernel
from bmdp_fast._kernels.types import Floats, Ints


@lean_kernel
def back_up_best(
    rewards: Floats, ahead: Floats, groups: Ints, choices: Ints, values: Floats
) -> None:
    """Fill in each context's best action, the first of any that tie, and its value."""
    for context in range(len(groups)):
        own, later = rewards[context], ahead[groups[context]]
        choice, best = 0, own[0] + later[0]
        for action in range(1, len(own)):
            value = own[action] + later[action]
            choice = action if value > best else choice
            best = value if value > best else best
        choices[context] = choice
        values[context] = best


@lean_kernel
def back_up_choices(
    rewards: Floats, ahead: Floats, groups: Ints, choices: Ints, values: Floats
) -> None:
    """Fill in the value of each context's given action."""
    for context in range(len(groups)):
        action = choices[context]
        values[context] = rewards[context, action] + ahead[groups[context], action]


@lean_kernel
def back_up_chances(
    rewards: Floats, ahead: Floats, groups: Ints, chances: Floats, values: Floats
) -> None:
    """Fill in the mean value of each context's actions, drawn with the given chances."""
    for context in range(len(groups)):
        own, later = rewards[context], ahead[groups[context]]
        total = 0.0
        for action in range(len(own)):
            total += chances[context, action] * (own[action] + later[action])
        values[context] = total


@lean_kernel
def take_rows(
    indptr: Ints,
    indices: Ints,
    data: Floats,
    rows: Ints,
    weights: Floats,
    taken_indices: Ints,
    taken_data: Floats,
) -> None:
    """Copy the given rows of a CSR matrix end to end, each times its weight."""
    filled, one = np.uint64(0), np.uint64(1)  # Unsigned indices need no test for negative ones.
    for place in range(len(rows)):
        weight = weights[place]
        for entry in range(np.uint64(indptr[rows[place]]), np.uint64(indptr[rows[place] + 1])):
            taken_indices[filled] = indices[entry]
            taken_data[filled] = weight * data[entry]
            filled += one


@lean_kernel
def sweep_chain(
    indptr: Ints, indices: Ints, data: Floats, gains: Floats, values: Floats, moved: Floats
) -> float:
    """Fill in ``gains + chain @ values`` for a CSR chain, and return the span of the change."""
    least, most = np.inf, -np.inf
    for row in range(len(gains)):
        total = gains[row]
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            total += data[entry] * values[np.uint64(indices[entry])]
        moved[row] = total
        least, most = min(least, total - values[row]), max(most, total - values[row])
    return most - least
