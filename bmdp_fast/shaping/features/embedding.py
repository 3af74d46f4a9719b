"""From steps to a table of standardised features."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import clone
from sklearn.decomposition import PCA

from bmdp_fast._kernels.types import Array, Floats
from bmdp_fast._support.arguments import check_floats
from bmdp_fast._support.seeds import draw_seed
from bmdp_fast._support.threads import spans
from bmdp_fast.regression.design import LEAST_SCALE, Design
from bmdp_fast.shaping.features.steps import StepBatch

MOST_COLUMNS = 512  # Wider samples, such as images, are reduced to their principal components.
N_COMPONENTS = 64  # With what followed and the change, that is under 200 columns to regress on.
ROUNDING = 1e-9  # A component this much smaller than the first holds only rounding errors.
MOST_NUMBERS = 2**24  # Converted to floats at once, which takes 128 MB.

Reduction = Callable[[Array], Any]


def check_models(regressor: Any, encoder: Any) -> None:
    """Raise unless these can serve as the reward model and as the encoder. None is the default."""
    if regressor is not None and not _has(regressor, "fit", "predict"):
        raise TypeError(f"regressor must be an object with fit and predict, got {regressor!r}.")
    if encoder is not None and not (_has(encoder, "fit", "transform") or _has(encoder, "__call__")):
        raise TypeError(
            f"encoder must be a function, or an object with fit and transform; got {encoder!r}."
        )


def _has(model: Any, *methods: str) -> bool:
    return not isinstance(model, type) and all(hasattr(model, name) for name in methods)


def flat(samples: Array) -> Floats:
    """Return a row of floats per sample."""
    return samples.reshape(len(samples), -1).astype(np.float64)


@dataclass(frozen=True)
class Components:
    """The principal components of wide samples."""

    centre: Floats
    axes: Floats

    def __call__(self, samples: Array) -> Floats:
        return (flat(samples) - self.centre) @ self.axes


def _transform_flat(transformer: Any, samples: Array) -> Any:
    return transformer.transform(flat(samples))


def _fit_reduction(samples: Array, encoder: Any, rng: np.random.Generator) -> Reduction | None:
    """Return a function from samples to their features, which later training leaves as it is.

    None stands for the samples' own numbers.
    """
    if encoder is not None and not _has(encoder, "fit", "transform"):
        return copy.deepcopy(encoder)
    if encoder is None and samples[0].size <= MOST_COLUMNS:
        return None
    sample = flat(samples[:: 1 + samples.size // MOST_NUMBERS])
    with np.errstate(invalid="ignore", divide="ignore"):  # Constant samples have no variance.
        if encoder is not None:
            return partial(_transform_flat, clone(encoder, safe=False).fit(sample))
        size = min(N_COMPONENTS, len(sample))
        pca = PCA(size, svd_solver="randomized", random_state=draw_seed(rng)).fit(sample)
    # Once standardised, a component of mere rounding errors would look like any other.
    real = pca.singular_values_ > ROUNDING * pca.singular_values_[0]
    return Components(pca.mean_, np.ascontiguousarray(pca.components_.T * real))


def _reduce(reduction: Reduction | None, samples: Array) -> Floats:
    if reduction is None:
        return flat(samples)
    parts = []
    for start, stop in spans(len(samples), 1 + MOST_NUMBERS // samples[0].size):
        part = reduction(samples[start:stop])
        part = check_floats("The features", part.toarray() if hasattr(part, "toarray") else part)
        if part.shape[:1] != (stop - start,):
            raise ValueError(
                f"encoder must return a row per sample, got shape {part.shape} for "
                f"{stop - start} samples."
            )
        parts.append(part.reshape(len(part), -1))
    return np.concatenate(parts)


def _columns(steps: StepBatch, observe: Reduction | None, act: Reduction | None) -> list[Floats]:
    now = _reduce(observe, steps.observations)
    parts = [now, _reduce(act, steps.actions)]
    if steps.following is not None:
        then = _reduce(observe, steps.following)
        parts += [then, then - now]
    return parts if steps.ended is None else [*parts, flat(steps.ended)]


def _are_codes(samples: Array) -> bool:
    return samples.ndim == 1 and samples.dtype.kind in "iu"


class StepEmbedding(NamedTuple):
    """The standardised columns of the observation, the action and, if known, what followed.

    The design drops the columns that were constant. So a last column, which is zero on the fitted
    steps, grows with the number of those that have left their `constants`.
    """

    observations: Reduction | None
    actions: Reduction | None
    design: Design
    constants: Floats

    @classmethod
    def fit(
        cls, steps: StepBatch, encoder: Any, rng: np.random.Generator
    ) -> tuple[Self, tuple[int, int]]:
        """Return it, and how many columns it gives the observation and the action."""
        observe = _fit_reduction(steps.observations, encoder, rng)
        act = _fit_reduction(steps.actions, None, rng)
        parts = _columns(steps, observe, act)
        seen = encoder is None and _are_codes(steps.observations)
        coded = [seen, _are_codes(steps.actions), *[seen] * (len(parts) - 2)]
        owners = np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts])
        values = np.hstack(parts)
        design = Design.fit(values, np.take(coded, owners), max_levels=MOST_COLUMNS)
        widths = np.bincount(owners[design.sources], minlength=2).tolist()
        return cls(observe, act, design, values[0, design.dropped]), (widths[0], widths[1])

    def __call__(self, steps: StepBatch) -> Floats:
        values = np.hstack(_columns(steps, self.observations, self.actions))
        matrix = self.design.transform(values)
        moved = np.zeros(len(values))
        if len(self.constants):
            same = np.isclose(values[:, self.design.dropped], self.constants, atol=0)
            # Each counts as much as the rarest of indicators does.
            moved = np.sqrt(np.count_nonzero(~same, axis=1)) / LEAST_SCALE
        return np.column_stack([matrix, moved])
