import numpy as np
import pandas as pd
import pytest

import bmdp_fast as bf

Decoder = bf.LatentStateDecoder
MODEL = bf.generators.dirichlet_mdp(300, 4, 3, concentration=0.5, random_state=0)
LOG = MODEL.simulate(800, 21, random_state=0)


@pytest.mark.parametrize("method", ["auto", "spectral"])
@pytest.mark.parametrize(
    "form", [np.array, lambda a: dict(enumerate(a)), lambda a: pd.Series(a)[::-1]]
)
def test_a_few_given_labels_fix_the_numbering(method, form):
    wanted = (MODEL.decoding + 1) % 4
    init = form(np.where(np.arange(300) < 80, wanted, -1))
    np.testing.assert_array_equal(Decoder(method=method).fit(LOG, init=init).labels_, wanted)


def test_new_contexts_and_actions_join_while_states_keep_their_numbers():
    x, a, y = LOG.transitions()
    old = (x >= 60) & (y >= 60) & (a < 2)
    decoder = Decoder(random_state=0).partial_fit(
        bf.TransitionCounts.from_transitions(x[old], a[old], y[old])
    )
    numbers = pd.crosstab(MODEL.decoding[60:], decoder.labels_).idxmax(axis=1).to_numpy()
    # Mostly visits to the last state, which a cold fit would now number first.
    last = np.flatnonzero(numbers[MODEL.decoding] == 3)
    biased = bf.BlockMDP(
        MODEL.transitions, MODEL.decoding, initial=np.isin(np.arange(300), last) / 75
    )
    decoder.partial_fit(LOG + biased.simulate(30_000, 2, random_state=0))
    np.testing.assert_array_equal(decoder.labels_, numbers[MODEL.decoding])
    assert decoder.counts_.n_transitions == old.sum() + LOG.n_transitions + 30_000
    assert decoder.model_.n_actions == 3


def test_updates_fit_afresh_until_there_is_structure():
    with pytest.warns(bf.NoStructureWarning):
        decoder = Decoder(random_state=0).partial_fit(LOG[:3])
    assert decoder.partial_fit(LOG[3:]).n_states_ == 4


def test_a_failed_update_leaves_the_decoder_as_it_was():
    decoder = Decoder(4, random_state=0).fit(LOG)
    with pytest.raises(TypeError, match="integer and text"):
        decoder.partial_fit(bf.Episodes.from_arrays([["a", "b"]], [[0]]))
    assert decoder.counts_ == bf.TransitionCounts.from_episodes(LOG)


@pytest.mark.parametrize(
    ("init", "message"),
    [([0, 1], "must have shape"), ({"a": 0}, "none of the contexts"), ({0: 4}, "has state 4")],
)
def test_bad_labels_are_named(init, message):
    with pytest.raises(ValueError, match=message):
        Decoder(4).fit(LOG, init=init)
