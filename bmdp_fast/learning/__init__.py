"""From a log, or from an environment, to a policy.

`offline` learns from a log that is already there. `online` collects its own log, and hands it to
`offline` at the end.
"""

__all__ = ["offline", "online"]
