"""The Block MDP.

Each context x belongs to one latent state f(x). Under action a the next state is drawn from
p(. | f(x), a), and that state emits the next context y with probability q(y | f(y)):

    P(y | x, a) = p(f(y) | f(x), a) q(y | f(y))

So the n x n kernels are never needed: A S^2 + n numbers describe them.
"""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.arguments import (
    SUM_TOLERANCE,
    check_codes,
    check_distributions,
    check_probabilities,
    check_shape,
    divisors,
)
from bmdp_fast._support.seeds import Seed
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.labelled import Labelled
from bmdp_fast.models.simulation import simulate
from bmdp_fast.tables.ids import check_vocabulary, terminal_codes


class BlockMDP(Labelled):
    """An MDP whose contexts fall into a few latent states.

    Parameters
    ----------
    transitions : (A, S, S) array
        ``transitions[a, s, t]`` is p(t | s, a). An (S, S) array is a chain with one action.
    decoding : (n,) integer array
        The state of each context. Every state needs at least one.
    emissions : (n,) array, optional
        ``emissions[x]`` is q(x | decoding[x]), summing to one within each state. None is uniform.
    initial : (n,) array, optional
        The distribution of first contexts. None is uniform.
    terminal_contexts : collection of ids, optional
        Contexts that absorb and pay nothing. One that shares its state is given a new state,
        numbered last, and keeps its chance of being reached.
    context_ids, action_ids : sorted arrays of ids, optional
        They default to ``0, 1, ...``.

    All of these are kept as read-only attributes. Distributions that sum to within 1e-4 of one are
    renormalised, and others are refused.

    Examples
    --------
    >>> model = BlockMDP([[[0.9, 0.1], [0.2, 0.8]]], decoding=[0, 0, 1])
    >>> model.emissions
    array([0.5, 0.5, 1. ])
    >>> model.simulate(10, 5, random_state=0)
    Episodes(10 episodes, 40 transitions, 3 contexts, 1 actions)
    """

    transitions: Floats
    decoding: Ints
    emissions: Floats
    initial: Floats

    def __init__(
        self,
        transitions: ArrayLike,
        decoding: ArrayLike,
        emissions: ArrayLike | None = None,
        initial: ArrayLike | None = None,
        *,
        terminal_contexts: Any = None,
        context_ids: ArrayLike | None = None,
        action_ids: ArrayLike | None = None,
    ) -> None:
        kernel = check_probabilities("transitions", transitions)
        kernel = kernel[None] if kernel.ndim == 2 else kernel
        if kernel.ndim != 3 or kernel.shape[1] != kernel.shape[2] or not kernel.size:
            raise ValueError(
                f"transitions must have shape (actions, states, states), got {kernel.shape}."
            )
        kernel = check_distributions("transitions", kernel)
        states = check_codes("decoding", decoding, kernel.shape[1])
        check_shape("decoding", states, (states.size,), meaning="one state per context")
        weights = _check_emissions(emissions, states, kernel.shape[1])
        first = np.full(len(states), 1 / len(states)) if initial is None else initial
        first = check_probabilities("initial", first)
        check_shape("initial", first, states.shape, meaning="one per context")
        ids = check_vocabulary("context_ids", context_ids, len(states))
        terminal = terminal_codes(ids, terminal_contexts)
        for context in terminal:
            kernel = _absorb(kernel, states, weights, int(context))
        self._set(
            transitions=kernel,
            decoding=states,
            emissions=weights,
            initial=check_distributions("initial", first),
            terminal_contexts=ids[terminal],
            context_ids=ids,
            action_ids=check_vocabulary("action_ids", action_ids, len(kernel)),
        )

    @property
    def n_states(self) -> int:
        """The paper's S, terminal states included."""
        return self.transitions.shape[1]

    def simulate(
        self,
        n_episodes: int,
        episode_length: int,
        *,
        policy: ArrayLike | None = None,
        random_state: Seed = None,
        n_jobs: int | None = 1,
    ) -> Episodes:
        """Draw independent episodes, each restarting from `initial`.

        Parameters
        ----------
        n_episodes : int
        episode_length : int
            Contexts in an episode, the paper's H. One that reaches a terminal context ends there.
        policy : array, optional
            Action codes, [x] or [h, x], or probabilities, [x, a] or [h, x, a], with
            ``episode_length - 1`` values of h. None is uniform.
        random_state : int, Generator, RandomState or None
        n_jobs : int
            Threads. The episodes do not depend on it.
        """
        return simulate(self, n_episodes, episode_length, policy, random_state, n_jobs)

    def to_frame(self) -> pd.DataFrame:
        """Return a row per context: its id, state, emission and initial probability."""
        return pd.DataFrame(
            {
                "context": self.context_ids,
                "state": self.decoding,
                "emission": self.emissions,
                "initial": self.initial,
            }
        )

    def __repr__(self) -> str:
        return (
            f"BlockMDP({self.n_contexts} contexts, {self.n_states} states, "
            f"{self.n_actions} actions)"
        )


def _check_emissions(emissions: ArrayLike | None, decoding: Ints, n_states: int) -> Floats:
    sizes = np.bincount(decoding, minlength=n_states)
    if not sizes.all():
        raise ValueError(
            f"decoding gives no context to state {sizes.argmin()} of the {n_states} in "
            "transitions. Give it one, or remove it."
        )
    if emissions is None:
        return 1 / sizes[decoding]
    weights = check_probabilities("emissions", emissions)
    check_shape("emissions", weights, decoding.shape, meaning="one per context")
    totals = np.bincount(decoding, weights).astype(np.float64)
    if (off := np.abs(totals - 1) > SUM_TOLERANCE).any():
        raise ValueError(
            f"emissions must sum to one within each state, but those of state {off.argmax()} sum "
            f"to {totals[off.argmax()]:g}. Divide them by their sum."
        )
    return weights / divisors(totals)[decoding]


def _absorb(transitions: Floats, decoding: Ints, emissions: Floats, context: int) -> Floats:
    """Make a context absorbing, in a state of its own. Changes its arguments."""
    state = decoding[context]
    others = np.flatnonzero(decoding == state)
    others = others[others != context]
    if len(others):
        share, rest = emissions[context], emissions[others].sum()
        transitions = np.pad(transitions, ((0, 0), (0, 1), (0, 1)))
        transitions[:, :, -1] = share * transitions[:, :, state]
        transitions[:, :, state] *= rest
        emissions[others] = emissions[others] / rest if rest else 1 / len(others)
        decoding[context], emissions[context] = transitions.shape[1] - 1, 1
    transitions[:, decoding[context]] = np.arange(transitions.shape[1]) == decoding[context]
    return transitions
