import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import bmdp_fast as bf
from bmdp_fast import PreferenceCompleter

SHAPE = (40, 12)
CELLS = np.indices(SHAPE).reshape(2, -1).T


def low_rank(seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(SHAPE[0], 2)) @ rng.normal(size=(2, SHAPE[1])) / 2**0.5


def lead(true, first, second):
    return true[*first.T].sum(axis=0) - true[*second.T].sum(axis=0)


def compare(true, n_pairs, length=3, seed=1):
    rng = np.random.default_rng(seed)
    first, second = rng.integers(true.shape, size=(2, n_pairs, length, 2))
    return first, second, 1.0 * (rng.random(n_pairs) < expit(lead(true, first, second)))


def correlation(completer, true):
    return np.corrcoef(completer.predict(CELLS), true.ravel())[0, 1]


@pytest.fixture(scope="module")
def fitted():
    return PreferenceCompleter(random_state=0).fit(*compare(low_rank(), 2500))


def test_a_low_rank_table_is_found_on_its_own_scale(fitted):
    true = low_rank().ravel()
    assert fitted.rank_ == 2
    assert np.std(fitted.predict(CELLS) - true) < 0.35 * true.std()
    assert fitted.predict(CELLS).mean() == pytest.approx(0, abs=0.01)


def test_a_full_rank_table_is_left_to_the_cells_own_terms(fitted):
    true = np.random.default_rng(0).normal(size=SHAPE)
    completer = PreferenceCompleter(random_state=0).fit(*compare(true, 2500))
    assert correlation(completer, true) > 0.84
    assert completer.misfit_ > 0.5 > fitted.misfit_


def test_chances_and_intervals_are_calibrated(fitted):
    true = low_rank()
    first, second, preferred = compare(true, 5000, seed=2)
    chances = fitted.predict_proba(first, second)
    np.testing.assert_allclose(chances + fitted.predict_proba(second, first), 1)
    for part in np.array_split(np.argsort(chances), 5):
        assert preferred[part].mean() == pytest.approx(chances[part].mean(), abs=0.05)
    assert fitted.score(first, second, preferred) == np.mean((chances > 0.5) == preferred)
    low, high = fitted.predict_interval(CELLS).T
    centred = true.ravel() - true.mean()
    assert 0.85 < np.mean((low < centred) & (centred < high)) < 0.99


def test_the_order_of_the_pairs_and_the_threads_do_not_matter():
    data, order = compare(low_rank(), 300), np.random.default_rng(0).permutation(300)
    one = PreferenceCompleter(random_state=0).fit(*data)
    other = PreferenceCompleter(random_state=0, n_jobs=2).fit(*(part[order] for part in data))
    np.testing.assert_allclose(one.predict(CELLS), other.predict(CELLS), atol=1e-9)


def test_segments_of_unequal_lengths_fix_the_level():
    rng, true = np.random.default_rng(0), 0.5 * low_rank()[:10, :5] + 1
    sizes = rng.integers(1, 4, 2000)
    segments = [rng.integers(true.shape, size=(size, 2)) for size in sizes]
    sums = np.array([true[*segment.T].sum() for segment in segments])
    preferred = rng.random(1000) < expit(sums[:1000] - sums[1000:])
    completer = PreferenceCompleter(random_state=0).fit(segments[:1000], segments[1000:], preferred)
    assert completer.to_table().to_numpy().mean() == pytest.approx(true.mean(), abs=0.2)


def test_single_cells_with_text_ids_and_ties():
    def cells(*dishes):
        return pd.DataFrame({"context": "ann", "action": dishes * 30})

    first, second = cells("pie", "soup", "pie"), cells("soup", "stew", "stew")
    completer = PreferenceCompleter(random_state=0).fit(first, second, [0.9, 0.5, 0.9] * 30)
    rewards = completer.to_table().loc["ann"]
    assert rewards["pie"] > rewards["soup"] + 1.5
    assert rewards["soup"] == pytest.approx(rewards["stew"], abs=0.05)
    frame = completer.to_frame([("ann", "pie"), ("bob", "tart")])
    assert frame["count"].tolist() == [60, 0]
    assert np.diff(frame["high"] - frame["low"]) > 0


def test_features_answer_for_a_context_that_was_never_compared():
    true = low_rank()
    features = np.linalg.svd(true)[0][:, :2]
    completer = PreferenceCompleter(context_features=features, random_state=0)
    table = completer.fit(*compare(true[:30], 1500)).to_table().to_numpy()
    assert np.corrcoef(table[30:].ravel(), true[30:].ravel())[0, 1] > 0.9


def test_propensities_give_the_rare_pairs_their_say():
    first, second = [(0, 0)] * 400, [(0, 1)] * 400
    common = np.arange(400) < 300
    data, chances = (first, second, common), np.where(common, 0.9, 0.1)
    plain, weighted = (
        PreferenceCompleter(weight_power=power, random_state=0).fit(*data, propensity=chances)
        for power in (0, 1)
    )
    assert plain.predict_proba(first[:1], second[:1]) == pytest.approx(0.75, abs=0.04)
    assert weighted.predict_proba(first[:1], second[:1]) == pytest.approx(0.25, abs=0.05)


def test_the_next_pair_is_the_one_least_known():
    first, second = [(0, 0), (0, 1)] * 100, [(0, 1), (0, 2)] * 100
    data = [*first, (0, 3), (0, 4)], [*second, (0, 0), (0, 0)], [0.9] * 200 + [0.5, 0.5]
    completer = PreferenceCompleter(random_state=0).fit(*data)
    segments = [(0, action) for action in range(5)]
    assert completer.next_pairs(segments).tolist() == [[3, 4]]
    assert len(np.unique(completer.next_pairs(segments, 2))) == 4
    with pytest.raises(ValueError, match="needs 6 segments"):
        completer.next_pairs(segments, 3)


def test_the_table_goes_into_a_plan(fitted):
    model = bf.BlockMDP(np.full((SHAPE[1], 2, 2), 0.5), np.arange(SHAPE[0]) % 2)
    policy, true = bf.plan(model, fitted.to_table(), discount=0.5).policy, low_rank()
    assert true[np.arange(SHAPE[0]), policy].mean() > 0.9 * true.max(axis=1).mean()


@pytest.mark.parametrize("preferred", [0, 0.5, 1])
@pytest.mark.parametrize("n_pairs", [1, 50])
def test_one_side_always_winning_gets_a_finite_answer(preferred, n_pairs):
    data = [(0, 0)] * n_pairs, [(0, 1)] * n_pairs
    completer = PreferenceCompleter(random_state=0).fit(*data, [preferred] * n_pairs)
    assert np.isfinite(completer.predict_interval([(0, 0), (0, 1), (5, 5)])).all()
    chance = completer.predict_proba(*data)[0]
    assert 0 < chance < 1
    assert np.sign(round(chance - 0.5, 6)) == np.sign(preferred - 0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"second": [(0, 1)]}, "must pair up, but first has 2 segments and second has 1"),
        ({"preferred": [1, -1]}, r"\[0, 1\], but preferred\[1\]"),
        ({"preferred": [1, np.nan]}, "preferred"),
        ({"preferred": [1]}, "each of the 2 pairs"),
        ({"first": np.zeros((2, 3, 3), int)}, "first must be an array"),
        ({"first": [[(0, 0)], []]}, r"first\[1\] has no step"),
        ({"propensity": [0.5, 0]}, r"propensity must lie in \(0, 1\]"),
    ],
)
def test_bad_input_is_named(change, message):
    data = {"first": [(0, 0), (1, 0)], "second": [(0, 1), (1, 1)], "preferred": [1, 0]}
    with pytest.raises(ValueError, match=message):
        PreferenceCompleter().fit(**data | change)


def test_it_clones_pickles_and_warns_at_its_cap(fitted):
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(fitted)).predict(CELLS), fitted.predict(CELLS)
    )
    with pytest.raises(NotFittedError):
        clone(fitted).predict(CELLS)
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        assert not clone(fitted).set_params(max_iter=2).fit(*compare(low_rank(), 200)).converged_


def season(skills, n_games, *, home=0.0, league_size=None):
    rng, size = np.random.default_rng(2), league_size or len(skills)
    first = rng.integers(len(skills), size=n_games)
    second = first - first % size + (first + rng.integers(1, size, n_games)) % size
    return first, second, rng.random(n_games) < expit(skills[first] - skills[second] + home)


SKILLS = np.random.default_rng(0).normal(size=20)


def test_two_columns_of_items_and_the_home_ground(tmp_path):
    first, second, won = season(SKILLS, 2000, home=0.6)
    teams = np.array([f"team {code:02}" for code in range(20)])
    games = pd.DataFrame({"home": teams[first], "away": teams[second]})
    fit = PreferenceCompleter(random_state=0).fit(games["home"], games["away"], won)
    bf.save(fit, tmp_path / "league.bmdp")
    fit = bf.load(tmp_path / "league.bmdp")
    assert fit.advantage_ == pytest.approx(0.6, abs=0.12)
    assert fit.predict_proba(teams[:1], teams[:1]) == pytest.approx(expit(0.6), abs=0.03)
    frame = fit.to_frame()
    assert list(frame) == ["item", "reward", "low", "high", "count"]
    np.testing.assert_array_equal(fit.predict(frame), fit.predict(teams.tolist()))
    assert np.std(frame["reward"] - SKILLS) < 0.22


def test_columns_of_winners_and_losers_show_no_advantage():
    first, second, won = season(SKILLS, 1000)
    winners, losers = np.where(won, [first, second], [second, first])
    fit = PreferenceCompleter(random_state=0).fit(winners, losers, np.ones(1000))
    assert fit.advantage_ == 0
    assert np.std(fit.predict(np.arange(20)) - SKILLS) < 0.3


def test_leagues_that_never_met_leave_their_gap_open():
    skills = np.append(SKILLS[:10] + 0.8, SKILLS[:10] - 0.8)  # Twice the teams' deviation apart.
    fit = PreferenceCompleter(random_state=0).fit(*season(skills, 3000, league_size=10))
    low, high = fit.predict_interval(np.arange(20)).T
    assert np.mean((low < skills - skills.mean()) & (skills - skills.mean() < high)) >= 0.9
    ((one, other),) = fit.next_pairs(np.arange(20))
    assert one // 10 != other // 10
    assert fit.predict_proba([2], [9]) == pytest.approx(expit(skills[2] - skills[9]), abs=0.07)


def test_items_and_cells_are_not_mixed(fitted):
    with pytest.raises(ValueError, match="fitted on cells"):
        fitted.predict([3, 4])
    with pytest.raises(ValueError, match="both hold item ids"):
        PreferenceCompleter().fit([1, 2], [(0, 1), (0, 2)], [1, 0])
