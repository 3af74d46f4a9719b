"""scikit-learn's own checks. Most need an estimator that takes a table of numbers, so the others
get those that use no data. test_promises.py holds them all to the rest of the contract."""

import pytest
from sklearn.utils import estimator_checks

import bmdp_fast as bf

PUBLIC = [getattr(bf, name) for name in bf.__all__]
ESTIMATORS = [public for public in PUBLIC if hasattr(public, "fit")]
ON_TABLES = [bf.KMeansDiscretizer(3), bf.QuantileDiscretizer(3), bf.TemporalEncoder(2)]

OWN_WORDS = "It is refused, but not in scikit-learn's words."
DISCRETIZER_DIFFERS = {
    "check_fit1d": "A flat array is a batch of single numbers, such as continuous actions.",
    "check_n_features_in_after_fitting": OWN_WORDS,
}
ENCODER_DIFFERS = {
    "check_transformer_data_not_an_array": "A list may be of episodes or of steps, so is refused.",
    "check_complex_data": OWN_WORDS,
    "check_dtype_object": OWN_WORDS,
    "check_estimator_sparse_array": OWN_WORDS,
    "check_estimator_sparse_matrix": OWN_WORDS,
    "check_estimator_sparse_tag": OWN_WORDS,
    "check_estimators_empty_data_messages": OWN_WORDS,
    "check_estimators_nan_inf": OWN_WORDS,
    "check_fit1d": OWN_WORDS,
    "check_fit2d_1sample": OWN_WORDS,
    "check_fit2d_predict1d": OWN_WORDS,
    "check_n_features_in_after_fitting": OWN_WORDS,
}


def differences(estimator):
    return ENCODER_DIFFERS if isinstance(estimator, bf.TemporalEncoder) else DISCRETIZER_DIFFERS


@estimator_checks.parametrize_with_checks(ON_TABLES, expected_failed_checks=differences)
@pytest.mark.filterwarnings("ignore::bmdp_fast.NoStructureWarning")
def test_an_estimator_of_tables_passes(estimator, check, monkeypatch):
    # The checks fit ten rows of noise.
    monkeypatch.setattr("bmdp_fast.encoding.temporal.MIN_TRANSITIONS", 5)
    check(estimator)


@pytest.mark.parametrize("public", ESTIMATORS)
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_do_not_raise_errors_in_init_or_set_params,
        estimator_checks.check_estimator_cloneable,
        estimator_checks.check_estimator_repr,
        estimator_checks.check_get_params_invariance,
        estimator_checks.check_mixin_order,
        estimator_checks.check_no_attributes_set_in_init,
        estimator_checks.check_parameters_default_constructible,
        estimator_checks.check_set_params,
        estimator_checks.check_valid_tag_types,
    ],
)
def test_every_estimator_passes_the_checks_that_use_no_data(public, check):
    check(public.__name__, public())
