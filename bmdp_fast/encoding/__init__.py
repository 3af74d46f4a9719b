"""Turning observations into contexts.

`temporal` holds `TemporalEncoder`, which works in stages. `pairs` samples the transitions.
`traits` finds the columns that only stay the same within an episode, and are left out.
`features` maps observations to features, after the network in `neural` if one is asked for.
`canonical` finds the directions among those features that matter, and `search` chooses the features
on held-out steps. `codebook` cuts the embedding into codes.

`layers` codes tasks in which each step has states of its own. `discretizers` codes samples with no
regard to time, by k-means or by quantiles. `tuples` gives each distinct row of a table a code.
"""

__all__ = ["codebook", "discretizers", "features", "layers", "neural", "temporal", "tuples"]
