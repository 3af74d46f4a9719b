"""Turning `random_state` arguments into generators."""

from numbers import Integral
from typing import TypeAlias

import numpy as np

Seed: TypeAlias = int | np.random.Generator | np.random.RandomState | None


def as_generator(random_state: Seed) -> np.random.Generator:
    """Return a generator. One passed in is advanced; NumPy's global state is never touched."""
    if isinstance(random_state, np.random.Generator):
        return random_state
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**32, size=4, dtype=np.uint32))
    if random_state is None:
        return np.random.default_rng()
    if not isinstance(random_state, Integral) or isinstance(random_state, bool):
        raise TypeError(
            f"random_state must be an int, Generator, RandomState or None, got {random_state!r}."
        )
    if random_state < 0:
        raise ValueError(f"random_state must not be negative, got {random_state}.")
    return np.random.default_rng(random_state)


def draw_seed(rng: np.random.Generator) -> int:
    """Draw a seed for a kernel, a separate stream or scikit-learn (which wants 32 bits)."""
    return int(rng.integers(2**32))
