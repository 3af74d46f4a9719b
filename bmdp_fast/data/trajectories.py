"""A log of episodes whose observations are rows of features, vectors or images."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast._support.arguments import as_array, as_pandas
from bmdp_fast._support.frozen import Frozen
from bmdp_fast._support.threads import spans
from bmdp_fast.data.episodes import Episodes, episodes_from_codes, revised
from bmdp_fast.tables import ids as vocabulary
from bmdp_fast.tables.columns import ReadOptions
from bmdp_fast.tables.markers import Missing
from bmdp_fast.tables.schema import Column, Schema, library_of, with_sorted_levels
from bmdp_fast.tables.sequences import check_flags, count_steps
from bmdp_fast.tables.vectors import vector_fields

CHUNK = 2**20  # Numbers that are read at a time, so that a mapped file is never loaded whole.


class Trajectories(Frozen):
    """Episodes of features, vectors or images, with optional actions and rewards between them.

    A `TemporalEncoder` turns them into `Episodes`, and `learn_policy` takes them as they are.
    Indexing with an integer, a slice, a mask or an array of positions gives those episodes.

    Parameters
    ----------
    observations : array [episode, step, ...], or a list with an array or a frame per episode
        A frame has a row per step, and may hold numbers, text, categories, booleans, dates and
        missing values. Arrays must be finite. One array, memory-mapped or not, is viewed and not
        copied, so do not write to it again.
    actions : array [episode, step, ...] or list, optional
        One fewer than the observations in each episode. A terminated episode may have as many, and
        so may a bandit log. Its last observation is then repeated. Integers and text are discrete
        actions. Fractions, and vectors of floats, are continuous ones.
    rewards : array [episode, step] or list, optional
        One per action. NaN was not revealed.
    terminated : bool, or one per episode, optional
        Whether the episode ended for good, and was not just cut off.
    action_probabilities : like `rewards`, optional
        The chance of each logged discrete action.

    Attributes
    ----------
    observations : (n_transitions + len(self), ...) array
        Episode i is ``observations[offsets[i]:offsets[i + 1]]``. The columns of a table are
        encoded as floats: text as codes, dates as seconds, and missing values as NaN.
    schema : Schema or None
        The `names` and `levels` of those columns, or None if the observations were arrays.
        ``schema.decode(observations)`` gives the table back, and `encode` takes new rows.
    offsets : (len(self) + 1,) array
    actions : (n_transitions, ...) array or None
        Ids, or floats if the actions are continuous.
    rewards, action_probabilities : (n_transitions,) arrays or None
    terminated : (len(self),) bool array

    Examples
    --------
    >>> Trajectories(np.zeros((5, 11, 3)), np.zeros((5, 10), int))
    Trajectories(5 episodes, 50 transitions, observations of shape (3,))
    """

    observations: Array
    schema: Schema | None
    offsets: Ints
    actions: Array | None
    rewards: Floats | None
    action_probabilities: Floats | None
    terminated: Bools
    _steps: Episodes

    def __init__(
        self,
        observations: Any,
        actions: Any = None,
        rewards: Any = None,
        *,
        terminated: Any = None,
        action_probabilities: Any = None,
    ) -> None:
        schema, rows, lengths = _stack_observations(observations)
        if not lengths.all():
            raise ValueError(f"Episode {np.argmin(lengths)} has no observation. Leave it out.")
        given = {
            name: _stack(name, values)
            for name, values in zip(
                ("actions", "rewards", "action_probabilities"),
                (actions, rewards, action_probabilities),
                strict=True,
            )
            if values is not None
        }
        flags = None if terminated is None else check_flags(terminated, len(lengths))
        sizes = {name: size for name, (_, size) in given.items()}
        unclosed = count_steps(lengths, sizes, flags, "observations") == lengths
        if unclosed.any():
            ends = np.cumsum(lengths)[unclosed]
            rows = np.insert(rows, ends, rows[ends - 1], axis=0)
        self._take_over(
            rows,
            np.append(0, np.cumsum(lengths + unclosed)),
            schema=schema,
            terminated=unclosed if flags is None else flags,
            **{name: np.array(values) for name, (values, _) in given.items()},
        )

    def _take_over(
        self,
        observations: Array,
        offsets: Ints,
        actions: Array | None = None,
        schema: Schema | None = None,
        **steps: Any,
    ) -> None:
        if schema is None:
            _check_finite("observations", observations, offsets)
        elif observations.shape[1:] != (len(schema.names),):
            raise ValueError("The columns' names do not fit the observations.")
        else:
            observations = schema.encode(observations)
        coded: dict[str, Any] = {}
        if actions is not None and _are_continuous(actions):
            _check_finite("actions", actions, offsets - np.arange(len(offsets)))
        elif actions is not None:
            single = actions.size == len(actions)
            ids = actions.ravel() if single else np.fromiter(map(tuple, actions), dtype=object)
            coded["action_ids"], coded["actions"] = vocabulary.encode("actions", ids)
            actions = coded["action_ids"][coded["actions"]]
        for name in ("rewards", "action_probabilities"):
            if (column := steps.get(name)) is not None and column.shape[1:] == (1,):
                steps[name] = column[:, 0]
        skeleton = episodes_from_codes(
            contexts=np.zeros(len(observations), np.int32),
            offsets=offsets,
            context_ids=np.zeros(1, np.int64),
            **coded,
            **steps,
        )
        shared = ("offsets", "rewards", "action_probabilities", "terminated")
        self._set(
            observations=observations,
            actions=actions,
            _steps=skeleton,
            schema=schema,
            **{name: getattr(skeleton, name) for name in shared},
        )

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        *,
        columns: dict[str, Any] | None = None,
        gaps: str = "error",
        layout: str = "auto",
        terminated: bool = False,
        missing: Missing = None,
    ) -> "Trajectories":
        """Build trajectories from a table or a D4RL-style dict, as `read_trajectories` does.

        See there for `columns`, `gaps`, `layout`, `missing` and `terminated`.

        Examples
        --------
        >>> steps = {"observations": np.eye(4), "actions": [0, 1, 0, 1], "terminals": [0, 1, 0, 1]}
        >>> Trajectories.from_frame(steps)
        Trajectories(2 episodes, 4 transitions, observations of shape (4,))
        >>> visits = {"episode": [1, 1], "ward": ["east", "west"], "pulse": [88, None]}
        >>> Trajectories.from_frame(visits).observations
        array([[ 0., 88.],
               [ 1., nan]])
        """
        options = ReadOptions(columns, layout, gaps, terminated=terminated, missing=missing)
        return trajectories_from_rows(**vector_fields(frame, options)[0])

    @property
    def n_transitions(self) -> int:
        """Number of steps from one observation to the next."""
        return self._steps.n_transitions

    @property
    def lengths(self) -> Ints:
        """Number of observations in each episode."""
        return self._steps.lengths

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, key: Any) -> "Trajectories":
        rows = with_contexts(self, np.arange(len(self.observations)), len(self.observations))[key]
        # Each earlier episode has one observation more than it has steps.
        sources = rows.transitions()[0]
        steps = sources - (np.searchsorted(self.offsets, sources, side="right") - 1)
        return trajectories_from_rows(
            self.observations[rows.contexts],
            rows.offsets,
            actions=None if self.actions is None else self.actions[steps],
            rewards=rows.rewards,
            action_probabilities=rows.action_probabilities,
            terminated=rows.terminated,
            episode_ids=rows.episode_ids,
            action_form=rows.action_form,
            schema=self.schema,
        )

    def __repr__(self) -> str:
        return (
            f"Trajectories({len(self)} episodes, {self.n_transitions} transitions, "
            f"observations of shape {self.observations.shape[1:]})"
        )


# How the rest of the package builds and reads trajectories. None of this is public.
def trajectories_from_rows(
    observations: Array, offsets: Ints, columns: Array | None = None, **steps: Any
) -> Trajectories:
    """Check flat arrays and take them over: the caller must not write to them again.

    Where all the observations are finite numbers, their `columns`' names may stand for a schema.
    """
    if columns is not None and len(set(columns)) == len(columns):
        _check_finite("observations", observations, offsets)
        steps["schema"] = Schema(Column(name, "number", "float64") for name in columns.tolist())
    log = object.__new__(Trajectories)
    log._take_over(observations, offsets, **steps)
    return log


def as_given(log: Trajectories, rows: Array) -> Any:
    """Return rows like those of `log.observations` as the log was given: an array, or a frame."""
    return rows if log.schema is None else log.schema.decode(rows)


def steps_only(log: Trajectories) -> Episodes:
    """Return the log with a single context, and with its actions only if they are discrete."""
    return log._steps


def column_names(data: Any) -> Array | None:
    """Return the name of each number in the observations of a log or a frame, if they have any."""
    if isinstance(data, Trajectories):
        names = [] if data.schema is None else list(data.schema.names)
    else:
        names = list(getattr(data, "columns", []))
    return np.array(names, object) if names and all(isinstance(n, str) for n in names) else None


def with_contexts(log: Trajectories, contexts: Ints, n_contexts: int, **changes: Any) -> Episodes:
    """Return the log with a code in place of each observation."""
    return revised(log._steps, contexts=contexts, context_ids=np.arange(n_contexts), **changes)


def with_action_form(log: Trajectories, form: str | None) -> Trajectories:
    """Return the log with the form in which its environment takes actions."""
    formed = object.__new__(Trajectories)
    formed._set(**vars(log) | {"_steps": revised(log._steps, action_form=form)})
    return formed


def continuous_actions(log: Trajectories) -> Floats | None:
    """Return the actions if they are continuous."""
    return log.actions if log._steps.actions is None else None


def _are_continuous(actions: Array) -> bool:
    return actions.dtype.kind == "f" and (actions.ndim > 1 or bool((actions % 1 != 0).any()))


def _stack_observations(episodes: Any) -> tuple[Schema | None, Array, Ints]:
    """Do what `_stack` does, and encode episodes that are frames."""
    if isinstance(as_pandas(episodes), pd.DataFrame):
        raise TypeError(
            "observations must have an entry per episode, but is one table. Use "
            "Trajectories.from_frame, or put a single episode in a list."
        )
    episodes = list(episodes) if isinstance(episodes, Iterator | tuple) else episodes
    frames = list(map(as_pandas, episodes)) if isinstance(episodes, list) else []
    if not frames or not all(isinstance(frame, pd.DataFrame) for frame in frames):
        return None, *_stack("observations", episodes)
    for episode, frame in enumerate(frames):
        if odd := set(frame.columns) ^ set(frames[0].columns):
            raise ValueError(
                f"Only one of the episodes 0 and {episode} has the column {min(odd, key=str)!r}."
            )
    table = pd.concat(frames, ignore_index=True)
    if frames[0] is not episodes[0]:
        table = table.apply(with_sorted_levels)
    schema = Schema(Schema.of(table).columns, library_of(episodes[0]))
    return schema, schema.encode(table), np.array([len(frame) for frame in frames], np.int64)


def _stack(name: str, values: Any) -> tuple[Array, Ints]:
    """Return the steps of all the episodes end to end, and the number in each."""
    layout = f"{name} must be an array [episode, step, ...] or a list with an array per episode"
    if isinstance(values, str | bytes | dict) or not np.iterable(values):
        mend = " For a dict of columns, use Trajectories.from_frame." * isinstance(values, dict)
        raise TypeError(f"{layout}, got {type(values).__name__}.{mend}")
    if hasattr(values, "shape") and (array := as_array(values)).dtype != object:
        if array.ndim < (3 if name == "observations" else 2):
            raise ValueError(
                f"{layout}, got shape {array.shape}. Put a single episode in a list"
                + (", and give single numbers a last axis." if name == "observations" else ".")
            )
        n_episodes, length, *shape = array.shape
        return array.reshape(n_episodes * length, *shape), np.full(n_episodes, length)
    parts = []
    for episode, part in enumerate(values):
        try:
            parts.append(as_array(part))
        except ValueError:
            raise ValueError(f"The {name} of episode {episode} change shape.") from None
        if not parts[-1].ndim:
            raise ValueError(f"{layout}, but episode {episode} is {part!r:.40}.")
    if not parts:
        raise ValueError(f"{name} has no episodes.")
    filled = [part for part in parts if len(part)] or parts
    for episode, part in enumerate(parts):
        if len(part) and part.shape[1:] != filled[0].shape[1:]:
            raise ValueError(
                f"The {name} change shape: they have {part.shape[1:]} in episode {episode}, and "
                f"{filled[0].shape[1:]} before."
            )
    return np.concatenate(filled), np.array([len(part) for part in parts], dtype=np.int64)


def _check_finite(name: str, rows: Array, offsets: Ints) -> None:
    if rows.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must be real numbers, got {rows.dtype}. For ids, use Episodes. For features "
            "of other kinds, give frames."
        )
    if len(rows) and not rows.size:
        raise ValueError(f"{name} of shape {rows.shape[1:]} hold no numbers.")
    if rows.dtype.kind != "f" or not len(rows):
        return
    for start, stop in spans(len(rows), CHUNK // rows[0].size + 1):
        if not (finite := np.isfinite(rows[start:stop])).all():
            row = start + int(np.argmin(finite.reshape(stop - start, -1).all(axis=1)))
            episode = np.searchsorted(offsets, row, side="right") - 1
            raise ValueError(
                f"{name} must be finite, but step {row - offsets[episode]} of episode {episode} "
                f"has {rows[start:stop][~finite][0]}. Fill it in, or cut the episode there."
                + " Frames may have missing values."
                * (name == "observations" and rows.ndim == 2)
            )
