"""The decoding paper's Algorithms 1 and 2, stage by stage.

``LatentStateDecoder(method="spectral")`` runs, in effect::

    rows = embed(trim(counts), n_states)
    labels = reassign(counts, k_medians(rows, n_states))
    model = estimate_model(counts, labels)

Reference: Y. Jedra, J. Lee, A. Proutiere and S.-Y. Yun, "Nearly optimal latent state decoding in
block MDPs", AISTATS 2023.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._kernels.vectors import padded
from bmdp_fast._support.arguments import check_floats, check_integer
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast._support.threads import single_threaded, thread_map
from bmdp_fast.data.counts import TransitionCounts, entries_of
from bmdp_fast.data.endings import dead_ends
from bmdp_fast.data.trimming import TrimmingWarning, trimmed_contexts, trimmed_matrices
from bmdp_fast.decoding.estimation import check_labels, plug_in, public_labels
from bmdp_fast.decoding.graphs.graph import Graph, best_states
from bmdp_fast.decoding.graphs.local_search import Advance, score_table, silent
from bmdp_fast.decoding.graphs.sharded import graph_endings
from bmdp_fast.decoding.graphs.solution import Labelling
from bmdp_fast.decoding.search.clustering import cluster
from bmdp_fast.io.readers import as_counts
from bmdp_fast.linalg.svd import DENSE_SIDE, truncated_svd
from bmdp_fast.models.block_mdp import BlockMDP

__all__ = ["TrimmingWarning", "embed", "estimate_model", "k_medians", "reassign", "trim"]

# The SVD's tolerance grows with the contexts, up to the loose one. Most of a tight one's time goes
# to vectors in the noise, while those that stand well out of it converge far beyond the loose one.
TIGHT, LOOSE, LOOSE_CONTEXTS = 1e-4, 2e-2, 100_000
MAX_FULL_CELLS = 2**16  # Of the n x 2nA matrix; above this its factors stand in for it.
MAX_DENSE_CELLS = 2**21  # Of the actions' counts, where they are held as dense matrices.
MAX_FACTOR_CELLS = 2**31  # The factors then take 8 GB.


def check_size(n_contexts: int, n_actions: int, n_states: int) -> None:
    """Refuse a job whose embedding would be too large."""
    if 2 * n_contexts * n_actions * n_states > MAX_FACTOR_CELLS:
        raise ValueError(
            f"{n_contexts:,} contexts, {n_actions:,} actions and {n_states} states are too many "
            "for the spectral method: their product must be at most 2^30. Use method='auto'."
        )


def trim(counts: TransitionCounts, *, max_trimmed: float = 0.1) -> list[sp.csr_array]:
    """Return each action's counts without its busiest contexts (Algorithm 1, lines 2 to 4).

    The paper's rule removes every context once there is at most one transition per context and
    action. So the removed contexts' departures are capped at the share `max_trimmed` of an
    action's, with a `TrimmingWarning` when the cap binds.

    Examples
    --------
    >>> counts = TransitionCounts.from_matrices([[9, 1], [1, 9]])
    >>> trim(counts)[0].toarray().tolist()  # With so many transitions, nothing is removed.
    [[9, 1], [1, 9]]
    """
    return trimmed_matrices(as_counts(counts), max_trimmed=max_trimmed)


@single_threaded()
def embed(
    matrices: Sequence[Any],
    n_states: int,
    *,
    svd_solver: str = "auto",
    random_state: Seed = None,
    n_jobs: int | None = 1,
) -> Floats:
    """Return a row per context: the rank-S approximations and their transposes (lines 5 to 7).

    That matrix is n x 2nA. Above 2^16 cells its factors, U Sigma and V Sigma of each action, are
    returned instead. Their n x 2AS rows have the same Euclidean distances, but other l1 ones.
    `svd_solver`, `random_state` and `n_jobs` are as in `LatentStateDecoder`.

    Examples
    --------
    >>> embed([np.ones((2, 2))], n_states=1).round(3).tolist()
    [[1.0, 1.0, 1.0, 1.0], [1.0, 1.0, 1.0, 1.0]]
    """
    shapes = sorted({np.shape(matrix) for matrix in matrices})
    if len(shapes) != 1 or len(shapes[0]) != 2 or shapes[0][0] != shapes[0][1]:
        raise ValueError(f"matrices must be square and of one shape, got shapes {shapes}.")
    n, n_actions = shapes[0][0], len(matrices)
    n_states = check_integer("n_states", n_states, at_most=n)
    full = 2 * n * n * n_actions <= MAX_FULL_CELLS
    check_size(n, n_actions, n_states)
    rows = np.empty((n, 2, n_actions, n if full else n_states), np.float32)
    tol = max(TIGHT, LOOSE * min(n / LOOSE_CONTEXTS, 1))
    streams = as_generator(random_state).spawn(n_actions)

    def approximate(action: int) -> None:
        left, values, right, _ = truncated_svd(
            matrices[action],
            n_states,
            solver=svd_solver,
            tol=tol,
            random_state=streams[action],
        )
        rows[:, 1, action] = left * values @ right.T if full else left * values
        rows[:, 0, action] = rows[:, 1, action].T if full else right * values

    thread_map(approximate, range(n_actions), n_jobs)
    return rows.reshape(n, -1)


def k_medians(
    rows: ArrayLike, n_states: int, *, n_init: int = 5, random_state: Seed = None
) -> Ints:
    """Cluster the l1-normalised rows, each weighted by its norm (lines 8 and 9, equation 61).

    Each run starts with three times as many centres, and drops the least useful, so that no two
    states are left to share one. The best of up to `n_init` runs is kept. Rows of zeros get state
    0, as in the paper.

    Examples
    --------
    >>> labels = k_medians([[9, 1], [1, 9], [90, 10]], 2, random_state=0)
    >>> (labels == labels[0]).tolist()
    [True, False, True]
    """
    points = np.asarray(rows)
    if points.dtype != np.float32 or not np.isfinite(points).all():
        points = check_floats("rows", points)
    if points.ndim != 2 or not points.size:
        raise ValueError(f"rows must be a matrix with a row per context, got shape {points.shape}.")
    n_states = check_integer("n_states", n_states, at_most=len(points))
    norms = np.abs(points).sum(axis=1)
    used = norms > 1e-6 * norms.max()  # Smaller rows are the SVD's rounding error.
    labels = np.zeros(len(points), np.int64)
    if used.any():
        labels[used] = cluster(
            points[used] / norms[used, None],
            norms[used],
            n_states,
            as_generator(random_state),
            manhattan=True,
            n_init=check_integer("n_init", n_init),
            n_spare=2 * n_states,
        )
    return labels


def reassign(
    counts: TransitionCounts,
    labels: ArrayLike,
    *,
    n_rounds: int | None = None,
    n_jobs: int | None = 1,
) -> Ints:
    """Move all contexts at once to their likeliest states, `n_rounds` times (Algorithm 2).

    The default is the paper's floor(log nA) rounds. Each row of p is smoothed by one imaginary
    transition, since a zero count would forbid a state for good. A context in no transition gets
    -1, and terminal contexts get states of their own. `n_jobs` is the number of threads.

    Examples
    --------
    >>> counts = TransitionCounts.from_matrices(np.kron([[9, 1], [1, 9]], np.ones((3, 3))))
    >>> reassign(counts, [0, 0, 1, 1, 1, 1]).tolist()
    [0, 0, 0, 1, 1, 1]
    """
    graph = Graph(as_counts(counts), n_jobs)
    start, size = check_labels(graph, "labels", labels)
    return public_labels(graph, improve(graph, start, size, n_rounds, n_jobs).labels, size)


def estimate_model(counts: TransitionCounts, labels: ArrayLike, *, smooth: bool = True) -> BlockMDP:
    """Return the plug-in estimates of p and q (equation 5).

    Each row of p gets imaginary transitions that follow the states' shares of the arrivals. Their
    number is the power of four, from 1/4 to 16,384, with the highest marginal likelihood. In q each
    context gets half an arrival. With `smooth` False both are plain frequencies, except that a row
    with no data is smoothed, where the paper sets it to zero.

    Examples
    --------
    >>> counts = TransitionCounts.from_matrices(np.kron([[9, 1], [1, 9]], np.ones((2, 2))))
    >>> estimate_model(counts, [0, 0, 1, 1], smooth=False).transitions[0].tolist()
    [[0.9, 0.1], [0.1, 0.9]]
    """
    graph = Graph(as_counts(counts))
    states, size = check_labels(graph, "labels", labels)
    return plug_in(
        graph, states, size, smooth=smooth, endings=graph_endings(graph, dead_ends(graph.counts))
    )


def improve(
    graph: Graph,
    labels: Ints,
    size: int,
    n_rounds: int | None,
    n_jobs: int | None,
    advance: Advance = silent,
) -> Labelling:
    """Do the work of `reassign`."""
    if n_rounds is None:
        n_rounds = max(math.floor(math.log(graph.n_contexts * graph.n_actions)), 1)
    pieces = graph.pieces(graph.free, 2**20)
    scores = np.zeros((graph.n_contexts, padded(size)), np.float32)
    flows = graph.flows(labels, size, n_jobs)
    rounds, settled = 0, False
    while rounds < check_integer("n_rounds", n_rounds) and not settled:
        best = best_states(graph, pieces, labels, score_table(flows), scores, n_jobs)
        rounds, settled = rounds + 1, np.array_equal(best, labels)
        labels, flows = best, graph.updated_flows(flows, labels, best, n_jobs)
        advance(1)
    return Labelling(labels, flows, scores, rounds, settled)


def initial_labels(
    graph: Graph, n_states: int, svd_solver: str, rng: np.random.Generator, n_jobs: int | None
) -> Ints:
    """Run Algorithm 1."""
    counts = graph.counts
    check_size(counts.n_contexts, counts.n_actions, n_states)
    matrices: Any
    if (
        counts.n_contexts <= DENSE_SIDE
        and counts.n_actions * counts.n_contexts**2 <= MAX_DENSE_CELLS
    ):
        # Building sparse matrices would take longer than all the arithmetic.
        sources, actions, targets, weights = entries_of(counts)
        kept = ~trimmed_contexts(counts, 0.1)
        matrices = np.zeros((counts.n_actions, counts.n_contexts, counts.n_contexts))
        matrices[actions, sources, targets] = (
            weights * kept[actions, sources] * kept[actions, targets]
        )
    else:
        matrices = trim(counts)
    rows = embed(matrices, n_states, svd_solver=svd_solver, random_state=rng, n_jobs=n_jobs)
    return graph.labels(k_medians(rows[graph.free], n_states, random_state=rng))
