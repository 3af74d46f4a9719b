"""From the rows of a table to the flat arrays of a log.

Rows are numbered by episode and step (`number_rows`) and sorted (`sort_rows`). `link_rows` then
decides which neighbours are transitions and how each episode ends, and `chain_rows` turns the
linked rows into codes. `flat_log` does all but the first.
"""

import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast.tables import ids as vocabulary
from bmdp_fast.tables.columns import FLAGS, NUMBERS, ReadOptions, is_time, option, plain
from bmdp_fast.tables.sequences import close_episodes, final_contexts
from bmdp_fast.tables.spelling import NULLS, as_integers
from bmdp_fast.tables.table import FILE_SHIFT, Table
from bmdp_fast.tables.times import IN_ORDER, NO_STEP, read_times

BANDIT = 'layout="bandit" (--layout bandit)'
# In a column named for time, numbers this large are Unix times or dates such as 20240331.
_CLOCK_FROM = 10**7
# Last rows show an ending if episodes that were merely cut off would look so less often than this.
_BY_CHANCE = 1e-3


class Ordered(NamedTuple):
    """Rows sorted by episode and step. `same` and `adjacent` compare each row with the next."""

    table: Table
    episode_ids: Array
    same: Array
    adjacent: Array


def number_rows(table: Table, options: ReadOptions, first_row: int = 0) -> Table:
    """Give a table the episode and step columns that it lacks; `first_row` counts earlier chunks.

    Without episodes, a file is one episode, which flags may cut. Without steps, rows are steps.
    """
    unmarked = not any(role in table for role in ("episode", "next_context", *FLAGS))
    # Logged chances of actions, with nothing to mark episodes, suggest a bandit.
    chances = "action_probability" in table and "episode" not in options.spec.chosen
    bandit = unmarked and chances and "step" not in table and not table.spare
    bandit |= options.layout == "bandit"
    # A row that is a whole episode, or a transition with no step, may stand for many like it.
    loose = bandit or ("next_context" in table and "step" not in table)
    if loose or "step" in table.made:
        table.refuse_weights()
    if loose and options.spec.is_id_log and (bandit or "episode" not in table):
        table.refuse_subtotals()
    if bandit:
        table = table.without("episode", "step", "next_context", *FLAGS)
        table = table.without_marked("action", *["context"] * options.spec.is_id_log)
        if "action" not in table or table.missing("action").any():
            row = table.missing("action").argmax() if "action" in table else 0
            table.refuse(row, "the action is missing, and each row of a bandit log needs one.")
        table = table.adding(terminal=np.ones(len(table), dtype=bool))
    elif not unmarked:
        table = table if "episode" in table else table.without("step")
    elif (table.spare or chances) and len(table):
        raise ValueError(
            f"{table.origin} has no episode "
            f"column. Its other columns: {', '.join(map(repr, table.spare)) or 'none':.300}. Name "
            f"it with {option('episode')}, or pass "
            f"{option('episode', None)} if all the rows are one episode"
            + (f", or {BANDIT} if each row is one." if "action" in table else ".")
        )
    files = table.places >> FILE_SHIFT << FILE_SHIFT
    if "step" not in table:
        # With no episode column a blank row may mean anything, so it leaves a gap.
        counted = files + np.arange(first_row, first_row + len(table))
        table = table.adding(step=counted if "episode" in table else table.places)
    table = table if "episode" in table else table.adding(episode=files)
    return table.without_marked("episode", "step")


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
    timed = timed or (steps.dtype.kind == "f" and bool((steps % 1).any()))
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
        mend = (
            "Delete a row given twice. If it takes several columns to name an episode, list them: "
            f"columns={{'episode': [...]}} (--column episode=NAME, once for each). {IN_ORDER}"
        )
    step = table.show("step", max(row, other))
    table.refuse(
        row, f"{name_episode(table, row)} has step {step} twice; see {table.where(other)}. {mend}"
    )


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


def _splits(table: Table, gaps: str, role: str) -> bool:
    """Tell whether an empty cell cuts its episode, as it does where markers were declared."""
    return gaps == "split" or bool(table.markers.values(role))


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
            if not _splits(table, gaps, role):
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


def link_rows(ordered: Ordered, options: ReadOptions, known: Bools | None = None) -> Links:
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


def _link_transitions(ordered: Ordered, options: ReadOptions, known: Bools) -> Links:
    table, terminal = ordered.table, ordered.table.flags("terminal")
    due = _padded(ordered.same, table) & ~table.flags(*FLAGS)
    continues = _continues(table)
    broken = due & ~continues & ~known
    splits = _splits(table, options.gaps, "context") or _splits(table, options.gaps, "action")
    if not splits and not options.counting and "episode" not in table.made:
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


def _link_steps(ordered: Ordered, options: ReadOptions, known: Bools) -> Links:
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
    if options.terminated and "step" in table.made and not is_marked(table) and _acts(table).all():
        table.refuse(
            len(table) - 1,
            "terminated=True does not say where episodes end, since no column gives the episode or "
            f"the step. If each row is an episode, pass {BANDIT}. Otherwise add a step column.",
        )
    if options.terminated or (bandit and not _has_flags(table)):
        ended = terminal = ~due
    apart = due & ~known & ~_padded(ordered.adjacent, table)
    if gaps == "error" and apart.any():
        _refuse_gap(table, int(apart.argmax()) + 1)
    linked = due if gaps == "join" else due & ~apart
    if (absent := table.missing("context")).any():
        if not _splits(table, gaps, "context"):
            table.refuse(absent.argmax(), f"the context is missing. Fill it in, or pass {_SPLIT}.")
        linked &= ~absent & ~np.roll(absent, -1)
    if "action" in table and (absent := linked & table.missing("action")).any():
        if not _splits(table, gaps, "action"):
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


class FlatLog(NamedTuple):
    """The flat arrays of a log, by the names of its fields, and the ordered rows that gave them."""

    fields: dict[str, Any]
    table: Table
    links: Links

    def repeats(self) -> Floats:
        """Return how many times each episode occurred, by the table's column of counts."""
        return self.table.repeats()[~self.links.linked & ~self.table.missing("context")]

    def sources(self) -> tuple[Table, Ints]:
        """Return the rows that hold a context, and the position of each among the log's."""
        present = ~self.table.missing("context")
        firsts = np.roll(~self.links.linked[present], 1)
        shifts = self.fields["offsets"][:-1] - np.flatnonzero(firsts)
        return self.table.take(present), np.arange(len(firsts)) + shifts[np.cumsum(firsts) - 1]


def flat_log(table: Table, options: ReadOptions) -> FlatLog:
    """Order and link numbered rows, and return the log that they hold."""
    if options.lag > 1:
        table = table.without(*NUMBERS) if options.counting else table
        for role in {"action", "reward", "arrival_reward"} & table.columns.keys():
            raise ValueError(
                f"lag is {options.lag}, but no one {role} leads from a context to the one "
                f"{options.lag} steps later. Leave that column out with {option(role, None)}."
            )
    if "count" in table and "next_context" in table:
        raise ValueError(
            "A table with a count column holds no episodes. Read it with read_counts, or leave "
            f"that column out with {option('count', None)}."
        )
    if "next_context" in table and not (whole := whole_transitions(table, options.gaps)).all():
        for role in {"reward", "arrival_reward"} & table.columns.keys():
            _warn_of_lost(table, table.numbers(role), whole, "its row is no whole transition.")
        table = table.take(whole)
    ordered = sort_rows(table, options.gaps)
    table, links = ordered.table, link_rows(ordered, options)
    if "episode" not in table.made:
        table.markers.check("episode", ordered.episode_ids)
    for role in {"reward", "arrival_reward"} & table.columns.keys():
        table.markers.check_amounts(role, table.numbers(role)[acting_rows(table, links)])
    if "reward" in table and "next_context" not in table and not options.counting:
        table, links = _keep_last_rewards(ordered, links, options)
    fields = chain_rows(table, links, options.terminal_contexts) | _step_numbers(table, links)
    # Episodes that were cut are numbered anew.
    uncut = len(fields["offsets"]) - 1 == len(ordered.episode_ids)
    if uncut and "episode" not in table.made and not table.missing("context").any():
        fields["episode_ids"] = ordered.episode_ids
    action_ids = fields.get("action_ids", np.zeros(1, np.int64))
    table.markers.check_log(fields["context_ids"], action_ids, fields["terminal_contexts"])
    if "count" in table:
        repeats = table.repeats()
        for row in np.flatnonzero(ordered.same & (repeats[1:] != repeats[:-1]))[:1] + 1:
            table.refuse(row, f"the count of {name_episode(table, row)} changes between rows.")
    return FlatLog(fields, table, links)


def spell_like(ids: Array, given: Any) -> list[Any]:
    """Return `given` as the kind of id in `ids`: a file or a command line cannot say which."""
    given = list(given) if isinstance(given, set | frozenset) else given
    named = np.ravel(vocabulary.as_contexts(ids, "terminal_contexts", given))
    if vocabulary.is_text(ids):
        return [str(name) for name in named]
    integers = as_integers(named.tolist()) if vocabulary.is_text(named) else None
    return list(named if integers is None else integers)


def acting_rows(table: Table, links: Links) -> Bools:
    """Flag the rows that each become a transition."""
    if "next_context" in table:
        return np.ones(len(table), dtype=bool)
    return (links.linked | links.unclosed) & ~table.missing("context")


def chain_rows(
    table: Table, links: Links, declared: Any, inner: Array | None = None
) -> dict[str, Any]:
    """Return the fields of a log but its numbers, cut after each row that is not linked.

    `declared` holds the caller's terminal contexts. `inner` holds the ids of contexts that are
    left in rows which the table no longer has.
    """
    fields: dict[str, Any] = {}
    if "action" in table:
        fields["action_ids"], fields["actions"] = table.ids(
            "action", rows=acting_rows(table, links)
        )
    if (absent := table.missing("context")).any():
        table, links = table.take(~absent), Links(*(flags[~absent] for flags in links))
    lasts = np.flatnonzero(~links.linked)
    offsets, ended, unclosed = np.append(0, lasts + 1), links.ended[lasts], links.unclosed[lasts]
    if "next_context" in table:
        arrives = ~links.linked & ~links.unclosed
        ids, codes = table.ids("context", "next_context", rows=(slice(None), arrives))
        contexts = np.insert(codes[: len(table)], lasts[~unclosed] + 1, codes[len(table) :])
        offsets[1:] += np.cumsum(~unclosed)
    else:
        ids, contexts = table.ids("context")
    if inner is not None:
        own, ids = ids, vocabulary.union("context", ids, inner)
        contexts = vocabulary.lookup(ids, "context", own)[contexts]
    fields |= {"contexts": contexts, "offsets": offsets, "context_ids": ids, "terminated": ended}
    if unclosed.any():
        fields |= close_episodes(contexts, offsets, ids, unclosed)
    if declared is None:
        terminal = np.setdiff1d(final_contexts(fields), ids[:0] if inner is None else inner)
        return fields | {"terminal_contexts": terminal}
    added = fields.get("terminal_contexts", [])
    return fields | {"terminal_contexts": [*spell_like(ids, declared), *added]}


def _keep_last_rewards(ordered: Ordered, links: Links, options: ReadOptions) -> tuple[Table, Links]:
    """Give a transition to the rewards on last rows, or refuse where the log does not say which.

    Such a reward may be for an action that ended the episode, or for arriving. It belongs to no
    transition only if the episode is known to be cut off before the outcome of its action.
    """
    table = ordered.table
    rewards, acting, acts = table.numbers("reward"), acting_rows(table, links), _acts(table)
    paid = np.abs(rewards) > 0
    if "arrival_reward" in table or not (lost := paid & ~acting).any():
        return table, links
    if not (lost & acts).any():
        firsts = ~np.roll(links.linked, 1)
        # If only last rows pay, a reward for arriving and a bonus for the last step are the same.
        if np.isnan(rewards[firsts]).all() or not (paid & (acting | firsts)).any():
            arriving = {**table.without("reward").columns, "arrival_reward": rewards}
            return replace(table, columns=arriving), links
    cut, declared = _cut_off(table), options.terminal_contexts
    unsaid = not cut.any() and (declared is None or (isinstance(declared, list) and not declared))
    if unsaid and not (lost & ~acts).any() and _show_endings(table, acting, acts & ~acting, paid):
        return table, link_rows(ordered, replace(options, terminated=True))
    doubtful = lost & ~(cut & acts) & ~table.flags("last") & (options.gaps != "split")
    if table.markers.values("context"):  # A declared marker cuts its episode off.
        doubtful &= ~table.missing("context") & ~np.roll(table.missing("context"), -1)
    for row in np.flatnonzero(doubtful)[:1]:
        ending = "If every episode ended with its last action, pass terminated=True (--terminated)"
        table.refuse(
            row,
            f"{doubtful.sum()} non-zero reward(s) have no next context, this one first. "
            + (f"{ending}, or flag those that did in a column named terminal. " * bool(acts[row]))
            + f"If a row holds the reward for arriving there, pass {option('arrival_reward')}. "
            'If the episodes were only cut off, pass gaps="split" (--gaps split) to leave out '
            "those last rewards.",
        )
    return table, links


def _cut_off(table: Table) -> Bools:
    """Flag the rows at which an episode that stops there is known not to have terminated."""
    if "terminal" in table or not is_marked(table):
        return np.ones(len(table), dtype=bool)
    # Gym's "done" stands for both kinds of ending, unlike a timeout.
    vague = [role for role, name in table.names.items() if "done" in plain(name)]
    told = {role: cells for role, cells in table.columns.items() if role not in vague}
    return replace(table, columns=told).flags("done")


def _show_endings(table: Table, inner: Bools, last: Bools, paid: Bools) -> bool:
    """Tell whether the last rows alone have rewards, or have contexts or actions of their own."""
    repeats = [0 if (paid & inner).any() else int((paid & last).sum()) - 1]
    for role in {"context", "action"} & table.columns.keys():
        rows = (inner | last) & ~table.missing(role)
        codes = table.ids(role, rows=rows)[1]
        final = codes[last[rows]]
        if not np.isin(final, codes[inner[rows]]).any():
            repeats.append(len(final) - len(np.unique(final)))
    # Each repeat of such a value could as well have fallen on any other row.
    return bool((last.sum() / (inner | last).sum()) ** max(repeats) < _BY_CHANCE)


def _step_numbers(table: Table, links: Links) -> dict[str, Any]:
    """Return each transition's reward and action probability, and warn of rewards left over."""
    acting, fields = acting_rows(table, links), {}
    if "reward" in table and "arrival_reward" in table:
        raise ValueError(
            f"The log has both reward and arrival_reward. Leave one out: {option('reward', None)}."
        )
    if "arrival_reward" in table and "next_context" not in table:
        rewards = table.numbers("arrival_reward")
        _warn_of_lost(table, rewards, np.roll(links.linked, 1), "no transition leads to its row.")
        fields["rewards"] = np.where(links.linked, np.roll(rewards, -1), np.nan)[acting]
    elif "reward" in table or "arrival_reward" in table:
        rewards = table.numbers("reward" if "reward" in table else "arrival_reward")
        _warn_of_last(table, rewards, acting)
        fields["rewards"] = rewards[acting]
    if "action_probability" in table and "action" in table:
        chances = table.numbers("action_probability")
        for row in np.flatnonzero(acting & ((chances <= 0) | (chances > 1)))[:1]:
            table.refuse(
                row,
                f"the action_probability must lie in (0, 1], got {chances[row]:g}. Give the chance "
                "of the action taken, not its logarithm or its inverse, or leave the column out "
                f"with {option('action_probability', None)}.",
            )
        fields["action_probabilities"] = chances[acting]
    return fields


def _warn_of_last(table: Table, rewards: Floats, acting: Bools) -> None:
    """Warn of rewards on rows that have no next context, and say how to keep them."""
    if "action" in table and "step" in table.made and not is_marked(table):
        for row in np.flatnonzero(~acting & ~table.missing("action") & (rewards == 0))[:1]:
            warnings.warn(
                f"{table.where(row)}: the last row has an action, and the rows above it are read "
                f"as one episode. If each row is an episode, pass {BANDIT}.",
                stacklevel=6,
            )
    cause = (
        "the episode is cut off there, so the row has no next context. To keep it, add a row with "
        "the final context or, if the episode ended for good, flag the row as terminal."
    )
    if not is_marked(table):
        cause += f" If each row is an episode, pass {BANDIT}."
    _warn_of_lost(table, rewards, acting, cause)


def _warn_of_lost(table: Table, rewards: Floats, kept: Array, cause: str) -> None:
    rows = np.flatnonzero(~kept)
    if len(rows := rows[np.abs(rewards[rows]) > 0]):
        warnings.warn(
            f"{len(rows)} non-zero reward(s) left out, first at {table.where(rows[0])}: {cause}",
            stacklevel=6,
        )
