"""From steps to a table of standardised features."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.decomposition import PCA

from bmdp_fast._kernels.types import Array, Floats
from bmdp_fast._support.arguments import check_floats
from bmdp_fast._support.seeds import draw_seed
from bmdp_fast._support.threads import spans
from bmdp_fast.shaping.features.steps import StepBatch

MOST_COLUMNS = 512  # Wider samples, such as images, are reduced to their principal components.
N_COMPONENTS, ROUNDING = 64, 1e-9
MOST_NUMBERS = 2**24  # Converted to floats at once.
FARTHEST = 1e6  # Deviations. Squares of more could overflow.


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


def _indicators(values: Array, codes: Array) -> Array:
    return codes[:, None] == values


def _transform_flat(transformer: Any, samples: Array) -> Any:
    return transformer.transform(flat(samples))


def _embedding(samples: Array, encoder: Any, rng: np.random.Generator) -> Callable[[Array], Any]:
    """Return a function from samples to their features, which later training leaves as it is."""
    width = samples[0].size
    if encoder is None and samples.ndim == 1 and samples.dtype.kind in "iu":
        values, counts = np.unique(samples, return_counts=True)
        return partial(_indicators, values[np.argsort(-counts, kind="stable")[:MOST_COLUMNS]])
    if encoder is not None and not _has(encoder, "fit", "transform"):
        return copy.deepcopy(encoder)
    if encoder is None and width <= MOST_COLUMNS:
        return flat
    sample = flat(samples[:: 1 + samples.size // MOST_NUMBERS])
    with np.errstate(invalid="ignore", divide="ignore"):  # Constant samples have no variance.
        if encoder is not None:
            return partial(_transform_flat, clone(encoder, safe=False).fit(sample))
        size = min(N_COMPONENTS, len(sample))
        pca = PCA(size, svd_solver="randomized", random_state=draw_seed(rng)).fit(sample)
    # Once standardised, a component of mere rounding errors would look like any other.
    pca.components_[pca.singular_values_ <= ROUNDING * pca.singular_values_[0]] = 0
    return partial(_transform_flat, pca)


def _embed(embedding: Callable[[Array], Any], samples: Array) -> Floats:
    parts = []
    for start, stop in spans(len(samples), 1 + MOST_NUMBERS // samples[0].size):
        part = embedding(samples[start:stop])
        part = check_floats("The features", part.toarray() if hasattr(part, "toarray") else part)
        if part.shape[:1] != (stop - start,):
            raise ValueError(
                f"encoder must return a row per sample, got shape {part.shape} for "
                f"{stop - start} samples."
            )
        parts.append(part.reshape(len(part), -1))
    return np.concatenate(parts)


class StepEmbedding:
    """The columns of the observation, the action and, if known, what followed.

    Attributes
    ----------
    widths : tuple
        The numbers of columns of the observation and of the action.
    """

    def __init__(self, steps: StepBatch, encoder: Any, rng: np.random.Generator) -> None:
        self._observations = _embedding(steps.observations, encoder, rng)
        self._actions = _embedding(steps.actions, None, rng)
        parts = self._parts(steps)
        self.widths, table = (parts[0].shape[1], parts[1].shape[1]), np.hstack(parts)
        self._centres, ranges = table.mean(axis=0), np.ptp(table, axis=0)
        # By its deviation alone, a column that is rarely on would outweigh all the others.
        scales = np.maximum(table.std(axis=0), ranges / 10)
        self._scales = np.where(ranges > 0, scales, 1)

    def _parts(self, steps: StepBatch) -> list[Floats]:
        now = _embed(self._observations, steps.observations)
        parts = [now, _embed(self._actions, steps.actions)]
        if steps.following is not None:
            then = _embed(self._observations, steps.following)
            parts += [then, then - now]
        return parts if steps.ended is None else [*parts, flat(steps.ended)]

    def __call__(self, steps: StepBatch) -> Floats:
        table = (np.hstack(self._parts(steps)) - self._centres) / self._scales
        return table.clip(-FARTHEST, FARTHEST, out=table)
