"""Replacing the rewards of a finished log with gated ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from bmdp_fast._kernels.types import Array, Bools, Floats
from bmdp_fast._support.arguments import as_array, check_floats, check_shape
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.completion.completer import RewardCompleter
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.encoding.discretizers import Encoder, encode_batch
from bmdp_fast.shaping.features.embedding import check_models
from bmdp_fast.shaping.features.model import FeatureModel
from bmdp_fast.shaping.features.steps import StepBatch

KEYS = ("observations", "actions", "rewards")


def relabel_rewards(
    log: Episodes | Mapping[str, Any],
    *,
    completer: RewardCompleter | None = None,
    regressor: Any = None,
    encoder: Any = None,
    context_encoder: Encoder | None = None,
    action_encoder: Encoder | None = None,
    keep_revealed: bool | None = None,
    random_state: Seed = None,
) -> Any:
    """Return a copy of a log in which every step has a gated reward.

    Codes are completed as a table. Vectors are modelled on their features, as `PAMC` does it.

    Parameters
    ----------
    log : Episodes or dict
        A NaN reward was not revealed. A D4RL-style dict needs observations, actions and rewards;
        its other entries are passed on. The model on features also uses next_observations and
        terminals. Without the former it reads the next row, if terminals or timeouts are given.
    completer : RewardCompleter, optional
        The settings and features to complete with. It is cloned, not changed.
    regressor, encoder : optional
        The reward model on features, and a map from observations to vectors, as in `PAMC`.
    context_encoder, action_encoder : callable, optional
        From a batch of observations, or of actions, to integer codes.
    keep_revealed : bool, optional
        Fill in the unrevealed rewards only. That is the default on features, since a regression
        smooths a rare reward away.
    random_state : int, Generator, RandomState or None
        Overrides the completer's.

    Examples
    --------
    >>> log = Episodes.from_arrays([[0, 1] * 4 + [0]], [[0] * 8], [[1, 5] * 3 + [np.nan] * 2])
    >>> relabel_rewards(log, random_state=0).rewards.round(3)
    array([1., 5., 1., 5., 1., 5., 1., 5.])
    """
    if completer is not None and not isinstance(completer, RewardCompleter):
        raise TypeError(f"completer must be a RewardCompleter, got {type(completer).__name__}.")
    check_models(regressor, encoder)
    contexts, actions, rewards = _steps(log)
    shown = ~np.isnan(rewards)
    if not shown.any():
        raise ValueError("log reveals no reward, so there is nothing to complete.")
    if context_encoder is not None:
        contexts = encode_batch("context", context_encoder, contexts)
    if action_encoder is not None:
        actions = encode_batch("action", action_encoder, actions)
    models = {"regressor": regressor, "encoder": encoder}
    default = regressor is None and encoder is None
    if completer is not None and not default:
        raise ValueError("completer is for a table, so it cannot go with regressor or encoder.")
    coded = isinstance(log, Episodes) or (_are_codes(contexts) and _are_codes(actions))
    on_table = completer is not None or (default and coded)
    if on_table:
        if not isinstance(log, Episodes):
            contexts = encode_batch("context", None, contexts)
            actions = encode_batch("action", None, actions)
        gated = _on_table(contexts, actions, rewards, completer, random_state)
    elif isinstance(log, Episodes):
        codes = (np.unique(ids, return_inverse=True)[1] for ids in (contexts, actions))
        gated = _on_features(StepBatch(*codes), None, rewards, models, random_state)
    else:
        steps = StepBatch.checked(contexts, actions)
        steps, known = _with_arrivals(steps, log if context_encoder is None else {})
        gated = _on_features(steps, known, rewards, models, random_state)
    if keep_revealed or (keep_revealed is None and not on_table):
        gated[shown] = rewards[shown]
    if isinstance(log, Episodes):
        return log.with_rewards(gated)
    old = np.asarray(log["rewards"])
    dtype = old.dtype if old.dtype.kind == "f" else np.float64
    return {**log, "rewards": gated.reshape(old.shape).astype(dtype)}


def _are_codes(samples: Array) -> bool:
    numeric = samples.dtype.kind in "biuf" and samples.size == len(samples)
    return numeric and bool((samples % 1 == 0).all())


def _on_table(
    contexts: Array,
    actions: Array,
    rewards: Floats,
    completer: RewardCompleter | None,
    random_state: Seed,
) -> Floats:
    model = (RewardCompleter() if completer is None else clone(completer)).set_params(
        calibration_size=0, **({} if random_state is None else {"random_state": random_state})
    )
    pairs, shown = pd.DataFrame({"context": contexts, "action": actions}), ~np.isnan(rewards)
    return model.fit(pairs[shown], rewards[shown]).predict_gated(pairs).rewards


@single_threaded()
def _on_features(
    steps: StepBatch,
    known: Bools | None,
    rewards: Floats,
    models: dict[str, Any],
    random_state: Seed,
) -> Floats:
    """Relabel with the next observations where they are `known`, and elsewhere without them."""
    rng, shown, gated = as_generator(random_state), ~np.isnan(rewards), np.empty(len(rewards))

    def fill(steps: StepBatch, fitted: Bools, wanted: Bools) -> None:
        if wanted.any():
            model, _, _ = FeatureModel.fit(steps[fitted], rewards[fitted], rng, **models)
            gated[wanted] = model.estimate(steps if wanted.all() else steps[wanted]).blended.rewards

    # The next observations are not worth losing half of the rewards for.
    if known is None or 2 * np.sum(shown & known) <= shown.sum():
        known = np.zeros_like(shown)
    fill(steps, shown & known, known)
    fill(replace(steps, following=None), shown, ~known)
    return gated


def _with_arrivals(steps: StepBatch, log: Mapping[str, Any]) -> tuple[StepBatch, Bools | None]:
    """Return the steps with what the log says of their outcomes, and where that is known."""
    flags = {}
    for key in {"terminals", "timeouts"} & log.keys():
        flags[key] = check_floats(key, log[key]).ravel() != 0
        check_shape(key, flags[key], (len(steps),), meaning="one per step")
    last = np.any([np.zeros(len(steps), dtype=bool), *flags.values()], axis=0)
    if "next_observations" in log:
        steps = StepBatch.checked(steps.observations, steps.actions, log["next_observations"])
        assert steps.following is not None
        # Some loaders put the next episode's first observation after the last step of this one.
        rows, known = np.flatnonzero(last[:-1]), np.ones(len(steps), dtype=bool)
        same = steps.following[rows] == steps.observations[rows + 1]
        known[rows] = ~same.all(axis=tuple(range(1, same.ndim)))
    elif flags:
        steps, known = replace(steps, following=np.roll(steps.observations, -1, axis=0)), ~last
        known[-1] = False
    else:
        return steps, None
    return replace(steps, ended=flags.get("terminals")), known


def _steps(log: Any) -> tuple[Array, Array, Floats]:
    if isinstance(log, Episodes):
        if log.rewards is None:
            raise ValueError("log has no rewards, so there is nothing to complete.")
        contexts, actions, _ = log.transitions()
        return log.context_ids[contexts], log.action_ids[actions], log.rewards
    if not isinstance(log, Mapping):
        raise TypeError(f"log must be Episodes or a dict of arrays, got {type(log).__name__}.")
    if missing := [key for key in KEYS if key not in log]:
        raise ValueError(f"log lacks {', '.join(missing)}; it needs {', '.join(KEYS)}.")
    contexts, actions = as_array(log["observations"]), as_array(log["actions"])
    rewards = check_floats("rewards", log["rewards"], allow_nan=True).ravel()
    if not len(contexts) == len(actions) == len(rewards):
        raise ValueError(
            f"log must have an observation, an action and a reward for each step, got "
            f"{len(contexts)}, {len(actions)} and {len(rewards)}."
        )
    return contexts, actions, rewards
