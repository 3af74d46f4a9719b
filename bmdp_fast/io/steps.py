"""Numbering rows by episode and step, and putting them in that order."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Ints
from bmdp_fast.io.options import Options
from bmdp_fast.tables.schema import FLAGS, is_time, option
from bmdp_fast.tables.table import FILE_SHIFT, Table
from bmdp_fast.tables.times import IN_ORDER, NO_STEP, read_times

BANDIT = 'layout="bandit" (--layout bandit)'
# In a column named for time, numbers this large are Unix times or dates such as 20240331.
_CLOCK_FROM = 10**7


class Ordered(NamedTuple):
    """Rows sorted by episode and step. `same` and `adjacent` compare each row with the next."""

    table: Table
    episode_ids: Array
    same: Array
    adjacent: Array


def number_rows(table: Table, options: Options, first_row: int = 0) -> Table:
    """Give a table the episode and step columns that it lacks; `first_row` counts earlier chunks.

    Without episodes, a file is one episode, which flags may cut. Without steps, rows are steps.
    """
    files = table.places >> FILE_SHIFT << FILE_SHIFT
    unmarked = not any(role in table for role in ("episode", "next_context", *FLAGS))
    # Logged chances of actions, with nothing to mark episodes, suggest a bandit.
    chances = "action_probability" in table and "episode" not in options.schema.chosen
    bandit = unmarked and chances and "step" not in table and not table.spare
    if options.layout == "bandit" or bandit:
        table = table.without("episode", "step", "next_context", *FLAGS)
        if "action" not in table or table.missing("action").any():
            row = table.missing("action").argmax() if "action" in table else 0
            table.refuse(row, "the action is missing, and each row of a bandit log needs one.")
        table = table.adding(terminal=np.ones(len(table), dtype=bool))
    elif not unmarked:
        table = table if "episode" in table else table.without("step")
    elif (table.spare or chances) and len(table):
        raise ValueError(
            f"{table.origins[int(files[0]) >> FILE_SHIFT].rsplit(',', 1)[0]} has no episode "
            f"column. Its other columns: {', '.join(map(repr, table.spare)) or 'none':.300}. Name "
            f"it with {option('episode')}, or pass "
            f"{option('episode', None)} if all the rows are one episode"
            + (f", or {BANDIT} if each row is one." if "action" in table else ".")
        )
    if "step" not in table:
        # With no episode column a blank row may mean anything, so it leaves a gap.
        counted = files + np.arange(first_row, first_row + len(table))
        table = table.adding(step=counted if "episode" in table else table.places)
    return table if "episode" in table else table.adding(episode=files)


def _step_values(table: Table, episodes: Ints, gaps: str) -> tuple[Array, bool]:
    """Return the steps as numbers, and whether they count by one. Times only give an order."""
    if (times := read_times(table, episodes)) is not None:
        return times, False
    steps = table.columns["step"]
    if isinstance(steps, np.ndarray) and steps.dtype.kind in "iu":
        steps = steps.astype(np.int64, copy=False)
    else:
        steps = table.numbers("step", NO_STEP)
        for row in np.flatnonzero(np.isnan(steps))[:1]:
            table.refuse(row, f"the step {NO_STEP}")
    timed = is_time(table.names.get("step")) and (gaps == "join" or (steps >= _CLOCK_FROM).all())
    if timed and "step 2" in table and (steps < _CLOCK_FROM).all():  # Such as 930 for 9:30.
        dates = replace(table, columns={"step": table.columns["step 2"]}, names={})
        days = np.unique(_step_values(dates, episodes, gaps)[0], return_inverse=True)[1]
        steps = days * _CLOCK_FROM + steps
    return steps, not timed


def sort_rows(table: Table, gaps: str) -> Ordered:
    """Order the rows, refusing any that lack an episode or a step, and any step given twice.

    Rows with equal times keep their order.
    """
    episode_ids, episodes = table.required_ids("episode")
    table.require("step")
    steps, counting = _step_values(table, episodes, gaps)
    same = episodes[1:] == episodes[:-1]
    if not np.where(same, steps[1:] > steps[:-1], episodes[1:] > episodes[:-1]).all():
        order = _order(episodes, steps) if counting else np.lexsort((table.places, steps, episodes))
        table, episodes, steps = table.take(order), episodes[order], steps[order]
        same = episodes[1:] == episodes[:-1]
        if counting and (twice := same & (steps[1:] == steps[:-1])).any():
            refuse_repeat(table, int(twice.argmax()) + 1)
    adjacent = same & (steps[1:] - steps[:-1] == 1) if counting else same
    return Ordered(table, episode_ids, same, adjacent)


def _order(episodes: Ints, steps: Array) -> Ints:
    """Sort on one key where it fits, which is several times faster than two."""
    if steps.dtype.kind == "i" and (span := int(steps.max()) - int(steps.min()) + 1) < 2**32:
        return np.argsort(episodes * np.int64(span) + (steps - steps.min()))
    return np.lexsort((steps, episodes))


def name_episode(table: Table, row: Any) -> str:
    """Name the episode of a row in a message."""
    return "the episode" if "episode" in table.made else f"episode {table.show('episode', row)}"


def refuse_repeat(table: Table, row: int) -> None:
    """Raise about a step that the rows before it already cover."""
    row, other = sorted((row, row - 1), key=lambda at: -table.places[at])
    if is_time(table.names.get("step")):
        mend = 'If the times only give the order, pass gaps="join" (--gaps join).'
    elif "episode" in table.made:
        mend = f"If the log has several episodes, name their column with {option('episode')}."
    elif table.places[row] >> FILE_SHIFT != table.places[other] >> FILE_SHIFT:
        mend = "If each file numbers its own episodes, read them apart and add the results."
    else:
        mend = f"Delete a row given twice, or give each episode an id of its own. {IN_ORDER}"
    step = table.show("step", max(row, other))
    table.refuse(
        row, f"{name_episode(table, row)} has step {step} twice; see {table.where(other)}. {mend}"
    )
