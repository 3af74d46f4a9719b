"""ADMM for the nuclear norm plus l1 programme, with the dual kept on the observed cells.

With step rho, dual G and weights w, one iteration is

    G' = clip(w rho / (w + rho) * (Y - L + G / rho), +-sparse_penalty * w)
    L' = the singular values of L + (2 G' - G) / rho, shrunk by low_rank_penalty / rho.

The sparse term has been minimised out, and is read off the residuals at the end. Exact pursuit is
the limit in which the squared loss weighs infinitely much.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from bmdp_fast._kernels.admm import cell_products, dual_step, objective_terms
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.linalg.operators import LowRankPlusSparse, krylov_norm, subspace_step
from bmdp_fast.linalg.svd import truncated_svd

SPARSE_THRESHOLD = 1.345  # In noise deviations: 95% efficient when the noise is Gaussian.
MAD_TO_DEVIATION = 1.4826  # The deviation of Gaussian noise, over its median size.
SPARE_DIRECTIONS = 5  # Tracked beyond the rank, so that a value that passes the threshold is seen.
NORM_STEPS = 15  # Of the Krylov iteration that estimates a spectral norm.
GAP_EVERY = 5  # Iterations. The gap costs about as much as one of them.
# Exact pursuit's step grows by these shares an iteration. Any faster, and it freezes short of the
# optimum: missing cells must first be filled in, and a high rank must be sorted out.
FULL_PACE = 0.65
PACE_PER_FILL = 0.15
LEAST_PACE = 0.02  # At which the step still grows by 1e17 within the default `max_iter`.
RANK_BRAKE = 8.0  # A rank of an eighth of the shorter side halves the pace.
BALANCING_ITERATIONS = 200  # ADMM is sure to converge only once its step stays fixed.
NOISE_FALL = 0.98  # Ignoring smaller falls lets the programme stand still, so that its gap closes.
LEAST_NOISE = 1e-4  # Relative to the values. The noisy programme is slow to solve below this.


class Observed:
    """The observed cells in row order. `rows` and `columns` are empty if all are observed."""

    def __init__(
        self, shape: tuple[int, int], rows: Ints, columns: Ints, values: Floats, weights: Floats
    ) -> None:
        self.shape, self.rows, self.columns = shape, rows, columns
        self.values, self.weights = values, weights
        self.fill = len(values) / (shape[0] * shape[1])
        self.starts = row_starts(rows, shape[0])
        self.thinned = slice(None, None, 1 + 2 * (len(values) // 100_000))

    @cached_property
    def typical(self) -> float:
        """A positive size for the values, unless all are zero."""
        return float(np.median(np.abs(self.values[self.thinned])) or np.abs(self.values).mean())

    @cached_property
    def noise_norm(self) -> float:
        """The spectral norm of weighted noise of deviation one."""
        rng = np.random.default_rng(0)
        signs = rng.choice([-1.0, 1.0], len(self.values))
        return krylov_norm(self.matrix(self.weights * signs), rng, NORM_STEPS)

    def noise(self, residuals: Floats) -> float:
        """Return the deviation that the residuals of the `thinned` cells show."""
        found = MAD_TO_DEVIATION * float(np.median(np.abs(residuals)))
        return max(found, LEAST_NOISE * self.typical)

    def matrix(self, entries: Floats) -> Any:
        """View one number per cell as a matrix."""
        if self.fill == 1:
            return entries.reshape(self.shape)
        return sp.csr_array((entries, self.columns, self.starts), shape=self.shape)

    def evaluate(self, left: Floats, right: Floats, out: Floats) -> Floats:
        """Write the observed cells of ``left @ right.T`` to `out`."""
        if self.fill == 1:
            np.matmul(left, right.T, out=out.reshape(self.shape))
        else:
            left, right = np.ascontiguousarray(left), np.ascontiguousarray(right)
            cell_products(left, right, self.rows, self.columns, out)
        return out


def row_starts(rows: Ints, n_rows: int) -> Ints:
    """Return the CSR offsets of sorted rows, narrow if they fit so that SciPy copies nothing."""
    starts = np.searchsorted(rows, np.arange(n_rows + 1, dtype=rows.dtype))
    return starts.astype(np.int32) if len(rows) < 2**31 else starts


class Iterate:
    """The low-rank term ``left @ right.T``, the dual, and the subspace that tracks the SVD."""

    def __init__(
        self,
        observed: Observed,
        left: Floats,
        right: Floats,
        tick: Callable[[int], object] | None = None,
    ) -> None:
        self.observed, self.tick = observed, tick
        # The optimum does not depend on these draws, so a fixed seed serves every caller.
        self.rng = np.random.default_rng(0)
        self.left, self.right = left, right
        self.spectrum = np.linalg.norm(left, axis=0) * np.linalg.norm(right, axis=0)
        self.basis = self._resized(right, right.shape[1] + 2 * SPARE_DIRECTIONS)
        self.dual = np.zeros(len(observed.values))
        self.work = np.empty(len(observed.values))

    def _resized(self, basis: Floats, width: int) -> Floats:
        missing = min(width, *self.observed.shape) - basis.shape[1]
        if missing <= 0:
            return basis[:, :width]
        fresh = self.rng.standard_normal((len(basis), missing)) / np.sqrt(len(basis))
        return np.column_stack([basis, fresh])

    def fitted(self) -> Floats:
        """Return the low-rank term on the observed cells, in a buffer that `advance` uses up."""
        return self.observed.evaluate(self.left, self.right, self.work)

    def advance(
        self, step: float, next_step: float, low_rank_penalty: float, bound: float, softness: float
    ) -> tuple[float, int]:
        """Take one iteration from `fitted`, and return what `dual_step` does."""
        data = self.observed
        progress = dual_step(
            data.values, data.weights, self.work, self.dual, step, next_step, bound, softness
        )
        target = LowRankPlusSparse(self.left, self.right, data.matrix(self.work))
        left, values, right = subspace_step(target, self.basis)
        shrunk = values - low_rank_penalty / next_step
        rank = int((shrunk > 0).sum())
        self.spectrum = shrunk[:rank]
        self.left, self.right = left[:, :rank] * self.spectrum, right[:, :rank]
        full = rank == len(values)  # Then the true rank may be far higher.
        self.basis = self._resized(right, 2 * rank if full else rank + SPARE_DIRECTIONS)
        if self.tick is not None:
            self.tick(1)
        return progress

    def gap(self, low_rank_penalty: float, bound: float, softness: float, norm: float) -> float:
        """Return the relative duality gap, given the spectral norm of the dual."""
        data = self.observed
        loss, linear, quadratic = objective_terms(
            data.values, data.weights, self.fitted(), self.dual, bound, softness
        )
        primal = loss + low_rank_penalty * self.spectrum.sum()
        shrink = low_rank_penalty / max(norm, low_rank_penalty)
        return float(max(1 - (shrink * linear - shrink**2 * quadratic) / primal, 0))

    def rough_gap(self, low_rank_penalty: float, bound: float) -> float:
        """Estimate the noisy programme's gap at little cost, from the tracked subspace alone."""
        basis = np.linalg.qr(np.column_stack([self.right, self.basis[:, len(self.spectrum) :]]))[0]
        norm = np.linalg.norm(self.observed.matrix(self.dual) @ basis, 2)
        return self.gap(low_rank_penalty, bound, 1.0, float(norm))

    def dual_norm(self, tol: float) -> float:
        """Return the dual's spectral norm. Its top values cluster, so ask for all of them."""
        rank = min(len(self.spectrum) + 1, *self.observed.shape)
        dual = self.observed.matrix(self.dual)
        return float(truncated_svd(dual, rank, tol=max(tol, 1e-12), random_state=0).values[0])


class Outcome(NamedTuple):
    """How an iteration ended."""

    low_rank_penalty: float
    sparse_penalty: float
    gap: float
    n_iter: int
    converged: bool


def pursue(state: Iterate, tol: float, max_iter: int, *, give_up: bool) -> Outcome | None:
    """Minimise ``||L||_* + c * sum(w |S|)`` subject to L + S = Y on the observed cells.

    With `give_up`, return None once the two terms have more parameters than there are cells,
    which means that Y is noisy.
    """
    data = state.observed
    bound = 1 / (np.sqrt(data.fill * max(data.shape)) * data.weights.mean())
    # Huge outliers must not loosen the tolerance on everything else.
    size = min(float(data.values @ data.values), len(data.values) * (10 * data.typical) ** 2)
    step = 1 / krylov_norm(data.matrix(data.values), state.rng, 3)  # A rough start is enough.
    if len(state.spectrum):
        step = max(step, 1 / state.spectrum.min())
    pace = FULL_PACE if data.fill == 1 else max(PACE_PER_FILL * data.fill, LEAST_PACE)
    n_iter, converged = 0, False
    while n_iter < max_iter and not converged:
        n_iter += 1
        growth = 1 + pace / (1 + RANK_BRAKE * len(state.spectrum) / min(data.shape))
        state.fitted()
        violation, clipped = state.advance(step, step * growth, 1.0, bound, 0.0)
        step *= growth
        freedom = len(state.spectrum) * (sum(data.shape) - len(state.spectrum))
        if give_up and freedom + clipped > len(data.values):
            return None
        # While the threshold 1 / step is high, L + S may fit Y with the missing cells unfilled.
        converged = violation <= tol**2 * size and 1 / step <= np.sqrt(tol * size)
    norm = krylov_norm(data.matrix(state.dual), state.rng, NORM_STEPS)
    return Outcome(1.0, bound, state.gap(1.0, bound, 0.0, norm), n_iter, bool(converged))


def denoise(
    state: Iterate,
    low_rank_penalty: float | None,
    sparse_penalty: float | None,
    tol: float,
    max_iter: int,
    *,
    earlier_noise: float = 0.0,
) -> Outcome:
    """Solve the noisy programme. A penalty left out follows the noise in the residuals.

    `earlier_noise` is that of the solution that `state` starts from, if it has any.
    """
    data = state.observed
    automatic = low_rank_penalty is None or sparse_penalty is None
    noise = earlier_noise or np.inf
    density = step = data.fill * float(data.weights.mean())
    warm = len(state.spectrum) > 0
    for n_iter in range(1, max_iter + 1):
        fitted, settled = state.fitted(), True
        # Residuals include shrinkage, so they overstate the noise, which therefore never rises.
        if automatic:
            found = data.noise(data.values[data.thinned] - fitted[data.thinned])
            if found < NOISE_FALL * noise:
                noise, settled = found, False
        shrinkage = low_rank_penalty or noise * data.noise_norm
        bound = sparse_penalty or SPARSE_THRESHOLD * noise
        if len(state.spectrum) and n_iter <= BALANCING_ITERATIONS:
            # The geometric mean of the curvatures of the loss and of the nuclear norm.
            step = float(np.sqrt(density * shrinkage / state.spectrum.max()))
        if warm and n_iter == 1:
            state.dual[:] = data.weights * np.clip(data.values - fitted, -bound, bound)
        state.advance(step, step, shrinkage, bound, 1.0)
        if settled and n_iter % GAP_EVERY == warm and state.rough_gap(shrinkage, bound) <= tol:
            gap = state.gap(shrinkage, bound, 1.0, state.dual_norm(tol))
            if gap <= tol:
                return Outcome(shrinkage, bound, gap, n_iter, True)
    gap = state.gap(shrinkage, bound, 1.0, state.dual_norm(tol))
    return Outcome(shrinkage, bound, gap, max_iter, gap <= tol)
