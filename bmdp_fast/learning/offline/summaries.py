"""The lines of a learned policy's report on the log, the states, the model and the rewards."""

import numpy as np

from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.labelled import terminals_of
from bmdp_fast.data.steps import Steps, tally
from bmdp_fast.decoding.decoder import LatentStateDecoder
from bmdp_fast.decoding.description import describe_fit
from bmdp_fast.learning.offline.fitting import RewardTables
from bmdp_fast.models.smoothed_mdp import SmoothedMDP, pooled_counts


def smoothed(
    log: Episodes,
    steps: Steps,
    decoder: LatentStateDecoder,
    model: SmoothedMDP,
    tables: RewardTables,
) -> str:
    """Describe a fit of the smoothed model to a whole log."""
    tries, (alpha, beta, *_) = pooled_counts(model).tries, model.weights
    delta = model.deltas[model.decoding, None]
    others = tries.sum(axis=1, keepdims=True) - tries
    borrowed = 1 / ((1 + tries / alpha) * (1 + others / beta) * (1 + tries / delta))
    return (
        f"{_log(log)}.\n{describe_fit(decoder)}\n"
        f"Model: a logged step is predicted {np.average(borrowed, weights=tries):.0%} from its "
        f"state, and otherwise from its own context.\n{_rewards(log, steps, tables)}"
    )


def blocks(
    log: Episodes,
    test: Episodes | None,
    steps: Steps,
    decoder: LatentStateDecoder,
    tables: RewardTables,
) -> str:
    """Describe a fit of the blocks alone to part of a log."""
    kept = "none" if test is None else f"{test.n_transitions:,}"
    return f"{_log(log)}, {kept} held out.\n{describe_fit(decoder)}\n{_rewards(log, steps, tables)}"


def _log(log: Episodes) -> str:
    return f"Log: {len(log):,} episodes and {log.n_transitions:,} transitions"


def _rewards(log: Episodes, steps: Steps, tables: RewardTables) -> str:
    shown = ~np.isnan(steps.rewards)
    shape = log.n_contexts, log.n_actions
    seen = tally(steps.sources[shown], steps.actions[shown], None, shape) > 0
    share = np.delete(seen, terminals_of(log), axis=0).mean()
    text = f"Rewards: {np.count_nonzero(shown):,} revealed, on {share:.0%} of the cells. "
    if not tables.done:
        equal = np.ptp(steps.rewards[shown]) == 0
        return text + ("All are equal." if equal else "They depend only on how an episode ends.")
    first = tables.done[0]
    return text + (
        f"Their spread about the fit is {first.noise:.2g}.\n"
        f"Completion: rank {first.rank} beside "
        f"the states. {first.abstained:.0%} of the cells rely on their own rewards instead."
    )
