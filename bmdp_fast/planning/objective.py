"""What a plan maximises: rewards, summed to a horizon or discounted, over the available actions."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from bmdp_fast._kernels.types import Array, Bools, Floats
from bmdp_fast._support.arguments import (
    as_pandas,
    check_codes,
    check_floats,
    check_integer,
    check_number,
    check_shape,
)
from bmdp_fast._support.frozen import read_only
from bmdp_fast.data.alignment import aligned
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.labelled import Labelled, terminals_of
from bmdp_fast.models.dynamics import Model, has_endings
from bmdp_fast.tables.ids import preview

MAX_DISCOUNT = 1 - 1e-9  # Beyond it, rounding decides between actions.
TERMINAL_DISCOUNT = 0.999  # Where only some episodes end, the whole return may be infinite.
MAX_LOG_HORIZON = 10_000  # A value from a log takes a pass over the log for each step.


def check_criterion(horizon: Any, discount: Any, *, ends: bool) -> tuple[int | None, float]:
    """Return the horizon, None if there is none, and the discount, 1 if there is none."""
    if horizon is not None:
        factor = 1.0 if discount is None else check_number("discount", discount, 0, 1)
        return check_integer("horizon", horizon), factor
    if discount is None:
        raise ValueError("Give horizon (a number of decisions), discount, or both.")
    factor = check_number("discount", discount, 0, 1)
    if factor > MAX_DISCOUNT and not ends:
        raise ValueError(
            f"Without a horizon or episodes that end, discount must be at most 1 - 1e-9, got "
            f"{discount}. Lower it, give horizon, or declare the terminal contexts."
        )
    return None, factor


def log_criterion(log: Episodes, horizon: Any, discount: Any) -> tuple[int | None, float]:
    """Check a criterion for a log. The default looks as far ahead as its episodes go."""
    ends = bool(len(log.terminal_contexts) or log.terminated.any())
    if horizon is None and discount is None:
        if log.terminated[log.lengths > 1].all():
            discount = 1.0
        else:
            discount = TERMINAL_DISCOUNT if ends else max(1 - len(log) / log.n_transitions, 0)
    horizon, discount = check_criterion(horizon, discount, ends=ends)
    if (horizon or 0) > MAX_LOG_HORIZON:
        raise ValueError(
            f"horizon={horizon:,} is past the limit of {MAX_LOG_HORIZON:,} for values from a log. "
            f"To look about that far ahead, pass discount={1 - 1 / (horizon or 1):.12g} instead."
        )
    return horizon, discount


def effective_discount(horizon: int | None, discount: float) -> float:
    """Return the discount that the arithmetic uses, which without a horizon is below 1."""
    return min(discount, MAX_DISCOUNT) if horizon is None else discount


def can_end(model: Model) -> bool:
    """Tell whether a model's episodes can end for good."""
    return has_endings(model) or bool(len(model.terminal_contexts))


class Objective:
    """Checked rewards, available actions, horizon and discount.

    Rewards that change with the step are converted and checked a step at a time, so a float32,
    broadcast or memory-mapped array is never copied whole.

    Attributes
    ----------
    discount : what the arithmetic uses. Without a horizon it is below 1, which makes the shorter
        of two equally good ways to an ending the better one.
    asked : the discount that was asked for.
    """

    def __init__(
        self, model: Model, rewards: Any, horizon: Any, discount: Any, available: Any = None
    ) -> None:
        self.horizon, self.asked = check_criterion(horizon, discount, ends=can_end(model))
        self.discount = effective_discount(self.horizon, self.asked)
        self.model, self.mask = model, check_available(model, available)
        array = _as_array(model, rewards)
        shape = model.n_contexts, model.n_actions
        if array.shape == shape[:1]:
            array = np.broadcast_to(array[:, None], shape)
        if self.horizon is None:
            check_shape("rewards", array, shape, meaning="[x, a]; [h, x, a] needs a horizon")
        else:
            check_shape(
                "rewards", array, shape, (self.horizon, *shape), meaning="[x, a] or [h, x, a]"
            )
        self.stationary, self._given = array.ndim == 2, array
        self._checked = self._check("rewards", array) if self.stationary else None

    def at(self, step: int = 0) -> tuple[Floats, Bools | None]:
        """Return one step's finite rewards [x, a], and its available actions unless all are."""
        return self._checked or self._check(f"rewards[{step}]", self._given[step])

    def rewards(self, step: int = 0) -> Floats:
        """Return the rewards [x, a] of one step. An unavailable action has 0."""
        return self.at(step)[0]

    def _check(self, name: str, values: Array) -> tuple[Floats, Bools | None]:
        available = self.mask
        if values.dtype.kind == "f" and (barred := values == -np.inf).any():
            available = ~barred if available is None else available & ~barred
            available = _with_a_choice(self.model, name, available)
        if available is not None:
            values = np.where(available & (values != -np.inf), values, 0)
        return read_only(np.ascontiguousarray(check_floats(name, values))), available


def check_available(model: Labelled, available: Any) -> Bools | None:
    """Return a mask [x, a] of the actions that may be taken, from an array or a frame."""
    if available is None:
        return None
    if isinstance(available := as_pandas(available, indexed=True), pd.DataFrame):
        available = aligned(model, "available", available).to_numpy(float)
    mask = check_codes("available", available, 2).astype(bool)
    shape = model.n_contexts, model.n_actions
    check_shape("available", mask, shape, meaning="a flag per context and action")
    return _with_a_choice(model, "available", mask)


def _with_a_choice(model: Labelled, name: str, available: Bools) -> Bools:
    available[terminals_of(model)] = True
    if (stuck := ~available.any(axis=1)).any():
        raise ValueError(
            f"{name} bars every action in the context {preview(model.context_ids[stuck])}. Allow "
            "one, or declare the context terminal."
        )
    return available


def _as_array(model: Model, rewards: Any) -> Array:
    if isinstance(rewards := as_pandas(rewards, indexed=True), pd.DataFrame | pd.Series):
        values = aligned(model, "rewards", rewards).to_numpy(float, copy=True, na_value=np.nan)
        values[terminals_of(model)] = 0
        return values
    if sp.issparse(rewards):
        shape = model.n_contexts, model.n_actions
        check_shape("rewards", rewards, shape, shape[:1], meaning="[x, a] or [x], if sparse")
        return rewards.toarray()
    if np.ma.is_masked(rewards):
        raise ValueError("rewards has masked entries. Fill them, as RewardCompleter does.")
    if isinstance(rewards, np.ndarray):
        return rewards
    try:
        return np.asarray(rewards, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"rewards must be an array of real numbers: {error}.") from None
