"""Learning rewards from which of two items, or two segments of an episode, was preferred.

The estimator `PreferenceCompleter` is in `completer`. It reads what was compared with `segments`,
and `comparisons` holds the likelihood, the fit and the fitted model.
"""

__all__ = ["comparisons", "completer"]
