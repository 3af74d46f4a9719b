"""A policy in a few rules on the user's own columns.

A small decision tree is fitted to what the policy does at the logged observations. Its thresholds
are rounded first, so every figure is that of the rules as they are printed.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.notebook import Bundle, bundle
from bmdp_fast.tables.ids import preview
from bmdp_fast.tables.schema import Column

MAX_RULES = 10
MIN_SHARE = 0.01  # Of the steps. A rule must cover this many, and set a few of them right.
MAX_LEVELS = 16  # Of one column, the commonest, that a rule may name.
MAX_SHUFFLED, SHUFFLED_ROWS = 24, 400  # Columns whose effect is measured, and rows for each.
NEAR = 0.25  # Continuous actions agree within this many deviations of the logged ones.
DIGITS = 4  # Of an amount in the report: enough for a fixed dose such as 12.25.
SHOWN = 5  # Columns in the report.

Act = Callable[[Array], Array]  # From rows of the table to actions.


@dataclass(frozen=True, eq=False)
class Explanation:
    """What `LearnedPolicy.explain` returns. ``print`` gives a report.

    Attributes
    ----------
    rules : DataFrame
        A row per rule, of which exactly one applies to each logged step. It has the condition
        `when`, the `action`, the `share` of the steps that it covers, and on those the policy's
        `agreement` with it. `logged` is the usual logged action there, and `changed` is the share
        of those steps in which the policy does not do what was logged. A continuous action is a
        mean, and one of several numbers is spread over action_0, action_1 and so on.
    importance : Series
        By column, the share of the policy's decisions that change when that column is shuffled.
    """

    rules: pd.DataFrame
    importance: pd.Series

    @property
    def agreement(self) -> float:
        """The share of the logged steps at which the rules give the policy's action."""
        return float(self.rules.share @ self.rules.agreement)

    @property
    def changed(self) -> float:
        """The share of the logged steps at which the policy does not do what was logged."""
        return float(self.rules.share @ self.rules.changed)

    def sentences(self) -> Iterator[tuple[str, str, str]]:
        """Yield each rule's condition, its action and the usual logged action, as text."""
        parts = (self.rules.filter(regex=f"^{name}").to_numpy() for name in ("action", "logged"))
        for when, changed, *actions in zip(
            self.rules.when, self.rules.changed, *parts, strict=True
        ):
            taken, logged = (", ".join(map(_text, action)) for action in actions)
            yield when, taken, logged if changed >= MIN_SHARE else taken

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        return bundle(str(self))

    def __str__(self) -> str:
        lines = [
            f"These rules give the policy's action at {self.agreement:.0%} of the logged steps:"
        ]
        for (when, taken, logged), rule in zip(
            self.sentences(), self.rules.itertuples(), strict=True
        ):
            departs = f"; the log's usual action is {logged}" * (logged != taken)
            lines += [
                f"  {'Always' if when == 'always' else f'If {when}'}: {taken}",
                f"      {rule.share:.0%} of the steps, right in {rule.agreement:.0%}{departs}",
            ]
        if len(shown := self.importance[self.importance >= MIN_SHARE].head(SHOWN)):
            listed = ", ".join(f"{name} {share:.0%}" for name, share in shown.items())
            lines.append(f"Decisions that change when a column is shuffled: {listed}.")
        lines.append(f"The policy departs from the log at {self.changed:.0%} of the steps.")
        return "\n".join(lines)


def _text(value: Any) -> str:
    if not isinstance(value, float | np.floating):
        return str(value)
    return np.format_float_positional(value, DIGITS, fractional=False, trim="-")


class _Outcomes(NamedTuple):
    """The actions of the policy and of the log. Continuous ones [step, number] have `scales`."""

    taken: Array
    logged: Array
    scales: Floats | None
    single: bool  # Whether an action was logged as one number or id, and not as a vector.

    def same(self, first: Array, second: Array) -> Bools:
        """Tell for each step whether two actions agree."""
        if self.scales is None:
            return (first == second).all(axis=-1)
        return np.square((first - second) / self.scales).mean(axis=-1) <= NEAR**2

    def usual(self, actions: Array) -> Array:
        """Return the commonest of some actions, or the mean of continuous ones."""
        if self.scales is not None:
            means = actions.mean(axis=0)
            return means if actions.dtype.kind == "f" else np.rint(means).astype(actions.dtype)
        return np.array(pd.DataFrame(actions).value_counts().idxmax(), actions.dtype)

    def table(self, rules: list[tuple[str, Bools]]) -> pd.DataFrame:
        """Describe rules, each given by its condition and the steps that it covers."""
        rules = sorted(rules, key=lambda rule: -rule[1].sum())
        whens, masks = zip(*rules, strict=True)
        taken, logged = (np.array([self.usual(own[m]) for m in masks]) for own in self[:2])
        changed = ~self.same(self.taken, self.logged)
        agreements = [self.same(self.taken[m], a).mean() for m, a in zip(masks, taken, strict=True)]
        return spread_out(
            when=np.array(whens, object),
            action=taken[:, 0] if self.single else taken,
            share=np.mean(masks, axis=1),
            agreement=np.array(agreements),
            logged=logged[:, 0] if self.single else logged,
            changed=np.array([changed[mask].mean() for mask in masks]),
        )


def spread_out(**columns: Array) -> pd.DataFrame:
    """Return a frame, in which an array [rule, number] takes a column for each number."""
    spread: dict[str, Array] = {}
    for name, values in columns.items():
        parts = values.reshape(len(values), -1).T
        spread |= {f"{name}_{k}" if values.ndim > 1 else name: part for k, part in enumerate(parts)}
    return pd.DataFrame(spread)


def _outcomes(taken: Array, logged: Array, *, continuous: bool) -> _Outcomes:
    single = taken.ndim == 1
    taken, logged = taken.reshape(len(taken), -1), logged.reshape(len(logged), -1)
    scales = np.where(np.ptp(logged, axis=0) > 0, logged.std(axis=0), 1) if continuous else None
    return _Outcomes(taken, logged, scales, single)


def explain_ids(contexts: Array, taken: Array, logged: Array) -> Explanation:
    """Explain a policy on ids, by the contexts in which it takes each action."""
    rules = []
    for action in pd.unique(taken):
        own = pd.Series(contexts[taken == action]).value_counts().index.to_numpy()
        rules.append((f"the context is {preview(own)}", taken == action))
    table = _outcomes(taken, logged, continuous=False).table(rules)
    return Explanation(table, pd.Series([], pd.Index([], object), float))


class _Test(NamedTuple):
    """That a column is at most a `bound`, or has the level of that code, or the opposite."""

    column: int
    bound: float
    holds: bool
    missing: bool  # Whether a missing value passes.


def explain_table(
    table: Floats, columns: list[Column], act: Act, logged: Array, *, continuous: bool
) -> Explanation:
    """Explain a policy on rows of a table, which are in an order that means nothing."""
    outcomes = _outcomes(act(table), logged, continuous=continuous)
    sources, levels = _splittable(table, columns)
    matrix = np.where(np.isnan(levels), table[:, sources], table[:, sources] == levels)
    matrix = matrix.clip(-1e30, 1e30)  # The tree works in single precision.
    options = {"max_leaf_nodes": MAX_RULES, "min_samples_leaf": MIN_SHARE, "random_state": 0}
    if outcomes.scales is None:
        labels = pd.DataFrame(outcomes.taken).groupby(list(range(outcomes.taken.shape[1]))).ngroup()
        tree = DecisionTreeClassifier(**options).fit(matrix, labels).tree_
    else:
        tree = DecisionTreeRegressor(**options).fit(matrix, outcomes.taken / outcomes.scales).tree_

    def hits(mask: Bools) -> int:
        return int(outcomes.same(outcomes.taken[mask], outcomes.usual(outcomes.taken[mask])).sum())

    def grow(node: int, mask: Bools, tests: list[_Test]) -> list[tuple[list[_Test], Bools]]:
        if tree.children_left[node] < 0:
            return [(tests, mask)]
        at, left = tree.feature[node], bool(tree.missing_go_to_left[node])
        source, values = int(sources[at]), table[:, sources[at]]
        if np.isnan(bound := levels[at]):
            bound = _rounded(tree.threshold[node], values[mask])
            lower = (values <= bound) | (np.isnan(values) & left)
        else:
            lower, left = values != bound, True
        if lower[mask].all() or not lower[mask].any():
            return [(tests, mask)]
        gaps, coded = bool(np.isnan(values[mask]).any()), not np.isnan(levels[at])
        sides = (
            (tree.children_left[node], lower, _Test(source, bound, not coded, gaps and left)),
            (tree.children_right[node], ~lower, _Test(source, bound, coded, gaps and not left)),
        )
        found = [r for child, side, test in sides for r in grow(child, mask & side, [*tests, test])]
        gain = sum(hits(own) for _, own in found) - hits(mask)
        return found if gain > MIN_SHARE / 2 * len(table) * (len(found) - 1) else [(tests, mask)]

    found = grow(0, np.ones(len(table), bool), [])
    rules = outcomes.table([(_describe(tests, columns), mask) for tests, mask in found])
    used = np.bincount(sources, tree.compute_feature_importances(), len(columns))
    shuffled = np.argsort(-used, kind="stable")[:MAX_SHUFFLED]
    shares = _importance(table, shuffled, act, outcomes)
    importance = pd.Series(shares, pd.Index([str(columns[at].name) for at in shuffled], object))
    return Explanation(rules, importance.sort_values(ascending=False, kind="stable"))


def _splittable(table: Floats, columns: list[Column]) -> tuple[Ints, Floats]:
    """Return what a rule may ask about: a column, and a level's code or NaN for its value."""
    found: list[tuple[int, float]] = []
    for at, column in enumerate(columns):
        levels = [np.nan]
        if _has_levels(column):
            levels = pd.Series(table[:, at]).value_counts().index[:MAX_LEVELS].tolist() or [0]
        found += [(at, level) for level in levels]
    return np.array([at for at, _ in found]), np.array([level for _, level in found], np.float64)


def _has_levels(column: Column) -> bool:
    return column.categorical or column.kind == "boolean"


def _rounded(threshold: float, values: Floats) -> float:
    """Return a threshold with few digits, which moves at most a hundredth of the values across."""
    values = values[~np.isnan(values)]
    if not np.isfinite(threshold) or not len(values) or threshold >= values.max():
        return np.inf  # Only the missing values are set apart.
    if not (values % 1).any():
        return float(math.floor(threshold))
    first = -math.floor(math.log10(np.abs(values).max()))
    for digits in range(first, first + 16):
        for short in (round(threshold, digits), round(threshold - 10.0**-digits / 2, digits)):
            if np.mean((values <= short) != (values <= threshold)) <= MIN_SHARE:
                return float(short) + 0.0
    return float(threshold)


def _describe(tests: list[_Test], columns: list[Column]) -> str:
    parts = []
    for at in dict.fromkeys(test.column for test in tests):
        column, own = columns[at], [test for test in tests if test.column == at]
        passed, failed = ([t.bound for t in own if t.holds == side] for side in (True, False))
        if _has_levels(column):
            left = set(range(len(column.levels) or 2)) - set(failed)
            if not passed and len(left) == 1 and not own[-1].missing:
                passed = list(left)
            names = [_cell(column, code) for code in passed or failed]
            denial = "" if passed else "not " if len(names) == 1 else "neither "
            parts.append(f"{column.name} is {denial}{' nor '.join(names)}")
            continue
        low, high = max(failed, default=-np.inf), min(passed, default=np.inf)
        if low == np.inf or (low, high) == (-np.inf, np.inf):
            parts.append(f"{column.name} is {'missing' if low == np.inf else 'known'}")
            continue
        text = f"{column.name} > {_cell(column, low)}" if high == np.inf else ""
        if high < np.inf:
            above = f"{_cell(column, low)} < " if low > -np.inf else ""
            text = f"{above}{column.name} <= {_cell(column, high)}"
        parts.append(f"({text} or missing)" if all(test.missing for test in own) else text)
    return " and ".join(parts) or "always"


def _cell(column: Column, number: float) -> str:
    if column.kind == "number":
        return f"{number:.15g}"
    return str(column.decode(np.array([number], np.float64)).iloc[0])


def _importance(table: Floats, shuffled: Ints, act: Act, outcomes: _Outcomes) -> Floats:
    rows = table[:SHUFFLED_ROWS]
    copies = np.tile(rows, (len(shuffled), 1, 1))
    for copy, at in zip(copies, shuffled, strict=True):
        copy[:, at] = np.roll(rows[:, at], 1)
    taken = act(copies.reshape(-1, table.shape[1])).reshape(len(shuffled), len(rows), -1)
    return 1 - outcomes.same(taken, outcomes.taken[: len(rows)]).mean(axis=1)
