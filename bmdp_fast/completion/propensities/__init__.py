"""Propensities: how likely a policy was to reveal each cell, and the weights that undo it.

Two quantities are kept apart. A cell's *share* is its part of all the visits; the ``*_shares``
functions estimate it as a table ``[context, action]`` that sums to one. Its *chance* of being
observed at all is what `RewardCompleter` takes as ``propensity``; `observation_chance` converts.
Contexts and actions are codes, ``0 .. n - 1``.

The module `shares` estimates the shares, and `weights` turns chances into weights. For the
completers, `chances` reads chances from a log or models them, and `weighting` refits under them.
"""

from bmdp_fast.completion.propensities.shares import (
    cloned_shares,
    count_shares,
    mixed_shares,
    observation_chance,
    occupancy_shares,
)
from bmdp_fast.completion.propensities.weights import effective_sample_size, inverse_weights

__all__ = [
    "chances",
    "cloned_shares",
    "count_shares",
    "effective_sample_size",
    "inverse_weights",
    "mixed_shares",
    "observation_chance",
    "occupancy_shares",
    "weighting",
    "weights",
]
