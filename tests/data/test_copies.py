import numpy as np
import pytest

import bmdp_fast as bf
from bmdp_fast.data.copies import copy_groups, episode_hashes

RNG = np.random.default_rng(0)
USERS, ARMS = RNG.integers(5, size=(300, 1)), RNG.integers(3, size=(300, 1))
PATHS = RNG.integers(10, size=(40, 11))


def bandit(rewards):
    return bf.Episodes.from_arrays(USERS, ARMS, rewards, terminated=True)


@pytest.mark.parametrize(
    "log",
    [
        bf.Episodes.from_arrays(PATHS),
        bandit(RNG.normal(size=(300, 1))),
        bf.Trajectories(RNG.normal(size=(300, 1, 2)), ARMS, 0 * ARMS, terminated=True),
    ],
    ids=["long paths", "measured rewards", "measured observations"],
)
def test_copies_share_a_number_whatever_their_order(log):
    chosen = np.random.default_rng(0).integers(len(log), size=3 * len(log))
    groups = copy_groups(log[chosen])
    assert len(np.unique(groups)) == len(np.unique(chosen))
    assert bf.misclassification_rate(chosen, groups) == 0
    np.testing.assert_array_equal(copy_groups(log[chosen[::-1]]), groups[::-1])


@pytest.mark.parametrize(
    "log",
    [
        bandit(RNG.integers(2, size=(300, 1))),
        bandit(RNG.normal(size=(5, 3))[USERS, ARMS]),
        bandit(RNG.poisson(500, size=(300, 1)) / 100),
        bf.Episodes.from_arrays([np.arange(30)] * 500 + list(PATHS)),
        bf.Trajectories(np.eye(5)[USERS], ARMS, ARMS, terminated=True),
    ],
    ids=["clicks", "a fixed table", "prices", "a usual path", "categories"],
)
def test_episodes_that_really_recur_stay_apart(log):
    assert len(np.unique(copy_groups(log))) == len(log)


def test_an_episode_has_one_hash_in_logs_with_other_ids():
    alone = bf.Episodes.from_arrays([["b", "c"]], [["go"]], [[np.nan]])
    among = bf.Episodes.from_arrays([["a", "b"], ["b", "c"]], [["do"], ["go"]], [[1], [np.nan]])
    assert (episode_hashes(among) == episode_hashes(alone)).tolist() == [False, True]
