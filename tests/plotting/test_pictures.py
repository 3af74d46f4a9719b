"""The pictures show the numbers that they claim to."""

import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import bmdp_fast as bf
from bmdp_fast import plotting

TRANSITIONS = [[[0.1, 0.9], [0.9, 0.1]], [[0.9, 0.1], [0.1, 0.9]]]
ACTIONS = [r"$\oops$", "$5 to $9"]


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def log():
    model = bf.BlockMDP(TRANSITIONS, np.arange(40) % 2, action_ids=sorted(ACTIONS))
    log = model.simulate(400, 21, random_state=0)
    contexts, actions, _ = log.transitions()
    return log.with_rewards(contexts % 2 == actions)


@pytest.fixture(scope="module")
def decoder(log):
    return bf.LatentStateDecoder(random_state=0).fit(log)


@pytest.fixture(scope="module")
def rewards():
    rng = np.random.default_rng(0)
    table = np.outer(rng.normal(size=80), rng.normal(size=12)) + 0.1 * rng.normal(size=(80, 12))
    cells = np.argwhere(rng.random(table.shape) < 0.4)
    pairs = pd.DataFrame({"context": cells[:, 0], "action": [f"$a_{a}^$" for a in cells[:, 1]]})
    return pairs, table[tuple(cells.T)]


@pytest.fixture(scope="module")
def completer(rewards):
    return bf.RewardCompleter(random_state=0).fit(*rewards)


def test_state_graph_draws_the_names_and_the_main_chances(ax):
    log = [["a", "b", "c", "a"]] * 90 + [["a", "c"]] * 5
    decoder = bf.LatentStateDecoder(3, random_state=0).fit(log).rename_states({"b": r"$\oops$"})
    texts = [text.get_text() for text in plotting.state_graph(decoder, ax=ax).texts]
    ax.figure.canvas.draw()
    assert [text.split()[0] for text in texts[:3]] == ["a", r"$\oops$", "c"]
    assert "ends 49%" in texts[0]
    assert [text for text in texts[3:] if text] == ["49%", "100%", "95%"]
    more = plotting.state_graph(decoder, min_chance=0.01, ax=Figure().subplots())
    assert "3%" in [text.get_text() for text in more.texts]
    fewer = plotting.state_graph(decoder, max_states=2, ax=Figure().subplots())
    assert fewer.get_title().endswith("the 2 most visited of 3")
    for draw in (plotting.count_matrix, plotting.latent_transitions):
        ticks = draw(decoder, ax=Figure().subplots()).get_yticklabels()
        assert [tick.get_text() for tick in ticks] == ["a", "c", r"\$\oops\$"]


@pytest.mark.parametrize(("action", "diagonal"), [(0, 0.2), (1, 1.8), (None, 1.0)])
def test_count_matrix_groups_contexts_by_state(decoder, ax, action, diagonal):
    action = None if action is None else decoder.model_.action_ids[action]
    mesh = plotting.count_matrix(decoder, action=action, ax=ax).collections[0]
    ratios = mesh.get_array()
    part = len(ratios) // 3
    assert ratios[:part, :part].mean() == pytest.approx(diagonal, abs=0.1)
    assert ratios[:part, -part:].mean() == pytest.approx(2 - diagonal, abs=0.1)


def test_count_matrix_stays_small_for_many_contexts(ax):
    n = 20_000
    chain = bf.Episodes.from_arrays(np.arange(n), n_contexts=n + 5, terminal_contexts=[n - 1])
    decoder = bf.LatentStateDecoder(1, random_state=0).fit(chain)
    assert len(plotting.count_matrix(decoder, ax=ax).collections[0].get_array()) <= 302


def test_latent_transitions(decoder, ax):
    model = decoder.model_
    plotting.latent_transitions(decoder, action=model.action_ids[1], ax=ax)
    np.testing.assert_array_equal(ax.images[0].get_array(), model.transitions[1])
    with pytest.raises(ValueError, match="Choose one with action="):
        plotting.latent_transitions(model, ax=ax)
    with pytest.raises(ValueError, match="unknown id 'up'"):
        plotting.latent_transitions(model, action="up", ax=ax)


def test_selection_curve_marks_the_choice(decoder, ax):
    curve, kept = plotting.selection_curve(decoder, ax=ax).lines
    np.testing.assert_array_equal(curve.get_ydata(), decoder.selection_["evidence"])
    assert list(kept.get_xdata()) == [2]


def test_singular_values(decoder, ax):
    check = decoder.check()
    values, noise = plotting.singular_values(check, ax=ax).lines
    np.testing.assert_array_equal(values.get_ydata(), check.singular_values)
    assert noise.get_ydata()[0] == check.noise_level


def test_reward_tables_show_the_same_cells(completer, rewards):
    left, right = Figure().subplots(1, 2)
    observed = plotting.reward_table(completer, observed=True, ax=left).images[0]
    completed = plotting.reward_table(completer, ax=right).images[0]
    assert observed.get_clim() == completed.get_clim()
    seen, filled = observed.get_array(), completed.get_array()
    assert filled.shape == (50, 12)
    assert np.isin(seen.compressed(), rewards[1]).all()
    assert np.abs(seen - filled).mean() < 0.15
    frame = completer.to_frame()
    abstained = frame["reward"][completer.predict_gated(frame[["context", "action"]]).abstained]
    x, y = right.collections[0].get_offsets().T.astype(int)
    assert len(x)
    np.testing.assert_array_equal(
        np.sort(filled[y, x]), np.sort(filled[np.isin(filled, abstained)])
    )


def test_reward_fit(completer, rewards, ax):
    trusted, abstained = (
        c.get_offsets() for c in plotting.reward_fit(completer, ax=ax).collections
    )
    flags = completer.predict_gated(rewards[0]).abstained
    assert sorted(abstained[:, 1]) == sorted(rewards[1][flags])
    assert sorted(trusted[:, 0]) == sorted(completer.predict(rewards[0])[~flags])


def test_calibration_curve(rewards, ax):
    audit = bf.audit_rewards(*rewards, random_state=0)
    curve = plotting.calibration_curve(audit, ax=ax).lines[1].get_xydata()
    np.testing.assert_array_equal(curve, audit.calibration[["nominal", "covered"]])


def test_policy_table(log, ax):
    result = bf.learn_policy(log, n_states=2, horizon=3, random_state=0)
    shares = plotting.policy_table(result, step=2, ax=ax).images[0].get_array()
    np.testing.assert_allclose(shares[result.model.decoding[:2]], np.eye(2))
    assert ax.get_title() == "Policy at step 2"
    with pytest.raises(ValueError, match="step must be at most 2"):
        plotting.policy_table(result, step=3, ax=ax)


def test_reports_keep_dollars_as_text_and_leave_pyplot_alone(log, decoder, completer, tmp_path):
    figures = plt.get_fignums()
    with plt.rc_context({"svg.fonttype": "none"}):
        plotting.decoding_report(decoder, decoder.check(), tmp_path / "a.svg")
        plotting.completion_report(completer, None, tmp_path / "b.svg")
    assert all(f"action {name}<" in (tmp_path / "a.svg").read_text() for name in ACTIONS)
    assert ">$a_3^$<" in (tmp_path / "b.svg").read_text()
    result = bf.learn_policy(log, n_states=2, random_state=0)
    plotting.planning_report(result, tmp_path / "c.png")
    assert (tmp_path / "c.png").read_bytes().startswith(b"\x89PNG")
    assert plt.get_fignums() == figures
    with pytest.raises(ValueError, match=r"End its name in \.png"):
        plotting.planning_report(result, tmp_path / "c.csv")


def test_a_fixed_number_of_states_reports_likelihoods_instead(tmp_path):
    chain = bf.Episodes.from_arrays([[0, 2, 1, 3] * 50])
    decoder = bf.LatentStateDecoder(2, random_state=0).fit(chain)
    plotting.decoding_report(decoder, decoder.check(), tmp_path / "a.svg")
    assert "Held-out likelihood" in (tmp_path / "a.svg").read_text()


def test_without_axes_a_pyplot_figure_is_made(decoder):
    plt.switch_backend("agg")
    figure = plotting.selection_curve(decoder).figure
    assert figure.number in plt.get_fignums()
    plt.close(figure)


PICTURES = [name for name in plotting.__all__ if "report" not in name and name != "canvas"]


@pytest.mark.parametrize("name", PICTURES)
def test_the_wrong_object_is_named(name, ax):
    with pytest.raises(TypeError, match=r"must be .*, got LatentStateDecoder\(\)"):
        getattr(plotting, name)(bf.LatentStateDecoder(), *[[[0]]] * (name == "embedding"), ax=ax)


def test_without_matplotlib_the_error_names_the_extra():
    code = (
        "import sys; sys.modules['matplotlib'] = None; import bmdp_fast as bf;"
        "bf.plotting.latent_transitions(bf.BlockMDP([[1]], [0]))"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert 'pip install ".[plot]"' in run.stderr
