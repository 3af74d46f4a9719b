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
from bmdp_fast.completion.solver.factors import Dispersion, Family, RewardModel, Side
from bmdp_fast.completion.solver.features import make_design
from bmdp_fast.completion.solver.likelihoods import LEAST_NOISE, Bernoulli, Gaussian, Likelihood
from bmdp_fast.completion.solver.outliers import patterned_extremes
from bmdp_fast.completion.solver.quasi import USUAL_POWER, Poisson, Quasi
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
DENSE_CELLS = 5000  # In a table. Its whole SVD takes less time than setting up a sparse one.
CAREFUL_WIDTH = 3
CAREFUL_TOL = 0.015
# Under a curved link, whole steps can overshoot and go round for ever. So after some sweeps, each
# move that is larger than the last shortens the steps.
PATIENCE = 6
DAMPING = 0.8
LEAST_DAMPING = 0.4
COUNTED = 0.02  # Where this share of the paying cells pay the least amount, that is a unit.
FEW_ZEROS = 0.1  # Of the cells. So few may stand at half the least reward, among logarithms.
MOST_ZEROS = 0.5  # Of the cells. Then few of them have more than one reward that is not zero.
HELD_OUT_SHARE = 0.25  # Four folds then test every cell, each on a fit much like the whole one.
ENOUGH_HELD_OUT = 10_000  # They fix a coverage to within about half a per cent.
MOST_HELD_OUT = 200_000  # More would only take data from the fit, and memory.
MAX_FOLDS = 5  # Each fold costs a fit.
NEGLIGIBLE = 1e-9  # For rewards of scale one.
OVERSAMPLING = 2  # Spare vectors speed up the subspace iteration for the last wanted one.
NOISE_MARGIN = 1.03  # The top singular value of noise varies by a few per cent between draws.


class Settings(NamedTuple):
    """What one fit needs besides its cells.

    `shape` includes the row and column for unknown ids. `levels` are the two values of Bernoulli
    rewards. For others, `family` is the Gaussian likelihood, or the quasi-likelihood with the
    identity link ("quasi") or the log link ("tweedie"). None is Gaussian until another is chosen.
    """

    shape: tuple[int, int]
    rank: int | None = None
    solver: str = "als"
    robust: bool = True
    family: Family | None = None
    designs: tuple[Any, Any] | None = None
    tol: float = 0.005
    max_iter: int = 500
    n_jobs: int | None = 1
    advance: Callable[[int], object] | None = None
    levels: tuple[float, float] | None = None

    def rough(self) -> "Settings":
        """Return the settings of a fit that is only measured on held-out cells."""
        return self._replace(tol=max(self.tol, ROUGH_TOL / 2))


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


def log_origin(cells: Cells) -> tuple[float, int]:
    """Return the limit that the log link measures from, and the side of it that rewards are on.

    It is zero for rewards of one sign, and otherwise the end that is nearer their mean.
    """
    low, high = float(cells.means.min()), float(cells.means.max())
    if low >= 0 or high <= 0:
        return 0.0, 1 if low >= 0 else -1
    return (low, 1) if cells.means.mean() < (low + high) / 2 else (high, -1)


def _blank_quasi(cells: Cells, rows: Side, columns: Side, *, log_link: bool) -> RewardModel:
    center, sign = log_origin(cells) if log_link else (float(cells.means.mean()), 0)
    distances = cells.means - center
    scale = float(np.abs(distances).mean()) or 1.0
    level = max(float((distances / scale).var()), 1.0)
    factors = np.ones(len(rows.means)), np.ones(len(columns.means))
    dispersion = Dispersion(level, USUAL_POWER if log_link else 0.0, *factors)
    for side in (rows, columns):
        side.covariances[:] = FIRST_LOGIT_VARIANCE
    return RewardModel(
        center, scale, rows, columns, None, level, 1.0, False, 0, False, None, dispersion, sign
    )


def blank_model(cells: Cells, settings: Settings) -> RewardModel:
    """Return the model that a fit starts from."""
    rows, columns = (
        Side(np.zeros((size, 1)), np.ones((size, 1, 1), dtype=np.float32))
        for size in settings.shape
    )
    if settings.family in ("quasi", "tweedie"):
        return _blank_quasi(cells, rows, columns, log_link=settings.family == "tweedie")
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
    if model.dispersion is not None:
        return Quasi(cells, weights, model)
    return (Bernoulli if model.logistic else Gaussian)(cells, weights, model)


def fit_model(
    cells: Cells, settings: Settings, rng: np.random.Generator, start: RewardModel | None = None
) -> RewardModel:
    """Fit `cells` with equal weights, learning the noise, the rank and the regularisation."""
    if start is None and settings.family == "tweedie":
        return _fit_guided(cells, settings, rng)
    start = start or blank_model(cells, settings)
    likelihood = likelihood_of(cells, np.ones(len(cells.rows), dtype=np.float32), start)
    if isinstance(likelihood, Gaussian) and settings.robust:
        likelihood.trust(patterned_extremes(cells, likelihood.targets))
    return grow(likelihood, start, settings, rng)


def _fit_guided(cells: Cells, settings: Settings, rng: np.random.Generator) -> RewardModel:
    """Fit the log link, with the help of a guide whose noise is tamer than that of the rewards.

    A long tail hides the structure from any fit of the mean. It shows far better in the rewards'
    logarithms or, if most are zero, in how often they are not. The quasi-likelihood then adds
    whatever the mean has beyond that. Counts, and rewards with some zeros, have no true logarithm,
    so their guide is only a start.
    """
    start, guide = blank_model(cells, settings), None
    means, squares = start.standardised(cells.means), cells.squares / start.scale**2
    tame, paying = cells._replace(means=means, squares=squares), means > 0
    if paying.any():
        totals, zeros = (means * cells.counts)[paying], 1 - paying.mean()
        counted = np.isclose(totals, totals.min()).sum() > max(1, COUNTED * len(totals))
        if counted or FEW_ZEROS < zeros < MOST_ZEROS:
            lifted = tame._replace(means=means + np.median(means[paying]) / 2)
            rough = settings.rough()._replace(family="gaussian")
            start = _started_from(_fit_logarithms(lifted, rough, rng), start, cells)
        elif zeros <= FEW_ZEROS:
            # With one noise for all, the luck of an action that seldom pays would make a factor.
            guide = _fit_logarithms(tame, settings._replace(family="quasi"), rng)
        else:
            guide = _fit_events(tame, settings, rng)
    if guide is not None and settings.rank is not None:
        settings = settings._replace(rank=settings.rank - guide.rank)
    likelihood = Quasi(cells, np.ones(len(cells.rows), dtype=np.float32), start, guide)
    return grow(likelihood, start, settings, rng)


def _started_from(guide: RewardModel, blank: RewardModel, cells: Cells) -> RewardModel:
    """Return a blank model with a guide's scores, and with only the noise that those leave."""
    start = blank._replace(rows=guide.rows, columns=guide.columns, features=guide.features)
    codes = cells.rows, cells.columns
    residuals, precisions = start.working(
        cells, start.scores(*codes), start.score_variances(*codes)
    )
    assert blank.dispersion is not None
    level = max(blank.dispersion.level * float(np.mean(precisions * residuals**2)), LEAST_NOISE)
    return start._replace(dispersion=blank.dispersion._replace(level=level))


def _fit_logarithms(cells: Cells, settings: Settings, rng: np.random.Generator) -> RewardModel:
    """Return a model whose scores are the log means, from a fit of the logarithms."""
    means = np.maximum(cells.means, cells.means[cells.means > 0].min(initial=1) / 2)
    # The logarithm of a mean of few rewards falls short, by about half of its variance.
    freedom, relative = cells.counts - 1.0, cells.squares / means**2
    spread = relative.sum() / max((freedom - relative / cells.counts).sum(), 1)
    logs = np.log(means) + np.log1p(spread / cells.counts) / 2
    cells = cells._replace(means=logs, squares=freedom * np.log1p(spread))
    model = fit_model(cells, settings, rng)
    shift = model.center + np.log(np.mean(means / np.exp(model.predict(cells.rows, cells.columns))))
    return model.affine(model.scale, shift)


def _fit_events(cells: Cells, settings: Settings, rng: np.random.Generator) -> RewardModel:
    """Return a model whose scores are the log rates of rewards other than zero, less their mean."""
    totals = cells.means * cells.counts
    squares = cells.squares + totals * cells.means
    # This is their number if they are equal, and exact where a cell has one or none.
    events = np.divide(totals**2, squares, out=np.zeros(len(totals)), where=squares > 0)
    cells = cells._replace(means=events / cells.counts)
    start = blank_model(cells, settings)
    return grow(Poisson(cells, start), start, settings, rng)


def grow(
    likelihood: Likelihood, start: RewardModel, settings: Settings, rng: np.random.Generator
) -> RewardModel:
    """Fit any likelihood from `start`, adding factors for as long as they help."""
    sweeper = Sweeper(likelihood, start, settings.designs, settings.n_jobs)
    # The offsets take up one dimension on each side.
    room = min(sweeper.n_seen) - 1
    limit = min(room, MAX_AUTOMATIC_RANK if settings.rank is None else settings.rank)
    widest = min(room, limit + SPARE_FACTORS)
    linear = settings.designs is None and isinstance(likelihood, Gaussian)
    _iterate(sweeper, settings, ROUGH_TOL, widest, at_most=2 if linear else 8)
    first, careful = not start.n_iter, len(likelihood.weights) <= FEW_CELLS
    tol = max(CAREFUL_TOL, settings.tol) if careful else ROUGH_TOL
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
            _iterate(sweeper, settings, tol, widest)
        if sweeper.rank <= before and (not first or (careful and settings.solver != "admm")):
            break
        first = False
    sweeper.prune(limit, settled=False)
    likelihood.settle()
    return sweeper.model(converged=_iterate(sweeper, settings, settings.tol, limit))


def refit(model: RewardModel, cells: Cells, settings: Settings) -> RewardModel:
    """Fit some of the cells that `model` was fitted to, with its factors and no new ones.

    Each sweep solves every row and column anew from these cells, so the others are soon forgotten.
    A quasi-likelihood keeps its variance and its priors, or it would drop its guide's factors.
    """
    likelihood = likelihood_of(cells, np.ones(len(cells.rows), dtype=np.float32), model)
    learn = model.dispersion is None
    sweeper = Sweeper(likelihood, model, settings.designs, settings.n_jobs, learn=learn)
    return sweeper.model(converged=_iterate(sweeper, settings, settings.tol, model.rank))


def reweight(model: RewardModel, likelihood: Likelihood, settings: Settings) -> RewardModel:
    """Refit under a weighted likelihood, keeping the noise, the rank and the regularisation.

    Learning those under uneven weights would take a few heavy cells for many precise ones.
    """
    sweeper = Sweeper(likelihood, model, settings.designs, settings.n_jobs, learn=False)
    sweeper.n_iter = model.n_iter
    return sweeper.model(converged=_iterate(sweeper, settings, settings.tol, model.rank))


def _iterate(sweeper: Sweeper, settings: Settings, tol: float, rank: int, at_most: int = 0) -> bool:
    """Sweep until neither the fit nor the noise moves by more than `tol` of the noise."""
    relax, damping, last = 1.0, 1.0, np.inf
    budget = settings.max_iter - sweeper.n_iter
    for count in range(max(min(at_most or budget, budget), 1)):
        noise = sweeper.likelihood.noise
        moved = sweeper.sweep(relax * damping)
        sweeper.prune(rank, settled=count > 0 and moved <= settings.tol)
        if settings.advance is not None:
            settings.advance(1)
        # A sweep measures the move of the one before, so the first says nothing.
        if count and moved <= tol and abs(sweeper.likelihood.noise / noise - 1) <= 2 * tol:
            return True
        relax = sweeper.likelihood.relax if count >= 2 and 0.4 * last < moved < last else 1.0
        if count >= PATIENCE and moved > last and sweeper.likelihood.reach < np.inf:
            damping = max(DAMPING * damping, LEAST_DAMPING)
        last = moved
    return False


def _balanced_residuals(sweeper: Sweeper) -> tuple[Floats, Floats]:
    """Return the residuals, scaled so that busy rows and columns do not dominate, and the scale."""
    entries, scale = sweeper.current_residuals(), np.empty(0)
    entries *= sweeper.robust_weights(entries)
    for codes, size in zip(sweeper.cells[:2], sweeper.shape, strict=True):
        totals = np.bincount(codes, sweeper.likelihood.weights, size)
        scale = 1 / np.sqrt(totals + 0.2 * totals.mean())
        entries *= scale[codes]
    return entries, scale[:, None]


def exact_directions(sweeper: Sweeper, width: int, rng: np.random.Generator) -> Floats:
    """Return the leading singular vectors of the residuals."""
    entries, scale = _balanced_residuals(sweeper)
    if math.prod(sweeper.shape) <= DENSE_CELLS:
        table = np.zeros(sweeper.shape)
        table[sweeper.cells.rows, sweeper.cells.columns] = entries
        _, values, right = np.linalg.svd(table, full_matrices=False)
        values, right = values[:width], right[:width].T
    else:
        _, values, right, _ = truncated_svd(
            sweeper.matrix(entries), width, tol=1e-4, random_state=rng
        )
    return right[:, values > NEGLIGIBLE] * scale


def rough_directions(
    sweeper: Sweeper, width: int, rng: np.random.Generator, *, screen: bool
) -> Floats:
    """Approximate them. If `screen`, keep those that beat the residuals with random signs."""
    entries, scale = _balanced_residuals(sweeper)
    matrix = sweeper.matrix(entries := entries.astype(np.float32))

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


def held_out_masks(size: int, share: float, rng: np.random.Generator) -> Iterator[Bools]:
    """Return disjoint sets of cells to hold out: one if it is large, more if they are small."""
    if not share:
        return iter(())
    share = min(share, MOST_HELD_OUT / size)
    n_folds = min(MAX_FOLDS, math.ceil(ENOUGH_HELD_OUT / (share * size)))
    return islice(folds(size, share, rng), n_folds)
