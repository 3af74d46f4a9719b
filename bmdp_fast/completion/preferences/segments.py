"""Reading the items and the segments that preferences compare."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.arguments import as_array, as_pandas, check_floats, first_offender
from bmdp_fast.completion.pairs import split_pairs
from bmdp_fast.completion.solver.cells import cell_keys
from bmdp_fast.tables.ids import as_ids


class Segments(NamedTuple):
    """The ids of all the steps, one segment after another, and the length of each segment."""

    contexts: Array
    actions: Array
    lengths: Ints


def as_items(values: Any) -> Array | None:
    """Return a column of ids as an array, and None for anything else."""
    if isinstance(values := as_pandas(values), pd.DataFrame):
        values = values.iloc[:, 0] if values.shape[1] == 1 else ()
    if not isinstance(values, list | tuple) and np.ndim(values) != 1:
        return None
    first = next(iter(values), ())
    return None if pd.api.types.is_list_like(first) else as_ids("The items", values)


def read_segments(name: str, segments: Any) -> Segments:
    """Read an array [segment, step, 2], a list of segments of any lengths, or single cells.

    A column of ids holds items, which are the actions of the one context 0.
    """
    if (items := as_items(segments)) is not None:
        return Segments(np.zeros(len(items), np.int64), items, np.ones(len(items), np.int64))
    segments = as_pandas(segments)
    wrong = ValueError(
        f"{name} must be an array [segment, step, (context, action)], a list with an array "
        "[step, (context, action)] per segment, rows of (context, action), or item ids."
    )
    if isinstance(segments, pd.Series) or (
        np.ndim(segments) == 1 if hasattr(segments, "ndim") else 0
    ):
        segments = list(segments)
    lengths = None
    try:
        if isinstance(segments, list | tuple) and not all(map(_is_cell, segments)):
            parts = [_steps(part) for part in segments]
            lengths = np.array([len(part) for part in parts])
            mixed = len({part.dtype.kind for part in parts if len(part)}) > 1
            segments = np.concatenate([p for p in parts if len(p)], dtype=object if mixed else None)
        elif not isinstance(segments, list | tuple | pd.DataFrame):
            segments = as_array(segments)
            if segments.ndim == 3:
                lengths = np.full(len(segments), segments.shape[1])
                segments = segments.reshape(-1, segments.shape[2])
        contexts, actions = map(np.asarray, split_pairs(segments))
    except ValueError:
        raise wrong from None
    lengths = np.ones(len(contexts), dtype=np.int64) if lengths is None else lengths
    if not lengths.all():
        raise ValueError(f"{name}[{lengths.argmin()}] has no step. Leave that comparison out.")
    return Segments(contexts, actions, lengths)


def _is_cell(item: Any) -> bool:
    return isinstance(item, list | tuple | np.ndarray) and len(item) == 2 and np.isscalar(item[0])


def _steps(segment: Any) -> Array:
    if isinstance(segment, np.ndarray) and segment.shape[1:] == (2,):
        return segment
    columns = split_pairs([segment] if _is_cell(segment) else segment)
    return np.column_stack([np.asarray(column, dtype=object) for column in columns])


def read_pairs(first: Any, second: Any) -> Segments:
    """Return the first segments of all the pairs, followed by the second ones."""
    ones, others = read_segments("first", first), read_segments("second", second)
    if len(ones.lengths) != len(others.lengths):
        raise ValueError(
            f"first and second must pair up, but first has {len(ones.lengths)} segments and second "
            f"has {len(others.lengths)}."
        )
    return Segments(
        *(
            np.concatenate([one, other], dtype=None if one.dtype == other.dtype else object)
            for one, other in zip(ones, others, strict=True)
        )
    )


def check_preferred(preferred: Any, n_pairs: int) -> Floats:
    """Return the share of each comparison that its first segment won."""
    shares = check_floats("preferred", preferred)
    if shares.shape != (n_pairs,) or not n_pairs:
        raise ValueError(
            f"preferred must have one number for each of the {n_pairs} pairs, and at least one; "
            f"got shape {shares.shape}."
        )
    if (outside := (shares < 0) | (shares > 1)).any():
        raise ValueError(
            f"preferred must lie in [0, 1], but {first_offender('preferred', shares, outside)}. "
            "Give 1 where the first segment won, 0 where the second did, and 0.5 for a tie."
        )
    return shares


def count_steps(rows: Ints, columns: Ints, lengths: Ints) -> tuple[Ints, Ints, sp.csr_array]:
    """Return the distinct cells in row order, and their counts [segment, cell]."""
    codes, keys = pd.factorize(cell_keys(rows, columns), sort=True)
    starts = np.append(0, np.cumsum(lengths))
    counts = sp.csr_array((np.ones(len(codes)), codes, starts), shape=(len(lengths), len(keys)))
    counts.sum_duplicates()
    return (keys >> 32).astype(np.int32), (keys & 0xFFFFFFFF).astype(np.int32), counts


def differences(counts: sp.csr_array) -> sp.csr_array:
    """Return the counts of the first half of the segments less those of the second."""
    half = counts.shape[0] // 2
    return counts[:half] - counts[half:]
