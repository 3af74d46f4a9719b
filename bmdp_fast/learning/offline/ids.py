"""From a log of ids to a policy: decode the states, complete the rewards, plan, and choose."""

import warnings
from functools import cache
from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Bools, Ints
from bmdp_fast._support.seeds import draw_seed
from bmdp_fast._support.threads import thread_map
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
from bmdp_fast.learning.offline.learned import LearnedPolicy, fallback
from bmdp_fast.models.dynamics import dynamics_of
from bmdp_fast.models.smoothed_mdp import pooled_counts, smooth
from bmdp_fast.models.smoothing import Weights
from bmdp_fast.planning.bellman import PATIENCE
from bmdp_fast.planning.fits import Fit, Task
from bmdp_fast.planning.pessimism import Caution, cautious_plan
from bmdp_fast.planning.plans import Plan, idles, make_plan, with_assessment
from bmdp_fast.planning.rewards import fit_rewards
from bmdp_fast.planning.support import Support

# Shares of the pessimism. It is charged at each step of a long way to a goal, so in full it can
# give up most of the gain, or make it seem best to stay put.
PLANS = {"cautious plan": 1.0, "bold plan": 1 / 4, "boldest plan": 1 / 16}
USUAL = "plan on usual actions"
LATE = 10  # Times the steps that the discount looks ahead. An ending then counts for nothing.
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
    size, n_jobs = settings.test_size, settings.n_jobs
    judge = Judge(log, *task[:2], rng, test_size=size, decoder=decoder, n_jobs=n_jobs)
    steps, fitter = judge.decisions.steps, Fitter(judge, decoder, task, draw_seed(rng))
    whole = fitter.whole
    support = Support(
        pooled_counts(whole.model).tries.astype(np.int64), whole.support.astype(np.int64)
    )

    cautions = {name: asked._replace(pessimism=asked.pessimism * s) for name, s in PLANS.items()}
    cautions[USUAL] = asked._replace(usual_only=True)

    @cache
    def planned(name: str) -> Plan:
        optimum = cautious_plan(whole, cautions[name])
        return make_plan(whole.dynamics, whole.objective, optimum, support, charged=True)

    # The most cautious plan competes with the next, unless it dawdles where a bolder one gains.
    names, start = list(PLANS), 0
    if _dawdles(first := planned(names[0])):
        bolder = enumerate(map(planned, names))
        start = next((k for k, p in bolder if p.value > first.value and not _dawdles(p)), 0)
    plans = {name: planned(name) for name in names[start : start + 1 + bool(judge.n_folds)]}
    name, choice = next(iter(plans)), None
    if judge.n_folds:
        plans = _distinct({USUAL: planned(USUAL)} | plans)
        # A log that lists contexts which it never shows has listed all that `act` will meet.
        meets_new = not _unseen(whole).any()

        def replanned(fold: int) -> dict[str, Policy]:
            fit, policies = fitter.without(fold), {}
            for method, like in plans.items():
                stages = np.atleast_2d(cautious_plan(fit, cautions[method], like.policy).policy)
                policies[method] = from_stages(_with_fallback(fit, stages) if meets_new else stages)
            return policies

        folds = thread_map(replanned, range(judge.n_folds), n_jobs)
        entries = [
            Candidate(method, from_stages(np.atleast_2d(each.policy)), [f[method] for f in folds])
            for method, each in plans.items()
        ]
        name = (choice := choose(judge, entries, n_jobs, on_ids=True)).name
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


def _dawdles(found: Plan) -> bool:
    """Tell whether episodes that should end do so only long after the discount has hidden that."""
    # An episode that does end adds its length over `PATIENCE` to the endless share.
    return idles(found) or (
        found.discount < 1 and idles(found, LATE / (1 - found.discount) / PATIENCE)
    )


def _unseen(fit: Fit) -> Bools:
    """Flag the contexts, other than terminal ones, that a fit's steps neither leave nor reach."""
    pooled = pooled_counts(fit.model)
    unseen = (pooled.visits == 0) & (pooled.arrivals[:-1] < 1)
    unseen[fit.dynamics.terminal] = False
    return unseen


def _with_fallback(fit: Fit, stages: Ints) -> Ints:
    """Act in the contexts that a fit has not seen as `LearnedPolicy.act` does in unknown ones."""
    unseen, available = _unseen(fit), fit.objective.at()[1]
    allowed = None if available is None else available[unseen]
    planned, stages = ~unseen, stages.copy()
    planned[fit.dynamics.terminal] = False
    for stage in stages:
        stage[unseen] = fallback(stage[planned], fit.model.n_actions, allowed)
    return stages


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
