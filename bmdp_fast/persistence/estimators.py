"""The stored fields of the estimators. Throughout, n counts contexts, a actions and s states."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from bmdp_fast.completion.completer import RewardCompleter, describe
from bmdp_fast.completion.preferences.comparisons import Groups, PreferenceModel
from bmdp_fast.completion.preferences.completer import PreferenceCompleter
from bmdp_fast.completion.propensities.chances import Selection
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.factors import Dispersion, RewardModel, Side
from bmdp_fast.completion.solver.features import FeatureTerm
from bmdp_fast.completion.table import CompletedTable
from bmdp_fast.completion.uncertainty.gate import Gate
from bmdp_fast.completion.uncertainty.intervals import Calibration
from bmdp_fast.data.counts import Entries
from bmdp_fast.decoding.decoder import LatentStateDecoder
from bmdp_fast.decoding.graphs.endings import Endings
from bmdp_fast.decoding.graphs.sharded import CountTotals
from bmdp_fast.persistence.fields import (
    COUNT,
    FLAG,
    POSITIVE,
    REAL,
    Added,
    Either,
    Ids,
    Maybe,
    Numbers,
    Record,
    Scalar,
    codes,
    counts,
    floats,
    frame,
)
from bmdp_fast.persistence.options import Limits, Option, estimator_record
from bmdp_fast.persistence.values import BLOCK_MDP, COUNTS, IDS
from bmdp_fast.tables.ids import terminal_codes


def _derive_decoder(decoder: Any) -> None:
    if not np.array_equal(decoder.counts_.context_ids, decoder.model_.context_ids):
        raise ValueError("the counts and the model have different contexts")
    decoder.contexts_, decoder.n_states_ = decoder.counts_.context_ids, decoder.model_.n_states
    decoder._selection = {name: column.to_numpy() for name, column in decoder.selection_.items()}
    if decoder.stay_probabilities_ is None:
        decoder.stay_probabilities_ = np.zeros(len(decoder.contexts_))
    if (decoder.stay_probabilities_ > 1).any():
        raise ValueError("stay_probabilities has values above 1")
    if decoder.dead_ends_ is None:
        decoder.dead_ends_ = decoder.contexts_[:0]
    terminal_codes(decoder.contexts_, decoder.dead_ends_)
    if decoder._names is None:
        decoder._names = np.full(decoder.n_states_, "", dtype=object)
    if decoder._names.dtype != object:
        raise ValueError("the names of the states are not text")


ENDINGS = Record(
    Endings,
    {
        "ended": Record(
            Entries,
            {
                "sources": Numbers(np.int64, "ended", low=0, below="n"),
                "actions": Numbers(np.int64, "ended", low=0, below="a"),
                "targets": Numbers(np.int64, "ended", low=0, below="n"),
                "counts": counts("ended"),
            },
        ),
        "tries": floats("n choices", low=0),
    },
)

COUNT_TOTALS = Record(
    CountTotals,
    {
        **IDS,
        **dict.fromkeys(("starts", "departures", "arrivals", "repeats"), counts("n")),
        "flows": floats("a groups groups", low=0),
        "groups": codes("n", "groups"),
        "endings": Added(3, Maybe(ENDINGS)),
    },
)

DECODER = estimator_record(
    LatentStateDecoder,
    "n_states method effort max_states memory_limit split_samples svd_solver progress "
    "random_state n_jobs",
    {
        "counts_": Either(COUNTS, COUNT_TOTALS),
        "model_": BLOCK_MDP,
        "labels_": Numbers(np.int64, "n", low=-1, below="s"),
        "posteriors_": Numbers(np.float32, "n s", low=0),
        "expected_error_": REAL,
        "has_structure_": FLAG,
        "converged_": FLAG,
        "n_iter_": COUNT,
        "selection_": frame(
            {
                "n_states": counts("tried"),
                "log_likelihood": floats("tried", finite=False),
                "evidence": floats("tried", finite=False),
            }
        ),
        "stay_probabilities_": Added(2, floats("n", low=0)),
        "_move_model": Added(2, Maybe(BLOCK_MDP)),
        "_endless_model": Added(3, Maybe(BLOCK_MDP)),
        "dead_ends_": Added(3, Ids("deadEnds")),
        "n_groupings_": Added(3, COUNT, 1),
        "n_copies_": Added(3, COUNT, 0),
        "_names": Added(3, Ids("s", vocabulary=False)),
    },
    _derive_decoder,
    lingering=Added(2, Option(), "auto"),
    context_features=Added(3, Option()),
)


def _side(size: str) -> Record:
    """Return the record of a model's rows or columns. One more of them answers for unknown ids."""
    means, covariances = f"{size}+1 rank+1", f"{size}+1 rank+1 rank+1"
    return Record(
        Side,
        {"means": floats(means), "covariances": Numbers(np.float32, covariances)},
    )


def _cells(size: str) -> Record:
    def build(owner: Any, values: dict[str, Any]) -> Any:
        if (np.diff(values["rows"].astype(np.int64) << 32 | values["columns"]) <= 0).any():
            raise ValueError("the observed cells are not in order")
        return owner(**values)

    return Record(
        Cells,
        {
            "rows": codes(size, "n"),
            "columns": codes(size, "a"),
            "means": floats(size),
            "counts": Numbers(np.int32, size, low=1),
            "squares": floats(size),
        },
        build,
    )


FEATURE_TERM = Record(
    FeatureTerm,
    {
        "left": floats("n+1 terms"),
        "right": floats("a+1 terms"),
        "left_spread": floats("n+1 spreads"),
        "right_spread": floats("a+1 spreads"),
        "coefficients": floats("lefts rights"),
        "penalties": floats("4"),
    },
)

DISPERSION = Record(
    Dispersion,
    {
        "level": POSITIVE,
        "power": Scalar(float, 0, 2),
        "rows": floats("n+1", low=5e-324),
        "columns": floats("a+1", low=5e-324),
        "largest_pull": Scalar(float, 0),
    },
)

REWARD_MODEL = Record(
    RewardModel,
    {
        "center": REAL,
        "scale": POSITIVE,
        "rows": _side("n"),
        "columns": _side("a"),
        "features": Maybe(FEATURE_TERM),
        "noise": POSITIVE,
        "misfit_share": Scalar(float, 0, 1),
        "robust": FLAG,
        "n_iter": COUNT,
        "converged": FLAG,
        "logit_misfit": Added(2, Maybe(Scalar(float, 0))),
        "dispersion": Added(3, Maybe(DISPERSION)),
        "log_sign": Added(3, Scalar(int, -1, 1), 0),
        "ceiling": Added(3, Maybe(POSITIVE)),
    },
)


def _completer_state(completer: RewardCompleter) -> Any:
    # The underscores keep the table's bounds apart from the parameter of that name.
    parts = {f"_{name}": part for name, part in completer.table_._asdict().items()}
    return SimpleNamespace(**vars(completer), **parts)


def _derive_completer(completer: RewardCompleter) -> None:
    state: dict[str, Any] = completer.__dict__
    completer.table_ = CompletedTable._make(
        state.pop(f"_{name}") for name in CompletedTable._fields
    )
    describe(completer)


COMPLETER = estimator_record(
    RewardCompleter,
    "rank solver weight_power weighting clip robust calibration_size context_features "
    "action_features tol max_iter random_state n_jobs progress",
    {
        "contexts_": Ids("n"),
        "actions_": Ids("a"),
        "weight_power_": Scalar(float, 0, 1),
        "outliers_": frame(
            {
                "context": Ids("outliers", vocabulary=False),
                "action": Ids("outliers", vocabulary=False),
                "reward": floats("outliers"),
                "residual": floats("outliers"),
                "count": Numbers(np.int32, "outliers", low=1),
                "confirmed": Numbers(np.bool_, "outliers"),
            }
        ),
        "_bounds": floats("2", finite=False),
        "_names": Maybe(Ids("2", vocabulary=False)),
        "_model": REWARD_MODEL,
        "_cells": _cells("cells"),
        "_weights": Numbers(np.float32, "cells", low=0),
        "_spikes": _cells("spikes"),
        "_selection": Maybe(
            Record(
                Selection,
                {
                    "row_terms": floats("n+1"),
                    "column_terms": floats("a+1"),
                    "slope": REAL,
                    "fill": Scalar(float, 0, 1),
                },
            )
        ),
        "_calibration": Maybe(
            Record(
                Calibration,
                dict.fromkeys(("errors", "spreads", "chances"), floats("scores"))
                | {
                    "noise": Added(2, Scalar(float, 0), 0.0),
                    "tilt": Added(2, Scalar(float, -1, 1), 0.0),
                },
            )
        ),
    },
    _derive_completer,
    _completer_state,
    likelihood=Added(2, Option(), "auto"),
    bounds=Added(2, Limits(), "auto"),
)

GROUPS = Record(
    Groups, {"rows": codes("n+1", "n"), "columns": codes("a+1", "a"), "variance": Scalar(float, 0)}
)

PREFERENCE_COMPLETER = estimator_record(
    PreferenceCompleter,
    "rank context_features action_features weight_power tol max_iter random_state n_jobs progress",
    {
        "contexts_": Ids("n"),
        "actions_": Ids("a"),
        "rank_": COUNT,
        "misfit_": POSITIVE,
        "advantage_": Added(3, REAL, 0.0),
        "_of_items": Added(3, FLAG, False),
        "n_iter_": COUNT,
        "converged_": FLAG,
        "_utilities": Record(
            PreferenceModel,
            {
                "model": REWARD_MODEL,
                "cells": _cells("cells"),
                "effects": floats("cells"),
                "kept": floats("cells", low=0),
                "level": REAL,
                "confidence": POSITIVE,
                "advantage": Added(3, REAL, 0.0),
                "groups": Added(3, Maybe(GROUPS)),
            },
        ),
    },
)

GATE = Record(
    Gate,
    {
        "noise": POSITIVE,
        "variance": POSITIVE,
        "misfits": floats("parts+1", low=0),
        "shares": floats("parts+1", low=0),
    },
)
