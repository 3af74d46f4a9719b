"""The gate, which chooses among a learner's estimates, and what `PAMC` asks of a learner."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri

from bmdp_fast._kernels.types import Array, Floats
from bmdp_fast.completion.uncertainty.gate import GatedRewards
from bmdp_fast.shaping.ledger import Ledger

Bonus = Callable[[Array, Array, Floats], ArrayLike]
Batch = TypeVar("Batch")

GATES = ("blend", "threshold", "none")
COVERAGE = 0.9  # The paper's, for its threshold and for the intervals in the history.
HALF_WIDTH = float(ndtri((1 + COVERAGE) / 2))  # In deviations.


class Estimates(NamedTuple):
    """What a learner knows of the mean rewards of some steps."""

    blended: GatedRewards  # The posterior, given both the model and the cell's own rewards.
    modelled: Floats  # The model's prediction.
    modelled_std: Floats  # The posterior deviation, if the model is taken to be right.
    averages: Floats  # Of the cell's own rewards.
    counts: Floats  # Of those.
    noise: Floats | float  # The variance of one reward about its mean.

    @classmethod
    def without_model(cls, averages: Floats, counts: Floats) -> "Estimates":
        """Return the estimates of a learner that has not been fitted."""
        unknown = np.full(len(counts), np.inf)
        blended = GatedRewards(averages, unknown, unknown > 0)
        return cls(blended, averages, unknown, averages, counts, 0.0)


def apply_gate(estimates: Estimates, gate: str, threshold: float) -> GatedRewards:
    """Return the rewards that one of the `GATES` gives, and where it abstains."""
    rewards, std, _ = estimates.blended
    if gate == "none":  # It abstains only while there is no model.
        return GatedRewards(estimates.modelled, estimates.modelled_std, np.isinf(std))
    if gate == "threshold":
        abstained = HALF_WIDTH * std > threshold
        return GatedRewards(np.where(abstained, estimates.averages, rewards), std, abstained)
    return estimates.blended


def automatic_threshold(standard_errors: Floats) -> float:
    """Return the paper's threshold: z(0.9) times the 90th percentile of the cells' errors."""
    return float(ndtri(COVERAGE) * np.quantile(standard_errors, COVERAGE))


class Parameters(Protocol):
    """The settings of a `PAMC`. They are read at each use, since a user may change them."""

    rank: int | str
    bonus: float | Literal["rnd"] | Bonus
    weight_power: float
    half_life: float
    robust: bool | Literal["auto"]
    detect_drift: bool
    regressor: Any
    encoder: Any


class Learner(Protocol[Batch]):
    """The part of a `PAMC` that holds its model. It has its own form of a batch of steps."""

    ledger: Ledger

    @property
    def diagnostics(self) -> tuple[str, ...]:
        """The columns of the history that only this kind of learner fills."""

    @property
    def smooths(self) -> bool:
        """Whether it pools steps that differ, so that an estimate can hide a rare reward."""

    @property
    def spread(self) -> float | None:
        """The deviation of the mean rewards, or None while there is no model."""

    def steps(
        self, contexts: ArrayLike, actions: ArrayLike, following: ArrayLike | None
    ) -> tuple[Batch, tuple[int, ...]]:
        """Return checked steps, and the shape of an answer for them."""

    def sides(self, steps: Batch) -> tuple[Array, Array]:
        """Return the contexts and the actions of steps."""

    def propensities(self, given: ArrayLike) -> Floats:
        """Return a user's chances of observing the cells, checked."""

    def record(
        self, steps: Batch, rewards: Floats, expected: Estimates | None, parameters: Parameters
    ) -> None:
        """Add steps, and what a model `expected` of those that reveal a reward."""

    def refit(
        self, parameters: Parameters, rng: np.random.Generator, propensities: Floats | None
    ) -> tuple[dict[str, float], Floats]:
        """Bring the model up to date. Return entries for the history, and the cells' errors."""

    def forget(self) -> None:
        """Discard the rewards and the model."""

    def estimate(self, steps: Batch) -> Estimates:
        """Return what is known of some steps."""

    def novelty(self, steps: Batch, counts: Floats, parameters: Parameters) -> Floats:
        """Return a number that falls from one as steps grow familiar."""

    def visited(self) -> tuple[Batch, Floats]:
        """Return steps that stand for the recent ones, and their shares."""
