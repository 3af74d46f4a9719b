import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from bmdp_fast.persistence.archive import Archive
from bmdp_fast.persistence.columns import DESIGN, SCHEMA, Each
from bmdp_fast.regression.design import Design
from bmdp_fast.tables.schema import Schema

FRAME = pd.DataFrame(
    {
        "ward": ["a", "b", "a", "b", None],
        7: [1.5, np.nan, 2, 3, 4],
        "floor": pd.Categorical([3, 1, 3, 1, 1], ordered=True),
        "seen": pd.date_range("2024-01-01", periods=5, tz="Asia/Tokyo"),
    }
)


def stored_and_loaded(field, value, folder, change=lambda stored: None):
    with (folder / "file").open("wb") as file, Archive(file, "w") as archive:
        stored = json.loads(json.dumps(field.dump(value, archive, "it")))
    change(stored)
    with (folder / "file").open("rb") as file, Archive(file, "r") as archive:
        return field.load(stored, archive, "it")


def test_a_schema_comes_back_whole(tmp_path):
    schema = stored_and_loaded(SCHEMA, Schema.of(FRAME), tmp_path)
    assert schema == Schema.of(FRAME)
    pd.testing.assert_frame_equal(
        schema.decode(schema.encode(FRAME)), FRAME.fillna({"ward": np.nan})
    )


def test_levels_that_json_lacks_keep_their_codes(tmp_path):
    frame = pd.DataFrame({"band": pd.cut([1, 15, 5], [0, 2, 10, 20])})
    schema = stored_and_loaded(SCHEMA, Schema.of(frame), tmp_path)
    assert schema.encode(frame).ravel().tolist() == [0, 2, 1]


def test_designs_of_different_sizes_share_an_archive(tmp_path):
    schema = Schema.of(FRAME)
    tables = [schema.encode(FRAME), np.eye(2), np.ones((2, 1))]
    designs = [Design.fit(tables[0], schema.categorical), *map(Design.fit, tables[1:])]
    loaded = stored_and_loaded(Each(DESIGN), designs, tmp_path)
    for before, after, table in zip(designs, loaded, tables, strict=True):
        assert_array_equal(after.transform(table), before.transform(table))


@pytest.mark.parametrize(
    "damage", [{"kind": "odd"}, {"dtype": "odd"}, {"levels": ["a", "a"]}, {"name": None}]
)
def test_a_damaged_column_is_refused(tmp_path, damage):
    with pytest.raises((TypeError, ValueError), match=r"odd|twice|cannot be"):
        stored_and_loaded(
            SCHEMA, Schema.of(FRAME), tmp_path, lambda s: s["columns"][0].update(damage)
        )
