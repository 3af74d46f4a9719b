"""A policy, with its value and the reasons to doubt that value."""

import textwrap
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.arguments import check_integer
from bmdp_fast._support.frozen import Frozen
from bmdp_fast._support.notebook import Bundle, bundle
from bmdp_fast.models.dynamics import Dynamics
from bmdp_fast.planning.bellman import Optimum, endless_share, returns, step_decisions
from bmdp_fast.planning.objective import Objective, can_end
from bmdp_fast.planning.support import Support
from bmdp_fast.tables.ids import as_contexts, lookup_known, terminal_codes

FORMAT_1_ERRORS = 2.3  # Files of format 1 hold a ten-fold jackknife's error, and no interval.
MATERIAL = 0.1  # The share of the model-based gain over the log that may be missing.
ROUNDING = 1e-6  # A smaller relative difference between two values may be the solver's.
TINY = 1e-12  # What rounding leaves of a value of zero.
MAX_MISFIT = 0.1  # Nats per transition.
MAX_ROUNDING_LOSS = 0.1  # Of an encoder's `rounding_loss_`, before the report doubts its codes.
MAX_UNSUPPORTED = 0.05  # Of the decisions.
MAX_ENDLESS = 0.01  # Of the episodes.


class Assessment(NamedTuple):
    """What a log says of a policy. `ValueEstimate` describes the fields that it shares.

    `reach` is the share of the policy's decisions that importance sampling can follow, and
    `findings` has a sentence for each check of the model that failed.
    """

    value: float
    error: float
    interval: tuple[float, float]
    gain: float
    gain_error: float
    gain_interval: tuple[float, float]
    logged_value: float
    unsupported_share: float
    reach: float
    model_based: float
    importance_sampling: float
    effective_episodes: float
    findings: tuple[str, ...] = ()


class Plan(Frozen):
    """What `plan` returns. ``print(plan)`` gives a report.

    Attributes
    ----------
    policy : int32 array
        Action codes: [h, x] with a horizon, and otherwise [x]. It is 0 in terminal contexts. The
        plan of a policy that acts on features has no contexts, and only its figures are of use.
    value : float
        The model-based estimate: the expected return from ``model.initial``, penalties aside.
    values : (n_contexts,) array
        The same from each first context.
    horizon : int or None
    discount : float
    n_iter, converged
        Backups, or rounds of policy iteration, and whether the last left nothing to improve.
    context_ids, action_ids, terminal_contexts : arrays
    unseen_share : float or None
        With `counts`, the share of the plan's decisions never logged in that very context.
    held_out_value, held_out_error : float or None
        With `held_out`, the policy's value on those episodes, and its standard error.
    logged_value : float or None
        With `held_out`, the value of the behaviour that they record.
    unsupported_share : float or None
        With `held_out`, the share of the plan's decisions that those episodes say nothing about.
    endless_share : float or None
        Without a horizon, in a model with endings, the share of episodes that go on for a million
        steps or for ever.
    misfit : float or None
        With `held_out` and a `BlockMDP`, the nats per transition by which a context's own
        transitions predict better than its state's. It is zero when the blocks are right.
    rounding_loss : float or None
        If a `TemporalEncoder` made the contexts, its `rounding_loss_`.

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> model = bf.BlockMDP(np.ones((2, 1, 1)), [0, 0], context_ids=["day", "night"],
    ...                     action_ids=["sleep", "work"])
    >>> bf.plan(model, [[0, 1], [1, 0]], discount=0.5).to_frame()
      context action  value
    0     day   work    2.0
    1   night  sleep    2.0
    """

    policy: Ints
    value: float
    values: Floats
    horizon: int | None
    discount: float
    n_iter: int
    converged: bool
    context_ids: Array
    action_ids: Array
    terminal_contexts: Array
    unseen_share: float | None
    held_out_value: float | None
    held_out_error: float | None
    logged_value: float | None
    unsupported_share: float | None
    endless_share: float | None
    misfit: float | None
    rounding_loss: float | None
    _low: float | None
    _high: float | None
    _gain_low: float | None
    _gain_high: float | None
    _source: Ints | None  # The `fingerprint` of the log that it was learned from.
    _groups: Ints | None
    _own_counts: Ints | None  # [x, a]
    _pooled_counts: Ints | None  # [group, a]

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("Plans come from plan, plan_many and learn_policy.")

    @classmethod
    def _from_fields(cls, **fields: Any) -> "Plan":
        self = object.__new__(cls)
        self._set(**(dict.fromkeys(cls.__annotations__) | fields))
        return self

    @property
    def support(self) -> Ints | None:
        """With `counts`, the logged transitions that the model has of each action in `policy`.

        A `BlockMDP` pools them over the context's state, and a `SmoothedMDP` does so as far as
        its weights allow.
        """
        if self._pooled_counts is None:
            return None
        return self._pooled_counts[self._groups, self.policy]

    @property
    def held_out_interval(self) -> tuple[float, float] | None:
        """After a check on held-out episodes, a 95% interval for the policy's true value.

        It allows for the worst and the best outcome of decisions that the log never tried, and
        stays within the returns that the logged rewards allow.
        """
        if self._low is not None and self._high is not None:
            return self._low, self._high
        if self.held_out_value is None or self.held_out_error is None:
            return None
        margin = FORMAT_1_ERRORS * self.held_out_error
        return self.held_out_value - margin, self.held_out_value + margin

    @property
    def gain_interval(self) -> tuple[float, float] | None:
        """After that check, a 95% interval for the policy's value less the logged behaviour's.

        Both are estimated on the same episodes, so luck that they share cancels.
        """
        if self._gain_low is not None and self._gain_high is not None:
            return self._gain_low, self._gain_high
        if (interval := self.held_out_interval) is None or self.logged_value is None:
            return None
        return interval[0] - self.logged_value, interval[1] - self.logged_value

    @property
    def doubts(self) -> list[str]:
        """Reasons to distrust `value` or the policy, as sentences."""
        return [*self._held_out_doubts(), *self._endless_doubts(), *self._rounding_doubts()]

    def _held_out_doubts(self) -> Iterator[str]:
        found, logged, interval = self.held_out_value, self.logged_value, self.held_out_interval
        if found is None or logged is None or interval is None or self.gain_interval is None:
            return
        (low, high), (least, most) = interval, self.gain_interval
        no_gain = least <= ROUNDING * abs(logged) and len(self.action_ids) > 1
        if self._overpromises():
            yield (
                f"The model values the policy at {self.value:.4g}, but held-out episodes put it at "
                f"{found:.4g} ({low:.4g} to {high:.4g}), against {logged:.4g} for the logged "
                f"behaviour.{' So the log cannot show a gain.' * no_gain}"
            )
        elif most < -ROUNDING * abs(logged):
            yield f"The log shows a loss: the logged behaviour is worth more, at {logged:.4g}."
        elif no_gain:
            yield (
                "The log cannot show a gain over the logged behaviour: either there is none, or "
                "the episodes are too few to show it."
            )
        if (self.unsupported_share or 0) > MAX_UNSUPPORTED:
            yield (
                f"In {self.unsupported_share:.0%} of its decisions, the policy does something that "
                "the log never tried. The interval allows for the worst that could follow."
            )
        if (self.misfit or 0) > MAX_MISFIT:
            yield (
                "The contexts of a state are not alike: a context's own transitions predict "
                f"{self.misfit:.2f} nats per step better than its state's. So an action is "
                "credited with the outcomes of the contexts where it happened to be logged."
            )

    def _overpromises(self) -> bool:
        found, logged, interval = self.held_out_value, self.logged_value, self.held_out_interval
        if found is None or logged is None or interval is None:
            return False
        slack = max(MATERIAL * abs(self.value - logged), ROUNDING * abs(self.value), TINY)
        return self.value > max(interval[1], found + slack)

    def _endless_doubts(self) -> Iterator[str]:
        if idles(self):
            yield f"In the model, the policy never ends {self.endless_share:.0%} of its episodes."

    def _rounding_doubts(self) -> Iterator[str]:
        if (self.rounding_loss or 0) > MAX_ROUNDING_LOSS:
            yield (
                "The observations vary continuously, and were discretised. These values are those "
                "of the discretised task, so the true value may lie outside the interval."
            )

    def act(self, contexts: Any, *, step: int = 0) -> Array:
        """Return the action id for each context id, at the given step of a finite horizon."""
        stage = stage_of(self, step)
        contexts = as_contexts(self.context_ids, "contexts", contexts)
        return self.action_ids[stage[lookup_known(self.context_ids, "contexts", contexts)]]

    def to_frame(self) -> pd.DataFrame:
        """Return a row per decision, by id. Terminal contexts have none.

        A finite horizon adds the column step, and no horizon the column value. With `counts`
        come support, and own_support, which counts the transitions from that very context.
        """
        terminal = terminal_codes(_with_contexts(self).context_ids, self.terminal_contexts)
        codes = np.delete(np.arange(len(self.context_ids)), terminal)
        actions = self.policy[..., codes].ravel()
        columns: dict[str, Array] = {}
        if self.horizon is not None:
            columns["step"] = np.repeat(np.arange(self.horizon), len(codes))
            codes = np.tile(codes, self.horizon)
        columns |= {"context": self.context_ids[codes], "action": self.action_ids[actions]}
        if self.horizon is None:
            columns["value"] = self.values[codes]
        if not (self._groups is None or self._pooled_counts is None or self._own_counts is None):
            columns["support"] = self._pooled_counts[self._groups[codes], actions]
            columns["own_support"] = self._own_counts[codes, actions]
        return pd.DataFrame(columns)

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        return bundle(str(self))

    def __str__(self) -> str:
        subject = f"{len(self.context_ids):,} contexts" if len(self.context_ids) else "features"
        heading = (
            f"A policy on {subject}, with {len(self.action_ids):,} actions. "
            + describe_units(self.horizon, self.discount)
        )
        return "\n".join([heading, *aligned(self._figures()), *self._conclusion()])

    def _figures(self) -> dict[str, str]:
        rows = {}
        found, logged = self.held_out_value, self.logged_value
        if found is not None and logged is not None:
            rows["gain over the logged behaviour"] = describe_estimate(
                found - logged, self.gain_interval
            )
            rows["value of the policy"] = describe_estimate(found, self.held_out_interval)
            rows["value of the logged behaviour"] = f"{logged:.4g}"
        rows["model-based estimate"] = f"{self.value:.4g}"
        if self._pooled_counts is not None:
            first = self._pooled_counts[self._groups, np.atleast_2d(self.policy)[0]]
            first = np.delete(first, terminal_codes(self.context_ids, self.terminal_contexts))
            if len(first):
                rows["samples of each chosen action"] = (
                    f"median {np.median(first):,.0f}, minimum {first.min():,}"
                )
            rows["actions new to their context"] = f"{self.unseen_share:.0%} of the decisions"
        if (self.endless_share or 0) > MAX_ENDLESS:
            rows["episodes that never end"] = f"{self.endless_share:.0%}"
        return rows

    def _conclusion(self) -> Iterator[str]:
        if self.held_out_interval is None:
            yield "The estimate has not been checked on held-out episodes."
        if doubts := self.doubts:
            wrong = self._overpromises() or (self.misfit or 0) > MAX_MISFIT
            yield "The model-based estimate is NOT to be trusted:" if wrong else "Caution:"
            yield from map(_bullet, doubts)
        elif self.gain_interval is not None and len(self.action_ids) > 1:
            yield "On held-out episodes, the policy does better than the logged behaviour."

    def __repr__(self) -> str:
        criterion = describe_criterion(self.horizon, self.discount)
        return f"Plan({len(self.context_ids)} contexts, {criterion}, value {self.value:.6g})"


def idles(plan: Plan, most: float = MAX_ENDLESS) -> bool:
    """Tell whether a policy fails to end over the share `most` of episodes that it should end."""
    # Going on for ever is the aim of some tasks, and then every context is worth something.
    terminal = terminal_codes(plan.context_ids, plan.terminal_contexts)
    return (plan.endless_share or 0) > most and bool(
        plan.discount == 1 or np.delete(plan.values, terminal).min() <= 0
    )


def check_step(plan: Plan, step: int) -> int:
    """Return a step that is within a plan's horizon."""
    last = np.inf if plan.horizon is None else plan.horizon - 1
    return check_integer("step", step, at_least=0, at_most=last)


def stage_of(plan: Plan, step: int) -> Ints:
    """Return a plan's action codes at one step."""
    step = check_step(_with_contexts(plan), step)
    return plan.policy if plan.horizon is None else plan.policy[step]


def _with_contexts(plan: Plan) -> Plan:
    if not len(plan.context_ids):
        raise ValueError(
            "This policy acts on features, so its plan has no contexts. Use the act and to_frame "
            "of the whole result of learn_policy."
        )
    return plan


def plan_without_contexts(
    action_ids: Array, horizon: int | None, discount: float, value: float
) -> Plan:
    """Return the plan that holds the figures of a policy on features."""
    none = np.zeros(0, np.int64)
    return Plan._from_fields(
        policy=np.zeros(0 if horizon is None else (horizon, 0), np.int32),
        value=value,
        values=np.zeros(0),
        horizon=horizon,
        discount=discount,
        n_iter=0,
        converged=True,
        context_ids=none,
        action_ids=action_ids,
        terminal_contexts=none,
    )


def describe_criterion(horizon: int | None, discount: float) -> str:
    """Put a horizon and a discount in words."""
    parts = [] if horizon is None else [f"horizon {horizon}"]
    return ", ".join(parts + [f"discount {discount:.6g}"] * (discount < 1)) or "no discount"


def describe_units(horizon: int | None, discount: float) -> str:
    """Say what a report's values add up."""
    return f"Values are per episode, with {describe_criterion(horizon, discount)}."


def aligned(rows: dict[str, str]) -> list[str]:
    """Return a report's labels and figures as two columns."""
    width = max(map(len, rows))
    return [f"  {label:{width}}  {text}" for label, text in rows.items()]


def describe_estimate(value: float, interval: tuple[float, float] | None) -> str:
    """Put an estimate and its interval in words."""
    if interval is None:
        return f"{value:.4g}"
    return f"{value:.4g} (95% interval {interval[0]:.4g} to {interval[1]:.4g})"


def make_plan(
    dynamics: Dynamics,
    objective: Objective,
    optimum: Optimum,
    support: Support | None,
    *,
    charged: bool,
) -> Plan:
    """Describe a policy. If it was `charged` costs, its values are found again without them."""
    model, stages = dynamics.model, np.atleast_2d(optimum.policy)
    value, values = float(model.initial @ optimum.values), optimum.values
    if charged or objective.asked > objective.discount:
        value, values = returns(dynamics, objective, stages)
    fields: dict[str, Any] = {}
    if support is not None:
        taken = reduce(np.add, step_decisions(dynamics, objective, stages))
        fields |= {
            "unseen_share": float(taken[support.own == 0].sum() / (taken.sum() or 1)),
            "_groups": dynamics.groups,
            "_own_counts": support.own,
            "_pooled_counts": support.pooled,
        }
    if objective.horizon is None and can_end(model):
        fields["endless_share"] = endless_share(dynamics, optimum.policy)
    return Plan._from_fields(
        policy=optimum.policy,
        value=value,
        values=values,
        horizon=objective.horizon,
        discount=objective.asked,
        n_iter=optimum.n_iter,
        converged=optimum.converged,
        context_ids=model.context_ids,
        action_ids=model.action_ids,
        terminal_contexts=model.terminal_contexts,
        **fields,
    )


def with_assessment(plan: Plan, found: Assessment, misfit: float | None = None) -> Plan:
    """Return a plan with the result of its check."""
    fields = {
        "held_out_value": found.value,
        "held_out_error": found.error,
        "_low": found.interval[0],
        "_high": found.interval[1],
        "_gain_low": found.gain_interval[0],
        "_gain_high": found.gain_interval[1],
        "unsupported_share": found.unsupported_share,
        "logged_value": found.logged_value,
        "misfit": misfit,
    }
    return Plan._from_fields(**vars(plan) | fields)


def with_source(plan: Plan, fingerprint: Ints) -> Plan:
    """Return a plan that remembers which log it was learned from."""
    return Plan._from_fields(**vars(plan) | {"_source": fingerprint})


def source_of(plan: Plan) -> Ints | None:
    """Return the fingerprint of the log that a plan was learned from, if it knows one."""
    return plan._source


def with_rounding(plan: Plan, loss: float | None) -> Plan:
    """Return a plan that knows how much its contexts leave out of the observations."""
    return Plan._from_fields(**vars(plan) | {"rounding_loss": loss})


def _bullet(sentence: str) -> str:
    return textwrap.fill(sentence, 88, initial_indent="- ", subsequent_indent="  ")
