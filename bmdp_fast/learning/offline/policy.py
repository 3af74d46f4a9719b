"""From a log to a policy: decode the states, complete the rewards, plan, and check the plan."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from bmdp_fast._support.arguments import check_choice, check_integer, check_number
from bmdp_fast._support.seeds import Seed, as_generator, draw_seed
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.data.copies import fingerprint
from bmdp_fast.data.episodes import Episodes, endings_of, ends_anywhere
from bmdp_fast.data.splitting import split_pieces
from bmdp_fast.data.steps import steps_of
from bmdp_fast.data.trajectories import Trajectories
from bmdp_fast.decoding.decoder import LatentStateDecoder, fit_states
from bmdp_fast.encoding.temporal import TemporalEncoder, describe_encoder
from bmdp_fast.evaluation.checked_plans import plan
from bmdp_fast.evaluation.estimates import check_log, with_endings, with_few_terminals
from bmdp_fast.evaluation.judge import Judge
from bmdp_fast.evaluation.policies import from_stages
from bmdp_fast.learning.offline import summaries
from bmdp_fast.learning.offline.fitting import Fitter, block_model, reward_tables
from bmdp_fast.learning.offline.learned import LearnedPolicy, with_encoder
from bmdp_fast.models.dynamics import dynamics_of
from bmdp_fast.models.smoothed_mdp import pooled_counts, smooth
from bmdp_fast.models.smoothing import Weights
from bmdp_fast.planning.bellman import returns
from bmdp_fast.planning.fits import Task
from bmdp_fast.planning.objective import check_available, log_criterion
from bmdp_fast.planning.pessimism import Caution, cautious_plan
from bmdp_fast.planning.plans import (
    Assessment,
    Plan,
    idles,
    make_plan,
    with_assessment,
    with_source,
)
from bmdp_fast.planning.rewards import fit_rewards
from bmdp_fast.planning.support import Support

STANDARD_ERRORS = 2.0  # A smaller promise is within the noise.
BOLDER = (0.5, 0.25, 0.125)  # Shares of the pessimism, for a plan that it keeps from any goal.
MATERIAL = 0.5  # Of the promised gain. A bolder plan that adds less is not worth a check.
BLOCKS_ALONE = Weights(np.inf, np.inf, np.inf, 1.0)

Decode = Callable[[Episodes], LatentStateDecoder]


@single_threaded()
def learn_policy(
    episodes: Episodes | Trajectories | pd.DataFrame,
    *,
    encoder: TemporalEncoder | None = None,
    n_states: int | str = "auto",
    model: str = "auto",
    horizon: int | None = None,
    discount: float | None = None,
    available: Any = None,
    pessimism: float = 1.0,
    min_count: int = 1,
    penalty: float = 0.0,
    test_size: float = 0.2,
    progress: bool = False,
    random_state: Seed = None,
    n_jobs: int | None = 1,
) -> LearnedPolicy:
    """Learn a policy from logged episodes, in which only some rewards need be revealed.

    The states are decoded, the rewards are completed with the states as features, and the policy
    is the best one in a `SmoothedMDP`, with each action marked down by how little is known of it.
    Where the log shows no gain, the policy keeps to the actions that are usual in each context.

    Parameters
    ----------
    episodes : Episodes, Trajectories or DataFrame
        With actions and rewards. A NaN reward was not revealed.
    encoder : TemporalEncoder, optional
        Turns `Trajectories` into contexts, and is kept in the result. A copy is fitted, unless it
        is fitted already.
    n_states : int or "auto"
    model : {"auto", "block"}
        "block" plans in the decoded blocks alone, with no pessimism, whether or not they hold.
    horizon, discount : optional
        As in `plan`. With neither, the discount is 0.999 if episodes end for good, and otherwise
        one that looks as far ahead as the mean episode is long.
    available : boolean array or DataFrame, optional
        Whether each action may be taken in each context.
    pessimism : float
        The posterior deviations by which each action's value is lowered.
    min_count, penalty
        As in `plan`. By default an action is barred where nothing stands behind it.
    test_size : float in [0, 1)
        The share of the episodes in each fold that checks the promise. The policy is learned from
        all of them, except that "block" keeps one fold back. 0 checks nothing.
    progress : bool
    random_state : int, Generator, RandomState or None
    n_jobs : int
        Threads. The result does not depend on it.

    Returns
    -------
    LearnedPolicy

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> model = bf.generators.symmetric_mdp(100, random_state=0)
    >>> log = model.simulate(500, 21, random_state=0)
    >>> log = log.with_rewards(model.decoding[log.transitions()[0]])  # State 1 pays.
    >>> result = learn_policy(log, random_state=0)
    >>> bool((result.plan.policy == 1 - model.decoding).all()), result.plan.doubts
    (True, [])
    """
    check_choice("model", model, ("auto", "block"))
    caution = Caution(
        check_number("pessimism", pessimism, 0),
        check_integer("min_count", min_count, at_least=0),
        check_number("penalty", penalty, 0),
    )
    test_size = check_number("test_size", test_size, 0, 1, ends="[)")
    learn = _learn_smoothed if model == "auto" else _learn_in_blocks
    rng = as_generator(random_state)
    if isinstance(episodes, Trajectories):
        encoder = _fitted_encoder(encoder, episodes, available, progress, rng)
        log = check_log(encoder.encode(episodes), "episodes")
    elif encoder is not None:
        raise TypeError(f"encoder needs Trajectories, got {type(episodes).__name__}.")
    else:
        log = check_log(episodes, "episodes")
    source = fingerprint(log if encoder is None else episodes)
    log, dead_ends = with_endings(log) if encoder is None else (log, "")
    task = Task(*log_criterion(log, horizon, discount), check_available(log, available))

    def decode(episodes: Episodes) -> LatentStateDecoder:
        seed = draw_seed(rng)
        # Where every episode is one step, there are no dynamics to find states in.
        asked = 1 if n_states == "auto" and endings_of(log).all() else n_states
        decoder = LatentStateDecoder(asked, random_state=seed, progress=progress, n_jobs=n_jobs)
        findings = fit_states(decoder, episodes)
        # Too few or unsettled states do no harm to a model that only backs off to them.
        if model == "block" or asked != "auto" or not decoder.has_structure_:
            for finding in findings:
                warnings.warn(finding, stacklevel=2)
        return decoder

    learned = learn(log, decode, task, caution, test_size, rng)
    changes: dict[str, Any] = {"summary": f"{learned.summary}\n{dead_ends}".rstrip()}
    learned = LearnedPolicy(
        **(vars(learned) | changes | {"plan": with_source(learned.plan, source)})
    )
    if encoder is None:
        return learned
    return with_encoder(learned, encoder, describe_encoder(encoder))


def _fitted_encoder(
    encoder: TemporalEncoder | None,
    log: Trajectories,
    available: Any,
    progress: bool,
    rng: np.random.Generator,
) -> TemporalEncoder:
    if not isinstance(encoder, TemporalEncoder | None):
        raise TypeError(f"encoder must be a TemporalEncoder, got {type(encoder).__name__}.")
    if encoder is not None and hasattr(encoder, "centers_"):
        return encoder
    if log.rewards is None or log.actions is None:
        raise ValueError("The trajectories need actions and rewards to learn a policy from.")
    if available is not None:
        raise ValueError("available is by context, so it needs an encoder that is fitted already.")
    encoder = TemporalEncoder(progress=progress) if encoder is None else clone(encoder)
    if encoder.random_state is None:
        encoder.set_params(random_state=draw_seed(rng))
    return encoder.fit(log)


def _learn_smoothed(
    log: Episodes,
    decode: Decode,
    task: Task,
    caution: Caution,
    test_size: float,
    rng: np.random.Generator,
) -> LearnedPolicy:
    """Plan on the whole log, and value the plan by repeating all that without each fold."""
    log = with_few_terminals(log)
    decoder = decode(log)
    judge = Judge(log, task.horizon, task.discount, rng, test_size=test_size, decoder=decoder)
    steps = judge.decisions.steps
    fitter = Fitter(log, steps, decoder, task, draw_seed(rng))
    whole = fitter.whole
    support, logged = (
        Support(pooled_counts(whole.model).tries.astype(np.int64), whole.support.astype(np.int64)),
        returns(whole.dynamics, whole.objective, whole.behaviour[None])[0],
    )

    def unchecked(caution: Caution) -> Plan:
        optimum = cautious_plan(whole, caution)
        return make_plan(whole.dynamics, whole.objective, optimum, support, charged=True)

    def check(found: Plan, caution: Caution) -> Assessment | None:
        fits = (fitter.without(judge.decisions.step_folds == k) for k in range(judge.n_folds))
        policies = [from_stages(np.atleast_2d(cautious_plan(fit, caution).policy)) for fit in fits]
        final = from_stages(np.atleast_2d(found.policy))
        return judge.assess(policies, final=final) if policies else None

    found, asked, note = unchecked(caution), caution, ""
    # Charged at each step of a long way to a goal, caution can make it seem best to stay put.
    for part in BOLDER if idles(found) and asked.pessimism else ():
        other = unchecked(bolder := asked._replace(pessimism=asked.pessimism * part))
        if other.value > max(logged, found.value) and not idles(other):
            found, caution = other, bolder
            break
    verdict = check(found, caution)
    if verdict is not None and verdict.gain_interval[0] <= 0:
        # Or it can give up most of the gain. Only the check can tell whether that gain is real.
        other = unchecked(bolder := caution._replace(pessimism=caution.pessimism / 4))
        if other.value - found.value > MATERIAL * abs(found.value - logged):
            second = check(other, bolder)
            if second is not None and second.gain_interval[0] > 0:
                found, verdict = other, second
    if verdict is not None and verdict.gain_interval[0] <= 0:
        usual = asked._replace(usual_only=True)
        near = unchecked(usual)
        within_noise = found.value - min(near.value, logged) < STANDARD_ERRORS * verdict.error
        if verdict.gain_interval[1] < 0 or within_noise:
            note = (
                "\nThe log cannot show a gain from unusual actions, so the policy stays near the "
                "logged behaviour."
            )
            if not np.array_equal(near.policy, found.policy):
                found, verdict = near, check(near, usual)
    if verdict is not None:
        found = with_assessment(found, verdict)
    summary = summaries.smoothed(log, steps, decoder, whole.model, fitter.tables) + note
    rewards = whole.objective.rewards()
    return LearnedPolicy(found, block_model(decoder, log), rewards, summary, whole.model)


def _learn_in_blocks(
    log: Episodes,
    decode: Decode,
    task: Task,
    caution: Caution,
    test_size: float,
    rng: np.random.Generator,
) -> LearnedPolicy:
    """Plan in the blocks of some episodes, and check the plan on the others."""
    train, test = _hold_out(log, test_size, rng)
    decoder, steps = decode(train), steps_of(train)
    blocks, tables = block_model(decoder, log), reward_tables(decoder, draw_seed(rng))
    smoothed = None
    if ends_anywhere(log):  # A BlockMDP can end only in terminal contexts.
        table = steps.table(log.n_contexts, log.n_actions)
        smoothed = smooth(
            log, table, blocks.decoding, blocks.initial, BLOCKS_ALONE, np.full(1, np.inf)
        )
    model = smoothed or blocks
    shape = log.n_contexts, log.n_actions
    rewards = fit_rewards(steps, shape, tables).expected(dynamics_of(model))
    found = plan(
        model,
        rewards,
        **task._asdict(),
        counts=decoder.counts_,
        min_count=caution.min_count,
        penalty=caution.penalty,
        held_out=test,
    )
    summary = summaries.blocks(log, test, steps, decoder, tables)
    return LearnedPolicy(found, blocks, rewards, summary, smoothed)


def _hold_out(
    log: Episodes, test_size: float, rng: np.random.Generator
) -> tuple[Episodes, Episodes | None]:
    """Hold nothing out of a log so small that a side would be useless."""
    if not test_size:
        return log, None
    train, test = split_pieces(log, test_size, rng)
    deciding = ~np.isin(test.context_ids, test.terminal_contexts)[test.transitions()[0]]
    useful = deciding.any() and train.rewards is not None and not np.isnan(train.rewards).all()
    return (train, test) if useful else (log, None)
