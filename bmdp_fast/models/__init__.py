"""The three kinds of MDP, and what follows from a model and a policy without any data.

- `block_mdp` is the model with latent states, and simulates it.
- `tabular_mdp` is the model without them: a sparse table for each action.
- `smoothed_mdp` lies between the two, with each context backing off to its state.
- `smoothing` has that model's mathematics, and learns how far to back off.
- `dynamics` gives all three one interface, which is all that dynamic programming needs.
- `endings` is how they let an episode end by chance, outside the terminal contexts.
- `generators` makes Block MDPs to experiment on.
- `policies` checks a policy that a user gives.
- `occupancy` finds where a policy spends an episode, and `stationary` where it spends the long run.
"""

__all__ = [
    "block_mdp",
    "dynamics",
    "generators",
    "occupancy",
    "smoothed_mdp",
    "smoothing",
    "stationary",
    "tabular_mdp",
]
