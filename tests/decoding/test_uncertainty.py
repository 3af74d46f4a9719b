import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import bmdp_fast as bf
from bmdp_fast.decoding.core import fit_states
from bmdp_fast.decoding.matching import overlaps
from bmdp_fast.decoding.search.loop import Search

Decoder = bf.LatentStateDecoder


@pytest.fixture(scope="module")
def ring():
    """A walk on a ring, which any turn of four arcs fits as well as any other."""
    steps = np.random.default_rng(0).integers(-8, 9, (300, 40))
    steps[:, 0] = np.arange(300)
    return bf.Episodes.from_arrays(steps.cumsum(axis=1) % 120)


def test_labels_that_another_seed_moves_are_not_called_sure(ring):
    fits = [Decoder(4, lingering=False, random_state=seed).fit(ring) for seed in range(6)]
    kept, sure = [], []
    for fit, other in zip(fits, np.roll(fits, 1), strict=True):
        matched = linear_sum_assignment(-overlaps(fit.labels_, other.labels_, (4, 4)))[1]
        kept.append(matched[fit.labels_] == other.labels_)
        sure.append(fit.posteriors_.max(axis=1) > 0.9)
        assert (fit.posteriors_.argmax(axis=1) == fit.labels_).all()
    moved, claimed = 1 - np.mean(kept), np.mean([fit.expected_error_ for fit in fits])
    assert 0.05 < 0.6 * moved < claimed < 1.5 * moved
    assert np.array(kept)[np.array(sure)].mean() > 0.85


def test_an_update_stays_honest_and_the_core_makes_no_restarts(ring):
    decoder = Decoder(4, lingering=False, random_state=0).fit(ring[:200])
    before = decoder.labels_
    assert np.mean(decoder.partial_fit(ring[200:]).labels_ == before) > 0.85
    assert decoder.n_groupings_ > 1
    assert decoder.expected_error_ > 0.05
    fit_states(decoder, ring)
    assert decoder.n_groupings_ == 1


@pytest.mark.parametrize("n_states", [5, "auto"])
@pytest.mark.parametrize("n_episodes", [200, 1000])
def test_a_log_with_one_grouping_gets_no_restart(monkeypatch, n_states, n_episodes):
    model = bf.generators.dirichlet_mdp(400, 5, 3, concentration=0.5, random_state=0)
    runs, run = [], Search.run
    monkeypatch.setattr(Search, "run", lambda search: runs.append(1) or run(search))
    decoder = Decoder(n_states, random_state=0).fit(model.simulate(n_episodes, 21, random_state=0))
    assert (len(runs), decoder.n_groupings_) == (1, 1)
