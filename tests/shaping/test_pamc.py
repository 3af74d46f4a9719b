import pickle
from functools import partial

import numpy as np
import pytest
from sklearn.base import clone

import bmdp_fast as bf
from bmdp_fast.shaping import pamc as module

SHAPE = (80, 15)
GRID = np.indices(SHAPE)
PAMC = partial(bf.PAMC, *SHAPE, random_state=0)


def table(seed=0, rank=2):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(SHAPE[0], rank)) @ rng.normal(size=(rank, SHAPE[1])) / rank**0.5


def steps(true, count, seed=1, *, noise=0.3, reveal=0.2, policy=None):
    rng = np.random.default_rng(seed)
    contexts, actions = rng.integers(SHAPE[0], size=count), rng.choice(SHAPE[1], count, p=policy)
    rewards = true[contexts, actions] + noise * rng.normal(size=count)
    return contexts, actions, np.where(rng.random(count) < reveal, rewards, np.nan)


def run(pamc, true, rounds, seed=1, **options):
    for each in range(rounds):
        pamc.observe(*steps(true, 2000, [seed, each], **options))
    return pamc


def error(pamc, true):
    return np.linalg.norm(pamc.predict(*GRID) - true) / np.linalg.norm(true)


def test_learns_a_low_rank_table_and_keeps_a_history():
    pamc = run(PAMC(), table(), 10)
    assert (
        error(pamc, table())
        < 0.15
        < 0.25
        < error(run(PAMC(refit_every=None), table(), 10), table())
    )
    history = pamc.history
    assert history["step"].tolist() == list(range(2000, 20_001, 2000))
    last = history.iloc[-1]
    assert (last["rank"], history["drifted"].sum()) == (2, 0)
    assert last["abstention"] < 0.1
    widths = np.diff(pamc.predict_interval(*GRID))
    assert last["interval_width"] == pytest.approx(widths.mean(), rel=0.01)
    assert 0.5 < last["overlap"] <= 1
    assert last["effective_sample_size"] == pytest.approx(1200 * (1 - np.exp(-10 / 3)), rel=0.03)
    assert history["coverage"][5:].mean() == pytest.approx(0.91, abs=0.03)
    contexts, actions, rewards = steps(table(), 3000, 9, reveal=1)
    low, high = pamc.predict_interval(contexts, actions, coverage=0.7).T
    assert np.mean((low <= rewards) & (rewards <= high)) == pytest.approx(0.7, abs=0.05)


def test_before_a_refit_it_gives_averages_and_abstains():
    pamc = PAMC()
    pamc.refit()
    assert (pamc.predict(0, 0), pamc.shaped_rewards(0, 0)) == (0, 0)
    pamc.observe([0, 0, 1, 2], 0, [1, 2, 6, np.nan])
    assert pamc.predict([0, 1, 2], 0).tolist() == [1.5, 6, 3]
    assert pamc.predict_gated(0, 0).abstained
    assert np.isinf(pamc.predict_interval(0, 0)).all()
    assert (pamc.n_steps, len(pamc.history)) == (4, 0)


def test_single_steps_equal_a_batch_and_a_call_refits_once():
    data = steps(table(), 3000)
    single, batch = PAMC(refit_every=3000), PAMC(refit_every=100)
    for step in zip(*data, strict=True):
        single.observe(*step)
    batch.observe(*data)
    assert len(batch.history) == len(single.history) == 1
    np.testing.assert_array_equal(single.predict(*GRID), batch.predict(*GRID))


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(module, "MAX_HISTORY", 3)
    pamc = run(PAMC(rank=2), table(), 4)
    size = len(pickle.dumps(pamc))
    assert len(pickle.dumps(run(pamc, table(), 8, seed=2))) < 1.01 * size
    assert len(pamc.history) == 3


def test_a_refit_starts_warm():
    pamc = run(PAMC(), table(), 1, reveal=1)
    cold = pamc._learner.model.model.n_iter
    pamc.observe(*steps(table(), 2000, 5, reveal=0.02))
    assert pamc._learner.model.model.n_iter < 0.8 * cold


def test_the_gate_protects_a_full_rank_table():
    true = table(rank=200)
    gated, averages, ungated = (
        run(PAMC(**options), true, 8) for options in ({}, {"refit_every": None}, {"gate": "none"})
    )
    assert error(gated, true) / 1.02 < error(averages, true) < error(ungated, true) / 1.5
    assert gated.history["abstention"].iloc[-1] > 0.9
    assert ungated.history["abstention"].iloc[-1] == 0


def test_the_papers_threshold():
    averages = run(PAMC(refit_every=None), table(), 3).predict(*GRID)
    never, tuned, always = (
        run(PAMC(gate="threshold", threshold=threshold), table(), 3).predict_gated(*GRID)
        for threshold in (0, "auto", 100)
    )
    np.testing.assert_allclose(never.rewards, averages)
    np.testing.assert_allclose(always.rewards, run(PAMC(), table(), 3).predict(*GRID))
    assert 0 == always.abstained.mean() < tuned.abstained.mean() < never.abstained.mean() == 1


def test_the_papers_rank_rule():
    true = 10 * table(1, rank=1) + table(2, rank=2)
    ranks = [
        run(PAMC(rank=rank), true, 4, reveal=1).history["rank"].iloc[-1]
        for rank in ("energy", 2, "auto")
    ]
    assert ranks == [1, 2, 3]


def test_the_bonus_goes_only_where_it_abstains():
    def custom(contexts, actions, counts):
        return 100 * contexts + actions + counts / 10

    data = steps(table(), 2000)
    counts = np.zeros(SHAPE)
    np.add.at(counts, data[:2], ~np.isnan(data[2]))
    for bonus in (0, 2, custom):
        pamc = PAMC(bonus=bonus)
        pamc.observe(*data)
        rewards, std, abstained = pamc.predict_gated(*GRID)
        assert 0 < abstained.mean() < 1
        if bonus is custom:
            wanted = custom(*GRID, counts)
        else:
            wanted = bonus * np.minimum(table().std() / np.sqrt(1 + counts), std)
            shown = data[2][~np.isnan(data[2])]
            most = np.maximum(shown - rewards[..., None], 0).mean(axis=-1)
            wanted = np.minimum(wanted, most) * np.isnan(data[2]).mean()
        np.testing.assert_allclose(
            pamc.shaped_rewards(*GRID) - rewards, wanted * abstained, rtol=0.15, atol=1e-12
        )


@pytest.mark.parametrize("refit_every", [2000, None])
def test_the_bonus_never_turns_a_cost_into_a_gain(refit_every):
    cliffs = np.where(np.random.default_rng(0).random(SHAPE) < 0.1, -100.0, -1.0)
    pamc = run(PAMC(refit_every=refit_every), cliffs, 2, noise=0)
    assert pamc.shaped_rewards(*GRID).max() == pytest.approx(-1, abs=0.01)


@pytest.mark.parametrize("refit_every", [2000, None])
def test_shaped_rewards_follow_the_rewards_units(refit_every):
    contexts, actions, rewards = steps(table(rank=200), 2000)
    found = []
    for unit in (1, 1e-6):
        pamc = PAMC(refit_every=refit_every)
        pamc.observe(contexts, actions, unit * rewards)
        found.append((pamc.shaped_rewards(*GRID) - pamc.predict(*GRID)) / unit)
    assert found[0].mean() > 0.1
    np.testing.assert_allclose(*found, atol=1e-4)


@pytest.mark.parametrize("penalty", [0, -100])
def test_bonuses_add_up_to_less_than_a_small_rare_reward(penalty):
    true = np.zeros(SHAPE)
    true[0], true[1] = 0.001, penalty
    pamc = run(PAMC(refit_every=None), true, 2, noise=0)
    contexts, actions, rewards = steps(true, 2000, [1, 0], noise=0)
    shown = ~np.isnan(rewards) & (contexts != 1)
    known = contexts[shown], actions[shown]
    bonus = (pamc.shaped_rewards(*known) - pamc.predict(*known)).mean()
    assert 0 < bonus < 1.5 * 0.001 / SHAPE[0]


def test_there_is_no_bonus_until_a_reward_is_withheld():
    pamc = run(PAMC(), table(rank=200), 1, reveal=1)
    assert pamc.predict_gated(*GRID).abstained.any()
    np.testing.assert_array_equal(pamc.shaped_rewards(*GRID), pamc.predict(*GRID))
    assert (run(pamc, table(rank=200), 1).shaped_rewards(*GRID) > pamc.predict(*GRID)).any()


def test_it_clones_and_checks_new_parameters():
    used = run(PAMC(rank=2, bonus=1), table(), 1)
    fresh = clone(used)
    assert (fresh.n_steps, fresh.get_params()) == (0, used.get_params())
    np.testing.assert_array_equal(run(fresh, table(), 1).predict(*GRID), used.predict(*GRID))
    assert clone(used).set_params(n_contexts=90).predict(85, 0) == 0
    assert used.set_params(bonus=0).n_steps == 2000
    for bad, message in ("n_contexts", "cannot change"), ("gate", "must be"), ("x", "no parameter"):
        with pytest.raises(ValueError, match=message):
            used.set_params(**{bad: 90})


def test_rare_clicks_are_taken_for_neither_factors_nor_spikes():
    rng, gated, averaged = np.random.default_rng(0), PAMC(), PAMC(refit_every=None)
    for seed in range(3):
        contexts, actions, rewards = steps(table(), 2000, seed)
        clicks = np.where(np.isnan(rewards), np.nan, rng.random(2000) < 0.03)
        for pamc in (gated, averaged):
            pamc.observe(contexts, actions, clicks)
    rate = np.full(SHAPE, 0.03)
    assert error(gated, rate) < error(averaged, rate) / 2


def test_propensities_decay_with_the_half_life():
    overlaps = []
    for half_life in (300, 1e9):
        pamc = run(PAMC(half_life=half_life), table(), 1)
        overlaps.append(run(pamc, table(), 1, policy=np.eye(15)[0]).history["overlap"].iloc[-1])
    assert overlaps[0] < 0.8 * overlaps[1]


def test_weights_and_given_propensities_remove_selection_bias():
    true, rng = table(rank=200), np.random.default_rng(0)
    chance = np.where(true > 0, 0.9, 0.15)
    seen, means = rng.random(SHAPE) < chance, []
    for power in (0, 1):
        pamc = PAMC(gate="none", weight_power=power)
        pamc.observe(*np.nonzero(seen), true[seen])
        pamc.refit(propensity=chance)
        means.append(abs(pamc.predict(*GRID).mean() - true.mean()))
    assert means[1] < means[0] / 3


def test_the_sparse_term_keeps_spikes_out_of_other_cells():
    true = table()
    spikes = np.random.default_rng(3).random(SHAPE) < 0.03
    robust, plain = (
        np.linalg.norm(
            (run(PAMC(robust=robust), true + 15 * spikes, 4).predict(*GRID) - true)[~spikes]
        )
        for robust in ("auto", False)
    )
    assert robust < plain / 1.5


def test_recovers_after_the_rewards_change():
    watchful, blind = (
        run(run(PAMC(detect_drift=on), table(), 6), table(5), 5, 2) for on in (True, False)
    )
    assert error(watchful, table(5)) < 0.25 < 0.6 < error(blind, table(5))
    assert watchful.history["drifted"].tolist() == [0] * 6 + [1] + [0] * 4


@pytest.mark.parametrize("seed", range(3))
def test_a_new_pattern_is_found_though_its_rewards_come_slowly(seed):
    rng, pamc = np.random.default_rng(seed), PAMC(refit_every=None)
    for true in (table(), table(5)):
        for _ in range(8):
            cells = rng.integers((10, 8), size=(40, 2)).T
            pamc.observe(*cells, true[*cells] + 0.5 * rng.normal(size=40))
            pamc.refit()
    assert not pamc.history["drifted"][:8].any()
    assert pamc.history["drifted"][8:].max() == 1


def test_rewards_from_just_before_a_change_are_shed_too(tmp_path):
    pamc = run(PAMC(), table(), 6)
    for true in (table(), table() - 10):
        pamc.observe(*steps(true, 1000, 3))
    bf.save(pamc, tmp_path / "pamc")
    pamc = run(bf.load(tmp_path / "pamc"), table() - 10, 5, 2)
    assert abs(pamc.predict(*GRID) - table() + 10).max() < 1.5


@pytest.mark.parametrize("told", [True, False])
def test_the_bonus_is_capped_by_the_best_reward_since_a_change(told):
    pamc, costs = run(PAMC(), table() + 10, 2), -1.0 * (table(rank=200) > 0.5)
    if told:
        pamc.forget()
    assert run(pamc, costs, 3, noise=0).shaped_rewards(*GRID).max() < 1e-6


@pytest.mark.parametrize("part", [np.s_[:, 3], np.s_[7]], ids=["an action", "a context"])
def test_a_change_in_one_column_or_row_resets_it_alone(part):
    after = table()
    after[part] += 3
    pamc = run(run(PAMC(), table(), 15), after, 15, 2)
    assert abs((pamc.predict(*GRID) - after)[part].mean()) < 0.3
    assert pamc.history["drifted"].max() == after[part].size / after.size


def test_a_moved_goal_resets_only_its_cells():
    before, after = np.zeros((2, *SHAPE))
    before[0, 0] = after[5, 5] = 1
    pamc = PAMC(refit_every=1)
    for true in (before, before, after):
        pamc.observe(*steps(true, 20_000, noise=0, reveal=1))
    assert pamc.history["drifted"].tolist() == [0, 0, 2 / 1200]
    np.testing.assert_allclose(pamc.predict(*GRID), after, atol=1e-6)


@pytest.mark.parametrize("kind", ["clicks", "wild", "noisy action", "louder", "payouts"])
def test_awkward_noise_is_not_drift(kind):
    rng, pamc = np.random.default_rng(0), PAMC(rank=0)
    for each in range(20):
        policy = np.eye(15)[0] if kind in ("noisy action", "payouts") and each >= 15 else None
        contexts, actions, _ = steps(table(), 2000, each, policy=policy)
        rewards = {
            "clicks": 1.0 * (rng.random(2000) < 0.05),
            "wild": rng.standard_t(2, 2000),
            "noisy action": rng.normal(size=2000) * np.where(actions == 0, 10, 0.1),
            "louder": rng.normal(size=2000) * (1 if each < 15 else 10),
            "payouts": rng.normal(size=2000) + 100 * (actions == 0) * (rng.random(2000) < 0.03),
        }[kind]
        pamc.observe(contexts, actions, rewards)
    assert pamc.history["drifted"].sum() < 0.005


def test_a_loop_through_new_cells_is_not_drift_and_its_change_spares_the_others():
    true = table(rank=200)
    pamc, contexts = PAMC(refit_every=1), np.tile([0, 1, 2], 200)
    pamc.observe(*GRID[:, 3:], true[3:])
    for first in (3.0, 3.0, -3.0):
        pamc.observe(contexts, 0, np.where(contexts == 0, first, 3.0))
    assert pamc.history["drifted"].tolist() == [0, 0, 0, 1 / true.size]


def test_forget():
    pamc = run(PAMC(detect_drift=False), table(), 3)
    pamc.forget()
    assert not pamc.predict(*GRID).any()
    assert error(run(pamc, table(5), 5), table(5)) < 0.25


def test_a_failed_refit_warns_and_keeps_the_last_completion(monkeypatch):
    def fail(*_):
        raise np.linalg.LinAlgError("singular")

    pamc = run(PAMC(), table(), 3)
    before = pamc.predict(*GRID)
    with monkeypatch.context() as patch:
        patch.setattr("bmdp_fast.shaping.tabular.learner.complete_table", fail)
        with pytest.warns(RuntimeWarning, match="singular"):
            pamc.refit()
    np.testing.assert_array_equal(pamc.predict(*GRID), before)
    assert len(run(pamc, table(), 1).history) == 4


@pytest.mark.parametrize("how", ["save", "pickle"])
def test_resumes_exactly(tmp_path, how):
    pamc = run(PAMC(), table(), 3)
    pamc.observe(*steps(table(), 700))
    bf.save(pamc, tmp_path / "pamc")
    copy = bf.load(tmp_path / "pamc") if how == "save" else pickle.loads(pickle.dumps(pamc))
    first, second = (run(each, table(), 2, seed=7) for each in (pamc, copy))
    np.testing.assert_array_equal(first.shaped_rewards(*GRID), second.shaped_rewards(*GRID))
    assert first.history.equals(second.history)


@pytest.mark.parametrize("seed", range(20))
def test_any_small_stream_gets_finite_answers(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 7, size=2).tolist()
    gate, rank = ["blend", "threshold", "none"][seed % 3], ["auto", "energy"][seed % 2]
    pamc = bf.PAMC(*shape, refit_every=3, gate=gate, rank=rank, random_state=0)
    for _ in range(12):
        rewards = [0.0, 5.0, rng.integers(3), 1e6 * rng.standard_cauchy()][seed % 4]
        pamc.observe(*rng.integers(shape), rewards if rng.random() < 0.7 else np.nan)
        assert np.isfinite(pamc.shaped_rewards(*np.indices(shape))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bf.PAMC(10**6, 100), "past the limit"),
        (lambda: PAMC(rank=16), "rank must be at most 15"),
        (lambda: PAMC(threshold=0.3), "no effect unless"),
        (lambda: PAMC(gate="hard"), "gate must be"),
        (lambda: PAMC(robust=2), "robust must be"),
        (lambda: PAMC().observe(80, 0, 1.0), "contexts must lie in 0 .. 79"),
        (lambda: PAMC().predict(0, -1), "actions must lie"),
        (lambda: PAMC().observe(0, 0, np.inf), "finite or NaN"),
        (lambda: PAMC().observe([0, 1], [0, 1], [1.0]), "rewards must have shape"),
        (lambda: PAMC().predict([0, 1], [0, 1, 2]), "one shape"),
        (lambda: PAMC().refit(propensity=[0.5]), "propensity must have shape"),
        (lambda: PAMC(bonus=lambda *_: [1, 2]).shaped_rewards(0, 0), "bonus must have shape"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
