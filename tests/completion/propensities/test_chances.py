import numpy as np
import pytest

from bmdp_fast.completion.propensities.chances import logged_chances

POLICY = np.random.default_rng(0).dirichlet(np.full(30, 2.0))
ROWS = np.arange(2000).repeat(12)
COLUMNS = np.random.default_rng(1).choice(30, len(ROWS), p=POLICY)


def test_probabilities_of_actions_become_the_share_of_contexts_that_saw_them():
    seen = np.zeros((2000, 30))
    seen[ROWS, COLUMNS] = 1
    chances = logged_chances(ROWS, COLUMNS, None, POLICY[COLUMNS])
    np.testing.assert_allclose(chances, seen.mean(axis=0)[COLUMNS], atol=0.04)
    np.testing.assert_allclose(logged_chances(ROWS, COLUMNS, chances, None), chances)
    with pytest.warns(UserWarning, match="read as probabilities of actions"):
        np.testing.assert_allclose(logged_chances(ROWS, COLUMNS, POLICY[COLUMNS], None), chances)


def test_shares_of_all_visits_get_a_warning():
    with pytest.warns(UserWarning, match="observation_chance"):
        logged_chances(ROWS, COLUMNS, POLICY[COLUMNS] / 2000, None)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="not both"):
        logged_chances(ROWS, COLUMNS, POLICY[COLUMNS], POLICY[COLUMNS])
    with pytest.raises(ValueError, match="action_probability"):
        logged_chances(ROWS, COLUMNS, None, 0 * ROWS)
