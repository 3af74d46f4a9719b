"""How far the count matrices lie from their expectations (Proposition 19)."""

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import ArrayLike
from scipy.sparse.linalg import aslinearoperator

from bmdp_fast._kernels.types import Floats
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.data.counts import TransitionCounts
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.trimming import trimmed_matrices
from bmdp_fast.linalg.svd import truncated_svd
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.occupancy import (
    chances,
    check_block_mdp,
    next_states,
    policy_stages,
    state_totals,
)


@single_threaded()
def count_concentration(
    model: BlockMDP,
    episodes: Episodes,
    *,
    policy: ArrayLike | None = None,
    max_trimmed: float = 0.1,
    random_state: Seed = None,
) -> pd.DataFrame:
    """Measure the spectral norm of each action's noise, with and without trimming.

    The noise is the count matrix less its expectation given the context one step earlier
    (appendix F.1). Proposition 19 says that once trimmed its norm is of order ``sqrt(T H / n A)``.
    It names no constant, so there is nothing to pass or fail.

    Parameters
    ----------
    model : BlockMDP
        Without terminal contexts.
    episodes : Episodes
        Drawn from `model`.
    policy : array, optional
        The policy that drew them: action codes [x] or probabilities [x, a]. None is uniform.
    max_trimmed : float
        The cap on trimming, as in the spectral decoder.
    random_state : int, Generator, RandomState or None
        For the singular value solver.

    Returns
    -------
    DataFrame
        A row per action, with the `untrimmed` and `trimmed` norms over ``sqrt(T H / n A)``.

    Examples
    --------
    >>> from bmdp_fast.models.generators import symmetric_mdp
    >>> model = symmetric_mdp(300, random_state=0)
    >>> table = count_concentration(model, model.simulate(500, 20, random_state=0), random_state=0)
    >>> table.untrimmed.round().tolist()
    [2.0, 2.0, 2.0]
    """
    check_block_mdp(model)
    if not isinstance(episodes, Episodes):
        raise TypeError(f"episodes must be Episodes, got {type(episodes).__name__}.")
    for name in ("context_ids", "action_ids"):
        if not np.array_equal(getattr(episodes, name), getattr(model, name)):
            raise ValueError(f"episodes must be drawn from model, but their {name} differ.")
    if len(model.terminal_contexts) or not episodes.n_transitions:
        raise ValueError("count_concentration needs some transitions, and no terminal contexts.")
    n, rng = model.n_contexts, as_generator(random_state)
    stage = policy_stages(policy, model, None)[0]
    departures = _departures(model, episodes, stage)[:, None] * chances(stage, model.n_actions)
    states = aslinearoperator(sp.csr_array((np.ones(n), (np.arange(n), model.decoding))))
    emitted = states.T @ aslinearoperator(sp.diags_array(model.emissions))
    counts = TransitionCounts.from_episodes(episodes)
    scale = np.sqrt(len(episodes.contexts) / (n * model.n_actions))
    table = pd.DataFrame({"action": model.action_ids})
    trimmed = trimmed_matrices(counts, max_trimmed=max_trimmed)
    for name, matrices in (("untrimmed", counts.matrices), ("trimmed", trimmed)):
        norms = []
        for matrix, weights, latent in zip(matrices, departures.T, model.transitions, strict=True):
            expected = aslinearoperator(sp.diags_array(weights)) @ states
            expected = expected @ aslinearoperator(latent) @ emitted
            noise = aslinearoperator(matrix.astype(np.float64)) - expected
            norms.append(truncated_svd(noise, 1, tol=1e-4, random_state=rng).values[0])
        table[name] = np.array(norms) / scale
    return table


def _departures(model: BlockMDP, episodes: Episodes, stage: Floats) -> Floats:
    """Sum, over the transitions, the distribution of their source given the context before it."""
    n_steps = episodes.lengths - 1
    steps = np.arange(len(episodes.contexts)) - np.repeat(episodes.offsets[:-1], n_steps + 1)
    # An episode's first two transitions take their plain expectation.
    before = (steps >= 1) & (steps < np.repeat(n_steps, n_steps + 1) - 1)
    earlier = np.sum(n_steps >= 2) * model.initial
    earlier += np.bincount(episodes.contexts[before], minlength=model.n_contexts)
    states = next_states(model, state_totals(model, earlier, stage))
    return np.sum(n_steps >= 1) * model.initial + states[model.decoding] * model.emissions
