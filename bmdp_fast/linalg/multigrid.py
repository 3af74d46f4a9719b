"""Solving ``(I - Q) x = b`` for a sparse, substochastic Q or its transpose.

Methods are tried from the cheapest to set up to the surest, each for as long as it makes headway.
Sweeps of ``x = b + Q x`` are quickest on a chain that mixes fast, and BiCGSTAB on one that mixes
slowly. Where that stalls too, GMRES runs with a Ruge-Stuben preconditioner, and last comes a sparse
factorisation. Only the true residual is believed.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, bicgstab, gmres, splu

from bmdp_fast._kernels.types import Floats

DENSE_SIDE = 200  # Up to here a dense solve costs less than setting up a sparse one.
DIRECT_SIDE = 2500  # Up to here a factorisation is cheap, however much it fills in.
TOLERANCE = 1e-10  # Relative residual: six digits are left at a discount of 0.9999.
ROUNDING = 8 * np.finfo(np.float64).eps  # The residual that rounding leaves, relative to x.
STALLED = 0.5  # GMRES has stalled if a cycle leaves more of the residual.
BRISK = 0.1  # The same for the cheap methods. Ten of their cycles cost about as much as multigrid.
SWEEPS, STEPS = 6, 60  # In a cycle of sweeps, and in one of BiCGSTAB.
MAX_CYCLES = 200  # Only a backstop, since each cycle that goes on has halved the residual.

Operator = Callable[[Floats], Floats]
Cycle = Callable[[Floats, float], Floats]  # From a residual and its target to a correction.


class ChainSolution(NamedTuple):
    """The solution, and the method that finished it."""

    values: Floats
    solver: str


def solve_chain(
    chain: Any, rhs: Floats, *, low_rank: Operator | None = None, guess: Floats | None = None
) -> ChainSolution:
    """Return x with ``x = rhs + chain @ x + low_rank(x)``. `low_rank` also takes matrices.

    Examples
    --------
    >>> solve_chain(sp.csr_array([[0.5, 0.0], [0.25, 0.0]]), np.ones(2)).values
    array([2. , 1.5])
    """
    n, scale = len(rhs), np.abs(rhs).max(initial=0)
    if not scale:
        return ChainSolution(np.zeros(n), "dense")

    def advance(vector: Floats) -> Floats:
        return chain @ vector if low_rank is None else chain @ vector + low_rank(vector)

    if n <= DENSE_SIDE:
        return ChainSolution(np.linalg.solve(np.eye(n) - advance(np.eye(n)), rhs), "dense")

    rhs = rhs / scale
    values = np.zeros(n) if guess is None else guess / scale
    residual = rhs - values + advance(values)

    def target() -> float:
        return float(TOLERANCE * np.linalg.norm(rhs) + ROUNDING * np.linalg.norm(values))

    for name, cycle, headway in _methods(chain, advance):
        for _ in range(MAX_CYCLES):
            before = np.linalg.norm(residual)
            if before <= target():
                break
            with np.errstate(all="ignore"):
                moved = values + cycle(residual, target())
                left = rhs - moved + advance(moved)
                after = np.linalg.norm(left)
            if after < before:
                values, residual = moved, left
            if not after < headway * before:
                break
        if np.linalg.norm(residual) <= target():
            return ChainSolution(values * scale, name)
    raise np.linalg.LinAlgError(
        "The chain's linear system is too near singular to solve. Drop transitions whose "
        "probability is close to zero or, when planning, lower the discount."
    )


def _methods(chain: Any, advance: Operator) -> Iterator[tuple[str, Cycle, float]]:
    """Yield each method, built only when it is reached, and the headway that it must make."""
    n = chain.shape[0]
    leak = 1 - advance(np.ones(n))

    def sweeps(residual: Floats, _: float) -> Floats:
        step = np.zeros(n)
        for _ in range(SWEEPS):
            step += residual
            residual = advance(residual)
        # What is the same everywhere fades only with the discount, so it is removed at once.
        return step + (residual @ leak) / (leak @ leak)

    def operator(inverse: Operator) -> LinearOperator:
        """Precondition on the right, which leaves the residual the true one."""
        return LinearOperator((n, n), lambda v: (x := inverse(v)) - advance(x), dtype=float)

    def biconjugate(residual: Floats, target: float) -> Floats:
        size = np.linalg.norm(residual)  # SciPy's test for a breakdown is not relative.
        step, _ = bicgstab(operator(np.asarray), residual / size, rtol=target / size, maxiter=STEPS)
        return size * step

    def minimal(restart: int, inverse: Operator) -> Cycle:
        return lambda residual, target: inverse(
            gmres(operator(inverse), residual, rtol=0, atol=target, restart=restart, maxiter=1)[0]
        )

    yield "sweeps", sweeps, BRISK
    yield "bicgstab", biconjugate, BRISK
    system = sp.csr_array(sp.eye_array(n, format="csr") - chain)
    if n > DIRECT_SIDE and system.nnz < 2**31:
        if not _is_local(system):
            # Coarse grids and factors of a well-connected graph fill in, so try harder first.
            yield "gmres", minimal(60, np.asarray), STALLED
        yield "multigrid", minimal(20, _multigrid(system)), STALLED
    yield "direct", minimal(60, splu(sp.csc_array(system)).solve), STALLED


def _is_local(system: Any, n_probes: int = 8) -> bool:
    """Tell a graph like a grid, whose neighbourhoods grow slowly, from one like a random graph."""
    sizes = []
    for start in np.linspace(0, system.shape[0] - 1, n_probes).astype(int):
        reached = np.array([start])
        counts: list[int] = []
        while len(counts) < 8 and len(reached) < system.shape[0] // 2:
            reached = np.union1d(reached, system[reached].indices)
            counts.append(len(reached))
        sizes.append(len(counts) == 8 and counts[7] <= 8 * counts[3])
    return 2 * sum(sizes) > n_probes


def _multigrid(system: Any) -> Operator:
    from pyamg import ruge_stuben_solver

    parts = system.data, system.indices.astype(np.int32), system.indptr.astype(np.int32)
    with np.errstate(all="ignore"):  # A hierarchy that breaks down shows in the residual.
        hierarchy = ruge_stuben_solver(
            sp.csr_array(parts, shape=system.shape),
            interpolation="direct",
            presmoother=("gauss_seidel", {"sweep": "forward"}),
            postsmoother=("gauss_seidel", {"sweep": "backward"}),
            max_coarse=DENSE_SIDE,
        )
    coarsest = hierarchy.levels[-1].A
    if coarsest.shape[0] > 10 * DENSE_SIDE or not np.isfinite(coarsest.data).all():
        return lambda vector: vector

    def cycle(rhs: Floats, depth: int = 0) -> Floats:
        # pyamg's own cycle also computes two residual norms, a third of its time.
        level = hierarchy.levels[depth]
        if depth == len(hierarchy.levels) - 1:
            return hierarchy.coarse_solver(level.A, rhs)
        values = np.zeros_like(rhs)
        level.presmoother(level.A, values, rhs)
        values += level.P @ cycle(level.R @ (rhs - level.A @ values), depth + 1)
        level.postsmoother(level.A, values, rhs)
        return values

    return cycle
