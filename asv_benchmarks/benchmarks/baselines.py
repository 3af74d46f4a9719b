"""What a user would write with NumPy, SciPy and scikit-learn, and other packages' decoders.

Each decoder takes episodes of equal length, the true number of states and a seed, and returns
a label per context.
"""

import contextlib
import io
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import svds
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

import bmdp_fast as bf


def numpy_simulate(model: bf.BlockMDP, n_episodes: int, length: int, seed: int) -> np.ndarray:
    """Advance all episodes together, by inverting cumulative distributions."""
    rng = np.random.default_rng(seed)
    members = np.argsort(model.decoding)
    emitted, moved = np.cumsum(model.emissions[members]), np.cumsum(model.transitions, axis=2)
    contexts = [rng.choice(model.n_contexts, n_episodes, p=model.initial)]
    for actions in rng.integers(model.n_actions, size=(length - 1, n_episodes)):
        rows = moved[actions, model.decoding[contexts[-1]]]
        states = (rows > rng.random((n_episodes, 1))).argmax(axis=1)
        contexts.append(
            members.take(emitted.searchsorted(states + rng.random(n_episodes)), mode="clip")
        )
    return np.column_stack(contexts)


def scipy_counts(log: bf.Episodes) -> sp.csr_array:
    """Return every action's counts and their transposes, side by side."""
    (x, a, y), n = log.transitions(), log.n_contexts
    shape, ones = (n, log.n_actions * n), np.ones(len(x))
    halves = [sp.csr_array((ones, (own, a * n + other)), shape) for own, other in ((x, y), (y, x))]
    return sp.hstack(halves, format="csr")


def kmeans(points: np.ndarray, n_states: int, seed: int) -> np.ndarray:
    sample = points[:: len(points) // 20_000 + 1]
    return KMeans(n_states, n_init=3, random_state=seed).fit(sample).predict(points)


def scipy_decode(log: bf.Episodes, n_states: int, seed: int = 0) -> np.ndarray:
    """A loose SVD of the degree-scaled counts, k-means, then rounds of likelihood reassignment."""
    counts, (x, a, y) = scipy_counts(log), log.transitions()
    rows, columns = (1 / np.sqrt(d + d.mean()) for d in (counts.sum(axis=1), counts.sum(axis=0)))
    scaled = sp.diags_array(rows) @ counts @ sp.diags_array(columns)
    labels = kmeans(normalize(svds(scaled, n_states, tol=0.1, rng=seed)[0]), n_states, seed)
    shape = log.n_actions, n_states, n_states
    for _ in range(int(np.log(log.n_contexts * log.n_actions))):
        cells = np.ravel_multi_index((a, labels[x], labels[y]), shape)
        flows = np.bincount(cells, minlength=np.prod(shape)).reshape(shape) + 0.1
        logs = np.log(flows / flows.sum(axis=2, keepdims=True) / flows.sum(axis=(0, 1)))
        table = np.vstack([*logs.transpose(0, 2, 1)[:, labels], *logs[:, labels]])
        before, labels = labels, np.argmax(counts @ table, axis=1)
        if np.array_equal(before, labels):
            break
    return labels


def sknetwork_decode(log: bf.Episodes, n_states: int, seed: int = 0) -> np.ndarray:
    """Its generalised SVD of the same matrix; its modularity methods only find sticky states."""
    from sknetwork.embedding import GSVD

    return kmeans(GSVD(n_states).fit_transform(sp.csr_matrix(scipy_counts(log))), n_states, seed)


def hmmlearn_decode(log: bf.Episodes, n_states: int, seed: int = 0) -> np.ndarray:
    """One start of Baum-Welch in its fast implementation. It has no notion of actions."""
    from hmmlearn.hmm import CategoricalHMM

    hmm = CategoricalHMM(
        n_states, n_iter=200, tol=0.01, implementation="scaling", random_state=seed
    )
    contexts = log.contexts.astype(np.int64)[:, None]
    weights = hmm.fit(contexts, log.lengths).predict_proba(contexts, log.lengths)
    return np.argmax([np.bincount(log.contexts, w, log.n_contexts) for w in weights.T], axis=0)


def brown_decode(log: bf.Episodes, n_states: int, seed: int = 0) -> np.ndarray:
    """Brown clustering with light smoothing. It has no notion of actions."""
    from brown_clustering import BigramCorpus, BrownClustering

    sentences = log.contexts.astype(str).reshape(len(log), -1).tolist()
    with contextlib.redirect_stderr(io.StringIO()):
        groups = BrownClustering(BigramCorpus(sentences, alpha=0.001), n_states).train()
    labels = np.full(log.n_contexts, -1)
    for state, words in enumerate(groups):
        labels[np.array(words, dtype=int)] = state
    return labels


def graph_tool_decode(log: bf.Episodes, n_states: int, seed: int = 0) -> np.ndarray:
    """Its degree-corrected block model of the directed multigraph. It is not given the actions."""
    import graph_tool.all as graph_tool  # Its parts import only in the order that this sets.

    graph_tool.seed_rng(seed + 1)
    graph_tool.openmp_set_num_threads(1)
    graph, (x, _, y) = graph_tool.Graph(log.n_contexts), log.transitions()
    graph.add_edge_list(np.column_stack([x, y]))
    sizes = {"B_min": n_states, "B_max": n_states}
    blocks = graph_tool.minimize_blockmodel_dl(graph, multilevel_mcmc_args=sizes).get_blocks().a
    return np.unique(blocks, return_inverse=True)[1]


def own_decode(log: bf.Episodes, n_states: int, seed: int = 0) -> np.ndarray:
    return bf.LatentStateDecoder(n_states, random_state=seed).fit(log).labels_


DECODERS: dict[str, Callable[..., np.ndarray]] = {
    "bmdp_fast": own_decode,
    "scipy": scipy_decode,
    "sknetwork": sknetwork_decode,
    "hmmlearn": hmmlearn_decode,
    "brown_clustering": brown_decode,
    "graph_tool": graph_tool_decode,
}
