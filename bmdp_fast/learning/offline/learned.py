"""The result of learning a policy from a log."""

from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.frozen import Frozen
from bmdp_fast._support.notebook import Bundle, bundle
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.forms import as_members
from bmdp_fast.data.trajectories import Trajectories, steps_only
from bmdp_fast.encoding.features import check_batch, read_batch
from bmdp_fast.encoding.layers import LayeredEncoder
from bmdp_fast.encoding.temporal import schema_of
from bmdp_fast.learning.offline.actions import Quantities
from bmdp_fast.learning.offline.actor import Actor, Encoder
from bmdp_fast.learning.offline.availability import Function, Mask, ask, with_a_choice
from bmdp_fast.learning.offline.experience import acting_rows, pieces_of_steps
from bmdp_fast.learning.offline.explanation import (
    Explanation,
    explain_ids,
    explain_table,
    spread_out,
)
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.smoothed_mdp import SmoothedMDP
from bmdp_fast.planning.plans import Plan, check_step, stage_of, with_rounding
from bmdp_fast.tables.ids import as_contexts, as_ids, lookup_asked, terminal_codes
from bmdp_fast.tables.schema import Column

EXPLAINED_STEPS, EXPLAINED_NUMBERS = 10_000, 2**20  # The most that rules are fitted to.


class LearnedPolicy(Frozen):
    """What `learn_policy` returns. ``print(result)`` gives the report.

    Attributes
    ----------
    plan : Plan
        The policy's gain and value, with their intervals, and any `doubts`. It has no contexts if
        the policy acts on the features themselves.
    method : str or None
        The candidate that was chosen.
    candidates : DataFrame or None
        A row for each `method` that was checked, with its `gain` over the logged behaviour, the
        `low` and `high` ends of its interval, and the `reach` of importance sampling: the share of
        its decisions that logged episodes could follow.
    model : BlockMDP or None
        The decoded model, if the policy is a plan on contexts. So it is with the next two.
    smoothed : SmoothedMDP or None
        The model that the plan was made in, unless that was `model` itself.
    rewards : (n_contexts, n_actions) array or None
        The completed and gated rewards.
    summary : str
        The report's lines on the data and on the choice.
    encoder : TemporalEncoder or None
        If the log held observations, what turns them into codes. Those are the contexts of `plan`,
        if it has any.
    action_form : str or None
        That of the log, as in `Episodes`.
    """

    plan: Plan
    model: BlockMDP | None
    rewards: Floats | None
    summary: str
    smoothed: SmoothedMDP | None
    encoder: Encoder | LayeredEncoder | None
    method: str | None
    candidates: pd.DataFrame | None
    action_form: str | None
    _actor: Actor | None
    _explanation: Explanation | None
    _mask: Mask | None
    _function: Function | None
    _needs_function: bool | None

    def __init__(self, plan: Plan, summary: str, **parts: Any) -> None:
        fields = dict.fromkeys(LearnedPolicy.__annotations__) | {"plan": plan, "summary": summary}
        self._set(**fields | parts)

    def act(self, contexts: Any, step: int = 0, *, as_logged: bool = False) -> Array:
        """Return the action for each context id or observation, at the `step` of a finite horizon.

        Observations come as a frame, whose columns are matched by name, or as an array. One row
        alone, such as a Series or a dict, gets one action. No action is one that `available` bars.

        A context id that the plan does not have gets the action that the plan takes in most
        others. So does a terminal one, in case the task goes on from there after all.

        If the log came from an environment, each action is a member of its action space. With
        `as_logged` it is as the log holds it, such as the id "1 0".
        """
        step = check_step(self.plan, step)
        if self._actor is None:
            actions = self._act_on_contexts(contexts, step)
            batch_shape = np.shape(actions) if self.encoder is None else (len(actions),)
        else:
            rows, alone = _read(self._actor, contexts)
            actions = self._act_on_rows(rows, step)
            actions, batch_shape = (actions[0], ()) if alone else (actions, (len(rows),))
        return actions if as_logged else as_members(self.action_form, actions, batch_shape)

    def with_available(self, available: Function) -> "LearnedPolicy":
        """Return the policy that takes only the actions that a function allows.

        A file cannot hold a function, so a policy that was learned with one needs it again after
        loading. The values in `plan` remain those of the policy as it was learned.
        """
        if not callable(available):
            raise TypeError(f"available must be a function, got {type(available).__name__}.")
        if self._actor is None and self.encoder is not None:
            raise ValueError("This policy acts on an encoder's codes, so it takes no function.")
        return revised_policy(self, _function=available, _needs_function=True)

    def explain(self, log: Episodes | Trajectories | None = None) -> Explanation:
        """Describe the policy by a few rules, at the steps of a `log` that has actions.

        A policy on features also knows its explanation on the log that it was learned from.
        """
        if log is None and self._explanation is not None:
            return self._explanation
        if not isinstance(log, Episodes | Trajectories):
            raise TypeError(f"log must be Episodes or Trajectories, got {type(log).__name__}.")
        if log.actions is None or not log.n_transitions:
            raise ValueError("The log has no actions to compare the policy's with.")
        with single_threaded():
            if self._actor is not None and isinstance(log, Trajectories):
                return self._explain_features(self._actor, log)
            asked, times, logged = self._steps(log)
            if isinstance(log, Trajectories) or logged is None:
                raise ValueError("This policy acts on an encoder's codes, which no rule explains.")
            return explain_ids(asked, self._act_at(asked, times), logged)

    def to_frame(self, log: Episodes | Trajectories | None = None) -> pd.DataFrame:
        """Return what the policy does: at each step of a `log`, or else in each of its contexts.

        With a log the columns are episode, step, the `logged` action and the policy's `action`.
        Without one, a plan on ids gives `Plan.to_frame`, with each context's state and the chosen
        action's reward, and a policy on features gives the rules of `explain`.
        """
        if log is not None:
            return self._by_step(log)
        if self._explanation is not None:
            return self._explanation.rules.copy()
        assert self.model is not None
        assert self.rewards is not None
        frame = self.plan.to_frame()
        contexts = np.searchsorted(self.model.context_ids, frame["context"].to_numpy())
        actions = np.searchsorted(self.model.action_ids, frame["action"].to_numpy())
        at = frame.columns.get_loc("action") + 1
        frame.insert(at, "reward", self.rewards[contexts, actions])
        frame.insert(at, "state", self.model.decoding[contexts])
        if (rounding := getattr(self.encoder, "action_encoder_", None)) is not None:
            frame = frame.join(pd.DataFrame(rounding.centers_[actions]).add_prefix("action_"))
        return frame

    def _allowed(self, batch: Any, contexts: Array, actions: Array) -> Bools | None:
        """Return the open actions [row, action] of a batch as the user knows it, or of its ids."""
        if self._needs_function and self._function is None:
            raise ValueError(
                "This policy was learned with a function for available, which a file cannot hold. "
                "Give it again: policy = policy.with_available(function)."
            )
        flags = [] if self._mask is None else [self._mask(contexts)]
        flags += [] if self._function is None else [ask(self._function, batch, actions)]
        return with_a_choice(np.all(flags, axis=0)) if flags else None

    def _act_on_contexts(self, contexts: Any, step: int) -> Array:
        plan, ids = self.plan, self.plan.context_ids
        if (encoder := self.encoder) is not None:
            layered = isinstance(encoder, LayeredEncoder)
            contexts = encoder(contexts, step) if layered else encoder(contexts)  # type: ignore[call-arg]
        contexts = as_ids("contexts", as_contexts(ids, "contexts", contexts))
        allowed = self._allowed(contexts.ravel(), contexts.ravel(), plan.action_ids)
        codes = lookup_asked(ids, "contexts", contexts).ravel()
        stage, terminal = stage_of(plan, step), terminal_codes(ids, plan.terminal_contexts)
        choices, unplanned = stage[codes], (codes < 0) | np.isin(codes, terminal)
        if allowed is not None:
            unplanned |= ~allowed[np.arange(len(codes)), choices]
        if unplanned.any():
            others = fallback(np.delete(stage, terminal), len(plan.action_ids), allowed)
            choices = np.where(unplanned, others, choices)
        choices = choices.reshape(contexts.shape)[()]
        if (rounding := getattr(encoder, "action_encoder_", None)) is not None:
            return rounding.centers_[choices]
        return plan.action_ids[choices]

    def _act_on_rows(self, rows: Array, step: int) -> Array:
        actor, allowed = self._actor, None
        assert actor is not None
        if self._needs_function or self._mask is not None:
            if isinstance(actor.actions, Quantities):
                raise ValueError("available needs discrete actions, but these are a quantity.")
            encoder, schema = actor.view.encoder, schema_of(actor.view.encoder)
            batch = rows if schema is None or self._function is None else schema.decode(rows)
            allowed = self._allowed(
                batch, rows if self._mask is None else encoder(rows), actor.actions
            )
        return actor.amounts(rows, actor.choose(rows, step, allowed))

    def _act_at(self, asked: Array, times: Ints) -> Array:
        """Act on checked rows or contexts, each at its own step. Later steps count as the last."""
        act = self._act_on_contexts if self._actor is None else self._act_on_rows
        if self.plan.horizon is None:
            return act(asked, 0)
        stages = np.minimum(times, self.plan.horizon - 1)
        parts = [act(asked[stages == stage], stage) for stage in np.unique(stages).tolist()]
        return np.concatenate(parts)[np.argsort(np.argsort(stages, kind="stable"))]

    def _steps(self, log: Any) -> tuple[Array, Ints, Array | None]:
        """Return what the policy sees at each step of a log, the step, and the logged action."""
        kind = Episodes if self.encoder is None else Trajectories
        if not isinstance(log, kind):
            raise TypeError(
                f"This policy needs a log of {kind.__name__}, got {type(log).__name__}."
            )
        rows = acting_rows(log)
        times = rows - np.repeat(log.offsets[:-1], log.lengths - 1)
        if isinstance(log, Episodes):
            logged = None if log.actions is None else log.action_ids[log.actions]
            return log.context_ids[log.contexts[rows]], times, logged
        asked = log.observations if self._actor is None else _read(self._actor, log)[0]
        return asked[rows], times, log.actions

    @single_threaded()
    def _by_step(self, log: Episodes | Trajectories) -> pd.DataFrame:
        asked, times, logged = self._steps(log)
        names = (log if isinstance(log, Episodes) else steps_only(log)).episode_ids
        episodes = np.repeat(np.arange(len(log)) if names is None else names, log.lengths - 1)
        columns = {"episode": episodes, "step": times, "logged": logged}
        columns["action"] = self._act_at(asked, times)
        return spread_out(**{name: each for name, each in columns.items() if each is not None})

    def _explain_features(self, actor: Actor, log: Trajectories) -> Explanation:
        assert log.actions is not None
        shape, schema = log.observations.shape[1:], schema_of(actor.view.encoder)
        size = min(EXPLAINED_STEPS, EXPLAINED_NUMBERS // int(np.prod(shape)) + 1)
        steps = np.argsort(pieces_of_steps(log), kind="stable")
        steps = np.random.default_rng(0).permutation(steps)[:size]
        rows = acting_rows(log)[steps]
        times = rows - log.offsets[np.searchsorted(log.offsets, rows, side="right") - 1]
        batch = log.observations[rows]
        batch, _ = _read(actor, batch if log.schema is None else log.schema.to_pandas(batch))
        shape, table = batch.shape[1:], batch.reshape(len(batch), -1).astype(np.float64)
        names = (f"x{list(at)}" for at in np.ndindex(shape))
        columns = (
            list(schema.columns) if schema else [Column(n, "number", "float64") for n in names]
        )
        width = len(columns)
        if self.plan.horizon is not None:
            table = np.column_stack([table, times])
            columns.append(Column("step", "number", "int64"))

        def act(table: Floats) -> Array:
            stages = table[:, width:].sum(axis=1).astype(np.int64)
            return self._act_at(table[:, :width].reshape(-1, *shape), stages)

        continuous = isinstance(actor.actions, Quantities)
        return explain_table(table, columns, act, log.actions[steps], continuous=continuous)

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        return bundle(str(self))

    def __str__(self) -> str:
        return f"{self.summary}\n\n{self.plan}"

    def __repr__(self) -> str:
        return (
            f"LearnedPolicy({self.method if self.model is None else self.model!r}, {self.plan!r})"
        )


def fallback(planned: Ints, n_actions: int, allowed: Bools | None) -> Ints:
    """Return the action that is `planned` in most contexts, of those `allowed` [row, action]."""
    uses = np.bincount(planned, minlength=n_actions)
    return (uses if allowed is None else np.where(allowed, uses, -1)).argmax(axis=-1)


def _read(actor: Actor, observations: Any) -> tuple[Array, bool]:
    """Return checked rows, and whether they were one observation that came alone."""
    schema, shape = schema_of(actor.view.encoder), actor.view.encoder.observation_shape_
    rows = read_batch(observations, schema)
    if schema is not None:
        if isinstance(observations, dict):
            return rows, not any(np.ndim(observations.get(name, 0)) for name in schema.names)
        flat = isinstance(observations, list | tuple | np.ndarray) and len(rows) < len(observations)
        return rows, flat or isinstance(observations, pd.Series)
    if shape == (1,) and rows.ndim < 2:  # Each entry is an observation.
        alone, rows = not rows.ndim, rows.reshape(-1, 1)
    elif alone := rows.shape == shape:
        rows = rows[None]
    pieces = list(check_batch(rows, shape))
    return rows if rows.dtype.kind in "biuf" else np.concatenate(pieces), alone


def acts_on_features(learned: LearnedPolicy) -> bool:
    """Tell whether a policy was chosen among candidates on features, and so has rules."""
    return learned._actor is not None


def revised_policy(learned: LearnedPolicy, **changes: Any) -> LearnedPolicy:
    """Return a policy with some fields changed."""
    return LearnedPolicy(**vars(learned) | changes)


def with_encoder(
    learned: LearnedPolicy, encoder: Encoder | LayeredEncoder, note: str
) -> LearnedPolicy:
    """Return a policy for observations, from one for their codes. `note` joins the report."""
    log, _, rest = learned.summary.partition("\n")
    plan = with_rounding(learned.plan, getattr(encoder, "rounding_loss_", None))
    return revised_policy(learned, plan=plan, encoder=encoder, summary=f"{log}\n{note}\n{rest}")
