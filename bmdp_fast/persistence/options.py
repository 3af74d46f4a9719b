"""Storing an estimator's parameters, whose types are the user's choice."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from bmdp_fast._support.arguments import as_pandas, check_floats
from bmdp_fast.persistence.archive import Archive
from bmdp_fast.persistence.columns import SCHEMA
from bmdp_fast.persistence.fields import Field, Ids, Maybe, Numbers, Record
from bmdp_fast.tables.schema import Schema

_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
# NumPy uses these entries of a generator's state as indices, without checking them.
_POSITIONS = {"pos": 624, "buffer_pos": 4}


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


class Option:
    """A number, a word, None, a random generator, or a table of features."""

    def dump(self, value: Any, archive: Archive, name: str) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if _is_plain(value):
            return value
        if isinstance(value, np.random.Generator):
            return {"generator": _dump_state(value.bit_generator.state, name)}
        if isinstance(value, np.random.RandomState):
            return {"random_state": _dump_state(value.get_state(legacy=False), name)}
        if isinstance(value := as_pandas(value, indexed=True), pd.DataFrame):
            return _dump_frame(value, archive, name)
        if sp.issparse(value) or isinstance(value, np.ndarray | list | tuple):
            table = check_floats(name, value.toarray() if sp.issparse(value) else value)
            return {"array": archive.write_array(table, name)}
        raise TypeError(
            f"{name} is {value!r:.60}, and only data can be stored, not code. Set it to a number "
            "for saving, and set it back after loading."
        )

    def load(self, stored: Any, archive: Archive, name: str) -> Any:
        if _is_plain(stored):
            return stored
        if "generator" in stored:
            generator = _bit_generator(stored["generator"], name)
            generator.state = stored["generator"]
            return np.random.Generator(generator)
        if "random_state" in stored:
            legacy = np.random.RandomState(_bit_generator(stored["random_state"], name))
            legacy.set_state(stored["random_state"])
            return legacy
        if "schema" in stored:
            return _load_frame(stored, archive, name)
        if "frame" in stored:  # Formats 1 and 2 hold numbers alone.
            rows, columns = _axes(name)
            return pd.DataFrame(
                Numbers(np.float64, f"{rows.size} {columns.size}").load(
                    stored["frame"], archive, name
                ),
                rows.load(stored["index"], archive, name),
                columns.load(stored["columns"], archive, name),
            )
        return check_floats(name, archive.read_array(stored["array"]))


class Limits(Option):
    """A word, None, or a pair of numbers that may be infinite."""

    pair = Numbers(np.float64, "2", finite=False)

    def dump(self, value: Any, archive: Archive, name: str) -> Any:
        return value if _is_plain(value) else {"pair": self.pair.dump(value, archive, name)}

    def load(self, stored: Any, archive: Archive, name: str) -> Any:
        if _is_plain(stored):
            return stored
        return tuple(self.pair.load(stored["pair"], archive, name).tolist())


def estimator_record(
    kind: type,
    parameters: str,
    state: Mapping[str, Field],
    derive: Callable[[Any], None] | None = None,
    holder: Callable[[Any], Any] = lambda estimator: estimator,
    **typed: Field,
) -> Record:
    """Return the record of an object that its constructor builds, and that may then have state.

    `derive` sets the attributes that follow from the stored ones. `holder` returns an object with
    the stored ones, where that is not the estimator itself.
    """

    def build(owner: Any, values: dict[str, Any]) -> Any:
        estimator = owner(**values["parameters"])
        if values["state"] is not None:
            vars(estimator).update(values["state"])
            if derive:
                derive(estimator)
        return estimator

    def parts(estimator: Any) -> dict[str, Any]:
        fitted = hasattr(estimator, next(iter(state)))
        return {"parameters": estimator, "state": holder(estimator) if fitted else None}

    options = typed | dict.fromkeys(parameters.split(), Option())
    fields = {"parameters": Record(dict, options), "state": Maybe(Record(dict, state))}
    return Record(kind, fields, build, parts)  # type: ignore[arg-type]


def _dump_frame(frame: pd.DataFrame, archive: Archive, name: str) -> dict[str, Any]:
    schema, rows = Schema.of(frame), _axes(name)[0]
    return {
        "schema": SCHEMA.dump(schema, archive, f"{name}.schema"),
        "frame": archive.write_array(schema.encode(frame), name),
        "index": rows.dump(frame.index.to_numpy(), archive, f"{name}.index"),
        # A column may hold ids, and a float cannot hold every one.
        "integers": {
            str(at): rows.dump(column.to_numpy(), archive, f"{name}.integers.{at}")
            for at, (_, column) in enumerate(frame.items())
            if column.dtype == np.int64
        },
    }


def _load_frame(stored: dict[str, Any], archive: Archive, name: str) -> pd.DataFrame:
    schema, rows = SCHEMA.load(stored["schema"], archive, f"{name}.schema"), _axes(name)[0]
    cells = Numbers(np.float64, f"{rows.size} {len(schema.names)}", finite=False)
    frame = schema.to_pandas(cells.load(stored["frame"], archive, name))
    for at, integers in stored["integers"].items():
        frame.isetitem(int(at), rows.load(integers, archive, name))
    return frame.set_axis(rows.load(stored["index"], archive, name))


def _axes(name: str) -> tuple[Ids, Ids]:
    """Return fields for a frame's index and columns, with lengths of their own."""
    word = "".join(filter(str.isalpha, name))
    return Ids(f"{word}Rows", vocabulary=False), Ids(f"{word}Columns", vocabulary=False)


def _dump_state(state: Any, name: str) -> Any:
    if not isinstance(state, dict):
        return state.tolist() if isinstance(state, np.ndarray | np.generic) else state
    if "bit_generator" in state:
        _bit_generator(state, name)
    return {key: _dump_state(value, name) for key, value in state.items()}


def _bit_generator(state: Any, name: str) -> Any:
    """Return a new bit generator of the kind that `state` can safely be given to."""
    if state["bit_generator"] not in _GENERATORS:
        raise ValueError(f"{name} must use one of NumPy's generators: {', '.join(_GENERATORS)}.")
    entries = {**state, **state["state"]}
    if any(not 0 <= entries.get(key, 0) <= last for key, last in _POSITIONS.items()):
        raise ValueError(f"{name} has an impossible state")
    return getattr(np.random, state["bit_generator"])(0)
