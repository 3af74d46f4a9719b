"""The estimator that learns a table of rewards from compared segments."""

from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import entr, expit, ndtri
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.arguments import as_pandas, check_integer, check_number, warn_not_converged
from bmdp_fast._support.notebook import ShowsItsFit
from bmdp_fast._support.progress import progress_bar
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast._support.threads import count_threads, single_threaded
from bmdp_fast.completion.pairs import all_pairs, encode_side, model_codes, split_pairs
from bmdp_fast.completion.preferences.comparisons import fit_comparisons, flattening
from bmdp_fast.completion.preferences.segments import (
    Segments,
    as_items,
    check_preferred,
    count_steps,
    differences,
    read_pairs,
    read_segments,
)
from bmdp_fast.completion.propensities.weighting import Weighting
from bmdp_fast.completion.propensities.weights import check_propensity
from bmdp_fast.completion.solver.cells import Cells
from bmdp_fast.completion.solver.fitting import Settings, check_rank, with_designs
from bmdp_fast.tables.ids import as_ids

CLIP = 0.1  # As in `RewardCompleter`: no pair weighs more than ten typical ones.
CANDIDATES = 20_000  # Pairs. The best of so many is near the best of all.


class PreferenceCompleter(ShowsItsFit, BaseEstimator):  # type: ignore[misc]
    """Learn rewards from which of two items, or of two segments of an episode, was preferred.

    The first wins with the chance ``sigmoid(its rewards - the other's + advantage)``. A cell's
    reward is ``offsets + low rank + phi(x)' W psi(a) + a term of the cell's own``, and the size
    of each part is learned. Items are the actions of a single context. Items, and segments of equal
    lengths, fix the rewards only up to a constant, and the compared ones then average zero.

    Parameters
    ----------
    rank : int or "auto"
        The most factors besides the offsets; "auto" allows 50. Unsupported factors are dropped.
    context_features, action_features : array or DataFrame, optional
        As in `RewardCompleter`. An id that has features needs no comparison.
    weight_power : float in [0, 1]
        If propensities are given, pairs are weighted by ``propensity**-weight_power``.
    tol : float
        Stop when a sweep moves the rewards by this share of their spread.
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
    rank_ : int
    misfit_ : float
        The deviation of a cell's own term: how far the table is from low rank.
    advantage_ : float
        The log odds that the first position adds, such as home ground or the order of display. It
        is zero unless held-out comparisons show one.
    n_iter_ : int
    converged_ : bool

    Examples
    --------
    >>> home, away = ["Ajax", "PSV", "AZ", "PSV"], ["PSV", "AZ", "Ajax", "Ajax"]
    >>> league = PreferenceCompleter(random_state=0).fit(home, away, [1, 1, 0, 0.5])
    >>> league.to_frame().sort_values("reward")["item"].tolist()
    ['AZ', 'PSV', 'Ajax']

    >>> rng = np.random.default_rng(0)
    >>> true = np.outer(rng.normal(size=30), rng.normal(size=10))
    >>> first, second = rng.integers(true.shape, size=(2, 2000, 4, 2))  # Segments of four steps.
    >>> lead = true[*first.T].sum(axis=0) - true[*second.T].sum(axis=0)
    >>> preferred = rng.random(2000) < 1 / (1 + np.exp(-lead))
    >>> completer = PreferenceCompleter(random_state=0).fit(first, second, preferred)
    >>> bool(np.corrcoef(completer.to_table().to_numpy().ravel(), true.ravel())[0, 1] > 0.95)
    True
    """

    def __init__(
        self,
        rank: int | Literal["auto"] = "auto",
        *,
        context_features: Any = None,
        action_features: Any = None,
        weight_power: float = 0.5,
        tol: float = 0.005,
        max_iter: int = 500,
        random_state: Seed = None,
        n_jobs: int | None = 1,
        progress: bool = False,
    ) -> None:
        self.rank = rank
        self.context_features = context_features
        self.action_features = action_features
        self.weight_power = weight_power
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.progress = progress

    def fit(
        self, first: Any, second: Any, preferred: ArrayLike, *, propensity: ArrayLike | None = None
    ) -> Self:
        """Fit the model.

        Parameters
        ----------
        first, second : array, list or DataFrame
            A column of item ids, or one segment per pair: an array [pair, step, (context, action)],
            a list of segments of any lengths, or rows of (context, action) for single cells. Ids
            are integers or text.
        preferred : array, shape (n_pairs,)
            1 where the first segment won, 0 where the second did, and 0.5 for a tie. Any other
            number between is the first's share of the votes.
        propensity : array, shape (n_pairs,), optional
            The chance, in (0, 1], that each pair was asked about. Only their ratios matter.
        """
        power = check_number("weight_power", self.weight_power, 0, 1)
        of_items = as_items(first) is not None
        if of_items != (as_items(second) is not None):
            raise ValueError("first and second must both hold item ids, or both hold segments.")
        steps = read_pairs(first, second)
        shares, weights = check_preferred(preferred, len(steps.lengths) // 2), None
        if propensity is not None:
            chances = check_propensity(propensity, len(shares), of="pairs")
            weighting = Weighting("self-normalized", CLIP, float(np.median(chances)))
            weights = weighting.weights(chances, power) if power else None
        context_ids, rows, phi = encode_side("context", steps.contexts, self.context_features)
        action_ids, columns, psi = encode_side(
            "action", steps.actions, self.action_features, "item" if of_items else None
        )
        rows, columns, counts = count_steps(rows, columns, steps.lengths)
        totals, zeros = counts.sum(axis=0).astype(np.int32), np.zeros(len(rows))
        cells = Cells(rows, columns, zeros, totals, zeros)
        settings = Settings(
            shape=(len(context_ids) + 1, len(action_ids) + 1),
            rank=check_rank(self.rank, len(context_ids), len(action_ids)),
            robust=False,
            tol=check_number("tol", self.tol, 0, 1, ends="()"),
            max_iter=check_integer("max_iter", self.max_iter),
            n_jobs=count_threads(self.n_jobs),
            levels=(-1.0, 1.0),
        )
        rng = as_generator(self.random_state)
        with single_threaded(), progress_bar(self.progress, "Completing", unit="sweep") as advance:
            settings = with_designs(settings, cells, (phi, psi))._replace(advance=advance)
            found = fit_comparisons(cells, differences(counts), shares, weights, settings, rng)
        if not found.model.converged:
            warn_not_converged(
                f"PreferenceCompleter stopped at max_iter={self.max_iter}. Raise max_iter or tol."
            )
        self.contexts_, self.actions_, self._utilities = context_ids, action_ids, found
        self._of_items, self.advantage_ = of_items, found.advantage
        self.rank_, self.n_iter_ = found.model.rank, found.model.n_iter
        self.misfit_ = found.model.misfit**0.5
        self.converged_ = found.model.converged
        return self

    def _findings(self) -> tuple[str, None]:
        if self._of_items:
            return (
                f"Items: {len(self.actions_):,}. Advantage of the first: {self.advantage_:.3g}.",
                None,
            )
        return (
            f"Contexts: {len(self.contexts_):,}. Actions: {len(self.actions_):,}.\n"
            f"Rank: {self.rank_}. Deviation from low rank: {self.misfit_:.3g}."
        ), None

    def _codes(self, contexts: Any, actions: Any) -> tuple[Ints, Ints]:
        check_is_fitted(self)
        rows = model_codes("context", self.contexts_, contexts)
        return rows, model_codes("action", self.actions_, actions)

    def _asked(self, X: Any) -> tuple[Any, Any]:
        """Return the contexts and the actions of items, or of rows of (context, action)."""
        check_is_fitted(self)
        if self._of_items and isinstance(frame := as_pandas(X), pd.DataFrame) and "item" in frame:
            X = frame["item"]
        self._check_form(X)
        items = as_items(X)
        return split_pairs(X) if items is None else (np.zeros(len(items), np.int64), items)

    def _check_form(self, *given: Any) -> None:
        check_is_fitted(self)
        if not self._of_items and any(as_items(each) is not None for each in given):
            raise ValueError(
                "This completer was fitted on cells, so give rows of (context, action), not items."
            )

    def _counts(self, steps: Segments) -> tuple[Ints, Ints, Any]:
        return count_steps(*self._codes(steps.contexts, steps.actions), steps.lengths)

    def predict(self, X: Any) -> Floats:
        """Return the rewards of items, or of rows of (context, action). Ids may be unknown."""
        codes = self._codes(*self._asked(X))
        return self._utilities.rewards(*codes)

    def predict_interval(self, X: Any, *, coverage: float = 0.9) -> Floats:
        """Return rows of (low, high): posterior intervals for the rewards, on `predict`'s level.

        Each holds its reward with the probability `coverage`.
        """
        codes = self._codes(*self._asked(X))
        quantile = ndtri((1 + check_number("coverage", coverage, 0, 1, ends="()")) / 2)
        widths = quantile * np.sqrt(self._utilities.variances(*codes))
        return self._utilities.rewards(*codes)[:, None] + np.outer(widths, [-1, 1])

    def predict_proba(self, first: Any, second: Any) -> Floats:
        """Return the chance that each first segment beats its second, allowing for uncertainty."""
        self._check_form(first, second)
        rows, columns, counts = self._counts(read_pairs(first, second))
        leads, variances = self._utilities.leads(rows, columns, differences(counts))
        return expit(self._utilities.confidence * leads * flattening(variances))

    def score(self, first: Any, second: Any, preferred: ArrayLike) -> float:
        """Return the share of comparisons whose winner is predicted. A tie counts a half."""
        wins = np.sign(self.predict_proba(first, second) - 0.5)
        return float(np.mean(0.5 + wins * (check_preferred(preferred, len(wins)) - 0.5)))

    def next_pairs(self, segments: Any, n_pairs: int = 1, *, random_state: Seed = None) -> Ints:
        """Choose the comparisons whose answers should tell the most about the rewards.

        Parameters
        ----------
        segments : array, list or DataFrame
            The items or segments to choose from, in any form that `fit` takes.
        n_pairs : int
            At most half their number, since none is used twice.
        random_state : int, Generator, RandomState or None
            With many segments, a random sample of their pairs is ranked.

        Returns
        -------
        ndarray, shape (n_pairs, 2)
            Positions in `segments`, the most informative pair first.
        """
        self._check_form(segments)
        rows, columns, counts = self._counts(read_segments("segments", segments))
        size, rng = counts.shape[0], as_generator(random_state)
        if 2 * check_integer("n_pairs", n_pairs) > size:
            raise ValueError(
                f"n_pairs={n_pairs} needs {2 * n_pairs} segments, but there are {size}."
            )
        chosen: list[list[int]] = []
        free = np.ones(size, dtype=bool)
        while len(chosen) < n_pairs:
            pairs = np.flatnonzero(free)[_candidates(int(free.sum()), rng)]
            design = counts[pairs[:, 0]] - counts[pairs[:, 1]]
            gains = _information(*self._utilities.leads(rows, columns, design))
            for pair in pairs[np.argsort(-gains, kind="stable")].tolist():
                if len(chosen) < n_pairs and free[pair[0]] and free[pair[1]]:
                    chosen.append(pair)
                    free[pair] = False
        return np.array(chosen)

    def to_table(self, contexts: Any = None, actions: Any = None) -> pd.DataFrame:
        """Return the rewards as `plan` takes them: a row per context and a column per action.

        Pass a model's ``context_ids`` and ``action_ids``, as `contexts` and `actions`, if some were
        in no comparison.
        """
        check_is_fitted(self)
        contexts = self.contexts_ if contexts is None else as_ids("contexts", contexts).ravel()
        actions = self.actions_ if actions is None else as_ids("actions", actions).ravel()
        rewards = self._utilities.rewards(*self._codes(*all_pairs(contexts, actions)))
        labels = pd.Index(contexts, name="context"), pd.Index(actions, name="action")
        return pd.DataFrame(rewards.reshape(len(contexts), len(actions)), *labels)

    def to_frame(self, X: Any = None, *, coverage: float = 0.9) -> pd.DataFrame:
        """Return a row for each cell in `X`, or in the whole table of up to 50 million cells.

        The columns are context, action, reward, low, high, and the count of the cell's steps. For
        items, the column item stands for the first two.
        `coverage` is as in `predict_interval`.
        """
        check_is_fitted(self)
        ids = all_pairs(self.contexts_, self.actions_) if X is None else self._asked(X)
        frame = pd.DataFrame({"context": np.asarray(ids[0]), "action": np.asarray(ids[1])})
        frame["reward"] = self.predict(frame)
        frame[["low", "high"]] = self.predict_interval(frame, coverage=coverage)
        positions, found = self._utilities.cells.find(*self._codes(*ids))
        frame["count"] = self._utilities.cells.counts[positions] * found
        if self._of_items:
            return frame.drop(columns="context").rename(columns={"action": "item"})
        return frame


def _candidates(size: int, rng: np.random.Generator) -> Ints:
    """Return all the pairs of `size` items, or a sample if they are too many."""
    if size * (size - 1) <= 2 * CANDIDATES:
        return np.column_stack(np.triu_indices(size, 1))
    ones = rng.integers(size, size=CANDIDATES)
    return np.column_stack([ones, (ones + rng.integers(1, size, CANDIDATES)) % size])


def _information(leads: Floats, variances: Floats) -> Floats:
    """Return the mutual information between each answer and its normal lead, in nats."""
    points = ndtri((np.arange(64) + 0.5) / 64)
    chances = expit(leads[:, None] + np.sqrt(variances)[:, None] * points)
    mean = chances.mean(axis=1)
    return entr(mean) + entr(1 - mean) - (entr(chances) + entr(1 - chances)).mean(axis=1)
