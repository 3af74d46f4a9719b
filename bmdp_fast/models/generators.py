"""Block MDPs to experiment on, and the paper's corruption of a log."""

import numpy as np

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.arguments import check_integer, check_number
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast.data.episodes import Episodes, revised
from bmdp_fast.models.block_mdp import BlockMDP

__all__ = ["corrupt", "dirichlet_mdp", "regular_mdp", "symmetric_mdp"]


def symmetric_mdp(
    n_contexts: int = 100, *, eta: float = 4.0, random_state: Seed = None
) -> BlockMDP:
    """Return the instance of the decoding paper's section 7.

    It has two states. Action 0 keeps the state with odds `eta` to one, action 1 swaps it with the
    same odds, and action 2 tosses a coin, so nothing can be learned once the actions are pooled.
    `random_state` deals the `n_contexts` contexts to the states.

    Examples
    --------
    >>> symmetric_mdp().transitions[0]
    array([[0.8, 0.2],
           [0.2, 0.8]])
    """
    eta = check_number("eta", eta, 1)
    keep = np.array([[eta, 1], [1, eta]]) / (eta + 1)
    decoding = _even_states(n_contexts, 2, as_generator(random_state))
    return BlockMDP(np.stack([keep, keep[::-1], np.full((2, 2), 0.5)]), decoding)


def regular_mdp(
    n_contexts: int, n_states: int, n_actions: int, *, eta: float = 4.0, random_state: Seed = None
) -> BlockMDP:
    """Return a random instance that is eta-regular (the paper's Assumption 3).

    No ratio exceeds `eta`: of two entries in a row or a column of a transition matrix, of two
    emissions of a state, or of two states' sizes.

    Examples
    --------
    >>> p = regular_mdp(60, 3, 2, eta=2, random_state=0).transitions
    >>> bool((p.max(axis=1) <= 2 * p.min(axis=1)).all())
    True
    """
    eta = check_number("eta", eta, 1)
    rng = as_generator(random_state)
    decoding = _even_states(n_contexts, n_states, rng)
    sizes = np.bincount(decoding)
    if sizes.max() > eta * sizes.min():
        raise ValueError(
            f"{n_contexts} contexts cannot fill {n_states} states with sizes within eta={eta:g}. "
            "Make n_contexts a multiple of n_states."
        )
    exponents = rng.random((check_integer("n_actions", n_actions), n_states, n_states))
    # Normalising the rows can widen a column's ratios, so narrow the entries until it does not.
    while True:
        transitions = eta**exponents / (eta**exponents).sum(axis=2, keepdims=True)
        if (transitions.max(axis=1) <= eta * transitions.min(axis=1)).all():
            break
        exponents *= 0.95
    return BlockMDP(transitions, decoding, _within(eta ** rng.random(n_contexts), decoding))


def dirichlet_mdp(
    n_contexts: int,
    n_states: int,
    n_actions: int,
    *,
    concentration: float = 1.0,
    zipf: float = 0.0,
    random_state: Seed = None,
) -> BlockMDP:
    """Return an instance with Dirichlet transition rows and, on request, heavy-tailed emissions.

    A smaller `concentration` makes the states more distinct. Emissions are proportional to
    ``rank ** -zipf``, for a random ranking of the contexts.

    Examples
    --------
    >>> dirichlet_mdp(1000, 8, 4, zipf=0.8, random_state=0)
    BlockMDP(1000 contexts, 8 states, 4 actions)
    """
    concentration = check_number("concentration", concentration, 0, ends="()")
    zipf = check_number("zipf", zipf, 0, 20)
    rng = as_generator(random_state)
    decoding = _even_states(n_contexts, n_states, rng)
    shape = check_integer("n_actions", n_actions), n_states
    transitions = rng.dirichlet(np.full(n_states, concentration), size=shape)
    ranks = rng.permutation(np.arange(1.0, n_contexts + 1))
    return BlockMDP(transitions, decoding, _within(ranks**-zipf, decoding))


def corrupt(
    episodes: Episodes,
    model: BlockMDP,
    *,
    episode_rate: float,
    context_rate: float,
    action_rate: float,
    random_state: Seed = None,
) -> Episodes:
    """Corrupt a log simulated from `model`, as in the decoding paper's appendix M.2.

    A share `episode_rate` of the episodes is chosen. Each of those chooses a share `context_rate`
    of the context ids and `action_rate` of the action ids, rounding to whole numbers. Every
    occurrence of a chosen context becomes a random context of another state, and every occurrence
    of a chosen action another action. The result declares no terminal contexts.

    Examples
    --------
    >>> model = symmetric_mdp(random_state=0)
    >>> log = model.simulate(10, 20, random_state=0)
    >>> spoiled = corrupt(log, model, episode_rate=0.3, context_rate=1, action_rate=0)
    >>> float(np.mean(spoiled.contexts != log.contexts))
    0.3
    """
    n_spoiled = round(check_number("episode_rate", episode_rate, 0, 1) * len(episodes))
    n_contexts = round(check_number("context_rate", context_rate, 0, 1) * model.n_contexts)
    n_actions = round(check_number("action_rate", action_rate, 0, 1) * model.n_actions)
    for name in ("context_ids", "action_ids"):
        if not np.array_equal(getattr(episodes, name), getattr(model, name)):
            raise ValueError(f"episodes and model must have the same {name}.")
    if (n_contexts and model.n_states == 1) or (n_actions and model.n_actions == 1):
        raise ValueError(
            "Corrupting contexts needs two states, and corrupting actions two actions."
        )
    rng = as_generator(random_state)
    by_state = np.argsort(model.decoding, kind="stable")
    sizes = np.bincount(model.decoding)
    ends = np.cumsum(sizes)
    contexts, actions = episodes.contexts.copy(), episodes.transitions()[1].copy()
    for episode in rng.choice(len(episodes), n_spoiled, replace=False):
        start, stop = episodes.offsets[episode : episode + 2]
        rows = start + _chosen(contexts[start:stop], model.n_contexts, n_contexts, rng)
        states = model.decoding[contexts[rows]]
        outside = ends[states] + rng.integers(model.n_contexts - sizes[states])
        contexts[rows] = by_state[outside % model.n_contexts]
        start, stop = start - episode, stop - episode - 1
        rows = start + _chosen(actions[start:stop], model.n_actions, n_actions, rng)
        shifts = rng.integers(1, max(model.n_actions, 2), len(rows))
        actions[rows] = (actions[rows] + shifts) % model.n_actions
    return revised(
        episodes,
        contexts=contexts,
        actions=None if episodes.actions is None else actions,
        terminated=None,
        terminal_contexts=None,
    )


def _chosen(codes: Ints, size: int, count: int, rng: np.random.Generator) -> Ints:
    """Return the positions of the codes that fall in a random subset of `count` out of `size`."""
    present, inverse = np.unique(codes, return_inverse=True)
    return np.flatnonzero((rng.choice(size, len(present), replace=False) < count)[inverse])


def _even_states(n_contexts: int, n_states: int, rng: np.random.Generator) -> Ints:
    n_states = check_integer("n_states", n_states)
    n_contexts = check_integer("n_contexts", n_contexts, at_least=n_states)
    return rng.permutation(np.arange(n_contexts) % n_states)


def _within(weights: Floats, decoding: Ints) -> Floats:
    return weights / np.bincount(decoding, weights)[decoding]
