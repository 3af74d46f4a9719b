from typing import NamedTuple

import numpy as np
import pytest


class Problem(NamedTuple):
    true: np.ndarray
    noisy: np.ndarray
    chance: np.ndarray
    seen: np.ndarray

    @property
    def X(self):
        return np.argwhere(self.seen)

    @property
    def y(self):
        return self.noisy[self.seen]

    @property
    def unseen(self):
        return np.argwhere(~self.seen)

    def error(self, completer):
        """The relative error on the unobserved cells."""
        wanted = self.true[~self.seen]
        return np.linalg.norm(completer.predict(self.unseen) - wanted) / np.linalg.norm(wanted)


@pytest.fixture(scope="session")
def problem():
    """Make a low-rank table, seen with chances that vary by row and grow with the reward."""

    def make(shape=(120, 50), *, rank=3, fill=0.4, noise=0.1, bias=0.0, wild=0.0, seed=0):
        rng = np.random.default_rng(seed)
        true = rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1])) / rank**0.5
        odds = np.exp(bias * (true + 0.7 * rng.normal(size=(shape[0], 1))))
        chance = (fill * odds / odds.mean()).clip(0.01, 0.95)
        noisy = true + noise * rng.normal(size=shape)
        noisy += (rng.random(shape) < wild) * rng.choice([-8.0, 8.0], shape)
        return Problem(true, noisy, chance, rng.random(shape) < chance)

    return make
