"""How far a completed reward can be trusted.

The module `intervals` makes conformal intervals from held-out errors, and `gate` blends each cell's
completion with its own rewards. For rewards of two values, `clicks` does both from the posterior.
"""

__all__ = ["clicks", "gate", "intervals"]
