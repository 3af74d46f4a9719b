import numpy as np
import pytest

import bmdp_fast as bf

P = np.full((8, 2, 2), 0.5)
P[3] = [[0.8, 0.2], [0.2, 0.8]]
MODEL = bf.BlockMDP(P, np.arange(400) % 2, action_ids=list("abcdefgh"))


def explore(source=MODEL, n_episodes=1000, **options):
    options = {"n_rounds": 4, "n_states": 2, "random_state": 0} | options
    return bf.explore(source, n_episodes, episode_length=21, **options)


def error(found):
    return bf.misclassification_rate(MODEL.decoding, found.decoder.labels_)


def test_adapting_beats_uniform_when_one_action_in_eight_tells():
    adaptive, uniform = explore(), explore(trusted_error=0)
    assert adaptive.rounds.adaptive.iloc[[0, -1]].tolist() == [False, True]
    assert not uniform.rounds.adaptive.any()
    assert error(adaptive) < error(uniform) / 3
    assert adaptive.decoder.expected_error_ < uniform.decoder.expected_error_ / 10


def test_it_stays_uniform_without_structure_and_warns_once():
    noise = bf.BlockMDP(np.full((2, 2, 2), 0.5), np.arange(100) % 2)
    with pytest.warns(bf.NoStructureWarning) as caught:
        found = explore(noise, 103, trusted_error=1)
    assert len(caught) == 1
    assert not found.rounds.adaptive.any()
    assert found.rounds.episodes.sum() == len(set(found.episodes.episode_ids)) == 103


def test_a_function_gets_the_policy_by_id():
    policies = []

    def collect(size, policy):
        policies.append(policy)
        return MODEL.simulate(size, 21, policy=policy, random_state=len(policies))

    explore(collect, 2000, n_rounds=2, uniform_share=0.4)
    assert policies[0] is None
    assert policies[1]["d"].to_numpy() == pytest.approx(0.65, abs=0.01)
    assert policies[1]["a"].to_numpy() == pytest.approx(0.05, abs=0.01)


def test_threads_change_nothing():
    one, two = (explore(n_rounds=2, n_jobs=n_jobs) for n_jobs in (1, 2))
    assert np.array_equal(one.episodes.contexts, two.episodes.contexts)


@pytest.mark.parametrize(
    ("source", "message"),
    [("env", "source must be a BlockMDP"), (lambda *_: [], "must return Episodes")],
)
def test_bad_sources(source, message):
    with pytest.raises(TypeError, match=message):
        explore(source)
