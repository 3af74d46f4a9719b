"""Linear algebra on large sparse or structured matrices.

- `svd` is the one truncated SVD. It checks its solver's answer, and falls back on another.
- `operators` multiplies by a low-rank plus a sparse matrix, and has cheap, unchecked iterations.
- `multigrid` solves the linear system of a Markov chain, however slowly the chain mixes.
- `nearest` finds the nearest centre to each point.
"""

__all__ = ["multigrid", "nearest", "operators", "svd"]
