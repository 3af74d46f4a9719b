import numpy as np
import pandas as pd
import pytest
from scipy.stats import chisquare

import bmdp_fast as bf
from bmdp_fast.models import block_mdp

FLAT = np.full((1, 2, 2), 0.5)


def kernels(model):
    states = model.decoding
    return model.transitions[:, states][:, :, states] * model.emissions


@pytest.fixture
def model():
    base = bf.generators.dirichlet_mdp(7, 3, 2, concentration=3, zipf=1, random_state=0)
    return bf.BlockMDP(base.transitions, base.decoding, base.emissions, np.arange(1, 8) / 28)


@pytest.mark.parametrize("uniform", [True, False])
def test_whole_episodes_follow_the_model(model, uniform):
    policy = np.random.default_rng(0).dirichlet([3, 3], (2, 7))
    policy[:] = 0.5 if uniform else policy
    log = model.simulate(400_000, 3, policy=None if uniform else policy, random_state=0)
    (x, y, z), (a, b) = log.contexts.reshape(-1, 3).T, log.actions.reshape(-1, 2).T
    seen = np.bincount(np.ravel_multi_index((x, a, y, b, z), (7, 2, 7, 2, 7)), minlength=1372)
    step = kernels(model)
    chances = np.einsum("x,xa,axy,yb,byz->xaybz", model.initial, policy[0], step, policy[1], step)
    assert chisquare(seen, chances.ravel() * len(log)).pvalue > 1e-3


def test_an_integer_policy_is_followed_step_by_step(model):
    policy = np.random.default_rng(0).integers(2, size=(4, 7))
    log = model.simulate(50, 5, policy=policy, random_state=0)
    contexts = log.contexts.reshape(50, 5)[:, :-1]
    np.testing.assert_array_equal(log.actions.reshape(50, 4), policy[np.arange(4), contexts])


def test_episodes_do_not_depend_on_threads_or_blocks(model, monkeypatch):
    whole = model.simulate(200, 30, random_state=3)
    monkeypatch.setattr(block_mdp, "STEPS_PER_CALL", 7 * block_mdp.LOCKSTEP)
    assert model.simulate(200, 30, random_state=3, n_jobs=3).to_frame().equals(whole.to_frame())
    assert not model.simulate(200, 30, random_state=4).to_frame().equals(whole.to_frame())
    assert model.simulate(3, 1).n_transitions == 0


def test_a_terminal_context_gets_its_own_state_and_ends_episodes(model):
    parts = model.transitions, model.decoding, model.emissions
    ended = bf.BlockMDP(
        *parts, terminal_contexts=["c"], context_ids=[*"abcdefg"], action_ids=[5, 9]
    )
    assert (ended.n_states, ended.decoding[2]) == (4, 3)
    wanted = kernels(model)
    wanted[:, 2] = np.arange(7) == 2
    np.testing.assert_allclose(kernels(ended), wanted)
    frame = ended.simulate(100, 6, random_state=0).to_frame()
    assert ((frame.context == "c") | (frame.step == 5)).equals(frame.action.isna())
    assert set(frame.action.dropna()) == {5, 9}


def test_rows_just_short_of_one_are_renormalised_and_never_sample_the_impossible():
    model = bf.BlockMDP([[0.99999, 0], [0.99999, 0]], [0, 0, 1], [0.99999, 0, 1], [0, 0, 0.99999])
    assert model.transitions.sum() == 2
    contexts = model.simulate(100, 3000, random_state=0).contexts
    assert np.bincount(contexts).tolist() == [299_900, 0, 100]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((1, 2, 3)) / 3, [0, 1]), "must have shape"),
        ((FLAT * 0.9, [0, 1]), r"sum of transitions\[0, 0\] is 0.9"),
        ((FLAT * np.nan, [0, 1]), "finite"),
        (([[1.5, -0.5], [0, 1]], [0, 1]), "probabilities"),
        ((FLAT, [0, 2]), r"decoding\[1\] is 2"),
        ((FLAT, [0, 0]), "no context to state 1"),
        ((FLAT, [0, 1], [0.5, 0.5]), "within each state"),
        ((FLAT, [0, 1], None, [1.0]), "initial must have shape"),
    ],
)
def test_bad_models_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        bf.BlockMDP(*arguments)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((0, 5), {}, "n_episodes must be at least 1"),
        ((10**9, 10**3), {}, "at most"),
        ((5, 2.5), {}, "episode_length must be an integer"),
        ((5, 5), {"policy": np.full(7, 2)}, "policy must lie in"),
        ((5, 5), {"policy": np.ones((7, 2))}, "sum to one"),
        ((5, 5), {"policy": np.zeros((5, 7), int)}, "must have shape"),
        ((5, 5), {"random_state": "x"}, "random_state"),
        ((5, 5), {"n_jobs": 0}, "n_jobs"),
    ],
)
def test_bad_simulations_are_named(model, arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.simulate(*arguments, **options)


def test_a_labelled_policy_is_read_by_id(model):
    model = bf.BlockMDP(model.transitions, model.decoding, action_ids=["left", "right"])
    codes = np.arange(7) % 3 % 2
    wanted = model.simulate(20, 5, policy=codes, random_state=0).actions
    frame = pd.DataFrame(np.eye(2)[codes], columns=model.action_ids).iloc[::-1, ::-1]
    for policy in (frame, frame.idxmax(axis=1)):
        found = model.simulate(20, 5, policy=policy, random_state=0).actions
        np.testing.assert_array_equal(found, wanted)
    with pytest.raises(ValueError, match="each id once"):
        model.simulate(20, 5, policy=frame[1:])
