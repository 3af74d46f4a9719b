"""A picture of a policy on features: its rules, the columns that matter, and the gains."""

import textwrap
from typing import Any

import numpy as np

from bmdp_fast.plotting.canvas import BLUE, GREY

MAX_COLUMNS = 8
LINE = 74  # Characters of a rule that fit beside its bar.


def draw_explanation(result: Any, grid: Any) -> None:
    """Fill a grid of two by two axes. The rules take the whole top row."""
    figure, explanation = grid[0, 0].figure, result.explain()
    for ax in grid.ravel():
        ax.remove()
    top, bottom = figure.subfigures(2, 1, height_ratios=[2 + len(explanation.rules), 6])
    _rules(explanation, top.subplots())
    left, right = bottom.subplots(1, 2)
    _importance(explanation.importance.head(MAX_COLUMNS), left)
    _gains(result, right)


def _plain(text: str) -> str:
    """Keep Matplotlib from reading a user's dollar signs as mathematics."""
    return text.replace("$", r"\$")


def _rules(explanation: Any, ax: Any) -> None:
    rules, places = explanation.rules, np.arange(len(explanation.rules))
    whens, taken, logged = zip(*explanation.sentences(), strict=True)
    ax.barh(places, rules.share * rules.agreement, color=BLUE, label="the policy follows the rule")
    misses = rules.share * (1 - rules.agreement)
    bars = ax.barh(places, misses, left=rules.share - misses, color=GREY, label="it does not")
    notes = [f"{a}{f' (log: {b})' * (a != b)}" for a, b in zip(taken, logged, strict=True)]
    ax.bar_label(bars, list(map(_plain, notes)), padding=4, fontsize=9)
    labels = [_plain(textwrap.fill(when, LINE, max_lines=3, placeholder=" ...")) for when in whens]
    ax.set_yticks(places, labels, fontsize=8)
    ax.set(xlim=(0, 1.6 * rules.share.max()), xlabel="share of the logged steps")
    ax.set_title(f"Rules and their actions: right at {explanation.agreement:.0%} of the steps")
    ax.invert_yaxis()
    ax.legend(loc="lower right", fontsize=8)


def _importance(shares: Any, ax: Any) -> None:
    ax.barh(np.arange(len(shares)), shares, color=BLUE)
    ax.set_yticks(np.arange(len(shares)), [_plain(name[:30]) for name in shares.index])
    ax.set(xlabel="decisions that change if it is shuffled", title="Columns that matter", xlim=0)
    ax.invert_yaxis()


def _gains(result: Any, ax: Any) -> None:
    if (table := result.candidates) is None:
        ax.set(xticks=[], yticks=[], title="The gain was not checked")
        return
    for at, each in enumerate(table.itertuples()):
        colour = BLUE if each.method == result.method else GREY
        ax.plot([each.low, each.high], [at, at], "|-", color=colour)
        ax.plot([each.gain], [at], "o", color=colour)
    names = [name + "\n(chosen)" * (name == result.method) for name in table.method]
    ax.set_yticks(np.arange(len(table)), names)
    ax.axvline(0, color="black", linewidth=0.8)
    ax.set(xlabel="with 95% intervals", title="Gain over the log", ylim=(len(table) - 0.5, -0.5))
