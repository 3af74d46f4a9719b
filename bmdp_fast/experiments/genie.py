"""The reference that decoders are measured against."""

import numpy as np

from bmdp_fast._kernels.types import Ints
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.models.block_mdp import BlockMDP


def genie_labels(model: BlockMDP, episodes: Episodes, rng: np.random.Generator) -> Ints:
    """Label each context by its transitions, knowing p and every other context's true state.

    The genie does not use how often a context is reached, so where that differs between states a
    decoder can do a little better. Ties are broken at random.
    """
    sources, actions, targets = episodes.transitions()
    before, after = model.decoding[sources], model.decoding[targets]
    forward = np.log(model.transitions + 1e-300)
    departures = np.bincount(actions * model.n_states + before, minlength=forward[..., 0].size)
    arrivals = departures @ model.transitions.reshape(-1, model.n_states)
    backward = forward - np.log(arrivals + 1e-300)
    scores = 1e-9 * rng.random((model.n_states, model.n_contexts))
    for state, row in enumerate(scores):
        row += np.bincount(sources, forward[actions, state, after], model.n_contexts)
        row += np.bincount(targets, backward[actions, before, state], model.n_contexts)
    return scores.argmax(axis=0)
