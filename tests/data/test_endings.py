import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf
from bmdp_fast.data.endings import dead_ends, with_dead_ends
from bmdp_fast.data.episodes import endings_of

Counts = bf.TransitionCounts


def flagged_log(seed=0, terminated=None):
    """Return episodes that end anywhere, in the terminal context 9, or not at all."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 7, 60)
    contexts = [rng.integers(4, size=n + 1) for n in lengths]
    flags = np.arange(60) % 3 > 0 if terminated is None else np.full(60, terminated)
    for episode in contexts[1::6]:
        episode[-1] = 9
    return bf.Episodes.from_arrays(
        contexts, [rng.integers(2, size=n) for n in lengths], terminated=flags
    )


def test_counts_know_which_transitions_ended_an_episode():
    log = flagged_log()
    sources, actions, targets = log.transitions()
    ids = log.context_ids
    steps = pd.DataFrame({"context": ids[sources], "action": actions, "next_context": ids[targets]})
    steps["terminated"] = endings_of(log)
    expected = steps.groupby(list(steps)).size().rename("count").reset_index()
    frame = Counts.from_episodes(log).to_frame()
    pd.testing.assert_frame_equal(frame, expected[list(frame)], check_dtype=False)


def test_endings_survive_adding_splitting_framing_and_storing(tmp_path):
    log = flagged_log()
    counts = Counts.from_episodes(log)
    assert Counts.from_episodes(log[:25]) + Counts.from_episodes(log[25:]) == counts
    assert Counts.from_episodes(flagged_log(terminated=True)) != counts
    train, test = counts.split(0.4, random_state=0)
    assert train + test == counts
    assert test.to_frame().query("terminated and next_context < 9")["count"].sum() in range(5, 20)
    frame = counts.to_frame()
    assert bf.read_counts(frame, chunk_size=7).to_frame().equals(frame)
    assert bf.read_counts(frame).terminal_contexts.tolist() == [9]
    assert Counts.from_transitions(*(frame[name] for name in frame)).to_frame().equals(frame)
    bf.save(counts, tmp_path / "counts.bmdp")
    assert bf.load(tmp_path / "counts.bmdp") == counts


def test_a_terminal_context_that_other_counts_leave_keeps_its_endings():
    first, second = flagged_log(), bf.Episodes.from_arrays([[9, 0, 12]], [[0, 5]])
    total = Counts.from_episodes(first) + Counts.from_episodes(second)
    assert total == Counts.from_episodes(first + second)
    assert total.to_frame().query("next_context == 9").terminated.all()


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 17, 1000])
@pytest.mark.parametrize("layout", ["last row", "last action", "transitions", "option"])
def test_reading_in_chunks_finds_the_same_endings(layout, chunk_size):
    log = flagged_log(terminated=True if layout == "option" else None)[:20]
    frame, options = log.to_frame(), {}
    following = frame.groupby("episode").shift(-1)
    if layout == "option":
        frame, options = frame.drop(columns="terminated"), {"terminated": True}
    elif layout != "last row":
        frame["terminated"] = following.terminated.eq(True)
    if layout == "transitions":
        frame = frame.assign(next_context=following.context).dropna().astype({"next_context": int})
    assert bf.read_counts(frame, chunk_size=chunk_size, **options) == Counts.from_episodes(log)


def shop(n_episodes, **options):
    rng = np.random.default_rng(0)
    pages = [[*rng.choice(list("abc"), n), "gone"] for n in rng.geometric(0.3, n_episodes)]
    return bf.Episodes.from_arrays([*pages, ["a", "rare"], ["b", "rare"]], **options)


@pytest.mark.parametrize(
    "form",
    [
        lambda log: log,
        Counts.from_episodes,
        lambda log: bf.read_counts(Counts.from_episodes(log).to_frame()),
    ],
)
def test_a_dead_end_needs_more_episodes_than_chance_explains(form):
    log = form(shop(100))
    assert dead_ends(log).tolist() == with_dead_ends(log).terminal_contexts.tolist() == ["gone"]
    for other in (shop(3), shop(100, terminal_contexts="gone")):
        assert with_dead_ends(other := form(other)) is other
    assert not len(dead_ends(form(shop(100, terminated=True, terminal_contexts=[]))))


@pytest.mark.parametrize("length", [2, 3, 20])
def test_episodes_that_are_only_cut_off_show_no_dead_end(length):
    model = bf.generators.dirichlet_mdp(5000, 3, 2, zipf=1.0, random_state=0)
    model = bf.BlockMDP(
        model.transitions, model.decoding, model.emissions, initial=model.emissions / 3
    )
    log = model.simulate(20_000 // length, length, random_state=0)
    assert not len(dead_ends(log))
    assert not len(dead_ends(Counts.from_episodes(log)))


def test_a_common_dead_end_shows_up_a_rare_one():
    pages = [["a", "b", "gone"]] * 500 + [["a", "b", "refund"]] * 5
    assert dead_ends(bf.Episodes.from_arrays(pages)).tolist() == ["gone", "refund"]
    assert dead_ends(bf.Episodes.from_arrays(pages + [["a", "b"]] * 500)).tolist() == ["gone"]


def test_counted_endings_that_lead_nowhere_are_not_dropped():
    table = {"context": ["a", "a"], "action": 0, "next_context": ["a", None], "count": [8, 2]}
    with pytest.raises(ValueError, match="next context is missing"):
        bf.read_counts(pd.DataFrame(table).assign(terminated=[False, True]))
