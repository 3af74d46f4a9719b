"""Policy-aware matrix completion inside a learning loop."""

import warnings
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from bmdp_fast._kernels.types import Floats
from bmdp_fast._support.arguments import (
    check_choice,
    check_floats,
    check_integer,
    check_number,
    check_shape,
)
from bmdp_fast._support.seeds import Seed, as_generator, draw_seed
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.completion.solver.fitting import is_robust
from bmdp_fast.completion.uncertainty.gate import GatedRewards
from bmdp_fast.completion.uncertainty.intervals import conformal_quantile
from bmdp_fast.shaping.features.embedding import check_models
from bmdp_fast.shaping.features.learner import FeatureLearner
from bmdp_fast.shaping.gate import (
    COVERAGE,
    GATES,
    Bonus,
    Estimates,
    Learner,
    apply_gate,
    automatic_threshold,
)
from bmdp_fast.shaping.ledger import Ledger
from bmdp_fast.shaping.tabular.learner import TableLearner

MAX_CELLS = 10_000_000  # They take about a gigabyte.
MAX_HISTORY = 10_000  # Rows, so that memory is bounded however long the run.
BONUS = 0.5  # In deviations of the mean rewards.
HISTORY = {
    "step": int,
    "rewards": int,
    "rank": int,
    "abstention": float,
    "overlap": float,
    "effective_sample_size": float,
    "coverage": float,
    "drifted": float,
    "interval_width": float,
}


class PAMC(BaseEstimator):  # type: ignore[misc]
    """Learn the rewards from an agent's steps, most of which reveal none.

    Every `refit_every` steps the table is completed. The *gate* then blends each cell's completion
    with its own rewards, by how well completion has predicted other cells. It *abstains* where
    completion adds little: there the estimate rests on the cell's own rewards, and
    `shaped_rewards` adds an exploration bonus.

    With no sizes given it works on *features*: contexts and actions are vectors, a regression takes
    the place of the completion, and a cell holds the steps nearest to one landmark.

    Parameters
    ----------
    n_contexts, n_actions : int, optional
        Contexts and actions are codes from 0. The table may have 10 million cells.
    regressor : scikit-learn regressor, optional
        On features, the reward model. The default blends the paper's bilinear model, a quadratic
        form, a kernel regression and boosted trees by their held-out errors.
    encoder : scikit-learn transformer or callable, optional
        On features, maps a batch of observations to vectors. At each full refit a transformer is
        cloned and fitted, and a callable, such as a network in training, is copied as it stands.
    rank : int, "auto" or "energy"
        The most factors. "energy" is the paper's rule: 90% of the energy of the table of averages.
    refit_every : int or None
        Steps between refits. None leaves them to the caller.
    gate : {"blend", "threshold", "none"}
        "threshold" is the paper's rule: abstain, and give the cell's plain average, where the
        half-width of the 90% interval for its mean exceeds `threshold`. "none" always gives the
        completion.
    threshold : float or "auto"
        For ``gate="threshold"``. "auto" is the paper's rule, applied at each refit.
    bonus : float, "rnd" or callable
        A number is a multiple of ``spread / sqrt(1 + count)``, where `spread` is the deviation of
        the cell means and `count` the cell's revealed rewards; or of the estimate's own deviation,
        once that is smaller. It shrinks with the share of rewards that are withheld, to nothing if
        none is. On features, "rnd" is half of `spread` times the error of random network
        distillation, which falls from one with visits. Either is at most the mean amount by which
        the latest rewards exceed the step's own, so it is zero until rewards differ. A callable
        gets arrays of contexts, actions and counts, and returns the bonuses, which are not limited.
    weight_power : float in [0, 1]
        Cells are weighted by their chance of being observed, to minus this power.
    half_life : float
        Steps after which a visit counts half in the propensities. Rewards do not decay.
    robust : bool or "auto"
        Whether the completion has a sparse term, as in `RewardCompleter`.
    detect_drift : bool
        Forget older rewards when recent ones contradict them.
    random_state : int, Generator, RandomState or None

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> true = np.outer(rng.normal(size=50), rng.normal(size=10))
    >>> contexts, actions = rng.integers(50, size=5000), rng.integers(10, size=5000)
    >>> rewards = np.where(rng.random(5000) < 0.2, true[contexts, actions], np.nan)
    >>> pamc = PAMC(50, 10, random_state=0)
    >>> pamc.observe(contexts, actions, rewards)
    >>> np.allclose(pamc.predict(*np.indices(true.shape)), true, atol=0.01)
    True

    >>> observations, torques = rng.normal(size=(3000, 4)), rng.normal(size=(3000, 1))
    >>> true = observations[:, 0] * torques[:, 0]
    >>> pamc = PAMC(random_state=0)
    >>> pamc.observe(observations, torques, np.where(rng.random(3000) < 0.1, true, np.nan))
    >>> pamc.predict([[2, 0, 0, 0]], [[0.5]]).round(2)
    array([1.])
    """

    def __init__(
        self,
        n_contexts: int | None = None,
        n_actions: int | None = None,
        *,
        regressor: Any = None,
        encoder: Any = None,
        rank: int | Literal["auto", "energy"] = "auto",
        refit_every: int | None = 2000,
        gate: str = "blend",
        threshold: float | Literal["auto"] = "auto",
        bonus: float | Literal["rnd"] | Bonus = BONUS,
        weight_power: float = 0.5,
        half_life: float = 50_000,
        robust: bool | Literal["auto"] = "auto",
        detect_drift: bool = True,
        random_state: Seed = None,
    ) -> None:
        self._seed = draw_seed(as_generator(random_state))
        self._learner: Learner[Any]
        if n_contexts is None and n_actions is None:
            _refuse("on features", rank=rank != "auto", robust=robust != "auto")
            check_models(regressor, encoder)
            self._learner, most_rank = FeatureLearner(self._seed), 0
        else:
            given = {"regressor": regressor is not None, "encoder": encoder is not None}
            given["bonus='rnd'"] = bonus == "rnd"
            _refuse("with a table. Leave out n_contexts and n_actions to use features", **given)
            n_contexts = check_integer("n_contexts", n_contexts)
            n_actions = check_integer("n_actions", n_actions)
            if n_contexts * n_actions > MAX_CELLS:
                raise ValueError(
                    f"A table of {n_contexts} x {n_actions} cells is past the limit of "
                    f"{MAX_CELLS:,}. Use fewer bins, or RewardCompleter, whose memory follows the "
                    "observed cells."
                )
            self._learner = TableLearner(n_contexts, n_actions)
            most_rank = min(n_contexts, n_actions)
        self.n_contexts, self.n_actions = n_contexts, n_actions
        self.regressor, self.encoder = regressor, encoder
        self.rank: int | str = (
            check_choice("rank", rank, ("auto", "energy"))
            if isinstance(rank, str)
            else check_integer("rank", rank, at_least=0, at_most=most_rank)
        )
        self.refit_every = (
            None if refit_every is None else check_integer("refit_every", refit_every)
        )
        self.gate = check_choice("gate", gate, GATES)
        if threshold != "auto" and gate != "threshold":
            raise ValueError(f"threshold={threshold!r} has no effect unless gate='threshold'.")
        self.threshold = (
            threshold if threshold == "auto" else check_number("threshold", threshold, 0)
        )
        self.bonus = bonus if callable(bonus) or bonus == "rnd" else check_number("bonus", bonus, 0)
        self.weight_power = check_number("weight_power", weight_power, 0, 1)
        self.half_life = check_number("half_life", half_life, 1)
        is_robust(robust, np.zeros(1))
        self.robust, self.detect_drift = robust, bool(detect_drift)
        self.random_state = random_state
        self._history = np.empty((0, len(HISTORY)))
        self._last_refit, self._threshold = 0, 0.0
        self._quantile, self._covered, self._judged = np.inf, 0, 0

    def set_params(self, **params: Any) -> Self:
        """Check and set parameters. The sizes and the seed are fixed by the first step observed."""
        own = {name: value for name, value in params.items() if "__" not in name}
        if unknown := own.keys() - self.get_params(deep=False).keys():
            raise ValueError(f"PAMC has no parameter {', '.join(sorted(unknown))}.")
        fresh = type(self)(**self.get_params(deep=False) | own)
        if not self.n_steps:
            self.__dict__.update(vars(fresh))
        for name in own.keys() & {"n_contexts", "n_actions", "random_state"}:
            if getattr(fresh, name) != getattr(self, name):
                raise ValueError(f"{name} cannot change once steps are observed. Use a clone.")
        super().set_params(**params | {name: getattr(fresh, name) for name in own})
        return self

    @property
    def _ledger(self) -> Ledger:
        return self._learner.ledger

    @property
    def n_steps(self) -> int:
        """The number of steps observed."""
        return self._ledger.n_steps

    @property
    def history(self) -> pd.DataFrame:
        """A row for each of the last 10,000 refits.

        The columns are the step; the rewards held; the rank; the share of recent visits on which
        the gate abstains; the overlap and the effective sample size, as in `audit_rewards`; the
        coverage of the rewards since the refit before, by 90% intervals made before seeing them;
        the share of cells found to have drifted; and the mean width of the 90% intervals on recent
        visits. On features there is no rank, overlap or effective sample size.
        """
        table = pd.DataFrame(self._history, columns=list(HISTORY)).astype(HISTORY)
        return table.drop(columns=list({*TableLearner.diagnostics} - {*self._learner.diagnostics}))

    def observe(
        self,
        contexts: ArrayLike,
        actions: ArrayLike,
        rewards: ArrayLike,
        *,
        next_observations: ArrayLike | None = None,
    ) -> None:
        """Record steps, in constant time each. A NaN reward is unrevealed.

        A table takes one step or an array of them. Features take a batch along the first axis, and
        `next_observations` in every call to every method or in none. If a refit has fallen due, it
        runs once, at the end.
        """
        steps, shape = self._learner.steps(contexts, actions, next_observations)
        values = check_floats("rewards", rewards, allow_nan=True)
        check_shape("rewards", values, shape, meaning="one per step")
        values, expected = values.flatten(), None
        if self._learner.spread is not None and (shown := ~np.isnan(values)).any():
            expected = self._learner.estimate(steps[shown])
            rewards, deviations = self._forecast(expected)
            scores = np.abs(values[shown] - rewards) / deviations
            self._ledger.add_scores(scores)
            if self._quantile < np.inf:
                self._covered += int(np.count_nonzero(scores <= self._quantile))
                self._judged += len(scores)
        self._learner.record(steps, values, expected, self)
        if self.refit_every is not None and self.n_steps - self._last_refit >= self.refit_every:
            self.refit()

    def refit(self, *, propensity: ArrayLike | None = None) -> None:
        """Bring the model up to date now. If that fails, warn and keep the last one.

        `propensity`, of shape (n_contexts, n_actions), gives each cell's chance of having been
        observed. Left out, it follows from the decayed counts of visits.
        """
        propensities = None if propensity is None else self._learner.propensities(propensity)
        self._last_refit = self.n_steps
        if not self._ledger.n_rewards:
            return
        try:
            with single_threaded():
                self._refit(propensities)
        except (ArithmeticError, ValueError, MemoryError) as error:  # LinAlgError is a ValueError.
            warnings.warn(
                f"The refit at step {self.n_steps} failed ({error}). The last completion stays.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _refit(self, propensities: Floats | None) -> None:
        rng = np.random.default_rng([self._seed, self.n_steps])
        entries, standard_errors = self._learner.refit(self, rng, propensities)
        automatic = automatic_threshold(standard_errors)
        self._threshold = automatic if self.threshold == "auto" else self.threshold
        steps, shares = self._learner.visited()
        estimates, self._quantile = self._learner.estimate(steps), self._score_quantile(COVERAGE)
        entries |= {
            "step": self.n_steps,
            "abstention": float(shares @ self._gated(estimates).abstained),
            "coverage": self._covered / self._judged if self._judged else np.nan,
            "interval_width": 2 * self._quantile * float(shares @ self._forecast(estimates)[1]),
        }
        row = [entries.get(column, 0) for column in HISTORY]
        self._history = np.vstack([self._history[1 - MAX_HISTORY :], row])
        self._covered, self._judged = 0, 0

    def forget(self) -> None:
        """Discard all rewards and the model, as when the task is known to have changed."""
        self._learner.forget()
        self._quantile = np.inf

    def _gated(self, estimates: Estimates) -> GatedRewards:
        return apply_gate(estimates, self.gate, self._threshold)

    def _forecast(self, estimates: Estimates) -> tuple[Floats, Floats]:
        """Return the gated rewards, and the deviation of a single reward from each."""
        rewards, std, _ = self._gated(estimates)
        return rewards, np.sqrt(std**2 + estimates.noise)

    def _score_quantile(self, coverage: float) -> float:
        scores = self._ledger.scores[: self._ledger.n_scores]
        return float(conformal_quantile(scores, np.ones(len(scores)), np.ones(1), coverage)[0])

    def predict_gated(
        self, contexts: ArrayLike, actions: ArrayLike, *, next_observations: ArrayLike | None = None
    ) -> GatedRewards:
        """Return the named tuple (rewards, std, abstained), each with an entry per step.

        `std` is the posterior deviation of the cell's mean, and is infinite before the first refit.
        The steps, with any `next_observations`, are given as in `observe`.
        """
        steps, shape = self._learner.steps(contexts, actions, next_observations)
        gated = self._gated(self._learner.estimate(steps))
        return GatedRewards._make(part.reshape(shape)[()] for part in gated)

    def predict(
        self, contexts: ArrayLike, actions: ArrayLike, *, next_observations: ArrayLike | None = None
    ) -> Floats:
        """Return the gated estimates: always finite, and with no bonus.

        The steps, with any `next_observations`, are given as in `observe`.
        """
        return self.predict_gated(contexts, actions, next_observations=next_observations).rewards

    def predict_interval(
        self,
        contexts: ArrayLike,
        actions: ArrayLike,
        *,
        coverage: float = 0.9,
        next_observations: ArrayLike | None = None,
    ) -> Floats:
        """Return (low, high) along a last axis, for one reward of a step like the recent ones.

        They are calibrated on the last 1,000 revealed rewards, and infinite while those are few.
        `coverage` is the share that they should hold, and `next_observations` is as in `observe`.
        """
        quantile = self._score_quantile(check_number("coverage", coverage, 0, 1, ends="()"))
        steps, shape = self._learner.steps(contexts, actions, next_observations)
        rewards, deviations = self._forecast(self._learner.estimate(steps))
        widths = quantile * deviations
        return np.stack([rewards - widths, rewards + widths], axis=-1).reshape(*shape, 2)

    def shaped_rewards(
        self,
        contexts: ArrayLike,
        actions: ArrayLike,
        *,
        next_observations: ArrayLike | None = None,
        revealed: ArrayLike | None = None,
    ) -> Floats:
        """Return the gated estimates, plus the exploration bonus where the gate abstains.

        The steps' own `revealed` rewards, where they are not NaN, take the estimates' place. Pass
        them on features, since a regression smooths a rare reward away. `next_observations` is as
        in `observe`.
        """
        steps, shape = self._learner.steps(contexts, actions, next_observations)
        estimates = self._learner.estimate(steps)
        (rewards, std, where), counts = self._gated(estimates), estimates.counts
        if revealed is not None:
            own = check_floats("revealed", revealed, allow_nan=True)
            check_shape("revealed", own, shape, meaning="one per step")
            rewards = np.where(np.isnan(own.ravel()), rewards, own.ravel())
        if self.bonus and where.any():
            rewards[where] += self._bonuses(steps[where], counts[where], rewards[where], std[where])
        return rewards.reshape(shape)[()]

    def _bonuses(self, steps: Any, counts: Floats, rewards: Floats, std: Floats) -> Floats:
        if callable(self.bonus):
            contexts, actions = self._learner.sides(steps)
            bonuses = check_floats("bonus", self.bonus(contexts, actions, counts))
            check_shape("bonus", bonuses, (), counts.shape, meaning="one for each cell given")
            return bonuses
        ledger = self._ledger
        if not len(ledger.latest) or is_idle(self):
            return np.zeros(len(rewards))
        scale = self._learner.spread or ledger.latest.std()
        bonuses = scale * self._learner.novelty(steps, counts, self)
        if self.bonus == "rnd":
            size, share = BONUS, 1.0
        else:  # It pays for learning what is withheld. A reward that is shown needs no learning.
            size, share = self.bonus, ledger.n_withheld / ledger.n_steps
            bonuses = np.minimum(bonuses, std)
        # Bonuses then add up to no more than the better rewards do, however small or rare those
        # are. Otherwise an agent could earn more by never finishing.
        return share * np.minimum(size * bonuses, ledger.expected_improvement(rewards))

    def __repr__(self) -> str:
        table = f"{self.n_contexts} contexts, {self.n_actions} actions"
        return f"PAMC({'on features' if self.n_contexts is None else table}, {self.n_steps} steps)"


def _refuse(reason: str, **given: bool) -> None:
    if names := [name for name, present in given.items() if present]:
        raise ValueError(f"{' and '.join(names)} cannot be used {reason}.")


def keeps_revealed(pamc: PAMC) -> bool:
    """Tell whether an agent is, by default, given a revealed reward and not its estimate.

    A regression would smooth a rare reward away, and where none is withheld there is none to fill.
    """
    return pamc._learner.smooths or not pamc._ledger.n_withheld


def is_idle(pamc: PAMC) -> bool:
    """Tell whether no reward has been withheld, and none gets a bonus."""
    return not (pamc._ledger.n_withheld or callable(pamc.bonus) or pamc.bonus == "rnd")


def refit_of(pamc: PAMC) -> tuple[bool, bytes]:
    """Return something that changes with each refit, and when the model is forgotten."""
    return pamc._learner.spread is None, pamc._history[-1:].tobytes()


def version_of(pamc: PAMC) -> tuple[object, ...]:
    """Return something that changes whenever the estimates may have."""
    return pamc.n_steps, pamc._ledger.n_rewards, len(pamc._history), *refit_of(pamc)
