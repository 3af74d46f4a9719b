"""Reading the (context, action) pairs and rewards that the completer is given."""

from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.arguments import as_array, as_pandas, check_floats
from bmdp_fast.regression.side_features import align_features
from bmdp_fast.tables.ids import encode, lookup, lookup_asked

MAX_PAIRS = 50_000_000  # A frame of so many cells takes about 3 GB.
MAX_SCALE = 1e140  # Sums of squares of such rewards still fit a float.
ROLES = ("context", "action")


def pair_names(X: Any) -> Array | None:
    """Return the names of the context's and the action's column, if `X` has names of its own."""
    X = as_pandas(X)
    if not isinstance(X, pd.DataFrame) or X.shape[1] != 2 or set(X.columns) == set(ROLES):
        return None
    names = np.array(X.columns.tolist(), dtype=object)
    if not all(isinstance(name, str) for name in names) or names[0] == names[1]:
        return None
    return names[::-1] if names[0] == "action" or names[1] == "context" else names


def split_pairs(X: Any, names: Array | None = None) -> tuple[Any, Any]:
    """Return the contexts and the actions of rows of (context, action), fitted under `names`."""
    if isinstance(X := as_pandas(X), pd.DataFrame):
        own = pair_names(X)
        for pair in (own if names is None else names, ROLES):
            if pair is not None and set(pair) <= set(X.columns):
                return X[pair[0]], X[pair[1]]
        if own is not None:
            raise ValueError(
                f"X has the columns {own}, but those fitted were {names}. Rename them."
            )
        if X.shape[1] == 2:
            return X.iloc[:, 0], X.iloc[:, 1]
    else:
        # As objects, integer contexts stay integers beside text actions.
        X = as_array(X, object if isinstance(X, list | tuple) else None)
        if X.shape == (0,):
            X = X.reshape(0, 2)
        if X.ndim == 2 and X.shape[1] == 2:
            return X[:, 0], X[:, 1]
    raise ValueError(
        f"X must be rows of (context, action), or a DataFrame with those columns; got shape "
        f"{X.shape}. For a matrix with NaN, pass np.argwhere(~np.isnan(matrix)) and its values."
    )


def check_table_size(n_contexts: int, n_actions: int) -> None:
    """Refuse a table that is too large to list."""
    if n_contexts * n_actions > MAX_PAIRS:
        raise ValueError(
            f"The table has {n_contexts} x {n_actions} cells, past the limit of {MAX_PAIRS:,}. "
            "List the cells that you need (in the command, with --unrevealed), or ask for each "
            "context's top actions (--top)."
        )


def all_pairs(context_ids: Array, action_ids: Array) -> tuple[Array, Array]:
    """Return the contexts and the actions of every cell, in row order."""
    check_table_size(len(context_ids), len(action_ids))
    return context_ids.repeat(len(action_ids)), np.tile(action_ids, len(context_ids))


def check_rewards(y: Any, size: int) -> Floats:
    """Return one finite reward for each of `size` pairs."""
    if y is None:
        raise ValueError("RewardCompleter requires y to be passed, but the target y is None.")
    rewards = check_floats("y", y)
    if rewards.shape != (size,) or not size:
        raise ValueError(
            f"y must have one reward for each of the {size} rows of X, and at least one; got shape "
            f"{rewards.shape}."
        )
    if (largest := np.abs(rewards).max()) and not 1 / MAX_SCALE <= largest <= MAX_SCALE:
        raise ValueError(
            f"The largest reward has the size {largest:g}, whose square cannot be computed. "
            f"Rescale the rewards, so that it lies between {1 / MAX_SCALE:g} and {MAX_SCALE:g}."
        )
    return rewards


def encode_side(
    name: str, values: Any, table: Any, column: str | None = None
) -> tuple[Array, Ints, Floats | None]:
    """Return a side's ids, the codes of `values`, and its features. A table may add ids.

    `column` is what the user calls this side, if not by its `name`.
    """
    ids, codes = encode(f"The {name}s of X", values)
    if table is None:
        return ids, codes, None
    all_ids, features = align_features(f"{name}_features", table, ids, column or name)
    return all_ids, lookup(all_ids, name, ids)[codes], features


def model_codes(name: str, ids: Array, values: Any) -> Ints:
    """Return the codes of `values`, with unknown ids sent to the model's spare last row."""
    codes = lookup_asked(ids, f"The {name}s of X", values)
    codes[codes < 0] = len(ids)
    return codes
