"""Solving ``(I - Q) x = b`` for a sparse, substochastic Q or its transpose.

Plain GMRES is quickest on a chain that mixes fast, and stalls on one that does not, where
algebraic multigrid is the cure. So GMRES runs for as long as it makes headway, then with a
Ruge-Stuben preconditioner, and last comes a sparse factorisation. Only the true residual is
believed.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, gmres, splu

from bmdp_fast._kernels.types import Floats

DENSE_SIDE = 200  # Up to here a dense solve costs less than setting up a sparse one.
DIRECT_SIDE = 2500  # Up to here a factorisation is cheap, however much it fills in.
TOLERANCE = 1e-10  # Relative residual: six digits are left at a discount of 0.9999.
ROUNDING = 8 * np.finfo(np.float64).eps  # The residual that rounding leaves, relative to x.
STALLED = 0.5  # A method that leaves more of the residual after a cycle has stalled.
MAX_CYCLES = 200  # Only a backstop, since each cycle that goes on has halved the residual.

Operator = Callable[[Floats], Floats]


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
    system = sp.csr_array(sp.eye_array(n, format="csr") - chain)

    def multiply(vector: Floats) -> Floats:
        return system @ vector if low_rank is None else system @ vector - low_rank(vector)

    if n <= DENSE_SIDE:
        return ChainSolution(np.linalg.solve(multiply(np.eye(n)), rhs), "dense")

    rhs = rhs / scale
    values = np.zeros(n) if guess is None else guess / scale
    residual = rhs - multiply(values)

    def target() -> float:
        return float(TOLERANCE * np.linalg.norm(rhs) + ROUNDING * np.linalg.norm(values))

    for name, restart, precondition in _methods(system):
        # Preconditioning on the right makes GMRES minimise the true residual.
        operator = LinearOperator(
            (n, n), lambda vector, inverse=precondition: multiply(inverse(vector)), dtype=float
        )
        for _ in range(MAX_CYCLES):
            before = np.linalg.norm(residual)
            if before <= target():
                break
            with np.errstate(all="ignore"):
                step = gmres(operator, residual, rtol=0, atol=target(), restart=restart, maxiter=1)
                moved = values + precondition(step[0])
                left = rhs - multiply(moved)
                after = np.linalg.norm(left)
            if after < before:
                values, residual = moved, left
            if not after < STALLED * before:
                break
        if np.linalg.norm(residual) <= target():
            return ChainSolution(values * scale, name)
    raise np.linalg.LinAlgError(
        "The chain's linear system is too near singular to solve. Drop transitions whose "
        "probability is close to zero or, when planning, lower the discount."
    )


def _methods(system: Any) -> Iterator[tuple[str, int, Operator]]:
    """Yield each method's name, cycle length and preconditioner, built only when it is reached."""
    yield "gmres", 8, lambda vector: vector
    if system.shape[0] > DIRECT_SIDE and system.nnz < 2**31:
        if not _is_local(system):
            # Coarse grids and factors of a well-connected graph fill in, so try harder first.
            yield "gmres", 60, lambda vector: vector
        yield "multigrid", 20, _multigrid(system)
    yield "direct", 60, splu(sp.csc_array(system)).solve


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
