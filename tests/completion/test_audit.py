import numpy as np
import pytest

from bmdp_fast import RewardCompleter, audit_rewards


def test_low_rank_rewards_pass(problem):
    data = problem((200, 60), wild=0.02)
    audit = audit_rewards(data.X, data.y + 5, propensity=data.chance[data.seen], random_state=0)
    assert audit.concerns == ()
    assert "suits" in str(audit)
    assert audit.effective_rank == 3
    wanted = np.linalg.svd(data.true - data.true.mean())[1][:3]
    np.testing.assert_allclose(audit.spectrum[:3], wanted, rtol=0.02)
    assert audit.explained > 0.8
    assert audit.sparsity == pytest.approx(0.02, abs=0.005)
    assert (audit.overlap, audit.fill, audit.clipped) == pytest.approx((1, 0.4, 0), abs=0.03)
    assert audit.effective_sample_size == pytest.approx(len(data.y))
    assert audit.coverage == pytest.approx(0.9, abs=0.04)
    gaps = audit.calibration["nominal"] - audit.calibration["covered"]
    assert audit.calibration_error == pytest.approx(gaps.abs().mean())
    assert audit.calibration_error < 0.04


def test_each_fault_raises_its_concern(problem):
    data = problem(rank=50)
    assert "explains little" in str(audit_rewards(data.X, data.y, random_state=0))
    data = problem(wild=0.13)
    assert "are outliers:" in str(audit_rewards(data.X, data.y, random_state=0))
    data = problem((200, 60), fill=0.2, bias=1.6)
    audit = audit_rewards(data.X, data.y, propensity=data.chance[data.seen], random_state=0)
    assert audit.overlap < 0.15
    assert "Overlap is poor" in str(audit)
    assert audit.effective_sample_size < 0.3 * len(data.y)


def test_the_completer_and_the_level_are_the_callers(problem):
    data = problem()
    completer = RewardCompleter(0, calibration_size=0, context_features=data.true[:, :6])
    audit = audit_rewards(data.X, data.y, completer=completer, coverage=0.5, random_state=0)
    assert audit.explained > 0.8
    assert audit.coverage == pytest.approx(0.5, abs=0.08)
    assert not hasattr(completer, "rank_")
    assert (
        audit_rewards(data.X, data.y, completer=RewardCompleter(0), random_state=0).explained < 0.1
    )


def test_too_few_cells():
    with pytest.raises(ValueError, match="needs 25 observed cells"):
        audit_rewards([[0, 0], [1, 1]], [1, 2])


@pytest.mark.parametrize("rate", [0.003, 0.4, "skewed"])
def test_noise_is_not_explained_however_it_is_spread(rate):
    rng = np.random.default_rng(2)
    X = rng.integers((30, 20), size=(600 if rate == 0.003 else 3000, 2))
    y = rng.exponential(size=len(X)) if rate == "skewed" else rng.random(len(X)) < rate
    audit = audit_rewards(X, y, completer=RewardCompleter(robust=False), random_state=0)
    assert audit.explained < 0.01
    (concern,) = audit.concerns
    assert "explains little" in concern


def test_clicks_with_structure_pass_in_any_order():
    rng = np.random.default_rng(0)
    X = rng.integers((40, 20), size=(20_000, 2))
    y = rng.random(len(X)) < rng.uniform(0, 0.3, 20)[X[:, 1]]
    logged = np.full(len(X), 0.05)
    audit = audit_rewards(X, y, action_probability=logged, random_state=0)
    assert (audit.concerns, audit.overlap) == ((), pytest.approx(1))
    assert 0.03 < audit.explained < 0.1
    assert audit.calibration_error < 0.01
    turned = audit_rewards(X[::-1], y[::-1], action_probability=logged, random_state=0)
    assert turned.explained == pytest.approx(audit.explained)
