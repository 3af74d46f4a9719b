"""A start for the ADMM: the noisy programme, solved in factored form.

The nuclear norm of L is the least of ``(||U||^2 + ||V||^2) / 2`` over ``L = U V'``, and the sparse
term turns the squared loss into Huber's. So at a given rank the programme is a robust ridge
regression for each row, and then for each column. Where most cells are missing, tens of such sweeps
do the work of hundreds of ADMM iterations. A proximal step between them revises the rank.

Nothing here proves that the optimum is reached. The ADMM goes on from the result, and does.
"""

import numpy as np

from bmdp_fast._kernels.types import Floats
from bmdp_fast.completion.convex.admm import NOISE_FALL, SPARSE_THRESHOLD, Iterate
from bmdp_fast.linalg.alternating import Alternation, Loss

MOST_FILL = 0.5  # With more cells observed, the ADMM is as quick alone.
MOST_RANK = 40  # A sweep's time grows with the rank squared, and an iteration's with the rank.
FIRST_ROUNDS = 5  # The tracked subspace starts at random, and needs a few to find any factor.
MOST_ROUNDS = 60  # Under twenty are usual.
SWEEPS = 4  # In a round, whose other steps cost about as much as two.
STALLED = 0.8  # Where a round's move is this share of the last one's, the ADMM takes over.
RELAX = 1.6  # Reweighting overstates the curvature of Huber's loss, so plain steps fall short.
OUTLYING = 3.0  # In noise deviations. Cells beyond it say nothing of the shrinkage.
PINNED = 1e30  # The prior precision of the offsets, which this programme does not have.


def solve_factored(
    state: Iterate,
    low_rank_penalty: float | None,
    sparse_penalty: float | None,
    tol: float,
    max_iter: int,
    earlier_noise: float,
) -> tuple[float, int]:
    """Move `state` near the optimum of `admm.denoise`, whose arguments these are.

    Returns the noise, which is zero if unknown, and the number of iterations taken.
    """
    data = state.observed
    if data.fill > MOST_FILL:
        return earlier_noise, 0
    cells = Alternation(data.starts, data.columns, data.shape[1], n_jobs=1)
    weights, ones = data.weights.astype(np.float32), np.ones(len(data.values), dtype=np.float32)
    density = data.fill * float(data.weights.mean())
    noise, last, count = earlier_noise or np.inf, np.inf, 0
    while count < min(MOST_ROUNDS, max_iter - 1):
        count += 1
        fitted, settled = state.fitted(), True
        if not (low_rank_penalty and sparse_penalty):
            found = _unshrunk_noise(state, data.values[data.thinned] - fitted[data.thinned])
            if found < NOISE_FALL * noise:
                noise, settled = found, False
        shrinkage = low_rank_penalty or noise * data.noise_norm
        bound = sparse_penalty or SPARSE_THRESHOLD * noise
        # From the loss's own slope, an iteration is a proximal gradient step.
        before = state.left, state.right, state.spectrum
        state.dual[:] = data.weights * np.clip(data.values - fitted, -bound, bound)
        rough = state.rough_gap(shrinkage, bound) if settled and len(state.spectrum) else np.inf
        state.advance(density, density, shrinkage, bound, 1.0)
        if len(state.spectrum) == len(before[2]):
            state.left, state.right, state.spectrum = before
        else:
            settled = False
        if settled and rough <= tol / 2:
            break
        if not len(state.spectrum) and count < FIRST_ROUNDS:
            continue
        if not 0 < len(state.spectrum) <= MOST_RANK:
            break
        loss = Loss(data.values, weights, ones, bound, np.inf, 1.0)
        for _ in range(SWEEPS):
            moved = _sweep(state, cells, loss, shrinkage)
        if settled and moved > STALLED * last:
            break
        last = moved if settled else np.inf
    return noise if noise < np.inf else 0.0, count


def _unshrunk_noise(state: Iterate, residuals: Floats) -> float:
    """Return the noise, less what the penalty adds to the residuals by shrinking every factor.

    Otherwise a larger penalty would show more noise, and so keep itself large.
    """
    data, rank = state.observed, len(state.spectrum)
    plain = data.noise(residuals)
    spare = 1 - rank * (sum(data.shape) - rank) / len(data.values)
    if not rank or spare <= 0:
        return plain
    rows, columns = data.rows[data.thinned], data.columns[data.thinned]
    lost = np.einsum("ij,ij->i", (state.left / state.spectrum)[rows], state.right[columns])
    usual = lost * (np.abs(residuals) <= OUTLYING * plain)
    restored = residuals - lost * (usual @ residuals / (usual @ lost or 1))
    return min(plain, data.noise(restored) / spare**0.5)


def _sweep(state: Iterate, cells: Alternation, loss: Loss, penalty: float) -> float:
    """Solve the rows and then the columns. Return how far the sweep before moved the cells."""
    size, roots = len(state.spectrum) + 1, np.sqrt(state.spectrum)
    sides = [
        (np.pad(factors, ((0, 0), (0, 1))), np.zeros((len(factors), size, size), np.float32))
        for factors in map(np.ascontiguousarray, (state.left / roots, state.right * roots))
    ]
    prior = penalty * np.eye(size + 1, size)
    prior[-2, -1] = PINNED
    swept = cells.sweep(loss, (sides[0], sides[1]), [prior, prior], RELAX, variational=False)
    # Sweeps would be slow to share each factor's size evenly between the sides. An SVD does it.
    left, (basis, triangle) = sides[0][0][:, :-1], np.linalg.qr(sides[1][0][:, :-1])
    left, values, rotation = np.linalg.svd(left @ triangle.T, full_matrices=False)
    alive = values > 0
    state.left, state.right = (left * values)[:, alive], basis @ rotation[alive].T
    state.spectrum = values[alive]
    return (swept.change / swept.kept) ** 0.5
