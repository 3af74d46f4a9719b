"""PAMC where observations and actions are vectors.

`learner` keeps a bounded memory of `steps`, and decides when to fit a `model` to it. That model
turns steps into columns with an `embedding`, fits a regression to them, and tallies what that
leaves in cells around landmarks. `novelty` is the exploration bonus of random network distillation.
"""

__all__ = ["embedding", "learner", "model", "novelty", "steps"]
