"""The lines of a learned policy's report on the log, the models and the choice."""

import numpy as np

from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.labelled import terminals_of
from bmdp_fast.data.steps import Steps, tally
from bmdp_fast.data.trajectories import Trajectories
from bmdp_fast.decoding.decoder import LatentStateDecoder
from bmdp_fast.decoding.description import describe_fit
from bmdp_fast.encoding.temporal import TemporalEncoder, describe_codes
from bmdp_fast.learning.offline.actions import Quantities
from bmdp_fast.learning.offline.actor import Actor
from bmdp_fast.learning.offline.choice import Choice
from bmdp_fast.learning.offline.fitting import RewardTables
from bmdp_fast.models.smoothed_mdp import SmoothedMDP, pooled_counts
from bmdp_fast.planning.plans import describe_estimate
from bmdp_fast.tables.ids import preview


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
        f"Transitions: {np.average(borrowed, weights=tries):.0%} of a context's estimate is pooled "
        f"from its state, and the rest is its own.\n{_rewards(log, steps, tables)}"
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


def features(
    log: Trajectories, encoder: TemporalEncoder, actor: Actor, name: str, choice: Choice | None
) -> str:
    """Describe a log of features, how its actions were read, and the choice."""
    lines = [f"{_log(log)}."]
    if isinstance(actor.actions, Quantities):
        lines.append(
            "Actions: a quantity. The policy takes the amount that is usual at an observation, or "
            f"one of {len(actor.actions.offsets) - 1} offsets from it."
        )
    if blank := _blank_columns(log):
        lines.append(f"Columns that never vary, and so are not used: {blank}.")
    if actor.plan is not None and actor.plan.encoder is encoder:
        lines.append(describe_codes(encoder))
    elif actor.values is not None and encoder.has_structure_:
        size = encoder.centers_.shape[1]
        lines.append(f"Encoder: {size} learned features are added to the columns.")
    return "\n".join([*lines, chosen(name, choice)])


def _blank_columns(log: Trajectories) -> str:
    if log.schema is None:
        return ""
    table = log.observations
    alike = ((table == table[0]) | (np.isnan(table) & np.isnan(table[0]))).all(axis=0)
    return preview(np.array(log.schema.names, object)[alike]) if alike.any() else ""


def chosen(name: str, choice: Choice | None) -> str:
    """Name the policy that was chosen, and give each candidate's gain."""
    if choice is None:
        return f"Policy: {name}."
    lines = [f"Policy: {name}. Each candidate's held-out gain over the logged behaviour:"]
    for each in choice.table.itertuples():
        gain = describe_estimate(each.gain, (each.low, each.high))
        lines.append(f"  {each.method:25}{gain}")
    if name == choice.table.method[0] and len(choice.table) > 1:
        lines.append(
            "No other candidate is clearly better, so the policy stays near the logged behaviour."
        )
    return "\n".join(lines)


def _log(log: Episodes | Trajectories) -> str:
    return f"Log: {len(log):,} episodes and {log.n_transitions:,} transitions"


def _rewards(log: Episodes, steps: Steps, tables: RewardTables) -> str:
    shown = ~np.isnan(steps.rewards)
    shape = log.n_contexts, log.n_actions
    seen = tally(steps.sources[shown], steps.actions[shown], None, shape) > 0
    share = np.delete(seen, terminals_of(log), axis=0).mean()
    text = f"Rewards: {np.count_nonzero(shown):,}, for {share:.0%} of the context-action pairs. "
    if not tables.done:
        equal = np.ptp(steps.rewards[shown]) == 0
        return text + ("All are equal." if equal else "They depend only on how an episode ends.")
    first = tables.done[0]
    return text + (
        f"The residual deviation is {first.noise:.2g}.\n"
        f"Reward model: the states plus rank {first.rank}. For {first.abstained:.0%} of the pairs "
        "it adds little to their own rewards."
    )
