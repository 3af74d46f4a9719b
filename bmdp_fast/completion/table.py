"""What a `RewardCompleter` has learned, and what that says of any cell, given by its codes."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast.completion.propensities.chances import Selection
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import RewardModel
from bmdp_fast.completion.uncertainty.clicks import click_rates
from bmdp_fast.completion.uncertainty.gate import GatedRewards, cell_priors, learn_gate
from bmdp_fast.completion.uncertainty.intervals import (
    Calibration,
    gaussian_widths,
    split_widths,
    weighted_widths,
)

SLIGHT = 4.0  # Log odds. A cell that is less likely than this to misfit keeps the model's mean.


class CompletedTable(NamedTuple):
    """A completed table of rewards. The code after the last known one stands for any unknown id.

    Attributes
    ----------
    model : RewardModel
    cells : Cells
        The observed cells.
    weights : ndarray
        The weight that each of them had in the fit.
    spikes : Cells
        Those whose repeats give them a mean other than the model's.
    bounds : ndarray
        The least and the greatest possible reward.
    selection : Selection or None
        The model of which cells get observed, if anything needed it.
    calibration : Calibration or None
        The errors on held-out cells, if there are conformal intervals.
    names : ndarray or None
        The names of the context's and the action's column, if they had any.
    """

    model: RewardModel
    cells: Cells
    weights: Floats
    spikes: Cells
    bounds: Floats
    selection: Selection | None
    calibration: Calibration | None
    names: Array | None

    def _unbounded(self, rows: Ints, columns: Ints) -> Floats:
        if self.model.logistic:
            return click_rates(self.model, self.cells, rows, columns).rewards()
        rewards = self.model.predict(rows, columns)
        if len(self.spikes.rows):
            positions, found = self.spikes.find(rows, columns)
            rewards[found] = self.spikes.means[positions[found]]
        return rewards

    def rewards(self, rows: Ints, columns: Ints) -> Floats:
        """Return the mean rewards of cells."""
        return self._unbounded(rows, columns).clip(*self.bounds)

    def with_sampling_variances(self) -> "CompletedTable":
        """Widen the posteriors of rows and columns whose few rewards were given large weights.

        The fit takes a reward of weight w for w rewards, but its luck is that of one.
        """
        sides, weights = [], self.weights.astype(np.float64)
        for side, codes in (
            (self.model.rows, self.cells.rows),
            (self.model.columns, self.cells.columns),
        ):
            totals, squares = (np.bincount(codes, weights**k, len(side.means)) for k in (1, 2))
            factors = np.divide(squares, totals, out=np.ones(len(totals)), where=squares > totals)
            sides.append(
                side._replace(
                    covariances=side.covariances * factors.astype(np.float32)[:, None, None]
                )
            )
        return self._replace(model=self.model._replace(rows=sides[0], columns=sides[1]))

    def hidden_misfit(self, caution: float) -> float:
        """Bound the variance of the cells' true scores about a quasi-likelihood's.

        Noisy rewards can hide a pattern that is too faint to fit, but not too faint to matter.
        Repeats measure it, and the bound is `caution` standard errors above that measure.
        """
        if (model := self.model).dispersion is None or not caution:
            return 0.0
        if len((own := self.cells.take(self.cells.counts > 1)).rows) < 2:
            return 0.0
        posterior = (
            model.scores(own.rows, own.columns),
            model.score_variances(own.rows, own.columns),
        )
        residuals, precisions = model.working(own, *posterior)
        luck = own.squares / (own.counts * (own.counts - 1.0))
        excess = residuals**2 - luck / (model.slopes(*posterior) * model.scale) ** 2
        weights = precisions.astype(np.float64) ** 2 * (1 - 1 / own.counts)
        weights /= weights.sum()
        mean = weights @ excess
        bound = max(mean, 0) + caution * np.linalg.norm(weights * (excess - mean))
        return float(np.log1p(bound) if model.log_sign else bound)

    def lower_rewards(self, rows: Ints, columns: Ints, caution: float, misfit: float) -> Floats:
        """Return the mean rewards less `caution` posterior deviations, regardless of the bounds.

        `misfit` is the `hidden_misfit`, which adds to the posterior's variance.
        """
        model = self.model
        if not caution:
            return self._unbounded(rows, columns)
        if model.logistic:
            rates = click_rates(model, self.cells, rows, columns)
            logits = rates.logits - caution * np.sqrt(rates.variances)
            return model.center + model.scale * expit(logits)
        scores, variances = model.scores(rows, columns), model.score_variances(rows, columns)
        lower = model.lower_means(scores, variances + misfit, caution)
        # A cell with a mean of its own keeps its distance from the model, on the link's scale.
        own, fitted = self._unbounded(rows, columns), model.moments(scores, variances)[0]
        margins = fitted - lower
        if model.log_sign:
            margins *= (own - model.center) / (fitted - model.center)
        return own - margins

    def intervals(
        self, rows: Ints, columns: Ints, coverage: float, chances: Floats | None, method: str
    ) -> Floats:
        """Return rows of (low, high), as `RewardCompleter.predict_interval` describes them."""
        model = self.model
        if model.logistic:
            return click_rates(model, self.cells, rows, columns).intervals(coverage)
        rewards = self._unbounded(rows, columns)
        if method == "gaussian":
            widths = gaussian_widths(model, self.cells, rows, columns, coverage)
        elif self.calibration is None or self.selection is None:
            raise ValueError(
                "This completer was fitted with calibration_size=0, so it has no conformal "
                "intervals. Fit it again with calibration_size=0.25."
            )
        elif method == "split":
            widths = split_widths(self.calibration, len(rows), coverage)
        else:
            if chances is None:
                chances = self.selection.chances(model, rows, columns)
            variances = model.variance(rows, columns)
            noise = model.noise_variance * model.noise_scales(rewards, rows, columns)
            widths = weighted_widths(self.calibration, variances, noise, chances, coverage)
        ends = np.column_stack([rewards - widths, rewards + widths])
        return ends.clip(*self.bounds, out=ends, where=np.isfinite(ends))

    def gated(self, rows: Ints, columns: Ints) -> GatedRewards:
        """Blend each cell's completion with its own rewards."""
        if self.model.logistic:
            return click_rates(self.model, self.cells, rows, columns).gated(self.cells)
        priors = cell_priors(self.model, self.cells, self.weights, self.bounds, rows, columns)
        return learn_gate(self.model, self.cells, self.weights).blend(*priors)

    def with_own_means(self) -> "CompletedTable":
        """Under a quasi-likelihood, let each cell with repeats keep what they prove of its mean."""
        if self.model.dispersion is None:
            return self
        gate = learn_gate(self.model, self.cells, self.weights)
        own = self.cells.take(self.cells.counts > 1)
        fitted = self.model.predict(own.rows, own.columns)
        shares = 1 - gate.noise / (gate.noise + gate.misfits[0] * own.counts)
        # The other cells may fit, and so hide the misfit of one whose many rewards prove it. Its
        # gap is held against its own squares too, which a few lucky rewards cannot outgrow.
        gaps = (own.means - fitted) ** 2
        noise = gate.noise * self.model.noise_scales(fitted, own.rows, own.columns)
        proofs = own.counts * gaps / np.maximum(noise, own.squares / own.counts + gaps) / 2
        odds = proofs - 2 * np.log(len(self.cells.rows) + 1)
        shares = np.maximum(shares, np.where(odds > -SLIGHT, expit(odds), 0))
        own = own._replace(means=fitted + shares * (own.means - fitted))
        return self._replace(spikes=own.take(shares > 0))
