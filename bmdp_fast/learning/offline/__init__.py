"""Learning a policy from a log that is already there.

`policy` holds `learn_policy`, which returns the `LearnedPolicy` of `learned`. It hands the log to
one of two learners. Each proposes a few candidates, and `choice` picks one by the judge's figures.

- `ids` plans in a model of the decoded states, which `fitting` fits with and without each fold.
- `features` learns the `candidates` on raw observations. `experience` samples the steps and gives
  the models their view of a row, `actions` turns logged actions into choices, `values` fits each
  choice's value, and `actor` puts these together to act.

`availability` says which actions may be taken, `explanation` turns a policy into a few rules, and
`summaries` writes the report's lines on the log and on the choice.
"""

__all__ = [
    "actions",
    "actor",
    "availability",
    "experience",
    "explanation",
    "learned",
    "policy",
    "values",
]
