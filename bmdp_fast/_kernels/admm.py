"""The elementwise steps of robust PCA."""

from bmdp_fast._kernels.jit import fast_kernel
from bmdp_fast._kernels.types import Floats, Ints


@fast_kernel
def cell_products(left: Floats, right: Floats, rows: Ints, columns: Ints, out: Floats) -> None:
    """Set `out` to the listed cells of ``left @ right.T``."""
    for cell in range(len(out)):
        row, column = rows[cell], columns[cell]
        total = 0.0
        for j in range(left.shape[1]):
            total += left[row, j] * right[column, j]
        out[cell] = total


@fast_kernel
def dual_step(
    values: Floats,
    weights: Floats,
    work: Floats,
    dual: Floats,
    step: float,
    next_step: float,
    bound: float,
    softness: float,
) -> tuple[float, int]:
    """Update `dual`, and turn `work` from the low-rank term into the push on it.

    `softness` is 1 for the noisy programme and 0 for exact pursuit. Returns the squared violation
    of the constraint and the number of cells in the sparse term.
    """
    violation, clipped = 0.0, 0
    for cell in range(len(values)):
        weight, old = weights[cell], dual[cell]
        free = (old + step * (values[cell] - work[cell])) * weight / (weight + softness * step)
        limit = bound * weight
        new = limit if free > limit else (-limit if free < -limit else free)
        move = (new - old) / step
        dual[cell] = new
        work[cell] = move + new / next_step
        violation += move * move
        clipped += abs(free) > limit
    return violation, clipped


@fast_kernel
def objective_terms(
    values: Floats, weights: Floats, fitted: Floats, dual: Floats, bound: float, softness: float
) -> tuple[float, float, float]:
    """Return the loss at the best sparse term, and the dual's linear and quadratic terms."""
    loss, linear, quadratic = 0.0, 0.0, 0.0
    for cell in range(len(values)):
        size = abs(values[cell] - fitted[cell])
        inner = (size if size < bound else bound) * softness
        loss += weights[cell] * (0.5 * inner * inner + bound * (size - inner))
        linear += dual[cell] * values[cell]
        quadratic += 0.5 * softness * dual[cell] * dual[cell] / weights[cell]
    return loss, linear, quadratic


@fast_kernel
def sparse_entries(
    values: Floats,
    weights: Floats,
    dual: Floats,
    bound: float,
    softness: float,
    scale: float,
    work: Floats,
) -> None:
    """Turn `work` from the low-rank term into `scale` times the sparse term."""
    for cell in range(len(values)):
        residual = values[cell] - work[cell]
        excess = abs(residual) - softness * bound
        # In exact pursuit, a residual whose dual is inside its bounds is the solver's tolerance.
        active = excess > 0 if softness else abs(dual[cell]) >= bound * weights[cell]
        work[cell] = scale * (excess if residual > 0 else -excess) if active else 0.0
