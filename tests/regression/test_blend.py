import numpy as np
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

from bmdp_fast.regression import blend, linear

rng = np.random.default_rng(0)
TABLE, WEIGHTS = rng.normal(size=(300, 20)), rng.uniform(0.1, 2, 300)


def test_ridge_is_least_squares_on_a_clear_signal_and_flat_on_noise(monkeypatch):
    monkeypatch.setattr(linear, "BLOCK", 64)
    noise = rng.normal(size=300)
    rewards = 5 + 30 * TABLE.sum(axis=1) + noise
    found = blend.Expanded.fit(np.asarray, TABLE, rewards, WEIGHTS).predict(TABLE)[:, 0]
    wanted = LinearRegression().fit(TABLE, rewards, WEIGHTS).predict(TABLE)
    np.testing.assert_allclose(found, wanted, atol=0.1)
    assert blend.Expanded.fit(np.asarray, TABLE, noise, WEIGHTS).predict(TABLE).std() < 0.1


def test_the_blend_is_judged_on_held_out_runs():
    table, rewards = np.repeat(TABLE[:60], 5, axis=0), np.repeat(rng.normal(size=60), 5)
    candidates = [
        lambda x, y, _: KNeighborsRegressor(1).fit(x, y),
        lambda x, y, _: DummyRegressor().fit(x, y),
    ]
    _, held_out = blend.fit_blend(candidates, table, rewards, np.ones(300), rng)
    assert np.mean((held_out - rewards) ** 2) > 0.8 * rewards.var()


def test_few_rewards_teach_the_distance_to_a_goal():
    rng = np.random.default_rng(1)
    table = rng.normal(size=(1150, 8))
    rewards = -np.linalg.norm(table[:, :3] - table[:, 3:6], axis=1)
    candidates = blend.default_candidates(table[:150], (6, 2), table[:15])
    model, _ = blend.fit_blend(candidates, table[:150], rewards[:150], np.ones(150), rng)
    errors = model.predict(table[150:], np.zeros(1000)) - rewards[150:]
    assert np.mean(errors**2) < 0.15 * rewards.var()
