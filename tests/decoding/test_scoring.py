import numpy as np
import pytest

import bmdp_fast as bf


@pytest.mark.parametrize("n_scored", [3, 300], ids=["step by step", "by distinct steps"])
def test_steps_are_scored_by_the_smoothed_model(n_scored):
    model = bf.generators.dirichlet_mdp(20, 5, 2, random_state=0)
    log, later = (model.simulate(n, 11, random_state=n) for n in (400, n_scored))
    decoder = bf.LatentStateDecoder(2, random_state=0).fit(log)
    sources, actions, targets = later.transitions()
    rows = bf.SmoothedMDP.from_counts(decoder.counts_, decoder).predict_proba(sources, actions)
    steps = decoder.score_samples(later, per="step")
    np.testing.assert_allclose(steps.drop(0, level="step"), np.log(rows[range(len(rows)), targets]))
    np.testing.assert_allclose(decoder.score_samples(later), steps.groupby("episode").mean())
    assert steps.drop(0, level="step").mean() > decoder.score(later)


def test_unknown_ids_and_odd_orders_are_surprises(shop, sessions):
    odd = [["home", "admin"], ["admin", "home"], ["admin"], ["paid", "cart", "paid"]]
    scores = shop.score_samples(odd)
    assert np.isfinite(scores).all()
    assert scores.max() < shop.score_samples(sessions).min()


def test_an_unknown_action_and_a_step_after_the_end_are_surprises():
    log = bf.Episodes.from_arrays([["a", "b", "z"]] * 50, [[0, 1]] * 50, terminal_contexts=["z"])
    decoder = bf.LatentStateDecoder(1).fit(log)
    odd = bf.Episodes.from_arrays([["a", "b"], ["a", "b"], ["z", "a"]], [[0], [7], [0]])
    usual, *rest = decoder.score_samples(odd, per="step").xs(1, level="step")
    assert max(rest) < -5 < -0.1 < usual
    with pytest.raises(ValueError, match="no actions"):
        decoder.score_samples([["a", "b"]])
    with pytest.raises(TypeError, match="no episodes"):
        decoder.score_samples(decoder.counts_)


def test_scores_carry_the_episodes_ids_and_follow_a_refit(shop, sessions):
    frame = bf.Episodes.from_arrays(sessions[:20]).to_frame()
    frame["episode"] = "s" + frame.episode.astype(str)
    scores = shop.score_samples(frame.sample(frac=1, random_state=0))
    np.testing.assert_allclose(
        scores[[f"s{k}" for k in range(20)]], shop.score_samples(sessions[:20])
    )
    decoder = bf.LatentStateDecoder(1)
    before, after = (
        decoder.fit([list(text)] * 9).score_samples([list("ab")])[0] for text in ("ab", "ba")
    )
    assert after < before - 1
