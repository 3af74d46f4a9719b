"""All Numba code. Kernels take checked arrays and scalars, and import nothing else of ours.

Any folder may use any module. These are the tools that kernels are written with:

- `jit` has the decorators, and the cache of compiled code.
- `types` has the annotations of arrays, and casts.
- `streams` gives random numbers that do not depend on the thread that draws them.
- `vectors` and `lanes` do arithmetic on eight float32 values, and on four doubles, at once.

For logs and models:

- `counting` counts transitions, and reverses the counts.
- `hashing` hashes episodes by their content.
- `simulation` draws episodes.
- `smoothing` looks transitions up in the tables of a smoothed model.
- `planning` does one Bellman backup.
- `trees` sends rows down decision trees.
- `moments` multiplies the sparse bases of fitted Q evaluation.
- `gram` has the product that an iterative SVD repeats.

For decoding:

- `sweeps` moves contexts between states, one at a time.
- `propagation` does one sweep of belief propagation, and `beliefs` does it in shards.
- `merging` merges the states that are most alike.
- `flows` sums over the flows between states.
- `mixing` multiplies a graph's counts by vectors, each under its own mix of the actions.
- `clustering` has the steps of k-means and k-medians.

For rewards:

- `als` has the steps of a sweep of alternating least squares.
- `logistic` turns clicks into Gaussian observations of their logits.
- `admm` has the elementwise steps of robust PCA.
- `ranking` orders the entries of each row or group.
- `gate` blends a completed reward with a cell's own observations, and tallies new ones.
- `drift` scans errors of prediction for the start of a bias.

For theory:

- `rates` computes the rate function.
- `concentration` sums a function along simulated episodes.
"""

__all__ = [
    "admm",
    "als",
    "beliefs",
    "clustering",
    "concentration",
    "counting",
    "drift",
    "flows",
    "gate",
    "gram",
    "hashing",
    "jit",
    "lanes",
    "logistic",
    "merging",
    "mixing",
    "moments",
    "planning",
    "propagation",
    "ranking",
    "rates",
    "simulation",
    "smoothing",
    "streams",
    "sweeps",
    "trees",
    "types",
    "vectors",
]
