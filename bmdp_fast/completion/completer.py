"""The estimator that completes a table of rewards from the cells a policy tried."""

import warnings
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from bmdp_fast._kernels.types import Bools, Floats, Ints
from bmdp_fast._support.arguments import (
    check_choice,
    check_integer,
    check_number,
    warn_not_converged,
)
from bmdp_fast._support.notebook import ShowsItsFit
from bmdp_fast._support.progress import progress_bar
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast._support.threads import count_threads, single_threaded
from bmdp_fast.completion.bounds import check_bounds, reward_bounds
from bmdp_fast.completion.holdout import HeldOutFit, fit_folds, fit_whole, judge_folds
from bmdp_fast.completion.pairs import (
    ROLES,
    all_pairs,
    check_rewards,
    encode_side,
    model_codes,
    pair_names,
    split_pairs,
)
from bmdp_fast.completion.propensities.chances import (
    fill_rate,
    fit_selection,
    logged_chances,
)
from bmdp_fast.completion.propensities.weighting import WEIGHTINGS, Weighting
from bmdp_fast.completion.propensities.weights import check_propensity
from bmdp_fast.completion.ranking import best_actions, check_rankable, read_allowed
from bmdp_fast.completion.solver.cells import Cells, group_rewards, group_without, single_cells
from bmdp_fast.completion.solver.choice import Choice, better_fit, worth_a_first_fit
from bmdp_fast.completion.solver.factors import RewardModel
from bmdp_fast.completion.solver.fitting import (
    HELD_OUT_SHARE,
    Settings,
    check_rank,
    held_out_masks,
    is_robust,
    with_designs,
)
from bmdp_fast.completion.solver.folding import merge_cells, solve_rows, take_rows
from bmdp_fast.completion.solver.outliers import find_outliers, list_outliers
from bmdp_fast.completion.table import CompletedTable
from bmdp_fast.completion.uncertainty import intervals
from bmdp_fast.completion.uncertainty.clicks import (
    check_clicks,
    click_levels,
)
from bmdp_fast.completion.uncertainty.gate import GatedRewards
from bmdp_fast.tables.ids import as_ids, encode, lookup, preview, union

LIKELIHOODS = ("auto", "gaussian", "bernoulli", "quasi", "tweedie")
POWERS = (0.0, 0.5, 1.0)  # No weights, the paper's, and halfway between.


class RewardCompleter(ShowsItsFit, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Predict the reward of every (context, action) cell from the few that were observed.

    The model is ``offsets + low rank + phi(x)' W psi(a) + sparse outliers + noise``. Its
    regularisation is learned from the data.

    Parameters
    ----------
    rank : int or "auto"
        The most factors besides the offsets; "auto" allows 50. Unsupported factors are dropped.
    likelihood : {"auto", "gaussian", "bernoulli", "quasi", "tweedie"}
        "bernoulli" takes rewards of 0 and 1, and models the logits of their rates. "quasi" keeps
        large rewards in the mean, and lets the noise differ between contexts and between actions.
        "tweedie" does too, and models the logarithm of the mean, as suits revenue and counts.
        "auto" chooses among all four from the rewards.
    bounds : "auto", None or (low, high)
        Limits for predictions and intervals. "auto" finds the ends of a rating scale, and an end
        at which many rewards tie.
    solver : {"auto", "als", "admm"}
        "als", which "auto" chooses, is Huber alternating least squares. "admm" takes the rank and
        the subspace from the convex programme of `robust_pca`, then refits to undo its shrinkage.
    weight_power : float in [0, 1] or "auto"
        Cells are weighted by ``propensity**-weight_power``. "auto" chooses among 0, 0.5 and 1 by
        propensity-weighted cross-validation, and is 0 for "bernoulli" and "tweedie".
    weighting : {"self-normalized", "plain", "doubly-robust"}
        Weights of mean one; weights of mean one in expectation only; or an unweighted fit to
        doubly robust targets, which are not clipped.
    clip : float in [0, 1]
        For the weights, propensities are raised to `clip` times the share of cells observed.
    robust : bool or "auto"
        Whether there is a sparse term. "auto" removes scattered corruptions, and keeps the large
        rewards that follow an action or a context, or that are the tail of the rest.
    calibration_size : float in [0, 1)
        The share of cells held out, in separate fits, to calibrate intervals. 0 skips them. The
        point estimate always uses all the data.
    context_features, action_features : array or DataFrame, optional
        A frame with the ids in a column or in its index, or an array whose row i belongs to id i.
        A frame may have text, dates and missing values. An id that has features needs no reward.
    tol : float
        Stop when a sweep moves the fit by this share of the noise.
    max_iter : int
        The most sweeps in one fit.
    random_state : int, Generator, RandomState or None
    n_jobs : int
        Threads. The result does not depend on it.
    progress : bool
        Count the sweeps on standard error.

    Attributes
    ----------
    contexts_, actions_ : ndarray
        The known ids, sorted.
    likelihood_ : str
    rank_ : int
    weight_power_ : float
    noise_ : float
        The deviation of one reward about the model.
    outliers_ : DataFrame
        Columns context, action, reward, residual, count and confirmed. An outlier that repeated
        observations confirm is a real spike, and `predict` includes it; the others are left out.
    table_ : CompletedTable
        The fitted model and the observed cells, indexed by code.
    n_features_in_ : int
        Always 2: a context and an action.
    n_iter_ : int
    converged_ : bool

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> true = np.outer(rng.normal(size=60), rng.normal(size=30))
    >>> seen = rng.random(true.shape) < 0.4
    >>> completer = RewardCompleter(random_state=0).fit(np.argwhere(seen), true[seen])
    >>> completer.rank_, np.allclose(completer.predict(np.argwhere(~seen)), true[~seen], atol=0.01)
    (1, True)
    """

    def __init__(
        self,
        rank: int | Literal["auto"] = "auto",
        *,
        likelihood: str = "auto",
        bounds: Any = "auto",
        solver: str = "auto",
        weight_power: float | Literal["auto"] = "auto",
        weighting: str = "self-normalized",
        clip: float = 0.1,
        robust: bool | Literal["auto"] = "auto",
        calibration_size: float = 0.25,
        context_features: Any = None,
        action_features: Any = None,
        tol: float = 0.005,
        max_iter: int = 500,
        random_state: Seed = None,
        n_jobs: int | None = 1,
        progress: bool = False,
    ) -> None:
        self.rank = rank
        self.likelihood = likelihood
        self.bounds = bounds
        self.solver = solver
        self.weight_power = weight_power
        self.weighting = weighting
        self.clip = clip
        self.robust = robust
        self.calibration_size = calibration_size
        self.context_features = context_features
        self.action_features = action_features
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.progress = progress

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False  # Two columns of ids, not a table of measurements.
        tags.input_tags.categorical = tags.input_tags.string = True
        return tags

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        *,
        propensity: ArrayLike | None = None,
        action_probability: ArrayLike | None = None,
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        X : array or DataFrame, shape (n_rewards, 2)
            Rows of (context, action), as integers or text. A cell may appear many times.
            Columns are known by their names from then on.
        y : array, shape (n_rewards,)
        propensity : array, shape (n_rewards,), optional
            The chance, in (0, 1], that the row's cell is observed at all. Estimated if left out.
        action_probability : array, shape (n_rewards,), optional
            Instead of `propensity`: the logging policy's probability of the row's action in its
            context, as bandit logs record it.
        """
        scheme = check_choice("weighting", self.weighting, WEIGHTINGS)
        clip = check_number("clip", self.clip, 0, 1)
        share = check_number("calibration_size", self.calibration_size, 0, 1, ends="[)")
        powers: tuple[float, ...] = POWERS
        if self.weight_power != "auto":
            powers = (check_number("weight_power", self.weight_power, 0, 1),)
        contexts, actions = split_pairs(X)
        rewards = check_rewards(y, len(contexts))
        bounds = check_bounds(self.bounds, rewards)
        names = pair_names(X)
        context_name, action_name = ROLES if names is None else names
        context_ids, rows, phi = encode_side(
            "context", contexts, self.context_features, context_name
        )
        action_ids, columns, psi = encode_side("action", actions, self.action_features, action_name)
        given = logged_chances(rows, columns, propensity, action_probability)
        settings = self._settings(len(context_ids), len(action_ids), rewards)
        rng = as_generator(self.random_state)
        singles = single_cells(rows, columns, rewards)
        grouping = group_rewards(rows, columns, rewards, robust=settings.robust, rng=rng)
        if self.likelihood == "auto" and not (settings.robust or scheme == "doubly-robust"):
            settings = settings._replace(levels=click_levels(rewards, grouping.cells))
        if settings.levels:  # Intervals come from the posterior.
            share = 0.0
        powers = _worth_trying(powers, settings)

        with single_threaded(), progress_bar(self.progress, "Completing", unit="sweep") as advance:
            settings = with_designs(settings._replace(advance=advance), grouping.cells, (phi, psi))
            # Separate streams keep the point estimate the same with and without intervals.
            streams = np.random.default_rng(rng.integers(2**63)).spawn(2)
            held = share or HELD_OUT_SHARE * (len(powers) > 1)
            masks = list(held_out_masks(len(grouping.drawn), held, streams[1]))
            model, folds = None, list[HeldOutFit]()
            if worth_a_first_fit(grouping.cells, settings):
                model, folds = fit_whole(grouping.cells, masks, settings, rng, streams[1])
            if (choice := self._better_fit(model, singles, settings, rng)) is not None:
                model, settings, folds = choice.model, choice.settings, []
                grouping = group_without(singles, choice.corrupt, rng)
                powers = _worth_trying(powers, settings)
                held = share or HELD_OUT_SHARE * (len(powers) > 1)
                masks = list(held_out_masks(len(grouping.drawn), held, streams[1]))
            assert model is not None
            cells, drawn, wild = grouping
            wild_rewards, single_rewards = singles.take(wild)[:3], rewards[drawn]
            chances = np.broadcast_to(1.0, len(drawn)) if given is None else given[drawn]
            del rows, columns, drawn, singles, grouping
            weighting = Weighting(scheme, clip, fill_rate(cells))
            folds = folds or fit_folds(cells, masks, model, settings)
            selection = None
            if share or settings.levels or (given is None and any(powers)):
                selection = fit_selection(cells, model, streams[0])
                if given is None and (share or any(powers)):
                    chances = selection.chances(model, cells.rows, cells.columns)
            power, calibration = judge_folds(
                cells, folds, single_rewards, chances, weighting, powers, settings
            )
            del folds  # On a large table, models are the peak of memory.
            model = weighting.apply(model, cells, chances, power, settings)
            outliers = find_outliers(model, cells)
        if not model.converged:
            warn_not_converged(
                f"RewardCompleter stopped at max_iter={self.max_iter}. Raise max_iter or tol."
            )
        if bounds is None:
            bounds = reward_bounds(rewards, single_rewards)
            if model.log_sign and not model.center:  # Rewards of one sign keep it.
                bounds = bounds.clip(0, None) if model.log_sign > 0 else bounds.clip(None, 0)
        self.contexts_, self.actions_ = context_ids, action_ids
        self.weight_power_ = power
        self.outliers_ = list_outliers(
            model, cells, outliers, wild_rewards, context_ids, action_ids
        )
        self.table_ = CompletedTable(
            model=model,
            cells=cells,
            weights=weighting.weights(chances, power),
            spikes=cells.take(outliers.positions[outliers.confirmed]),
            bounds=bounds,
            selection=selection,
            calibration=calibration if share else None,
            names=names,
        ).with_own_means()
        describe(self)
        return self

    @single_threaded()
    def fold_in(self, X: Any, y: ArrayLike) -> Self:
        """Take up the rewards of new contexts, or more rewards of known ones, without a refit.

        Only those contexts' own factors are solved. The actions' factors, the priors and the
        intervals' calibration stay as they are, so rewards of unknown actions are left out.
        """
        check_is_fitted(self)
        model, (contexts, actions) = self.table_.model, split_pairs(X, self.table_.names)
        rewards = check_rewards(y, len(contexts))
        check_bounds(self.bounds, rewards)
        if model.logistic:
            check_clicks(rewards, (model.center, model.center + model.scale))
        columns = model_codes("action", self.actions_, actions)
        if not (known := columns < len(self.actions_)).all():
            unknown = preview(pd.unique(np.asarray(actions)[~known]))
            message = f"Left out the rewards of the unknown actions {unknown}. Fit again for those."
            warnings.warn(message, stacklevel=3)
            if not known.any():
                return self
        new_ids, codes = encode("The contexts of X", np.asarray(contexts)[known])
        ids = union("context", self.contexts_, new_ids)
        sources = np.append(model_codes("context", self.contexts_, ids), len(self.contexts_))
        moved, touched = lookup(ids, "contexts_", self.contexts_), lookup(ids, "X", new_ids)
        data = touched[codes], columns[known], rewards[known]
        new, _, wild = group_rewards(*data, robust=model.robust, rng=np.random.default_rng(0))
        cells, kept = merge_cells(
            self.table_.cells._replace(rows=moved[self.table_.cells.rows]), new
        )
        own, model = cells.take(np.isin(cells.rows, touched)), take_rows(model, sources)
        model = solve_rows(model, own, own_coefficients=self.context_features is None)

        outliers = find_outliers(model, own)
        wild_rewards = data[0][wild], data[1][wild], data[2][wild]
        listed = list_outliers(model, own, outliers, wild_rewards, ids, self.actions_)
        others = self.outliers_[~self.outliers_["context"].isin(new_ids)]
        self.outliers_ = pd.concat([others, listed], ignore_index=True)
        spikes = self.table_.spikes._replace(rows=moved[self.table_.spikes.rows])
        confirmed = own.take(outliers.positions[outliers.confirmed])
        spikes = merge_cells(spikes.take(~np.isin(spikes.rows, touched)), confirmed)[0]
        if (selection := self.table_.selection) is not None:
            selection = selection.with_rows(sources, self.table_.cells, cells)
        weights = np.ones(len(cells.rows), dtype=np.float32)
        weights[kept] = self.table_.weights
        weights[np.isin(cells.rows, touched)] = 1
        self.contexts_ = ids
        self.table_ = self.table_._replace(
            model=model, cells=cells, weights=weights, spikes=spikes, selection=selection
        ).with_own_means()
        return self

    def _better_fit(
        self,
        gaussian: RewardModel | None,
        singles: Cells,
        settings: Settings,
        rng: np.random.Generator,
    ) -> Choice | None:
        """Return a fit under another likelihood, if the rewards call for one that is allowed."""
        if settings.levels or settings.family:
            return None

        def group(kept: Bools) -> Cells:
            return group_without(singles, ~kept, rng).cells

        log_link = self.weighting != "doubly-robust"
        return better_fit(gaussian, singles, group, settings, rng, log_link=log_link)

    def _settings(self, n_contexts: int, n_actions: int, rewards: Floats) -> Settings:
        name: Any = check_choice("likelihood", self.likelihood, LIKELIHOODS)
        levels = check_clicks(rewards) if name == "bernoulli" else None
        robust = is_robust(self.robust, rewards)
        insisted = robust and self.robust != "auto"
        if name not in ("auto", "gaussian"):
            if insisted or self.weighting == "doubly-robust":
                raise ValueError(
                    f"likelihood={name!r} has no outliers and no doubly robust targets. Leave "
                    "robust and weighting at their defaults."
                )
            robust = False
        family: Any = "gaussian" if insisted else None if name in ("auto", "bernoulli") else name
        return Settings(
            shape=(n_contexts + 1, n_actions + 1),
            rank=check_rank(self.rank, n_contexts, n_actions),
            solver=check_choice("solver", self.solver, ("auto", "als", "admm")),
            robust=robust,
            family=family,
            tol=check_number("tol", self.tol, 0, 1, ends="()"),
            max_iter=check_integer("max_iter", self.max_iter),
            n_jobs=count_threads(self.n_jobs),
            levels=levels,
        )

    def _findings(self) -> tuple[str, None]:
        return describe_completer(self), None

    def _codes(self, X: Any) -> tuple[Ints, Ints]:
        check_is_fitted(self)
        contexts, actions = split_pairs(X, self.table_.names)
        rows = model_codes("context", self.contexts_, contexts)
        return rows, model_codes("action", self.actions_, actions)

    def predict(self, X: Any) -> Floats:
        """Return the completed rewards of rows of (context, action). Unknown ids are allowed."""
        rows, columns = self._codes(X)
        return self.table_.rewards(rows, columns)

    def predict_interval(
        self,
        X: Any,
        *,
        coverage: float = 0.9,
        propensity: ArrayLike | None = None,
        method: str = "weighted",
    ) -> Floats:
        """Return rows of (low, high). With too few cells to calibrate on, they are infinite.

        For clicks they are posterior intervals for the rate, whatever the method.

        Parameters
        ----------
        X : array or DataFrame, shape (n_cells, 2)
        coverage : float in (0, 1)
        propensity : array, shape (n_cells,), optional
            The chance that each cell would have been observed. Estimated if left out.
        method : {"weighted", "split", "gaussian"}
            "weighted" covers one noisy reward, on average over the unobserved cells; it is no
            promise about a single cell. "split" has one width, and covers cells that are like the
            observed ones. "gaussian" is the paper's interval for an observed cell's mean.
        """
        rows, columns = self._codes(X)
        coverage = check_number("coverage", coverage, 0, 1, ends="()")
        chances = None if propensity is None else check_propensity(propensity, len(rows))
        check_choice("method", method, intervals.METHODS)
        return self.table_.intervals(rows, columns, coverage, chances, method)

    @single_threaded()
    def predict_gated(self, X: Any) -> GatedRewards:
        """Blend each cell's completion with its own rewards, by how far each can be trusted.

        Use this to act on. Where the table is not low-rank it falls back on the cell's average,
        and it keeps real spikes; so unlike `predict`, it believes a lone wild reward.

        Returns
        -------
        rewards, std, abstained : ndarray, shape (n_cells,)
            A named tuple: the posterior mean and deviation of each cell's mean reward, and whether
            completion left it about as uncertain as its own observations do.
        """
        rows, columns = self._codes(X)
        return self.table_.gated(rows, columns)

    @single_threaded()
    def top(
        self,
        n: int = 10,
        contexts: Any = None,
        *,
        allowed: Any = None,
        unobserved: bool = False,
        by: Literal["reward", "at_least"] = "reward",
        coverage: float = 0.9,
    ) -> pd.DataFrame:
        """Return the `n` best actions of each context, without forming the whole table.

        Parameters
        ----------
        n : int
        contexts : array of ids, optional
            All the known ones if left out. An unknown one gets the actions that are best overall.
        allowed : array of action ids, or rows of (context, action), optional
            The only actions to rank, such as those in stock: for all contexts, or for each.
        unobserved : bool
            Leave out the actions whose reward the context has shown already.
        by : {"reward", "at_least"}
            "at_least" ranks by the lower end of the interval for the mean reward, so that an action
            does not lead on a few lucky rewards. It adds a column of that name.
        coverage : float in (0, 1)

        Returns
        -------
        DataFrame
            That of `to_frame`, with a column rank that counts from 1 for the best.
        """
        check_is_fitted(self)
        table, n = self.table_, min(check_integer("n", n), len(self.actions_))
        check_rankable(table.cells)
        coverage = check_number("coverage", coverage, 0, 1, ends="()")
        cautious = check_choice("by", by, ("reward", "at_least")) == "at_least"
        caution = float(ndtri((1 + coverage) / 2)) if cautious else 0.0
        misfit = table.hidden_misfit(caution)
        table = table.with_sampling_variances() if cautious else table
        ids = self.contexts_ if contexts is None else as_ids("contexts", contexts).ravel()
        rows = model_codes("context", self.contexts_, ids)
        best = best_actions(
            table,
            rows,
            n,
            read_allowed(allowed, ids, self.actions_, table.names),
            unobserved=unobserved,
            caution=caution,
            misfit=misfit,
            n_jobs=self.n_jobs,
        )
        at, places = np.nonzero(best >= 0)
        pairs = pd.DataFrame({"context": ids[at], "action": self.actions_[best[at, places]]})
        frame = self.to_frame(pairs, coverage=coverage)
        frame.insert(1, "rank", places + 1)
        if cautious:
            lower = table.lower_rewards(rows[at], best[at, places], caution, misfit)
            frame.insert(4, "at_least", lower.clip(*table.bounds))
        return frame

    def to_frame(self, X: Any = None, *, coverage: float = 0.9) -> pd.DataFrame:
        """Return a row for each cell in `X`, or in the whole table of up to 50 million cells.

        The columns are context, action, reward, the interval's low and high if there are intervals,
        and the count and the mean (observed) of the cell's own rewards. `coverage` is as in
        `predict_interval`.
        """
        check_is_fitted(self)
        contexts, actions = (
            all_pairs(self.contexts_, self.actions_)
            if X is None
            else split_pairs(X, self.table_.names)
        )
        frame = pd.DataFrame({"context": np.asarray(contexts), "action": np.asarray(actions)})
        rows, columns = self._codes(frame)
        frame["reward"] = self.table_.rewards(rows, columns)
        if self.table_.calibration is not None or (
            self.table_.model.logistic and self.calibration_size
        ):
            frame[["low", "high"]] = self.predict_interval(frame, coverage=coverage)
        positions, found = self.table_.cells.find(rows, columns)
        frame["count"] = self.table_.cells.counts[positions] * found
        frame["observed"] = np.where(found, self.table_.cells.means[positions], np.nan)
        return frame


def _worth_trying(powers: tuple[float, ...], settings: Settings) -> tuple[float, ...]:
    """Return the powers to try. On clicks and on revenue, weights would add only noise."""
    return powers[:1] if settings.levels or settings.family == "tweedie" else powers


def describe(completer: RewardCompleter) -> None:
    """Set the attributes that follow from a fitted completer's model."""
    model = completer.table_.model
    completer.likelihood_ = "bernoulli" if model.logistic else model.family
    completer.rank_, completer.noise_ = model.rank, model.noise_variance**0.5
    completer.n_iter_, completer.converged_ = model.n_iter, model.converged
    completer.n_features_in_ = 2


def describe_completer(completer: RewardCompleter) -> str:
    """Say in two lines what a fit found."""
    noise = f"Residual deviation: {completer.noise_:.3g}. Outliers: {len(completer.outliers_):,}."
    if completer.likelihood_ == "bernoulli":
        noise = "The rewards are read as clicks, and their rates are completed."
    elif completer.likelihood_ != "gaussian":
        noise += " The rewards are skewed, and the large ones count in the means."
    if completer.weight_power_:
        noise += f" Cells are weighted by propensity ** -{completer.weight_power_:g}."
    return (
        f"Contexts: {len(completer.contexts_):,}. Actions: {len(completer.actions_):,}.\n"
        f"Rank: {completer.rank_}. {noise}"
    )
