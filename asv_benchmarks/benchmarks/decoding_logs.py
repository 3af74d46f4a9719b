"""Logs that are harder to decode than a clean Block MDP's."""

import numpy as np

import bmdp_fast as bf


def real_like(n_contexts: int, n_actions: int, seed: int = 0) -> tuple[bf.Episodes, np.ndarray]:
    """Return 200 transitions per context that no few states explain, and their kernels [a, x, y].

    Contexts are points in space, of very unequal popularity. An action drifts one way, the next
    context is one nearby, and three steps in ten stay put. Some actions are far commoner.
    """
    rng = np.random.default_rng(seed)
    points, drifts = rng.normal(size=(n_contexts, 3)), rng.normal(0, 0.4, (n_actions, 1, 1, 3))
    squares = np.square(points[:, None] + drifts - points).sum(axis=3)
    kernels = np.exp(-squares / 0.5) * (1.0 + np.arange(n_contexts)) ** -0.7 + 1e-12
    kernels = 0.7 * kernels / kernels.sum(axis=2, keepdims=True) + 0.3 * np.eye(n_contexts)
    usage = 1 / (1.0 + np.arange(n_actions))
    actions = rng.choice(n_actions, (10 * n_contexts, 20), p=usage / usage.sum())
    contexts, totals = [rng.integers(n_contexts, size=len(actions))], kernels.cumsum(axis=2)
    for column in actions.T:
        contexts.append((totals[column, contexts[-1]] > rng.random((len(column), 1))).argmax(1))
    log = bf.Episodes.from_arrays(np.column_stack(contexts), actions, n_contexts=n_contexts)
    return log, kernels


def blocks(
    n_contexts: int, n_states: int = 8, concentration: float = 0.5, zipf: float = 0.0
) -> tuple[bf.Episodes, np.ndarray]:
    """Return 40 transitions per context by four actions, and the true states."""
    model = bf.generators.dirichlet_mdp(
        n_contexts, n_states, 4, concentration=concentration, zipf=zipf, random_state=0
    )
    return model.simulate(2 * n_contexts, 21, random_state=0), model.decoding


def near_threshold(n_contexts: int) -> bf.Episodes:
    """Return four transitions per context of the paper's instance."""
    model = bf.generators.symmetric_mdp(n_contexts, random_state=0)
    return model.simulate(n_contexts // 25, 101, random_state=0)


def mostly_unique(n_steps: int) -> bf.Episodes:
    """Return independent draws, nine in ten of which are an id that is seen only once."""
    rng, shape = np.random.default_rng(0), (n_steps // 20, 21)
    common, rare = rng.integers(50, size=shape), rng.integers(2**62, size=shape)
    contexts = np.where(rng.random(shape) < 0.1, common, rare)
    return bf.Episodes.from_arrays(contexts, rng.integers(3, size=(shape[0], 20)))
