"""Gradient-boosted trees, grown by LightGBM and kept as plain arrays.

Only growing needs LightGBM. A fitted model is stored without pickle, and predicts one row in
microseconds.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bmdp_fast._kernels.trees import Nodes, add_leaves, find_leaves
from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.threads import spans, stop_if_cancelled

PATIENCE = 5  # Rounds without a gain on the held-out rows, after which boosting stops.
BATCH = 2**15  # Rows per call of a kernel, so that Ctrl-C gets a turn.
SETTINGS = {
    "num_threads": 1,
    "verbosity": -1,
    "deterministic": True,
    "force_col_wise": True,
    "metric": "None",
    "bin_construct_sample_cnt": 10_000,  # Forty rows a bin. Sorting more took half of a fit.
    "lambda_l2": 1.0,  # One imaginary row in each leaf keeps a pure leaf's step finite.
}


class Trees(NamedTuple):
    """A sum of trees over rows as `Schema.encode` gives them: NaN is missing, categories are codes.

    A link is the number of a node, or the bitwise complement of the number of a leaf. Nodes link
    only to later ones.

    Attributes
    ----------
    n_columns : int
    base : the score of each output before any tree. The trees take the outputs in turn.
    roots : the link to the top of each tree.
    columns, thresholds, missing_left : a node sends a row left if its value in that column is at
        most the threshold, or is missing and flagged so.
    children : the links [node, 2] to the left and to the right.
    spans, members : a node that splits categories has ``members[spans[node] : spans[node + 1]]``,
        which tells by code whether a row goes left.
    values : what each leaf adds.
    """

    n_columns: int
    base: Floats
    roots: Ints
    columns: Ints
    thresholds: Floats
    children: Ints
    missing_left: Bools
    spans: Ints
    members: Bools
    values: Floats

    def predict(self, rows: Array) -> Floats:
        """Return the scores [row, output]: means, or for classes their logits."""
        sums = np.tile(self.base, (len(rows), 1))
        for start, stop in spans(len(rows), BATCH):
            batch = self._checked(rows[start:stop])
            add_leaves(batch, self.roots, self._nodes(), self.values, sums[start:stop])
        return sums

    def leaves(self, rows: Array) -> Ints:
        """Return the leaf [row, tree] that each row reaches, as an index into `values`."""
        leaves = np.empty((len(rows), len(self.roots)), np.int32)
        for start, stop in spans(len(rows), BATCH):
            batch = self._checked(rows[start:stop])
            find_leaves(batch, self.roots, self._nodes(), leaves[start:stop])
        return leaves

    def _nodes(self) -> Nodes:
        return (
            self.columns,
            self.thresholds,
            self.children,
            self.missing_left,
            self.spans,
            self.members,
        )

    def _checked(self, rows: Array) -> Floats:
        stop_if_cancelled()
        if rows.shape[1:] != (self.n_columns,):
            raise ValueError(f"Each row must have {self.n_columns} columns, got {rows.shape[1:]}.")
        return np.require(rows, np.float64, ["C", "W"])


def boost_means(
    rows: Array,
    targets: Floats,
    categorical: Bools | None = None,
    *,
    weights: Floats | None = None,
    held: Bools | None = None,
    n_rounds: int = 40,
    n_leaves: int = 12,
    rate: float = 0.2,
    min_leaf: int = 20,
    min_bin: int = 3,
    min_gain: float = 0.0,
) -> Trees:
    """Fit the mean of `targets`. The `held` rows are not fitted, and choose when to stop.

    A column is split only between bins of at least `min_bin` rows, and where that lowers the
    weighted sum of the squared errors by `min_gain`.
    """
    fitted = slice(None) if held is None else ~held
    centre = np.average(targets[fitted], weights=None if weights is None else weights[fitted])
    scale = np.std(targets) or 1.0  # LightGBM keeps its targets in single precision.
    settings = {"objective": "l2", "boost_from_average": False, "min_data_in_bin": min_bin}
    settings |= {"num_leaves": n_leaves, "learning_rate": rate, "min_data_in_leaf": min_leaf}
    settings |= {"min_gain_to_split": min_gain / scale**2}
    data = {"label": (targets - centre) / scale, "weight": weights}
    trees = _boost(rows, categorical, data, held, settings, n_rounds)
    return trees._replace(base=np.array([centre]), values=trees.values * scale)


def boost_classes(
    rows: Array,
    labels: Ints,
    logits: Floats,
    categorical: Bools | None = None,
    *,
    weights: Floats | None = None,
    held: Bools | None = None,
    n_rounds: int = 60,
    n_leaves: int = 12,
    rate: float = 0.25,
    min_leaf: int = 20,
) -> Trees:
    """Fit what to add to `logits`, [row, class] or [class], to predict the labels.

    With two classes there is one output, which is added to the second one's logit.
    """
    n_classes = logits.shape[-1]
    logits = np.broadcast_to(logits, (len(rows), n_classes))
    settings = {"num_leaves": n_leaves, "learning_rate": rate, "min_data_in_leaf": min_leaf}
    if n_classes == 2:
        settings |= {"objective": "binary"}  # type: ignore[dict-item]
        logits = logits[:, 1] - logits[:, 0]
    else:
        settings |= {"objective": "multiclass", "num_class": n_classes}  # type: ignore[dict-item]
    data = {"label": labels, "weight": weights, "init_score": logits}
    return _boost(rows, categorical, data, held, settings, n_rounds)


def _boost(
    rows: Array,
    categorical: Bools | None,
    data: dict[str, Any],
    held: Bools | None,
    settings: dict[str, Any],
    n_rounds: int,
) -> Trees:
    import lightgbm

    def dataset(part: Bools | slice, **options: Any) -> Any:
        given = {name: column[part] for name, column in data.items() if column is not None}
        return lightgbm.Dataset(rows[part], params=settings, **given, **options)

    rows = np.asarray(rows, np.float64)
    n_outputs, stops = settings.get("num_class", 1), held is not None and held.any()
    settings = SETTINGS | settings | ({"metric": settings["objective"]} if stops else {})
    codes = [] if categorical is None else np.flatnonzero(categorical).tolist()
    train = dataset(slice(None) if held is None else ~held, categorical_feature=codes)
    booster = lightgbm.Booster(settings, train)
    if held is not None and stops:
        booster.add_valid(dataset(held, reference=train, categorical_feature=codes), "held")
    least, kept = booster.eval_valid()[0][2] if stops else np.inf, 0
    for done in range(1, n_rounds + 1):
        stop_if_cancelled()
        if booster.update() or done > kept + PATIENCE:
            break
        if not stops or (loss := booster.eval_valid()[0][2]) < least:
            least, kept = loss if stops else least, done
    grown = booster.dump_model(kept)["tree_info"] if kept else []
    return _flatten([tree["tree_structure"] for tree in grown], rows.shape[1], n_outputs)


def _flatten(tops: list[dict[str, Any]], n_columns: int, n_outputs: int) -> Trees:
    """Turn LightGBM's nested description of trees into arrays."""
    nodes: list[dict[str, Any]] = []
    values: list[float] = []

    def link(part: dict[str, Any]) -> int:
        if "leaf_value" in part:
            values.append(part["leaf_value"])
            return -len(values)
        number = len(nodes)
        nodes.append(part)
        part["links"] = link(part["left_child"]), link(part["right_child"])
        return number

    roots = [link(top) for top in tops]
    members = [_members(node) for node in nodes]
    thresholds = [0 if len(own) else n["threshold"] for n, own in zip(nodes, members, strict=True)]
    return Trees(
        n_columns,
        np.zeros(n_outputs),
        np.array(roots, np.int32),
        np.array([node["split_feature"] for node in nodes], np.int32),
        np.array(thresholds, np.float64),
        np.array([node["links"] for node in nodes], np.int32).reshape(-1, 2),
        np.array([_missing_goes_left(node) for node in nodes], bool),
        np.cumsum([0, *map(len, members)], dtype=np.int64),
        np.concatenate([np.zeros(0, bool), *members]),
        np.array(values, np.float64),
    )


def _members(node: dict[str, Any]) -> Bools:
    if node["decision_type"] != "==":
        return np.zeros(0, bool)
    return np.bincount(np.array(str(node["threshold"]).split("||"), int)) > 0


def _missing_goes_left(node: dict[str, Any]) -> bool:
    """Follow what was learned or, where no value was missing, most of the rows."""
    if node["missing_type"] == "NaN":
        return bool(node["default_left"])
    left, right = node["left_child"], node["right_child"]
    return bool(_size(left) >= _size(right))


def _size(part: dict[str, Any]) -> int:
    return int(part["leaf_count" if "leaf_value" in part else "internal_count"])


def no_trees(n_columns: int) -> Trees:
    """Return the model that predicts zero."""
    return _flatten([], n_columns, 1)


def join_trees(parts: Sequence[Trees]) -> Trees:
    """Return the sum of some models of one output. Their trees and leaves stay in order."""
    nodes = np.cumsum([0, *(len(part.columns) for part in parts)], dtype=np.int32)
    leaves = np.cumsum([0, *(len(part.values) for part in parts)], dtype=np.int32)
    sizes = np.concatenate([np.diff(part.spans) for part in parts])

    def joined(name: str) -> Array:
        return np.concatenate([getattr(part, name) for part in parts])

    def linked(name: str) -> Ints:
        own = enumerate(getattr(part, name) for part in parts)
        return np.concatenate([np.where(to < 0, to - leaves[k], to + nodes[k]) for k, to in own])

    return Trees(
        parts[0].n_columns,
        joined("base").sum(keepdims=True),
        linked("roots"),
        joined("columns"),
        joined("thresholds"),
        linked("children"),
        joined("missing_left"),
        np.append(0, np.cumsum(sizes)),
        joined("members"),
        joined("values"),
    )
