"""Learning a policy from a log that is already there.

`policy` holds `learn_policy`, which returns the `LearnedPolicy` of `learned`. `fitting` fits the
dynamics and the rewards to a log of ids, and `summaries` writes the report's lines about them.
"""

__all__ = ["learned", "policy"]
