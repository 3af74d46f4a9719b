"""The sparse term: observed rewards far from the model, and which of them are real."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast.completion.solver.cells import Cells, cell_keys
from bmdp_fast.completion.solver.factors import HUBER, OUTLIER, RewardModel

RARE = 1e-3  # The chance of seeing a pattern, or a gap, where there is none.
SKEW = 1.5  # The ratio of the two shoulders of the residuals, from which the noise is skewed.
LEAST_BIAS = 0.015  # In noise deviations: what Huber's loss may take from the longer shoulder.
GAP = 5.0  # Beside a long tail, rewards are corrupt only if they stray this many times as far.
TAIL = 30  # The rewards below a gap, whose spacing says how wide a gap may be.
MEMORISED = 0.9  # The leverage from which a cell's fit is just its own reward.
MOST_CORRUPT = 0.15  # The share beyond which large rewards are not sparse.


class Outliers(NamedTuple):
    """Positions among the cells, their residuals, and whether repeats bear them out."""

    positions: Ints
    residuals: Floats
    confirmed: Bools


def patterned_extremes(cells: Cells, targets: Floats) -> Ints:
    """Return the extreme cells that crowd one row or column too much for chance, with one sign.

    An action that alone pays is structure, although its rewards look like outliers at first.
    `targets` are the cells' means, centred and scaled.
    """
    extreme = np.flatnonzero(np.abs(targets) > OUTLIER)
    return extreme[_crowding((cells.rows, cells.columns), extreme, targets[extreme] > 0)]


def _crowding(sides: tuple[Ints, ...], extreme: Ints, positive: Bools) -> Bools:
    """Flag the `extreme` positions whose group, on any side, has too many of one sign."""
    patterned = np.zeros(len(extreme), dtype=bool)
    for codes in sides:
        sizes, own = np.bincount(codes), codes[extreme]
        totals = np.bincount(own, minlength=len(sizes))[own]
        ups = np.bincount(own[positive], minlength=len(sizes))[own]
        alike = np.where(positive, ups, totals - ups)
        crowded = np.flatnonzero(alike >= np.maximum(3, 0.9 * totals))
        chance = bdtrc(alike[crowded] - 1, sizes[own[crowded]], len(extreme) / len(codes))
        patterned[crowded[chance < RARE / len(sizes)]] = True
    return patterned


def has_long_tail(surprises: Floats) -> bool:
    """Tell whether the residuals of a robust fit are skewed, so that it has missed the mean."""
    far = np.abs(surprises) > OUTLIER
    # Corruptions lie far out, and leave the shoulders alone. A long tail passes through one.
    shoulders = surprises[(np.abs(surprises) > HUBER) & ~far]
    longer = max(np.count_nonzero(shoulders > 0), np.count_nonzero(shoulders < 0))
    lopsided = bdtrc(longer - 1, len(shoulders), SKEW / (1 + SKEW)) < RARE**0.5
    bias = abs(np.sum(shoulders - HUBER * np.sign(shoulders))) / len(surprises)
    many = abs(np.sign(surprises[far]).sum()) > MOST_CORRUPT * len(surprises)
    return bool((lopsided and bias > LEAST_BIAS) or many)


def sort_extremes(
    model: RewardModel, rewards: Cells, surprises: Floats, *, long_tail: bool
) -> tuple[bool, Bools]:
    """Tell whether some large rewards follow an action, a context or a cell. Flag the corrupt ones.

    `model` is a robust fit, which has set all of them aside. In a `long_tail` they are corrupt only
    beyond a gap.
    """
    far = np.abs(surprises) > OUTLIER
    if long_tail:
        # A gross reward drags the fit of its cell along, so the rewards themselves speak first.
        far = _beyond_a_gap(np.abs(rewards.means - np.median(rewards.means)))
        far = far if far.any() else _beyond_a_gap(np.abs(surprises))
    real = _patterned(rewards, np.flatnonzero(far), surprises)
    if not long_tail:
        real[_memorised(model, rewards)] = True
    return bool(real.any()), far & ~real


def _memorised(model: RewardModel, rewards: Cells) -> Ints:
    """Return the patterned extremes, if the model fits most of them only by having seen them."""
    positions = patterned_extremes(rewards, model.standardised(rewards.means))
    own = rewards.take(positions)
    leverages = model.variance(own.rows, own.columns) / model.noise_variance
    return positions if len(positions) and np.median(leverages) > MEMORISED else positions[:0]


def _patterned(rewards: Cells, extreme: Ints, surprises: Floats) -> Bools:
    """Flag those of the `extreme` rewards that follow a row, a column or a cell."""
    real = np.zeros(len(surprises), dtype=bool)
    if not len(extreme):
        return real
    cells = pd.factorize(cell_keys(rewards.rows, rewards.columns))[0]
    # A cell whose rewards are all extreme is one event, which the sparse term keeps as a spike.
    sizes, own = np.bincount(cells), cells[extreme]
    whole = (np.bincount(own)[own] == sizes[own]) & (sizes[own] > 1)
    extreme = extreme[~whole]
    positive, sides = surprises[extreme] > 0, (rewards.rows, rewards.columns, cells)
    real[extreme] = _crowding(sides, extreme, positive)
    rest, positive = extreme[~real[extreme]], positive[~real[extreme]]
    # Payouts may be spread over too many groups for any one to stand out. Then all are kept.
    if len(rest) and max(positive.mean(), 1 - positive.mean()) >= 0.9:
        real[rest] = any(_overdispersed(codes, rest) for codes in sides)
    if real.any():
        # Others of the same size are the same payout, in groups with too few to stand out.
        low, high = np.quantile(surprises[real], [0.05, 0.95])
        real[rest] |= (low * high > 0) & (low <= surprises[rest]) & (surprises[rest] <= high)
        real[np.isin(cells, own[whole])] = True
    return real


def _overdispersed(codes: Ints, extreme: Ints) -> bool:
    """Tell whether `extreme` positions share a group far more often than scattered ones would."""
    sizes = np.bincount(codes).astype(np.float64)
    counts, rate = np.bincount(codes[extreme], minlength=len(sizes)), len(extreme) / len(codes)
    pairs = (counts - rate * sizes) ** 2 - counts * (1 - 2 * rate) - rate**2 * sizes
    # One more keeps a few chance pairs, where almost none are expected, from being proof.
    return bool(pairs.sum() > 2 * OUTLIER * (np.sqrt(rate**2 * sizes @ (sizes - 1) / 2) + 1))


def _beyond_a_gap(sizes: Floats) -> Bools:
    """Flag the largest sizes, if a gap parts them from the rest that its own tail cannot explain.

    In a power tail, k times the k-th gap between logarithms, from the top, is exponential.
    """
    ordered = np.sort(sizes[sizes > 0])[::-1]
    gaps = -np.diff(np.log(ordered))
    scaled = gaps * np.arange(1, len(gaps) + 1)
    for at in np.flatnonzero(gaps[: int(MOST_CORRUPT * len(gaps)) + 1] > np.log(GAP))[::-1]:
        below = gaps[at + 1 : at + 1 + TAIL]
        usual = below @ np.arange(1, len(below) + 1) / TAIL
        if len(below) == TAIL and scaled[at] > -np.log(RARE) * usual:
            return sizes >= ordered[at]
    return np.zeros(len(sizes), dtype=bool)


def find_outliers(model: RewardModel, cells: Cells) -> Outliers:
    """Return the cells whose mean is `OUTLIER` noise deviations or more from the model."""
    far = np.abs(model.surprises(cells)) > OUTLIER if model.robust else np.zeros(0, dtype=bool)
    positions = np.flatnonzero(far)
    own = cells.take(positions)
    residuals = own.means - model.predict(own.rows, own.columns)
    # One wild reward among several moves the mean by exactly one standard error.
    errors = np.sqrt(own.squares / (own.counts * np.maximum(own.counts - 1.0, 1)))
    return Outliers(positions, residuals, (own.counts > 1) & (np.abs(residuals) > 3 * errors))


def list_outliers(
    model: RewardModel,
    cells: Cells,
    outliers: Outliers,
    wild: tuple[Ints, Ints, Floats],
    context_ids: Array,
    action_ids: Array,
) -> pd.DataFrame:
    """List the outlying cells, and the `wild` rewards that their cell's repeats outvoted."""
    own, (rows, columns, rewards) = cells.take(outliers.positions), wild
    return pd.DataFrame(
        {
            "context": context_ids[np.append(own.rows, rows)],
            "action": action_ids[np.append(own.columns, columns)],
            "reward": np.append(own.means, rewards),
            "residual": np.append(outliers.residuals, rewards - model.predict(rows, columns)),
            "count": np.append(own.counts, np.ones_like(rows)),
            "confirmed": np.append(outliers.confirmed, np.zeros(len(rows), dtype=bool)),
        }
    )
