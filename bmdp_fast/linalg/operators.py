"""A low-rank matrix plus a sparse one, multiplied without forming their sum."""

from typing import Any

import numpy as np
import scipy.linalg
from scipy.sparse.linalg import LinearOperator

from bmdp_fast._kernels.types import Floats


class LowRankPlusSparse(LinearOperator):  # type: ignore[misc]
    """``left @ right.T + rest``, where `rest` is a sparse matrix or an array.

    Examples
    --------
    >>> LowRankPlusSparse(np.ones((2, 1)), np.ones((2, 1)), np.eye(2)) @ np.array([1.0, 2.0])
    array([4., 5.])
    """

    def __init__(self, left: Floats, right: Floats, rest: Any) -> None:
        super().__init__(np.float64, rest.shape)
        self.left, self.right, self.rest = left, right, rest

    def _matmat(self, block: Floats) -> Floats:
        # BLAS is quicker with the thin matrix first.
        rest = (block.T @ self.rest.T).T if isinstance(self.rest, np.ndarray) else self.rest @ block
        return self.left @ (self.right.T @ block) + rest

    def _adjoint(self) -> "LowRankPlusSparse":
        return LowRankPlusSparse(self.right, self.left, self.rest.T)

    _transpose = _adjoint


def subspace_step(matrix: Any, basis: Floats) -> tuple[Floats, Floats, Floats]:
    """Return approximate singular triplets after one subspace iteration from right vectors.

    For callers that iterate anyway, or need only a start. `truncated_svd` gives a checked answer.
    """
    left = scipy.linalg.qr(matrix @ basis, mode="economic", check_finite=False)[0]
    right, values, rotation = np.linalg.svd(matrix.T @ left, full_matrices=False)
    return left @ rotation.T, values, right


def krylov_norm(matrix: Any, rng: np.random.Generator, n_steps: int) -> float:
    """Return the spectral norm from below, after a fixed number of Lanczos steps."""
    basis = np.empty((0, matrix.shape[1]))
    images, vector = [], rng.standard_normal(matrix.shape[1])
    for _ in range(min(n_steps, matrix.shape[1])):
        before = np.linalg.norm(vector)
        for _ in range(2):
            vector = vector - (basis @ vector) @ basis
        if (size := np.linalg.norm(vector)) <= 1e-10 * before:
            break
        basis = np.vstack([basis, vector / size])
        images.append(matrix @ basis[-1])
        vector = matrix.T @ images[-1]
    return float(np.linalg.norm(np.column_stack(images), 2))
