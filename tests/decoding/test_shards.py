"""A shard's part in a sweep, against the whole graph's, and the starts that need only shards."""

import warnings

import numpy as np
import pytest
from scipy.special import softmax

import bmdp_fast as bf
from bmdp_fast.decoding.graphs import local_search, sharded
from bmdp_fast.decoding.graphs.graph import Ascent, Graph, best_states
from bmdp_fast.decoding.search import starts

RNG = np.random.default_rng(0)
DENSE = RNG.poisson(0.3, (3, 24, 24)) * RNG.integers(1, 6, (3, 24, 24))
GRAPH, LABELS = (
    Graph(bf.TransitionCounts.from_matrices(DENSE)),
    RNG.integers(5, size=24, dtype="u2"),
)
FLOWS = GRAPH.flows(LABELS, 5)


@pytest.fixture(autouse=True)
def several_shards(monkeypatch):
    monkeypatch.setattr("bmdp_fast.decoding.graphs.graph.VIEW_EDGES", 200)


def each_shard(function, *arguments):
    parts = GRAPH.map_shards(2, function, *arguments)
    assert len(parts) > 3
    return parts


def test_the_shards_flows_add_up():
    total = sum(each_shard(sharded.count_flows, LABELS, 3, 5))
    np.testing.assert_array_equal(total.transpose(1, 0, 2), FLOWS)


def test_an_exact_round_scores_each_move_as_if_it_were_the_only_one():
    told = sharded.as_round(LABELS, FLOWS, 0, exact=GRAPH.free)
    best = np.concatenate([part[0] for part in each_shard(sharded.proposed_states, told)])
    assert (best != LABELS).any()
    for context in GRAPH.free:
        ascent = Ascent(GRAPH, LABELS, 5, 1)
        ascent.exact_sweeper()(np.array([context]))
        assert best[context] == ascent.labels[context]


def test_states_are_drawn_by_their_likelihood():
    scores = np.zeros((24, 8), np.float32)
    best_states(GRAPH, [GRAPH.free], LABELS, local_search.score_table(FLOWS + 100), scores, 1)
    told = sharded.as_round(LABELS, FLOWS + 100, 0, quick=GRAPH.free)
    draws = [
        np.concatenate(each_shard(sharded.drawn_states, told, 1.5, seed)) for seed in range(150)
    ]
    assert np.abs(np.eye(5)[draws].mean(axis=0) - softmax(1.5 * scores[:, :5], axis=1)).max() < 0.15


def test_the_mixed_product():
    mixes, vectors = RNG.standard_normal((6, 8), "f4"), RNG.integers(-127, 128, (24, 8), "i1")
    channels = np.sqrt(np.concatenate([DENSE, DENSE.transpose(0, 2, 1)]))
    wanted = np.einsum("cxy,cl,yl->xl", channels, mixes, vectors)
    found = np.concatenate(each_shard(sharded.mixed, mixes, vectors))
    np.testing.assert_allclose(found, wanted, atol=0.01)


@pytest.mark.parametrize(
    ("model", "per_context"),
    [
        (bf.generators.symmetric_mdp(4000, random_state=0), 8),
        (bf.generators.dirichlet_mdp(4000, 8, 4, random_state=0), 11),
    ],
    ids=["symmetric", "eight states"],
)
def test_lean_starts_find_what_climbing_cannot(monkeypatch, model, per_context):
    monkeypatch.setattr("bmdp_fast.decoding.graphs.graph.VIEW_EDGES", 50_000)
    log = model.simulate(200 * per_context, 21, random_state=0)

    def error():
        decoder = bf.LatentStateDecoder(memory_limit=0, random_state=0).fit(log)
        return bf.misclassification_rate(model.decoding, decoder.model_.decoding)

    assert error() < 0.06
    monkeypatch.setattr(starts, "annealed", lambda graph, labels, *_: RNG.permutation(labels))
    with warnings.catch_warnings(action="ignore", category=bf.NoStructureWarning):
        assert error() > 0.3
