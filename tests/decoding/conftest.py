import numpy as np
import pytest

import bmdp_fast as bf

PAGES = [["home", "search"], [f"item {k}" for k in range(12)], ["cart"], ["paid", "failed"]]
MOVES = [[0.1, 0.7, 0, 0, 0.2], [0.3, 0.35, 0.15, 0, 0.2], [0.1, 0.2, 0, 0.5, 0.2], [0, 0, 0, 0, 1]]


@pytest.fixture(scope="package")
def sessions():
    """Visits to a shop, which just stop. Nothing marks their ends."""
    rng, bounds, sessions = np.random.default_rng(0), np.cumsum(MOVES, axis=1), []
    for _ in range(3000):
        state = 0
        sessions.append([])
        while state < len(PAGES):
            sessions[-1].append(PAGES[state][rng.integers(len(PAGES[state]))])
            state = bounds[state].searchsorted(rng.random())
    return sessions


@pytest.fixture(scope="package")
def shop(sessions):
    return bf.LatentStateDecoder(random_state=0).fit(sessions)
