import datetime as dt
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from bmdp_fast.tables.schema import FEW_ROWS, Schema

NAN = np.nan
DAYS = ["2024-03-01 10:00:00.000001", None, "1969-12-31 00:00:00.000000"]


def mixed(copies=1):
    frame = pd.DataFrame(
        {
            "reading": np.array([0.5, NAN, -2], np.float32),
            "count": [3, 1, 2],
            "visits": pd.array([4, None, 6], "Int64"),
            "smoker": [True, False, True],
            "insured": pd.array([None, False, True], "boolean"),
            "ward": ["west", None, "02139"],
            "size": pd.Categorical(["small", "big", None], ["small", "big"], ordered=True),
            "floor": pd.Categorical([30, 10, 30]),
            "seen": pd.to_datetime(DAYS),
            "local": pd.to_datetime(DAYS).tz_localize("Europe/Paris"),
            "born": [dt.date(1970, 1, 2), dt.date(1970, 1, 1), dt.date(1970, 1, 3)],
            "stay": pd.to_timedelta([1.5, None, 60], unit="s"),
        }
    )
    return pd.concat([frame] * copies, ignore_index=True)


ENCODED = np.array(
    [
        [0.5, 3, 4, 1, NAN, 1, 0, 1, 1709287200.000001, 1709283600.000001, 86400, 1.5],
        [NAN, 1, NAN, 0, 0, NAN, 1, 0, NAN, NAN, 0, NAN],
        [-2, 2, 6, 1, 1, 0, NAN, 1, -86400, -90000, 172800, 60],
    ]
)
FORMS = {
    "frame": lambda frame: frame,
    "reordered": lambda frame: frame.iloc[:, ::-1].assign(spare=[[1]] * len(frame)),
    "dict": lambda frame: frame.to_dict("list"),
    "records": lambda frame: frame.to_dict("records"),
    "objects": lambda frame: frame.to_numpy(object),
    "lists": lambda frame: frame.to_numpy(object).tolist(),
    "arrow": pa.Table.from_pandas,
    "arrow types": lambda frame: pa.Table.from_pandas(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda frame: pl.from_pandas(frame.astype({"floor": int})),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("copies", [1, FEW_ROWS])
def test_every_form_of_a_table_gives_the_same_numbers(form, copies):
    schema = Schema.of(mixed())
    assert_array_equal(schema.encode(FORMS[form](mixed(copies))), np.tile(ENCODED, (copies, 1)))


def test_one_row_is_matched_by_name():
    schema, row = Schema.of(mixed()), mixed().iloc[1, ::-1]
    assert_array_equal(schema.encode(row), ENCODED[1:2])
    assert_array_equal(schema.encode(row.to_dict()), ENCODED[1:2])
    assert_array_equal(schema.encode(ENCODED[1]), ENCODED[1:2])


def test_decoding_gives_the_frame_back():
    schema = pickle.loads(pickle.dumps(Schema.of(mixed())))
    pd.testing.assert_frame_equal(schema.decode(ENCODED), mixed().fillna({"ward": NAN}))
    assert schema.decode(ENCODED[:0]).shape == (0, 12)
    assert np.flatnonzero(schema.categorical).tolist() == [5, 6, 7]
    assert schema.levels[4:8] == ((), ("02139", "west"), ("small", "big"), (10, 30))


def test_what_a_type_cannot_hold_is_decoded_as_a_float():
    schema = Schema.of({"a": [1, 2], "b": [True, False], "c": np.array([1, 2], np.int8)})
    assert_array_equal(schema.decode([[1.5, NAN, 300]]), [[1.5, NAN, 300]])


def test_a_polars_frame_comes_back_as_one():
    frame = pl.DataFrame({"ward": ["b", "a", None], "age": [1, 2, 3], "ill": [True, None, False]})
    schema = Schema.of(frame)
    assert schema.decode(schema.encode(frame)).equals(frame)
    assert schema.to_pandas(schema.encode(frame)).age.tolist() == [1, 2, 3]


def test_the_order_of_the_rows_plays_no_part():
    assert Schema.of(mixed()) == Schema.of(mixed()[::-1])
    tables = [pa.table({"x": pa.array(list(cells)).dictionary_encode()}) for cells in ("ab", "ba")]
    assert Schema.of(tables[0]) == Schema.of(tables[1])
    assert Schema.of({"x": ["a"]}) != Schema.of({"x": ["b"]})


def test_an_unseen_level_is_missing():
    schema = Schema.of({"ward": ["1", "x"], "floor": pd.Categorical([10, 30])})
    rows = {"ward": ["new", 1.0], "floor": [30.0, 20]}
    assert_array_equal(schema.encode(rows), [[NAN, 1], [0, NAN]])


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([1, 2.5, None], "number"),
        ([Decimal("1.5"), None], "number"),
        ([2**64, 1], "number"),
        ([True, None], "boolean"),
        (["1", "2", "3+", 4], "text"),
        ([f"{n / 8}" for n in range(99)], "number"),
        ([f"{n:05}" for n in range(99)], "text"),
        ([None, None], "text"),
        (["2024-03-31", "2024-03-31T17:05:00+02:00", None] * FEW_ROWS, "date"),
        (["2024-03-31", "2024-13-45"], "text"),
        ([dt.time(1, 30), None], "duration"),
        ([dt.datetime(2020, 1, 1, tzinfo=dt.UTC), None], "date"),
    ],
)
def test_objects_are_known_by_their_content(cells, kind):
    frame = pd.DataFrame({"x": pd.Series(cells, dtype=object)})
    schema = Schema.of(frame)
    numbers = schema.encode(frame)
    assert schema.columns[0].kind == kind
    assert_array_equal(np.isnan(numbers), frame.isna())
    assert_array_equal(schema.encode(schema.decode(numbers)), numbers)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"x": [[1], [2]]}, "'x' holds lists"),
        ({"x": [1j]}, "'x' holds complex"),
        ({"x": [*range(99), "?"]}, r"'x' holds numbers, but also '\?'"),
        ({"x": [1], "y": [1, 2]}, "'y' has 2 rows"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "more than one column named 'x'"),
        ({}, "no columns"),
    ],
)
def test_an_unusable_column_is_named(table, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Schema.of(table)


@pytest.mark.parametrize("copies", [1, FEW_ROWS])
@pytest.mark.parametrize(
    ("name", "cell"),
    [("count", "many"), ("reading", np.inf), ("smoker", 2), ("seen", 17), ("stay", "long")],
)
def test_an_unusable_cell_is_named(name, cell, copies):
    with pytest.raises(ValueError, match=f"column '{name}' has {cell!r}"):
        Schema.of(mixed()).encode(mixed(copies).assign(**{name: cell}))


def test_rows_that_do_not_fit_are_refused():
    schema = Schema.of(mixed())
    with pytest.raises(ValueError, match="lacks the column 'ward'"):
        schema.encode(mixed().drop(columns="ward"))
    with pytest.raises(ValueError, match="the 12 columns"):
        schema.encode(np.zeros((2, 3)))
    with pytest.raises(ValueError, match="'floor' holds the codes of its 2 levels, but it has 30"):
        schema.encode(np.where(np.arange(12) == 7, 30, ENCODED))


@pytest.mark.parametrize("n_rows", [1, FEW_ROWS])
def test_cells_as_pandas_reads_them_get_the_numbers_of_the_file(n_rows):
    schema = Schema.of({"drug": ["None", "strong"], "rate": [0.05, 0.1]})
    cells = pd.DataFrame({"drug": [None, " strong"] * n_rows, "rate": ["10%", ""] * n_rows})
    assert_array_equal(schema.encode(cells), [[0, 0.1], [1, NAN]] * n_rows)


def test_an_empty_cell_stays_missing_where_the_table_had_both():
    table = {"drug": ["None", "strong", None]}
    assert_array_equal(Schema.of(table).encode(table), [[0], [1], [NAN]])
