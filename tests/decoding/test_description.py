import copy

import numpy as np
import pytest

import bmdp_fast as bf


def test_the_table_says_what_the_log_shows(shop, sessions):
    table, pages = shop.describe(), np.concatenate(sessions)
    entry = table.loc[shop.predict("home")]
    inside = np.isin(pages, ["home", "search"])
    assert set(entry["name"].split(", ")) == set(entry.typical) == {"home", "search"}
    assert (entry.contexts, entry.visits) == (2, pytest.approx(inside.mean()))
    assert entry.ends == pytest.approx(sum(s[-1] in entry.typical for s in sessions) / inside.sum())
    assert entry.firmness > 0.99
    assert entry.leads_to.startswith("item ")
    moves = shop.state_transitions()
    assert moves.loc[entry["name"], table["name"][shop.predict("item 0")]] == pytest.approx(
        0.7, abs=0.02
    )
    np.testing.assert_allclose(moves.sum(axis=1), 1)


@pytest.mark.parametrize("goal", ["paid", "cart", "item 3"])
@pytest.mark.parametrize("terminal", [None, ["paid"]])
def test_the_chance_of_a_goal_and_its_steps_are_those_of_the_log(sessions, goal, terminal):
    log = bf.Episodes.from_arrays(sessions, terminal_contexts=terminal)
    table = bf.LatentStateDecoder(random_state=0).fit(log).reach(goal)
    steps = [session.index(goal) for session in sessions if goal in session]
    assert table.chance["(start)"] == pytest.approx(len(steps) / len(sessions), rel=0.05)
    assert table.steps["(start)"] == pytest.approx(np.mean(steps), rel=0.1)


def test_a_state_is_a_goal_by_name_or_number(shop):
    table = shop.reach(states="cart")
    assert table.equals(shop.reach(states=[shop.predict("cart").item()]))
    assert table.loc["cart"].tolist() == [1, 0]
    assert shop.reach("paid").chance["cart"] == pytest.approx(0.27, abs=0.03)


def test_what_cannot_be_reached_has_no_chance():
    counts = bf.TransitionCounts.from_matrices(50 * np.kron(np.eye(2), np.ones((2, 2))))
    decoder = bf.LatentStateDecoder(2, lingering=False, random_state=0).fit(counts)
    table = decoder.reach(0).iloc[decoder.predict([1, 2])]
    np.testing.assert_allclose(table, [[1, 2], [0, np.nan]])


def test_names_appear_everywhere_and_last(shop, sessions, tmp_path):
    named = copy.deepcopy(shop).rename_states(
        {"cart": "basket", int(shop.predict("home")): "entry"}
    )
    bf.save(named, tmp_path / "shop.bmdp")
    later = bf.load(tmp_path / "shop.bmdp").partial_fit(sessions[:50])
    for decoder in (named, later, named.coarsen(3)):
        assert decoder.to_frame().set_index("context")["name"]["cart"] == "basket"
    for names in (
        named.describe()["name"],
        named.reach("paid").index,
        named.get_feature_names_out(),
    ):
        assert {"basket", "entry"} < set(names)
    assert "basket" in str(named.check())
    assert "basket" not in named.fit(sessions).state_names_


def test_a_given_name_is_not_shared_with_a_made_one(shop):
    names = copy.deepcopy(shop).rename_states({int(shop.predict("home")): "cart"}).state_names_
    assert names[shop.predict("home")] == "cart"
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda shop: shop.rename_states(["one"]), "a list of"),
        (lambda shop: shop.rename_states({"till": "x"}), "'till', which is no state"),
        (lambda shop: shop.rename_states({0: "x", 1: "x"}), "Two states"),
        (lambda shop: shop.rename_states({0: 7}), "must be text"),
        (lambda shop: shop.reach("till"), "unknown id 'till'"),
        (lambda shop: shop.reach(), "Name a goal"),
    ],
)
def test_bad_input_is_named(shop, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(shop)
