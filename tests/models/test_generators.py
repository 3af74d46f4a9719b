import numpy as np
import pytest

import bmdp_fast as bf

generators = bf.generators


def test_the_symmetric_instance_has_no_signal_once_pooled():
    model = generators.symmetric_mdp(10, eta=3)
    assert model.transitions[0, 0, 0] == 0.75
    np.testing.assert_allclose(model.transitions.mean(axis=0), 0.5)


@pytest.mark.parametrize("eta", [1, 1.5, 6])
@pytest.mark.parametrize("seed", range(3))
def test_regular_instances_are_regular_and_not_flatter_than_need_be(eta, seed):
    model = generators.regular_mdp(60, 4, 3, eta=eta, random_state=seed)
    p, q = model.transitions, model.emissions[np.argsort(model.decoding)].reshape(4, 15)
    ratios = [(v.max(axis) / v.min(axis)).max() for v, axis in ((p, 1), (p, 2), (q, 1))]
    assert eta**0.5 <= max(ratios) <= eta + 1e-12


def test_zipf_and_concentration_shape_the_instance():
    even, skewed = (generators.dirichlet_mdp(200, 4, 2, zipf=z, random_state=0) for z in (0, 1))
    assert np.ptp(even.emissions) == 0
    assert skewed.emissions.max() > 50 * skewed.emissions.min()
    sharp = generators.dirichlet_mdp(200, 4, 50, concentration=0.01, random_state=0)
    assert sharp.transitions.max(axis=2).mean() > 0.9 > even.transitions.max(axis=2).mean()


def test_corruption_changes_the_shares_asked_and_always_to_something_else():
    model = generators.symmetric_mdp(random_state=0)
    log = model.simulate(200, 101, random_state=0)
    rates = {"episode_rate": 0.5, "context_rate": 0.2, "action_rate": 0.7}
    spoiled = generators.corrupt(log, model, **rates, random_state=0)
    changed = spoiled.contexts != log.contexts
    assert changed.reshape(200, -1).any(axis=1).sum() == 100
    assert changed.mean() == pytest.approx(0.1, abs=0.01)
    assert (model.decoding[spoiled.contexts] != model.decoding[log.contexts])[changed].all()
    assert np.mean(spoiled.actions != log.actions) == pytest.approx(1 / 3, abs=0.01)
    with pytest.raises(ValueError, match="same context_ids"):
        generators.corrupt(log, generators.symmetric_mdp(10), **rates)
