"""The stored fields of logs, models and plans. n counts contexts, a actions and s states."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from bmdp_fast._support.arguments import check_distributions, check_range, check_shape
from bmdp_fast.data.counts import TransitionCounts, counts_from_codes, flagged_entries
from bmdp_fast.data.episodes import Episodes, episodes_from_codes
from bmdp_fast.data.labelled import Labelled
from bmdp_fast.data.trajectories import Trajectories, continuous_actions, trajectories_from_rows
from bmdp_fast.evaluation.estimates import ValueEstimate
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.smoothed_mdp import SmoothedMDP, pooled_counts, smooth
from bmdp_fast.models.smoothing import Weights
from bmdp_fast.models.tabular_mdp import TabularMDP, table_of
from bmdp_fast.persistence.columns import SCHEMA
from bmdp_fast.persistence.fields import (
    COUNT,
    FLAG,
    POSITIVE,
    REAL,
    TEXT,
    Added,
    Ids,
    Maybe,
    Numbers,
    Record,
    Rows,
    Scalar,
    codes,
    counts,
    floats,
)
from bmdp_fast.planning.plans import Plan
from bmdp_fast.tables.ids import terminal_codes

IDS = {"context_ids": Ids("n"), "action_ids": Ids("a"), "terminal_contexts": Ids("terminals")}
ENTRIES = {
    "sources": codes("entries", "n"),
    "actions": codes("entries", "a"),
    "targets": codes("entries", "n"),
}

EPISODES = Record(
    Episodes,
    {
        **IDS,
        "episode_ids": Ids("episodes", vocabulary=False),
        "offsets": counts("episodes+1"),
        "contexts": codes("rows", "n"),
        "actions": Maybe(codes("steps", "a")),
        "rewards": Maybe(floats("steps", finite=False)),
        "action_probabilities": Added(2, Maybe(floats("steps", finite=False))),
        "terminated": Added(2, Numbers(np.bool_, "episodes")),
        "action_form": Added(3, Maybe(TEXT)),
    },
    lambda _, values: episodes_from_codes(**values),
)


def _build_trajectories(_: Any, values: dict[str, Any]) -> Any:
    steps, actions = values["_steps"], values["actions"]
    if actions is not None and (actions.dtype.kind != "f" or len(steps.action_ids) != 1):
        raise ValueError("the continuous actions are no floats, or stand beside discrete ones")
    if steps.actions is not None:
        actions = steps.action_ids[steps.actions]
    shared = ("rewards", "action_probabilities", "terminated", "episode_ids", "action_form")
    fields = {name: getattr(steps, name) for name in shared}
    fields |= {"columns": values["_columns"], "schema": values["schema"]}
    return trajectories_from_rows(values["observations"], steps.offsets, actions=actions, **fields)


TRAJECTORIES = Record(
    Trajectories,
    {
        "_steps": EPISODES,
        "observations": Rows("rows"),
        "actions": Maybe(Rows("steps")),
        "_columns": Maybe(Ids("columns", vocabulary=False)),  # Format 2 has only names, of numbers.
        "schema": Added(3, Maybe(SCHEMA)),
    },
    _build_trajectories,
    lambda log: {"actions": continuous_actions(log), "_columns": None},
)


def _counts_parts(value: TransitionCounts) -> dict[str, Any]:
    entries, terminated = flagged_entries(value)
    return entries._asdict() | {"terminated": terminated if terminated.any() else None}


COUNTS = Record(
    TransitionCounts,
    {
        **IDS,
        **ENTRIES,
        "counts": counts("entries"),
        "starts": counts("n"),
        "terminated": Added(3, Maybe(Numbers(np.bool_, "entries"))),
    },
    lambda _, values: counts_from_codes(**values),
    _counts_parts,
)

ENDING_CHANCES = Added(3, Maybe(floats("n a | n")))


def _endings_part(model: BlockMDP | TabularMDP) -> dict[str, Any]:
    """Keep chances that were given by context alone as small as they were."""
    endings = model.endings
    return {"endings": endings if endings is None or endings.strides[1] else endings[:, 0]}


BLOCK_MDP = Record(
    BlockMDP,
    {
        **IDS,
        "transitions": floats("a s s"),
        "decoding": codes("n", "s"),
        "emissions": floats("n"),
        "initial": floats("n"),
        "endings": ENDING_CHANCES,
    },
    parts=_endings_part,
)


def _tabular_parts(model: Any) -> dict[str, Any]:
    table = table_of(model).tocoo()
    arrays = (*np.divmod(table.row, model.n_actions), table.col)
    parts = dict(zip(ENTRIES, (array.astype(np.int32) for array in arrays), strict=True))
    return parts | {"probabilities": table.data} | _endings_part(model)


def _build_tabular(owner: Any, values: dict[str, Any]) -> Any:
    sources, actions, targets, chances = map(values.pop, [*ENTRIES, "probabilities"])
    n, n_actions = len(values["context_ids"]), len(values["action_ids"])
    rows = actions.astype(np.int64) * n + sources
    table = sp.csr_array((chances, (rows, targets)), shape=(n_actions * n, n))
    return owner([table[action * n : (action + 1) * n] for action in range(n_actions)], **values)


TABULAR_MDP = Record(
    TabularMDP,
    {
        **IDS,
        **ENTRIES,
        "probabilities": floats("entries"),
        "initial": floats("n"),
        "fallback": floats("n"),
        "endings": ENDING_CHANCES,
    },
    _build_tabular,
    _tabular_parts,
)


def _smoothed_parts(model: Any) -> dict[str, Any]:
    table = pooled_counts(model).table.tocoo()
    arrays = (*np.divmod(table.row, model.n_actions), table.col)
    names = "sources", "actions", "outcomes"
    parts = dict(zip(names, (array.astype(np.int32) for array in arrays), strict=True))
    return parts | {"counts": table.data.astype(np.int64)}


def _build_smoothed(_: Any, values: dict[str, Any]) -> Any:
    n, n_actions = len(values["context_ids"]), len(values["action_ids"])
    check_range("outcomes", values["outcomes"], n + 1)
    rows = values["sources"].astype(np.int64) * n_actions + values["actions"]
    entries = values["counts"] * 1.0, (rows, values["outcomes"])
    table = sp.csr_array(entries, shape=(n * n_actions, n + 1))
    ids = Labelled()
    ids._set(**{name: values[name] for name in IDS})
    initial = check_distributions("initial", values["initial"])
    return smooth(
        ids,
        table,
        values["decoding"],
        initial,
        values["weights"],
        values["deltas"],
        values["misfit"],
    )


SMOOTHED_MDP = Record(
    SmoothedMDP,
    {
        **IDS,
        "sources": codes("entries", "n"),
        "actions": codes("entries", "a"),
        "outcomes": Numbers(np.int32, "entries"),
        "counts": counts("entries"),
        "initial": floats("n"),
        "weights": Record(Weights, dict.fromkeys(Weights._fields, POSITIVE)),
        "deltas": floats("splitStates", low=5e-324, finite=False),
        "decoding": codes("n", "splitStates"),
        "misfit": REAL,
    },
    _build_smoothed,
    _smoothed_parts,
)


def _build_plan(owner: Any, values: dict[str, Any]) -> Any:
    n, horizon = len(values["context_ids"]), values["horizon"]
    shape = (n,) if horizon is None else (horizon, n)
    check_shape("policy", values["policy"], shape, meaning="a row per step of the horizon")
    terminal_codes(values["context_ids"], values["terminal_contexts"])
    for group in (PLAN_SUPPORT, PLAN_HELD_OUT):
        if len({values[name] is None for name in group}) > 1:
            raise ValueError(f"the plan has only some of {', '.join(group)}")
    return owner._from_fields(**values)


PLAN_SUPPORT = {
    "unseen_share": Maybe(REAL),
    "_own_counts": Maybe(counts("n a")),
    "_pooled_counts": Maybe(counts("groups a")),
    "_groups": Maybe(codes("n", "groups")),
}
PLAN_HELD_OUT = dict.fromkeys(("held_out_value", "held_out_error", "logged_value"), Maybe(REAL))
PLAN = Record(
    Plan,
    {
        **IDS,
        "policy": codes("n | horizon n", "a"),
        "value": REAL,
        "values": floats("n", finite=False),
        "horizon": Maybe(COUNT),
        "discount": Scalar(float, 0, 1),
        "n_iter": COUNT,
        "converged": FLAG,
        "misfit": Maybe(REAL),
        **PLAN_SUPPORT,
        **PLAN_HELD_OUT,
        **dict.fromkeys(
            ("_low", "_high", "unsupported_share", "endless_share", "rounding_loss"),
            Added(2, Maybe(REAL)),
        ),
        **dict.fromkeys(("_gain_low", "_gain_high"), Added(3, Maybe(REAL))),
        "_source": Added(3, Maybe(Numbers(np.int64, "hashes+1"))),
    },
    _build_plan,
)


def _build_estimate(owner: Any, values: dict[str, Any]) -> Any:
    interval, gains = (
        (values.pop(f"{part}low"), values.pop(f"{part}high")) for part in ("", "gain_")
    )
    if None in gains:  # Format 2 took the behaviour's value as exact.
        gains = interval[0] - values["logged_value"], interval[1] - values["logged_value"]
    return owner(interval=interval, gain_interval=gains, **values)


def _estimate_parts(estimate: Any) -> dict[str, float]:
    ends = *estimate.interval, *estimate.gain_interval
    return dict(zip(("low", "high", "gain_low", "gain_high"), ends, strict=True))


VALUE_ESTIMATE = Record(
    ValueEstimate,
    {
        **dict.fromkeys(("value", "error", "low", "high", "model_based", "logged_value"), REAL),
        **dict.fromkeys(("importance_sampling", "effective_episodes", "unsupported_share"), REAL),
        "horizon": Maybe(COUNT),
        "discount": Scalar(float, 0, 1),
        **dict.fromkeys(("gain_low", "gain_high"), Added(3, REAL)),
        "baseline_value": Added(3, Maybe(REAL)),
        "note": Added(3, TEXT, ""),
    },
    _build_estimate,
    _estimate_parts,
)
