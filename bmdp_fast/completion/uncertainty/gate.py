"""The gate: trust the completion of a cell as far as it has earned, and its own rewards beyond.

The completion, made without the cell's own rewards, is a prior for the cell's mean. How far true
means stray from it is learned from the observed cells, as a mixture of normals whose widest parts
account for real spikes. The gated reward is the posterior mean.
"""

from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.gate import blend_cells
from bmdp_fast._kernels.types import Bools, Floats, Ints
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import RewardModel, count_precisions

MIXTURE_SAMPLE = 5000  # Cells. They settle a few shares, and more would only cost time.
MIXTURE_PARTS = 8  # With half as many, the deviations hold the true mean less often.
MIXTURE_STEPS = 60  # Of expectation maximisation, which is slow to empty a needless part.
IMAGINED_REPEATS = 2  # With few real ones, these split the residuals evenly into noise and misfit.
SPIKY = 2.0  # The fourth moment of the noise, over a Gaussian's, from which it has heavy tails.
CLEAR_GAIN = 0.75  # The blend must leave no more than this share of the variance.


class GatedRewards(NamedTuple):
    """Gated estimates, their posterior deviations, and where completion added too little."""

    rewards: Floats
    std: Floats
    abstained: Bools


class Gate(NamedTuple):
    """The noise of one reward, the variance of cell means, and the mixture of misfit variances."""

    noise: float
    variance: float
    misfits: Floats
    shares: Floats

    def blend(
        self,
        completed: Floats,
        variances: Floats,
        counts: Floats,
        means: Floats,
        scales: Floats | None,
    ) -> GatedRewards:
        """Combine completions, made without the cells' own rewards, with those rewards.

        Each cell's noise and misfit are `scales` times the gate's, if they are given.
        """
        rewards, std, noise = np.empty(len(counts)), np.empty(len(counts)), self.noise
        counts = np.asarray(counts, np.float64)
        if scales is None:
            blend_cells(completed, variances, counts, means, noise, *self[2:], rewards, std)
        else:
            units = np.sqrt(scales)
            ours, theirs = completed / units, means / units
            blend_cells(ours, variances / scales, counts, theirs, noise, *self[2:], rewards, std)
            rewards, std, counts = rewards * units, std * units, counts / scales
        alone = 1 / (1 / self.variance + counts / noise)
        return GatedRewards(rewards, std, std * std > CLEAR_GAIN * alone)


def learn_gate(model: RewardModel, cells: Cells, weights: Floats) -> Gate:
    """Learn the gate from how the fitted cells differ from their left-out completions."""
    least = 1e-12 * model.scale**2  # Rounding error, which stands in for a variance of zero.
    if model.dispersion is not None:
        return _linear_gate(model, cells, weights, least)
    squares, freedom = cells.repeat_squares(robust=model.robust)
    imagined = 0 if freedom and squares <= least else IMAGINED_REPEATS  # Exact repeats settle it.
    noise = max((squares + imagined * model.noise_variance / 2) / (freedom + imagined), least)
    thinned = slice(None, None, 1 + len(weights) // MIXTURE_SAMPLE)
    sample = cells.take(thinned)
    completed, variances = model.leave_out(sample, weights[thinned])
    gaps, own = (sample.means - completed) ** 2, noise / sample.counts
    variance = max(float(cells.means.var() - own.mean()), least)

    base = variances + own
    if not model.robust and _noise_is_spiky(cells, noise):
        # Luck would pass for real spikes. One normal gives the best linear blend for any noise.
        return Gate(noise, variance, np.array([max(np.mean(gaps - base), 0)]), np.ones(1))
    usual = np.median(base)
    misfits = np.append(
        0, np.geomspace(usual, gaps.max(initial=max(usual, 4 * variance)), MIXTURE_PARTS - 1)
    )
    spread = base[:, None] + misfits
    logs = -0.5 * (gaps[:, None] / spread + np.log(spread))
    likelihoods = np.exp(logs - logs.max(axis=1, keepdims=True))
    shares = np.full(MIXTURE_PARTS, 1 / MIXTURE_PARTS)
    for _ in range(MIXTURE_STEPS):
        shares *= 1 / (likelihoods @ shares) @ likelihoods
        # One imagined cell that the model misses outright keeps a few good fits from proving much.
        shares[-1] += 1
        shares /= shares.sum()
    return Gate(noise, variance, misfits, shares)


def _linear_gate(model: RewardModel, cells: Cells, weights: Floats, least: float) -> Gate:
    """Learn the gate of a quasi-likelihood: one normal, which is the best linear blend.

    Only repeats can tell a cell's misfit from its luck, since a large reward adds as much to the
    squares within its cell as to its gap.
    """
    noise, misfit = model.noise_variance, 0.0
    if (repeated := cells.counts > 1).any():
        own = cells.take(repeated)
        completed, variances = model.leave_out(own, weights[repeated])
        scales, freedom = model.noise_scales(completed, own.rows, own.columns), own.counts - 1.0
        imagined = IMAGINED_REPEATS if own.squares.any() else 0
        noise = (own.squares.sum() + imagined * noise) / (scales @ freedom + imagined)
        excess = (own.means - completed) ** 2 - variances - own.squares / (own.counts * freedom)
        worth = count_precisions(own.counts, model.misfit_share).astype(np.float64) ** 2
        misfit = max(float(worth @ excess / (worth @ scales)), 0.0)
    noise = max(float(noise), least)
    variance = max(float(cells.means.var() - np.mean(noise / cells.counts)), least)
    return Gate(noise, variance, np.array([misfit]), np.ones(1))


def _noise_is_spiky(cells: Cells, noise: float) -> bool:
    """Tell whether the squares within cells vary far more than Gaussian noise would make them."""
    freedom = cells.counts - 1.0
    return bool(np.sum((cells.squares / noise) ** 2) > SPIKY * (freedom @ (freedom + 2)))


class CellPriors(NamedTuple):
    """What `Gate.blend` takes, for some cells."""

    completed: Floats
    variances: Floats
    counts: Floats
    means: Floats
    scales: Floats


def cell_priors(
    model: RewardModel, cells: Cells, weights: Floats, bounds: Floats, rows: Ints, columns: Ints
) -> CellPriors:
    """Complete any cells without their own rewards, within `bounds`."""
    completed, variances = model.predict(rows, columns), model.variance(rows, columns)
    positions, found = cells.find(rows, columns)
    fitted = positions[found]
    completed[found], variances[found] = model.leave_out(cells.take(fitted), weights[fitted])
    counts, scales = (
        cells.counts[positions] * found * 1.0,
        model.noise_scales(completed, rows, columns),
    )
    return CellPriors(completed.clip(*bounds), variances, counts, cells.means[positions], scales)


def table_priors(model: RewardModel, cells: Cells, weights: Floats, bounds: Floats) -> CellPriors:
    """Do so for every known cell, in row order."""
    shape = len(model.rows.means) - 1, len(model.columns.means) - 1
    rows, columns = np.indices(shape, dtype=np.int32).reshape(2, -1)
    return cell_priors(model, cells, weights, bounds, rows, columns)
