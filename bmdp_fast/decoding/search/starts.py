"""Labels, and guesses at p, for the search to start from.

From random labels, climbing fits noise before faint structure can grow. The spectral start and the
probe avoid that, but need all the transitions in one place and several times their memory. Power
iteration and annealing need only a few numbers per context, and read a shard at a time.
"""

import numpy as np
import scipy.sparse as sp

from bmdp_fast._kernels import propagation as kernels
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._kernels.vectors import WIDTH, padded
from bmdp_fast._support.seeds import draw_seed
from bmdp_fast.decoding.graphs import flows as flow
from bmdp_fast.decoding.graphs import sharded
from bmdp_fast.decoding.graphs.contexts import Contexts
from bmdp_fast.decoding.graphs.graph import Graph
from bmdp_fast.decoding.graphs.local_search import Advance
from bmdp_fast.decoding.graphs.sharded import AnyGraph, stages
from bmdp_fast.decoding.search.clustering import cluster
from bmdp_fast.linalg.svd import truncated_svd

PROBE_SWEEPS = 25  # A division that grows by a tenth in each has then risen tenfold.
PRODUCTS = 30  # Of power iteration. A vector a tenth above the noise then leads it 17 times over.
# Each sweep of annealing raises the likelihood to one of these powers. At 1 faint structure barely
# grows, and from about 1.7 the labels freeze on noise.
POWERS = np.linspace(1.15, 1.45, 40).tolist()
LEVELS = 20  # Of a vector's entries per standard deviation, when they are rounded to bytes.


def at_random(graph: Contexts, size: int, rng: np.random.Generator) -> Ints:
    """Deal the contexts evenly among the states."""
    return graph.labels(rng.permutation(len(graph.free)) % (size - graph.first))


def split(graph: Contexts, labels: Ints, size: int, wider: int, rng: np.random.Generator) -> Ints:
    """Move a random half of each of the largest states to a new one, so that there are `wider`."""
    sizes = np.bincount(labels[graph.free], minlength=size)[graph.first :]
    halves = np.arange(size, dtype=np.uint16)
    halves[graph.first + np.argsort(-sizes, kind="stable")[: wider - size]] = range(size, wider)
    return np.where(rng.random(len(labels)) < 0.5, halves[labels], labels)


def probed(graph: Graph, size: int, n_rounds: int, rng: np.random.Generator) -> Ints:
    """Cluster the contexts by their strongest leanings in `probe`."""
    n_states = size - graph.first
    points = probe(graph, n_rounds, rng)[graph.free, : n_states - 1]
    weights = np.ones(len(points))
    return graph.labels(cluster(points, weights, n_states, rng, manhattan=False, n_init=1))


def random_flows(graph: Contexts, size: int, rng: np.random.Generator) -> Floats:
    """Return flows for a random p that tells the states apart, and visits them equally."""
    flows = rng.dirichlet(np.full(size, 0.5), (graph.n_actions, size)) + 0.1 / size
    for _ in range(5):
        flows /= flows.sum(axis=(0, 1))
        flows /= flows.sum(axis=2, keepdims=True)
    return flows * graph.n_transitions / flows.sum()


def probe(graph: Graph, n_rounds: int, rng: np.random.Generator) -> Floats:
    """Look for any division of the contexts in two; return the strongest leanings [context, 8].

    Near the threshold, propagation finds a division only from a good guess of which actions keep
    it and which swap it. Linearised, eight guesses cost less than one full run. Each is scaled so
    that noise neither grows nor fades, which lets only true structure grow.
    """
    usage = np.bincount(graph.edges[0][2], graph.edges[0][3], graph.n_actions) / graph.n_transitions
    layout, total = graph.layout, float(graph.n_transitions)
    spans = layout.spans(2**24)
    best = np.zeros((graph.n_contexts, 0), np.float32)
    # Random guesses suit structure spread over the actions, and single actions the opposite.
    alone = np.argsort(-usage, kind="stable")[: min(np.count_nonzero(usage), 4 * n_rounds)]
    singles = np.arange(graph.n_actions)[:, None] == np.resize(alone, padded(2 * len(alone)) // 2)
    n_random = 4 * n_rounds * (len(alone) > 1)
    guesses = np.hstack([rng.standard_normal((graph.n_actions, n_random)), singles])
    guesses = np.clip(guesses / np.sqrt(graph.branching * (usage @ np.square(guesses))), -0.9, 0.9)
    for four in np.hsplit(guesses, guesses.shape[1] // 4):
        couplings = np.ascontiguousarray(np.block([[four, -four], [four, -four]]), dtype=np.float32)
        leanings = np.zeros((graph.n_contexts, WIDTH), np.float32)
        leanings[graph.free] = 0.1 * rng.standard_normal((len(graph.free), WIDTH), np.float32)
        cavities = leanings.take(layout.later, axis=0)
        mean = np.average(leanings, axis=0, weights=graph.visits).astype(np.float32)
        for _ in range(PROBE_SWEEPS):
            for span in spans:
                kernels.probe(layout.ends, span, couplings, leanings, cavities, mean, total)
        best = np.hstack([best, leanings - mean])
        best = best[:, np.argsort(-np.einsum("xl,xl->l", best, best), kind="stable")[:WIDTH]]
    return best


def joint_memory(graph: Graph, n_states: int) -> int:
    """Return about the bytes that the start takes."""
    columns = 2 * min(graph.n_edges, graph.n_actions * graph.n_contexts)
    return 80 * graph.n_edges + 8 * (n_states + 2) * (3 * columns + 6 * graph.n_contexts)


def joint_matrix(graph: Graph) -> sp.csr_array:
    """Return the matrix with a row per free context, and a column per neighbour and channel.

    Square roots tame repeated transitions. Scaling by (degree + mean degree)^-1/2 keeps both hubs
    and rare contexts from taking singular vectors for themselves.
    """
    halves = []
    for indptr, neighbours, actions, counts in graph.edges:
        cells = actions.astype(np.int64) * graph.n_contexts + neighbours
        if graph.n_actions * graph.n_contexts > 2 * len(cells):
            cells = np.unique(cells, return_inverse=True)[1]
        halves.append(sp.csr_array((np.sqrt(counts, dtype=np.float64), cells, indptr)))
    return _scaled(sp.hstack(halves, format="csr")[graph.free])


def action_matrix(graph: Graph) -> sp.csr_array:
    """Return how often each action led to each free context, scaled in the same way.

    Among many actions, hardly two contexts share a neighbour and an action. But each action leads
    to some states more than to others, wherever it is taken.
    """
    indptr, _, actions, counts = graph.edges[1]
    shape = graph.n_contexts, graph.n_actions
    matrix = sp.csr_array((counts.astype(np.float64), actions.astype(np.int32), indptr), shape)
    matrix = matrix[graph.free]
    matrix.sum_duplicates()
    return _scaled(matrix) if matrix.nnz else matrix


def _scaled(matrix: sp.csr_array) -> sp.csr_array:
    rows, columns = matrix.sum(axis=1), matrix.sum(axis=0)
    matrix.data *= np.repeat((rows + rows.mean()) ** -0.5, np.diff(matrix.indptr))
    matrix.data *= ((columns + columns[columns > 0].mean()) ** -0.5)[matrix.indices]
    return matrix


def joint_start(graph: Graph, n_states: int, solver: str, rng: np.random.Generator) -> Ints:
    """Cluster the leading left singular vectors, scaled to unit rows, weighting by visits."""
    many_actions = graph.n_actions > max(graph.n_transitions / len(graph.free), n_states)
    matrix = action_matrix(graph) if many_actions else joint_matrix(graph)
    rank = min(n_states, *matrix.shape)
    points = truncated_svd(matrix, rank, solver=solver, tol=1e-2, random_state=rng).left
    points /= np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-12)
    weights = graph.visits[graph.free].astype(np.float64)
    return graph.labels(cluster(points, weights, n_states, rng, manhattan=False, n_init=2))


def by_power_iteration(
    graph: AnyGraph, size: int, rng: np.random.Generator, n_jobs: int, advance: Advance
) -> Ints:
    """Cluster the leading singular vectors of eight random mixes of the actions' counts.

    As in the joint spectral start, rows and columns are scaled by (degree + mean degree)^-1/2.
    """
    scales = ((graph.degrees + graph.degrees[graph.free].mean()) ** -0.5).astype(np.float32)
    shares = (graph.degrees / graph.degrees.sum()).astype(np.float32)
    mixes = rng.standard_normal((2 * graph.n_actions, WIDTH), np.float32)
    # Half the mixes ignore direction, which halves the signs to guess if the chain is reversible.
    mixes[graph.n_actions :, ::2] = mixes[: graph.n_actions, ::2]
    vectors: Floats = rng.standard_normal((graph.n_contexts, WIDTH), np.float32)
    for _ in range(PRODUCTS):
        vectors *= scales[:, None]
        vectors -= shares @ vectors  # Constant vectors tell only the degrees.
        vectors *= LEVELS / (np.sqrt(np.einsum("x,xl,xl->l", shares, vectors, vectors)) + 1e-20)
        rounded = np.clip(np.rint(vectors, out=vectors), -127, 127, out=vectors).astype(np.int8)
        del vectors
        vectors = np.concatenate(graph.map_shards(n_jobs, sharded.mixed, mixes, rounded))
        vectors *= scales[:, None]
        mixes = np.roll(mixes, graph.n_actions, axis=0)  # The next product is with the transpose.
        advance(1)
    vectors = vectors[graph.free]
    plain = flow.gain(graph.flows(graph.labels(0), graph.first + 1, n_jobs))
    vectors /= np.sqrt(np.einsum("xl,xl->l", vectors, vectors)) + 1e-20
    # Most mixes find only noise, so each vector counts by how much its signs explain.
    halves = (graph.flows(graph.labels(each > 0), graph.first + 2, n_jobs) for each in vectors.T)
    vectors *= np.sqrt(np.maximum([flow.gain(each) - plain for each in halves], 0))
    vectors /= np.sqrt(np.einsum("xl,xl->x", vectors, vectors))[:, None] + 1e-20
    weights = graph.visits[graph.free].astype(np.float64)
    states = cluster(vectors, weights, size - graph.first, rng, manhattan=False, n_init=1)
    return graph.labels(states)


def annealed(
    graph: AnyGraph,
    labels: Ints,
    flows: Floats,
    rng: np.random.Generator,
    n_jobs: int,
    advance: Advance,
) -> Ints:
    """Run stochastic EM from the p of `flows`: draw labels, ever more greedily, and refit p."""
    for power in POWERS:
        for stage in stages(graph.free):
            told = sharded.as_round(labels, flows, graph.first, quick=stage)
            drawn = graph.map_shards(n_jobs, sharded.drawn_states, told, power, draw_seed(rng))
            labels = labels.copy()
            labels[stage] = np.concatenate(drawn)
        flows = graph.flows(labels, flows.shape[1], n_jobs)
        advance(1)
    return labels
