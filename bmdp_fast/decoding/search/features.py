"""Features of the contexts, as a prior over their states.

A context's prior is that of its class, tilted by a softmax regression on its features f:

    P(state s | context) is proportional to  P(s | class) exp(f' W[:, s])

W is fitted to the posteriors by EM, so transitions teach the regression and the regression sharpens
the posteriors. Its ridge penalty follows MacKay's evidence update, and so takes W to zero where the
features say nothing.
"""

import numpy as np
from scipy.optimize import minimize

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.decoding.graphs.beliefs import log_softmax
from bmdp_fast.decoding.graphs.contexts import Contexts
from bmdp_fast.decoding.graphs.graph import Graph
from bmdp_fast.decoding.graphs.solution import fit_prior
from bmdp_fast.decoding.search.clustering import cluster

MAX_FITTED = 30_000  # Contexts that W is fitted to: over a hundred for each of a text's 200 terms.
MAX_PAIRS = 200_000  # Transitions that choose the start's directions, to a few thousandths.
STEPS = 6  # Of L-BFGS in one update. The posteriors move in between, so more would be wasted.
# The first update trusts its labels only so far. Labels that were cut from the features can be
# fitted perfectly, and EM hardly moves from a prior that is sure.
FIRST_TRUST = 0.7
PENALTIES = (
    1e-2,
    1e6,
)  # Past these the prior is all but certain, or all but flat.
ROUNDS = 8  # Of EM on posteriors that propagation has not touched, most of which are sure already.
FLAT = 1e-6  # A direction with less than this share of the largest variance is rounding error.


class ContextFeatures:
    """A standardised row of features for each context.

    Attributes
    ----------
    matrix : [context, feature].
    sample : the contexts that the regression is fitted to.
    axes : [feature, axis], the directions in which the sample is uncorrelated.
    centre : the sample's mean.
    rows : the sample along those axes, with a last column of ones.
    """

    def __init__(self, matrix: Floats, graph: Contexts) -> None:
        self.matrix, self.sample = matrix, graph.free[:: len(graph.free) // MAX_FITTED + 1]
        rows = matrix[self.sample].astype(np.float64)
        self.centre = rows.mean(axis=0)
        rows -= self.centre
        variances, axes = np.linalg.eigh(rows.T @ rows / len(rows))
        self.axes = axes[:, variances > FLAT * variances.max(initial=FLAT)]
        self.rows = np.column_stack([rows @ self.axes, np.ones(len(rows))])


class StateRegression:
    """W for the free states of one solution.

    Attributes
    ----------
    weights : [axis + 1, free state].
    charge : the nats by which W's freedom flatters the evidence, by Laplace's approximation.
    """

    def __init__(self, features: ContextFeatures, graph: Contexts, size: int) -> None:
        self.features, self.graph, self.states = features, graph, slice(graph.first, size)
        self.weights = np.zeros((features.rows.shape[1], size - graph.first))
        self.squares = np.square(features.rows)
        self.penalty, self.charge, self.trust = 1.0, 0.0, FIRST_TRUST

    def update(self, posteriors: Floats, class_priors: Floats) -> None:
        """Move W, and then its penalty, towards the best for some posteriors."""
        rows, sample = self.features.rows, self.features.sample
        offsets = class_priors[self.graph.classes[sample], self.states]
        chances = np.exp(log_softmax(offsets + rows @ self.weights))
        targets = self.trust * posteriors[sample, self.states] + (1 - self.trust) * chances
        ridge = np.append(np.full(len(self.weights) - 1, self.penalty), 1)[:, None]
        scales = (self.squares.T @ (chances * (1 - chances)) + ridge) ** -0.5

        def loss(step: Floats) -> tuple[float, Floats]:
            weights = self.weights + scales * step.reshape(scales.shape)
            logs = log_softmax(offsets + rows @ weights)
            slope = rows.T @ (np.exp(logs) - targets) + ridge * weights
            return np.sum(ridge * weights**2) / 2 - np.vdot(targets, logs), (scales * slope).ravel()

        found = minimize(
            loss, np.zeros(scales.size), jac=True, method="L-BFGS-B", options={"maxiter": STEPS}
        )
        self.weights = self.weights + scales * found.x.reshape(scales.shape)
        # Counting the labels as known overcharges W a little. Allowing for their doubt would let
        # many features fit any labels at no cost, since the posteriors then just echo the prior.
        chances = np.exp(log_softmax(offsets + rows @ self.weights))
        information = self.squares[:, :-1].T @ (chances * (1 - chances))
        norm = float(np.sum(self.weights[:-1] ** 2))
        self.charge = float(self.penalty * norm + np.log1p(information / self.penalty).sum()) / 2
        freedom = np.sum(information / (information + self.penalty))
        self.penalty, self.trust = float(np.clip(freedom / (norm + 1e-12), *PENALTIES)), 1.0

    def tilts(self, contexts: Ints | slice = slice(None)) -> Floats:
        """Return f' W for some contexts."""
        features = self.features
        slopes = features.axes @ self.weights[:-1]
        constant = self.weights[-1] - features.centre @ slopes
        return features.matrix[contexts] @ slopes.astype(np.float32) + constant.astype(np.float32)

    def log_priors(self, class_priors: Floats) -> Floats:
        """Return each context's log-prior [context, padded state]."""
        table = class_priors[self.graph.classes]
        tilted = log_softmax(table[:, self.states] + self.tilts())
        tilted[self.graph.terminal] = table[self.graph.terminal, self.states]
        table[:, self.states] = tilted
        return table


def informed(
    features: ContextFeatures,
    graph: Contexts,
    posteriors: Floats,
    size: int,
    *,
    heard: bool,
) -> Floats:
    """Return posteriors in which the contexts in no transition have their prior by features.

    Unless the posteriors have `heard` the features already, the others are tilted by them too.
    """
    regression, states = StateRegression(features, graph, size), slice(graph.first, size)
    census = [np.bincount(graph.classes, each, graph.n_classes) for each in posteriors.T[:size]]
    class_priors = fit_prior(graph, np.transpose(census)).table
    result = posteriors.copy()

    def tilt(contexts: Ints) -> None:
        logs = np.log(posteriors[contexts, states] + np.float32(1e-30)) + regression.tilts(contexts)
        result[contexts, states] = np.exp(log_softmax(logs))

    for _ in range(ROUNDS):
        regression.update(result, class_priors)
        if not heard:
            tilt(features.sample)
    if not heard:
        tilt(graph.free)
    unseen = np.setdiff1d(np.flatnonzero(graph.visits == 0), graph.terminal)
    logs = class_priors[graph.first, states] + regression.tilts(unseen)
    result[unseen, states] = np.exp(log_softmax(logs))
    return result


def feature_start(
    features: ContextFeatures, graph: Graph, size: int, rng: np.random.Generator
) -> Ints:
    """Cluster the directions of the features that predict, or follow from, the neighbours'."""
    indptr, targets, actions, _ = graph.edges[0]
    entries = np.arange(0, graph.n_edges, graph.n_edges // MAX_PAIRS + 1)
    sources = np.searchsorted(indptr, entries, side="right") - 1
    kept = (sources != targets[entries]) & ~np.isin(targets[entries], graph.terminal)
    sources, targets, actions = sources[kept], targets[entries[kept]], actions[entries[kept]]
    whitening = (features.axes / features.rows[:, :-1].std(axis=0)).astype(np.float32)
    n_axes, n_states = whitening.shape[1], size - graph.first
    strengths, used = np.zeros((n_axes, n_axes)), np.unique(actions)
    for action in used:
        before, after = (
            features.matrix[ends[actions == action]] @ whitening for ends in (sources, targets)
        )
        products = (before - before.mean(axis=0)).T @ (after - after.mean(axis=0))
        strengths += (products @ products.T + products.T @ products) / len(before)
    values, vectors = np.linalg.eigh(strengths)
    values, vectors = values[::-1][: n_states - 1], vectors[:, ::-1][:, : n_states - 1]
    # Unrelated features give each direction about this strength, which counts for next to nothing.
    noise = 2 * len(used) * n_axes
    vectors = vectors * np.sqrt(np.maximum(1 - noise / np.maximum(values, 1), 0.01))
    points = features.matrix[graph.free] @ (whitening @ vectors).astype(np.float32)
    weights = np.ones(len(points))
    return graph.labels(cluster(points, weights, n_states, rng, manhattan=False, n_init=2))
