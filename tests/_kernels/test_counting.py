from collections import Counter

import numpy as np
import pytest

import bmdp_fast as bf
from bmdp_fast._kernels.counting import sort_keys
from bmdp_fast.data import edges


@pytest.mark.parametrize(
    ("kind", "n_digits", "digit_bits"),
    [(np.uint32, 0, 0), (np.uint32, 1, 3), (np.uint32, 4, 8), (np.uint64, 5, 11)],
)
def test_radix_sort_equals_numpys(kind, n_digits, digit_bits):
    rng = np.random.default_rng(0)
    keys = rng.choice(rng.integers(2 ** (n_digits * digit_bits), size=300, dtype=kind), 1000)
    wanted, tallies = np.sort(keys), np.zeros((n_digits, 2**digit_bits), np.int64)
    assert sort_keys(keys, np.empty_like(keys), tallies, digit_bits) == len(set(wanted))
    np.testing.assert_array_equal(keys, wanted)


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
    monkeypatch.setattr(edges, "CLAIM", 1000)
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
