"""Reading Minari data sets."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from bmdp_fast._kernels.types import Array
from bmdp_fast._support.extras import require
from bmdp_fast.data.episodes import Episodes, revised
from bmdp_fast.data.trajectories import Trajectories, with_action_form
from bmdp_fast.tables.rows import spell_like

__all__ = ["read_minari"]


def read_minari(
    dataset: Any,
    *,
    encode: Callable[[Any], Any] | None = None,
    terminal_contexts: Any = None,
    vectors: bool = False,
) -> Episodes | Trajectories:
    """Read a Minari data set as episodes or, if its observations are continuous, as trajectories.

    Each episode keeps whether it terminated. A truncated one did not.

    Parameters
    ----------
    dataset : MinariDataset, id or folder
        An id is looked for among the local data sets; nothing is downloaded.
    encode : callable, optional
        Turns the observations of one episode, as Minari holds them, into one id per step. Without
        it, a tuple or vector of integers becomes an id such as "3 0 1".
    terminal_contexts : collection of ids, optional
        As in `bmdp_fast.read_episodes`.
    vectors : bool
        Return `Trajectories` even if the observations are integers, as images are. The parts of a
        Dict or Tuple stand side by side, in the order of their keys, without any that are text.

    Examples
    --------
    >>> episodes = read_minari("frozenlake/random-v0")  # doctest: +SKIP
    """
    minari = require("minari", "minari")
    if isinstance(dataset, str | os.PathLike):
        folder = Path(dataset)
        if folder.is_dir():
            dataset = minari.MinariDataset(
                folder / "data" if (folder / "data").is_dir() else folder
            )
        else:
            dataset = minari.load_dataset(str(dataset), download=False)
    if not isinstance(dataset, minari.MinariDataset):
        raise TypeError(
            f"dataset must be a MinariDataset, its id or its folder, got {type(dataset).__name__}."
        )
    from bmdp_fast.integrations.gym.spaces import action_form  # Minari has brought Gymnasium.

    form = action_form(dataset.spec.action_space)
    contexts, actions, rewards, names, ended = [], [], [], [], []
    for episode in dataset.iterate_episodes():
        observed = episode.observations if encode is None else encode(episode.observations)
        contexts.append(list(_leaves(observed)))
        actions.append(list(_leaves(episode.actions)))
        rewards.append(np.asarray(episode.rewards, dtype=np.float64))
        names.append(episode.id)
        ended.append(bool(np.any(episode.terminations[-1:])))
    if not contexts:
        raise ValueError("dataset has no episodes.")
    if vectors or (encode is None and any(_is_continuous(leaf) for e in contexts for leaf in e)):
        if terminal_contexts is not None:
            raise ValueError("terminal_contexts are ids, but these observations are vectors.")
        actions = list(map(_vectors, actions))
        log = Trajectories(list(map(_vectors, contexts)), actions, rewards, terminated=ended)
        return with_action_form(log, form)
    ids = [_ids("observations", leaves) for leaves in contexts]
    episodes = Episodes.from_arrays(
        ids, [_ids("actions", leaves) for leaves in actions], rewards, terminated=ended, missing=[]
    )
    changes: dict[str, Any] = {"episode_ids": np.array(names, dtype=np.int64), "action_form": form}
    if terminal_contexts is not None:
        changes["terminal_contexts"] = spell_like(episodes.context_ids, terminal_contexts)
    return revised(episodes, **changes)


def _leaves(values: Any) -> Iterable[Array]:
    """Yield the arrays inside a batch from a Tuple or Dict space."""
    if isinstance(values, dict | tuple):
        parts = [values[key] for key in sorted(values)] if isinstance(values, dict) else values
        for part in parts:
            yield from _leaves(part)
    else:
        yield np.asarray(values)


def _is_continuous(leaf: Array) -> bool:
    return leaf.dtype.kind == "f" and bool((leaf != np.floor(leaf)).any())


def _vectors(leaves: list[Array]) -> Any:
    parts = [leaf for leaf in leaves if leaf.dtype.kind in "biuf"] or leaves
    if len(parts) == 1 and parts[0].ndim > 1:
        return parts[0]
    return np.hstack([part.reshape(len(part), -1) for part in parts])


def _ids(name: str, leaves: list[Array]) -> Array:
    columns = []
    for leaf in leaves:
        if _is_continuous(leaf):
            mend = "Make encode= return ids." if name == "observations" else "Or pass vectors=True."
            raise ValueError(f"The data set's {name} are continuous, and must be discrete. {mend}")
        leaf = leaf.astype(np.int64) if leaf.dtype.kind in "fb" else leaf
        columns += list(leaf.reshape(len(leaf), int(np.prod(leaf.shape[1:]))).T)
    if len(columns) == 1:
        return columns[0]
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return np.fromiter(rows, dtype=object)
