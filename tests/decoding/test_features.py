import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf

Decoder, error = bf.LatentStateDecoder, bf.misclassification_rate
MODEL = bf.generators.dirichlet_mdp(1500, 3, 2, concentration=0.5, random_state=3)
RNG = np.random.default_rng(0)
STATES = np.append(MODEL.decoding, RNG.integers(3, size=500))  # The last ids never occur.
NOISE = 5 * RNG.standard_normal((2000, 8))
FEATURES = np.column_stack([2 * np.eye(3)[STATES] + RNG.standard_normal((2000, 3)), NOISE])
BAYES = np.mean(FEATURES[:, :3].argmax(axis=1) != STATES)  # The error of the best classifier.


def simulate(per_context):
    return MODEL.simulate(150 * per_context, 11, random_state=0)


@pytest.mark.parametrize("n_states", [3, "auto"])
def test_states_are_found_at_one_transition_per_context_and_new_ids_get_one(n_states):
    log = simulate(1)
    decoder = Decoder(n_states, context_features=FEATURES, effort=0.5, random_state=0).fit(log)
    seen = np.unique(log.contexts)
    assert error(STATES[seen], decoder.predict(seen)) < 0.8 * BAYES
    assert decoder.expected_error_ == pytest.approx(
        error(STATES[seen], decoder.predict(seen)), rel=0.4
    )
    assert error(STATES[1500:], decoder.predict(range(1500, 2000))) < BAYES + 0.04
    assert sorted(name[:14] for name in decoder.state_names_) == [
        f"feature {k} high" for k in range(3)
    ]


def test_useless_features_do_no_harm_and_make_no_structure():
    log, later = simulate(8), MODEL.simulate(300, 11, random_state=1)
    plain, decoder = (Decoder(context_features=f, random_state=0).fit(log) for f in (None, NOISE))
    assert (
        error(MODEL.decoding, decoder.labels_[:1500]) < error(MODEL.decoding, plain.labels_) + 0.005
    )
    assert decoder.score(later) > plain.score(later) - 0.005
    assert decoder.predict_proba(range(1500, 2000)).max() < 0.45
    noise = bf.Episodes.from_arrays(RNG.integers(400, size=(60, 11)))
    with pytest.warns(bf.NoStructureWarning):
        assert (
            Decoder(context_features=FEATURES, effort=0.4, random_state=0).fit(noise).n_states_ == 1
        )


@pytest.fixture(scope="module")
def catalogue():
    kinds = np.array(["red shoe", "blue hat", "green coat"], dtype=object)[STATES]
    titles = [f"{kind} no{number}" for number, kind in enumerate(kinds)]
    price = np.where(np.arange(2000) % 9, NOISE[:, 0], np.nan)
    table = pd.DataFrame({"id": [f"p{k}" for k in range(2000)], "title": titles, "price": price})
    frame = simulate(20).to_frame()
    frame["context"] = "p" + frame.context.astype(str)
    table = table.sample(frac=1, random_state=0)
    return table, frame, Decoder(context_features=table, random_state=0).fit(frame)


def test_text_is_matched_by_id_and_names_the_states(catalogue):
    *_, decoder = catalogue
    assert error(STATES, decoder.predict([f"p{k}" for k in range(2000)])) == 0
    assert set(decoder.state_names_) == {"title=red shoe", "title=blue hat", "title=green coat"}


def test_features_go_through_storage_updates_merges_and_the_check(catalogue, tmp_path):
    _, frame, decoder = catalogue
    bf.save(decoder, tmp_path / "decoder.bmdp")
    loaded = bf.load(tmp_path / "decoder.bmdp")
    assert loaded.to_frame().equals(decoder.to_frame())
    assert (loaded.partial_fit(frame[:220]).labels_ == decoder.labels_).all()
    pairs = zip(decoder.labels_, decoder.coarsen(2).labels_, strict=True)
    assert sorted(fine for fine, coarse in set(pairs) if coarse >= 0) == [0, 1, 2]
    assert "suits these data" in decoder.check(frame).verdict


def test_a_terminal_context_needs_no_features():
    log = [[0, 2, 9], [1, 3, 0, 3, 9], [1, 2, 1, 2, 9]] * 30
    log = bf.Episodes.from_arrays(log, terminal_contexts=[9])
    decoder = Decoder(2, context_features=[[0], [0], [1], [1], [1]], random_state=0).fit(log)
    assert error([0, 0, 1, 1, 1, 2], decoder.labels_) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context_features": FEATURES[:1000]}, "no row for the observed id 1000"),
        ({"context_features": pd.DataFrame(FEATURES).rename(str)}, "no row for the observed id"),
        ({"context_features": pd.DataFrame(FEATURES, [0] * 2000)}, "more than one row for 0"),
        ({"context_features": FEATURES[:, 0]}, "a row per id"),
        ({"context_features": FEATURES, "method": "spectral"}, "takes no context_features"),
    ],
)
def test_features_that_do_not_line_up_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        Decoder(**options).fit(simulate(1))


def test_constant_features_change_nothing():
    decoder = Decoder(3, context_features=np.ones((1500, 2)), random_state=0).fit(simulate(4))
    plain = Decoder(3, random_state=0).fit(simulate(4))
    seen = plain.labels_ >= 0
    assert error(plain.labels_[seen], decoder.labels_[seen]) < 0.02


def test_more_features_than_contexts_do_not_make_states_of_their_own():
    model = bf.generators.dirichlet_mdp(200, 3, 2, random_state=0)
    features = np.random.default_rng(0).standard_normal((200, 300))
    decoder = Decoder(context_features=features, effort=0.5, random_state=0)
    decoder.fit(model.simulate(40, 21, random_state=0))
    assert decoder.n_states_ == 3
    assert error(model.decoding, decoder.labels_) < 0.2
