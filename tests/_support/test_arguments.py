"""Masked values, nulls and other libraries' tables mean the same wherever arrays are taken."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import bmdp_fast as bf
from bmdp_fast._support.arguments import check_codes, check_floats, check_integer
from bmdp_fast.completion.pairs import split_pairs
from bmdp_fast.regression.side_features import align_features

MASKED = np.ma.masked_equal([[1, -9], [3, 4]], -9)
NULLABLE = pd.DataFrame({"a": pd.array([1, 3]), "b": pd.array([None, 4.0])})


@pytest.mark.parametrize(
    "values", [MASKED, list(MASKED), NULLABLE, pl.DataFrame({"a": [1, 3], "b": [None, 4]})]
)
def test_masked_and_null_values_are_missing(values):
    np.testing.assert_array_equal(check_floats("x", values, allow_nan=True), [[1, np.nan], [3, 4]])
    for check in (check_floats, lambda name, array: check_codes(name, array, 5, low=-9)):
        with pytest.raises(ValueError, match=r"x\[0, 1\] is nan"):
            check("x", values)


def test_masked_rewards_and_ids_are_not_fitted():
    with pytest.raises(ValueError, match="Leave out the masked entries"):
        bf.RewardCompleter().fit([[0, 0], [0, 1]], MASKED[0])
    with pytest.raises(ValueError, match="no missing ids"):
        bf.RewardCompleter().fit(MASKED, [1, 2])


def test_polars_tables_are_read_by_name():
    contexts, actions = split_pairs(pl.DataFrame({"action": ["x"], "note": [0], "context": [7]}))
    assert (list(contexts), list(actions)) == ([7], ["x"])
    ids, rows = align_features(
        "f", pl.DataFrame({"user_id": [7, 5], "age": [30, 40]}), np.array([7])
    )
    assert (ids.tolist(), rows.tolist()) == ([5, 7], [[1], [-1]])  # Ages 40 and 30.


def test_an_integer_beyond_64_bits_is_refused():
    with pytest.raises(ValueError, match="min_count must be at most"):
        check_integer("min_count", 10**23)
