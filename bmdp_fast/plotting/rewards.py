"""Pictures of completed rewards, their intervals, and the policy planned on them."""

from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.arguments import check_integer
from bmdp_fast.data.labelled import terminals_of
from bmdp_fast.plotting.canvas import (
    BLUE,
    GREY,
    ORANGE,
    draw_table,
    expect,
    get_axes,
    spread,
    write_shares,
)

MAX_SIDE = 50  # Rows and columns shown, so that each cell is large enough to see.
MAX_POINTS = 3000  # More would hide one another, and swell a PDF or SVG file.
FITTED = "a fitted RewardCompleter"


def _pairs(completer: Any, rows: Ints, columns: Ints) -> pd.DataFrame:
    return pd.DataFrame(
        {"context": completer.contexts_[rows], "action": completer.actions_[columns]}
    )


def _shown(completer: Any) -> tuple[Ints, Ints]:
    """Choose evenly spaced rows and columns, and order each so that alike ones are neighbours."""
    rows = spread(len(completer.contexts_), MAX_SIDE)
    columns = spread(len(completer.actions_), MAX_SIDE)
    pairs = _pairs(completer, np.repeat(rows, len(columns)), np.tile(columns, len(rows)))
    table = completer.predict(pairs).reshape(len(rows), len(columns))
    left, _, right = np.linalg.svd(table - table.mean(), full_matrices=False)
    sign = np.sign(left[np.abs(left[:, 0]).argmax(), 0])
    return rows[np.argsort(sign * left[:, 0])], columns[np.argsort(sign * right[0])]


def reward_table(completer: Any, *, observed: bool = False, ax: Any = None) -> Any:
    """Draw the completed rewards, with a dot on each cell where the gate abstains.

    Of a large table, 50 evenly spaced rows and columns are shown.

    Parameters
    ----------
    completer : RewardCompleter
    observed : bool
        Draw the mean observed reward of the same cells instead, in the same colours.
    ax : Axes, optional

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> from matplotlib.figure import Figure
    >>> cells = np.argwhere(np.random.default_rng(0).random((30, 20)) < 0.5)
    >>> completer = bf.RewardCompleter(random_state=0).fit(cells, cells.sum(axis=1))
    >>> reward_table(completer, observed=True, ax=Figure().subplots()).get_title()
    'Observed rewards'
    """
    expect("completer", completer, "outliers_", FITTED)
    rows, columns = _shown(completer)
    shape = len(rows), len(columns)
    codes = np.repeat(rows, shape[1]), np.tile(columns, shape[0])
    pairs = _pairs(completer, *codes)
    completed = completer.predict(pairs)
    cells = completer.table_.cells
    positions, found = cells.find(*codes)
    means = np.where(found, cells.means[positions], np.nan)
    low, high = np.quantile(np.append(completed, means[found]), [0.01, 0.99])

    ax = get_axes(ax)
    ids = completer.contexts_[rows], completer.actions_[columns]
    values = (means if observed else completed).reshape(shape)
    draw_table(ax, values, *ids, "reward", cmap="viridis", vmin=low, vmax=high)
    title = "Observed rewards"
    if not observed:
        y, x = np.nonzero(completer.predict_gated(pairs).abstained.reshape(shape))
        size = np.clip(400 / max(shape), 8, 40)
        ax.scatter(x, y, s=size, color="white", edgecolors="black", linewidths=0.3)
        title = "Completed rewards" + " (dots: little gained)" * bool(len(x))
    ax.set(
        xlabel=_axis_name("action", shape[1], completer.actions_),
        ylabel=_axis_name("context", shape[0], completer.contexts_),
        title=title,
    )
    return ax


def _axis_name(name: str, n_shown: int, ids: Array) -> str:
    return name if n_shown == len(ids) else f"{name} ({n_shown} of {len(ids):,})"


def reward_fit(completer: Any, *, ax: Any = None) -> Any:
    """Draw observed against completed rewards, for up to 3,000 of the cells that were fitted.

    Parameters
    ----------
    completer : RewardCompleter
    ax : Axes, optional

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> from matplotlib.figure import Figure
    >>> cells = np.argwhere(np.random.default_rng(0).random((30, 20)) < 0.5)
    >>> completer = bf.RewardCompleter(random_state=0).fit(cells, cells.sum(axis=1))
    >>> reward_fit(completer, ax=Figure().subplots()).get_title()
    'Observed cells'
    """
    expect("completer", completer, "outliers_", FITTED)
    cells = completer.table_.cells
    cells = cells.take(spread(len(cells.rows), MAX_POINTS))
    pairs = _pairs(completer, cells.rows, cells.columns)
    completed, abstained = completer.predict(pairs), completer.predict_gated(pairs).abstained
    ax = get_axes(ax)
    for chosen, name, style in (
        (~abstained, "helped by completion", {"color": BLUE, "marker": "o", "linewidths": 0}),
        (abstained, "left to its own rewards", {"color": ORANGE, "marker": "x", "linewidths": 0.8}),
    ):
        name = f"{name}: {chosen.mean():.0%}"
        ax.scatter(completed[chosen], cells.means[chosen], s=12, alpha=0.5, label=name, **style)
    middle = float(np.median(completed))
    ax.axline((middle, middle), slope=1, color=GREY, linestyle="--")
    ax.set(xlabel="completed reward", ylabel="mean observed reward", title="Observed cells")
    ax.legend(loc="upper left")
    return ax


def calibration_curve(audit: Any, *, ax: Any = None) -> Any:
    """Draw how often intervals covered held-out rewards, against how often they should.

    Parameters
    ----------
    audit : RewardAudit or DataFrame
        From `bmdp_fast.audit_rewards`, or a frame with the columns nominal and covered.
    ax : Axes, optional

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> curve = pd.DataFrame({"nominal": [0.5, 0.9], "covered": [0.52, 0.88]})
    >>> calibration_curve(curve, ax=Figure().subplots()).get_title()
    'Calibration of intervals'
    """
    curve = getattr(audit, "calibration", audit)
    for column in ("nominal", "covered"):
        expect("audit", curve, column, "the result of audit_rewards")
    ax = get_axes(ax)
    ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", label="exact")
    ax.plot(curve["nominal"], curve["covered"], "o-", color=BLUE, markersize=4, label="held out")
    ax.set(xlabel="nominal coverage", ylabel="share covered", title="Calibration of intervals")
    ax.legend(loc="upper left")
    return ax


def by_state(result: Any, table: Floats) -> tuple[Floats, Ints]:
    """Average a table [context, action] within each state that is not terminal."""
    model = result.model
    sums = np.zeros((model.n_states, table.shape[1]))
    np.add.at(sums, model.decoding, table * model.emissions[:, None])
    terminal = model.decoding[terminals_of(model)]
    states = np.delete(np.arange(model.n_states), terminal)
    return sums[states], states


def policy_table(result: Any, *, step: int = 0, ax: Any = None) -> Any:
    """Draw the share of each state's visits in which the policy takes each action.

    Parameters
    ----------
    result : LearnedPolicy
        From `bmdp_fast.learn_policy`.
    step : int
        Which decision of a finite horizon.
    ax : Axes, optional

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> from matplotlib.figure import Figure
    >>> log = bf.generators.symmetric_mdp(40, random_state=0).simulate(300, 21, random_state=0)
    >>> result = bf.learn_policy(log.with_rewards(log.actions), random_state=0)
    >>> policy_table(result, ax=Figure().subplots()).get_title()
    'Policy'
    """
    expect("result", result, "plan", "the result of learn_policy")
    plan, model = result.plan, result.model
    if model is None:
        raise ValueError("This policy acts on features, not by state. Use planning_report.")
    last = np.inf if plan.horizon is None else plan.horizon - 1
    step = check_integer("step", step, at_least=0, at_most=last)
    policy = plan.policy if plan.horizon is None else plan.policy[step]
    shares, states = by_state(result, policy[:, None] == np.arange(model.n_actions))
    ax = get_axes(ax)
    draw_table(ax, shares, states, model.action_ids, "share", cmap="Blues", vmin=0, vmax=1)
    write_shares(ax, shares, 1)
    title = "Policy" if plan.horizon is None else f"Policy at step {step}"
    ax.set(xlabel="action", ylabel="state", title=title)
    return ax
