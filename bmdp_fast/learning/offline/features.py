"""From features to a policy: learn the candidates with and without each fold, and choose."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from bmdp_fast._kernels.types import Array, Bools, Ints
from bmdp_fast._support.progress import progress_bar
from bmdp_fast._support.seeds import draw_seed
from bmdp_fast._support.threads import thread_map
from bmdp_fast.data.episodes import endings_of
from bmdp_fast.data.trajectories import Trajectories, as_given, steps_only, with_contexts
from bmdp_fast.encoding.temporal import MIN_TRANSITIONS, TemporalEncoder, fit_encoder
from bmdp_fast.encoding.tuples import MAX_COLUMNS, distinct_rows, rows_recur
from bmdp_fast.evaluation.decisions import Policy
from bmdp_fast.evaluation.judge import Judge
from bmdp_fast.learning.offline import candidates, summaries
from bmdp_fast.learning.offline.actions import Quantities, settle_actions
from bmdp_fast.learning.offline.actor import Actor, Encoder, Markdown
from bmdp_fast.learning.offline.availability import Mask, as_mask, ask
from bmdp_fast.learning.offline.candidates import CODES, FLOOR, REWARDED, TUPLES, VALUES, Sample
from bmdp_fast.learning.offline.choice import Candidate, choose
from bmdp_fast.learning.offline.experience import acting_rows, sample_of, take_steps
from bmdp_fast.learning.offline.ids import Settings, learn_on_ids
from bmdp_fast.learning.offline.learned import LearnedPolicy, revised_policy
from bmdp_fast.planning.fits import Task
from bmdp_fast.planning.plans import MAX_ROUNDING_LOSS, plan_without_contexts, with_assessment

# Folds share a refit on a longer log, whose policy depends less on which steps it has.
REFITTED_STEPS, MIN_REFITS = 6000, 3
MEASURED = 0.75  # The share of the columns that must vary continuously for kernels to be tried.


class _Lesson(NamedTuple):
    """The candidates that some steps give, by name. One that is a plan has it in `planned`."""

    actors: dict[str, Actor]
    sample: Sample
    promise: float
    planned: LearnedPolicy | None


class _Learner:
    """Learns the same kinds of candidate from any of a log's steps."""

    def __init__(
        self,
        given: Trajectories,
        encoder: TemporalEncoder | None,
        criterion: tuple[int | None, float],
        available: Any,
        settings: Settings,
        rng: np.random.Generator,
    ) -> None:
        self.criterion, self.settings = criterion, settings
        self.log, self.levels = settle_actions(given, rng)
        self.shape = () if given.actions is None else given.actions.shape[1:]
        self.everything = np.ones(given.n_transitions, bool)
        self.tuples = encoder is None and rows_recur(self.log)
        self.shared = encoder is not None
        self.encoder = encoder if encoder is not None else self._default_encoder(rng)
        self.function = available if callable(available) else None
        self.mask: Mask | None = None
        if available is not None and self.levels is None:
            raise ValueError("available needs discrete actions, but these are a quantity.")
        if available is not None and self.function is None:
            assert encoder is not None
            self.mask = as_mask(available, with_contexts(given, encoder(given), encoder.n_codes_))
        # Codes that round a continuum make a plan that is sure of itself, and wrong.
        hidden_states = self.encoder.has_structure_ and (
            self.encoder.features != "linear" and self.encoder.rounding_loss_ <= MAX_ROUNDING_LOSS
        )
        self.plan_name = TUPLES if self.tuples else CODES if self.shared or hidden_states else None

    def _default_encoder(self, rng: np.random.Generator) -> TemporalEncoder:
        """Fit kernels to measurements. Trees make more of counts, flags and categories."""
        sample = sample_of(self.log, self.everything, rng)
        table = sample.observations[:1000]
        measured = (
            table.ndim > 2
            or table.shape[1] > MAX_COLUMNS
            or (np.mean((table % 1 > 0).any(axis=0) & ~np.isnan(table).any(axis=0)) >= MEASURED)
        )
        features = "auto" if measured and not self.tuples else "linear"
        encoder = TemporalEncoder(features=features, random_state=draw_seed(rng))
        fit_encoder(encoder, sample)
        return encoder

    def allowed(self, rows: Array) -> Bools | None:
        """Return the choices that are open. A row with none, such as a last one, has them all."""
        if self.mask is not None:
            return self.mask(self.encoder(rows))
        if self.function is None or self.levels is None:
            return None
        flags = ask(self.function, as_given(self.log, rows), self.levels)
        return flags | ~flags.any(axis=1, keepdims=True)

    def learn(self, wanted: Bools, rng: np.random.Generator) -> _Lesson:
        """Learn every candidate from the `wanted` steps alone."""
        log, encoder = sample_of(self.log, wanted, rng), self.encoder
        if not (self.shared or wanted.all() or log.n_transitions < MIN_TRANSITIONS):
            # The embedding has seen rewards, so it must not have seen those that judge it.
            encoder = clone(encoder).set_params(n_codes="auto" if self.plan_name == CODES else 1)
            if self.encoder.features_ == "linear":
                encoder.set_params(features="linear")
            fit_encoder(encoder, log)
        sample = candidates.clone_behaviour(
            log, encoder, self.levels, self._markdown(wanted), self.criterion, rng
        )
        if isinstance(amounts := sample.floor.actions, Quantities):
            amounts = amounts._replace(bounds=amounts.bounds.reshape(2, *self.shape))
            sample = sample._replace(floor=sample.floor._replace(actions=amounts))
        valued, promise = candidates.with_values(sample, self.criterion, self.allowed)
        actors, planned = {FLOOR: sample.floor, VALUES: valued}, None
        if endings_of(steps_only(self.log)).all():
            actors[REWARDED] = candidates.with_rewarded_actions(sample)
        if self.plan_name is not None:
            steps = take_steps(self.log, np.flatnonzero(wanted))
            # A row that these steps lack gets no code, and so falls to the floor as in `act`.
            codes = distinct_rows(steps) if self.tuples else encoder
            planned = self._plan(steps, codes, sample.floor, rng)
            actors[self.plan_name] = candidates.with_plan(sample.floor, codes, planned.plan.policy)
        return _Lesson(actors, sample, promise, planned)

    def _markdown(self, wanted: Bools) -> Markdown:
        pessimism, min_count, penalty, _ = self.settings.caution
        counts = np.zeros(0, np.intp)
        if self.levels is not None and self.log.actions is not None:
            counts = np.bincount(self.log.actions[wanted], minlength=len(self.levels))
        return Markdown(pessimism, 0.0, penalty, counts < min_count, 0)

    def _plan(
        self, log: Trajectories, codes: Encoder, floor: Actor, rng: np.random.Generator
    ) -> LearnedPolicy:
        coded, available = candidates.coded_log(log, codes, floor), None
        if (flags := self.allowed(log.observations)) is not None:
            available = np.zeros((coded.n_contexts, coded.n_actions), bool)
            np.logical_or.at(available, coded.contexts, flags)
            available |= ~available.any(axis=1, keepdims=True)
        settings = self.settings._replace(test_size=0.0, progress=False, n_jobs=1, warns=False)
        if self.tuples and settings.n_states == "auto":
            settings = settings._replace(n_states=1)  # Where rows are alike, fitted values win.
        return learn_on_ids(coded, Task(*self.criterion, available), settings, rng)

    def policy(self, actor: Actor) -> Policy:
        """Return an actor as the judge calls it."""

        def act(rows: Array, step: int) -> Array:
            choices = actor.choose(rows, step, self.allowed(rows))
            if self.levels is not None:
                return choices
            return actor.amounts(rows, choices).reshape(len(rows), -1).astype(np.float64)

        return act

    def refits(self, judge: Judge) -> tuple[Ints, int]:
        """Return the refit that leaves out each step, and the number of refits."""
        n_refits = min(max(REFITTED_STEPS // self.log.n_transitions, MIN_REFITS), judge.n_folds)
        folds = judge.folds[acting_rows(self.log)]
        return np.where(folds < 0, -1, folds % max(n_refits, 1)), n_refits


def learn_on_features(
    given: Trajectories,
    encoder: TemporalEncoder | None,
    criterion: tuple[int | None, float],
    available: Any,
    settings: Settings,
    rng: np.random.Generator,
) -> LearnedPolicy:
    """Learn a policy on observations. An `encoder` must be fitted, and so must one for a mask."""
    learner = _Learner(given, encoder, criterion, available, settings, rng)
    judge = Judge(learner.log, *criterion, rng, test_size=settings.test_size)
    refits, n_refits = learner.refits(judge)
    parts = learner.everything, *(refits != k for k in range(n_refits))
    jobs: list[Callable[[], _Lesson | None]] = [
        partial(learner.learn, wanted, np.random.default_rng(draw_seed(rng))) for wanted in parts
    ]
    if n_refits:
        jobs.insert(1, judge.prepare)  # The longest jobs come first, so that threads end together.
    with progress_bar(settings.progress, "Learning", total=len(jobs), unit="fit") as advance:
        done = thread_map(lambda job: (job(), advance(1))[0], jobs, settings.n_jobs)
    whole, *others = (lesson for lesson in done if lesson is not None)
    name, choice = TUPLES if TUPLES in whole.actors else VALUES, None
    if others:
        entries = [
            Candidate(
                method,
                learner.policy(actor),
                [learner.policy(others[k % n_refits].actors[method]) for k in range(judge.n_folds)],
                0.0 if method == TUPLES else candidates.risk(whole.sample, actor, criterion),
            )
            for method, actor in whole.actors.items()
        ]
        name = (choice := choose(judge, entries, settings.n_jobs, on_ids=False)).name
    actor = whole.actors[name]
    promise = whole.promise if choice is None else choice.assessment.model_based
    learned = _result(learner, whole, name, promise)
    learned = revised_policy(
        learned,
        plan=learned.plan if choice is None else with_assessment(learned.plan, choice.assessment),
        summary=summaries.features(given, learner.encoder, actor, name, choice),
        method=name,
        candidates=None if choice is None else choice.table,
        _actor=actor,
        _mask=learner.mask,
        _function=learner.function,
        _needs_function=learner.function is not None,
    )
    return revised_policy(learned, _explanation=learned.explain(given))


def _result(learner: _Learner, whole: _Lesson, name: str, promise: float) -> LearnedPolicy:
    """Return the winner's plan, models and encoder."""
    actor = whole.actors[name]
    if actor.plan is not None and whole.planned is not None:
        return revised_policy(whole.planned, encoder=actor.plan.encoder)
    plan = plan_without_contexts(candidates.action_ids(actor), *learner.criterion, promise)
    return LearnedPolicy(plan, "", encoder=learner.encoder)
