"""Pictures of results, on Matplotlib (the ``plot`` extra).

Each picture is a function that draws on `ax`, or on a new pyplot figure, and returns the axes. Each
report puts several in one file, without touching pyplot.

- `states` draws a decoding: its states and their transitions, its counts, and the evidence.
- `rewards` draws completed rewards, their intervals and the policy planned on them.
- `observations` draws what an encoder makes of observations.
- `policies` draws a policy on features: its rules, the columns that matter and the gains.
- `reports` puts several pictures in one file.
- `canvas` has what they share: axes, colours, labels and file formats.
"""

from bmdp_fast.plotting import canvas
from bmdp_fast.plotting.observations import embedding
from bmdp_fast.plotting.reports import completion_report, decoding_report, planning_report
from bmdp_fast.plotting.rewards import calibration_curve, policy_table, reward_fit, reward_table
from bmdp_fast.plotting.states import (
    count_matrix,
    latent_transitions,
    selection_curve,
    singular_values,
    state_graph,
)

__all__ = [
    "calibration_curve",
    "canvas",
    "completion_report",
    "count_matrix",
    "decoding_report",
    "embedding",
    "latent_transitions",
    "planning_report",
    "policy_table",
    "reward_fit",
    "reward_table",
    "selection_curve",
    "singular_values",
    "state_graph",
]
