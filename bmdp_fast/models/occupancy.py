"""Where a policy spends an episode: equation 29 of the decoding paper, context by context."""

from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from bmdp_fast._kernels.types import Array, Floats
from bmdp_fast._support.arguments import check_integer
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.data.labelled import terminals_of
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.endings import endings_error
from bmdp_fast.models.policies import check_policy


def check_block_mdp(model: Any, *, endings: bool = False) -> BlockMDP:
    """Return `model` if it has latent states. It may have `endings` only if that is said."""
    if not isinstance(model, BlockMDP):
        raise TypeError(
            f"model must be a BlockMDP, such as a decoder's model_, got {type(model).__name__}."
        )
    if model.endings is not None and not endings:
        raise endings_error()
    return model


def policy_stages(policy: Any, model: Any, horizon: int | None) -> Array:
    """Return what `check_policy` does, with None standing for the uniform policy."""
    if policy is None:
        return np.broadcast_to(1 / model.n_actions, (1, model.n_contexts, model.n_actions))
    return check_policy(policy, model, horizon)


def chances(stage: Array, n_actions: int) -> Floats:
    """Return one step of a checked policy as probabilities [x, a]."""
    return stage if stage.ndim == 2 else (stage[:, None] == np.arange(n_actions)).astype(float)


def state_totals(model: BlockMDP, weights: Floats, stage: Array) -> Array:
    """Sum ``weights[x]`` times the chance of action a in x over each state's contexts, [s, a]."""
    shape = model.n_states, model.n_actions
    if stage.ndim == 1:
        cells = model.decoding.astype(np.int64) * shape[1] + stage
        return np.bincount(cells, weights, shape[0] * shape[1]).reshape(shape)
    if not stage.strides[0]:
        return np.outer(np.bincount(model.decoding, weights), stage[0])
    n = model.n_contexts
    return sp.csc_array((weights, model.decoding, np.arange(n + 1)), shape=(shape[0], n)) @ stage


def going_totals(model: BlockMDP, weights: Floats, stage: Array) -> Array:
    """Return the part of `state_totals` after which the model's `endings` let the episode go on."""
    if model.endings is not None:
        stage = chances(stage, model.n_actions) * (1 - model.endings)
    return state_totals(model, weights, stage)


def state_chain(model: BlockMDP, state_policy: Floats) -> Floats:
    """Return the S x S chain of the states under a policy [s, a]."""
    return np.einsum("sa,ast->st", state_policy, model.transitions)


def next_states(model: BlockMDP, cells: Floats) -> Floats:
    """Return the mass of each state one step after the masses `cells` [..., s, a]."""
    return np.tensordot(cells, model.transitions, axes=((-1, -2), (0, 1)))


def power_sum(chain: Floats, count: int) -> Floats:
    """Return ``I + chain + ... + chain^(count - 1)``, by doubling."""
    total, power = np.zeros_like(chain), np.eye(len(chain))
    for bit in bin(count)[2:]:
        total, power = total + power @ total, power @ power
        if bit == "1":
            total, power = total + power, power @ chain
    return total


def expected_visits(model: BlockMDP, stages: Array, n_steps: int) -> Floats:
    """Return the expected number of decisions [x, a] in an episode of `n_steps`."""
    states = next_states(model, going_totals(model, model.initial, stages[0]))
    if len(stages) == 1:
        chain = state_chain(model, going_totals(model, model.emissions, stages[0]))
        later = (states @ power_sum(chain, n_steps - 1))[model.decoding] * model.emissions
        visits = (model.initial + later)[:, None] * chances(stages[0], model.n_actions)
    else:
        visits = model.initial[:, None] * chances(stages[0], model.n_actions)
        for stage in stages[1:]:
            present = states[model.decoding] * model.emissions
            visits += present[:, None] * chances(stage, model.n_actions)
            states = next_states(model, going_totals(model, present, stage))
    visits[terminals_of(model)] = 0
    return visits


@single_threaded()
def occupancy(model: BlockMDP, policy: ArrayLike | None = None, *, episode_length: int) -> Floats:
    """Return the expected share of a log's decisions that falls on each context and action.

    Parameters
    ----------
    model : BlockMDP
    policy : array, optional
        As in `BlockMDP.simulate`. None is uniform.
    episode_length : int
        Contexts in an episode, so one more than its decisions.

    Returns
    -------
    (n_contexts, n_actions) array
        It sums to one. No decision is taken in a terminal context.

    Examples
    --------
    >>> model = BlockMDP([[0, 1], [0, 1]], decoding=[0, 1], initial=[1, 0])
    >>> occupancy(model, episode_length=5).ravel()
    array([0.25, 0.75])
    """
    check_block_mdp(model, endings=True)
    n_steps = check_integer("episode_length", episode_length, at_least=2) - 1
    stages = policy_stages(policy, model, n_steps)
    visits = expected_visits(model, stages, n_steps)
    if not visits.any():
        raise ValueError("model starts every episode in a terminal context. Change its initial.")
    return visits / visits.sum()
