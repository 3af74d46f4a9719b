import numpy as np
import pytest

import bmdp_fast as bf

# Three pairs of states. The two of a pair differ only in where they lead within pairs.
PAIRS = np.kron([[0.1, 0.8, 0.1], [0.1, 0.1, 0.8], [0.8, 0.1, 0.1]], [[0.75, 0.25], [0.25, 0.75]])
MODEL = bf.BlockMDP(PAIRS, np.arange(121) % 6, terminal_contexts=[120])
LOG = MODEL.simulate(1500, 21, random_state=0)


@pytest.fixture(scope="module")
def decoder():
    return bf.LatentStateDecoder(random_state=0).fit(LOG)


def test_coarsening_finds_the_pairs_and_leaves_the_decoder_alone(decoder):
    before = decoder.to_frame()
    small = decoder.coarsen(3)
    assert bf.misclassification_rate(MODEL.decoding // 2, small.labels_) == 0
    assert (small.n_states, small.n_states_, small.predict([120])[0]) == (3, 4, 3)
    assert small.to_frame()[:120].groupby("state").visits.sum().is_monotonic_decreasing
    np.testing.assert_array_equal(small.posteriors_.argmax(axis=1), small.labels_)
    np.testing.assert_allclose(small.posteriors_.sum(axis=1), 1, rtol=1e-5)
    wanted = bf.spectral.estimate_model(LOG, small.labels_)
    np.testing.assert_allclose(small.model_.transitions, wanted.transitions)
    assert decoder.n_states_ == 7
    assert decoder.to_frame().equals(before)


def test_the_table_of_merges_says_what_coarsening_does(decoder):
    labels, scores = decoder.labels_, [decoder.coarsen(size).score(LOG) for size in range(1, 7)]
    for n_states, merged, into, explained, *names in decoder.hierarchy().itertuples(index=False):
        assert names == decoder.state_names_[[merged, into]].tolist()
        labels = np.where(labels == merged, into, labels)
        assert bf.misclassification_rate(labels, decoder.coarsen(n_states).labels_) == 0
        share = (scores[n_states - 1] - scores[0]) / (scores[-1] - scores[0])
        assert explained == pytest.approx(share, abs=0.01)
    assert len(set(labels)) == 2


def test_a_coarse_decoder_is_a_whole_one(decoder, tmp_path):
    bf.save(decoder.coarsen(3), tmp_path / "small")
    small = bf.load(tmp_path / "small")
    assert len(small.check(LOG).states) == 4
    assert not small.coarsen(1).has_structure_
    assert small.coarsen(1).hierarchy().empty
    assert small.partial_fit(LOG[:10]).n_states_ == 4


@pytest.mark.parametrize("n_states", [0, 7, 2.5])
def test_only_smaller_whole_numbers_are_taken(decoder, n_states):
    with pytest.raises((ValueError, TypeError), match="n_states"):
        decoder.coarsen(n_states)
