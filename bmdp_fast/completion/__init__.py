"""Completing a table of rewards from the cells that a policy tried.

The estimator `RewardCompleter` is in `completer`. It reads its input with `pairs`, finds the limits
of the rewards with `bounds`, and chooses weights and calibrates intervals with `holdout`. What it
has learned is the `CompletedTable` of `table`, whose best actions `ranking` finds. The module
`audit` says whether completion suits some rewards at all.

The sub-folder `solver` fits the low-rank model under any likelihood, `uncertainty` says how far to
trust it, and `propensities` allows for cells that were seldom tried. `preferences` learns rewards
from comparisons, and `convex` holds robust PCA.
"""

__all__ = [
    "audit",
    "bounds",
    "completer",
    "convex",
    "pairs",
    "preferences",
    "propensities",
    "solver",
    "table",
    "uncertainty",
]
