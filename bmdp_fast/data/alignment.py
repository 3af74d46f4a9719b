"""Matching a log, or a labelled table, to the ids of a model."""

from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Ints
from bmdp_fast.data.counts import TransitionCounts, entries_of
from bmdp_fast.data.labelled import Labelled, terminals_of
from bmdp_fast.tables.ids import as_ids, lookup, preview


def recode(
    model: Labelled, name: str, log: Labelled, sources: Ints, actions: Ints, targets: Ints
) -> tuple[Ints, Ints, Ints]:
    """Return transitions of `log` in the codes of `model`, with -1 for an id that it lacks."""
    codes = []
    for kind in ("context_ids", "action_ids"):
        ours, theirs = getattr(model, kind), getattr(log, kind)
        codes.append(lookup(ours, name, theirs))
        if (codes[-1] < 0).all():
            raise ValueError(
                f"{name} has no transition between the known contexts, since the two share no "
                f"{kind}: "
                f"{preview(theirs)} against {preview(ours)}."
            )
    return codes[0][sources], codes[1][actions], codes[0][targets]


def known_entries(
    model: Labelled, name: str, counts: TransitionCounts
) -> tuple[Ints, Ints, Ints, Ints]:
    """Return the entries of `counts` in the model's codes, without those it has no code for."""
    sources, actions, targets, weights = entries_of(counts)
    if counts is not model:
        sources, actions, targets = recode(model, name, counts, sources, actions, targets)
    known = (sources >= 0) & (actions >= 0) & (targets >= 0)
    return sources[known], actions[known], targets[known], weights[known]


def aligned(model: Labelled, name: str, table: Any) -> Any:
    """Return a Series by context, or a frame by context and action, in the model's order.

    Ids that the model lacks are dropped. No decision is taken in a terminal context, so it needs
    no row, and gets that of another context.
    """
    terminal = terminals_of(model)
    table = table.iloc[_positions(f"{name}.index", table.index, model.context_ids, terminal)]
    if isinstance(table, pd.Series):
        return table
    return table.iloc[:, _positions(f"{name}.columns", table.columns, model.action_ids, [])]


def _positions(name: str, labels: pd.Index, ids: Array, optional: Any) -> Ints:
    kind = "context" if name.endswith("index") else "action"
    given = as_ids(name, labels)
    if not labels.is_unique:
        raise ValueError(
            f"{name} repeats an id, {preview(given[labels.duplicated()])}. Give each id once."
        )
    codes = lookup(ids, name, given)
    positions = np.full(len(ids), -1)
    positions[codes[codes >= 0]] = np.flatnonzero(codes >= 0)
    positions[optional] = np.delete(positions, optional).max(initial=0)
    if (positions < 0).any():
        raise ValueError(
            f"{name} lacks the {kind} {preview(ids[positions < 0])}, and must have each id once. "
            "A Series or a frame has a row per context id, and a frame of numbers has a column "
            "per action id."
        )
    return positions
