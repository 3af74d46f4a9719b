"""From a log of ids to a policy: decode the states, complete the rewards, plan, and choose."""

import warnings
from itertools import islice
from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Ints
from bmdp_fast._support.seeds import draw_seed
from bmdp_fast.data.episodes import Episodes, endings_of, ends_anywhere
from bmdp_fast.data.splitting import split_pieces
from bmdp_fast.data.steps import steps_of
from bmdp_fast.decoding.core import fit_states
from bmdp_fast.decoding.decoder import LatentStateDecoder
from bmdp_fast.evaluation.checked_plans import plan
from bmdp_fast.evaluation.decisions import Policy
from bmdp_fast.evaluation.estimates import with_few_terminals
from bmdp_fast.evaluation.judge import Judge
from bmdp_fast.evaluation.policies import from_stages
from bmdp_fast.learning.offline import summaries
from bmdp_fast.learning.offline.choice import Candidate, choose
from bmdp_fast.learning.offline.fitting import Fitter, block_model, reward_tables
from bmdp_fast.learning.offline.learned import LearnedPolicy
from bmdp_fast.models.dynamics import dynamics_of
from bmdp_fast.models.smoothed_mdp import pooled_counts, smooth
from bmdp_fast.models.smoothing import Weights
from bmdp_fast.planning.fits import Task
from bmdp_fast.planning.pessimism import Caution, cautious_plan
from bmdp_fast.planning.plans import (
    Plan,
    idles,
    make_plan,
    with_assessment,
)
from bmdp_fast.planning.rewards import fit_rewards
from bmdp_fast.planning.support import Support

# Shares of the pessimism. It is charged at each step of a long way to a goal, so in full it can
# give up most of the gain, or make it seem best to stay put.
PLANS = {"cautious plan": 1.0, "bold plan": 1 / 4, "boldest plan": 1 / 16}
USUAL = "plan on usual actions"
BLOCKS_ALONE = Weights(np.inf, np.inf, np.inf, 1.0)


class Settings(NamedTuple):
    """The arguments of `learn_policy` that say how to learn, and whether the decoder may warn."""

    n_states: int | str
    model: str
    caution: Caution
    test_size: float
    progress: bool
    n_jobs: int | None
    warns: bool = True


def learn_on_ids(
    log: Episodes, task: Task, settings: Settings, rng: np.random.Generator
) -> LearnedPolicy:
    """Learn a policy from a log that has been checked."""
    learn = _learn_smoothed if settings.model == "auto" else _learn_in_blocks
    return learn(log, task, settings, rng)


def _decode(log: Episodes, settings: Settings, rng: np.random.Generator) -> LatentStateDecoder:
    # Where every episode is one step, there are no dynamics to find states in.
    asked = 1 if settings.n_states == "auto" and endings_of(log).all() else settings.n_states
    decoder = LatentStateDecoder(
        asked, random_state=draw_seed(rng), progress=settings.progress, n_jobs=settings.n_jobs
    )
    findings = fit_states(decoder, log)
    # Too few or unsettled states do no harm to a model that only backs off to them.
    matter = settings.model == "block" or asked != "auto" or not decoder.has_structure_
    for finding in findings if matter and settings.warns else []:
        warnings.warn(finding, stacklevel=2)
    return decoder


def _learn_smoothed(
    log: Episodes, task: Task, settings: Settings, rng: np.random.Generator
) -> LearnedPolicy:
    """Plan on the whole log with more and less caution, and again without each fold."""
    log = with_few_terminals(log)
    decoder, asked = _decode(log, settings, rng), settings.caution
    judge = Judge(log, *task[:2], rng, test_size=settings.test_size, decoder=decoder)
    steps = judge.decisions.steps
    fitter = Fitter(log, steps, decoder, task, draw_seed(rng))
    whole = fitter.whole
    support = Support(
        pooled_counts(whole.model).tries.astype(np.int64), whole.support.astype(np.int64)
    )

    def planned(caution: Caution) -> Plan:
        optimum = cautious_plan(whole, caution)
        return make_plan(whole.dynamics, whole.objective, optimum, support, charged=True)

    cautions = {name: asked._replace(pessimism=asked.pessimism * s) for name, s in PLANS.items()}
    # The candidates are the two most cautious plans that end their episodes, if any do.
    ending = ((name, p) for name, caution in cautions.items() if not idles(p := planned(caution)))
    plans = dict(islice(ending, 2 if judge.n_folds else 1)) or {next(iter(PLANS)): planned(asked)}
    name, choice = next(iter(plans)), None
    if judge.n_folds:
        cautions[USUAL] = asked._replace(usual_only=True)
        plans = _distinct({USUAL: planned(cautions[USUAL])} | plans)
        folds: dict[str, list[Policy]] = {method: [] for method in plans}
        for fold in range(judge.n_folds):
            fit = fitter.without(judge.decisions.step_folds == fold)
            for method, own in folds.items():
                own.append(_as_policy(cautious_plan(fit, cautions[method]).policy))
        entries = [Candidate(m, _as_policy(p.policy), folds[m]) for m, p in plans.items()]
        name = (choice := choose(judge, entries)).name
    summary = summaries.smoothed(log, steps, decoder, whole.model, fitter.tables)
    return LearnedPolicy(
        plans[name] if choice is None else with_assessment(plans[name], choice.assessment),
        f"{summary}\n{summaries.chosen(name, choice)}",
        model=block_model(decoder, log),
        rewards=whole.objective.rewards(),
        smoothed=whole.model,
        method=name,
        candidates=None if choice is None else choice.table,
    )


def _as_policy(choices: Ints) -> Policy:
    return from_stages(np.atleast_2d(choices))


def _distinct(plans: dict[str, Plan]) -> dict[str, Plan]:
    """Keep the first of any plans that have the same policy."""
    firsts: dict[bytes, str] = {}
    for name, each in plans.items():
        firsts.setdefault(each.policy.tobytes(), name)
    return {name: plans[name] for name in firsts.values()}


def _learn_in_blocks(
    log: Episodes, task: Task, settings: Settings, rng: np.random.Generator
) -> LearnedPolicy:
    """Plan in the blocks of some episodes, and check the plan on the others."""
    train, test = _hold_out(log, settings.test_size, rng)
    decoder, steps = _decode(train, settings, rng), steps_of(train)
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
        min_count=settings.caution.min_count,
        penalty=settings.caution.penalty,
        held_out=test,
    )
    summary = summaries.blocks(log, test, steps, decoder, tables)
    return LearnedPolicy(
        found,
        summary,
        model=blocks,
        rewards=rewards,
        smoothed=smoothed,
        method="plan in the blocks",
    )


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
