import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline

import bmdp_fast as bf

Decoder = bf.LatentStateDecoder
MODEL = bf.generators.dirichlet_mdp(300, 3, 2, random_state=0)
LOG = MODEL.simulate(200, 21, random_state=0)


@pytest.mark.parametrize("form", [lambda log: log, lambda log: log.to_frame()])
@pytest.mark.parametrize("n_copied", [200, 60])
def test_copies_of_long_episodes_are_no_new_evidence(form, n_copied):
    plain, copied = (Decoder(random_state=0).fit(form(log)) for log in (LOG, LOG + LOG[:n_copied]))
    np.testing.assert_array_equal(copied.posteriors_, plain.posteriors_)
    assert (plain.n_copies_, copied.n_copies_) == (0, n_copied)
    assert "suits these data" in copied.check(form(LOG + LOG[:n_copied])).verdict


def test_one_episode_that_is_copied_very_often_does_not_vouch_for_itself():
    decoder = Decoder(random_state=0).fit(LOG + LOG[[0] * 500])
    assert (decoder.n_copies_, decoder.n_states_) == (500, 3)


def test_short_episodes_are_copies_where_the_whole_log_is(shop, sessions):
    assert Decoder(1).fit(sessions * 3).counts_ == Decoder(1).fit(sessions).counts_


def test_episodes_that_really_recur_all_count(shop, sessions):
    assert len(set(map(tuple, sessions))) < 0.7 * len(sessions)
    assert shop.counts_.n_transitions == sum(map(len, sessions)) - len(sessions)
    process = [list(range(30))] * 500 + [[*range(10), *range(20, 30)]] * 40
    assert Decoder(1).fit(process).n_copies_ == 0


def test_predict_takes_whatever_fit_took(shop, sessions):
    some = sessions[:30]
    log, wanted = bf.Episodes.from_arrays(some), shop.predict(np.concatenate(some))
    for sequences in (some, list(map(tuple, some)), pd.Series(some)):
        found = shop.predict(sequences)
        assert list(map(len, found)) == list(map(len, some))
        np.testing.assert_array_equal(np.concatenate(found), wanted)
    np.testing.assert_array_equal(shop.predict(log), wanted)
    frame = log.to_frame().sample(frac=1, random_state=0)
    np.testing.assert_array_equal(shop.predict(frame), wanted[frame.index])
    np.testing.assert_array_equal(shop.predict(shop.counts_), shop.labels_)
    for form in (some, log, log.to_frame()):
        np.testing.assert_array_equal(shop.transform(form).argmax(axis=1), wanted)
    np.testing.assert_array_equal(Decoder(random_state=0).fit_predict(sessions)[5], found[5])


def test_tuples_are_ids_in_a_list_as_in_a_series():
    episodes = [[(step % 2, (step * k) % 3) for step in range(12)] for k in range(9)]
    decoder = Decoder(2, random_state=0).fit(episodes)
    wanted = decoder.predict(pd.Series(episodes[1]))
    assert wanted.tolist() == [wanted[0], 1 - wanted[0]] * 6
    np.testing.assert_array_equal(decoder.predict(episodes[1]), wanted)
    np.testing.assert_array_equal(decoder.predict(episodes)[1], wanted)
    assert decoder.predict([(7, 7)]).tolist() == [-1]


def test_an_encoder_hands_its_episodes_and_actions_down_a_pipeline():
    model, rng = bf.generators.symmetric_mdp(2, random_state=0), np.random.default_rng(0)
    log = model.simulate(150, 11, random_state=0)
    states = model.decoding[log.contexts]
    rows = np.column_stack([6 * states, 0 * states]) + rng.standard_normal((len(states), 2))
    vectors = bf.Trajectories(rows.reshape(150, 11, 2), log.actions.reshape(150, 10))
    encoder = bf.TemporalEncoder(8, features="linear", random_state=0)
    pipeline = make_pipeline(encoder, Decoder(2, random_state=0))
    assert bf.misclassification_rate(states, pipeline.fit_predict(vectors)) < 0.02
    assert pipeline[-1].counts_.n_transitions == 1500
    np.testing.assert_array_equal(pipeline.predict(rows[:50]), pipeline.predict(vectors)[:50])
    assert len(pipeline.score_samples(vectors)) == 150
    with pytest.raises(TypeError, match="encode of a TemporalEncoder"):
        Decoder().fit(encoder.transform(vectors)[:100])
