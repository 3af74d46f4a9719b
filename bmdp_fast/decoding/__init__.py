"""Recovering the latent state behind each context, and the Block MDP over those states.

`decoder` is the scikit-learn estimator, and `core` its body, which checks the arguments and keeps
the result. It calls `fitting`, which takes one request from counts to labels and posteriors.
`graphs` holds the counts as the algorithms read them, in one process or in shards, and `search`
looks for the labels with most evidence. `spectral` is the paper's own method, stage by stage.

`inputs` reads what the decoder is given. `lingering` sets aside the steps in which a context merely
stays put, and `warm` works from labels that are already known. `estimation` turns labels into a
model, `check` says how well that model suits the log, and `scoring` how likely each step of a log
is. `description` names the states and says where they lead, and `matching` compares two labellings.
"""

__all__ = [
    "check",
    "core",
    "decoder",
    "description",
    "graphs",
    "lingering",
    "matching",
    "spectral",
    "warm",
]
