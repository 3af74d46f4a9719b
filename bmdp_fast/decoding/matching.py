"""Comparing labellings whose states may be numbered differently."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

from bmdp_fast._kernels.types import Ints
from bmdp_fast._support.arguments import check_shape
from bmdp_fast.tables.ids import as_ids, encode, is_text


def overlaps(rows: Ints, columns: Ints, shape: tuple[int, int]) -> Ints:
    """Count the contexts with each pair of labels."""
    cells = rows.astype(np.int64) * shape[1] + columns
    return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)


def misclassification_rate(true_labels: ArrayLike, labels: ArrayLike) -> float:
    """Return the share of contexts mislabelled, under the best matching of the states.

    Parameters
    ----------
    true_labels, labels : (n,) arrays of integers or text
        They may have different numbers of states. A negative entry of `labels` is always wrong.

    Examples
    --------
    >>> misclassification_rate([0, 0, 1, 1], [1, 1, 0, -1])
    0.25
    """
    true_ids, true = encode("true_labels", true_labels)
    found = as_ids("labels", labels)
    if true.ndim != 1 or not len(true):
        raise ValueError(f"true_labels must be a list of labels, got shape {true.shape}.")
    check_shape("labels", found, true.shape, meaning="as true_labels")
    known = np.ones(len(found), dtype=bool) if is_text(found) else found >= 0
    ids, codes = encode("labels", found[known])
    table = overlaps(true[known], codes, (len(true_ids), len(ids)))
    return float(1 - table[linear_sum_assignment(table, maximize=True)].sum() / len(true))
