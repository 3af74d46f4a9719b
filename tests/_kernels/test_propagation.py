import itertools

import numpy as np
import pytest
from scipy.special import softmax

import bmdp_fast as bf
from bmdp_fast._kernels import propagation as kernels
from bmdp_fast._kernels.vectors import padded
from bmdp_fast.data.counts import entries_of
from bmdp_fast.decoding.graphs import beliefs
from bmdp_fast.decoding.graphs import flows as flow
from bmdp_fast.decoding.graphs.graph import Graph
from bmdp_fast.decoding.graphs.solution import fit_prior, take_census
from bmdp_fast.decoding.search import starts
from bmdp_fast.decoding.search.propagation import sure_of

# A tree, as (context, action, next context, count), with a repeated self-loop.
TREE = [(0, 0, 1, 1), (2, 1, 1, 1), (1, 1, 3, 1), (3, 0, 3, 2)]


def tree_graph():
    return Graph(bf.TransitionCounts.from_transitions(*np.transpose(TREE)))


@pytest.mark.parametrize("size", [2, 6, 9])
def test_propagation_is_exact_on_a_tree(size):
    rng, graph, width = np.random.default_rng(size), tree_graph(), padded(size)
    guess, priors = rng.uniform(0.2, 3, (2, size, size)), rng.dirichlet(np.ones(size), 4)
    affinities = flow.affinities(guess)
    labellings = np.array(list(itertools.product(range(size), repeat=4)))
    weights = priors[np.arange(4), labellings].prod(axis=1)
    for x, a, y, count in TREE:
        weights *= affinities[a, labellings[:, x], labellings[:, y]] ** count
    chances, flows = weights / weights.sum(), np.zeros_like(affinities)
    for x, a, y, count in TREE:
        np.add.at(flows[a], (labellings[:, x], labellings[:, y]), count * chances)

    def pad(rows, fill):
        return np.pad(rows, ((0, 0), (0, width - size)), constant_values=fill).astype(np.float32)

    run = graph.propagator(pad(np.full((4, size), 1 / size), 0), guess)
    run.n_transitions = 1e10  # Beside so many the field vanishes, which leaves the tree alone.
    for _ in range(6):
        found, evidence, _ = run.sweep(guess, np.arange(4), pad(np.log(priors), -1e30))
    marginals = [np.bincount(column, chances) for column in labellings.T]
    np.testing.assert_allclose(run.beliefs[:, :size], marginals, atol=1e-5)
    np.testing.assert_allclose(found, flows, atol=1e-5)
    assert evidence - 1e10 == pytest.approx(np.log(weights.sum()), abs=1e-4)


@pytest.mark.parametrize("size", [3, 20])
def test_the_mass_follows_the_beliefs_through_hubs_and_several_calls(size, monkeypatch):
    monkeypatch.setattr(beliefs, "SUMMED_ENDS", 500)
    model = bf.generators.dirichlet_mdp(300, 3, 2, zipf=1.2, random_state=0)
    graph = Graph(bf.TransitionCounts.from_episodes(model.simulate(200, 21, random_state=0)))
    labels = starts.at_random(graph, size, np.random.default_rng(0))
    start, priors = sure_of(graph, labels, size), fit_prior(graph, take_census(graph, labels, size))
    run, flows = graph.propagator(start.beliefs, start.flows), start.flows
    for _ in range(5):
        flows = run.sweep(flows, graph.classes, priors.table).flows
    sources, actions, targets, counts = entries_of(graph.counts)
    wanted = np.zeros(run.mass.shape)
    np.add.at(wanted, actions, counts[:, None] * run.beliefs[sources])
    wanted[-1] = counts @ run.beliefs[targets]
    assert len(run.spans) > 1
    assert graph.visits.max() ** 2 > 4 * graph.n_transitions
    np.testing.assert_allclose(run.mass + run.sums[1].reshape(wanted.shape), wanted, atol=1e-2)
    assert flows.sum() == pytest.approx(graph.n_transitions, rel=1e-4)


def test_probe_follows_the_linear_recursion():
    rng, graph = np.random.default_rng(0), tree_graph()
    couplings, cavities = (rng.uniform(-1, 1, (rows, 8)).astype(np.float32) for rows in (2, 4))
    edges = list(zip(*entries_of(graph.counts), strict=True))
    layout, slots = graph.layout, [2, 0, 3, 1]  # The busiest contexts' edges come first.
    heard, wanted, mean = cavities[slots], np.zeros((4, 8)), np.zeros(8)
    for context in layout.ends[0]:
        own = [(e, a, w) for e, (x, a, y, w) in enumerate(edges) if context in (x, y) and x != y]
        field = sum(w * couplings[a] * (heard[e] - mean) for e, a, w in own)
        for e, a, _ in own:
            heard[e] = (field - couplings[a] * (heard[e] - mean)).clip(-1, 1)
        wanted[context] = field.clip(-1, 1)
        mean = mean + wanted[context] * graph.visits[context] / 10
    leanings, found = np.zeros((4, 8), np.float32), np.zeros(8, np.float32)
    kernels.probe(layout.ends, (0, 4), np.tile(couplings, (2, 1)), leanings, cavities, found, 5.0)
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


def test_holding_the_sure_contexts_changes_no_sum(monkeypatch):
    model = bf.generators.dirichlet_mdp(150, 10, 2, concentration=0.3, zipf=1, random_state=0)
    graph = Graph(bf.TransitionCounts.from_episodes(model.simulate(200, 21, random_state=0)))
    labels, results = graph.labels(model.decoding[graph.free]), []
    priors = fit_prior(graph, take_census(graph, labels, 10)).table
    for interval in (1, 100):
        monkeypatch.setattr(beliefs, "HELD_SWEEPS", interval)
        start = sure_of(graph, labels, 10)
        run = graph.propagator(start.beliefs, start.flows)
        results.append([run.sweep(start.flows, graph.classes, priors) for _ in range(8)][-1])
    assert 0.1 < np.mean(run.sure >= 0) < 0.9
    assert graph.n_repeats
    np.testing.assert_allclose(results[0].flows, results[1].flows, atol=1e-2)
    assert results[0].bethe == pytest.approx(results[1].bethe, abs=1e-2)
