import itertools

import numpy as np
import pytest
from scipy.special import softmax

import bmdp_fast as bf
from bmdp_fast._kernels import propagation as kernels
from bmdp_fast._kernels.vectors import padded
from bmdp_fast.data.counts import entries_of
from bmdp_fast.decoding.graphs import flows as flow
from bmdp_fast.decoding.graphs.graph import Graph

# A tree, as (context, action, next context, count), with a repeated self-loop.
TREE = [(0, 0, 1, 1), (2, 1, 1, 1), (1, 1, 3, 1), (3, 0, 3, 2)]


def tree_graph():
    return Graph(bf.TransitionCounts.from_transitions(*np.transpose(TREE)))


@pytest.mark.parametrize("size", [2, 9])
def test_propagation_is_exact_on_a_tree(size):
    rng, graph, width = np.random.default_rng(size), tree_graph(), padded(size)
    affinities, priors = rng.uniform(0.2, 3, (2, size, size)), rng.dirichlet(np.ones(size), 4)
    labellings = np.array(list(itertools.product(range(size), repeat=4)))
    weights = priors[np.arange(4), labellings].prod(axis=1)
    for x, a, y, count in TREE:
        weights *= affinities[a, labellings[:, x], labellings[:, y]] ** count
    chances, flows = weights / weights.sum(), np.zeros_like(affinities)
    for x, a, y, count in TREE:
        np.add.at(flows[a], (labellings[:, x], labellings[:, y]), count * chances)

    def pad(rows, fill):
        return np.pad(rows, ((0, 0), (0, width - size)), constant_values=fill).astype(np.float32)

    beliefs, cavities = pad(np.full((4, size), 1 / size), 0), pad(np.full((4, size), 1 / size), 0)
    tables = pad(np.log(priors), -1e30), flow.as_table(affinities, affinities, 1)
    diagonal = pad(affinities.diagonal(axis1=1, axis2=2), 1)
    for _ in range(6):
        sums = np.zeros((3, width)), np.zeros((2, size, width))
        recent = tuple(np.zeros(part.shape, np.float32) for part in sums)
        scratch = tuple(np.zeros((rows, width), np.float32) for rows in (4, 3, 3))
        # Beside this many transitions the field vanishes, which leaves the tree alone.
        evidence, change = kernels.propagate(
            *(graph.edges, graph.slots, graph.free, np.arange(4), *tables, diagonal),
            *(beliefs, cavities, sums, recent, scratch, graph.visits, 1e15),
        )
    marginals = [np.bincount(column, chances) for column in labellings.T]
    np.testing.assert_allclose(beliefs[:, :size], marginals, atol=1e-5)
    np.testing.assert_allclose(
        sums[1][..., :size].transpose(0, 2, 1) * affinities, flows, atol=1e-5
    )
    assert evidence == pytest.approx(np.log(weights.sum()), abs=1e-4)
    assert change < 1e-4


def test_probe_follows_the_linear_recursion():
    rng, graph = np.random.default_rng(0), tree_graph()
    couplings, cavities = (rng.uniform(-1, 1, (rows, 8)).astype(np.float32) for rows in (2, 4))
    edges = list(zip(*entries_of(graph.counts), strict=True))
    heard, wanted, mean = cavities.copy(), np.zeros((4, 8)), np.zeros(8)
    for context in range(4):
        own = [(e, a, w) for e, (x, a, y, w) in enumerate(edges) if context in (x, y) and x != y]
        field = sum(w * couplings[a] * (heard[e] - mean) for e, a, w in own)
        for e, a, _ in own:
            heard[e] = (field - couplings[a] * (heard[e] - mean)).clip(-1, 1)
        wanted[context] = field.clip(-1, 1)
        mean = mean + wanted[context] * graph.visits[context] / 10
    leanings, found = np.zeros((4, 8), np.float32), np.zeros(8, np.float32)
    kernels.probe(graph.edges, graph.slots, graph.free, couplings, leanings, cavities, found, 5.0)
    np.testing.assert_allclose(leanings, wanted, atol=1e-5)
    np.testing.assert_allclose(found, mean, atol=1e-5)


def test_normalise_is_a_softmax():
    rng = np.random.default_rng(0)
    scores, priors = (rng.normal(0, 3, (rows, 16)).astype(np.float32) for rows in (20, 3))
    classes, posteriors = rng.integers(3, size=20), np.empty_like(scores)
    wanted, confusion = softmax(scores + priors[classes], axis=1), np.zeros((16, 16))
    labels = wanted.argmax(axis=1).astype(np.uint16)
    kernels.normalise(scores, np.arange(20), classes, priors, labels, posteriors, confusion)
    np.testing.assert_allclose(posteriors, wanted, atol=1e-6)
    surprise = np.zeros((16, 16))
    np.add.at(surprise, (labels, wanted.argsort()[:, -2]), -np.log(wanted.max(axis=1).clip(0.5)))
    np.testing.assert_allclose(confusion, surprise, atol=1e-4)
    assert confusion.sum() == pytest.approx(surprise.sum(), rel=1e-4)
