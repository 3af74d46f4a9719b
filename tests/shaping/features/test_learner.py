import pickle
from functools import partial

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import bmdp_fast as bf
from bmdp_fast.shaping.features import learner

PAMC = partial(bf.PAMC, random_state=0, refit_every=1000)
# Quicker than the default, where that is not what is tested.
QUICK = partial(PAMC, regressor=make_pipeline(PolynomialFeatures(), LinearRegression()))


def product(observations, actions):
    return observations[:, 0] * actions[:, 0] + observations[:, 1]


def draw(seed, size=1000, reward=product, *, noise=0.1, reveal=0.3, centre=0):
    rng = np.random.default_rng(seed)
    steps = rng.normal(centre, size=(size, 3)), rng.uniform(-1, 1, (size, 1))
    rewards = reward(*steps) + noise * rng.normal(size=size)
    return *steps, np.where(rng.random(size) < reveal, rewards, np.nan)


def run(pamc, rounds, seed=0, **options):
    for each in range(rounds):
        pamc.observe(*draw([seed, each], **options))
    return pamc


def error(pamc, **options):
    *steps, true = draw(99, noise=0, reveal=1, **options)
    return np.sqrt(np.mean((pamc.predict(*steps) - true) ** 2))


def test_learns_with_intervals_and_abstains_only_far_from_its_rewards():
    pamc = run(PAMC(), 4)
    assert error(pamc) < 0.05
    *steps, rewards = draw(7, reveal=1)
    low, high = pamc.predict_interval(*steps, coverage=0.7).T
    assert np.mean((low <= rewards) & (rewards <= high)) == pytest.approx(0.7, abs=0.05)
    last = pamc.history.iloc[-1]
    assert last["coverage"] == pytest.approx(0.9, abs=0.06)
    assert last["interval_width"] == pytest.approx(2 * 1.645 * 0.1, rel=0.25)
    assert last["abstention"] < 0.03
    assert "rank" not in last
    far = draw(8, centre=-10)[:2]
    rewards, std, abstained = pamc.predict_gated(*far)
    assert abstained.all()
    assert std == pytest.approx(np.sqrt(4 / 3), rel=0.1)
    assert (pamc.shaped_rewards(*far) > rewards).all()


def test_it_abstains_where_the_features_say_nothing():
    def unrelated(observations, actions):
        return np.sin(1e4 * observations.sum(axis=1))

    pamc = run(PAMC(), 2, reward=unrelated)
    assert pamc.history["abstention"].min() > 0.95
    assert error(pamc, reward=unrelated) < 1.02 * np.sqrt(0.5)


def test_the_cells_hold_what_a_wrong_regressor_leaves():
    def bowl(observations, actions):
        return (observations**2).sum(axis=1)

    gated, alone, averages = (
        run(PAMC(regressor=LinearRegression(), **options), 3, reward=bowl, reveal=1)
        for options in ({}, {"gate": "none"}, {"gate": "threshold", "threshold": 0})
    )
    assert error(gated, reward=bowl) < 1.05 * error(averages, reward=bowl)
    assert error(gated, reward=bowl) < 0.6 * error(alone, reward=bowl)
    assert gated.history["abstention"].iloc[-1] > 0.9
    assert alone.history["abstention"].iloc[-1] == 0


def test_next_observations_and_discrete_actions():
    rng, pamc = np.random.default_rng(0), PAMC()
    now, then = rng.normal(size=(2, 1000, 2))
    actions = rng.choice([3, 9, 40], 1000)
    true = then[:, 0] - now[:, 0] + (actions == 9) * now[:, 1]
    pamc.observe(
        now, actions, np.where(np.arange(1000) < 200, true, np.nan), next_observations=then
    )
    assert np.median(abs(pamc.predict(now, actions, next_observations=then) - true)) < 1e-3
    with pytest.raises(ValueError, match="must keep the parts"):
        pamc.predict(now, actions)


def test_memory_is_bounded_and_keeps_places_that_the_policy_has_left(monkeypatch):
    monkeypatch.setattr(learner, "MOST_REWARDS", 600)
    pamc = run(PAMC(regressor=KNeighborsRegressor(3)), 1, centre=6)
    before = error(pamc, centre=6)
    size = len(pickle.dumps(run(pamc, 3, 1)))
    assert len(pickle.dumps(run(pamc, 9, 2))) < 1.2 * size
    assert pamc.history["rewards"].max() <= 600
    assert error(pamc, centre=6) < 1.5 * before
    assert not pamc.history["drifted"].any()


def test_a_full_memory_keeps_the_few_steps_that_paid(monkeypatch):
    monkeypatch.setattr(learner, "MOST_REWARDS", 600)
    pamc, goal = PAMC(regressor=KNeighborsRegressor(1), refit_every=500), [[0.1, 0, 0]]
    for seed, wait in enumerate(np.random.default_rng(0).integers(20, 180, 30)):
        pamc.observe(goal, [[0]], [1])
        pamc.observe(*draw(seed, wait, lambda *_: 0, noise=0, reveal=1))
    assert pamc._learner.memory.rewards.sum() >= 7  # One cell's share of the memory.
    assert pamc.predict(goal, [[0]]) > 0.5


def test_revealed_rewards_take_the_place_of_estimates():
    pamc, (*steps, rewards) = run(QUICK(bonus=0), 1), draw(5, 50)
    wanted = np.where(np.isnan(rewards), pamc.predict(*steps), rewards)
    np.testing.assert_array_equal(pamc.shaped_rewards(*steps, revealed=rewards), wanted)
    with pytest.raises(ValueError, match="revealed must have shape"):
        pamc.shaped_rewards(*steps, revealed=rewards[1:])


class Network:
    def __init__(self):
        self.weights = np.eye(3)

    def __call__(self, batch):
        return batch @ self.weights


def test_an_encoder_may_be_trained_beside_it():
    pamc = QUICK(encoder=(network := Network()))
    for each in range(4):
        run(pamc, 1, each)
        network.weights[:] = np.random.default_rng(each).normal(size=(3, 3))
        assert error(pamc) < 0.08
    assert error(run(QUICK(encoder=PCA(3)), 1)) < 0.08 < 0.3 < error(run(QUICK(encoder=PCA(1)), 1))


def test_images_are_reduced_to_their_components():
    rng = np.random.default_rng(0)
    frames, which = rng.integers(256, size=(4, 24, 24), dtype=np.uint8), rng.integers(4, size=100)
    pamc = PAMC(refit_every=100, regressor=LinearRegression(), random_state=0)
    pamc.observe(frames[which], 0 * which, which)
    np.testing.assert_allclose(pamc.predict(frames, [0] * 4), range(4), atol=1e-6)


@pytest.mark.parametrize("change", [np.negative, lambda rewards: rewards - 5])
def test_recovers_from_a_change_between_two_refits(change):
    def changed(*steps):
        return change(product(*steps))

    watchful, blind = (QUICK(detect_drift=on) for on in (True, False))
    for pamc in (watchful, blind):
        run(pamc, 4).observe(*draw(5, 500))
        run(pamc, 4, 1, size=500, reward=changed)
    assert watchful.history["drifted"].sum() == 1
    assert error(watchful, reward=changed) < 0.06 < 1 < error(blind, reward=changed)


def test_a_move_of_the_policy_or_more_noise_is_not_drift():
    def wavy(observations, actions):
        return np.sin(observations[:, 0]) * observations[:, 1]

    pamc = PAMC()
    for each, (centre, noise) in enumerate([(0, 0.1), (0, 0.1), (3, 0.1), (6, 0.1), (6, 3)]):
        run(pamc, 1, each, reward=wavy, centre=centre, noise=noise, reveal=0.15)
    assert not pamc.history["drifted"].any()


def test_rnd_favours_places_that_were_not_visited():
    pamc = run(QUICK(bonus="rnd"), 8, reward=lambda *_: 0, noise=1)
    near, far = (
        (pamc.shaped_rewards(*steps, revealed=np.full(1000, -9)) + 9).mean()
        for steps in (draw(9, centre=centre)[:2] for centre in (0, 4))
    )
    assert 0 < near < far / 3
    assert far == pytest.approx(0.5, rel=0.05)


def test_ctrl_c_in_rnd_reaches_the_caller_and_loses_no_reward(monkeypatch):
    def press(*_):
        raise KeyboardInterrupt

    pamc, data = QUICK(bonus="rnd"), draw(0)
    with monkeypatch.context() as patch:
        patch.setattr("bmdp_fast.shaping.features.novelty.Distillation._run", press)
        with pytest.raises(KeyboardInterrupt):
            pamc.observe(*data)
    pamc.refit()
    assert pamc.history["rewards"].tolist() == [np.isfinite(data[2]).sum()]


@pytest.mark.parametrize("bonus", [0.5, "rnd"])
def test_bonuses_add_up_to_less_than_a_goal_however_little_it_pays(bonus):
    pamc = run(QUICK(bonus=bonus), 1, reward=lambda *_: 0, noise=0)
    far, zeros = draw(9, centre=4)[:2], np.zeros(1000)
    assert not pamc.shaped_rewards(*far).any()
    pamc.observe([[0, 0, 0]], [[0]], [1e-6])
    assert 0 < pamc.shaped_rewards(*far, revealed=zeros).max() / (1 - 0.95) < 1e-6


def test_an_action_that_was_never_revealed_is_novel():
    observations, _, rewards = draw(0, reward=lambda seen, _: seen[:, 0])
    pamc = QUICK()
    pamc.observe(observations, np.zeros(1000, int), rewards)
    assert pamc.predict_gated([[0, 0, 0]] * 2, [0, 1]).abstained.tolist() == [False, True]


@pytest.mark.parametrize(("bonus", "shape"), [(0.5, (3,)), ("rnd", (24, 24))])
def test_it_is_stored_without_pickle_and_goes_on_exactly(tmp_path, bonus, shape):
    def batch(seed, size):
        rng = np.random.default_rng(seed)
        now, then = rng.integers(256, size=(2, size, *shape), dtype=np.uint8)
        actions, paid = rng.integers(3, size=size), now.reshape(size, -1).mean(axis=1)
        rewards = np.where(rng.random(size) < 0.15, paid + actions, np.nan)
        return (now, actions, rewards), {"next_observations": then}

    def go_on(pamc, seed, sizes):
        for size in sizes:
            data, following = batch([seed, size], size)
            pamc.observe(*data, **following)
        return pamc.shaped_rewards(*data[:2], **following)

    steady = PAMC(bonus=bonus, refit_every=250)
    go_on(steady, 0, (260, 20, 7))
    bf.save(steady, tmp_path / "pamc")
    stopped = bf.load(tmp_path / "pamc")
    for sizes in (5,), (240,):
        np.testing.assert_array_equal(go_on(stopped, 1, sizes), go_on(steady, 1, sizes))
    assert len(stopped.history) == 2
    assert stopped.history.equals(steady.history)


def test_single_steps_pickles_and_forgetting():
    single, batch, data = QUICK(), QUICK(), draw(0)
    buffer = np.empty((1, 3))
    for observation, action, reward in zip(*data, strict=True):
        buffer[0] = observation  # Environments reuse their arrays.
        single.observe(buffer, [action], [reward])
    batch.observe(*data)
    copy = pickle.loads(pickle.dumps(batch))
    assert error(run(single, 1, 1)) == error(run(batch, 1, 1)) == error(run(copy, 1, 1))
    batch.observe(*draw(3, 100))
    batch.forget()
    assert not batch.predict(*data[:2]).any()
    assert error(run(batch, 1, reward=lambda *_: 7, noise=0), reward=lambda *_: 7) < 1e-12


@pytest.mark.parametrize("seed", range(8))
def test_any_small_stream_gets_finite_answers(seed):
    rng = np.random.default_rng(seed)
    pamc = PAMC(
        refit_every=1, gate=["blend", "threshold", "none"][seed % 3], bonus=["rnd", 1][seed % 2]
    )
    for size in (0, 1, 2, 40):
        steps = rng.normal(size=(size, 2)) * (seed // 4), np.zeros(size, dtype=int)
        rewards = [0, 5, rng.integers(2, size=size), 1e6 * rng.standard_cauchy(size)][seed % 4]
        pamc.observe(*steps, np.zeros(size) + rewards)
        assert np.isfinite(pamc.shaped_rewards([[0, 0], [1e200, 3]], [0, 5])).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PAMC(rank=2), "rank cannot be used on features"),
        (lambda: PAMC(4, 2, bonus="rnd"), "cannot be used with a table"),
        (lambda: PAMC(4), "n_actions must be an integer"),
        (lambda: PAMC(regressor=LinearRegression), "regressor must be an object"),
        (lambda: PAMC(encoder="pca"), "encoder must be"),
        (lambda: PAMC().observe([1.0, 2, 3], [0.5], 1), "single step in a list"),
        (lambda: PAMC().observe([[np.nan]], [0], [1]), r"observations\[0, 0\] is nan"),
        (lambda: PAMC().observe(["a"], [0], [1]), "array of numbers"),
        (lambda: PAMC().refit(propensity=[[1]]), "is for a table"),
        (lambda: PAMC(4, 2).predict(0, 0, next_observations=1), "on features"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_bad_encoder_warns_and_save_refuses(tmp_path):
    with pytest.warns(RuntimeWarning, match="a row per sample"):
        pamc = run(PAMC(encoder=np.sum), 1)
    with pytest.raises(TypeError, match="Use pickle"):
        bf.save(pamc, tmp_path / "pamc")
