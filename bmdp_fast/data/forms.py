"""The form in which an environment takes its actions, so that a policy can give them back so.

A log flattens an action with parts into an id such as "1 0 2", or into a row of floats. A form is
JSON text that says how to undo that. It is one of:

- ``{"shape": [...], "dtype": "..."}``, for an array or a number;
- ``{"tuple": [forms]}``;
- ``{"dict": [[key, form], ...]}``, with the keys sorted.
"""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from bmdp_fast._kernels.types import Array


def check_form(form: str | None) -> str | None:
    """Return a form, or raise if it is none."""
    try:
        if form is not None and not all(
            kind.kind in "biuf" for _, kind in _leaves(json.loads(form))
        ):
            raise TypeError("it holds no numbers")
    except (TypeError, KeyError, ValueError) as error:
        raise ValueError(f"action_form {form!r:.60} describes no action: {error}") from None
    return form


def as_members(form: str | None, actions: Any, batch_shape: tuple[int, ...]) -> Any:
    """Return actions as the environment takes them, from those of a log in a batch of some shape.

    Arrays come stacked, and tuples and dicts in an array of objects. A batch of shape () gives the
    one action itself.
    """
    if form is None:
        return actions
    tree, numbers = json.loads(form), np.asarray(actions)
    if numbers.dtype.kind in "OU":
        numbers = np.array([text.split() for text in numbers.ravel().tolist()], np.int64)
    leaves = list(_leaves(tree))
    sizes = [math.prod(shape) for shape, _ in leaves]
    rows = numbers.reshape(math.prod(batch_shape), sum(sizes))
    parts = [
        (part if kind.kind == "f" else np.round(part)).astype(kind).reshape(len(rows), *shape)
        for (shape, kind), part in zip(
            leaves, np.split(rows, np.cumsum(sizes)[:-1], 1), strict=True
        )
    ]
    members: Array = parts[0]
    if "shape" not in tree:
        built = (_build(tree, iter(row)) for row in zip(*parts, strict=True))
        members = np.fromiter(built, dtype=object)
    members = members.reshape(*batch_shape, *members.shape[1:]) if batch_shape else members[0]
    return members


def _children(tree: dict[str, Any]) -> list[Any]:
    return list(tree["tuple"]) if "tuple" in tree else [part for _, part in tree["dict"]]


def _leaves(tree: dict[str, Any]) -> Iterator[tuple[tuple[int, ...], np.dtype[Any]]]:
    if "shape" in tree:
        yield tuple(map(int, tree["shape"])), np.dtype(tree["dtype"])
    else:
        for child in _children(tree):
            yield from _leaves(child)


def _build(tree: dict[str, Any], values: Iterator[Any]) -> Any:
    if "shape" in tree:
        return next(values)
    if "tuple" in tree:
        return tuple(_build(part, values) for part in tree["tuple"])
    return {key: _build(part, values) for key, part in tree["dict"]}
