"""PAMC where contexts and actions are codes. `learner` completes the table of their rewards."""

__all__ = ["learner"]
