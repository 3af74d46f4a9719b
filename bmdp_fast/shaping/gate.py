"""What `PAMC` asks of the part that holds its model: a table, or a regression on features."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import ArrayLike
from scipy.special import ndtri

from bmdp_fast._kernels.types import Array, Floats
from bmdp_fast.completion.uncertainty.gate import GatedRewards

Bonus = Callable[[Array, Array, Floats], ArrayLike]

COVERAGE = 0.9
HALF_WIDTH = float(ndtri((1 + COVERAGE) / 2))  # In deviations.


class Parameters(Protocol):
    """The settings of a `PAMC`. They are read at each use, since a user may change them."""

    rank: int | str
    gate: str
    threshold: float | Literal["auto"]
    bonus: float | Literal["rnd"] | Bonus
    weight_power: float
    half_life: float
    robust: bool | Literal["auto"]
    detect_drift: bool
    regressor: Any
    encoder: Any


class Answer(NamedTuple):
    """For some steps: the gated rewards, the noise of one reward, and the rewards in the cell."""

    gated: GatedRewards
    noise: Floats | float
    counts: Floats
