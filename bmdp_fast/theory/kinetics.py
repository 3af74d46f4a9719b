"""How the chain of latent states moves: passage times, timescales, and whether it is Markov.

Time is counted in steps of the log. For a decoded model, pass the decoder's ``model_``.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import ArrayLike
from scipy.sparse.csgraph import dijkstra

from bmdp_fast._kernels.types import Bools, Floats, Ints
from bmdp_fast._support.arguments import check_codes, check_integer
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.steps import tally
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.occupancy import check_block_mdp, policy_stages, state_chain, state_totals
from bmdp_fast.tables.ids import lookup, preview
from bmdp_fast.theory.behaviour import terminal_states

ROUNDING = 1e-13  # Eigenvalues within this of 0, or of the unit circle, are taken to be there.


def _chain(model: BlockMDP, policy: ArrayLike | None) -> Floats:
    stage = policy_stages(policy, check_block_mdp(model), None)[0]
    return state_chain(model, state_totals(model, model.emissions, stage))


@single_threaded()
def mean_first_passage_times(
    model: BlockMDP, policy: ArrayLike | None = None, *, targets: ArrayLike | None = None
) -> Floats:
    """Return the expected number of steps from each state until another is first reached.

    Episodes go on for ever here, unless they reach a terminal context. For the chance of getting
    somewhere before a logged episode ends, and the steps that it takes, use the decoder's `reach`.

    Parameters
    ----------
    model : BlockMDP
    policy : array, optional
        Action codes [x] or probabilities [x, a]. None is uniform.
    targets : states, optional
        Wait for any one of these. By default each state is the target in turn.

    Returns
    -------
    (S, S) array [state, target], or (S,) array if `targets` are given
        Zero from a target itself, and infinite where the chain may never get there.

    Examples
    --------
    >>> mean_first_passage_times(BlockMDP([[0.9, 0.1], [0.25, 0.75]], [0, 0, 1]))
    array([[ 0., 10.],
           [ 4.,  0.]])
    """
    chain, states = _chain(model, policy), np.arange(model.n_states)
    if targets is None:
        return np.column_stack([_passage_times(chain, states == target) for target in states])
    chosen = check_codes("targets", np.atleast_1d(targets), model.n_states)
    if not chosen.size:
        raise ValueError("targets is empty. Name at least one state.")
    return _passage_times(chain, np.isin(states, chosen))


def _passage_times(chain: Floats, targets: Bools) -> Floats:
    backward = sp.csr_array((chain * ~targets[:, None]).T > 0)

    def can_reach(goals: Bools) -> Bools:
        if not goals.any():
            return goals
        return np.isfinite(dijkstra(backward, indices=np.flatnonzero(goals), min_only=True))

    # Arrival is certain unless some path leads to a state that cannot reach the targets.
    certain = np.flatnonzero(~can_reach(~can_reach(targets)) & ~targets)
    # The chance of leaving is a sum, since one minus that of staying would cancel.
    moves = chain - np.diag(chain.diagonal())
    system = (np.diag(moves.sum(axis=1)) - moves)[np.ix_(certain, certain)]
    times = np.where(targets, 0, np.inf)
    times[certain] = np.linalg.solve(system, np.ones(len(certain)))
    return times


@single_threaded()
def implied_timescales(model: BlockMDP, policy: ArrayLike | None = None, *, lag: int = 1) -> Floats:
    """Return the time in which each mode of the chain of states decays by e, the slowest first.

    They are ``-lag / log|eigenvalue|``, for every eigenvalue but the first. A mode that never
    decays, in a chain that cycles or has several closed parts, gets infinity.

    Parameters
    ----------
    model : BlockMDP
    policy : array, optional
        Action codes [x] or probabilities [x, a]. None is uniform.
    lag : int
        The number of frames that one step stands for, if the log was read with a lag.

    Examples
    --------
    >>> implied_timescales(BlockMDP([[0.9, 0.1], [0.1, 0.9]], [0, 1])).round(3)
    array([4.481])
    """
    lag = check_integer("lag", lag)
    sizes = np.sort(np.abs(np.linalg.eigvals(_chain(model, policy))))[-2::-1]
    times = -lag / np.log(np.clip(sizes, ROUNDING, 1 - ROUNDING))
    return np.select([sizes <= ROUNDING, sizes >= 1 - ROUNDING], [0, np.inf], times)


@single_threaded()
def chapman_kolmogorov(
    model: BlockMDP, episodes: Episodes, lags: Iterable[int] = (1, 2, 4, 8)
) -> pd.DataFrame:
    """Compare the states that a log reaches after several steps with those that a model predicts.

    If the states are Markov, k steps follow the k-th power of their chain. That chain takes each
    state's actions as often as the log does. Steps with an unknown context or action are left out.

    Parameters
    ----------
    model : BlockMDP
    episodes : Episodes
        One that ends in a terminal context stays there, for as long as the others show that it
        would have been watched. Steps after any other termination count on neither side.
    lags : integers
        The numbers of steps.

    Returns
    -------
    DataFrame
        A row per `lag`, `state` and `next_state`, with the `predicted` and `observed` chances, the
        `count` of starts, and a rough `standard_error` of the observed chance, which takes
        overlapping windows as one. States with no start are left out.

    Examples
    --------
    >>> model = BlockMDP([[0.9, 0.1], [0.2, 0.8]], [0, 0, 1])
    >>> table = chapman_kolmogorov(model, model.simulate(200, 50, random_state=0))
    >>> bool((abs(table.observed - table.predicted) < 3 * table.standard_error).all())
    True
    """
    size = check_block_mdp(model).n_states
    if not isinstance(episodes, Episodes):
        raise TypeError(
            f"episodes must be Episodes, got {type(episodes).__name__}. Counts of single steps "
            "do not show where a log is several steps later."
        )
    if not isinstance(lags, Iterable) or not (lags := [check_integer("lags", k) for k in lags]):
        raise ValueError(f"lags must list at least one number of steps, got {lags!r}.")
    codes = lookup(model.context_ids, "context_ids", episodes.context_ids)
    decoding = np.where(codes >= 0, model.decoding[codes], -1).astype(np.int64)
    chain, states = _logged_chain(model, episodes, decoding), decoding[episodes.contexts]

    lengths, rows = episodes.lengths, np.arange(len(states))
    ends = np.repeat(episodes.offsets[1:], lengths) - 1
    absorbed = np.isin(states[ends], terminal_states(model))
    times = rows - np.repeat(episodes.offsets[:-1], lengths)
    watched = _watched(lengths, absorbed[episodes.offsets[:-1]] | episodes.terminated)
    # The chance that a visit to each state is not the one at which its episode terminates.
    stopped = (rows == ends) & episodes.terminated.repeat(lengths) & ~absorbed
    known = (states >= 0) & ((rows < ends) | stopped) & (times > 0)
    stops = np.bincount(states[known], stopped[known], size)
    going = 1 - stops / np.maximum(np.bincount(states[known], minlength=size), 1)
    tables = []
    for lag in lags:
        later, beyond = states[np.minimum(rows + lag, ends)], rows + lag > ends
        weights = np.where(beyond, absorbed, 1.0)
        stayed = np.flatnonzero(beyond & absorbed)
        until = np.minimum(times[stayed] + lag, len(watched) - 1)
        weights[stayed] = watched[until] / watched[times[ends[stayed]]]
        used = (weights > 0) & (rows < ends) & (states >= 0) & (later >= 0)
        if not used.any():
            raise ValueError(f"lags has {lag}, but no episode has known contexts that far apart.")
        seen = tally(states[used], later[used], weights[used], (size, size))
        starts = np.flatnonzero(seen.any(axis=1))
        counts = np.repeat(seen[starts].sum(axis=1), size)
        paths = (chain @ np.linalg.matrix_power(going[:, None] * chain, lag - 1))[starts]
        predicted = (paths / paths.sum(axis=1, keepdims=True)).ravel().clip(0, 1)
        columns = {
            "lag": lag,
            "state": np.repeat(starts, size),
            "next_state": np.tile(np.arange(size), len(starts)),
            "predicted": predicted,
            "observed": seen[starts].ravel() / counts,
            "count": np.ceil(counts).astype(np.int64),
            "standard_error": np.sqrt(predicted * (1 - predicted) * lag / counts),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def _watched(lengths: Ints, ended: Bools) -> Floats:
    """Return the chance that an episode is not cut off before each step, by Kaplan and Meier."""
    cuts = np.bincount(lengths[~ended] - 1, minlength=lengths.max())
    longer = len(lengths) - np.cumsum(np.bincount(lengths - 1))
    return np.append(1, np.cumprod(1 - cuts / np.maximum(cuts + longer, 1)))


def _logged_chain(model: BlockMDP, episodes: Episodes, decoding: Ints) -> Floats:
    """Return the chain of states under the log's own shares of the actions in each state."""
    contexts, actions, _ = episodes.transitions()
    states = decoding[contexts]
    actions = lookup(model.action_ids, "action_ids", episodes.action_ids)[actions]
    known = (states >= 0) & (actions >= 0)
    if not known.any():
        raise ValueError(
            f"episodes has no step from the model's contexts, {preview(model.context_ids)}, by "
            f"one of its actions. Its contexts are {preview(episodes.context_ids)}."
        )
    shape = model.n_states, model.n_actions
    taken = np.bincount(states[known] * shape[1] + actions[known], minlength=shape[0] * shape[1])
    taken = taken.reshape(shape)
    taken[~taken.any(axis=1)] = 1
    return state_chain(model, taken / taken.sum(axis=1, keepdims=True))
