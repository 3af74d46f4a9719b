"""Linear algebra on large sparse or structured matrices.

- `svd` is the one truncated SVD. It checks its solver's answer, and falls back on another.
- `operators` multiplies by a low-rank plus a sparse matrix, and has cheap, unchecked iterations.
- `multigrid` solves the linear system of a Markov chain, however slowly the chain mixes.
- `alternating` does one sweep of alternating least squares over the observed cells of a table.
- `nearest` finds the nearest centre to each point.
"""

__all__ = ["alternating", "multigrid", "nearest", "operators", "svd"]
