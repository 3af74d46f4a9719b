"""Aligning matrices of contexts by next contexts on their labels."""

import warnings
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from bmdp_fast._kernels.types import Array
from bmdp_fast._support.arguments import as_array, as_pandas
from bmdp_fast.tables import ids as vocabulary
from bmdp_fast.tables.markers import TOTAL


def by_labels(matrices: Any, context_ids: Any, action_ids: Any) -> tuple[Any, Any, Any]:
    """Return matrices indexed by code and their ids, from frames and from a dict keyed by action.

    An empty or masked cell is zero. Matrices without labels keep their positions.
    """
    if isinstance(matrices, Mapping):
        action_ids, codes = vocabulary.encode("actions", list(matrices))
        matrices = [matrices[list(matrices)[at]] for at in np.argsort(codes)]
    if isinstance(matrices, list | tuple):
        matrices = [_filled(matrix) for matrix in matrices]
    matrices = _filled(matrices)
    frames = [matrices] if isinstance(matrices, pd.DataFrame) else matrices
    if not isinstance(frames, list | tuple) or not any(isinstance(f, pd.DataFrame) for f in frames):
        return matrices, context_ids, action_ids
    frames = [without_totals(pd.DataFrame(frame)) for frame in frames]
    if all(is_unlabelled(axis) for frame in frames for axis in frame.axes):
        return [np.nan_to_num(as_array(f, np.float64)) for f in frames], context_ids, action_ids
    axes = [_axes(frame) for frame in frames]
    if context_ids is None:
        known = (vocabulary.encode("labels", labels)[0] for pair in axes for labels in pair)
        context_ids = reduce(partial(vocabulary.union, "context"), known)
    ids, parts = vocabulary.check_vocabulary("context_ids", context_ids), []
    for frame, pair in zip(frames, axes, strict=True):
        rows, columns = (vocabulary.lookup_known(ids, "The matrix", labels) for labels in pair)
        cells = sp.coo_array(np.nan_to_num(as_array(frame, np.float64), posinf=np.inf))
        where = rows[cells.row], columns[cells.col]
        parts.append(sp.csr_array((cells.data, where), shape=(len(ids), len(ids))))
    return parts, ids, action_ids


def is_unlabelled(axis: pd.Index) -> bool:
    """Tell the numbers 0, 1, ... that pandas gives to rows or columns with no labels."""
    return isinstance(axis, pd.RangeIndex) and (axis.start, axis.step, axis.name) == (0, 1, None)


def _filled(matrix: Any) -> Any:
    return matrix.filled(0) if np.ma.isMaskedArray(matrix) else as_pandas(matrix, indexed=True)


def _axes(frame: pd.DataFrame) -> tuple[Array, Array]:
    """Return the row and column labels. A file's header is text even where its rows are numbers."""
    if not (frame.index.is_unique and frame.columns.is_unique):
        raise ValueError("The matrix has a label twice. Merge or rename its rows and columns.")
    rows, columns = (vocabulary.as_ids("The matrix's labels", list(axis)) for axis in frame.axes)
    if vocabulary.is_text(columns) and not vocabulary.is_text(rows):
        if all(label.removeprefix("-").isdecimal() for label in columns):
            return rows, columns.astype(np.int64)
        return rows.astype(str).astype(object), columns
    return rows, columns


def without_totals(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop, with a warning, a last row or column that is named as a total and is one."""
    for _ in range(2):
        label = str(frame.index[-1]) if len(frame) > 1 else ""
        if TOTAL.fullmatch(label.title()) or label.lower() == "all":  # As pandas.crosstab has it.
            cells = np.nan_to_num(as_array(frame, np.float64))
            if np.allclose(cells[:-1].sum(axis=0), cells[-1]):
                warnings.warn(f"The matrix's totals, {label!r}, are left out.", stacklevel=4)
                frame = frame.iloc[:-1]
        frame = frame.T
    return frame
