"""Batches of steps whose observations and actions are vectors, and a memory of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.arguments import as_array, first_offender

NAMES = ("observations", "actions", "next_observations")


@dataclass(frozen=True)
class StepBatch:
    """Observations, actions and perhaps their outcomes, along a first axis."""

    observations: Array
    actions: Array
    following: Array | None = None
    ended: Array | None = None  # Whether the step ended its episode for good.

    @classmethod
    def checked(
        cls, observations: ArrayLike, actions: ArrayLike, following: ArrayLike | None = None
    ) -> "StepBatch":
        """Return the steps of a user's arrays, which keep their types so that images stay small."""
        given = (observations, actions) if following is None else (observations, actions, following)
        parts = [_check_batch(*pair) for pair in zip(NAMES, given, strict=False)]
        if len({len(part) for part in parts}) > 1 or parts[0].shape != parts[::2][-1].shape:
            found = ", ".join(f"{n} {part.shape}" for n, part in zip(NAMES, parts, strict=False))
            raise ValueError(
                f"Each step needs one of each along the first axis, got {found}. "
                "Put a single step in a list."
            )
        return cls(*parts)

    @classmethod
    def joined(cls, batches: "list[StepBatch]") -> "StepBatch":
        """Return a copy of several batches, end to end."""
        columns = zip(*(vars(batch).values() for batch in batches), strict=True)
        return cls(*(None if parts[0] is None else np.concatenate(parts) for parts in columns))  # type: ignore[arg-type]

    @property
    def parts(self) -> list[Array]:
        """The observations, the actions and any next observations."""
        return [
            self.observations,
            self.actions,
            *([] if self.following is None else [self.following]),
        ]

    @property
    def arrivals(self) -> Array:
        """The latest observation known of each step."""
        return self.observations if self.following is None else self.following

    @property
    def layout(self) -> dict[str, tuple[int, ...]]:
        """The shape of one step in each array."""
        return {name: part.shape[1:] for name, part in zip(NAMES, self.parts, strict=False)}

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, rows: Any) -> "StepBatch":
        return StepBatch(*(part if part is None else part[rows] for part in vars(self).values()))  # type: ignore[arg-type]


def _check_batch(name: str, values: ArrayLike) -> Array:
    array = as_array(values)
    if array.dtype.kind not in "biuf":
        try:
            array = as_array(values, np.float64)
        except (TypeError, ValueError):
            raise TypeError(f"{name} must be an array of numbers, got {array.dtype}.") from None
    if not array.ndim or 0 in array.shape[1:]:
        raise ValueError(
            f"{name} must be a batch of steps, got shape {array.shape}. "
            "Put a single step in a list."
        )
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        raise ValueError(f"{name} must be finite, but {first_offender(name, array, ~finite)}.")
    return array


@dataclass(frozen=True)
class StepMemory:
    """Steps in their order in time, with their rewards and the forecasts made of those."""

    steps: StepBatch
    times: Ints
    rewards: Floats
    predictions: Floats  # NaN before there was a model, and once they have shown a change.
    deviations: Floats  # Of the rewards from those.

    @classmethod
    def joined(cls, parts: "list[StepMemory]") -> "StepMemory":
        """Return several memories, end to end."""
        numbers = zip(*(part._numbers for part in parts), strict=True)
        return cls(StepBatch.joined([part.steps for part in parts]), *map(np.concatenate, numbers))

    @property
    def _numbers(self) -> tuple[Ints, Floats, Floats, Floats]:
        return self.times, self.rewards, self.predictions, self.deviations

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: Any) -> "StepMemory":
        return StepMemory(self.steps[rows], *(part[rows] for part in self._numbers))

    def thinned(self, cells: Ints, size: int) -> "StepMemory":
        """Return `size` steps, having dropped the oldest of the fullest cells.

        So a place that the policy has left is remembered. A step's own reward is not consulted,
        since choosing by it would bias the regression.
        """
        order = np.lexsort((-self.times, cells))
        ages = np.empty(len(self), dtype=np.intp)
        ages[order] = np.arange(len(self)) - np.searchsorted(cells[order], cells[order])
        return self[np.sort(np.lexsort((-self.times, ages))[:size])]
