"""Several pictures in one file: what ``--plot`` writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from bmdp_fast._support.atomic import replacing
from bmdp_fast._support.extras import require
from bmdp_fast.data.counts import edges_of
from bmdp_fast.decoding.graphs.sharded import whole_counts
from bmdp_fast.learning.offline.learned import acts_on_features
from bmdp_fast.plotting import policies, rewards, states
from bmdp_fast.plotting.canvas import BLUE, GREY, ORANGE, draw_table, expect, picture_format
from bmdp_fast.tables.formats.files import as_path

MAX_ACTIONS = 3  # With the evidence beside them, four panels fill the width of a screen.
PANEL_INCHES = 4.8, 4.0  # A square picture and its colour bar, at Matplotlib's font size.


@contextmanager
def _sheet(path: str | os.PathLike[str], n_rows: int, n_columns: int) -> Iterator[Any]:
    """Yield a grid of axes, and then write it in the format that the extension names."""
    size = n_columns * PANEL_INCHES[0], n_rows * PANEL_INCHES[1]
    figure = require("matplotlib.figure", "plot").Figure(size, layout="constrained")
    target = as_path(path)
    kind = picture_format(target)
    yield figure.subplots(n_rows, n_columns, squeeze=False)
    with replacing(target) as file:
        figure.savefig(file, format=kind, dpi=120)


def decoding_report(decoder: Any, check: Any, path: str | os.PathLike[str]) -> None:
    """Write the counts and latent transitions of the three commonest actions, and the evidence.

    Parameters
    ----------
    decoder : LatentStateDecoder
    check : ModelCheck
        From `LatentStateDecoder.check`.
    path : path
        The extension chooses the format.

    Examples
    --------
    >>> import tempfile
    >>> import bmdp_fast as bf
    >>> log = bf.generators.symmetric_mdp(40, random_state=0).simulate(300, 21, random_state=0)
    >>> decoder = bf.LatentStateDecoder(random_state=0).fit(log)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     decoding_report(decoder, decoder.check(), f"{folder}/report.svg")
    """
    expect("decoder", decoder, "counts_", states.FITTED)
    counts = whole_counts(decoder.counts_, "decoding_report")
    totals = np.bincount(edges_of(counts)[2], edges_of(counts)[3], counts.n_actions)
    shown = counts.action_ids[np.sort(np.argsort(-totals, kind="stable")[:MAX_ACTIONS])]
    with _sheet(path, 2, len(shown) + 1) as grid:
        for column, action in enumerate(shown if counts.n_actions > 1 else [None]):
            states.count_matrix(decoder, action=action, ax=grid[0, column])
            states.latent_transitions(decoder, action=action, ax=grid[1, column])
        states.singular_values(check, ax=grid[0, -1])
        if len(decoder.selection_) > 1:
            states.selection_curve(decoder, ax=grid[1, -1])
        else:
            _likelihoods(check, grid[1, -1])


def _likelihoods(check: Any, ax: Any) -> None:
    gains = (check.likelihoods - check.likelihoods.iloc[0]).iloc[1:]
    names = [
        name.replace(" backing off ", "\nbacking off\n").replace("ed t", "ed\nt")
        for name in gains.index
    ]
    ax.bar_label(ax.bar(names, gains, color=[BLUE, GREY, GREY]), fmt="%.3f")
    ax.margins(y=0.1)
    ax.set(ylabel="nats per transition above one state", title="Held-out likelihood")


def completion_report(completer: Any, audit: Any, path: str | os.PathLike[str]) -> None:
    """Write the observed and completed tables, the fit, and the calibration of the intervals.

    Parameters
    ----------
    completer : RewardCompleter
    audit : RewardAudit or None
        From `bmdp_fast.audit_rewards`. None leaves the calibration out.
    path : path
        The extension chooses the format.

    Examples
    --------
    >>> import tempfile
    >>> import bmdp_fast as bf
    >>> cells = np.argwhere(np.random.default_rng(0).random((30, 20)) < 0.5)
    >>> completer = bf.RewardCompleter(random_state=0).fit(cells, cells.sum(axis=1))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     completion_report(completer, None, f"{folder}/report.svg")
    """
    n_rows, n_columns = (1, 3) if audit is None else (2, 2)
    with _sheet(path, n_rows, n_columns) as grid:
        rewards.reward_table(completer, observed=True, ax=grid.flat[0])
        rewards.reward_table(completer, ax=grid.flat[1])
        rewards.reward_fit(completer, ax=grid.flat[2])
        if audit is not None:
            rewards.calibration_curve(audit, ax=grid.flat[3])


def planning_report(result: Any, path: str | os.PathLike[str]) -> None:
    """Write what the policy does, and what it gains.

    A plan on ids is drawn by state, with its model-based value beside the held-out one. A policy on
    features is drawn as its rules, the columns that matter, and each candidate's gain.

    Parameters
    ----------
    result : LearnedPolicy
        From `bmdp_fast.learn_policy`.
    path : path
        The extension chooses the format.

    Examples
    --------
    >>> import tempfile
    >>> import bmdp_fast as bf
    >>> log = bf.generators.symmetric_mdp(40, random_state=0).simulate(300, 21, random_state=0)
    >>> result = bf.learn_policy(log.with_rewards(log.actions), random_state=0)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     planning_report(result, f"{folder}/report.svg")
    """
    expect("result", result, "plan", "the result of learn_policy")
    if acts_on_features(result):
        with _sheet(path, 2, 2) as grid:
            policies.draw_explanation(result, grid)
        return
    with _sheet(path, 1, 3) as grid:
        means, shown = rewards.by_state(result, result.rewards)
        draw_table(grid[0, 0], means, shown, result.model.action_ids, "reward", cmap="viridis")
        grid[0, 0].set(xlabel="action", ylabel="state", title="Mean completed reward")
        rewards.policy_table(result, ax=grid[0, 1])
        _values(result.plan, grid[0, 2])


def _values(plan: Any, ax: Any) -> None:
    points: list[tuple[str, float, Any, str]] = [
        ("policy,\nmodel-based", plan.value, None, ORANGE if plan.doubts else BLUE)
    ]
    if plan.held_out_value is not None:
        margins = np.abs(np.subtract(plan.held_out_interval, plan.held_out_value))[:, None]
        points += [
            (
                "policy, held out\n(95% interval)",
                plan.held_out_value,
                margins,
                BLUE,
            ),
            ("logged\nbehaviour", plan.logged_value, None, GREY),
        ]
    for at, (_, value, error, colour) in enumerate(points):
        ax.errorbar([at], [value], error, fmt="o", color=colour, capsize=5, markersize=8)
        ax.annotate(f"{value:.3g}", (at, value), (9, 0), textcoords="offset points", va="center")
    ax.set_xticks(range(len(points)), [point[0] for point in points])
    verdict = "not checked" if len(points) == 1 else "in doubt" if plan.doubts else "no doubt found"
    ax.set(xlim=(-0.5, len(points) - 0.5), ylabel="expected return", title=f"The value: {verdict}")
