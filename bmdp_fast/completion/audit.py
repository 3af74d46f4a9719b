"""An audit of whether completion suits a set of observed rewards."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import clone

from bmdp_fast._kernels.types import Floats
from bmdp_fast._support.arguments import check_number
from bmdp_fast._support.notebook import Bundle, bundle
from bmdp_fast._support.seeds import Seed, as_generator, draw_seed
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.completion.completer import RewardCompleter
from bmdp_fast.completion.pairs import check_rewards, split_pairs
from bmdp_fast.completion.propensities.chances import fill_rate, logged_chances
from bmdp_fast.completion.propensities.weights import effective_sample_size, inverse_weights
from bmdp_fast.completion.solver.cells import cell_keys
from bmdp_fast.completion.solver.factors import RewardModel
from bmdp_fast.completion.uncertainty.intervals import missing_odds
from bmdp_fast.tables.ids import encode

ENERGY = 0.9  # The paper's share of the spectrum for an effective rank.
LEVELS = (np.arange(15) + 0.5) / 15  # The middles of the usual 15 bins of calibration.
TEST_SHARE = 0.2  # Small enough that the audited fit is much like the whole one.
FEWEST_CELLS = 25  # Five of them are held out.
LEAST_EXPLAINED = 0.1  # Below this, the error is within 5% of a constant's.


class RewardAudit(NamedTuple):
    """What `audit_rewards` found. Printing it gives a summary.

    Attributes
    ----------
    spectrum : ndarray
        The singular values of the completed table less its mean, outliers left out.
    effective_rank : int
        How many of them hold 90% of its energy.
    explained : float
        The share of the variance of held-out rewards that completion explains, weighted to stand
        for the unobserved cells and with outliers left out. It is zero if they do not vary.
    sparsity : float
        The share of observed cells that are outliers.
    fill : float
        The share of cells observed.
    overlap : float
        The least propensity of an observed cell, over `fill`. Uniform sampling gives about 1.
    effective_sample_size : float
        How many equally weighted cells the observed ones are worth under inverse weights.
    clipped : float
        The share of those weights that are clipped.
    coverage : float
        How often intervals at the nominal level covered held-out rewards, weighted as above. For
        clicks, whose rates are never seen, the intervals are randomised ones for a single click.
    calibration_error : float
        The mean gap between nominal and actual coverage, over 15 levels.
    calibration : DataFrame
        Those levels, in the columns nominal and covered.
    concerns : tuple of str
        Reasons to doubt completion here. Empty if there is none.
    """

    spectrum: Floats
    effective_rank: int
    explained: float
    sparsity: float
    fill: float
    overlap: float
    effective_sample_size: float
    clipped: float
    coverage: float
    calibration_error: float
    calibration: pd.DataFrame
    concerns: tuple[str, ...]

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        return bundle(str(self))

    def __str__(self) -> str:
        lines = [
            f"held-out variance explained  {self.explained:.1%}",
            f"coverage of the intervals    {self.coverage:.1%}",
            f"their calibration error      {self.calibration_error:.3f}",
            f"effective rank               {self.effective_rank}",
            f"cells observed               {self.fill:.1%}",
            f"cells that are outliers      {self.sparsity:.1%}",
            f"overlap (1 is uniform)       {self.overlap:.3g}",
            f"effective sample size        {self.effective_sample_size:,.0f}",
            f"weights clipped              {self.clipped:.1%}",
        ]
        return "\n".join([*lines, *(self.concerns or ["Completion suits these data."])])


def table_spectrum(model: RewardModel) -> Floats:
    """Return the singular values of a model's table less its mean, from its factors."""
    rows, columns = model.rows.means[:-1], model.columns.means[:-1]
    left = [rows, np.ones(len(rows))]
    right = [model.columns.regressors()[:-1], columns[:, -1]]
    if model.features is not None:
        left.append(model.features.left[:-1])
        right.append(model.features.right[:-1])
    tall, wide = np.column_stack(left), np.column_stack(right)
    wide[:, model.rank + 1] -= tall.mean(axis=0) @ wide.mean(axis=0)
    core = np.linalg.qr(tall).R @ np.linalg.qr(wide).R.T
    return np.linalg.svd(core, compute_uv=False) * model.scale


def energy_rank(spectrum: Floats) -> int:
    """Return how many singular values hold `ENERGY` of the sum of squares."""
    energy = np.cumsum(spectrum**2)
    return int(np.searchsorted(energy, ENERGY * energy[-1]) + 1) if energy[-1] > 0 else 0


@single_threaded()
def audit_rewards(
    X: Any,
    y: ArrayLike,
    *,
    propensity: ArrayLike | None = None,
    action_probability: ArrayLike | None = None,
    completer: RewardCompleter | None = None,
    coverage: float = 0.9,
    random_state: Seed = None,
) -> RewardAudit:
    """Measure whether completion suits these rewards, on a fifth of the cells held out.

    Parameters
    ----------
    X, y, propensity, action_probability
        As in `RewardCompleter.fit`.
    completer : RewardCompleter, optional
        The settings and features to audit. It is cloned, not changed.
    coverage : float in (0, 1)
        The nominal level whose actual coverage is reported.
    random_state : int, Generator, RandomState or None

    Returns
    -------
    RewardAudit
        Figures on structure, overlap and calibration, and ``concerns`` in words.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> cells = np.argwhere(rng.random((100, 40)) < 0.5)
    >>> audit = audit_rewards(cells, rng.normal(size=len(cells)), random_state=0)
    >>> audit.concerns[0].split(":")[0]
    'Completion explains little of the held-out rewards'
    """
    coverage = check_number("coverage", coverage, 0, 1, ends="()")
    if completer is not None and not isinstance(completer, RewardCompleter):
        raise TypeError(f"completer must be a RewardCompleter, got {type(completer).__name__}.")
    rng = as_generator(random_state)
    template = RewardCompleter() if completer is None else clone(completer)
    template.set_params(
        calibration_size=template.calibration_size or 0.25, random_state=draw_seed(rng)
    )
    contexts, actions = map(np.asarray, split_pairs(X))
    pairs = pd.DataFrame({"context": contexts, "action": actions})
    rewards = check_rewards(y, len(pairs))
    rows, columns = (encode(f"The {name}s of X", pairs[name])[1] for name in pairs)
    given = logged_chances(rows, columns, propensity, action_probability)
    whole = clone(template).fit(pairs, rewards, propensity=given)
    model, cells, selection = whole.table_.model, whole.table_.cells, whole.table_.selection
    assert selection is not None
    if len(cells.rows) < FEWEST_CELLS:
        raise ValueError(f"An audit needs {FEWEST_CELLS} observed cells, got {len(cells.rows)}.")

    _, first, owner = np.unique(cell_keys(rows, columns), return_index=True, return_inverse=True)
    chances = selection.chances(model, *cells[:2]) if given is None else given[first]
    held = rng.permutation(len(first)) < TEST_SHARE * len(first)
    train, test = ~held[owner], held[owner]
    partial = template.fit(
        pairs[train], rewards[train], propensity=None if given is None else given[train]
    )
    fill = fill_rate(cells)
    floor = whole.clip * fill
    odds = missing_odds(np.maximum(chances[held], floor))
    odds = odds if odds.any() else np.ones(len(odds))
    # Each held-out cell shares its weight among its rewards.
    asked, places = pairs.iloc[first[held]], (np.cumsum(held) - 1)[owner[test]]
    weights, predicted = (odds / np.bincount(places))[places], partial.predict(asked)[places]
    own_chances, covered = None if given is None else chances[held], []
    for level in [*LEVELS, coverage]:
        if partial.likelihood_ == "bernoulli":
            low, high = rewards[train].min(), rewards[train].max()
            inside = _click_coverage((rewards[test] - predicted) / (high - low or 1), level)
        else:
            ends = partial.predict_interval(asked, coverage=level, propensity=own_chances)[places]
            inside = (ends[:, 0] <= rewards[test]) & (rewards[test] <= ends[:, 1])
        covered.append(float(np.average(inside, weights=weights)))

    spectrum = table_spectrum(model)
    gains = _gains(rewards[test], predicted, weights, robust=model.robust)
    audit = RewardAudit(
        spectrum=spectrum,
        effective_rank=energy_rank(spectrum),
        explained=float(gains.sum()),
        sparsity=len(whole.outliers_.drop_duplicates(["context", "action"])) / len(first),
        fill=fill,
        overlap=float(chances.min() / fill),
        effective_sample_size=effective_sample_size(inverse_weights(chances, floor=floor)),
        clipped=float(np.mean(chances < floor)),
        coverage=covered[-1],
        calibration_error=float(np.abs(covered[:-1] - LEVELS).mean()),
        calibration=pd.DataFrame({"nominal": LEVELS, "covered": covered[:-1]}),
        concerns=(),
    )
    # Most of a click's variance is luck, which no model explains. So any clear gain will do.
    luck = 2 * float(np.bincount(places, gains).std()) * len(odds) ** 0.5
    least_explained = luck if model.logistic else LEAST_EXPLAINED
    # The calibration cells are a sample too, which doubles the variance.
    error = np.sqrt(2 * coverage * (1 - coverage) / effective_sample_size(odds))
    concerns = _concerns(audit, len(first), least_explained, coverage - 3 * error)
    return audit._replace(concerns=concerns)


def _click_coverage(errors: Floats, level: float) -> Floats:
    """Return the chance that each click or miss lies in the central `level` of its prediction.

    An outcome of predicted chance q takes up the stretch q at one end of the quantiles.
    """
    chances = np.maximum(1 - np.abs(errors), 1e-12)
    return (chances - (1 - level) / 2).clip(0, level) / chances


def _gains(rewards: Floats, predicted: Floats, weights: Floats, *, robust: bool) -> Floats:
    """Return each reward's part of the weighted R^2. Rewards that do not vary have none.

    If the model is `robust`, squares are capped and outliers left out.
    """
    errors, plain = (rewards - predicted) ** 2, (rewards - np.median(rewards)) ** 2
    cap = (robust and 9 * np.quantile(plain, 0.75)) or np.inf
    weights = weights * (np.minimum(plain, errors) < cap)
    if not weights.any() or not np.ptp(rewards[weights > 0]):
        return np.zeros(len(rewards))
    # The rival is the better of two constants, since the median is poor on skewed rewards.
    about_mean = (rewards - np.average(rewards, weights=weights)) ** 2
    plain = min(np.minimum(plain, cap), np.minimum(about_mean, cap), key=weights.dot)
    return weights * (plain - np.minimum(errors, cap)) / (weights @ plain)


def _concerns(
    audit: RewardAudit, n_cells: int, least_explained: float, least_coverage: float
) -> tuple[str, ...]:
    checks = {
        "Completion explains little of the held-out rewards: the table is not low-rank, or is too "
        "noisy or too thinly observed.": audit.explained <= least_explained,
        "Over a tenth of the cells are outliers: too many to set aside.": audit.sparsity > 0.1,
        "Overlap is poor: cells are observed very unevenly, so the rare kinds are less certain.": (
            audit.effective_sample_size < 0.3 * n_cells or audit.clipped > 0.05
        ),
        "Intervals cover held-out rewards less often than they should.": (
            audit.coverage < least_coverage
        ),
    }
    return tuple(concern for concern, holds in checks.items() if holds)
