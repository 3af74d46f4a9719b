"""A log of episodes, held as flat arrays of codes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bmdp_fast._kernels.hashing import hash_episodes
from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.arguments import (
    check_floats,
    check_number,
    check_range,
    check_shape,
    first_offender,
)
from bmdp_fast._support.frozen import read_only
from bmdp_fast._support.seeds import Seed, as_generator, draw_seed
from bmdp_fast.data.forms import check_form
from bmdp_fast.data.labelled import Labelled, terminals_of
from bmdp_fast.tables import ids as vocabulary
from bmdp_fast.tables.columns import ReadOptions
from bmdp_fast.tables.formats.memory import memory_table
from bmdp_fast.tables.markers import Markers, Missing
from bmdp_fast.tables.rows import flat_log, number_rows
from bmdp_fast.tables.sequences import check_flags, episode_fields, final_contexts
from bmdp_fast.tables.table import Table, repeated

STEPS = ("actions", "rewards", "action_probabilities")  # The fields with an entry per transition.


class Episodes(Labelled):
    """Episodes of contexts, with optional actions and rewards between them.

    Build one with `from_arrays`, `from_frame` or `bmdp_fast.read_episodes`. Indexing with an
    integer, a slice, a mask or an array of positions gives those episodes, with all the ids kept.
    ``a + b`` joins two logs by id.

    Attributes
    ----------
    contexts : (n_transitions + len(self),) array
        Context codes. Episode i is ``contexts[offsets[i]:offsets[i + 1]]``.
    offsets : (len(self) + 1,) array
    actions, rewards : (n_transitions,) arrays or None
        Action codes and rewards, one per transition. A NaN reward was not revealed.
    context_ids, action_ids : arrays
        The sorted ids that the codes index. A log without actions has the single action 0.
    action_probabilities : (n_transitions,) array or None
        The chance that the logging policy gave each action in its context. NaN is unknown.
    terminated : (len(self),) bool array
        Whether each episode ended for good, and was not just cut off. Nothing is earned after its
        last transition, even if other episodes go on from the same context.
    terminal_contexts : array
        Ids of the contexts declared terminal. An episode that reaches one has terminated.
    episode_ids : (len(self),) array
    action_form : str or None
        For the log of an environment whose actions are arrays, tuples or dicts, a description of
        them. A policy learned from the log gives its actions in that form.

    Examples
    --------
    >>> episodes = Episodes.from_arrays([["a", "b", "a"], ["b", "c"]], [[0, 1], [1]])
    >>> episodes
    Episodes(2 episodes, 3 transitions, 3 contexts, 2 actions)
    >>> episodes[1].to_frame()
       episode  step context  action
    0        1     0       b       1
    1        1     1       c    <NA>
    """

    contexts: Ints
    offsets: Ints
    actions: Ints | None
    rewards: Floats | None
    action_probabilities: Floats | None
    terminated: Bools
    episode_ids: Array
    action_form: str | None

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("Build Episodes with Episodes.from_arrays, from_frame or read_episodes.")

    def _check_terminals(self) -> None:
        if not len(self.terminal_contexts):
            return
        terminal = np.zeros(self.n_contexts, dtype=bool)
        terminal[terminals_of(self)] = True
        leaves = terminal[self.contexts[:-1]] & (self.contexts[:-1] != self.contexts[1:])
        leaves[self.offsets[1:-1] - 1] = False
        if leaves.any():
            row = np.argmax(leaves)
            episode = np.searchsorted(self.offsets, row, side="right") - 1
            raise ValueError(
                f"Episode {self.episode_ids[episode]} goes on after the terminal context "
                f"{self.context_ids[self.contexts[row]]}. End the episode there, or leave that "
                "context out of terminal_contexts."
            )

    @classmethod
    def from_arrays(
        cls,
        contexts: Any,
        actions: Any = None,
        rewards: Any = None,
        *,
        n_contexts: int | None = None,
        n_actions: int | None = None,
        terminal_contexts: Any = None,
        terminated: Any = None,
        action_probabilities: Any = None,
        missing: Missing = None,
    ) -> "Episodes":
        """Build episodes from 2-D arrays or lists of ragged sequences, an episode per row.

        Parameters
        ----------
        contexts : 2-D array or list of sequences
            Integer or text ids, or tuples of them. One flat sequence is one episode. Masked values
            at the end of a row are padding.
        actions, rewards : 2-D arrays or lists of sequences, optional
            One fewer than the contexts in each episode. A terminated episode may have as many, and
            so may a bandit log, with one context per episode. A terminal end context is then added.
        n_contexts, n_actions : int, optional
            Declare the ids to be ``0 .. n - 1``, whether or not all of them occur.
        terminal_contexts : collection of ids, optional
            Contexts that end an episode for good. By default they are those that occur only as
            the last context of terminated episodes.
        terminated : bool, or one per episode, optional
            Whether the episode's last transition ended it for good, wherever it led.
        action_probabilities : like `rewards`, optional
            The chance, in (0, 1], of each logged action. `estimate_value` uses them.
        missing : list of values, optional
            Values such as -1 that mark a context as missing, as in `bmdp_fast.read_episodes`. They
            are padding at the end of a row, and elsewhere cut the episode. By default a likely
            marker is left out with a warning, and an empty list says that there are none.
        """
        steps = {
            "actions": actions,
            "rewards": rewards,
            "action_probabilities": action_probabilities,
        }
        markers, named = Markers.of(missing), terminal_contexts
        fields = episode_fields(contexts, steps, n_contexts, n_actions, terminated, markers)
        if terminal_contexts is None:
            terminal_contexts = final_contexts(fields)
        declared = vocabulary.terminal_codes(fields["context_ids"], terminal_contexts)
        added = fields.pop("terminal_contexts", [])
        terminal = [*fields["context_ids"][declared], *added]
        if missing := markers.assuming(fields["context_ids"], terminal):
            return cls.from_arrays(
                contexts,
                **steps,
                n_actions=n_actions,
                terminal_contexts=named,
                terminated=terminated,
                missing=missing,
            )
        markers.check("action", fields.get("action_ids", np.zeros(1, np.int64)))
        return episodes_from_codes(**fields, terminal_contexts=terminal)

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        *,
        columns: dict[str, Any] | None = None,
        gaps: str = "error",
        layout: str = "auto",
        lag: int = 1,
        terminal_contexts: Any = None,
        terminated: bool = False,
        missing: Missing = None,
    ) -> "Episodes":
        """Build episodes from a table of steps or of transitions. Ids keep their own type.

        Parameters
        ----------
        frame : pandas, polars or Arrow table, or dict of arrays
            A row per context, with the columns episode, context and, if present, step, action and
            reward. A row holds the action taken from its context and the reward for that. With
            next_context, a row is a transition. A D4RL-style dict is cut at its terminals and
            timeouts.
        columns, layout, gaps, lag, terminal_contexts, terminated, missing
            As in `bmdp_fast.read_episodes`.

        Examples
        --------
        >>> frame = pd.DataFrame({"visit": [1, 1, 2, 2], "page": ["a", "b", "b", "c"]})
        >>> Episodes.from_frame(frame, columns={"episode": "visit", "context": "page"})
        Episodes(2 episodes, 2 transitions, 3 contexts, 1 actions)
        """
        options = ReadOptions(
            columns, layout, gaps, lag, terminal_contexts, terminated, missing=missing
        )
        table = number_rows(memory_table(frame, options.spec), options)
        return episodes_from_table(table, options)

    @property
    def n_transitions(self) -> int:
        """Number of steps from one context to the next."""
        return len(self.contexts) - len(self)

    @property
    def shape(self) -> tuple[int]:
        """The number of episodes, so that scikit-learn's splitters index them as an array."""
        return (len(self),)

    @property
    def lengths(self) -> Ints:
        """Number of contexts in each episode."""
        return np.diff(self.offsets)

    def transitions(self) -> tuple[Ints, Ints, Ints]:
        """Return the codes of each transition's context, action and next context."""
        return (
            np.delete(self.contexts, self.offsets[1:] - 1),
            np.zeros(self.n_transitions, np.int32) if self.actions is None else self.actions,
            np.delete(self.contexts, self.offsets[:-1]),
        )

    def with_rewards(self, rewards: ArrayLike) -> "Episodes":
        """Return these episodes with new rewards, one for each of `transitions`."""
        return revised(self, rewards=check_floats("rewards", rewards, allow_nan=True).copy())

    def split(
        self, test_size: float = 0.2, *, independent: bool = False, random_state: Seed = None
    ) -> tuple["Episodes", "Episodes"]:
        """Return training and test episodes, the latter a share of about `test_size`.

        The order of the episodes does not matter. Identical ones stay together, which suits copies
        of one record. If they may repeat by chance, as short ones do, pass ``independent=True``.
        `random_state` seeds the draw.
        """
        test_size = check_number("test_size", test_size, 0, 1, ends="()")
        rng = as_generator(random_state)
        draws = independent_draws(self, rng) if independent else content_draws(self, draw_seed(rng))
        return self[draws >= test_size], self[draws < test_size]

    def to_frame(self) -> pd.DataFrame:
        """Return a row per context. An episode's last row has no action or reward.

        If any episode terminated, the column terminated flags the last row of each that did.
        """
        lengths = self.lengths
        columns = {
            "episode": np.repeat(self.episode_ids, lengths),
            "step": np.arange(len(self.contexts)) - np.repeat(self.offsets[:-1], lengths),
            "context": self.context_ids[self.contexts],
        }
        ends = np.cumsum(lengths - 1)
        if self.actions is not None:
            names = pd.array(self.action_ids)
            columns["action"] = names.take(np.insert(self.actions, ends, -1), allow_fill=True)
        if self.rewards is not None:
            columns["reward"] = np.insert(self.rewards, ends, np.nan)
        if self.action_probabilities is not None:
            columns["action_probability"] = np.insert(self.action_probabilities, ends, np.nan)
        if self.terminated.any():
            columns["terminated"] = np.insert(np.zeros(ends[-1], bool), ends, self.terminated)
        return pd.DataFrame(columns)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator["Episodes"]:
        return (self[episode] for episode in range(len(self)))

    def __getitem__(self, key: Any) -> "Episodes":
        if isinstance(key, int | np.integer | slice):
            chosen = np.atleast_1d(np.array(range(len(self))[key], dtype=np.int64))
        else:
            chosen = np.arange(len(self))[key]
        starts = self.offsets[chosen]
        lengths = self.offsets[chosen + 1] - starts
        steps = _ranges(starts - chosen, lengths - 1)
        return revised(
            self,
            contexts=self.contexts[_ranges(starts, lengths)],
            offsets=np.concatenate([[0], np.cumsum(lengths)]),
            **{name: value[steps] for name in STEPS if (value := getattr(self, name)) is not None},
            terminated=self.terminated[chosen],
            episode_ids=self.episode_ids[chosen],
        )

    def __add__(self, other: "Episodes") -> "Episodes":
        if not isinstance(other, Episodes):
            return NotImplemented
        if (self.actions is None) != (other.actions is None):
            raise ValueError("Cannot join a log that has actions with one that has none.")
        logs = self, other
        context_ids = vocabulary.union("context", self.context_ids, other.context_ids)
        action_ids = vocabulary.union("action", self.action_ids, other.action_ids)
        contexts, actions = [], []
        for log in logs:
            contexts.append(vocabulary.lookup(context_ids, "ids", log.context_ids)[log.contexts])
            if log.actions is not None:
                actions.append(vocabulary.lookup(action_ids, "ids", log.action_ids)[log.actions])
        # A context that is terminal in one log may be left in the other. The flags still hold.
        terminal = [
            np.setdiff1d(log.terminal_contexts, rest._left_contexts())
            for log, rest in (logs, logs[::-1])
            if len(log.terminal_contexts)
        ]
        return episodes_from_codes(
            contexts=np.concatenate(contexts),
            offsets=np.concatenate([self.offsets, self.offsets[-1] + other.offsets[1:]]),
            context_ids=context_ids,
            actions=np.concatenate(actions) if actions else None,
            action_ids=action_ids,
            rewards=_joined(logs, "rewards"),
            action_probabilities=_joined(logs, "action_probabilities"),
            terminated=np.concatenate([self.terminated, other.terminated]),
            terminal_contexts=[name for names in terminal for name in names],
            action_form=self.action_form if self.action_form == other.action_form else None,
        )

    def _left_contexts(self) -> Array:
        """Return the ids, other than terminal ones, from which some transition starts."""
        left = np.bincount(self.transitions()[0], minlength=self.n_contexts) > 0
        left[terminals_of(self)] = False
        return self.context_ids[left]

    def __repr__(self) -> str:
        return (
            f"Episodes({len(self)} episodes, {self.n_transitions} transitions, "
            f"{self.n_contexts} contexts, {self.n_actions} actions)"
        )


# How the rest of the package builds and reads episodes, by code. None of this is public.


def episodes_from_codes(
    *,
    contexts: Ints,
    offsets: Ints,
    context_ids: Array,
    actions: Ints | None = None,
    action_ids: Array | None = None,
    rewards: Floats | None = None,
    action_probabilities: Floats | None = None,
    terminated: Any = None,
    terminal_contexts: Any = None,
    episode_ids: Array | None = None,
    action_form: str | None = None,
) -> Episodes:
    """Check flat codes and take them over: the caller must not write to them again."""
    context_ids = vocabulary.check_vocabulary("context_ids", context_ids)
    action_ids = vocabulary.check_vocabulary(
        "action_ids", action_ids, 1 if action_ids is None or actions is None else None
    )
    offsets = np.ascontiguousarray(offsets, dtype=np.int64)
    if offsets.ndim != 1 or not len(offsets) or offsets[0] or offsets[-1] != contexts.size:
        raise ValueError("offsets must run from 0 to the number of contexts.")
    if (empty := offsets[1:] <= offsets[:-1]).any():
        raise ValueError(f"Episode {np.argmax(empty)} has no context. Leave it out.")
    n_episodes = len(offsets) - 1
    steps = (contexts.size - n_episodes,)
    check_range("contexts", contexts, len(context_ids))
    if actions is not None:
        check_shape("actions", actions, steps, meaning="one per transition")
        check_range("actions", actions, len(action_ids))
        actions = np.ascontiguousarray(actions, dtype=np.int32)
    if rewards is not None:
        rewards = check_floats("rewards", rewards, allow_nan=True)
        check_shape("rewards", rewards, steps, meaning="one per transition")
    if action_probabilities is not None:
        action_probabilities = _check_action_probabilities(action_probabilities, steps)
    contexts = np.ascontiguousarray(contexts, dtype=np.int32).ravel()
    terminal = vocabulary.terminal_codes(context_ids, terminal_contexts)
    ended = np.isin(contexts[offsets[1:] - 1], terminal)
    if terminated is not None:
        ended |= check_flags(terminated, n_episodes)
    episode_ids = np.arange(n_episodes) if episode_ids is None else episode_ids
    check_shape("episode_ids", episode_ids, (n_episodes,), meaning="one per episode")
    episodes = object.__new__(Episodes)
    episodes._set(
        contexts=contexts,
        offsets=offsets,
        actions=actions,
        rewards=rewards,
        action_probabilities=action_probabilities,
        terminated=ended,
        context_ids=context_ids,
        action_ids=action_ids if len(action_ids) else np.zeros(1, np.int64),
        terminal_contexts=context_ids[terminal],
        episode_ids=episode_ids,
        action_form=check_form(action_form),
    )
    episodes._check_terminals()
    return episodes


def revised(episodes: Episodes, **changes: Any) -> Episodes:
    """Return a log with some fields replaced, checked as a new one is."""
    return episodes_from_codes(**(vars(episodes) | changes))


def endings_of(episodes: Episodes) -> Bools:
    """Return, for each of `transitions`, whether it ended its episode for good."""
    flags = np.zeros(episodes.n_transitions, dtype=bool)
    flags[(np.cumsum(episodes.lengths - 1) - 1)[episodes.terminated & (episodes.lengths > 1)]] = (
        True
    )
    return flags


def episodes_from_table(table: Table, options: ReadOptions) -> Episodes:
    """Build the episodes of a table whose rows are numbered."""
    log = flat_log(table, options)
    episodes = episodes_from_codes(**log.fields)
    if "count" in table:
        episodes = revised(episodes[repeated(log.repeats(), episodes.lengths)], episode_ids=None)
    return _stride(episodes, options.lag) if options.lag > 1 else episodes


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


def ends_anywhere(episodes: Episodes) -> bool:
    """Tell whether some episode terminated in a context that is not terminal."""
    last = episodes.contexts[episodes.offsets[1:][episodes.terminated] - 1]
    terminal = terminals_of(episodes)
    return not np.isin(last, terminal).all()


def _check_action_probabilities(values: Floats, shape: tuple[int]) -> Floats:
    name = "action_probabilities"
    values = check_floats(name, values, allow_nan=True)
    check_shape(name, values, shape, meaning="one per transition")
    if (bad := (values <= 0) | (values > 1)).any():
        raise ValueError(
            f"{name} must lie in (0, 1], but {first_offender(name, values, bad)}. Give the chance "
            "of the action that was taken, not its logarithm or its inverse."
        )
    return values


def _joined(logs: Sequence[Episodes], name: str) -> Floats | None:
    """Put a per-transition field end to end, with NaN for a log that lacks it."""
    parts = [(getattr(log, name), log.n_transitions) for log in logs]
    if all(part is None for part, _ in parts):
        return None
    return np.concatenate([np.full(size, np.nan) if part is None else part for part, size in parts])


def _ranges(starts: Ints, lengths: Ints) -> Ints:
    """Return ``arange(start, start + length)`` for each pair, end to end."""
    return np.arange(lengths.sum()) + np.repeat(starts - np.cumsum(lengths) + lengths, lengths)


def kernel_arrays(episodes: Episodes) -> tuple[Ints, Ints, Ints]:
    """Return the offsets, contexts and actions as kernels take them, with no None."""
    actions = read_only(np.empty(0, np.int32)) if episodes.actions is None else episodes.actions
    return episodes.offsets, episodes.contexts, actions


def content_draws(episodes: Episodes, seed: int) -> Floats:
    """Return a uniform number per episode, the same for the same contexts and actions."""
    draws = np.empty(len(episodes))
    hash_episodes(*kernel_arrays(episodes), np.uint64(seed), draws)
    return draws


def content_order(episodes: Episodes) -> Ints:
    """Return the positions of the episodes, in an order that depends only on what they hold."""
    rest: Array = episodes.terminated.astype(np.float64)
    for scale, values in enumerate((episodes.rewards, episodes.action_probabilities), 2):
        if values is not None:
            owners = np.repeat(np.arange(len(episodes)), episodes.lengths - 1)
            steps = np.arange(len(owners)) - (episodes.offsets[owners] - owners)
            marks = np.nan_to_num(values, nan=np.pi) * np.sqrt(steps + scale)
            rest = rest + np.bincount(owners, marks, len(episodes))
    return np.lexsort((rest, content_draws(episodes, 0)))


def independent_draws(episodes: Episodes, rng: np.random.Generator) -> Floats:
    """Return a uniform number per episode, with identical episodes drawing apart.

    Short episodes repeat by chance. Kept together, whole actions would fall on one side.
    """
    draws = np.empty(len(episodes))
    draws[content_order(episodes)] = rng.random(len(episodes))
    return draws
