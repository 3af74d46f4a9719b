"""Turning vector observations and continuous actions into codes.

An *encoder* is any callable that takes a batch of samples and returns one integer code each. A
fitted discretiser is one, and so is a function of the user's own.
"""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.cluster import KMeans
from sklearn.utils.validation import check_array, check_is_fitted

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.arguments import as_array, check_floats, check_integer
from bmdp_fast._support.seeds import Seed, as_generator, draw_seed
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.linalg.nearest import nearest_centres

Encoder = Callable[[Array], ArrayLike]


def encode_batch(name: str, encoder: Encoder | None, samples: Any) -> Array:
    """Return one code per sample. With no encoder, the samples must be codes already."""
    codes = as_array(samples if encoder is None else encoder(samples))
    whole = codes.dtype.kind in "iub" or (codes.dtype.kind == "f" and (codes % 1 == 0).all())
    if codes.size != len(samples) or not whole:
        found = f"{codes.dtype} of shape {codes.shape} for {len(samples)} samples"
        if encoder is None:
            raise ValueError(
                f"The {name}s are not integer codes: got {found}. Pass {name}_encoder, such as a "
                "fitted KMeansDiscretizer."
            )
        raise ValueError(f"{name}_encoder must return one integer a sample, got {found}.")
    return codes.reshape(-1).astype(np.int64)


def _table(samples: ArrayLike, width: int | None = None) -> Floats:
    """Return a row per sample."""
    array = check_floats("samples", samples)
    if not array.ndim or not array.size:
        raise ValueError(f"samples must be a batch with some samples, got shape {array.shape}.")
    table = array.reshape(len(array), -1)
    if width not in (None, table.shape[1]):
        raise ValueError(
            f"samples must have {width} numbers each, as in fit; got shape {array.shape}. "
            "Reshape your data to a row per sample, with a single sample in a list."
        )
    return table


def _validated(samples: Any) -> Array:
    """Refuse what scikit-learn's transformers do, in their words. It is too slow for each step."""
    array = samples if sp.issparse(samples) else as_array(samples)
    return check_array(array, ensure_2d=False, allow_nd=True, ensure_all_finite=False)


class _Discretizer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """What scikit-learn asks of a transformer, from the codes that a call gives."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []  # Codes are integers.
        return tags

    def transform(self, samples: ArrayLike) -> Ints:
        """Return the code of each sample, as a table with one column."""
        return self(_validated(samples))[:, None]

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the one column that `transform` returns, whatever the `input_features` are."""
        check_is_fitted(self)
        return np.array(["code"], dtype=object)


class KMeansDiscretizer(_Discretizer):
    """Code a sample by its nearest k-means centre, each dimension scaled to unit variance.

    Parameters
    ----------
    n_bins : int
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    centers_ : ndarray, shape (n_codes, n_dimensions)
    mean_, scale_ : ndarray, shape (n_dimensions,)
        What each dimension is standardised by.
    n_codes_ : int
        `n_bins`, or the number of distinct samples if that is less.

    Examples
    --------
    >>> encoder = KMeansDiscretizer(2, random_state=0).fit([[0, 0], [0, 1], [9, 9], [9, 8]])
    >>> codes = encoder([[1, 1], [0, 0], [8, 8]])
    >>> bool(codes[0] == codes[1] != codes[2])
    True
    """

    def __init__(self, n_bins: int = 64, *, random_state: Seed = None) -> None:
        self.n_bins = n_bins
        self.random_state = random_state

    def fit(self, samples: ArrayLike, y: None = None) -> Self:
        """Find the centres of a batch of samples."""
        distinct, counts = np.unique(_table(_validated(samples)), axis=0, return_counts=True)
        table = np.repeat(distinct, counts, axis=0)  # Sorted, so that their order has no effect.
        size = min(check_integer("n_bins", self.n_bins), len(distinct))
        deviations = table.std(axis=0)
        self.mean_, self.scale_ = table.mean(axis=0), np.where(deviations > 0, deviations, 1)
        with single_threaded():
            clusters = KMeans(size, random_state=draw_seed(as_generator(self.random_state)))
            clusters.fit((table - self.mean_) / self.scale_)
        self.centers_, self.n_codes_ = clusters.cluster_centers_ * self.scale_ + self.mean_, size
        return self

    @property
    def n_features_in_(self) -> int:
        """The numbers in one sample."""
        return len(self.mean_)

    def __call__(self, samples: ArrayLike) -> Ints:
        """Return the code of each sample in a batch."""
        if not hasattr(self, "centers_"):  # The full check takes longer than a small batch.
            check_is_fitted(self)
        table = (_table(samples, len(self.mean_)) - self.mean_) / self.scale_
        return nearest_centres(table, (self.centers_ - self.mean_) / self.scale_)[0]


class QuantileDiscretizer(_Discretizer):
    """Code a sample by its cell in a grid whose bins, along each dimension, are equally full.

    Parameters
    ----------
    n_bins : int
        Bins along each dimension. One with few distinct values may get fewer.

    Attributes
    ----------
    edges_ : ndarray, shape (n_dimensions, n_bins - 1)
        The inner edges, padded with infinity.
    n_codes_ : int

    Examples
    --------
    >>> QuantileDiscretizer(4).fit(np.arange(100.0))([-5, 30, 60, 500])
    array([0, 1, 2, 3])
    """

    def __init__(self, n_bins: int = 8) -> None:
        self.n_bins = n_bins

    def fit(self, samples: ArrayLike, y: None = None) -> Self:
        """Find the quantiles of a batch of samples."""
        table = _table(_validated(samples))
        n_bins = check_integer("n_bins", self.n_bins, at_least=2)
        edges = np.full((table.shape[1], n_bins - 1), np.inf)
        # KBinsDiscretizer finds the same edges, but on tied values it merges bins and warns.
        levels = np.linspace(0, 1, n_bins + 1)[1:-1]
        for row, column in zip(edges, table.T, strict=True):
            values = np.unique(column)
            if len(values) <= n_bins:
                inner = (values[:-1] + values[1:]) / 2
            else:
                inner = np.unique(np.quantile(column, levels, method="averaged_inverted_cdf"))
                # Where the least value fills whole bins, it gets one to itself.
                inner = np.unique(np.maximum(inner, values[:2].mean()))
            row[: len(inner)] = inner
        n_codes = math.prod((1 + np.isfinite(edges).sum(axis=1)).tolist())
        if n_codes >= 2**31:
            raise ValueError(
                f"{n_bins} bins along {table.shape[1]} dimensions make too many codes. "
                "Lower n_bins, or use KMeansDiscretizer."
            )
        self.edges_, self.n_codes_ = edges, n_codes
        return self

    @property
    def n_features_in_(self) -> int:
        """The numbers in one sample."""
        return len(self.edges_)

    def __call__(self, samples: ArrayLike) -> Ints:
        """Return the code of each sample in a batch."""
        if not hasattr(self, "edges_"):
            check_is_fitted(self)
        table = _table(samples, len(self.edges_))
        codes = np.zeros(len(table), dtype=np.int64)
        for edges, column in zip(self.edges_, table.T, strict=True):
            codes = codes * (1 + edges.searchsorted(np.inf)) + edges.searchsorted(column, "right")
        return codes
