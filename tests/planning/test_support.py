import numpy as np
import pytest

import bmdp_fast as bf

# Contexts 0 and 1 share a state. Action 1 pays best, but that state has seen it only twice.
MODEL = bf.BlockMDP(np.full((2, 2, 2), 0.5), [0, 0, 1], initial=[0.5, 0.25, 0.25])
COUNTS = bf.TransitionCounts.from_transitions(
    [0, 1, 1, 2, 2, 99], [0, 0, 1, 0, 1, 1], [2, 2, 2, 0, 0, 0], [40, 59, 2, 3, 8, 1000]
)
REWARDS = np.array([[0, 1.0]] * 3)


@pytest.mark.parametrize("options", [{"horizon": 3}, {"discount": 0.5}])
def test_plans_report_their_data(options):
    found = bf.plan(MODEL, REWARDS, counts=COUNTS, **options)
    assert np.atleast_2d(found.support)[0].tolist() == [2, 2, 8]
    assert found.to_frame().own_support[:3].tolist() == [0, 2, 8]
    assert found.unseen_share == pytest.approx(1 / 3 if "horizon" in options else 0.375)
    assert "minimum 2" in str(found)
    assert bf.plan(MODEL, REWARDS, **options).support is None


@pytest.mark.parametrize(
    ("min_count", "policy"), [(2, [1, 1, 1]), (3, [0, 0, 1]), (500, [0, 0, 1])]
)
def test_rare_actions_are_barred_unless_nothing_is_better_known(min_count, policy):
    found = bf.plan(MODEL, REWARDS, discount=0.9, counts=COUNTS, min_count=min_count)
    assert found.policy.tolist() == policy


@pytest.mark.parametrize("options", [{"horizon": 3}, {"discount": 0.5}])
def test_a_penalty_steers_the_choice_but_not_the_value(options):
    mild, harsh = (bf.plan(MODEL, REWARDS, counts=COUNTS, penalty=p, **options) for p in (2, 2.2))
    assert (mild.policy == 1).all()
    assert (harsh.policy == [0, 0, 1]).all()
    assert harsh.value == pytest.approx(bf.evaluate_policy(MODEL, harsh.policy, REWARDS, **options))


def test_a_table_counts_each_context_apart():
    model = bf.TabularMDP.from_counts(COUNTS)
    found = bf.plan(model, np.tile([0, 1.0], (4, 1)), discount=0.5, counts=COUNTS, min_count=1)
    assert found.support.tolist() == [40, 2, 8, 1000]
    assert found.unseen_share == 0


def test_counts_with_other_ids_are_refused():
    with pytest.raises(ValueError, match="share no context_ids"):
        bf.plan(MODEL, REWARDS, horizon=1, counts=bf.Episodes.from_arrays([["a", "b"]]))
