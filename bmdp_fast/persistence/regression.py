"""The stored fields of the supervised models.

Each record names its lengths apart from the object that holds it, so one object may hold several.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bmdp_fast.persistence.archive import Archive
from bmdp_fast.persistence.columns import DESIGN, Apart, Each
from bmdp_fast.persistence.fields import REAL, Field, Numbers, Record, Scalar, codes, counts, floats
from bmdp_fast.regression.blend import Bilinear, Blend, Bumps, Expanded, Quadratic
from bmdp_fast.regression.classifier import Classifier
from bmdp_fast.regression.linear import Linear, Logistic
from bmdp_fast.regression.trees import Trees


def _build_trees(_: Any, values: dict[str, Any]) -> Trees:
    """Check what the kernels trust: that every path leads down to a leaf, within the arrays."""
    trees = Trees(**values)
    links, later = np.append(trees.roots, trees.children), np.arange(len(trees.columns))[:, None]
    if (
        not len(trees.base)
        or ((links >= len(trees.columns)) | (links < -len(trees.values))).any()
        or ((trees.children >= 0) & (trees.children <= later)).any()
        or (np.diff(trees.spans, append=len(trees.members)) < 0).any()
    ):
        raise ValueError("the trees' links lead nowhere")
    return trees


def _build_classifier(_: Any, values: dict[str, Any]) -> Classifier:
    model = Classifier(**values)
    n_classes = len(model.shares)
    if (
        model.logistic.scores.coefficients.shape != (model.design.n_outputs, n_classes)
        or model.trees.n_columns != model.design.n_columns
        or len(model.trees.base) != (1 if n_classes == 2 else n_classes)
    ):
        raise ValueError("the classifier's parts do not fit one another")
    return model


TREES = Apart(
    Record(
        Trees,
        {
            "n_columns": Scalar(int, 1, size="columns"),
            "base": floats("outputs"),
            "roots": Numbers(np.int32, "trees"),
            "columns": codes("nodes", "columns"),
            "thresholds": floats("nodes", finite=False),
            "children": Numbers(np.int32, "nodes 2"),
            "missing_left": Numbers(np.bool_, "nodes"),
            "spans": counts("nodes+1"),
            "members": Numbers(np.bool_, "members"),
            "values": floats("leaves"),
        },
        _build_trees,
    )
)
LINEAR = Apart(
    Record(Linear, {"coefficients": floats("columns outputs"), "intercepts": floats("outputs")})
)
CLASSIFIER = Apart(
    Record(
        Classifier,
        {
            "shares": floats("classes", low=5e-324),
            "design": DESIGN,
            "logistic": Record(Logistic, {"scores": LINEAR, "stray": Scalar(float, 0, 1)}),
            "trees": TREES,
            "mixture": floats("3", low=0),
        },
        _build_classifier,
    )
)


@dataclass(frozen=True)
class _OneOf:
    """A value of one of several classes, stored under the name of its own."""

    fields: dict[str, Field]

    def dump(self, value: Any, archive: Archive, name: str) -> dict[str, Any]:
        if (kind := type(value).__name__) not in self.fields:
            raise TypeError(f"{name} is a {kind}, which is code, so save does not store it.")
        return {kind: self.fields[kind].dump(value, archive, name)}

    def load(self, stored: Any, archive: Archive, name: str) -> Any:
        [(kind, content)] = dict(stored).items()
        return self.fields[kind].load(content, archive, name)


_TERMS = _OneOf(
    {
        "Bilinear": Record(
            Bilinear, {"phi": floats("a b"), "psi": floats("c d"), "curved": Numbers(np.bool_, "e")}
        ),
        "Quadratic": Record(Quadratic, {"axes": floats("columns components")}),
        "Bumps": Record(Bumps, {"landmarks": floats("landmarks columns")}),
    }
)
_EXPANDED = Record(Expanded, {"terms": Apart(_TERMS), "linear": LINEAR})
BLEND = Apart(
    Record(
        Blend,
        {
            "mean": REAL,
            "bounds": floats("2"),
            "shares": floats("parts", low=0),
            "regressors": Each(_OneOf({"Expanded": _EXPANDED, "Trees": TREES})),
        },
    )
)
