"""The feature term phi(x)' W psi(a), fitted by ridge regression with learned penalties.

A side's design is a constant beside its features, centred and rotated to be uncorrelated over the
observed cells. A side with no features gets one indicator per id instead. The normal equations are
then close to diagonal, and their diagonal preconditions the solve, counts the degrees of freedom
and gives the variance of W.

References
----------
The penalties follow the update in scikit-learn's ``BayesianRidge``, which it credits to
D. J. C. MacKay, "Bayesian Interpolation", 1992.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from bmdp_fast._kernels.admm import cell_products
from bmdp_fast._kernels.als import cell_sums
from bmdp_fast._kernels.types import Floats, Ints

# The next sweep changes the residuals anyway, so each solve for W is short and rough.
STEPS_PER_SWEEP = 5
SOLVE_TOL = 0.05


class FeatureTerm(NamedTuple):
    """The term is ``left @ right.T``, and its variance ``left_spread @ right_spread.T``."""

    left: Floats
    right: Floats
    left_spread: Floats
    right_spread: Floats
    coefficients: Floats
    penalties: Floats


def products(left: Floats, right: Floats, rows: Ints, columns: Ints) -> Floats:
    """Return the listed cells of ``left @ right.T``."""
    out = np.empty(len(rows))
    cell_products(np.ascontiguousarray(left), np.ascontiguousarray(right), rows, columns, out)
    return out


def make_design(features: Floats | None, codes: Ints, size: int) -> Floats | None:
    """Return a side's design. Its last row, for unknown ids, has the mean features.

    None stands for a constant and the indicators.
    """
    if features is None:
        return None
    shares = np.bincount(codes, minlength=len(features)) / len(codes)
    ranges = np.ptp(features, axis=0)
    # Dividing by the range frees the ridge from units without inflating rare indicators.
    centred = (features - shares @ features) / np.where(ranges > 0, ranges, np.inf)
    variances, axes = np.linalg.eigh(centred.T @ (centred * shares[:, None]))
    useful = variances > 1e-12
    design = np.zeros((size, 1 + useful.sum()))
    design[:, 0] = 1
    design[:-1, 1:] = centred @ axes[:, useful] / np.sqrt(variances[useful].sum())
    return design


class FeatureRegression:
    """W, with one ridge penalty each for context effects, action effects and interactions."""

    def __init__(
        self, designs: tuple[Any, Any], rows: Ints, columns: Ints, sizes: tuple[int, int]
    ) -> None:
        self.designs, self.rows, self.columns, self.sizes = designs, rows, columns, sizes
        self.squared: Any = tuple(None if design is None else design**2 for design in designs)
        shape = [1 + n if d is None else d.shape[1] for d, n in zip(designs, sizes, strict=True)]
        self.coefficients: Floats = np.zeros(shape)
        self.variances: Floats = np.zeros(shape)
        self.blocks = 2 * (np.arange(shape[0]) > 0)[:, None] + (np.arange(shape[1]) > 0)
        # Indicators times the constant would repeat the offsets.
        active = np.array([True, designs[1] is not None, designs[0] is not None, True])
        self.active = active[self.blocks]
        self.penalties: Floats = np.ones(4)
        self.values: Floats = np.zeros(len(rows))
        self.freedom = 0.0

    @staticmethod
    def _factors(designs: tuple[Any, Any], core: Floats) -> tuple[Floats, Floats]:
        left, right = designs
        if left is None:
            return core[0] + core[1:], right
        return left, (core.T[0] + core.T[1:] if right is None else right @ core.T)

    def _evaluate(self, core: Floats) -> Floats:
        return products(*self._factors(self.designs, core), self.rows, self.columns)

    def _gather(self, designs: tuple[Any, Any], entries: Floats) -> Floats:
        """Return ``left.T @ entries @ right``, with the entries taken as a sparse matrix."""
        side, codes = int(designs[0] is not None), (self.rows, self.columns)
        own, other = designs[side], designs[1 - side]
        sums = np.zeros((self.sizes[side], other.shape[1]))
        cell_sums(np.asarray(entries, np.float64), codes[side], codes[1 - side], other, sums)
        sums = (
            np.concatenate([sums.sum(axis=0, keepdims=True), sums]) if own is None else own.T @ sums
        )
        return (sums.T if side else sums) * self.active

    def resume(self, term: FeatureTerm) -> None:
        """Go on from an earlier fit with the same designs."""
        self.coefficients, self.penalties = term.coefficients.copy(), term.penalties.copy()
        self.values = self._evaluate(self.coefficients)

    def update(self, residuals: Floats, precisions: Floats, reach: float, *, learn: bool) -> None:
        """Improve W, and if `learn` its penalties, given the residuals of the whole model.

        No cell moves by much more than `reach`.
        """
        ridge = self.penalties[self.blocks]
        information = self._gather(self.squared, precisions)

        self.variances = self.active / (information + ridge)
        scales = np.sqrt(self.variances)  # They make the diagonal one, and hold inactive entries.

        def multiply(scaled: Floats) -> Floats:
            core = scales * scaled.reshape(scales.shape)
            image = self._gather(self.designs, precisions * self._evaluate(core)) + ridge * core
            return (scales * image).ravel()

        slope = self._gather(self.designs, precisions * residuals) - ridge * self.coefficients
        system = LinearOperator((scales.size, scales.size), multiply, dtype=np.float64)
        solved, _ = cg(system, (scales * slope).ravel(), rtol=SOLVE_TOL, maxiter=STEPS_PER_SWEEP)
        move = scales * solved.reshape(scales.shape)
        change = self._evaluate(move)
        share = min(1.0, 2 * reach / max(float(np.abs(change).max()), 1e-300))
        self.coefficients += share * move
        self.values += share * change
        if not learn:
            return
        # The evidence update: a block's penalty is its degrees of freedom over its squared size.
        freedom = np.bincount(self.blocks.ravel(), (information * self.variances).ravel(), 4)
        sizes = np.bincount(self.blocks.ravel(), self.coefficients.ravel() ** 2, 4)
        self.penalties[1:] = ((freedom + 1e-6) / (sizes + 1e-12))[1:].clip(1e-6, 1e8)
        self.freedom = float(freedom.sum())

    def spreads(self) -> Floats:
        """Return the variance of the term at each cell."""
        return products(*self._factors(self.squared, self.variances), self.rows, self.columns)

    def term(self) -> FeatureTerm:
        """Return the fitted term."""
        return FeatureTerm(
            *self._factors(self.designs, self.coefficients),
            *self._factors(self.squared, self.variances),
            self.coefficients,
            self.penalties,
        )


class FixedTerm:
    """What the solver reads of a `FeatureRegression`, for a term that is not fitted again."""

    freedom = 0.0

    def __init__(self, term: FeatureTerm, rows: Ints, columns: Ints) -> None:
        self.values = products(term.left, term.right, rows, columns)
        self._spreads = products(term.left_spread, term.right_spread, rows, columns)

    def spreads(self) -> Floats:
        """Return the variance of the term at each cell."""
        return self._spreads
