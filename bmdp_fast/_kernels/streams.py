"""Counter-based random numbers: draw number i of a stream is a hash of the stream and i.

No state is carried, so results do not depend on how work is cut among threads. The hash is the
finaliser of SplitMix64 (Steele, Lea and Flood, 2014).
"""

import numpy as np

from bmdp_fast._kernels.jit import lean_inline


@lean_inline
def scramble(stream: np.uint64, counter: int) -> np.uint64:
    """Return 64 random bits; they also serve as a new stream."""
    bits = np.uint64(stream) + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@lean_inline
def uniform(stream: np.uint64, counter: int) -> float:
    """Return a float in [0, 1). With 52 bits, its product with an integer stays below it."""
    return float(np.int64(scramble(stream, counter) >> np.uint64(12))) * 2.0**-52
