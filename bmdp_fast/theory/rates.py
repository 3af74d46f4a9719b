"""The rate function, and the lower bound of Theorem 1.

Move context x from its state i to a rival j, with emission c q(x). `I(x)` is the least
information that tells the two models apart, over j and c, scaled so that a log holds
``I(x) * T H / n`` nats of it. It has two parts: how x is reached, and where x leads.

The minimum over c is explicit as q(x) tends to zero. Contexts of probability below 1e-4 take that
limit and its first correction, at a cost of O(S) each; the few others are solved by Newton's
method, with the occupancy of the altered model.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from bmdp_fast._kernels.rates import exact_rates, series_rates
from bmdp_fast._kernels.types import Floats
from bmdp_fast._support.arguments import check_integer
from bmdp_fast._support.threads import single_threaded, spans, thread_map
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.theory.behaviour import Behaviour, arrival_table, exit_divergences
from bmdp_fast.theory.structure import regularity

WORK_PER_CALL = 2**23  # Operations in one kernel call: few enough for Ctrl-C to get a turn.


@single_threaded()
def rate_function(
    model: BlockMDP,
    *,
    episode_length: int,
    policy: ArrayLike | None = None,
    n_jobs: int | None = 1,
) -> Floats:
    """Return I(x) for every context: equations 28 to 30 of the decoding paper.

    Parameters
    ----------
    model : BlockMDP
    episode_length : int
        Contexts in an episode, the paper's H.
    policy : array, optional
        The behaviour policy, as in `BlockMDP.simulate`. None is uniform.
    n_jobs : int
        Threads.

    Returns
    -------
    (n_contexts,) array
        Zero for a context that cannot be told from another state's, or is never emitted. Infinite
        for one that is alone in its state, or whose every rival state makes a transition that its
        own never does.

    Examples
    --------
    >>> model = BlockMDP([[[2 / 3, 1 / 3], [1 / 3, 2 / 3]], np.full((2, 2), 0.5)], [0, 1] * 5)
    >>> rate_function(model, episode_length=10)[:2].round(5)
    array([0.21942, 0.21942])
    """
    behaviour = Behaviour(model, policy, episode_length)
    into, exits = arrival_table(model.transitions), exit_divergences(model.transitions)
    moments = _moments(behaviour, into, exits)
    states, emissions, initial = model.decoding, model.emissions, model.initial
    rates = np.empty(model.n_contexts)

    def screen(span: tuple[int, int]) -> None:
        part = slice(*span)
        series_rates(moments, states[part], emissions[part], initial[part], rates[part])

    thread_map(screen, spans(model.n_contexts, WORK_PER_CALL // (8 * model.n_states) + 1), n_jobs)
    # Taking a state's only context away leaves no model.
    rates[model.emissions >= 1 - 1e-12] = np.inf
    rates[model.emissions == 0] = 0

    heavy, shared = np.flatnonzero(np.isnan(rates)), behaviour.shared
    firsts = copies = np.arange(len(heavy))
    if shared:  # Contexts that differ in nothing are solved once.
        keys = np.column_stack([states[heavy], emissions[heavy], initial[heavy]])
        _, firsts, copies = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    distinct = heavy[firsts]
    solved = np.empty(len(distinct))
    # In each step, a chain forgets at least the mass that all its rows have in common.
    forgetting = behaviour.chains.min(axis=1).sum(axis=1).min()
    memory = 0.0 if shared else 1 / max(float(forgetting), 1 / behaviour.n_steps)
    tables = np.array(model.transitions), into, exits, moments
    flow = behaviour.opening, behaviour.second, behaviour.policies, behaviour.chains

    def solve(span: tuple[int, int]) -> None:
        chosen = distinct[slice(*span)]
        own = states[chosen], emissions[chosen], initial[chosen], behaviour.own(chosen)
        work = np.empty(model.n_states), np.empty((2, model.n_states)), np.empty(into.shape[1])
        exact_rates(tables, flow, own, behaviour.n_steps, memory, work, solved[slice(*span)])

    cost = into.size * min(behaviour.n_steps, 1000)
    thread_map(solve, spans(len(distinct), WORK_PER_CALL // cost + 1), n_jobs)
    rates[heavy] = solved[copies]
    return np.where(rates < 1e-14, 0, rates) * (model.n_contexts * model.emissions)


def _moments(behaviour: Behaviour, into: Floats, exits: Floats) -> Floats:
    """Return the sums that `series_rates` reads."""
    n_states, n_actions = behaviour.opening.shape
    shares = (behaviour.opening + behaviour.later(behaviour.second)).ravel() / behaviour.n_steps
    # The occupancy of an episode that starts in each state.
    starts = behaviour.later(behaviour.chains[0])
    starts[np.arange(n_states), np.arange(n_states)] += behaviour.policies[0]
    starts = starts.reshape(n_states, -1) / behaviour.n_steps
    logs = np.log(np.where(into > 0, into, 1))
    rivals = np.arange(n_states)
    moments = np.empty((n_states, n_states, 7, 2))
    for state, ours in enumerate(into):
        cost = into * (logs - logs[state])
        cost[(into > 0) & (ours == 0)] = np.inf
        cost.reshape(n_states, n_states, n_actions)[rivals, rivals] += exits[state]
        impossible = np.isinf(cost)
        cost[impossible] = 0
        terms = into, ours, cost, into**2, ours**2, into * ours, impossible
        shift = starts - starts[state]
        for which, term in enumerate(terms):
            moments[state, :, which, 0] = term @ shares
            moments[state, :, which, 1] = (term * shift).sum(axis=1)
    return moments


def model_rate(
    model: BlockMDP, n_episodes: int, *, episode_length: int, policy: ArrayLike | None = None
) -> float:
    """Return the model's rate I(Phi), as Theorem 1 defines it.

    It is ``-n / (T H)`` times the logarithm of `error_lower_bound`, and tends to the least I(x) as
    the number of episodes T grows. It is infinite if `regularity` is. `policy` and `episode_length`
    are as in `rate_function`.

    Examples
    --------
    >>> model = BlockMDP([[[2 / 3, 1 / 3], [1 / 3, 2 / 3]], np.full((2, 2), 0.5)], [0, 1] * 5)
    >>> round(model_rate(model, 10**6, episode_length=10), 4)
    0.2194
    """
    n_episodes = check_integer("n_episodes", n_episodes)
    rates = rate_function(model, episode_length=episode_length, policy=policy)
    visits = n_episodes * episode_length / model.n_contexts
    constant = 2 * regularity(model) * model.n_states * model.n_contexts
    return float(np.log(constant) - logsumexp(-visits * rates)) / visits


def error_lower_bound(
    model: BlockMDP, n_episodes: int, *, episode_length: int, policy: ArrayLike | None = None
) -> float:
    """Return Theorem 1's lower bound on the share of contexts that a decoder mislabels.

    It is the mean of ``exp(-I(x) T H / n) / (2 eta S)``. The theorem is asymptotic, so this is no
    guarantee at finite n, and real errors are usually far larger: see `expected_error`. `policy`
    and `episode_length` are as in `rate_function`.

    Examples
    --------
    >>> model = BlockMDP([[[2 / 3, 1 / 3], [1 / 3, 2 / 3]], np.full((2, 2), 0.5)], [0, 1] * 5)
    >>> round(error_lower_bound(model, 10, episode_length=10), 4)
    0.0139
    """
    rate = model_rate(model, n_episodes, episode_length=episode_length, policy=policy)
    return float(np.exp(-rate * n_episodes * episode_length / model.n_contexts))
