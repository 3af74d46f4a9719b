"""The stored fields of the encoders, which turn observations into contexts."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from bmdp_fast.encoding import neural
from bmdp_fast.encoding.canonical import Embedding
from bmdp_fast.encoding.discretizers import KMeansDiscretizer, QuantileDiscretizer
from bmdp_fast.encoding.features import KernelFeatures, Scaling
from bmdp_fast.encoding.layers import LayeredEncoder
from bmdp_fast.encoding.temporal import TemporalEncoder
from bmdp_fast.persistence.columns import DESIGN, SCHEMA
from bmdp_fast.persistence.fields import (
    FLAG,
    POSITIVE,
    REAL,
    TEXT,
    Added,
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
from bmdp_fast.tables.schema import Column, Schema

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


def _scaling(width: str) -> Record:
    return Record(
        Scaling,
        {
            "mean": floats(width),
            "scale": floats(width, low=5e-324, finite=False),
            "basis": Maybe(_singles(f"{width} inputs")),
        },
    )


def _finish_temporal(encoder: Any) -> None:
    """Check the lengths that are sums or choices, which a shape cannot state."""
    if (names := vars(encoder).pop("_columns")) is not None:  # Format 2 held only their names.
        encoder._schema = Schema(Column(name, "number", "float64") for name in names.tolist())
    shape, width = encoder._standardised_shape, len(encoder._scaling.mean)
    widths = {encoder.n_features_in_}
    widths |= set() if encoder._schema is None else {len(encoder._schema.names)}
    widths |= set() if encoder._design is None else {encoder._design.n_columns}
    if len(widths) > 1 or math.prod(shape) != width:
        raise ValueError("the encoder's columns do not fit the shape of an observation")
    if encoder._network is not None:
        if len(encoder._network) != sum(map(math.prod, neural.layout(shape))):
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
        "_schema": Added(3, Maybe(SCHEMA)),
        "_design": Added(3, Maybe(DESIGN)),
        "_scaling": _scaling("standardised"),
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
    _finish_temporal,
    lambda encoder: SimpleNamespace(**vars(encoder), _columns=None),
)

LAYERED = Record(
    LayeredEncoder,
    {
        "observation_shape_": Shape("numbers"),
        "scaling": _scaling("numbers"),
        "centers": _singles("centres inputs"),
        "bounds": counts("layers+1"),
    },
)
