import itertools

import numpy as np
import pytest
from scipy.special import xlogy
from scipy.stats import dirichlet_multinomial, multinomial

import bmdp_fast as bf
from bmdp_fast._kernels.vectors import padded
from bmdp_fast.decoding.graphs import flows as flow
from bmdp_fast.decoding.graphs import local_search
from bmdp_fast.decoding.graphs.graph import Graph, best_states
from bmdp_fast.decoding.search.hierarchy import agglomerate


def make(size, seed=0, n=24, n_actions=3):
    """Dense counts with repeats and self-loops, their graph, and random labels."""
    rng = np.random.default_rng(seed)
    dense = rng.poisson(0.3, (n_actions, n, n)) * rng.integers(1, 6, (n_actions, n, n))
    labels = rng.integers(size, size=n).astype(np.uint16)
    return dense, Graph(bf.TransitionCounts.from_matrices(dense)), labels


def flows_of(dense, labels, size):
    member = np.eye(size)[labels]
    return member.T @ dense @ member


def likelihood(flows):
    margins = flows.sum(axis=2, keepdims=True) * flows.sum(axis=(0, 1))
    return xlogy(flows, flows * flows.sum() / np.maximum(margins, 1)).sum()


@pytest.mark.parametrize("size", [2, 8, 11, 19])
def test_flows_and_gain(size):
    dense, graph, labels = make(size)
    np.testing.assert_array_equal(graph.flows(labels, size), flows_of(dense, labels, size))
    assert flow.gain(graph.flows(labels, size)) == pytest.approx(
        likelihood(flows_of(dense, labels, size))
    )


@pytest.mark.parametrize("size", [2, 8, 11, 19, 35])
def test_scores_are_forward_plus_backward_log_likelihoods(size):
    dense, graph, labels = make(size)
    flows = graph.flows(labels, size)
    logs = np.log(flow.affinities(flows))
    wanted = np.einsum("axy,asy->xs", dense, logs[:, :, labels])
    wanted += np.einsum("axy,axs->ys", dense, logs[:, labels])
    scores = np.zeros((len(labels), padded(size)), np.float32)
    best = best_states(graph, [graph.free], labels, local_search.score_table(flows), scores, 1)
    np.testing.assert_allclose(scores[:, :size], wanted, atol=1e-3)
    np.testing.assert_array_equal(best, wanted.argmax(axis=1))


@pytest.mark.parametrize("size", [2, 8, 11, 19])
def test_exchange_scores_each_move_exactly_and_takes_the_best(size):
    dense, graph, labels = make(size)
    found = graph.climber(labels, size, 1)
    found.climb(False, 1, local_search.silent)
    for context in range(len(labels)):
        values = []
        for labels[context] in range(size):
            values.append(likelihood(flows_of(dense, labels, size)))
        scores = found.scores[context, :size]
        np.testing.assert_allclose(scores - scores[0], np.subtract(values, values[0]), atol=2e-3)
        labels[context] = found.labels[context]
        assert values[labels[context]] > max(values) - 5e-3
    np.testing.assert_array_equal(found.flows, flows_of(dense, labels, size))


@pytest.mark.parametrize(("size", "first"), [(5, 0), (11, 1), (19, 2)])
def test_each_merge_is_the_cheapest_and_loses_what_it_says(size, first):
    dense, graph, labels = make(size, n=60)
    hierarchy = agglomerate(graph.flows(labels, size), first)
    assert hierarchy.merges.min() == first
    for left, loss in zip(range(size, first + 1, -1), hierarchy.losses, strict=True):
        flows = flows_of(dense, hierarchy.groups(left)[labels], left)
        losses = [
            likelihood(flows)
            - likelihood(
                flows_of(flows, np.where(np.arange(left) == one, other, range(left)), left)
            )
            for one, other in itertools.combinations(range(first, left), 2)
        ]
        after = flows_of(dense, hierarchy.groups(left - 1)[labels], left - 1)
        assert loss == pytest.approx(min(losses), abs=0.02)
        assert loss == pytest.approx(likelihood(flows) - likelihood(after), abs=0.02)


def test_merges_follow_the_marginal_gain():
    dense, graph, labels = make(6, n=60)
    flows = graph.flows(labels, 6)
    hierarchy, (gain, strength) = agglomerate(flows, 0), flow.marginal_gain(flows)
    for left, found in zip(range(5, 1, -1), gain + np.cumsum(hierarchy.changes), strict=False):
        groups = hierarchy.groups(left)
        rows = flows_of(dense, groups[labels], left).reshape(-1, left).astype(int)
        shares = np.bincount(groups, flow.arrival_shares(flows))
        wanted = dirichlet_multinomial.logpmf(rows, strength * shares, rows.sum(axis=1))
        wanted -= multinomial.logpmf(rows, rows.sum(axis=1), shares)
        assert found == pytest.approx(wanted.sum(), abs=1e-6)


def test_merging_reunites_halves_of_a_state():
    model = bf.generators.dirichlet_mdp(120, 3, 2, random_state=0)
    graph = Graph(bf.TransitionCounts.from_episodes(model.simulate(500, 20, random_state=0)))
    halves = (model.decoding + 3 * (np.arange(120) % 2)).astype(np.uint16)
    assert agglomerate(graph.flows(halves, 6), 0).groups(3).tolist() == [0, 1, 2, 0, 1, 2]


def test_marginal_gain_is_the_dirichlet_multinomial_ratio():
    _, graph, labels = make(3)
    flows = graph.flows(labels, 3)
    gain, strength = flow.marginal_gain(flows)
    rows, shares = flows.reshape(-1, 3).astype(int), flow.arrival_shares(flows)
    wanted = dirichlet_multinomial.logpmf(rows, strength * shares, rows.sum(axis=1))
    assert gain == pytest.approx(
        np.sum(wanted - multinomial.logpmf(rows, rows.sum(axis=1), shares))
    )


def test_flows_follow_a_few_moves():
    dense, graph, before = make(5)
    after = before.copy()
    after[:7] = (after[:7] + 2) % 5
    updated = graph.updated_flows(graph.flows(before, 5), before, after, 2)
    np.testing.assert_array_equal(updated, flows_of(dense, after, 5))
