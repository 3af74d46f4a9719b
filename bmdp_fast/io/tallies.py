"""Counting a log piece by piece, to the same result as counting it whole.

A piece counts the transitions inside each of its runs of consecutive steps, and keeps only the
first and last row of the run. Once every piece is in, those rows are ordered and checked like any
log, which yields the transitions that straddle pieces. So pieces may cut an episode
anywhere, and can be counted on different machines.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from bmdp_fast._kernels.types import Array
from bmdp_fast.data.counts import (
    TransitionCounts,
    counts_from_codes,
    edges_of,
    with_starts,
    with_terminal_contexts,
)
from bmdp_fast.data.episodes import endings_of, episodes_from_codes
from bmdp_fast.tables import ids as vocabulary
from bmdp_fast.tables.columns import ReadOptions
from bmdp_fast.tables.markers import Markers
from bmdp_fast.tables.rows import (
    Links,
    acting_rows,
    chain_rows,
    is_marked,
    link_rows,
    plain_links,
    refuse_repeat,
    sort_rows,
    spell_like,
    whole_transitions,
)
from bmdp_fast.tables.table import Table, check_alike, join_tables

Counted = TypeVar("Counted")

_OPENS, _CLOSES = 1, 2  # The marks of the first and the last row of a run.


class MixedIdsError(TypeError):
    """One piece of a text log spelled only integers where another has text."""

    def __init__(self, role: str) -> None:
        super().__init__(role)
        self.role = role


class RepeatedEpisodesError(ValueError):
    """A log says how often each episode occurred, which its pieces cannot keep track of."""


@dataclass(frozen=True)
class Tally:
    """What is kept of some pieces: counts without starts, and the ends of runs."""

    counts: TransitionCounts | None
    ends: tuple[Table, ...]

    def __add__(self, other: "Tally") -> "Tally":
        ends = tuple(table for table in (*self.ends, *other.ends) if len(table)) or self.ends
        if len(ends) > 1:
            check_alike(ends[0], ends[-1])
        return Tally(_add(self.counts, other.counts, ends[0].spelled), ends)


def _add(
    first: TransitionCounts | None, second: TransitionCounts | None, spelled: bool
) -> TransitionCounts | None:
    if first is None or second is None:
        return second if first is None else first
    for role in ("context", "action"):
        ours, theirs = (getattr(counts, f"{role}_ids") for counts in (first, second))
        if spelled and vocabulary.is_text(ours) != vocabulary.is_text(theirs):
            raise MixedIdsError(role)
    return first + second


def _count_linked(table: Table, linked: Array) -> TransitionCounts | None:
    if not linked.any():
        return None
    if not (used := linked | np.roll(linked, 1)).all():
        table, linked = table.take(used), linked[used]
    never = np.zeros(len(table), dtype=bool)
    fields = chain_rows(table.without("next_context"), Links(linked, never, never), [])
    counts = TransitionCounts.from_episodes(episodes_from_codes(**fields))
    return with_starts(counts, np.zeros_like(counts.starts))


def tally_piece(table: Table, options: ReadOptions) -> Tally:
    """Count one piece, whose rows are numbered."""
    gaps = options.gaps
    if "next_context" in table:
        table = table if (whole := whole_transitions(table, gaps)).all() else table.take(whole)
        if are_loose(table):
            return _tally_loose(table, gaps)
    elif "count" in table:
        raise RepeatedEpisodesError(
            f"{table.origin} has a count for each episode. Read it whole, with read_episodes."
        )
    ordered = sort_rows(table, gaps)
    # Whatever does not link here ends a run, and `finish` judges it.
    table, linked = ordered.table, plain_links(ordered, gaps)
    if "next_context" not in table and (options.terminated or "terminal" in table):
        # Only `finish` can tell a step that ends an episode for good, so it gets those that may.
        linked &= np.roll(linked if options.terminated else ~table.flags("terminal"), -1)
    reached = np.roll(linked, 1)
    marks = (_OPENS * (linked & ~reached) + _CLOSES * (reached & ~linked)).astype(np.int8)
    ends = table.adding(mark=marks).extract(np.flatnonzero(~(linked & reached)))
    return Tally(_count_linked(table, linked), (ends,))


def are_loose(table: Table) -> bool:
    """Tell a table of transitions that form no episodes."""
    return "next_context" in table and ("count" in table or not is_marked(table))


def _tally_loose(table: Table, gaps: str) -> Tally:
    for row in np.flatnonzero(table.missing("next_context"))[:1]:
        table.refuse(
            row,
            "these episodes ended, but the next context is missing. Fill it in with an id of its "
            "own, such as 'end' or -1.",
        )
    if not len(table):
        return Tally(None, (table,))
    context_ids, codes = table.ids("context", "next_context")
    no_action = np.zeros(1, np.int64), np.zeros(len(table), np.int32)
    action_ids, actions = table.ids("action") if "action" in table else no_action
    repeats = table.repeats() if "count" in table else np.ones(len(table))
    counts = counts_from_codes(
        sources=codes[: len(table)],
        actions=actions,
        targets=codes[len(table) :],
        counts=repeats,
        terminated=table.flags("terminal"),
        context_ids=context_ids,
        action_ids=action_ids,
    )
    # The first row stands for the piece's columns, and flagged rows name terminal contexts.
    kept = table.flags("terminal")
    kept[0] = True
    if "episode" not in table.made:
        ordered = sort_rows(table, gaps)
        table = ordered.table
        kept = table.flags("terminal") | np.append(True, ~ordered.same)
    return Tally(counts, (table.extract(kept),))


def tally_of_ends(ends: Table) -> Tally:
    """Return the tally of ends whose runs are counted elsewhere, so that they can be finished."""
    if not are_loose(ends):
        return Tally(None, (ends,))
    nothing = np.empty(0, np.int64)
    counts = counts_from_codes(  # Loose transitions are counted already, and only lend their ids.
        sources=nothing,
        actions=nothing,
        targets=nothing,
        counts=nothing,
        context_ids=ends.ids("context", "next_context")[0],
        action_ids=np.zeros(1, np.int64),
    )
    return Tally(counts, (ends,))


def add_all(tallies: Iterable[Tally]) -> Tally:
    """Add tallies in a balanced tree, so that a large total is not merged once for every piece."""
    stack: list[tuple[int, Tally]] = []
    for item in tallies:
        size = 0 if item.counts is None else len(edges_of(item.counts)[1])
        while stack and stack[-1][0] <= 2 * size:
            item = stack.pop()[1] + item
            size = 0 if item.counts is None else len(edges_of(item.counts)[1])
        stack.append((size, item))
    total = stack.pop()[1]
    while stack:
        total = stack.pop()[1] + total
    return total


def finish(total: Tally, options: ReadOptions) -> TransitionCounts:
    """Return the counts of a whole log from the sum of its tallies."""
    ends, counts = join_tables(total.ends), total.counts
    inner = np.empty(0, np.int64)
    if counts is not None:
        inner = counts.context_ids[np.diff(edges_of(counts)[0]) > 0]
        text = {r for r in ("context", "action") if vocabulary.is_text(getattr(counts, f"{r}_ids"))}
        ends = replace(ends, text=ends.text | text)
    if counts is not None and are_loose(ends):
        return _finish_loose(counts, ends, inner, options)
    ordered = sort_rows(ends, options.gaps)
    ends = ordered.table
    if "episode" not in ends.made:
        ends.markers.check("episode", ordered.episode_ids)
    marks = np.asarray(ends.columns.get("mark", np.empty(0)))
    known = marks == _OPENS
    for row in np.flatnonzero(known[:-1] & (marks[1:] != _CLOSES))[:1] + 1:
        if options.gaps != "join" and ordered.adjacent is not ordered.same:
            refuse_repeat(ends, row)
        ends.refuse(
            row,
            "this step falls among steps of its episode that are in another chunk. Sort the "
            "log by step, or read it whole with read_episodes.",
        )
    links = link_rows(ordered, options, known)
    try:
        episodes = episodes_from_codes(**chain_rows(ends, links, options.terminal_contexts, inner))
    except vocabulary.MixedKindsError:
        if ends.spelled:
            raise MixedIdsError("context") from None
        raise
    # The step from a run's first row to its last only stands for steps that are counted already.
    real = ~known[acting_rows(ends, links)]
    sources, actions, targets = (codes[real] for codes in episodes.transitions())
    firsts = episodes.contexts[episodes.offsets[:-1]]
    between = counts_from_codes(
        sources=sources,
        actions=actions,
        targets=targets,
        counts=np.ones(len(sources), np.int64),
        terminated=endings_of(episodes)[real],
        context_ids=episodes.context_ids,
        action_ids=episodes.action_ids,
        starts=np.bincount(firsts, minlength=episodes.n_contexts),
    )
    counts = _add(counts, between, ends.spelled)
    assert counts is not None
    return with_terminals(counts, episodes.terminal_contexts, ends.markers)


def _finish_loose(
    counts: TransitionCounts, ends: Table, inner: Array, options: ReadOptions
) -> TransitionCounts:
    if "episode" not in ends.made:
        ordered = sort_rows(ends, options.gaps)
        ids, firsts = ordered.table.ids("context", rows=np.append(True, ~ordered.same))
        codes = vocabulary.lookup(counts.context_ids, "context", ids)[firsts]
        starts = np.bincount(codes, minlength=counts.n_contexts)
        counts = with_starts(counts, starts)
    if (declared := options.terminal_contexts) is None:
        flagged = ends.ids("context", "next_context", rows=(slice(0), ends.flags("terminal")))[0]
        declared = np.setdiff1d(flagged, inner) if len(flagged) else None
    return with_terminals(counts, declared, ends.markers)


def with_terminals(counts: TransitionCounts, declared: Any, markers: Markers) -> TransitionCounts:
    """Finish the counts of a log: check their ids, and mark the declared contexts as terminal."""
    terminal = [] if declared is None else spell_like(counts.context_ids, declared)
    markers.check_log(counts.context_ids, counts.action_ids, terminal)
    if not terminal:
        return counts
    return with_terminal_contexts(counts, terminal)


def with_one_kind_of_id(count: Callable[[frozenset[str]], Counted]) -> Counted:
    """Count a log, starting again with text ids if a late piece shows that they are text."""
    text: frozenset[str] = frozenset()
    while True:
        try:
            return count(text)
        except MixedIdsError as error:
            if error.role in text:
                raise
            text |= {error.role}
