"""The convex programme that splits a matrix into a low-rank term and a sparse one.

The module `robust_pca` checks the input and chooses between the exact and the noisy programme, and
`admm` solves both. Where most cells are missing, `factored` gives the noisy one its start.
"""

__all__ = ["admm", "robust_pca"]
