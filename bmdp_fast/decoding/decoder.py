"""The estimator that recovers latent states."""

import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.arguments import (
    check_choice,
    check_integer,
    check_number,
    warn_not_converged,
)
from bmdp_fast._support.progress import progress_bar
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast._support.threads import count_threads, single_threaded
from bmdp_fast.data.counts import as_counts
from bmdp_fast.data.ids import lookup_asked, preview
from bmdp_fast.decoding import estimation, spectral, warm
from bmdp_fast.decoding import flows as flow
from bmdp_fast.decoding.check import ModelCheck, check_model, hold_out
from bmdp_fast.decoding.graph import Graph
from bmdp_fast.decoding.search import MIN_EVIDENCE, Search
from bmdp_fast.decoding.selection import Selection, pool_twins
from bmdp_fast.decoding.solution import Solution, assess
from bmdp_fast.linalg.svd import SOLVERS


class NoStructureWarning(UserWarning):
    """The data show no latent states: they are noise, or too few."""


class LatentStateDecoder(BaseEstimator):  # type: ignore[misc]
    """Recover the latent state behind each context, and estimate the Block MDP.

    Parameters
    ----------
    n_states : int or "auto"
        The number of states, not counting terminal ones. "auto" keeps the number with the most
        evidence.
    method : {"auto", "spectral"}
        "auto" maximises the likelihood and refines it by belief propagation. "spectral" is the
        decoding paper's Algorithms 1 and 2.
    effort : float
        Multiplies the number of starts and repairs that "auto" may try. Easy data use one anyway.
    max_states : int
        The most that ``n_states="auto"`` considers.
    memory_limit : float
        Bytes for each optional stage. Belief propagation or the spectral start is skipped if it
        would need more, and the posteriors then take the other contexts' labels as true.
    split_samples : bool
        Decode on half of the data and estimate p and q on the other half, as the paper's proofs do.
    svd_solver : {"auto", "arpack", "propack"}
        The solver tried first.
    progress : bool
        Show a count of sweeps on standard error.
    random_state : int, Generator, RandomState or None
    n_jobs : int
        Threads. The result does not depend on it.

    Attributes
    ----------
    contexts_ : (n,) array
        The ids, sorted.
    labels_ : (n,) array
        The state of each context, or -1 for one in no transition. After a cold fit, states are
        numbered by falling visits, with terminal ones last.
    posteriors_ : (n, n_states_) float32 array
    expected_error_ : float
        Mean of one minus the largest posterior, over the contexts whose label is not -1.
    n_states_ : int
        Terminal states included.
    has_structure_ : bool
        Whether the states beat a single one. If not, a `NoStructureWarning` is issued and the
        posteriors are flat.
    model_ : BlockMDP
    counts_ : TransitionCounts
        All the data seen.
    selection_ : DataFrame
        For each `n_states` tried, the `log_likelihood` a transition and the `evidence` in nats,
        both above those of one state.
    converged_, n_iter_ : bool, int
        Of the last climb or propagation that led to the result.

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> model = bf.generators.dirichlet_mdp(300, 4, 3, random_state=0)
    >>> episodes = model.simulate(1000, 21, random_state=0)
    >>> decoder = bf.LatentStateDecoder(random_state=0).fit(episodes)
    >>> decoder.n_states_, bf.misclassification_rate(model.decoding, decoder.labels_)
    (4, 0.0)
    """

    def __init__(
        self,
        n_states: int | str = "auto",
        *,
        method: str = "auto",
        effort: float = 1.0,
        max_states: int = 64,
        memory_limit: float = 1e9,
        split_samples: bool = False,
        svd_solver: str = "auto",
        progress: bool = False,
        random_state: Seed = None,
        n_jobs: int | None = 1,
    ) -> None:
        self.n_states = n_states
        self.method = method
        self.effort = effort
        self.max_states = max_states
        self.memory_limit = memory_limit
        self.split_samples = split_samples
        self.svd_solver = svd_solver
        self.progress = progress
        self.random_state = random_state
        self.n_jobs = n_jobs

    @single_threaded()
    def fit(self, X: Any, y: None = None, *, init: Any = None) -> Self:
        """Decode `X`: Episodes, TransitionCounts or a frame. `y` is ignored.

        `init` gives labels to start from, as a Series or dict by id or as an array in the order of
        the sorted ids. Contexts may be left out or marked -1. States then keep their numbers.
        """
        n_states = (
            None if isinstance(self.n_states, str) else check_integer("n_states", self.n_states)
        )
        if n_states is None and self.n_states != "auto":
            raise ValueError(f"n_states must be an integer or 'auto', got {self.n_states!r}.")
        return self._warn(n_states, self._fit(X, n_states, init))

    @single_threaded()
    def partial_fit(self, X: Any, y: None = None) -> Self:
        """Add data, which may bring new contexts and actions, and update from the present labels.

        States keep their numbers. Until structure has been found, all the data are fitted afresh.
        """
        if not hasattr(self, "counts_"):
            return self.fit(X)
        counts = self.counts_ + as_counts(X, n_jobs=self.n_jobs)
        if not self.has_structure_:
            return self.fit(counts)
        n_states = self.n_states_ - len(self.counts_.terminal_contexts)
        init = pd.Series(self.labels_, index=self.contexts_)
        return self._warn(n_states, self._fit(counts, n_states, init.where(init < n_states, -1)))

    def _fit(self, data: Any, n_states: int | None, init: Any) -> int:
        """Set the fitted attributes; return how many states the data do not support."""
        check_choice("method", self.method, ("auto", "spectral"))
        check_choice("svd_solver", self.svd_solver, SOLVERS)
        check_integer("max_states", self.max_states)
        effort = check_number("effort", self.effort, 0, 1000, ends="(]")
        memory_limit = check_number("memory_limit", self.memory_limit, 0)
        n_threads = count_threads(self.n_jobs)
        # A stream of our own can spawn others, whatever kind of generator the user passed.
        rng = np.random.default_rng(as_generator(self.random_state).integers(2**63))
        counts = training = as_counts(data, n_jobs=n_threads)
        if self.split_samples:
            training, held_out = hold_out(data, counts, 0.5, rng)

        with progress_bar(self.progress, "Decoding", unit="sweeps") as advance:
            graph = Graph(training, n_threads, advance)
            search = Search(graph, effort, memory_limit, self.svd_solver, n_threads)
            given = None if init is None else warm.given_states(graph, init)
            if given is not None:
                n_states = n_states or int(given.max()) + 1
                if given.max() >= n_states:
                    raise ValueError(f"init has state {given.max()}, but n_states is {n_states}.")
            graph.check_states(n_states or 1)
            baseline = search.one_state()
            found, curve = self._solve(search, baseline, n_states, given, rng)
            structured = found.evidence > baseline.evidence + MIN_EVIDENCE
            labels, order = self._numbered(graph, found, given)
            posteriors, n_surplus = found.posteriors, 0
            if structured and n_states is not None and self.method == "auto":
                posteriors, n_surplus = pool_twins(search, baseline, found, rng)

        posteriors = posteriors[:, graph.first + order]
        source = Graph(held_out, n_threads) if self.split_samples else graph
        flows = source.flows(labels, found.size, n_threads)
        self.model_ = estimation.plug_in(source, labels, found.size, flows=flows)
        self.counts_, self.contexts_, self.n_states_ = counts, counts.context_ids, found.size
        self.labels_ = estimation.public_labels(graph, labels, found.size)
        self.has_structure_ = bool(structured)
        self.posteriors_ = estimation.public_posteriors(graph, posteriors, self.labels_, structured)
        sure = self.posteriors_[np.arange(len(labels)), self.posteriors_.argmax(axis=1)]
        self.expected_error_ = float(np.mean(1 - sure[self.labels_ >= 0], dtype=np.float64))
        self.converged_, self.n_iter_ = bool(found.converged), found.n_iter
        sizes = sorted(curve)
        evidence, gains = np.transpose([curve[size] for size in sizes])
        self.selection_ = pd.DataFrame(
            {
                "n_states": np.array(sizes) - graph.first,
                "log_likelihood": (gains - flow.gain(baseline.flows)) / graph.n_transitions,
                "evidence": evidence - baseline.evidence,
            }
        )
        return n_surplus

    def _solve(
        self,
        search: Search,
        baseline: Solution,
        n_states: int | None,
        given: Ints | None,
        rng: np.random.Generator,
    ) -> tuple[Solution, dict[int, tuple[float, float]]]:
        graph, curve = search.graph, None
        if n_states is None:
            most = min(self.max_states, len(graph.free), graph.max_states)
            selection = Selection(search, baseline, graph.first + most)
            found, curve = selection.run(rng), selection.curve
            if self.method == "auto":
                return found, curve
            n_states = found.size - graph.first
        size = graph.first + n_states
        start = None if given is None else warm.spread(graph, given, size)
        if n_states == 1:
            found = baseline
        elif self.method == "spectral":
            if start is None:
                start = spectral.initial_labels(graph, n_states, self.svd_solver, rng, self.n_jobs)
            improved = spectral.improve(graph, start, size, None, self.n_jobs)
            found = assess(graph, improved, with_prior=False)
        elif start is None:
            found = search.run(size, baseline.evidence + MIN_EVIDENCE, rng)
        else:
            found = warm.resume(search, start, size)
        curve = curve or {size: (found.evidence, flow.gain(found.flows))}
        return found, curve

    def _numbered(self, graph: Graph, found: Solution, given: Ints | None) -> tuple[Ints, Ints]:
        """Return the final labels, and the order into which they put the free states."""
        first, size, labels = graph.first, found.size, found.labels.copy()
        if self.method == "auto":
            labels[graph.free] = first + found.posteriors[graph.free, first:size].argmax(axis=1)
        estimation.fill_empty_states(graph, labels, size, found.posteriors)
        states = labels[graph.free] - first
        if given is None:
            visits = (graph.arrivals + graph.counts.starts)[graph.free]
            order: Ints = np.argsort(-np.bincount(states, visits), kind="stable")
        else:
            order = warm.kept_numbers(given, states, size - first)
        return graph.labels(np.argsort(order)[states]), order

    def _warn(self, n_states: int | None, n_surplus: int) -> Self:
        if not self.has_structure_ and n_states != 1:
            rate = self.counts_.n_transitions / np.count_nonzero(self.labels_ >= 0)
            warnings.warn(
                f"Found no latent structure in {rate:.3g} "
                "transitions a context: one state explains them as well. Either there is none, or "
                "finding it takes more data, fewer states or a larger effort.",
                NoStructureWarning,
                stacklevel=4,
            )
        elif n_states and n_surplus:
            warnings.warn(
                f"The data support only about {n_states - n_surplus} of the {n_states} states. The "
                "others divide a state by chance, and the posteriors allow for that. Try "
                "n_states='auto'.",
                stacklevel=4,
            )
        elif not self.converged_ and self.method == "auto":
            warn_not_converged(
                f"Labels were still changing after {self.n_iter_} sweeps. Raise effort, or ask for "
                "fewer states."
            )
        return self

    def _check_fitted(self) -> None:
        if not hasattr(self, "model_"):
            raise NotFittedError("This LatentStateDecoder is not fitted yet. Call fit first.")

    def predict(self, ids: ArrayLike) -> Ints:
        """Return the state of each context id, or -1 for one that was in no transition."""
        self._check_fitted()
        codes = lookup_asked(self.contexts_, "ids", ids)
        return np.where(codes >= 0, self.labels_[codes], -1)

    def predict_proba(self, ids: ArrayLike) -> Floats:
        """Return each id's posterior over the states; for an unknown id, the states' shares."""
        self._check_fitted()
        codes = lookup_asked(self.contexts_, "ids", ids)
        rows = self.posteriors_[codes].astype(np.float64)
        if (codes < 0).any():
            rows[codes < 0] = estimation.state_shares(self.posteriors_, self.labels_, self.counts_)
        return rows / rows.sum(axis=-1, keepdims=True)

    def score(self, X: Any, y: None = None) -> float:
        """Return the mean log-probability, in nats, of each transition's next context.

        Transitions with a context or an action that `model_` does not have are left out.
        """
        self._check_fitted()
        counts = as_counts(X, n_jobs=self.n_jobs)
        *steps, weights = estimation.known_transitions(self.model_, counts)
        if not len(weights):
            raise ValueError(
                f"X has no transition between the known contexts, {preview(self.contexts_)}, by a "
                f"known action. Its contexts are {preview(counts.context_ids)}."
            )
        with np.errstate(divide="ignore"):  # Leaving a terminal context is impossible.
            logs = np.log(estimation.probabilities(self.model_, *steps))
        return float(np.average(logs, weights=weights))

    @single_threaded()
    def check(self, X: Any = None, *, test_size: float = 0.2) -> ModelCheck:
        """Say how well a block model suits the data, at the cost of one more fit.

        A decoder with as many states is fitted afresh on part of `X` and scored on the rest.
        `X` defaults to `counts_`; pass the episodes themselves to hold out whole episodes.
        """
        self._check_fitted()
        test_size = check_number("test_size", test_size, 0, 1, ends="()")
        rng = as_generator(self.random_state)
        counts = self.counts_ if X is None else as_counts(X, n_jobs=self.n_jobs)
        train, test = hold_out(X, counts, test_size, rng)
        n_states = self.n_states_ - len(self.counts_.terminal_contexts)
        n_states = min(n_states, len(Graph(train).free))
        other = clone(self).set_params(split_samples=False, random_state=rng)
        other._fit(train, n_states, None)
        return check_model(self.to_frame(), other.model_, train, test, counts, rng)

    def to_frame(self) -> pd.DataFrame:
        """Return a row a context: its id, state, the state's probability, and its visits."""
        self._check_fitted()
        counts = self.counts_
        sure = self.posteriors_[np.arange(len(self.labels_)), self.labels_]
        arrivals = np.bincount(counts._targets, counts._counts, counts.n_contexts)
        return pd.DataFrame(
            {
                "context": self.contexts_,
                "state": self.labels_,
                "probability": np.where(self.labels_ >= 0, sure, np.nan),
                "visits": arrivals.astype(np.int64) + counts.starts,
            }
        )
