import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bmdp_fast as bf

Counts = bf.TransitionCounts
STEP = st.tuples(st.sampled_from([-3, 0, 1, 7, 10**12]), st.sampled_from(["a", "b", "NA"]))
LOG = st.lists(st.lists(STEP, min_size=2, max_size=6), min_size=1, max_size=5)


def count(log):
    contexts = [[context for context, _ in episode] for episode in log]
    actions = [[action for _, action in episode[:-1]] for episode in log]
    return Counts.from_episodes(bf.Episodes.from_arrays(contexts, actions))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(LOG, LOG)
def test_merging_equals_counting_together_in_any_order(first, second):
    together = count(first + second)
    assert count(first) + count(second) == together == count(second[::-1] + first)
    assert together != count(first)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(LOG)
def test_frames_matrices_and_splits_lose_nothing(log):
    counts = count(log)
    frame = counts.to_frame()
    assert Counts.from_transitions(*(frame[name] for name in frame)).to_frame().equals(frame)
    ids = {"context_ids": counts.context_ids, "action_ids": counts.action_ids}
    assert Counts.from_matrices(counts.matrices, starts=counts.starts, **ids) == counts
    train, test = counts.split(0.5, random_state=0)
    assert train + test == counts


def test_thinning_holds_out_the_share_asked():
    test = Counts.from_matrices(np.full((10, 10), 100)).split(0.3, random_state=0)[1]
    assert 2800 < test.n_transitions < 3200


def test_counts_pass_32_bits():
    counts = count([[(0, "a"), (1, "a"), (0, "a")]])
    for _ in range(40):
        counts += counts
    assert counts.n_transitions == 2**41
    assert counts.matrices[0][0, 1] == 2**40


def test_an_episode_of_one_context_counts_as_a_start_only():
    counts = Counts.from_episodes(bf.Episodes.from_arrays([[4], [5]]))
    assert (counts.n_transitions, counts.starts.tolist()) == (0, [1, 1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Counts.from_matrices(np.ones((2, 3))), "square"),
        (lambda: Counts.from_matrices([[0.5, 1], [1, 1]]), "whole numbers"),
        (lambda: Counts.from_matrices([[-1, 1], [1, 1]]), "whole numbers"),
        (lambda: Counts.from_matrices(np.eye(2), context_ids=["b", "a"]), "sorted"),
        (lambda: Counts.from_transitions([0, 1], None, [1]), "as long as contexts"),
        (lambda: Counts.from_transitions([0], None, ["a"]), "integer and text"),
        (lambda: Counts.from_transitions([0], None, [1], terminal_contexts=[0]), "leave the term"),
        (lambda: Counts.from_episodes([[0, 1]]), "must be Episodes"),
        (
            lambda: Counts.from_episodes(bf.Episodes.from_arrays([0, 1], [0], n_actions=70_000)),
            "limits",
        ),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
