"""Learning while playing, and choosing what to play.

`agent` plays in rounds and keeps the episodes in the buffer of `record`. Between rounds an explorer
plans: the one in `layered` if each step has states of its own, and otherwise the one in `pooled`.
Both add the bonuses of `optimism` to what has been tried little. `exploration` holds `explore`,
which ignores rewards, and plays so that the log is easy to decode.
"""

__all__ = ["agent", "exploration", "record"]
