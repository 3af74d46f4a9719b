import numpy as np
import pytest

import bmdp_fast as bf
from bmdp_fast import theory
from bmdp_fast.data.trimming import trimmed_matrices


def test_norms_match_the_definition_in_appendix_f():
    model = bf.generators.regular_mdp(240, 3, 2, random_state=0)
    policy = np.random.default_rng(0).dirichlet([3, 3], 240)
    episodes = model.simulate(400, 6, policy=policy, random_state=0)
    kernels = model.transitions[:, model.decoding][:, :, model.decoding] * model.emissions
    chain = np.einsum("xa,axy->xy", policy, kernels)
    sources = 400 * (model.initial + model.initial @ chain)
    sources += chain[episodes.contexts.reshape(400, 6)[:, 1:4]].sum(axis=(0, 1))
    expected = (sources * policy.T)[:, :, None] * kernels
    counts = bf.TransitionCounts.from_episodes(episodes)
    table = theory.count_concentration(model, episodes, policy=policy, random_state=0)
    for name, matrices in (("untrimmed", counts.matrices), ("trimmed", trimmed_matrices(counts))):
        norms = [np.linalg.norm(m - e, 2) for m, e in zip(matrices, expected, strict=True)]
        assert table[name].to_numpy() == pytest.approx(np.array(norms) / 5**0.5, rel=1e-3)


def test_trimming_can_be_switched_off_and_foreign_logs_are_refused():
    model = bf.generators.symmetric_mdp(300, random_state=0)
    episodes = model.simulate(400, 10, random_state=0)
    table = theory.count_concentration(model, episodes, max_trimmed=0, random_state=0)
    assert table.trimmed.to_numpy() == pytest.approx(table.untrimmed, rel=1e-3)
    with pytest.raises(ValueError, match="context_ids differ"):
        theory.count_concentration(bf.generators.symmetric_mdp(10), episodes)
