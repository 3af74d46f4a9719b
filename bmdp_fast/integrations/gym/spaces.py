"""What the Gymnasium parts share: the codes of a space's samples, action masks and rewards."""

import json
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bmdp_fast._kernels.types import Bools
from bmdp_fast._support.extras import require
from bmdp_fast.encoding.discretizers import Encoder, encode_batch

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = require("gymnasium", "gym")


Step = tuple[Any, float, bool, bool, dict[str, Any]]
FLATTEN = ", or wrap the environment in gymnasium.wrappers.FlattenObservation"


def revealed_reward(reward: Any, info: dict[str, Any]) -> float:
    """Return a step's reward, or NaN if it was withheld."""
    return float(reward) if info.get("reward_revealed", True) else math.nan


def batch_codes(name: str, encoder: Encoder | None, space: Any, samples: list[Any]) -> Any:
    """Return the codes of a list of samples. Dicts and tuples reach the encoder as a list."""
    structured = isinstance(samples[0], dict | tuple)
    return space_codes(name, encoder, space, samples if structured else np.asarray(samples))


def space_codes(name: str, encoder: Encoder | None, space: Any, samples: Any) -> Any:
    """Return the codes of a batch of samples. A discrete space is shifted to start at zero."""
    start = getattr(space, "start", 0) if encoder is None else 0
    return encode_batch(name, encoder, samples) - start


def check_encoder(name: str, space: Any, encoder: Encoder | None) -> None:
    """Raise unless a space is discrete or has an encoder."""
    if encoder is None and not isinstance(space, gymnasium.spaces.Discrete):
        raise ValueError(
            f"The {name} space {space} is not discrete. Pass {name}_encoder, such as a fitted "
            f"KMeansDiscretizer{FLATTEN if name == 'context' else ''}."
        )


def n_values(space: Any) -> int | None:
    """Return the number of values in a space whose parts are all discrete, or None."""
    kinds = gymnasium.spaces
    if isinstance(space, kinds.Tuple | kinds.Dict):
        sizes = list(map(n_values, space.values() if isinstance(space, kinds.Dict) else space))
        return math.prod(size or 0 for size in sizes) or None
    if isinstance(space, kinds.MultiDiscrete):
        return math.prod(space.nvec.ravel().tolist())
    if isinstance(space, kinds.MultiBinary):
        return 2 ** math.prod(space.shape)
    return int(space.n) if isinstance(space, kinds.Discrete) else None


def action_form(space: Any) -> str | None:
    """Describe a space of actions as `data.forms` does. An integer or a text has no form."""
    kinds = gymnasium.spaces

    def tree(part: Any) -> dict[str, Any]:
        if isinstance(part, kinds.Tuple):
            return {"tuple": list(map(tree, part))}
        if isinstance(part, kinds.Dict):
            return {"dict": [[key, tree(part[key])] for key in sorted(part.keys())]}
        if not isinstance(
            part, kinds.Discrete | kinds.MultiDiscrete | kinds.MultiBinary | kinds.Box
        ):
            raise TypeError(f"{part} holds no numbers.")
        return {"shape": list(map(int, part.shape or ())), "dtype": str(part.dtype)}

    try:
        return None if isinstance(space, kinds.Discrete) else json.dumps(tree(space))
    except TypeError:
        return None


def checked_mask(space: Any, mask: Any) -> Any:
    """Return ``info["action_mask"]`` as the `sample` of a space takes it.

    A mask that allows nothing, as at the end of a game, bars nothing: some action must be sent.
    """
    kinds = gymnasium.spaces
    if mask is None or isinstance(space, kinds.Box):
        return None
    if isinstance(space, kinds.Dict):
        return {key: checked_mask(part, mask.get(key)) for key, part in space.items()}
    if isinstance(space, kinds.Tuple):
        return tuple(checked_mask(part, mask[at]) for at, part in enumerate(space))
    if isinstance(space, kinds.MultiDiscrete):
        if np.isscalar(mask[0]):  # The masks of the parts, end to end.
            mask = np.split(np.asarray(mask), np.cumsum(space.nvec)[:-1])
        return tuple(checked_mask(space[at], mask[at]) for at in range(len(space.nvec)))
    flags = np.asarray(mask, dtype=np.int8)
    if not isinstance(space, kinds.Discrete):
        return flags
    if flags.shape != (space.n,):
        raise ValueError(
            f'info["action_mask"] must have a flag for each of the {space.n} actions, but has '
            f"shape {flags.shape}."
        )
    return flags if flags.any() else np.ones_like(flags)


def sample_action(space: Any, mask: Any) -> Any:
    """Draw an action that a mask allows."""
    return space.sample(checked_mask(space, mask))


def allows(space: Any, mask: Any, action: Any) -> bool:
    """Tell whether a mask from `checked_mask` allows an action."""
    kinds = gymnasium.spaces
    if mask is None:
        return True
    if isinstance(space, kinds.Discrete):
        return bool(mask[action - space.start])
    if isinstance(space, kinds.MultiBinary):  # 2 leaves a switch free.
        return bool(((mask == 2) | (mask == action)).all())
    keys = mask if isinstance(mask, dict) else range(len(mask))
    return all(allows(space[key], mask[key], action[key]) for key in keys)


def n_allowed(space: Any, mask: Any) -> int | None:
    """Return the number of actions that a mask from `checked_mask` allows, if they are discrete."""
    kinds = gymnasium.spaces
    if mask is None:
        return n_values(space)
    if isinstance(space, kinds.Discrete):
        return int(np.count_nonzero(mask))
    if isinstance(space, kinds.MultiBinary):
        return 2 ** int(np.count_nonzero(mask == 2))
    keys = mask if isinstance(mask, dict) else range(len(mask))
    return math.prod(n_allowed(space[key], mask[key]) or 0 for key in keys) or None


def allowed_table(space: Any, masks: Sequence[Any]) -> Bools | None:
    """Return the masks of a Discrete space as [row, action], or None if there are none."""
    if all(mask is None for mask in masks):
        return None
    free = np.ones(space.n, dtype=bool)
    return np.array([free if mask is None else checked_mask(space, mask) for mask in masks], bool)
