"""Running a function over a grid of parameters, on joblib and so on any of its backends."""

import hashlib
import inspect
import itertools
import json
import os
import pickle
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import BrokenExecutor
from functools import partial
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.model_selection import ParameterGrid

from bmdp_fast._support.arguments import check_integer
from bmdp_fast._support.progress import progress_bar
from bmdp_fast._support.seeds import Seed, as_generator, draw_seed
from bmdp_fast.experiments.journal import Journal

OWN_COLUMNS = ("repeat", "random_state", "seconds", "error_message")
TrialRecord = dict[str, Any]


class Trial(NamedTuple):
    """One call. Its `key` names the parameters and the repeat, wherever they are in the grid."""

    key: str
    parameters: dict[str, Any]
    repeat: int
    seed: int


def sweep(
    function: Callable[..., Any],
    grid: Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Iterable[Any]]],
    *,
    repeats: int = 1,
    journal: str | os.PathLike[str] | None = None,
    progress: bool = False,
    random_state: Seed = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Call ``function(**parameters, random_state=seed)`` for every point of a grid.

    Parameters
    ----------
    function : callable
        Returns a number, a dict of results, or a list of dicts for several rows.
    grid : dict of lists, or a list of such dicts
        Every combination within a dict is tried. Values are numbers, text, None or tuples of them;
        bind anything else with `functools.partial`.
    repeats : int
    journal : path, optional
        Each finished trial is appended to this file, and trials found there are not run again. So
        a sweep that was killed resumes, and a grid can be extended.
    progress : bool
    random_state : int, Generator, RandomState or None
        A trial's seed depends on this, its parameters and its repeat, and on nothing else.
    n_jobs : int, optional
        Processes. None follows ``joblib.parallel_config``, whose backend may be a Dask cluster.

    Returns
    -------
    DataFrame
        The parameters, `repeat`, `random_state`, the results, `seconds` and `error_message`, in
        the grid's order. A trial that raised, or killed its worker, has only its message.

    Examples
    --------
    >>> def trial(size, random_state):
    ...     return {"largest": np.random.default_rng(random_state).random(size).max()}
    >>> table = sweep(trial, {"size": [10, 1000]}, repeats=20, random_state=0)
    >>> table.groupby("size").largest.mean().round(1).tolist()
    [0.9, 1.0]
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {function!r}.")
    points, repeats = _points(grid), check_integer("repeats", repeats)
    seed = draw_seed(as_generator(random_state))
    names = ("", "") if journal is None else (_name(function), _name(function, _type_name))
    book = Journal(journal, *names, seed, fixed_seed=random_state is not None)
    trials = []
    for point, repeat in itertools.product(points, range(repeats)):
        key = _as_json([sorted(point.items()), repeat])
        digest = hashlib.blake2b(f"{book.seed} {key}".encode(), digest_size=4).hexdigest()
        trials.append(Trial(key, point, repeat, int(digest, 16)))
    trials = list({trial.key: trial for trial in trials}.values())
    waiting = [trial for trial in trials if trial.key not in book.records]
    with progress_bar(progress, "Sweeping", total=len(waiting), unit="trials") as advance:
        for record in _run(function, waiting, n_jobs):
            book.add(record)
            advance(1)
    return _tidy(trials, book.records)


def _name(function: Any, describe: Callable[[Any], Any] | None = None) -> str:
    """Name a function and what is bound to it, as far as that can be written down."""
    if not isinstance(function, partial):
        return getattr(function, "__name__", type(function).__name__)
    bound = [function.args, sorted(function.keywords.items())]
    return _name(function.func, describe) + json.dumps(bound, default=describe or _describe)


def _type_name(item: Any) -> Any:
    """Describe a bound value as the journals of version 0.1 do."""
    return item.item() if isinstance(item, np.generic) else type(item).__name__


def _describe(item: Any) -> Any:
    """Describe a bound value by its content. What cannot be pickled has only its name."""
    if isinstance(item, np.generic):
        return item.item()
    if isinstance(item, partial) or inspect.isfunction(item):
        return _name(item)
    try:
        return f"{type(item).__name__} {joblib.hash(item)}"
    except (pickle.PicklingError, TypeError, AttributeError):
        return type(item).__name__


def _as_json(value: Any) -> str:
    def plain(item: Any) -> Any:
        if isinstance(item, np.generic | np.ndarray):
            return item.tolist()
        raise TypeError(f"{item!r:.60} is not a number, text, None or a list of them")

    return json.dumps(value, default=plain)


def _points(grid: Any) -> list[dict[str, Any]]:
    points = []
    for part in [grid] if isinstance(grid, Mapping) else grid:
        if not isinstance(part, Mapping):
            raise TypeError(f"grid must be a dict of lists or a list of such dicts, got {grid!r}.")
        axes = []
        for name, values in part.items():
            if name in OWN_COLUMNS or not isinstance(name, str):
                raise ValueError(f"grid cannot have a parameter named {name!r}. Rename it.")
            axes.append([] if isinstance(values, str) or not np.iterable(values) else list(values))
            if not axes[-1]:
                raise ValueError(f"grid[{name!r}] must be a list of values, got {values!r}.")
            try:
                _as_json(axes[-1])
            except TypeError as error:
                raise TypeError(
                    f"In grid[{name!r}], {error}. Pass a name, and look it up in the function."
                ) from None
        # ParameterGrid sorts by name, so positions stand in for the names and keep their order.
        for values in ParameterGrid(dict(enumerate(axes))):
            points.append({name: values[at] for at, name in enumerate(part)})
    return points


def _failure(trial: Trial, error: BaseException, seconds: float) -> TrialRecord:
    message = f"{type(error).__name__}: {error}"
    return {"key": trial.key, "rows": [{}], "seconds": seconds, "error_message": message}


def _attempt(function: Callable[..., Any], trial: Trial) -> TrialRecord:
    start = time.perf_counter()
    try:
        result = function(**trial.parameters, random_state=trial.seed)
        several = isinstance(result, list) and all(isinstance(row, Mapping) for row in result)
        rows = result if several else [result if isinstance(result, Mapping) else {"value": result}]
        if taken := {name for row in rows for name in row} & {*trial.parameters, *OWN_COLUMNS}:
            raise ValueError(f"the result has {min(taken)!r}, which is already a column")
        # Passing through JSON makes a fresh result the same as one read from the journal.
        rows = json.loads(_as_json([dict(row) for row in rows] or [{}]))
    except Exception as error:
        return _failure(trial, error, time.perf_counter() - start)
    seconds = time.perf_counter() - start
    return {"key": trial.key, "rows": rows, "seconds": seconds, "error_message": None}


def _killed_worker(error: Exception) -> bool:
    return isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker"


def _results(
    function: Callable[..., Any], trials: Iterator[Trial], n_jobs: int | None
) -> Iterator[TrialRecord]:
    calls = (delayed(_attempt)(function, trial) for trial in trials)
    try:
        parallel = Parallel(n_jobs, return_as="generator_unordered")
    except ValueError:  # This backend hands results back only in lists.
        while wave := list(itertools.islice(calls, 64)):
            yield from Parallel(n_jobs)(wave)
    else:
        yield from parallel(calls)


def _run(
    function: Callable[..., Any], trials: list[Trial], n_jobs: int | None
) -> Iterator[TrialRecord]:
    """Yield every trial's record, surviving the death of a worker."""
    queue, under_way = iter(trials), {}

    def dispatch() -> Iterator[Trial]:
        for trial in queue:
            under_way[trial.key] = trial
            yield trial

    while True:
        try:
            for record in _results(function, dispatch(), n_jobs):
                del under_way[record["key"]]
                yield record
            return
        except Exception as error:
            if not _killed_worker(error) or not under_way:
                raise
        warnings.warn(
            f"A worker died with {len(under_way)} trials under way. Each now runs alone, and one "
            "that kills its worker again is recorded as failed.",
            stacklevel=3,
        )
        for key in list(under_way):
            trial = under_way.pop(key)
            try:
                yield from _results(function, iter([trial]), n_jobs)
            except Exception as error:
                if not _killed_worker(error):
                    raise
                yield _failure(trial, error, float("nan"))


def _tidy(trials: list[Trial], records: dict[str, TrialRecord]) -> pd.DataFrame:
    calls, results, outcomes = [], [], []
    for trial in trials:
        record = records[trial.key]
        for row in record["rows"]:
            calls.append(trial.parameters | {"repeat": trial.repeat, "random_state": trial.seed})
            results.append(row)
            outcomes.append((record["seconds"], record["error_message"]))
    ends = pd.DataFrame(outcomes, columns=OWN_COLUMNS[2:])
    if failed := ends.error_message.dropna().tolist():
        warnings.warn(
            f"{len(failed)} of {len(trials)} trials failed; see the column error_message. "
            f"The first: {failed[0]}",
            stacklevel=3,
        )
    return pd.concat([pd.DataFrame(calls), pd.DataFrame(results), ends], axis=1)
