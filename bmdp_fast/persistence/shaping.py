"""The stored fields of a `PAMC`, as a table of n contexts and a actions, or on features."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from bmdp_fast._support.arguments import check_range
from bmdp_fast.persistence.archive import Archive
from bmdp_fast.persistence.columns import DESIGN, Apart, Each
from bmdp_fast.persistence.estimators import GATE, REWARD_MODEL
from bmdp_fast.persistence.fields import (
    COUNT,
    POSITIVE,
    REAL,
    Added,
    Dropped,
    Field,
    Maybe,
    Record,
    Rows,
    Scalar,
    counts,
    floats,
)
from bmdp_fast.persistence.options import Option, estimator_record
from bmdp_fast.persistence.regression import BLEND
from bmdp_fast.shaping.features.embedding import Components, StepEmbedding
from bmdp_fast.shaping.features.learner import FeatureLearner
from bmdp_fast.shaping.features.model import FeatureModel
from bmdp_fast.shaping.features.novelty import Distillation
from bmdp_fast.shaping.features.steps import StepBatch, StepMemory
from bmdp_fast.shaping.ledger import Ledger
from bmdp_fast.shaping.pamc import HISTORY, PAMC
from bmdp_fast.shaping.tabular.learner import Completion

_PARAMETERS = "rank refit_every gate threshold bonus weight_power half_life robust detect_drift"
_RUN: dict[str, Field] = {
    "_seed": COUNT,
    "_history": floats("refits entries", finite=False),
    "_last_refit": COUNT,
    "_threshold": REAL,
    "_quantile": REAL,
    "_covered": COUNT,
    "_judged": COUNT,
}
_TOTALS: dict[str, Field] = {
    "unit": POSITIVE,
    "levels": floats("levels"),
    "scores": floats("1000", finite=False),
    **dict.fromkeys(("n_scores", "n_steps", "n_rewards"), COUNT),
    "reward_sum": REAL,
}


def _ledger(cells: str) -> Record:
    fields = {"visits": floats(cells, low=0), "tallies": floats(f"3 {cells}")}
    return Record(Ledger, {**fields, **_TOTALS, "latest": floats("latest"), "n_withheld": COUNT})


def _build_early_ledger(owner: Any, values: dict[str, Any]) -> Any:
    """Formats 1 and 2 also tally recent windows, and limit the bonus by the best reward alone."""
    tallies, best = values.pop("tallies"), values.pop("best")
    del values["mixed"], values["n_mixed"]
    latest = np.array([best] if values["n_rewards"] else [])
    return owner(**values, tallies=tallies[0].copy(), latest=latest, n_withheld=values["n_steps"])


class _TableLedger:
    present = _ledger("n*a")
    early = Record(
        Ledger,
        {
            "visits": floats("n*a", low=0),
            "tallies": floats("3 3 n*a"),
            **_TOTALS,
            "best": REAL,
            "mixed": Added(2, Maybe(floats("3 n*a"))),
            "n_mixed": Added(2, COUNT),
        },
        _build_early_ledger,
    )

    def dump(self, value: Any, archive: Archive, name: str) -> Any:
        return self.present.dump(value, archive, name)

    def load(self, stored: Any, archive: Archive, name: str) -> Any:
        return (self.early if archive.format < 3 else self.present).load(stored, archive, name)


@dataclass(frozen=True)
class _OfOneKind(Record):
    """The record of a table, or that of a `PAMC` on features."""

    on_features: bool = False

    def holds(self, value: Any) -> bool:
        return super().holds(value) and (value.n_contexts is None) == self.on_features


def _check_history(pamc: Any) -> None:
    if pamc._history.shape[1] == len(HISTORY) - 1:  # Format 1 has no widths of intervals.
        pamc._history = np.pad(pamc._history, ((0, 0), (0, 1)), constant_values=np.nan)
    if pamc._history.shape[1] != len(HISTORY):
        raise ValueError(f"the history has {pamc._history.shape[1]} columns")


def _table_state(pamc: Any) -> Any:
    table = pamc._learner
    return SimpleNamespace(
        **vars(pamc), _ledger=table.ledger, _completion=table.model, _recent=table.recent.in_order()
    )


def _derive_table(pamc: Any) -> None:
    table = pamc._learner
    table.ledger, table.model, recent = map(vars(pamc).pop, ("_ledger", "_completion", "_recent"))
    check_range("the recent rewards' cells", recent[0], len(table.ledger.visits))
    table.recent.add(recent)
    _check_history(pamc)


_COMPLETION = Record(
    Completion,
    {
        "model": REWARD_MODEL,
        "n_rewards_when_cold": COUNT,
        "noise_floor": Dropped(3, REAL),
        "gate": GATE,
        **dict.fromkeys(("fitted", "completed", "variances"), floats("n*a")),
    },
)
_TABLE = estimator_record(
    PAMC,
    _PARAMETERS,
    {
        **_RUN,
        "_ledger": _TableLedger(),
        "_completion": Maybe(_COMPLETION),
        "_recent": Added(3, floats("5 recent"), np.empty((5, 0))),
    },
    _derive_table,
    _table_state,
    n_contexts=Scalar(int, 1, size="n"),
    n_actions=Scalar(int, 1, size="a"),
    random_state=Added(3, Option()),
)
TABLE = _OfOneKind(**vars(_TABLE))


class _Default:
    """A parameter that can be stored only while it is None, since anything else is code."""

    def dump(self, value: Any, archive: Archive, name: str) -> None:
        if value is not None:
            raise TypeError(
                f"{name} is {value!r:.60}, which is code, so save does not store it. Use pickle."
            )

    def load(self, stored: Any, archive: Archive, name: str) -> None:
        if stored is not None:
            raise ValueError(f"{name} cannot be {stored!r:.60}")


def _build_steps(owner: Any, values: dict[str, Any]) -> Any:
    return owner.checked(values["observations"], values["actions"], values["following"])


_STEPS = Record(
    StepBatch,
    {"observations": Rows("steps"), "actions": Rows("steps"), "following": Maybe(Rows("steps"))},
    _build_steps,
)
_MEMORY = Apart(
    Record(
        StepMemory,
        {
            "steps": _STEPS,
            "times": counts("steps"),
            **dict.fromkeys(
                ("rewards", "predictions", "deviations"), floats("steps", finite=False)
            ),
        },
    )
)
_COMPONENTS = Maybe(Apart(Record(Components, {"centre": floats("w"), "axes": floats("w k")})))
_MODEL = Record(
    FeatureModel,
    {
        "embedding": Record(
            StepEmbedding,
            {
                "observations": _COMPONENTS,
                "actions": _COMPONENTS,
                "design": DESIGN,
                "constants": floats("constants"),
            },
        ),
        "blend": BLEND,
        "landmarks": floats("cells+1 columns"),
        "radius": POSITIVE,
        "centre": REAL,
        "sums": floats("5 cells+1"),
    },
)
_DISTILLATION = Record(
    Distillation,
    {
        "first": floats("width+1 hidden"),
        "second": floats("hidden outputs"),
        "weights": floats("weights"),
        "moments": floats("2 weights"),
        "means": floats("width"),
        "squares": floats("width", low=0),
        **dict.fromkeys(("n_seen", "n_updates"), COUNT),
    },
)


def _build_learner(owner: Any, values: dict[str, Any]) -> Any:
    """Check that the parts fit one another, by using them."""
    learner = owner(**values | {"pending": list(values["pending"])})
    held = [part.steps for part in [*learner.pending, learner.memory] if part is not None]
    for steps in [*held, learner.visits] if learner.visits else held:
        learner.estimate(learner.steps(steps.observations, steps.actions, steps.following)[0][:1])
        if learner.distillation:
            learner.distillation.novelty(steps.arrivals[:1])
    return learner


_LEARNER_FIELDS: dict[str, Field] = {
    "seed": COUNT,
    "ledger": _ledger("1"),
    "model": Maybe(_MODEL),
    "pending": Each(_MEMORY),
    "memory": Maybe(_MEMORY),
    "visits": Maybe(_STEPS),
    "visit_keys": floats("steps"),
    "distillation": Maybe(_DISTILLATION),
    **dict.fromkeys(("n_settled", "n_tallied", "n_rewards_when_full"), COUNT),
}
_LEARNER = Record(
    FeatureLearner,
    _LEARNER_FIELDS,
    _build_learner,
    parts=lambda own: {"pending": [StepMemory.joined(own.pending)] if own.pending else []},
)
_ON_FEATURES = estimator_record(
    PAMC,
    f"{_PARAMETERS} random_state",
    {**_RUN, "_learner": _LEARNER},
    _check_history,
    regressor=_Default(),
    encoder=_Default(),
)
ON_FEATURES = _OfOneKind(**vars(_ON_FEATURES), on_features=True)
