"""Hashing of episodes by content."""

import numpy as np

from bmdp_fast._kernels.jit import lean_kernel
from bmdp_fast._kernels.streams import scramble, uniform
from bmdp_fast._kernels.types import Floats, Ints


@lean_kernel
def hash_episodes(
    offsets: Ints, contexts: Ints, actions: Ints, seed: np.uint64, hashes: Floats
) -> None:
    """Give each episode a number in [0, 1) that depends only on its content and the seed."""
    for episode in range(len(hashes)):
        bits = scramble(seed, contexts[offsets[episode]])
        for row in range(offsets[episode] + 1, offsets[episode + 1]):
            action = actions[row - episode - 1] if len(actions) else 0
            bits = scramble(scramble(bits, action), contexts[row])
        hashes[episode] = uniform(bits, 0)
