"""Dask: counting a log on a cluster, and decoding one whose counts stay there.

- `counting` has `count_transitions`, which merges the counts of the partitions into one.
- `decoding` has `decode`.
- `reading` counts a log into pieces that stay on the workers, and `pieces` works on those.
- `tasks` wraps the few calls of Dask that the others use.
"""

from bmdp_fast.integrations.dask.counting import count_transitions
from bmdp_fast.integrations.dask.decoding import decode

__all__ = ["count_transitions", "decode"]
