"""Gives an agent a reward for every step, when most steps reveal none.

`pamc` is the estimator that sits in a learning loop, and `relabel` does the same job once, for a
finished log. `gate` says what PAMC asks of a learner, and decides how far to trust its answers.
The two learners are in `tabular`, which completes a table of codes, and `features`, which fits a
regression to vectors. Both tally their steps in a `ledger`, and `drift` tests their errors of
prediction for a change in the rewards.
"""

__all__ = ["features", "ledger", "pamc", "relabel", "tabular"]
