"""The judge: any policy's value and gain, with intervals, from the raw steps of a log.

It is given only the log and a function that acts. It fits models of its own without each fold of
the episodes, and lets that fold's decisions correct them, as `estimators` describes. A policy that
is learned from the same log is learned again without each fold, so that it is never judged on
episodes that it has seen.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import compress

import numpy as np

from bmdp_fast._kernels.types import Bools, Floats, Ints
from bmdp_fast._support.seeds import draw_seed
from bmdp_fast._support.threads import thread_map
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.steps import first_contexts
from bmdp_fast.data.trajectories import Trajectories
from bmdp_fast.decoding.core import fit_states
from bmdp_fast.decoding.decoder import LatentStateDecoder
from bmdp_fast.evaluation import estimators
from bmdp_fast.evaluation.decisions import TEST_SIZE, Decisions, Policy
from bmdp_fast.evaluation.estimators import Estimates
from bmdp_fast.evaluation.features import FeatureModel
from bmdp_fast.evaluation.tables import TableModel
from bmdp_fast.evaluation.transitions import Transitions
from bmdp_fast.evaluation.valuation import TaskModel
from bmdp_fast.models.smoothed_mdp import SmoothedMDP
from bmdp_fast.planning.bellman import PATIENCE
from bmdp_fast.planning.fits import Fit, Task, fit_task
from bmdp_fast.planning.objective import effective_discount
from bmdp_fast.planning.plans import Assessment
from bmdp_fast.planning.rewards import return_range, shrunk_means


class Judge:
    """Values any number of policies on one log, whose folds and models it keeps.

    Parameters
    ----------
    decoder : optional
        For a log of ids, one that was fitted to it already, which saves the judge that work.
    n_jobs : the threads among which the folds of a log of ids are shared.

    Attributes
    ----------
    n_folds : int
        It is 0 if the log is too short to hold anything out, and then nothing can be assessed.
    """

    def __init__(
        self,
        log: Episodes | Trajectories,
        horizon: int | None,
        discount: float,
        rng: np.random.Generator,
        *,
        test_size: float = TEST_SIZE,
        decoder: LatentStateDecoder | None = None,
        n_jobs: int | None = 1,
    ) -> None:
        effective = effective_discount(horizon, discount)
        self.decisions = Decisions(log, horizon, effective, rng, test_size)
        self.n_folds, self.task = self.decisions.n_folds, Task(horizon, discount)
        self._decoder, self._seed, self._n_jobs = decoder, draw_seed(rng), n_jobs

    @property
    def folds(self) -> Ints:
        """The fold of each of the log's contexts or observations, or -1 if it is in none."""
        return self.decisions.row_folds

    def assess(
        self,
        policy: Policy | Sequence[Policy],
        *,
        final: Policy | None = None,
        baseline: Policy | None = None,
        n_compared: int = 1,
    ) -> Assessment:
        """Value a policy that has not seen the log, or for each fold one that has not seen it.

        `final` is the policy, learned from everything, that the folds' policies stand for.
        `n_compared` counts the policies among which this one may be chosen by its assessment.
        """
        policies = [policy] * self.n_folds if callable(policy) else policy
        return assess(
            self.decisions, self._model, self.task.discount, policies, final, baseline, n_compared
        )

    def prepare(self) -> None:
        """Fit the models that serve every policy, as a thread may while others learn policies."""
        model = self._model
        if isinstance(model, FeatureModel) and self.decisions.doses is None:
            _ = model.habits
        if estimators.earned(self.decisions, np.zeros(len(self.decisions.rows))) is None:
            _ = model.behaviour

    @cached_property
    def transitions(self) -> Transitions:
        """The model of a log of ids, which a learner may share."""
        decisions, log = self.decisions, self.decisions.log
        assert isinstance(log, Episodes)
        if (decoder := self._decoder) is None:
            # Where every episode is one step, there are no dynamics to find states in.
            n_states = 1 if decisions.lasting == 1 else "auto"
            fit_states(decoder := LatentStateDecoder(n_states, random_state=self._seed), log)
        return Transitions(log, decisions.steps, first_contexts(log), decoder)

    @cached_property
    def fold_transitions(self) -> list[tuple[SmoothedMDP, Floats | None]]:
        """That model without each fold, and the states' posteriors if it decoded any."""
        steps, folds, whole = self.decisions.steps, self.decisions.step_folds, self.transitions
        return thread_map(
            lambda fold: whole.without(steps.take(folds == fold)), range(self.n_folds), self._n_jobs
        )

    @cached_property
    def _model(self) -> TaskModel:
        decisions, log, steps = self.decisions, self.decisions.log, self.decisions.steps
        if isinstance(log, Trajectories):
            return FeatureModel(decisions, log)

        def fit(model: SmoothedMDP, wanted: Bools) -> Fit:
            return fit_task(model, steps.take(wanted), self.task, shrunk_means)

        folds = enumerate(self.fold_transitions)
        fits = [fit(model, decisions.step_folds != fold) for fold, (model, _) in folds]
        whole = fit_task(self.transitions.whole, steps, self.task, shrunk_means)
        return TableModel(decisions, whole, fits, return_range(steps))


def assess(
    decisions: Decisions,
    model: TaskModel,
    discount: float,
    policies: Sequence[Policy],
    final: Policy | None = None,
    baseline: Policy | None = None,
    n_compared: int = 1,
) -> Assessment:
    """Value a policy for each fold, and their gain over a baseline or else over the behaviour."""
    overlap, found = model.assess(policies, final)
    own, reach = estimators.estimate(decisions, found, overlap.ratios, model.extremes)
    # The final policy had more data than the folds' policies, and the model says which way it went.
    own = own._replace(charges=own.charges + np.sort([found.surplus, 0]))
    if (logged := estimators.earned(decisions, found.rewards)) is None:
        logged = estimators.estimate(
            decisions, model.behaviour, np.ones(len(overlap.ratios)), model.extremes
        )[0]
    other = logged
    if baseline is not None:
        its_overlap, its_value = model.assess([baseline] * decisions.n_folds, None)
        other = estimators.estimate(decisions, its_value, its_overlap.ratios, model.extremes)[0]

    extremes = model.extremes
    bounds = decisions.deciding * extremes.bounds(decisions.discount, decisions.horizon)

    def within(estimates: Estimates, limits: Floats, n: int) -> tuple[float, float, Floats]:
        value, error, ends = estimators.combine(decisions, estimates, n)
        # An estimate beyond the possible returns is noise, so the interval starts from their edge.
        ends = np.clip(
            np.sort([*ends, *(ends + np.clip(value, *limits) - value)])[[0, -1]], *limits
        )
        points = np.append(np.clip(value, *limits), ends)
        if discount > decisions.discount:
            endless = np.abs(points) > PATIENCE * np.abs(extremes.bounds(0, 1)).max()
            points[endless] = np.copysign(np.inf, points[endless])
        return float(points[0]), error, points[1:]

    value, error, (low, high) = within(own, bounds, n_compared)
    logged_value = within(logged, bounds, 1)[0]
    other_value = logged_value if baseline is None else within(other, bounds, 1)[0]
    # Policies that the log cannot tell apart share all their luck, and all that is unknown.
    widest = 0 if np.array_equal(own.terms, other.terms) else np.ptp(bounds)
    _, gain_error, ends = within(own.less(other), widest * np.array([-1, 1]), n_compared)
    gain = value - other_value
    return Assessment(
        value,
        error,
        (float(low), float(high)),
        gain,
        gain_error,
        (float(np.fmin(ends[0], gain)), float(np.fmax(ends[1], gain))),
        logged_value,
        found.unsupported / (found.decisions or 1),
        reach,
        found.value,
        *estimators.importance_sampling(decisions, found, overlap.ratios),
        tuple(compress(estimators.FINDINGS, estimators.failed_checks(decisions, own))),
    )
