from collections import Counter

import numpy as np
import pytest

import bmdp_fast as bf
from bmdp_fast.data import edges


def entries(grouped):
    indptr, neighbours, actions, counts = grouped
    owners = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
    return list(zip(*(c.tolist() for c in (owners, actions, neighbours, counts)), strict=True))


@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize(
    ("n_contexts", "n_actions"), [(1, 1), (2, 1), (3, 5), (64, 4), (70_000, 3), (3_000_000, 9)]
)
def test_counts_and_their_reverse_equal_a_plain_tally(monkeypatch, n_contexts, n_actions, n_jobs):
    monkeypatch.setattr(edges, "CHUNK", 37)
    monkeypatch.setattr(edges, "BUCKET", 16)
    rng = np.random.default_rng(n_contexts)
    pool = np.r_[0, n_contexts - 1, rng.integers(n_contexts, size=12)]
    contexts = [rng.choice(pool, length) for length in rng.integers(1, 90, 30)]
    actions = [rng.integers(n_actions, size=len(row) - 1) for row in contexts]
    log = bf.Episodes.from_arrays(contexts, actions, n_contexts=n_contexts, n_actions=n_actions)
    tally = Counter(
        step
        for x, a in zip(contexts, actions, strict=True)
        for step in zip(x, a, x[1:], strict=False)
    )
    forward = edges.count_edges(log, n_jobs)
    assert entries(forward) == [(*step, count) for step, count in sorted(tally.items())]
    by_target = sorted((y, x, a, count) for (x, a, y), count in tally.items())
    assert entries(edges.reverse_edges(forward, n_jobs)) == [
        (y, a, x, c) for y, x, a, c in by_target
    ]
