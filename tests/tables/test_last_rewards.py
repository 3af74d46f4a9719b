"""A reward on a last row is kept where the log settles whose it is, and refused elsewhere."""

import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf

N, LAST = 40, np.arange(120) % 3 == 2


@pytest.fixture(params=["ids", "features"])
def read(request):
    if request.param == "ids":
        return bf.Episodes.from_frame
    return lambda frame, **options: bf.Trajectories.from_frame(
        frame.rename(columns={"context": "level"}), **options
    )


def steps(**changes):
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(1, 3, size=3 * N) for name in ("context", "action", "reward")}
    return pd.DataFrame(columns).assign(episode=np.arange(3 * N) // 3, **changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"reward": LAST * (np.arange(3 * N) % 2)},
        {"reward": np.where(LAST, 4.0, np.nan), "done": LAST},
        {"action": np.where(LAST, "buy", "look")},
    ],
)
def test_last_rows_that_differ_from_all_others_end_their_episodes(read, changes):
    log = read(frame := steps(**changes))
    assert log.terminated.all()
    np.testing.assert_array_equal(log.rewards, frame.reward)


def test_contexts_that_are_never_left_end_their_episodes():
    log = bf.Episodes.from_frame(frame := steps(context=np.where(LAST, "till", "aisle")))
    assert log.terminated.all()
    np.testing.assert_array_equal(log.rewards, frame.reward)


@pytest.mark.parametrize(
    "changes", [{}, {"done": LAST}, {"context": np.arange(3 * N)}, {"timeout": False}]
)
def test_last_rows_like_any_other_are_refused_with_the_choices(read, changes):
    with pytest.raises(ValueError, match=r'row 2: 40 non-zero.*terminated=True.*gaps="split"'):
        read(steps(**changes))
    assert read(steps(**changes), terminated=True).n_transitions == 3 * N


@pytest.mark.parametrize("changes", [{"timeout": LAST}, {"terminal": False}])
def test_an_episode_that_is_said_to_be_cut_off_gets_no_ending(read, changes):
    with pytest.warns(UserWarning, match="40 non-zero reward.*cut off"):
        log = read(steps(reward=1 * LAST, **changes))
    assert (log.n_transitions, log.terminated.any()) == (2 * N, False)


@pytest.mark.parametrize(("given", "kept"), [([0, 0, 5], [0, 5]), ([np.nan, 1, 5], [1, 5])])
def test_a_reward_with_no_action_is_for_arriving(read, given, kept):
    log = read(steps(action=np.where(LAST, None, "go"), reward=given * N, terminal=LAST))
    assert log.rewards.tolist() == kept * N


def test_a_reward_that_may_be_for_arriving_or_a_bonus_is_refused(read):
    with pytest.raises(ValueError, match=r"40 non-zero.*arrival_reward"):
        read(steps(action=np.where(LAST, None, "go"), reward=[0, 1, 5] * N))
