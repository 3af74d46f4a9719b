import numpy as np
import pytest
from scipy.special import rel_entr, softmax

import bmdp_fast as bf

propensities = bf.propensities


def test_counts_are_smoothed_and_every_cell_decays():
    sizes = {"n_contexts": 2, "n_actions": 2}
    found = propensities.count_shares([0, 0, 1], [0, 0, 1], smoothing=0.5, decay=0.5, **sizes)
    np.testing.assert_allclose(found, np.array([[1.25, 0.5], [0.5, 1.5]]) / 3.75)


def test_cloning_beats_counts_on_thin_data_and_mixes_with_them():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 2))
    policy = np.exp(features @ rng.normal(size=(2, 6)))
    policy /= policy.sum(1, keepdims=True)
    contexts = np.arange(1500) % 300
    actions = (rng.random((1500, 1)) > policy[contexts].cumsum(1)).sum(1)
    cloned = propensities.cloned_shares(contexts, actions, features, n_actions=6)
    counted = propensities.count_shares(contexts, actions, n_contexts=300, n_actions=6)
    assert np.abs(cloned - policy / 300).sum() < np.abs(counted - policy / 300).sum() / 3
    mixed = propensities.mixed_shares(contexts, actions, features, n_actions=6, mix=0.3)
    np.testing.assert_allclose(mixed, 0.3 * cloned + 0.7 * counted)
    assert mixed.sum() == pytest.approx(1)


@pytest.mark.parametrize("quirks", [0, 1, 3])
def test_the_tuned_mixture_is_about_as_good_as_the_best(quirks):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(200, 2))
    true = softmax(features @ rng.normal(size=(2, 6)) + quirks * rng.normal(size=(200, 6)), axis=1)
    visits = np.array(np.divmod(rng.choice(1200, 3000, p=true.ravel() / 200), 6))

    def shares(mix, visits=visits):
        return propensities.mixed_shares(*visits, features, n_actions=6, mix=mix, random_state=0)

    tuned, *fixed = (rel_entr(true / 200, shares(mix)).sum() for mix in ("auto", 0, 0.2, 0.5, 1))
    assert tuned < 1.05 * min(fixed)
    np.testing.assert_array_equal(shares("auto"), shares("auto", visits[:, ::-1]))


def test_cloning_leaves_room_for_an_action_never_taken():
    shares = propensities.cloned_shares([0, 1], [2, 2], [[0], [1]], n_actions=3)
    assert 0 < shares[0, 0] < shares[0, 2] / 10


def test_occupancy_and_chances_match_simulation():
    model = bf.generators.dirichlet_mdp(12, 3, 2, random_state=0)
    policy = np.random.default_rng(0).dirichlet([1, 1], 12)
    shares = propensities.occupancy_shares(model, policy, episode_length=6)
    log = model.simulate(20_000, 6, policy=policy, random_state=0)
    contexts, actions, _ = log.transitions()
    counted = propensities.count_shares(contexts, actions, n_contexts=12, n_actions=2)
    np.testing.assert_allclose(shares, counted, atol=0.004)
    seen = np.random.default_rng(0).multinomial(15, shares.ravel(), 20_000) > 0
    chances = propensities.observation_chance(shares, 15)
    np.testing.assert_allclose(chances.ravel(), seen.mean(0), atol=0.015)
    np.testing.assert_allclose(propensities.observation_chance([0, 1, 1e-20], 5), [0, 1, 5e-20])


def test_weights():
    found = propensities.inverse_weights([1, 0.25, 1e-4], power=0.5, floor=1 / 9)
    np.testing.assert_allclose(found, [0.5, 1, 1.5])
    assert propensities.effective_sample_size(found) == pytest.approx(9 / 3.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: propensities.count_shares([2], [0], n_contexts=2, n_actions=1), r"contexts\[0\]"),
        (lambda: propensities.count_shares([0], [0, 0], n_contexts=2, n_actions=1), "one shape"),
        (lambda: propensities.count_shares([0], [0], n_contexts=10**6, n_actions=10**4), "limit"),
        (lambda: propensities.cloned_shares([0], [0], [1.0], n_actions=1), "a row per context"),
        (lambda: propensities.mixed_shares([0], [0], [[1]], n_actions=1, mix="auto"), "5 visits"),
        (lambda: propensities.mixed_shares([0], [0], [[1]], n_actions=1, mix="best"), "mix"),
        (lambda: propensities.observation_chance([2], 1), r"shares\[0\] is 2"),
        (lambda: propensities.inverse_weights([0]), r"\(0, 1\]"),
        (lambda: propensities.effective_sample_size([1, -1]), r"weights\[1\] is -1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
