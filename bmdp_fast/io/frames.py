"""Turning a table of steps or of transitions into episodes."""

import warnings
from typing import Any

import numpy as np

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast.data.episodes import Episodes, episodes_from_codes, revised
from bmdp_fast.data.sequences import close_episodes, final_contexts
from bmdp_fast.io.links import Links, is_marked, link_rows, whole_transitions
from bmdp_fast.io.options import NUMBERS, Options
from bmdp_fast.io.steps import BANDIT, number_rows, sort_rows
from bmdp_fast.tables import ids as vocabulary
from bmdp_fast.tables.formats.memory import memory_table
from bmdp_fast.tables.schema import option
from bmdp_fast.tables.spelling import as_integers, warn_of_ids
from bmdp_fast.tables.table import Table


def frame_episodes(frame: Any, **choices: Any) -> Episodes:
    """Build episodes from a frame or a dict of arrays; see `Episodes.from_frame`."""
    options = Options(**choices)
    return table_episodes(number_rows(memory_table(frame, options.schema), options), options)


def table_episodes(table: Table, options: Options) -> Episodes:
    """Build the episodes of a table whose rows are numbered."""
    if options.lag > 1:
        table = table.without(*NUMBERS) if options.counting else table
        for role in {"action", "reward", "arrival_reward"} & table.columns.keys():
            raise ValueError(
                f"lag is {options.lag}, but no one {role} leads from a context to the one "
                f"{options.lag} steps later. Leave that column out with {option(role, None)}."
            )
    if "count" in table:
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
    fields = chain_rows(table, links, options.terminal_contexts) | _step_numbers(table, links)
    # Episodes that were cut are numbered anew.
    uncut = len(fields["offsets"]) - 1 == len(ordered.episode_ids)
    if uncut and "episode" not in table.made and not table.missing("context").any():
        fields["episode_ids"] = ordered.episode_ids
    episodes = episodes_from_codes(**fields)
    warn_of_ids(episodes.context_ids, episodes.action_ids)
    return _stride(episodes, options.lag) if options.lag > 1 else episodes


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
    """Return the fields of `Episodes` but its numbers, cut after each row that is not linked.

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
        "its row has no next context. If every episode ended with its last action, pass "
        "terminated=True (--terminated). Otherwise add a row with each episode's final context or, "
        f"if a row holds the reward for arriving there, pass {option('arrival_reward')}."
    )
    if "terminal" in table:
        cause = (
            "its row has no next context, and is no terminal row with an action. Add the final "
            f"contexts or, if a row holds the reward for arriving, pass {option('arrival_reward')}."
        )
    elif not is_marked(table):
        cause += f" If each row is an episode, pass {BANDIT}."
    _warn_of_lost(table, rewards, acting, cause)


def _warn_of_lost(table: Table, rewards: Floats, kept: Array, cause: str) -> None:
    rows = np.flatnonzero(~kept)
    if len(rows := rows[np.abs(rewards[rows]) > 0]):
        warnings.warn(
            f"{len(rows)} non-zero reward(s) left out, first at {table.where(rows[0])}: {cause}",
            stacklevel=6,
        )


def _stride(episodes: Episodes, lag: int) -> Episodes:
    """Deal each episode into `lag` interleaved ones, so that every pair `lag` apart counts once."""
    lengths = episodes.lengths
    lag = min(lag, int(lengths.max(initial=1)))
    n_parts = np.minimum(lengths, lag)
    parent = np.repeat(np.arange(len(lengths)), n_parts)
    phase = np.arange(len(parent)) - (np.cumsum(n_parts) - n_parts)[parent]
    sizes = -((phase - lengths[parent]) // lag)
    offsets: Ints = np.append(0, np.cumsum(sizes))
    firsts = episodes.offsets[parent] + phase
    rows = np.repeat(firsts - lag * offsets[:-1], sizes) + lag * np.arange(offsets[-1])
    reaches_end = rows[offsets[1:] - 1] == episodes.offsets[parent + 1] - 1
    return revised(
        episodes,
        contexts=episodes.contexts[rows],
        offsets=offsets,
        terminated=episodes.terminated[parent] & reaches_end,
        episode_ids=None,
    )
