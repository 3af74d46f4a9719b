"""The quantities of the decoding paper for a given Block MDP, and the PAMC paper's bounds.

How well contexts can be decoded:

- `rates` has `rate_function`, `model_rate` and `error_lower_bound`.
- `sample_size` has `expected_error`, and `episodes_needed` for the reverse.
- `design` finds the `exploration_policy` that makes decoding easiest, and its `adaptive_rate`.

What the model is like:

- `structure` has its constants: `regularity`, `separability` and `controllability`.
- `mixing` has the `dobrushin_coefficient` and `mixing_time` of its chain of contexts, whose
  `occupancy` and `stationary_distribution` are also offered here.
- `kinetics` has `mean_first_passage_times`, `implied_timescales` and `chapman_kolmogorov`, for its
  chain of states.

How far a log strays from its expectation:

- `bernstein` has `bernstein_bound` for sums along episodes, and `check_bernstein` to try it.
- `spectral_norm` has `count_concentration`, for the count matrices.

`pamc` has `completion_error_bound` and `gated_regret_bound`, for completed rewards. `behaviour` is
the model under a behaviour policy, seen from its states, on which most of the others build.
"""

from bmdp_fast.models.occupancy import occupancy
from bmdp_fast.models.stationary import stationary_distribution
from bmdp_fast.theory.bernstein import BernsteinBound, bernstein_bound, check_bernstein
from bmdp_fast.theory.design import adaptive_rate, exploration_policy
from bmdp_fast.theory.kinetics import (
    chapman_kolmogorov,
    implied_timescales,
    mean_first_passage_times,
)
from bmdp_fast.theory.mixing import dobrushin_coefficient, mixing_time
from bmdp_fast.theory.pamc import completion_error_bound, gated_regret_bound
from bmdp_fast.theory.rates import error_lower_bound, model_rate, rate_function
from bmdp_fast.theory.sample_size import episodes_needed, expected_error
from bmdp_fast.theory.spectral_norm import count_concentration
from bmdp_fast.theory.structure import controllability, regularity, separability

__all__ = [
    "BernsteinBound",
    "adaptive_rate",
    "bernstein_bound",
    "chapman_kolmogorov",
    "check_bernstein",
    "completion_error_bound",
    "controllability",
    "count_concentration",
    "dobrushin_coefficient",
    "episodes_needed",
    "error_lower_bound",
    "expected_error",
    "exploration_policy",
    "gated_regret_bound",
    "implied_timescales",
    "mean_first_passage_times",
    "mixing_time",
    "model_rate",
    "occupancy",
    "rate_function",
    "regularity",
    "separability",
    "stationary_distribution",
]
