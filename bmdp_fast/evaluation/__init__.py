"""The judge: what any policy is worth, and gains, according to a log.

`estimates` has the public `estimate_value`, and `checked_plans` has `plan` and `plan_many`, which
plan in a given model and have the judge check the result. `policies` turns each form of policy into
a function, which is all that `judge` sees of it. The judge works in four steps:

1. `decisions` lays out the log's steps, and deals them into folds.
2. A model of the task is fitted without each fold: `tables` on ids, with its `transitions`, and
   `features` on observations, with `fitted_q`. `valuation` says what both report.
3. `overlap` finds how likely the logged behaviour was to act as the policy does.
4. `estimators` corrects the model by the held-out steps in three ways, and makes one interval.
"""

__all__ = ["checked_plans", "decisions", "estimates", "judge", "policies", "transitions"]
