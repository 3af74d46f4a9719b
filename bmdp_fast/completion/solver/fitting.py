"""Fitting a reward model: offsets and features first, then factors for as long as they help."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Bools, Floats
from bmdp_fast._support.arguments import check_integer
from bmdp_fast.completion.convex.admm import Iterate, Observed, denoise
from bmdp_fast.completion.solver.als import Sweeper
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import RewardModel, Side
from bmdp_fast.completion.solver.features import make_design
from bmdp_fast.completion.solver.likelihoods import Bernoulli, Gaussian, Likelihood
from bmdp_fast.completion.solver.outliers import patterned_extremes
from bmdp_fast.data.splitting import folds
from bmdp_fast.linalg.operators import subspace_step
from bmdp_fast.linalg.svd import truncated_svd

MAX_AUTOMATIC_RANK = 50  # A sweep's time and a model's memory grow with the rank squared.
FIRST_WIDTH = 6  # Factors tried first. With the offset they fit in the kernels' eight lanes.
SPARE_FACTORS = 2  # At exactly the true rank, ALS can stick under biased sampling.
ROUGH_TOL = 0.05  # Enough to show whether new factors live.
FIRST_LOGIT_VARIANCE = 0.1  # Narrow, so that few clicks start near one rate for all.
# With so few cells, factors are weak and fits are cheap. So new factors come a few at a time,
# from an exact SVD, and are tried at length instead of being screened by their spectrum.
FEW_CELLS = 20_000
CAREFUL_WIDTH = 3
CAREFUL_TOL = 0.015
HEAVY_TAILS = 6.0  # A kurtosis. A payout passes it below a chance of one in eight.
FLOORS = (1.5, 0.9, 0.0)
HELD_OUT_SHARE = 0.25  # Four folds then test every cell, each on a fit much like the whole one.
ENOUGH_HELD_OUT = 10_000  # They fix a coverage to within about half a per cent.
MOST_HELD_OUT = 200_000  # More would only take data from the fit, and memory.
MAX_FOLDS = 5  # Each fold costs a fit.
NEGLIGIBLE = 1e-9  # For rewards of scale one.
OVERSAMPLING = 2  # Spare vectors speed up the subspace iteration for the last wanted one.
NOISE_MARGIN = 1.03  # The top singular value of noise varies by a few per cent between draws.


class Settings(NamedTuple):
    """What one fit needs besides its cells.

    `shape` includes the row and column for unknown ids. `noise_floor` is the least variance of the
    noise, over that of the cells' means. `levels` are the two values of Bernoulli rewards.
    """

    shape: tuple[int, int]
    rank: int | None = None
    solver: str = "als"
    robust: bool = True
    noise_floor: float = 0.0
    designs: tuple[Any, Any] | None = None
    tol: float = 0.005
    max_iter: int = 500
    n_jobs: int | None = 1
    advance: Callable[[int], object] | None = None
    levels: tuple[float, float] | None = None


def check_rank(rank: Any, n_contexts: int, n_actions: int) -> int | None:
    """Resolve the `rank` argument, with None for "auto"."""
    if rank == "auto":
        return None
    if check_integer("rank", rank, at_least=0) > min(n_contexts, n_actions):
        raise ValueError(
            f"rank={rank} is above the shape of the table, {n_contexts} contexts by "
            f"{n_actions} actions. Lower it, or use rank='auto'."
        )
    return int(rank)


def is_robust(robust: Any, rewards: Floats) -> bool:
    """Resolve the `robust` argument. Beside one usual value, the rest are signal, not outliers."""
    if isinstance(robust, bool | np.bool_):
        return bool(robust)
    if robust != "auto":
        raise ValueError(f"robust must be 'auto', True or False; got {robust!r}.")
    mostly_one = (
        np.mean(rewards == np.partition(rewards, len(rewards) // 2)[len(rewards) // 2]) > 0.5
    )
    return bool(((rewards > rewards.min()) & (rewards < rewards.max())).any() and not mostly_one)


def reward_scale(means: Floats) -> tuple[float, float]:
    """Return a centre and a scale that a few wild rewards do not move."""
    sample = means[:: 1 + len(means) // 50_000]
    center = float(np.median(sample))
    distances = np.abs(sample - center)
    usual, cap = np.quantile(distances, [0.7, 0.95]).tolist()
    if usual > 1e-12 * abs(center):
        cap = min(cap, 10 * usual)
    if cap <= 1e-12 * abs(center):
        distances = np.abs(means - center)
        cap = float(distances.max())
    if cap <= 1e-12 * abs(center):  # The rewards are constant, up to rounding.
        return center, abs(center) or 1.0
    return center, cap * float(np.sqrt(np.mean(np.minimum(distances / cap, 1) ** 2)))


def blank_model(cells: Cells, settings: Settings) -> RewardModel:
    """Return the model that a fit starts from."""
    rows, columns = (
        Side(np.zeros((size, 1)), np.ones((size, 1, 1), dtype=np.float32))
        for size in settings.shape
    )
    if settings.levels is None:
        center, scale = reward_scale(cells.means)
        return RewardModel(center, scale, rows, columns, None, 1.0, 1.0, settings.robust, 0, False)
    low, high = settings.levels
    clicks = cells.counts @ (cells.means - low) / (high - low)
    columns.means[:] = np.log((clicks + 0.5) / (cells.counts.sum() - clicks + 0.5))
    for side in (rows, columns):
        side.covariances[:] = FIRST_LOGIT_VARIANCE
    return RewardModel(low, high - low, rows, columns, None, 1.0, 0.0, False, 0, False, 0.0)


def likelihood_of(cells: Cells, weights: Floats, model: RewardModel) -> Likelihood:
    """Return the likelihood of cells under a model, given float32 `weights`."""
    return (Bernoulli if model.logistic else Gaussian)(cells, weights, model)


def fit_model(
    cells: Cells, settings: Settings, rng: np.random.Generator, start: RewardModel | None = None
) -> RewardModel:
    """Fit `cells` with equal weights, learning the noise, the rank and the regularisation."""
    start = start or blank_model(cells, settings)
    likelihood = likelihood_of(cells, np.ones(len(cells.rows), dtype=np.float32), start)
    if isinstance(likelihood, Gaussian):
        if settings.noise_floor:
            likelihood.raise_least_noise(settings.noise_floor * float(likelihood.targets.var()))
        if settings.robust:
            likelihood.trust(patterned_extremes(cells, likelihood.targets))
    return grow(likelihood, start, settings, rng)


def grow(
    likelihood: Likelihood, start: RewardModel, settings: Settings, rng: np.random.Generator
) -> RewardModel:
    """Fit any likelihood from `start`, adding factors for as long as they help."""
    sweeper = Sweeper(likelihood, start, settings.designs, settings.n_jobs)
    # The offsets take up one dimension on each side.
    room = min(int(seen.sum()) for seen in sweeper.seen) - 1
    limit = min(room, MAX_AUTOMATIC_RANK if settings.rank is None else settings.rank)
    widest = min(room, limit + SPARE_FACTORS)
    linear = settings.designs is None and not start.logistic
    _iterate(sweeper, settings, ROUGH_TOL, widest, at_most=2 if linear else 8)
    first, careful = not start.n_iter, len(likelihood.weights) <= FEW_CELLS
    while sweeper.rank < limit and sweeper.n_iter < settings.max_iter:
        before = sweeper.rank
        if settings.solver == "admm" and first:
            directions = convex_directions(sweeper, widest)
        elif careful:
            width = min(max(CAREFUL_WIDTH, before // 2), widest - before)
            directions = exact_directions(sweeper, width, rng)
        else:
            width = widest if settings.rank is not None else max(before, FIRST_WIDTH)
            directions = rough_directions(
                sweeper, min(width, widest - before), rng, screen=not first
            )
        if directions.shape[1]:
            sweeper.widen(directions, likelihood.unexplained)
            _iterate(sweeper, settings, CAREFUL_TOL if careful else ROUGH_TOL, widest)
        if sweeper.rank <= before and (not first or (careful and settings.solver != "admm")):
            break
        first = False
    sweeper.prune(limit, settled=False)
    likelihood.settle()
    return sweeper.model(converged=_iterate(sweeper, settings, settings.tol, limit))


def reweight(model: RewardModel, likelihood: Likelihood, settings: Settings) -> RewardModel:
    """Refit under a weighted likelihood, keeping the noise, the rank and the regularisation.

    Learning those under uneven weights would take a few heavy cells for many precise ones.
    """
    sweeper = Sweeper(likelihood, model, settings.designs, settings.n_jobs, learn=False)
    sweeper.n_iter = model.n_iter
    return sweeper.model(converged=_iterate(sweeper, settings, settings.tol, model.rank))


def _iterate(sweeper: Sweeper, settings: Settings, tol: float, rank: int, at_most: int = 0) -> bool:
    """Sweep until neither the fit nor the noise moves by more than `tol` of the noise."""
    relax, last = 1.0, np.inf
    budget = settings.max_iter - sweeper.n_iter
    for count in range(max(min(at_most or budget, budget), 1)):
        noise = sweeper.likelihood.noise
        moved = sweeper.sweep(relax)
        sweeper.prune(rank, settled=count > 0 and moved <= settings.tol)
        if settings.advance is not None:
            settings.advance(1)
        # A sweep measures the move of the one before, so the first says nothing.
        if count and moved <= tol and abs(sweeper.likelihood.noise / noise - 1) <= 2 * tol:
            return True
        relax = sweeper.likelihood.relax if count >= 2 and 0.4 * last < moved < last else 1.0
        last = moved
    return False


def _balanced_residuals(sweeper: Sweeper) -> tuple[Any, Floats]:
    """Return the residuals, scaled so that busy rows and columns do not dominate, and the scale."""
    weights = sweeper.matrix(sweeper.likelihood.weights)
    row_scale, column_scale = (
        1 / np.sqrt(totals + 0.2 * totals.mean()) for totals in (weights.sum(1), weights.sum(0))
    )
    entries = sweeper.current_residuals()
    entries *= sweeper.robust_weights(entries)
    entries *= row_scale[sweeper.cells.rows]
    entries *= column_scale[sweeper.cells.columns]
    return sweeper.matrix(entries), column_scale[:, None]


def exact_directions(sweeper: Sweeper, width: int, rng: np.random.Generator) -> Floats:
    """Return the leading singular vectors of the residuals."""
    matrix, scale = _balanced_residuals(sweeper)
    found = truncated_svd(matrix, width, tol=1e-4, random_state=rng)
    return found.right[:, found.values > NEGLIGIBLE] * scale


def rough_directions(
    sweeper: Sweeper, width: int, rng: np.random.Generator, *, screen: bool
) -> Floats:
    """Approximate them. If `screen`, keep those that beat the residuals with random signs."""
    matrix, scale = _balanced_residuals(sweeper)
    matrix.data = matrix.data.astype(np.float32)

    def leading() -> tuple[Floats, Floats]:
        basis = rng.standard_normal((matrix.shape[1], min(width + OVERSAMPLING, *matrix.shape)))
        basis = basis.astype(np.float32)
        for _ in range(3 if screen else 2):
            basis = np.linalg.qr(matrix.T @ (matrix @ basis))[0]
        return subspace_step(matrix, basis)[1:]

    (values, basis), floor = leading(), NEGLIGIBLE
    if screen:
        matrix.data *= rng.integers(2, size=matrix.nnz, dtype=np.int8) * 2 - 1
        floor += NOISE_MARGIN * leading()[0][0]
    return basis[:, : min(width, np.count_nonzero(values > floor))] * scale


def convex_directions(sweeper: Sweeper, width: int) -> Floats:
    """Return the column space of the convex estimate, whose shrinkage the sweeps then undo."""
    cells, residuals = sweeper.cells, sweeper.current_residuals()
    left, right = (np.empty((size, 0)) for size in sweeper.shape)
    if np.abs(residuals).max() < NEGLIGIBLE:
        return right
    weights = sweeper.likelihood.weights.astype(np.float64)
    observed = Observed(sweeper.shape, *cells[:2], residuals, weights)
    state = Iterate(observed, left, right)
    denoise(state, None, None if sweeper.start.robust else 1e100, 1e-2, 100)
    return state.right[:, :width]


def with_designs(
    settings: Settings, cells: Cells, features: tuple[Floats | None, Floats | None]
) -> Settings:
    """Return the settings with the designs of the contexts' and the actions' features, if any."""
    if all(side is None for side in features):
        return settings
    left, right = map(make_design, features, cells[:2], settings.shape)
    return settings._replace(designs=(left, right))


def prepare(
    cells: Cells,
    settings: Settings,
    rng: np.random.Generator,
    features: tuple[Floats | None, Floats | None],
    noise_floor: float | None = None,
) -> Settings:
    """Return the settings with their designs and noise floor set."""
    settings = with_designs(settings, cells, features)
    if noise_floor is None:
        noise_floor = choose_noise_floor(cells, settings, rng)
    return settings._replace(noise_floor=noise_floor)


def fit_unweighted(
    cells: Cells,
    settings: Settings,
    rng: np.random.Generator,
    *,
    features: tuple[Floats | None, Floats | None] = (None, None),
    noise_floor: float | None = None,
    start: RewardModel | None = None,
) -> tuple[RewardModel, Settings]:
    """Fit cells with equal weights. Also return the settings, as `prepare` leaves them."""
    settings = prepare(cells, settings, rng, features, noise_floor)
    return fit_model(cells, settings, rng, start), settings


def held_out_masks(size: int, share: float, rng: np.random.Generator) -> Iterator[Bools]:
    """Return disjoint sets of cells to hold out: one if it is large, more if they are small."""
    share = min(share, MOST_HELD_OUT / size)
    n_folds = min(MAX_FOLDS, math.ceil(ENOUGH_HELD_OUT / (share * size)))
    return islice(folds(size, share, rng), n_folds)


def choose_noise_floor(cells: Cells, settings: Settings, rng: np.random.Generator) -> float:
    """Return the `Settings.noise_floor` that best predicts held-out cells; 0 for light tails."""
    if (
        settings.robust
        or settings.levels
        or settings.rank == 0
        or not (span := np.ptp(cells.means))
    ):
        return 0.0
    squares = ((cells.means - cells.means.mean()) / span) ** 2
    if np.mean(squares**2) <= HEAVY_TAILS * squares.mean() ** 2:
        return 0.0
    losses, rough = np.zeros(len(FLOORS)), settings._replace(tol=max(settings.tol, ROUGH_TOL / 2))
    for held in held_out_masks(len(squares), 0.25, rng):
        train, test = cells.take(~held), cells.take(held)
        for at, floor in enumerate(FLOORS):
            model = fit_model(train, rough._replace(noise_floor=floor), rng)
            errors = (model.predict(test.rows, test.columns) - test.means) / span
            losses[at] += errors @ errors
    return FLOORS[int(losses.argmin())]
