"""Turning arrays and ragged lists, with a row per episode, into the flat fields of `Episodes`."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Bools, Ints
from bmdp_fast._support.arguments import (
    as_array,
    as_pandas,
    check_codes,
    check_floats,
    check_integer,
    check_shape,
)
from bmdp_fast.tables import ids as vocabulary
from bmdp_fast.tables.markers import Markers
from bmdp_fast.tables.table import spread


def episode_fields(
    contexts: Any,
    steps: dict[str, Any],
    n_contexts: int | None,
    n_actions: int | None,
    terminated: Any,
    markers: Markers,
) -> dict[str, Any]:
    """Return the fields of `Episodes.from_arrays`. `steps` has the per-transition arguments."""
    contexts, steps = _without_padding(contexts, steps)
    contexts, lengths = flatten("contexts", contexts)
    if not lengths.all():
        raise ValueError(f"Episode {np.argmin(lengths)} has no context. Leave it out.")
    flags = None if terminated is None else check_flags(terminated, len(lengths))
    given = {name: flatten(name, values) for name, values in steps.items() if values is not None}
    n_steps = count_steps(lengths, {name: sizes for name, (_, sizes) in given.items()}, flags)
    ended = (n_steps == lengths) if flags is None else flags
    columns = {name: values for name, (values, _) in given.items()}
    if "rewards" in columns and markers.values("reward"):
        rewards = columns["rewards"]
        columns["rewards"] = np.where(markers.flag("reward", rewards), np.nan, rewards)
    if markers.values("context") or markers.values("action"):
        cut = _cut_at_markers(contexts.ravel(), columns, lengths, n_steps, markers)
        contexts, lengths, n_steps = contexts.ravel()[cut.rows], cut.lengths, cut.n_steps
        columns = {name: values.ravel()[cut.steps] for name, values in columns.items()}
        ended = ended[cut.parents] & cut.last
    context_ids, contexts = _encode("contexts", contexts, n_contexts)
    fields: dict[str, Any] = {"terminated": ended}
    for name, values in columns.items():
        if name == "actions":
            fields["action_ids"], codes = _encode(name, values, n_actions)
            fields[name] = codes.ravel()
        else:
            fields[name] = check_floats(name, values, allow_nan=True).flatten()
    if "rewards" in fields:
        markers.check_amounts("reward", fields["rewards"])
    if "actions" not in given and n_actions not in (None, 1):
        raise ValueError(f"n_actions is {n_actions}, but no actions were given.")
    fields |= {
        "contexts": contexts,
        "context_ids": context_ids,
        "offsets": np.concatenate([[0], np.cumsum(lengths)]),
    }
    if (unclosed := n_steps == lengths).any():
        fields |= close_episodes(contexts.ravel(), fields["offsets"], context_ids, unclosed)
    return fields


class _Pieces(NamedTuple):
    """The contexts (`rows`) and the `steps` that are kept, and the pieces of episodes they form."""

    rows: Bools
    steps: Bools
    lengths: Ints
    n_steps: Ints
    parents: Ints
    last: Bools


def _cut_at_markers(
    contexts: Array, columns: dict[str, Array], lengths: Ints, n_steps: Ints, markers: Markers
) -> _Pieces:
    """Leave out the marked contexts, and every step that has one or has a marked action."""
    owners, steps = spread(lengths)
    acts = steps < n_steps[owners]
    present, usable = ~markers.flag("context", contexts), acts.copy()
    if not present.any():
        raise ValueError("Every context is one of the values in missing.")
    if "actions" in columns:
        usable[acts] = ~markers.flag("action", columns["actions"].ravel())
    rows = np.flatnonzero(present)
    final = np.append(owners[rows[1:]] != owners[rows[:-1]], True)
    linked = ~final & (np.diff(rows, append=-1) == 1) & usable[rows]
    # An episode with as many actions as contexts keeps its last one, before any padding.
    closing = final & (n_steps == lengths)[owners[rows]] & usable[rows]
    kept = np.zeros(len(owners), dtype=bool)
    kept[rows] = linked | closing
    ends = np.flatnonzero(~linked)
    sizes = np.diff(ends, prepend=-1)
    parents = owners[rows[ends]]
    return _Pieces(present, kept[acts], sizes, sizes - 1 + closing[ends], parents, final[ends])


def unmasked_lengths(rows: Any) -> Ints:
    """Return the length of each row of a 2-D array, without the masked values at its end."""
    return (np.cumsum(~np.ma.getmaskarray(rows)[:, ::-1], axis=1) > 0).sum(axis=1)


def _without_padding(contexts: Any, steps: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Cut masked or null contexts off the end of each row, and the steps that go with them."""
    if isinstance(contexts := as_pandas(contexts), pd.DataFrame):
        contexts = np.ma.masked_array(contexts.to_numpy(), contexts.isna().to_numpy())
    rows: Any = contexts
    if np.ma.is_masked(contexts) and contexts.ndim <= 2:
        lengths = unmasked_lengths(rows := np.ma.atleast_2d(contexts))
    elif (
        isinstance(rows, list | tuple) and any(map(np.ma.is_masked, rows)) and np.ndim(rows[0]) == 1
    ):
        lengths = np.concatenate([unmasked_lengths(np.ma.atleast_2d(row)) for row in rows])
    else:
        return contexts, steps
    cuts = [len(row) - length for row, length in zip(rows, lengths, strict=True)]

    def cut(values: Any) -> Any:
        if isinstance(values := as_pandas(values), np.ndarray | pd.DataFrame):
            values = np.ma.atleast_2d(values if np.ma.isMaskedArray(values) else np.asarray(values))
        if values is None or len(values) != len(cuts):
            return values
        # A row as long as its padded contexts, or one shorter, is padded too.
        return [
            part[: len(part) - size] if len(part) >= len(row) - 1 else part
            for part, row, size in zip(values, rows, cuts, strict=True)
        ]

    return cut(rows), {name: cut(values) for name, values in steps.items()}


def check_flags(terminated: Any, n_episodes: int) -> Bools:
    """Return one flag per episode, from that or from one flag for all."""
    flags = check_codes("terminated", terminated, 2).astype(bool)
    check_shape("terminated", flags, (n_episodes,), (), meaning="one flag per episode")
    return np.broadcast_to(flags, n_episodes).copy()


def close_episodes(
    contexts: Ints, offsets: Ints, context_ids: Array, unclosed: Bools
) -> dict[str, Any]:
    """Add the end context to the flagged episodes, whose last action has no next context.

    Return the new `contexts`, `offsets` and `context_ids`, and the end context's id as
    `terminal_contexts`. That id sorts last, so all other codes stay as they are.
    """
    end = vocabulary.end_id(context_ids)
    return {
        "contexts": np.insert(contexts, offsets[1:][unclosed], len(context_ids)),
        "offsets": offsets + np.append(0, np.cumsum(unclosed)),
        "context_ids": np.append(context_ids, end),
        "terminal_contexts": end,
    }


def final_contexts(fields: dict[str, Any]) -> Array:
    """Return the ids of the contexts that occur only as the last of episodes that terminated."""
    contexts, ids = fields["contexts"].ravel(), fields["context_ids"]
    if not (lasts := fields["offsets"][1:][fields["terminated"]] - 1).size:
        return ids[:0]
    endings = np.bincount(contexts[lasts], minlength=len(ids))
    return ids[(endings > 0) & (endings == np.bincount(contexts, minlength=len(ids)))]


def count_steps(
    lengths: Ints, sizes: dict[str, Ints], terminated: Bools | None, seen: str = "contexts"
) -> Ints:
    """Return each episode's number of transitions, on which actions and rewards must agree."""
    # Episodes of one context with an action each are a bandit log, and can mean nothing else.
    may_end = np.full(len(lengths), (lengths == 1).all()) if terminated is None else terminated
    n_steps = lengths - 1
    for position, (name, size) in enumerate(sizes.items()):
        if len(size) != len(lengths):
            raise ValueError(f"{name} has {len(size)} episodes, but {seen} has {len(lengths)}.")
        if not position:
            n_steps = n_steps + (may_end & (size == lengths))
        if (wrong := size != n_steps).any():
            episode = np.argmax(wrong)
            mend = (
                f"as many {name} as {next(iter(sizes))}"
                if position
                else f"one fewer {name} than {seen} or, if its last action ended it, terminated="
            )
            raise ValueError(
                f"Episode {episode} has {lengths[episode]} {seen} and {size[episode]} {name}; "
                f"it needs {mend}."
            )
    return n_steps


def flatten(name: str, values: Any) -> tuple[Array, Ints]:
    """Return the entries, episode after episode in C order, and each episode's length."""
    if isinstance(values := as_pandas(values), pd.DataFrame | pd.Series | np.ma.MaskedArray):
        values = as_array(values)
    if isinstance(values, str | bytes | dict) or not np.iterable(values):
        raise TypeError(f"{name} must be a 2-D array or a list of sequences, got {values!r:.60}.")
    if not isinstance(values, np.ndarray) or (values.dtype == object and values.ndim == 1):
        rows = list(values)
        nested = [np.iterable(row) and not isinstance(row, str) for row in rows]
        if any(nested) and not all(nested):
            raise TypeError(f"{name} mixes sequences and single values at {nested.index(False)}.")
        parts = [
            as_array(row) if isinstance(row, np.ndarray) else np.fromiter(row, dtype=object)
            for row in (rows if all(nested) else [rows])
        ]
        if any(part.ndim != 1 for part in parts):
            raise ValueError(f"{name} must hold one value per step. For vectors, use Trajectories.")
        filled = [part for part in parts if len(part)] or [np.empty(0, np.int64)]
        # Joining numbers with text, or signed with unsigned integers, would silently convert them.
        mixed = len({part.dtype.kind for part in filled}) > 1
        flat = np.concatenate(filled, dtype=object if mixed else None)
        return flat, np.array([len(part) for part in parts], dtype=np.int64)
    if values.ndim not in (1, 2):
        raise ValueError(
            f"{name} must have shape (episodes, steps), got {values.shape}. "
            "For vectors, use Trajectories."
        )
    values = np.atleast_2d(values)
    return values, np.full(len(values), values.shape[1])


def _encode(name: str, values: Array, size: int | None) -> tuple[Array, Ints]:
    if size is None:
        return vocabulary.encode(name, values)
    size = check_integer(f"n_{name}", size, at_most=vocabulary.MAX_CODES)
    if values.dtype == object:
        values = vocabulary.as_ids(name, values)
    return np.arange(size), check_codes(name, values, size)
