import numpy as np
import pytest

from bmdp_fast import RewardCompleter
from bmdp_fast.completion.propensities.weighting import Weighting


def fit(data, *args, given=True, **options):
    completer = RewardCompleter(*args, calibration_size=0, random_state=0, **options)
    return completer.fit(data.X, data.y, propensity=data.chance[data.seen] if given else None)


def bias(data, completer):
    return abs((completer.predict(np.argwhere(data.chance)) - data.true.ravel()).mean())


@pytest.mark.parametrize("weighting", ["self-normalized", "plain", "doubly-robust"])
def test_weights_remove_the_bias_of_a_wrong_model(problem, weighting):
    data = problem((200, 80), fill=0.3, bias=0.7)
    weighted = fit(data, 0, weight_power=1, weighting=weighting, robust=False)
    assert bias(data, weighted) < bias(data, fit(data, 0, weight_power=0)) / 4


def test_clipping_gives_some_of_that_back(problem):
    data = problem((200, 80), fill=0.3, bias=0.7)
    free, clipped = (fit(data, 0, weight_power=1, clip=clip) for clip in (0, 1))
    assert bias(data, clipped) > 3 * bias(data, free)


def test_the_power_is_chosen_by_how_wrong_the_model_is(problem):
    data = problem((200, 80), fill=0.3, bias=0.7)
    assert fit(data, 3).weight_power_ == 0
    assert fit(data, 1).weight_power_ > 0


def test_plain_weights_are_not_normalised():
    chances = np.array([0.1, 0.1, 0.4])
    plain, normalized = (
        Weighting(scheme, 0, 0.5).weights(chances, 1) for scheme in ("plain", "self-normalized")
    )
    np.testing.assert_allclose(plain / normalized, (0.5 / chances).mean(), rtol=1e-6)


def test_estimated_propensities_follow_the_true_ones(problem):
    data = problem((200, 80), fill=0.25, bias=0.7)
    completer = fit(data, given=False, weight_power=0.5)
    cells = np.indices(data.true.shape, dtype=np.int32).reshape(2, -1)
    chances = completer.table_.selection.chances(completer.table_.model, *cells)
    assert np.corrcoef(np.log(chances), np.log(data.chance.ravel()))[0, 1] > 0.9
    assert chances.mean() == pytest.approx(data.chance.mean(), rel=0.05)


def test_a_large_fit_goes_on_from_its_fold_to_the_same_answer(problem):
    data = problem((1000, 110), wild=0.02)
    cold = fit(data, weight_power=0)
    warm = RewardCompleter(random_state=0).fit(data.X, data.y)
    assert (warm.rank_, warm.weight_power_) == (3, 0)
    assert warm.n_iter_ < cold.n_iter_ / 2
    np.testing.assert_allclose(warm.predict(data.unseen), cold.predict(data.unseen), atol=0.01)
