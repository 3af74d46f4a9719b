"""Deciding which neighbouring rows are transitions, and where and how each episode ends."""

import warnings
from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Bools
from bmdp_fast.io.options import Options
from bmdp_fast.io.steps import Ordered, name_episode
from bmdp_fast.tables.schema import FLAGS, option
from bmdp_fast.tables.spelling import NULLS
from bmdp_fast.tables.table import Table

_SPLIT = 'gaps="split" (--gaps split) to cut the episode there'
_JOIN = 'gaps="join" (--gaps join)'


class Links(NamedTuple):
    """Flags on ordered rows.

    `linked` rows lead to the next row. At an `ended` row the episode terminated. An `unclosed` row
    is an ended one whose action has no next context, and so leads to the end context.
    """

    linked: Bools
    ended: Bools
    unclosed: Bools


def is_marked(table: Table) -> bool:
    """Tell whether an episode column or flags say where the episodes end."""
    return "episode" not in table.made or _has_flags(table)


def whole_transitions(table: Table, gaps: str) -> Bools:
    """Flag the rows of a table of transitions that are whole, refusing others unless they split.

    Where episodes are marked, a row without a next context is the end of one. It is a transition
    only if its action ended the episode for good.
    """
    whole = np.ones(len(table), dtype=bool)
    if is_marked(table) and (absent := table.missing("next_context")).any():
        whole = ~absent | (table.flags("terminal") & _acts(table))
    for role in ("context", "action", *(() if is_marked(table) else ("next_context",))):
        if role in table and (absent := whole & table.missing(role)).any():
            if gaps != "split":
                table.refuse(
                    absent.argmax(),
                    f'the {role} is missing. Fill it in, or pass gaps="split" (--gaps split) to '
                    "leave the row out.",
                )
            whole &= ~absent
    return whole


def plain_links(ordered: Ordered, gaps: str) -> Bools:
    """Flag the rows that lead to the next whatever the rest of the log holds."""
    table = ordered.table
    linked = _padded(ordered.same if gaps == "join" else ordered.adjacent, table)
    linked &= ~table.flags(*FLAGS)
    if "next_context" in table:
        return linked & _continues(table)
    absent = table.missing("context")
    linked &= ~absent & ~np.roll(absent, -1)
    return linked & ~table.missing("action") if "action" in table else linked


def link_rows(ordered: Ordered, options: Options, known: Bools | None = None) -> Links:
    """Link the rows of a whole log. `known` rows reach the next through rows checked before."""
    known = np.zeros(len(ordered.table), dtype=bool) if known is None else known
    link = _link_transitions if "next_context" in ordered.table else _link_steps
    return link(ordered, options, known)


def _padded(pairs: Array, table: Table) -> Bools:
    """Turn a flag per pair of neighbours into one per row."""
    return np.append(pairs, False)[: len(table)]


def _continues(table: Table) -> Bools:
    """Flag the transitions whose next context is the context of the next row."""
    given = ~table.missing("next_context")
    codes = table.ids("context", "next_context", rows=(slice(None), given))[1]
    given[given] = codes[len(table) :] == np.append(codes[1 : len(table)], -1)[: len(table)][given]
    return given


def _link_transitions(ordered: Ordered, options: Options, known: Bools) -> Links:
    table, terminal = ordered.table, ordered.table.flags("terminal")
    due = _padded(ordered.same, table) & ~table.flags(*FLAGS)
    continues = _continues(table)
    broken = due & ~continues & ~known
    if options.gaps != "split" and not options.counting and "episode" not in table.made:
        for row in np.flatnonzero(broken)[:1] + 1:
            table.refuse(
                row,
                f"the context is {table.show('context', row)}, but the step before it led to "
                f"{table.show('next_context', row - 1)}. Correct it, or pass {_SPLIT}.",
            )
    # D4RL's qlearning_dataset, and environments that reset themselves, log the next episode's
    # first context as the next context of a terminal row.
    absent = table.missing("next_context")
    resets = continues[:-1][(terminal & ~absent)[:-1]]
    unclosed = terminal if len(resets) and resets.all() else absent
    return Links(due & ~broken, terminal | (options.terminated & ~due), unclosed)


def _acts(table: Table) -> Bools:
    """Flag the rows that hold a decision, and not only the context in which an episode ended."""
    role = "action" if "action" in table else "reward"
    if role not in table:
        return np.zeros(len(table), dtype=bool)
    null = table.spelled and table.holds(role, NULLS.__contains__)
    return ~(table.missing(role) | table.flags("last") | null)


def _link_steps(ordered: Ordered, options: Options, known: Bools) -> Links:
    table, gaps, same = ordered.table, options.gaps, _padded(ordered.same, ordered.table)
    terminal, stops = table.flags("terminal"), table.flags(*FLAGS)
    ended = terminal
    if stops.any():
        carried = same & _carried(table, stops, ~same)
        ended = (terminal | np.roll(terminal & carried, 1)) & ~carried
        stops = (stops | np.roll(carried, 1)) & ~carried
    due = same & ~stops
    # Episodes of one row with an action each are a bandit log, and can mean nothing else.
    bandit = (
        "episode" not in table.made and not same.any() and "action" in table and _acts(table).all()
    )
    if options.terminated or (bandit and not _has_flags(table)):
        ended = terminal = ~due
    apart = due & ~known & ~_padded(ordered.adjacent, table)
    if gaps == "error" and apart.any():
        _refuse_gap(table, int(apart.argmax()) + 1)
    linked = due if gaps == "join" else due & ~apart
    if (absent := table.missing("context")).any():
        if gaps != "split":
            table.refuse(absent.argmax(), f"the context is missing. Fill it in, or pass {_SPLIT}.")
        linked &= ~absent & ~np.roll(absent, -1)
    if "action" in table and (absent := linked & table.missing("action")).any():
        if gaps != "split":
            table.refuse(
                absent.argmax(),
                f"the action is missing, yet {name_episode(table, absent.argmax())} goes on. A "
                f"row holds the action taken from its context. Fill it in, or pass {_SPLIT}.",
            )
        linked &= ~absent
    return Links(linked, ended, ended & terminal & _acts(table) if ended.any() else ended)


def _has_flags(table: Table) -> bool:
    return any(role in table for role in FLAGS)


def _carried(table: Table, flagged: Bools, last: Bools) -> Bools:
    """Flag the rows whose flag ends the episode one row later.

    Some authors flag the last action and add a row with the final context. Others, who have an
    episode column, keep the flag raised until the episode's rows run out.
    """
    idle = table.missing("action") if "action" in table else np.zeros(len(table), dtype=bool)
    final = idle if "episode" in table.made else idle | last | flagged
    carried = flagged & ~idle & ~last & np.roll(final, -1)
    for row in np.flatnonzero(carried & np.roll(carried, -1))[:1]:
        warnings.warn(
            f"{table.where(row)}: {name_episode(table, row)} goes on after a flag that ends it, so "
            "only the last flag in a run counts. If each flag ends an episode, pass "
            f"{option('episode', None)}.",
            stacklevel=2,
        )
    return carried


def _refuse_gap(table: Table, row: int) -> None:
    if "step" not in table.made:
        problem = (
            f"{name_episode(table, row)} jumps from step {table.show('step', row - 1)} to "
            f"{table.show('step', row)}. If the steps only give the order, as times do, pass "
            f"{_JOIN}. If rows are missing, pass {_SPLIT}."
        )
    elif "episode" in table.made:
        problem = f"a blank row comes before this one. Pass {_SPLIT}, or {_JOIN} to skip it."
    else:
        problem = (
            f"{name_episode(table, row)} comes back after {table.where(row - 1)}, and there is no "
            f"step column. Name one with {option('step')}, or pass {_SPLIT}, or {_JOIN} if the "
            "rows of each episode are in order."
        )
    table.refuse(row, problem)
