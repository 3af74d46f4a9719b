"""Which actions may be taken: by a table of contexts, or by the user's function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Bools
from bmdp_fast._support.arguments import as_pandas, check_codes, check_shape
from bmdp_fast.data.labelled import Labelled
from bmdp_fast.tables.ids import as_ids, is_text, lookup, preview

Function = Callable[[Any], Any]


class Mask(NamedTuple):
    """The `flags` [context, action] of the actions that are open, for some sorted `contexts`."""

    contexts: Array
    flags: Bools

    def __call__(self, contexts: Array) -> Bools:
        """Return the flags of some contexts. Nothing is barred in one that the table lacks."""
        if len(contexts) and is_text(contexts) != is_text(self.contexts):
            raise ValueError(
                f"The contexts {preview(contexts)} are not of the kind of those in available, "
                f"{preview(self.contexts)}, so there is no telling which actions they bar."
            )
        rows = lookup(self.contexts, "contexts", contexts)
        return self.flags[rows] | (rows < 0)[:, None]


def as_mask(available: Any, ids: Labelled) -> Mask:
    """Read an array by code, or a frame by id, whose contexts need not all be in the log."""
    if not isinstance(table := as_pandas(available, indexed=True), pd.DataFrame):
        return Mask(ids.context_ids, _flags(available, ids.n_contexts, ids.action_ids))
    contexts = as_ids("available.index", table.index)
    order = np.argsort(contexts)
    return Mask(contexts[order], _flags(table, len(table), ids.action_ids)[order])


def ask(function: Function, batch: Any, actions: Array) -> Bools:
    """Return the flags [row, action] that a user's function gives to a batch."""
    return _flags(as_pandas(function(batch)), len(batch), actions)


def with_a_choice(flags: Bools) -> Bools:
    """Return flags that leave some action open in every row, or raise."""
    if (stuck := ~flags.any(axis=1)).any():
        raise ValueError(f"available bars every action in row {np.argmax(stuck)} of the batch.")
    return flags


def _flags(answer: Any, n_rows: int, actions: Array) -> Bools:
    if isinstance(answer, pd.DataFrame):
        places = answer.columns.get_indexer(actions.tolist())
        if (places < 0).any():
            raise ValueError(
                f"available lacks a column for the action {preview(actions[places < 0])}."
            )
        answer = answer.iloc[:, places].to_numpy(float)
    flags = check_codes("available", answer, 2).astype(bool)
    meaning = "a flag per row and action, with the actions sorted"
    check_shape("available", flags, (n_rows, len(actions)), meaning=meaning)
    return flags
