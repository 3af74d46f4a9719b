import numpy as np
import pytest

import bmdp_fast as bf


def test_a_block_mdp_passes():
    model = bf.generators.dirichlet_mdp(300, 3, 3, concentration=0.3, zipf=0.5, random_state=1)
    log = model.simulate(1000, 21, random_state=0)
    decoder = bf.LatentStateDecoder(3, random_state=0).fit(log)
    for check in (decoder.check(log), decoder.check()):
        one, blocks, table, both = check.likelihoods
        assert one <= table + 0.01 < blocks == pytest.approx(both, abs=0.01)
        assert blocks == pytest.approx(
            decoder.score(model.simulate(1000, 21, random_state=1)), abs=0.06
        )
        assert np.sum(check.singular_values > 1.05 * check.noise_level) == 3
        assert "suits these data" in str(check)
    assert check.states.contexts.tolist() == [100, 100, 100]
    assert model.emissions.argmax() in [typical[0] for typical in check.states.typical]


def test_a_chain_without_blocks_is_left_to_the_table():
    walk = (
        np.cumsum(np.random.default_rng(0).choice([-1, 1], (200, 50)), axis=1)
        + 3 * np.arange(200)[:, None]
    )
    check = (
        bf.LatentStateDecoder(4, effort=0.2, random_state=0)
        .fit(bf.Episodes.from_arrays(walk % 80))
        .check()
    )
    assert check.likelihoods["unclustered table"] == pytest.approx(np.log(0.5), abs=0.05)
    assert "the unclustered table does better" in check.verdict


def test_noise_is_not_flattered_by_labels_that_saw_the_test_data():
    log = bf.generators.dirichlet_mdp(200, 1, 2).simulate(100, 21, random_state=0)
    with pytest.warns(bf.NoStructureWarning):
        decoder = bf.LatentStateDecoder(4, method="spectral", random_state=0).fit(log)
    assert "no better than a single state" in decoder.check(log).verdict


def test_short_episodes_that_recur_fall_on_both_sides():
    rng = np.random.default_rng(0)
    table = bf.BlockMDP(rng.dirichlet(np.full(30, 0.3), 30), np.arange(30))
    log = table.simulate(20_000, 2, random_state=0)
    check = bf.LatentStateDecoder(3, effort=0.2, random_state=0).fit(log).check(log)
    assert "the unclustered table does better" in check.verdict


def test_lingering_contexts_are_pointed_out():
    log = bf.generators.dirichlet_mdp(100, 3, 1, random_state=0).simulate(500, 21, random_state=0)
    slow = bf.Episodes.from_arrays(np.repeat(log.contexts.reshape(500, 21), 2, axis=1))
    for data, lingers in ((log, False), (slow, True)):
        check = bf.LatentStateDecoder(2, effort=0.2, random_state=0).fit(data).check()
        assert ("repeat their context" in str(check)) == lingers
