"""One Bellman backup.

`ahead` [g, a] is the value of what follows action a in any context of group g: a latent state in a
Block MDP, a single context in a tabular one.
"""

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
