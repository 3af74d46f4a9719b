"""The stored fields of a learned policy, with the models by which it acts on features."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast.data.forms import check_form
from bmdp_fast.encoding.tuples import TupleEncoder
from bmdp_fast.learning.offline.actions import Quantities
from bmdp_fast.learning.offline.actor import Actor, CodePlan, Markdown
from bmdp_fast.learning.offline.availability import Mask
from bmdp_fast.learning.offline.experience import View
from bmdp_fast.learning.offline.explanation import Explanation, spread_out
from bmdp_fast.learning.offline.learned import LearnedPolicy
from bmdp_fast.learning.offline.values import FittedValues
from bmdp_fast.persistence.archive import Archive
from bmdp_fast.persistence.columns import DESIGN, SCHEMA, Apart, Each
from bmdp_fast.persistence.encoders import LAYERED, TEMPORAL
from bmdp_fast.persistence.fields import (
    COUNT,
    FLAG,
    REAL,
    TEXT,
    Added,
    Either,
    Ids,
    Maybe,
    Numbers,
    Record,
    Rows,
    codes,
    floats,
    frame,
)
from bmdp_fast.persistence.regression import CLASSIFIER, LINEAR, TREES
from bmdp_fast.persistence.values import BLOCK_MDP, PLAN, SMOOTHED_MDP


@dataclass(frozen=True)
class _Actions:
    """The action for each choice, or the record of a quantity."""

    def dump(self, value: Any, archive: Archive, name: str) -> Any:
        return (QUANTITIES if QUANTITIES.holds(value) else Rows("a")).dump(value, archive, name)

    def load(self, stored: Any, archive: Archive, name: str) -> Any:
        return (QUANTITIES if isinstance(stored, dict) else Rows("a")).load(stored, archive, name)


QUANTITIES = Record(
    Quantities,
    {
        "design": DESIGN,
        "slopes": LINEAR,
        "trees": Each(TREES),
        "offsets": floats("a amounts"),
        "bounds": Rows("2"),
        "whole": FLAG,
    },
)
VALUES = Record(
    FittedValues,
    {
        "shared": TREES,
        "own": TREES,
        "owners": codes("owned", "a"),
        "weights": Numbers(np.float32, "stages terms a+1"),
        "own_weights": Numbers(np.float32, "stages leaves"),
        "deviation": REAL,
    },
)
TUPLES = Record(TupleEncoder, {"rows": floats("n columns", finite=False), "schema": Maybe(SCHEMA)})
MARKDOWN = Record(
    Markdown,
    dict.fromkeys(("pessimism", "price", "penalty"), REAL)
    | {"scarce": Numbers(np.bool_, "a"), "n_steps": COUNT},
)
# The policy's encoder is stored once, and its choices by code are those of its plan.
ACTOR = Record(
    dict,
    {
        "scales": Numbers(np.float32, "dimensions", low=1e-45),
        "actions": _Actions(),
        "habits": Maybe(CLASSIFIER),
        "markdown": MARKDOWN,
        "values": Maybe(VALUES),
        "tuples": Maybe(TUPLES),
    },
    parts=lambda actor: {
        "scales": actor.view.scales,
        "tuples": actor.plan.encoder if actor.plan and TUPLES.holds(actor.plan.encoder) else None,
    },
)


def _build_explanation(owner: Any, values: dict[str, Any]) -> Any:
    importance = pd.Series(values.pop("importance"), pd.Index(values.pop("columns"), object))
    return owner(spread_out(**values), importance)


def _explanation_parts(found: Explanation) -> dict[str, Any]:
    rules, importance = found.rules, found.importance
    parts = {name: rules[name].to_numpy() for name in ("when", "share", "agreement", "changed")}
    for name in ("action", "logged"):
        table = rules.filter(regex=f"^{name}").to_numpy()
        parts[name] = table[:, 0] if name in rules else table
    return parts | {"columns": importance.index.to_numpy(), "importance": importance.to_numpy()}


EXPLANATION = Record(
    Explanation,
    {
        "when": Rows("rules"),
        "action": Rows("rules"),
        "share": floats("rules"),
        "agreement": floats("rules"),
        "logged": Rows("rules"),
        "changed": floats("rules"),
        "columns": Rows("columns"),
        "importance": floats("columns"),
    },
    _build_explanation,
    _explanation_parts,
)
CANDIDATES = frame(
    {"method": Ids("candidates", vocabulary=False)}
    | dict.fromkeys(("gain", "low", "high", "reach"), floats("candidates", finite=False))
)


def _build_learned(owner: Any, values: dict[str, Any]) -> Any:
    plan, encoder, parts = values["plan"], values["encoder"], values["_actor"]
    check_form(values["action_form"])
    if parts is None:
        rounding = getattr(encoder, "action_encoder_", None)
        if rounding is not None and rounding.n_codes_ != len(plan.action_ids):
            raise ValueError("the plan and the encoder have different actions")
        if values["model"] is None or values["rewards"] is None:
            raise ValueError("the policy has no model")
        return owner(**values)
    if not TEMPORAL.holds(encoder) or not hasattr(encoder, "centers_"):
        raise ValueError("the policy has no encoder")
    view, coder = View(encoder, parts.pop("scales")), parts.pop("tuples") or encoder
    by_code = CodePlan(coder, np.atleast_2d(plan.policy)) if len(plan.context_ids) else None
    actor = Actor(view, plan=by_code, **parts)
    # Parts that do not fit one another fail here, and not at the first decision.
    rows = np.zeros((1, *encoder.observation_shape_))
    actor.amounts(rows, actor.choose(rows, (plan.horizon or 1) - 1, None))
    return owner(**values | {"_actor": actor, "encoder": coder})


LEARNED_POLICY = Record(
    LearnedPolicy,
    {
        "plan": PLAN,
        "model": Maybe(BLOCK_MDP),
        "rewards": Maybe(floats("n a")),
        "summary": TEXT,
        "smoothed": Added(2, Maybe(SMOOTHED_MDP)),
        "encoder": Added(2, Maybe(Either(TEMPORAL, LAYERED))),
        "method": Added(3, Maybe(TEXT)),
        "candidates": Added(3, Maybe(CANDIDATES)),
        "_actor": Added(3, Maybe(ACTOR)),
        "_explanation": Added(3, Maybe(Apart(EXPLANATION))),
        "_mask": Added(
            3,
            Maybe(
                Record(Mask, {"contexts": Ids("masked"), "flags": Numbers(np.bool_, "masked a")})
            ),
        ),
        "action_form": Added(3, Maybe(TEXT)),
        "_needs_function": Added(3, Maybe(FLAG)),
    },
    _build_learned,
    lambda policy: {} if policy._actor is None else {"encoder": policy._actor.view.encoder},
)
