"""The few shapes of task graph that we give to Dask."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd
import pyarrow as pa

from bmdp_fast._support.extras import require
from bmdp_fast._support.progress import progress_bar

FAN_IN = 4  # Results that one task merges. It holds them all, and fewer would make the tree deep.


def task(function: Callable[..., Any], *inputs: Any, **constants: Any) -> Any:
    """Delay a call. Dask looks for other tasks in `inputs`, and leaves `constants` alone."""
    return require("dask", "dask").delayed(partial(function, **constants))(*inputs)


def compute(tasks: Sequence[Any], progress: bool = False, description: str = "") -> list[Any]:
    """Return the results of tasks, counting them off if a cluster runs them."""
    dask = require("dask", "dask")
    if progress:
        distributed, tasks = require("distributed", "dask"), dask.persist(*tasks)
        with progress_bar(True, description, total=len(tasks), unit="parts") as advance:
            futures = distributed.futures_of(tasks)
            for future in distributed.as_completed(futures) if futures else ():
                if future.status == "error":
                    break
                advance(1)
            advance(0 if futures else len(tasks))
    return list(dask.compute(*tasks))


def persist(tasks: Sequence[Any]) -> list[Any]:
    """Start tasks whose results stay on the workers, for as long as the returned ones are held."""
    return list(require("dask", "dask").persist(*tasks))


def tree(merge: Callable[..., Any], tasks: list[Any]) -> Any:
    """Merge results a few at a time, down to one."""
    while len(tasks) > 1:
        tasks = [task(merge, *tasks[at : at + FAN_IN]) for at in range(0, len(tasks), FAN_IN)]
    return tasks[0]


def shuffle(dealers: list[Any], n_hands: int) -> list[Any]:
    """Take tasks that each return `n_hands` parts, and return a task per hand that lists its parts.

    Dask shuffles frames, so each part travels as one row. Its shuffle goes through the workers'
    disks, needs tasks only per input and per output, and spreads the outputs evenly.
    """
    if n_hands == 1:
        return [task(_only_parts, dealers)]
    frames = [task(_as_rows, parts, dealer=number) for number, parts in enumerate(dealers)]
    rows = require("dask.dataframe", "dask").from_delayed(
        frames, _as_rows([], 0), verify_meta=False
    )
    hands = rows.set_index("hand", divisions=[*range(n_hands), n_hands - 1]).to_delayed()
    return [task(_as_parts, hand) for hand in hands]


def _only_parts(dealt: list[list[Any]]) -> list[Any]:
    return [parts[0] for parts in dealt]


def _as_rows(parts: list[Any], dealer: int) -> pd.DataFrame:
    packed = pa.array([pickle.dumps(part, protocol=5) for part in parts], pa.large_binary())
    columns = {"hand": range(len(parts)), "dealer": dealer}
    return pd.DataFrame(columns | {"part": pd.arrays.ArrowExtensionArray(packed)})


def _as_parts(rows: pd.DataFrame) -> list[Any]:
    return [pickle.loads(rows["part"].iloc[row]) for row in rows["dealer"].to_numpy().argsort()]
