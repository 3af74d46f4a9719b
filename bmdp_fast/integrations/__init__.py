"""Adapters for other libraries. Each needs the extra of its name.

- `gym` has Gymnasium environments and wrappers, and collects logs and learns in an environment.
- `sb3` gives Stable-Baselines3 a replay buffer that completes rewards.
- `minari` reads Minari data sets.
- `dask` counts and decodes a log on a cluster.
"""

__all__ = ["dask", "gym", "minari", "sb3"]
