import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bmdp_fast.regression.design import MISSING, TERM, VALUE, Design
from bmdp_fast.tables.schema import Schema

CODED = [False, False, True, False, False]


def table(n=2000):
    rng = np.random.default_rng(0)
    gappy = np.where(rng.random(n) < 0.2, np.nan, rng.random(n))
    columns = [rng.normal(1e6, 30, n), gappy, rng.integers(3, size=n), [7] * n, [np.nan] * n]
    return np.column_stack(columns)


def test_outputs_are_finite_and_standardised():
    design = Design.fit(values := table(), CODED)
    matrix, gaps = design.transform(values), np.isnan(values[:, 1])
    assert design.sources.tolist() == [0, 1, 1, 2, 2, 2]
    assert design.roles.tolist() == [VALUE, VALUE, MISSING, TERM, TERM, TERM]
    assert design.dropped.tolist() == [3, 4]
    assert_allclose(matrix.mean(axis=0), 0, atol=1e-9)
    assert_allclose(matrix[:, 0], (values[:, 0] - values[:, 0].mean()) / values[:, 0].std())
    assert_allclose([matrix[~gaps, 1].var(), matrix[:, 2].var(), matrix[:, 3:].var(0).sum()], 1)
    assert_array_equal(matrix[:, 2] > 0, gaps)
    assert not matrix[gaps, 1].any()
    assert_array_equal(values, table())


def test_the_order_of_the_rows_plays_no_part():
    forward, backward = Design.fit(table(), CODED), Design.fit(table()[::-1], CODED)
    assert_array_equal(forward.transform(table()), backward.transform(table()))


@pytest.mark.parametrize("n", [20, 2000])
@pytest.mark.parametrize("wild", [1e4, -1e300, np.inf])
@pytest.mark.parametrize("binary", [False, True])
def test_one_wild_reading_leaves_the_scale_alone(n, wild, binary):
    clean = np.random.default_rng(0).normal(size=(n, 1))
    clean = 1.0 * (clean > 0) if binary else clean
    spoiled = np.vstack([clean, [[wild]]])
    matrix = Design.fit(spoiled).transform(spoiled)
    assert_allclose(matrix[:-1], Design.fit(clean).transform(clean), atol=1e-9)
    assert 1 < abs(matrix[-1, 0]) < 20


def test_a_column_that_is_rarely_on_is_kept_and_outweighs_nothing():
    values = np.zeros((5000, 2))
    values[:3, 0], values[:9, 1] = 1, np.arange(1, 10)
    matrix = Design.fit(values).transform(values)
    assert 5 < matrix[0, 0] < 12
    assert (np.diff(matrix[:9, 1]) > 0).all()


def test_thousands_of_levels_give_a_bounded_width():
    codes = np.r_[np.arange(5000), np.arange(5000), [4000] * 9][:, None]
    design = Design.fit(codes, [True], max_levels=10)
    common, rare, new, missing = design.transform([[4000], [4999], [1e9], [np.nan]])
    assert (common > 0).tolist() == [True] + [False] * 9
    assert_array_equal([rare, new], [missing, missing])
    assert Design.fit(codes[:5000], [True]).dropped.tolist() == [0]


@pytest.mark.parametrize(
    ("texts", "marks"),
    [
        (["War|Comedy", "Comedy", "War; Drama", "Comedy"], [[1, 1], [1, 0], [0, 1], [1, 0]]),
        (["Red sky", "The red sea", "Blue SKY", "A red hat"], [[1, 1], [1, 0], [0, 1], [1, 0]]),
        (["New York", "New York", "New Delhi", "New Delhi"], [[0, 1], [0, 1], [1, 0], [1, 0]]),
    ],
)
def test_text_marks_its_items_or_its_words(texts, marks):
    schema = Schema.of({"text": texts})
    values = schema.encode({"text": texts})
    design = Design.fit(values, schema.categorical, levels=schema.levels)
    assert_array_equal(design.transform(values) > 0, marks)


@pytest.mark.parametrize("values", [np.zeros((0, 2)), [[1, 2]], [[0.1 + 0.2, 1], [0.3, 1]]])
def test_a_table_with_nothing_to_tell_has_no_outputs(values):
    assert Design.fit(values, [False, True]).transform([[1, 2]]).shape == (1, 0)


def test_shapes_are_checked():
    with pytest.raises(ValueError, match="a flag per column"):
        Design.fit(table(), [True])
    with pytest.raises(ValueError, match="must have 5 columns, got 2"):
        Design.fit(table()).transform([[1, 2]])
    with pytest.raises(ValueError, match=r"\[row, column\] of numbers"):
        Design.fit([["a"]])
