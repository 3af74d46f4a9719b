"""The stored fields of the encoders, which turn observations into contexts."""

import math
from typing import Any

import numpy as np

from bmdp_fast.encoding import neural
from bmdp_fast.encoding.canonical import Embedding
from bmdp_fast.encoding.discretizers import KMeansDiscretizer, QuantileDiscretizer
from bmdp_fast.encoding.features import KernelFeatures, Scaling
from bmdp_fast.encoding.layers import LayeredEncoder
from bmdp_fast.encoding.temporal import TemporalEncoder
from bmdp_fast.persistence.fields import (
    FLAG,
    POSITIVE,
    REAL,
    TEXT,
    Ids,
    Maybe,
    Numbers,
    Record,
    Scalar,
    Shape,
    counts,
    floats,
    frame,
)
from bmdp_fast.persistence.options import estimator_record

KMEANS_DISCRETIZER = estimator_record(
    KMeansDiscretizer,
    "n_bins random_state",
    {
        "n_codes_": Scalar(int, 1, size="codes"),
        "centers_": floats("codes width"),
        "mean_": floats("width"),
        "scale_": floats("width", low=5e-324),
    },
)

QUANTILE_DISCRETIZER = estimator_record(
    QuantileDiscretizer,
    "n_bins",
    {"n_codes_": Scalar(int, 1), "edges_": floats("width edges", finite=False)},
)


def _singles(shape: str) -> Numbers:
    return Numbers(np.float32, shape)


SCALING = Record(
    Scaling,
    {
        "mean": floats("numbers"),
        "scale": floats("numbers", low=5e-324, finite=False),
        "basis": Maybe(_singles("numbers inputs")),
    },
)


def _check_temporal(encoder: Any) -> None:
    """Check the lengths that are sums or choices, which a shape cannot state."""
    width = len(encoder._scaling.mean)
    if encoder._network is not None:
        if len(encoder._network) != sum(map(math.prod, neural.layout(encoder.observation_shape_))):
            raise ValueError("the network does not fit the shape of an observation")
        width = neural.OUTPUTS
    metric, landmarks = encoder._map
    if (encoder._scaling.basis is None and len(metric) != width) or (
        len(encoder._embedding.mean) != sum(landmarks.shape)
    ):
        raise ValueError("the encoder's maps do not fit one another")


TEMPORAL = estimator_record(
    TemporalEncoder,
    "n_codes features device progress random_state",
    {
        "n_codes_": Scalar(int, 1, size="centres"),
        "centers_": _singles("centres dimensions"),
        "observation_shape_": Shape("numbers"),
        "features_": TEXT,
        "explained_": REAL,
        "rounding_loss_": REAL,
        "has_structure_": FLAG,
        "selection_": frame(
            {
                "features": Ids("trials", vocabulary=False),
                "dimensions": counts("trials"),
                "score": floats("trials"),
            }
        ),
        "action_encoder_": Maybe(KMEANS_DISCRETIZER),
        "_columns": Maybe(Ids("numbers", vocabulary=False)),
        "_radius": POSITIVE,
        "_scaling": SCALING,
        "_network": Maybe(_singles("weights")),
        "_map": Record(
            KernelFeatures,
            {"metric": _singles("inputs points"), "landmarks": _singles("landmarks points")},
        ),
        "_embedding": Record(
            Embedding,
            {"mean": _singles("features"), "weights": _singles("features dimensions")},
        ),
    },
    _check_temporal,
)

LAYERED = Record(
    LayeredEncoder,
    {
        "observation_shape_": Shape("numbers"),
        "scaling": SCALING,
        "centers": _singles("centres inputs"),
        "bounds": counts("layers+1"),
    },
)
