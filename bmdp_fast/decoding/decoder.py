"""The estimator that recovers latent states."""

import copy
import math
import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.arguments import (
    check_choice,
    check_integer,
    check_number,
)
from bmdp_fast._support.notebook import ShowsItsFit
from bmdp_fast._support.progress import progress_bar
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast._support.threads import count_threads, single_threaded, threads_for
from bmdp_fast._support.warnings import NoStructureWarning
from bmdp_fast.data.alignment import known_entries
from bmdp_fast.data.splitting import split_counts
from bmdp_fast.decoding import estimation, spectral, warm
from bmdp_fast.decoding.check import ModelCheck, check_model, describe_fit, describe_states
from bmdp_fast.decoding.fitting import Request, decode
from bmdp_fast.decoding.graphs.contexts import Contexts, Counted, most_states
from bmdp_fast.decoding.graphs.graph import THREADED_EDGES, Graph, count_free
from bmdp_fast.decoding.graphs.sharded import (
    AnyGraph,
    Groups,
    ShardedGraph,
    arrivals_of,
    graph_of,
    whole_counts,
)
from bmdp_fast.decoding.lingering import Repeats
from bmdp_fast.decoding.search.hierarchy import Hierarchy, agglomerate
from bmdp_fast.decoding.search.loop import SearchBudget
from bmdp_fast.io.readers import as_counts
from bmdp_fast.linalg.svd import SOLVERS
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.tables.ids import lookup_asked, preview

CLOSE_ENOUGH = 0.99  # The check's refit stops at this share of the decoder's own log-likelihood.
MANY_ACTIONS = 16  # Beyond these, an action's effect is too hard to guess for a start.


class LatentStateDecoder(ShowsItsFit, BaseEstimator):  # type: ignore[misc]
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
        Multiplies the number of proposals in a row that may fail before "auto" stops.
    max_states : int
        The most that ``n_states="auto"`` returns. It warns on reaching them.
    lingering : "auto" or bool
        Give each context a chance of staying put, and decode the states from the other transitions.
        "auto" does so if contexts repeat clearly more than their states explain, unless `n_states`
        is given and is too few for the data, or the method is "spectral".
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
        The most threads; a small log gets one. The result does not depend on it.

    Attributes
    ----------
    contexts_ : (n,) array
        The ids, sorted.
    labels_ : (n,) array
        The state of each context, or -1 for one in no transition. After a cold fit, states are
        numbered by falling visits, with terminal ones last.
    posteriors_ : (n, n_states) float32 array
    expected_error_ : float
        Mean of one minus the largest posterior, over the contexts whose label is not -1. With
        ``n_states="auto"`` it also allows for the other numbers of states that the data support.
    n_states_ : int
        Terminal states included.
    has_structure_ : bool
        Whether the states beat a single one. If not, a `NoStructureWarning` is issued and the
        posteriors are flat.
    model_ : BlockMDP
        Of all the transitions, so a context that stays put counts as staying in its state.
    stay_probabilities_ : (n,) array
        Each context's chance of staying put. They are zero unless lingering is modelled.
    counts_ : TransitionCounts
        All the data seen. A fit on a cluster keeps only their ids and totals.
    selection_ : DataFrame
        For each `n_states` tried, the `log_likelihood` per transition and the `evidence` in nats,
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
    >>> decoder.predict([10**12]), decoder.predict_proba([10**12]).round(2)
    (array([-1]), array([[0.25, 0.25, 0.25, 0.25]]))
    >>> decoder.check(episodes).verdict
    'The block model suits these data: no table predicts clearly better.'
    >>> later = model.simulate(100, 21, random_state=1)
    >>> decoder.score(later) > -np.log(300).item()
    True
    >>> decoder.partial_fit(later).to_frame().columns.tolist()
    ['context', 'state', 'probability', 'visits']
    """

    def __init__(
        self,
        n_states: int | str = "auto",
        *,
        method: str = "auto",
        effort: float = 1.0,
        max_states: int = 64,
        lingering: bool | str = "auto",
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
        self.lingering = lingering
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
        return self._warn(self._fit(X, check_parameters(self), init))

    @single_threaded()
    def partial_fit(self, X: Any, y: None = None) -> Self:
        """Add data, which may bring new contexts and actions, and update from the present labels.

        States keep their numbers. Until structure has been found, all the data are fitted afresh.
        """
        if not hasattr(self, "counts_"):
            return self.fit(X)
        check_parameters(self)
        counts = whole_counts(self.counts_, "partial_fit", "Decode the old and new data together.")
        counts += as_counts(X, n_jobs=self.n_jobs)
        if not self.has_structure_:
            return self.fit(counts)
        n_states = self._n_free
        init = pd.Series(self.labels_, index=self.contexts_)
        return self._warn(self._fit(counts, n_states, init.where(init < n_states, -1)))

    def _fit(
        self, data: Any, n_states: int | None, init: Any, enough: float = math.inf
    ) -> list[Warning]:
        """Set the fitted attributes, and return the findings."""
        n_threads = count_threads(self.n_jobs)
        # A stream of our own can spawn others, whatever kind of generator the user passed.
        rng = np.random.default_rng(as_generator(self.random_state).integers(2**63))
        graph: AnyGraph
        if isinstance(data, ShardedGraph):
            graph = data
        else:
            counts = training = as_counts(data, n_jobs=n_threads)
            if self.split_samples:
                training, held_out = split_counts(data, counts, 0.5, rng)
            graph = Graph(training, n_threads)
        n_threads = threads_for(n_threads, graph.n_edges, THREADED_EDGES)
        given = None if init is None else warm.given_states(graph, init)
        if given is not None:
            n_states = n_states or int(given.max()) + 1
            if given.max() >= n_states:
                raise ValueError(f"init has state {given.max()}, but n_states is {n_states}.")
        graph.check_states(n_states or 1)
        if self.method == "spectral" and given is None:
            spectral.check_size(graph.n_contexts, graph.n_actions, n_states or 1)
        lingering = None if self.lingering == "auto" else bool(self.lingering)
        if self.method == "spectral":
            lingering = bool(lingering)  # The paper has no such model, so it must be asked for.

        with progress_bar(self.progress, "Decoding", unit="sweeps") as advance:
            request = Request(n_states, int(self.max_states), self.method, lingering, given)
            budget = SearchBudget(
                float(self.effort),
                float(self.memory_limit),
                self.svd_solver,
                n_threads,
                enough=enough,
            )
            found = graph.run(decode, advance, request, budget, rng)
        kept = graph.kept(found.labels, graph.first + found.posteriors.shape[1])
        source = Graph(held_out, n_threads) if self.split_samples else kept
        self._set_states(graph, source, found.labels, found.posteriors, found.lingers, n_threads)
        self.counts_: Any = counts if self.split_samples else kept.counts
        self.contexts_ = self.counts_.context_ids
        self.has_structure_, self.expected_error_ = bool(found.structured), found.expected_error
        self.converged_, self.n_iter_ = bool(found.converged), found.n_iter
        self.selection_ = found.selection
        return self._cautions(n_states, found.n_surplus)

    def _set_states(
        self,
        graph: Contexts,
        source: Graph | Groups,
        labels: Ints,
        posteriors: Floats,
        lingers: bool,
        n_threads: int = 1,
    ) -> None:
        """Set all that follows from the labels of `graph`, estimating the model from `source`."""
        size = graph.first + posteriors.shape[1]
        flows = source.flows(labels, size, n_threads)
        self.model_, self.n_states_ = estimation.plug_in(source, labels, size, flows=flows), size
        self.labels_ = estimation.public_labels(graph, labels, size)
        self.posteriors_ = estimation.public_posteriors(graph, posteriors, self.labels_)
        self.stay_probabilities_: Floats = np.zeros(graph.n_contexts)
        self._move_model: BlockMDP | None = None
        if lingers:
            self.stay_probabilities_, moves = Repeats(source.whole()).explain(labels, size)
            self._move_model = estimation.plug_in(Graph(moves), labels, size)

    def _warn(self, findings: list[Warning]) -> Self:
        for finding in findings:
            warnings.warn(finding, stacklevel=4)
        return self

    def _cautions(self, n_states: int | None, n_surplus: int) -> list[Warning]:
        """Return the most pressing thing that a user should know of the fit, if there is one."""
        counts, n_decoded = self.counts_, int(np.count_nonzero(self.labels_ >= 0))
        cap = min(self.max_states, most_states(counts))
        if not self.has_structure_ and n_states != 1:
            return [NoStructureWarning(_no_structure(counts, n_decoded))]
        if n_states and n_surplus:
            message = (
                f"The data support only about {n_states - n_surplus} of the {n_states} states. The "
                "others divide a state by chance, and the posteriors allow for that. Try "
                "n_states='auto'."
            )
            return [UserWarning(message)]
        if n_states is None and self._n_free == cap and self.n_states_ < n_decoded:
            limit = "max_states" if cap == self.max_states else "the size of the tables"
            message = (
                f"The search stopped at {cap} states, the most that {limit} allows, and the data "
                "may hold more. A real log often does; coarsen gives fewer without a refit."
            )
            return [UserWarning(message)]
        if not self.converged_ and self.method == "auto":
            message = (
                f"Labels were still changing after {self.n_iter_} sweeps. Raise effort, or ask for "
                "fewer states."
            )
            return [ConvergenceWarning(message)]
        return []

    @property
    def _n_free(self) -> int:
        """The number of states that are not terminal."""
        return self.n_states_ - len(self.counts_.terminal_contexts)

    def _findings(self) -> tuple[str, pd.DataFrame]:
        return describe_fit(self), describe_states(self.to_frame()).reset_index()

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
        *steps, weights = known_entries(self.model_, "X", counts)
        if not len(weights):
            raise ValueError(
                f"X has no transition between the known contexts, {preview(self.contexts_)}, by a "
                f"known action. Its contexts are {preview(counts.context_ids)}."
            )
        with np.errstate(divide="ignore"):  # Leaving a terminal context is impossible.
            logs = np.log(self._probabilities(*steps))
        return float(np.average(logs, weights=weights))

    def _probabilities(self, sources: Ints, actions: Ints, targets: Ints) -> Floats:
        """Return P(target | source, action) for arrays of codes, stays included."""
        moves = estimation.probabilities(self._move_model or self.model_, sources, actions, targets)
        if self._move_model is None:
            return moves
        stays = self.stay_probabilities_[sources]
        return stays * (sources == targets) + (1 - stays) * moves

    @single_threaded()
    def hierarchy(self) -> pd.DataFrame:
        """Return the merges that lead down to one state, the most alike pair first.

        In each row the state `merged`, with all that have joined it, joins the state `into`. That
        leaves `n_states`, not counting terminal ones, which keep the share `explained` of the
        log-likelihood that the decoder's states have above one state.

        Examples
        --------
        >>> import bmdp_fast as bf
        >>> model = bf.generators.dirichlet_mdp(90, 3, 2, random_state=0)
        >>> log = model.simulate(500, 21, random_state=0)
        >>> bf.LatentStateDecoder(random_state=0).fit(log).hierarchy().n_states.tolist()
        [2, 1]
        """
        graph, _, hierarchy = self._hierarchy()
        lost = np.cumsum(np.maximum(hierarchy.losses, 0))
        return pd.DataFrame(
            {
                "n_states": np.arange(self._n_free - 1, 0, -1),
                "merged": hierarchy.merges[:, 1] - graph.first,
                "into": hierarchy.merges[:, 0] - graph.first,
                "explained": 1 - lost / max(lost[-1:].sum(), 1e-300),
            }
        )

    @single_threaded()
    def coarsen(self, n_states: int) -> Self:
        """Return a fitted decoder with `n_states` states, by the merges of `hierarchy`.

        Nothing is refitted, so each new state is a union of present ones, and its posterior is the
        sum of theirs. A fit with `n_states` given may predict somewhat better.

        Examples
        --------
        >>> import bmdp_fast as bf
        >>> model = bf.generators.dirichlet_mdp(90, 3, 2, random_state=0)
        >>> log = model.simulate(500, 21, random_state=0)
        >>> small = bf.LatentStateDecoder(random_state=0).fit(log).coarsen(2)
        >>> np.bincount(small.labels_).tolist()
        [60, 30]
        """
        self._check_fitted()
        n_states = check_integer("n_states", n_states, at_most=self._n_free)
        graph, labels, hierarchy = self._hierarchy()
        groups = hierarchy.groups(graph.first + n_states)[graph.first :] - graph.first
        states = labels[graph.free] - graph.first
        groups = np.argsort(estimation.by_visits(graph, groups[states]))[groups]
        posteriors = self.posteriors_[:, : self._n_free] @ np.eye(n_states, dtype="f4")[groups]
        other = copy.copy(self).set_params(n_states=n_states)
        lingers = self._move_model is not None
        other._set_states(graph, graph, graph.labels(groups[states]), posteriors, lingers)
        other.has_structure_ = self.has_structure_ and n_states > 1
        other.expected_error_ = estimation.mean_error(graph, posteriors)
        return other

    def _hierarchy(self) -> tuple[Graph | Groups, Ints, Hierarchy]:
        """Return the graph of all the data, its labels, and the merges of their states."""
        self._check_fitted()
        graph = moves = graph_of(self.counts_, self.n_jobs)
        labels = graph.labels(self.model_.decoding[graph.free])
        if self._move_model is not None:
            moves = Graph(Repeats(graph.whole()).explain(labels, self.n_states_).moves)
        return graph, labels, agglomerate(moves.flows(labels, self.n_states_), graph.first)

    @single_threaded()
    def check(self, X: Any = None, *, test_size: float = 0.2) -> ModelCheck:
        """Say how well a block model suits the data, for about the cost of a fit.

        A decoder with as many states is fitted afresh on part of `X` and scored on the rest. `X`
        defaults to `counts_`; pass the episodes themselves to hold out whole episodes. `test_size`
        is the share that is held out.
        """
        self._check_fitted()
        check_parameters(self)
        test_size = check_number("test_size", test_size, 0, 1, ends="()")
        rng = as_generator(self.random_state)
        if X is None:
            counts = whole_counts(self.counts_, "check", "Pass a part of the log as X.")
        else:
            counts = as_counts(X, n_jobs=self.n_jobs)
        train, test = split_counts(X, counts, test_size, rng)
        other = clone(self).set_params(
            split_samples=False, lingering=self._move_model is not None, random_state=rng
        )
        heights = self.selection_.log_likelihood[self.selection_.n_states == self._n_free]
        enough = CLOSE_ENOUGH * max(heights, default=math.inf)
        other._fit(train, min(self._n_free, count_free(train)), None, enough)
        return check_model(
            self.to_frame(),
            other.model_,
            train,
            test,
            counts,
            rng,
            lingering=other._probabilities if other._move_model else None,
        )

    def to_frame(self) -> pd.DataFrame:
        """Return a row per context: its id, state, the state's probability, and its visits."""
        self._check_fitted()
        counts = self.counts_
        sure = self.posteriors_[np.arange(len(self.labels_)), self.labels_]
        return pd.DataFrame(
            {
                "context": self.contexts_,
                "state": self.labels_,
                "probability": np.where(self.labels_ >= 0, sure, np.nan),
                "visits": arrivals_of(counts) + counts.starts,
            }
        )


def check_parameters(decoder: LatentStateDecoder) -> int | None:
    """Check a decoder's parameters, and return its number of states, or None for "auto"."""
    check_choice("method", decoder.method, ("auto", "spectral"))
    check_choice("svd_solver", decoder.svd_solver, SOLVERS)
    if not isinstance(decoder.lingering, bool | np.bool_) and decoder.lingering != "auto":
        raise ValueError(f"lingering must be 'auto', True or False, got {decoder.lingering!r}.")
    check_integer("max_states", decoder.max_states)
    check_number("effort", decoder.effort, 0, 1000, ends="(]")
    check_number("memory_limit", decoder.memory_limit, 0)
    if not isinstance(decoder.n_states, str):
        return check_integer("n_states", decoder.n_states)
    if decoder.n_states != "auto":
        raise ValueError(f"n_states must be an integer or 'auto', got {decoder.n_states!r}.")
    return None


@single_threaded()
def fit_states(decoder: LatentStateDecoder, log: Any) -> list[Warning]:
    """Fit `decoder`, and return the findings of which its `fit` would warn.

    It is for methods that decode as one of their steps, and know which findings matter.
    """
    return decoder._fit(log, check_parameters(decoder), None)


def _no_structure(counts: Counted, n_decoded: int) -> str:
    rate = counts.n_transitions / n_decoded
    found = f"Found no latent structure in {rate:.3g} transitions per context"
    if counts.n_actions > max(rate, MANY_ACTIONS):
        return (
            f"{found}, but that does not show that there is none. With {counts.n_actions} actions, "
            "more than a context tries, states can elude the search. Group similar actions, "
            "give some labels as init, or gather more data."
        )
    return (
        f"{found}: one state explains them as well. Either there is none, or finding it takes more "
        "data, fewer states or a larger effort."
    )
