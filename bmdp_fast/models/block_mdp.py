"""The Block MDP, and its simulation.

Each context x belongs to one latent state f(x). Under action a the next state is drawn from
p(. | f(x), a), and that state emits the next context y with probability q(y | f(y)):

    P(y | x, a) = p(f(y) | f(x), a) q(y | f(y))

So the n x n kernels are never needed: A S^2 + n numbers describe them. A simulated step takes
constant time, with one alias table for the next state and one for the context that it emits.
"""

from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bmdp_fast._kernels.simulation import AliasTable, fill_alias, simulate_block
from bmdp_fast._kernels.types import Bools, Floats, Ints
from bmdp_fast._support.arguments import (
    SUM_TOLERANCE,
    check_codes,
    check_distributions,
    check_integer,
    check_probabilities,
    check_shape,
    divisors,
)
from bmdp_fast._support.frozen import replaced
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast._support.threads import spans, thread_map
from bmdp_fast.data.episodes import Episodes, episodes_from_codes
from bmdp_fast.data.labelled import Labelled, terminals_of
from bmdp_fast.models.endings import check_endings
from bmdp_fast.models.policies import check_policy
from bmdp_fast.tables.ids import check_vocabulary, terminal_codes

STEPS_PER_CALL = 2**18  # Milliseconds of work, so that Ctrl-C and the other threads get a turn.
LOCKSTEP = 64  # Episodes that advance together, so that their cache misses overlap.
MAX_STEPS = 2**33  # 64 GiB of contexts and actions.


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
    endings : (n, A) or (n,) array, optional
        The chance that a decision ends the episode, wherever it leads. The transitions are then
        those of episodes that go on. The attribute is (n, A), or None if all are zero.
    terminal_contexts : collection of ids, optional
        Contexts that absorb and pay nothing. One that shares its state is given a new state,
        numbered last, and keeps its chance of being reached.
    context_ids, action_ids : sorted arrays of ids, optional
        They default to ``0, 1, ...``.

    Notes
    -----
    The parameters are kept as read-only attributes. Distributions that sum to within 1e-4 of one
    are renormalised, and others are refused.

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
    endings: Floats | None

    def __init__(
        self,
        transitions: ArrayLike,
        decoding: ArrayLike,
        emissions: ArrayLike | None = None,
        initial: ArrayLike | None = None,
        *,
        endings: ArrayLike | None = None,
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
        self._set(endings=check_endings(self, endings))

    @property
    def n_states(self) -> int:
        """The paper's S, terminal states included."""
        return self.transitions.shape[1]

    def without_endings(self) -> Self:
        """Return the model in which only the terminal contexts end an episode."""
        return replaced(self, endings=None)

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
            Contexts in an episode, the paper's H. One that terminates is shorter.
        policy : array, optional
            Action codes, [x] or [h, x], or probabilities, [x, a] or [h, x, a], with
            ``episode_length - 1`` values of h. None is uniform.
        random_state : int, Generator, RandomState or None
        n_jobs : int
            Threads. The episodes do not depend on it.
        """
        n_episodes = check_integer("n_episodes", n_episodes)
        n_steps = check_integer("episode_length", episode_length) - 1
        check_integer("n_episodes * episode_length", n_episodes * (n_steps + 1), at_most=MAX_STEPS)
        choices, chances = np.empty((0, 0), np.int32), np.empty((0, 0, 0))
        if policy is not None:
            checked = check_policy(policy, self, n_steps)
            choices, chances = (checked, chances) if checked.ndim == 2 else (choices, checked)
        rng = as_generator(random_state)
        seed = rng.integers(2**64, dtype=np.uint64)
        shared = *model_tables(self), self.decoding, self.n_actions, choices, chances, seed
        contexts = np.empty((n_episodes, n_steps + 1), np.int32)
        actions = np.empty((n_episodes, n_steps), np.int32)
        groups = spans(n_episodes, max(STEPS_PER_CALL // (n_steps + 1), LOCKSTEP))

        def fill(steps: tuple[int, int], group: tuple[int, int]) -> None:
            scratch = tuple(
                np.empty(LOCKSTEP, kind) for kind in (np.uint64, np.int64, np.int64, float)
            )
            simulate_block(*shared, group, steps, contexts, actions, scratch)  # type: ignore[arg-type]

        for steps in spans(n_steps, STEPS_PER_CALL // LOCKSTEP) or [(0, 0)]:
            thread_map(partial(fill, steps), groups, n_jobs)

        offsets = (n_steps + 1) * np.arange(n_episodes + 1)
        terminated = None
        if len(self.terminal_contexts) or self.endings is not None:
            moves, terminated = self._until_ended(contexts, actions, rng)
            contexts = contexts[np.column_stack([np.ones(n_episodes, dtype=bool), moves])]
            actions = actions[moves]
            offsets[1:] = np.cumsum(moves.sum(axis=1) + 1)
        return episodes_from_codes(
            contexts=contexts,
            offsets=offsets,
            context_ids=self.context_ids,
            actions=actions.ravel(),
            action_ids=self.action_ids,
            terminated=terminated,
            terminal_contexts=self.terminal_contexts,
        )

    def _until_ended(
        self, contexts: Ints, actions: Ints, rng: np.random.Generator
    ) -> tuple[Bools, Bools | None]:
        """Flag the steps of full-length episodes that take place, and those that `endings` end."""
        alive = np.ones(self.n_contexts, dtype=bool)
        alive[terminals_of(self)] = False
        moves = alive[contexts[:, :-1]]
        if self.endings is None:
            return moves, None
        ends = rng.random(actions.shape) < self.endings[contexts[:, :-1], actions]
        moves[:, 1:] &= ~np.logical_or.accumulate(ends[:, :-1], axis=1)
        return moves, np.any(ends, axis=1)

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


def estimated_block_mdp(
    transitions: Floats,
    decoding: Ints,
    emissions: Floats,
    initial: Floats,
    endings: Floats | None,
    log: Any,
) -> BlockMDP:
    """Return the model with these distributions, which need no checks, and the ids of `log`."""
    ids = {name: getattr(log, name) for name in ("terminal_contexts", "context_ids", "action_ids")}
    # Endings and terminal states are the constructor's to lay out, and an empty state to refuse.
    filled = np.bincount(decoding, minlength=transitions.shape[1]).all()
    if endings is not None or len(log.terminal_contexts) or not filled:
        return BlockMDP(transitions, decoding, emissions, initial, endings=endings, **ids)
    model = object.__new__(BlockMDP)
    model._set(transitions=np.ascontiguousarray(transitions), decoding=decoding.astype(np.int32))
    model._set(emissions=emissions, initial=initial, endings=None, **ids)
    return model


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


def alias_table(probabilities: Floats, outcomes: Ints, offsets: Ints) -> AliasTable:
    """Build the table of distributions laid end to end, the d-th from ``offsets[d]``."""
    thresholds = np.array(probabilities, dtype=np.float64)
    pairs = np.empty((len(thresholds), 2), np.int32)
    pairs[:, 0] = outcomes
    offsets = np.array(offsets, dtype=np.int64)
    fill_alias(offsets, thresholds, pairs, np.empty(len(thresholds), np.int64))
    return offsets, thresholds, pairs


def model_tables(model: BlockMDP) -> tuple[AliasTable, AliasTable, AliasTable]:
    """Return the tables of first contexts, next states (row a * S + s) and emissions (row s)."""
    n, n_states, n_rows = model.n_contexts, model.n_states, model.n_actions * model.n_states
    # NumPy sorts 16-bit integers by radix.
    order = np.argsort(model.decoding.astype(np.min_scalar_type(n_states)), kind="stable")
    bounds = np.concatenate([[0], np.cumsum(np.bincount(model.decoding))])
    states = np.tile(np.arange(n_states), n_rows)
    return (
        alias_table(model.initial, np.arange(n), np.array([0, n])),
        alias_table(model.transitions.ravel(), states, n_states * np.arange(n_rows + 1)),
        alias_table(model.emissions[order], order, bounds),
    )
