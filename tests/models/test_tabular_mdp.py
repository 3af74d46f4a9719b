import numpy as np
import pytest
import scipy.sparse as sp

import bmdp_fast as bf


def test_estimates_are_frequencies_by_id():
    log = bf.Episodes.from_arrays(
        [["a", "b", "a", "end"], ["a", "b"], ["b", "a"]],
        [["x", "y", "x"], ["x"], ["y"]],
        terminal_contexts=["end"],
    )
    model = bf.TabularMDP.from_counts(log)
    assert model.to_frame().to_numpy().tolist() == [
        ["a", "x", "b", 2 / 3],
        ["a", "x", "end", 1 / 3],
        ["b", "y", "a", 1],
        ["end", "x", "end", 1],
        ["end", "y", "end", 1],
    ]
    assert model.initial == pytest.approx([2 / 3, 1 / 3, 0])
    assert model.fallback == pytest.approx([0.4, 0.4, 0.2])
    assert model.transitions[1].toarray().tolist() == [[0, 0, 0], [1, 0, 0], [0, 0, 1]]


def test_counts_without_episodes_start_where_transitions_do():
    counts = bf.TransitionCounts.from_transitions([0, 1], None, [1, 2], [3, 1])
    assert bf.TabularMDP.from_counts(counts).initial == pytest.approx([0.75, 0.25, 0])


def test_rows_are_renormalised_and_input_is_left_alone():
    matrix = sp.csr_array([[0.5, 0.49999], [0, 1]])
    model = bf.TabularMDP(matrix, terminal_contexts=[1])
    assert model.transitions[0].sum(axis=1) == pytest.approx(1, abs=1e-12)
    model.transitions[0].data[:] = 0
    assert matrix[0, 1] == 0.49999
    assert model.transitions[0].sum() == pytest.approx(2)


@pytest.mark.parametrize(
    ("transitions", "options", "message"),
    [
        ([[2, 1], [0, 1]], {}, "For counts use from_counts"),
        ([[2, -1], [0, 1]], {}, "must hold probabilities"),
        ([[np.nan, 1], [0, 1]], {}, "must be finite"),
        (np.ones((2, 3)) / 3, {}, "must be square"),
        ([np.eye(2), np.eye(3)], {}, "of one shape"),
        (np.eye(2), {"fallback": [1, 1]}, "fallback must sum to one"),
        (np.eye(2), {"initial": [1]}, "initial must have shape"),
    ],
)
def test_bad_arguments(transitions, options, message):
    with pytest.raises(ValueError, match=message):
        bf.TabularMDP(transitions, **options)
