"""Fitting a decoder, and all that a fitted one answers.

Nothing here imports scikit-learn, which takes longer than most fits, so the command need not.
"""

import copy
import math
import warnings
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.arguments import (
    check_choice,
    check_integer,
    check_number,
)
from bmdp_fast._support.progress import progress_bar
from bmdp_fast._support.seeds import Seed, as_generator
from bmdp_fast._support.threads import count_threads, single_threaded, threads_for
from bmdp_fast._support.warnings import NoStructureWarning
from bmdp_fast.data.alignment import known_entries
from bmdp_fast.data.counts import TransitionCounts, with_terminal_contexts
from bmdp_fast.data.endings import dead_ends
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.splitting import split_counts
from bmdp_fast.decoding import description, estimation, inputs, scoring, spectral, warm
from bmdp_fast.decoding.check import ModelCheck, check_model
from bmdp_fast.decoding.fitting import Request, decode
from bmdp_fast.decoding.graphs.contexts import Contexts, Counted, most_states
from bmdp_fast.decoding.graphs.graph import THREADED_EDGES, Graph, count_free
from bmdp_fast.decoding.graphs.sharded import (
    AnyGraph,
    Groups,
    ShardedGraph,
    arrivals_of,
    graph_endings,
    graph_of,
    whole_counts,
)
from bmdp_fast.decoding.lingering import Repeats
from bmdp_fast.decoding.search.hierarchy import Hierarchy, agglomerate
from bmdp_fast.decoding.search.loop import SearchBudget
from bmdp_fast.io.readers import as_counts
from bmdp_fast.linalg.svd import SOLVERS
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.smoothed_mdp import (
    MAX_CELLS,
    next_context_model,
    step_probabilities,
)
from bmdp_fast.tables.ids import as_contexts, lookup_known, preview

CLOSE_ENOUGH = 0.99  # The check's refit stops at this share of the decoder's own log-likelihood.
MANY_ACTIONS = 16  # Beyond these, an action's effect is too hard to guess for a start.


class Decoder:
    """All of `LatentStateDecoder`, which describes it, but its part in a scikit-learn pipeline."""

    def __init__(
        self,
        n_states: int | str = "auto",
        *,
        context_features: Any = None,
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
        self.context_features = context_features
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
        """Decode `X`: Episodes, TransitionCounts, a frame or a list of sequences. `y` is ignored.

        `init` gives labels to start from, as a Series or dict by id or as an array in the order of
        the sorted ids. Contexts may be left out or marked -1. States then keep their numbers.
        """
        n_states = check_parameters(self)
        return self._warn(self._fit(X, n_states, init, restarts=init is None, declare=not n_states))

    @single_threaded()
    def partial_fit(self, X: Any, y: None = None) -> Self:
        """Add data, which may bring new contexts and actions, and update from the present labels.

        States keep their numbers and the names that they were given. Until structure has been
        found, all the data are fitted afresh.
        """
        if not hasattr(self, "counts_"):
            return self.fit(X)
        check_parameters(self)
        counts = whole_counts(self.counts_, "partial_fit", "Decode the old and new data together.")
        # The new data may show that episodes go on from a dead end after all.
        declared = counts.terminal_contexts[~np.isin(counts.terminal_contexts, self.dead_ends_)]
        counts, declare = with_terminal_contexts(counts, declared), self._declares_dead_ends()
        _, added, n_copies = inputs.without_copies(inputs.as_log(X), self.n_jobs)
        counts, n_copies = counts + added, n_copies + self.n_copies_
        if self.has_structure_:
            n_states, labels = self._n_free, pd.Series(self.labels_, index=self.contexts_)
            names, terminal = self._names, self.counts_.terminal_contexts
            init = labels.where(labels < n_states, -1)
            findings = self._fit(
                counts, n_states, init, restarts=self.n_groupings_ > 1, declare=declare
            )
            self._names[:n_states] = names[:n_states]
            states = self.predict(terminal)
            self._names[states[states >= n_states]] = names[n_states:][states >= n_states]
        else:
            asked = check_parameters(self)
            findings = self._fit(counts, asked, None, restarts=True, declare=declare)
        self.n_copies_: int = n_copies
        return self._warn(findings)

    def _declares_dead_ends(self) -> bool:
        """Tell whether dead ends get states of their own. A number that was asked for is kept."""
        kept = np.isin(self.dead_ends_, self.counts_.terminal_contexts).any()
        return self.n_states == "auto" or bool(kept)

    def _read(
        self, data: Any
    ) -> tuple[inputs.Log, TransitionCounts, inputs.FeatureTable | None, int]:
        """Return the log without its copies, its counts, the features, and the number of copies."""
        log, counts, n_copies = inputs.without_copies(inputs.as_log(data), self.n_jobs)
        if self.context_features is None:
            return log, counts, None, n_copies
        features = inputs.read_features(self.context_features, counts)
        return log, inputs.with_ids(counts, features.ids), features, n_copies

    def _fit(
        self,
        data: Any,
        n_states: int | None,
        init: Any,
        *,
        restarts: bool = False,
        declare: bool = False,
        enough: float = math.inf,
    ) -> list[Warning]:
        """Set the fitted attributes, and return the findings.

        With `declare`, a few dead ends are made terminal contexts.
        """
        n_threads = count_threads(self.n_jobs)
        # A stream of our own can spawn others, whatever kind of generator the user passed.
        rng = np.random.default_rng(as_generator(self.random_state).integers(2**63))
        graph: AnyGraph
        if isinstance(data, ShardedGraph):
            graph, features, rows, n_copies = data, None, None, 0
            dead = data.dead_ends
        else:
            log, counts, features, n_copies = self._read(data)
            dead = dead_ends(counts)
            if declare:
                counts = inputs.with_few_dead_ends(counts, dead, n_states or 1)
            training, rows = counts, None if features is None else features.rows_of(counts)
            if self.split_samples:
                training, held_out = _split(log, counts, 0.5, rng)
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
            request = Request(
                n_states, int(self.max_states), self.method, lingering, given, restarts, rows
            )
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
        labels = found.labels
        described: Ints = graph.free[:0]
        if features is not None and found.structured:
            described = estimation.unvisited(graph)
            labels[described] = graph.first + found.posteriors[described].argmax(axis=1)
        self.dead_ends_: Array = dead
        self._set_states(
            graph, source, labels, found.posteriors, described, found.lingers, n_threads
        )
        self.counts_: Any = counts if self.split_samples else kept.counts
        self.contexts_ = self.counts_.context_ids
        self.has_structure_, self.expected_error_ = bool(found.structured), found.expected_error
        self.converged_, self.n_iter_ = bool(found.converged), found.n_iter
        self._selection, self.n_groupings_ = found.selection, found.n_groupings
        self.n_copies_ = n_copies
        self.__dict__.pop("selection_", None)
        if features is not None and rows is not None and found.structured:
            self._names[: self._n_free] = description.names_by_features(
                features, rows, self.contexts_, found.posteriors, self.labels_, graph.visits
            )
        return self._cautions(n_states, found.n_surplus)

    def _set_states(
        self,
        graph: Contexts,
        source: Graph | Groups,
        labels: Ints,
        posteriors: Floats,
        described: Ints,
        lingers: bool,
        n_threads: int = 1,
    ) -> None:
        """Set all that follows from the labels of `graph`, estimating the model from `source`.

        The `described` contexts have their labels from features alone.
        """
        size = graph.first + posteriors.shape[1]
        flows = source.flows(labels, size, n_threads)
        self.model_, self.n_states_ = (
            estimation.plug_in(source, labels, size, flows=flows, described=described),
            size,
        )
        self._endless_model: BlockMDP | None = None  # Also of the transitions that end episodes.
        if (endings := graph_endings(source, self.dead_ends_)) is not None:
            self._endless_model = self.model_
            self.model_ = estimation.plug_in(
                source, labels, size, flows=flows, described=described, endings=endings
            )
        self.labels_ = estimation.public_labels(graph, labels, size)
        self.labels_[described] = labels[described] - graph.first
        self._names: Array = np.full(size, "", dtype=object)
        self.__dict__.pop("_predictor", None)
        self.posteriors_ = estimation.public_posteriors(graph, posteriors, self.labels_)
        self.stay_probabilities_: Floats = np.zeros(graph.n_contexts)
        self._move_model: BlockMDP | None = None
        if lingers:
            self.stay_probabilities_, moves = Repeats(source.whole()).explain(labels, size)
            self._move_model = estimation.plug_in(Graph(moves), labels, size, described=described)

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
            from sklearn.exceptions import ConvergenceWarning

            message = (
                f"Labels were still changing after {self.n_iter_} sweeps. Raise effort, or ask for "
                "fewer states."
            )
            return [ConvergenceWarning(message)]
        return []

    @cached_property
    def selection_(self) -> pd.DataFrame:
        """The evidence at each number of states. A frame takes a tenth of a small fit's time."""
        return pd.DataFrame(self._selection)

    @property
    def _n_free(self) -> int:
        """The number of states that are not terminal."""
        return self.n_states_ - len(self.counts_.terminal_contexts)

    def _check_fitted(self) -> None:
        if not hasattr(self, "model_"):
            from sklearn.exceptions import NotFittedError

            raise NotFittedError("This LatentStateDecoder is not fitted yet. Call fit first.")

    def predict(self, ids: Any) -> Any:
        """Return the state of each context id, or -1 for one with no transition and no features.

        `ids` may also be whatever `fit` takes. A frame gets a state for each row, `Episodes` for
        each row of their `to_frame`, and counts for each of their `context_ids`. Sequences of
        unequal lengths get a list of arrays.
        """
        self._check_fitted()
        codes, cuts = inputs.asked_codes(self.contexts_, ids)
        states = np.where(codes >= 0, self.labels_[codes], -1)
        return states if cuts is None else np.split(states, cuts)

    def predict_proba(self, ids: Any) -> Any:
        """Return each id's posterior over the states; for an unknown id, the states' shares.

        `ids` is as in `predict`.
        """
        self._check_fitted()
        codes, cuts = inputs.asked_codes(self.contexts_, ids)
        return self._posteriors(codes) if cuts is None else np.split(self._posteriors(codes), cuts)

    def _posteriors(self, codes: Ints) -> Floats:
        rows = self.posteriors_[codes].astype(np.float64)
        if (codes < 0).any():
            rows[codes < 0] = estimation.state_shares(self.posteriors_, self.labels_, self.counts_)
        return rows / rows.sum(axis=-1, keepdims=True)

    @property
    def state_names_(self) -> Array:
        """The name of each state."""
        self._check_fitted()
        weights = (arrivals_of(self.counts_) + self.counts_.starts) * self._sure
        typical = description.typical_contexts(self.labels_, weights, self.n_states_)
        return description.state_names(self.contexts_, typical, self._names)

    @property
    def _sure(self) -> Floats:
        """The probability of each context's label."""
        return self.posteriors_[np.arange(len(self.labels_)), self.labels_]

    def rename_states(self, names: Any) -> Self:
        """Give states the names that tables and pictures will show, and return the decoder.

        `names` is a list with a name for every state, or a dict by number or by present name.

        Examples
        --------
        >>> import bmdp_fast as bf
        >>> log = [["home", "shoe", "cart", "home"], ["ad", "hat", "cart"], ["home", "hat"]]
        >>> decoder = bf.LatentStateDecoder(3, random_state=0).fit(50 * log)
        >>> decoder.rename_states({"hat, shoe": "products"}).state_names_.tolist()
        ['home, ad', 'products', 'cart']
        """
        self._names = description.renamed(self.state_names_, self._names, names)
        return self

    @single_threaded()
    def describe(self) -> pd.DataFrame:
        """Return a row for each state.

        The columns are its `name`, its number of `contexts`, its share of the `visits`, its
        `firmness`, which is the mean probability of its contexts' labels, the share of its visits
        at which an episode `ends`, where it mostly `leads_to`, and its most `typical` contexts.

        Examples
        --------
        >>> import bmdp_fast as bf
        >>> log = [["home", "shoe", "cart", "home"], ["ad", "hat", "cart"], ["home", "hat"]]
        >>> decoder = bf.LatentStateDecoder(3, random_state=0).fit(50 * log)
        >>> decoder.describe().set_index("name").leads_to.to_dict()["hat, shoe"]
        'cart 67%; (end) 33%'
        """
        names, graph = self.state_names_, graph_of(self.counts_, self.n_jobs)
        return description.describe_states(graph, self.labels_, self._sure, names)

    @single_threaded()
    def state_transitions(self) -> pd.DataFrame:
        """Return the share of each state's visits that lead to each state, or to the "(end)".

        Rows and columns are named. Actions count as often as they were logged, and an episode ends
        at its last context, whether it terminated there or was cut off.
        """
        names, graph = self.state_names_, graph_of(self.counts_, self.n_jobs)
        table = description.chances(*description.moves_and_endings(graph, self.labels_, len(names)))
        columns = pd.Index([*names, description.END], name="next_state")
        return pd.DataFrame(table, pd.Index(names, name="state"), columns)

    @single_threaded()
    def reach(self, contexts: Any = None, *, states: Any = None) -> pd.DataFrame:
        """Return each state's chance of reaching a goal before the episode ends, and how soon.

        It follows the chain of `state_transitions`, in which the goal is set apart from its state.

        Parameters
        ----------
        contexts : id or list of ids, optional
            The goal is any one of these.
        states : state or list of states, optional
            The goal is any context of these, which are given by number or by name.

        Returns
        -------
        DataFrame
            A row for each state by name, and a last one for the "(start)" of an episode. It has
            the `chance`, and the expected `steps` of the episodes that get there. The row of a
            state is for its contexts other than the goal, and than those that are never left.

        Examples
        --------
        >>> import bmdp_fast as bf
        >>> log = [["home", "shoe", "cart", "home"], ["ad", "hat", "cart"], ["home", "hat"]]
        >>> decoder = bf.LatentStateDecoder(3, random_state=0).fit(50 * log)
        >>> decoder.reach("cart").loc["hat, shoe"].round(2).to_dict()
        {'chance': 0.67, 'steps': 1.0}
        """
        names, goals = self.state_names_, np.zeros(len(self.labels_), dtype=bool)
        if contexts is not None:
            named = list(contexts) if isinstance(contexts, set | frozenset) else contexts
            named = as_contexts(self.contexts_, "contexts", named)
            goals[lookup_known(self.contexts_, "contexts", named)] = True
        if states is not None:
            goals |= np.isin(self.labels_, description.state_numbers("states", names, states))
        if not goals.any():
            raise ValueError("Name a goal to reach: some contexts, or some states.")
        graph = graph_of(self.counts_, self.n_jobs)
        return description.reach_table(graph, self.labels_, names, goals)

    @single_threaded()
    def score_samples(self, X: Any, *, per: str = "episode") -> pd.Series:
        """Return how likely each episode or step of a log is, in nats. Low scores are surprises.

        The model is the `SmoothedMDP` of the fit, in which each context's own transitions count as
        far as they predict better than its state's. The first call estimates it. Unlike `score`,
        this leaves nothing out: an unknown id is as unlikely as a context that was never reached.

        Parameters
        ----------
        X : Episodes, DataFrame or list of sequences
        per : {"episode", "step"}
            A step's score is the log-probability of its context, given the context and the action
            before it, if any. An episode's is the mean over its steps.

        Returns
        -------
        Series
            By episode id, or by episode id and step.

        Examples
        --------
        >>> import bmdp_fast as bf
        >>> log = [["home", "shoe", "cart", "home"], ["ad", "hat", "cart"], ["home", "hat"]]
        >>> decoder = bf.LatentStateDecoder(3, random_state=0).fit(50 * log)
        >>> scores = decoder.score_samples([["home", "hat"], ["hat", "home"], ["home", "admin"]])
        >>> (scores > -1).tolist()
        [True, False, False]
        """
        self._check_fitted()
        check_choice("per", per, ("episode", "step"))
        if not isinstance(log := inputs.as_log(X), Episodes):
            raise TypeError("X holds counts, and no episodes to score. Use score for counts.")
        scores = scoring.step_scores(log, self.counts_, self._predictor or self._probabilities)
        return (scoring.by_episode if per == "episode" else scoring.by_step)(log, scores)

    @cached_property
    def _predictor(self) -> scoring.Predictor | None:
        """The smoothed model, unless the counts stayed on a cluster or are past its limit."""
        counts = self.counts_
        cells = max(counts.n_contexts, (self.n_states_ + 1) ** 2) * counts.n_actions
        if not isinstance(counts, TransitionCounts) or cells > MAX_CELLS:
            return None
        return partial(step_probabilities, next_context_model(counts, self.labels_))

    def score(self, X: Any, y: None = None) -> float:
        """Return the mean log-probability, in nats, of each transition's next context.

        Transitions with a context or an action that `model_` does not have are left out.
        """
        self._check_fitted()
        counts = as_counts(inputs.as_log(X), n_jobs=self.n_jobs)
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
        model = self._move_model or self._endless_model or self.model_
        moves = estimation.probabilities(model, sources, actions, targets)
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
        lost, names = np.cumsum(np.maximum(hierarchy.losses, 0)), self.state_names_
        return pd.DataFrame(
            {
                "n_states": np.arange(self._n_free - 1, 0, -1),
                "merged": hierarchy.merges[:, 1] - graph.first,
                "into": hierarchy.merges[:, 0] - graph.first,
                "explained": 1 - lost / max(lost[-1:].sum(), 1e-300),
                "merged_name": names[hierarchy.merges[:, 1] - graph.first],
                "into_name": names[hierarchy.merges[:, 0] - graph.first],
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
        other = copy.copy(self)
        other.n_states = n_states
        lingers = self._move_model is not None
        labels, unvisited = graph.labels(groups[states]), estimation.unvisited(graph)
        described = unvisited[self.labels_[unvisited] >= 0]
        labels[described] = graph.first + groups[self.labels_[described]]
        other._set_states(graph, graph, labels, posteriors, described, lingers)
        other._names[:n_states] = description.merged_names(self._names[: self._n_free], groups)
        other._names[n_states:] = self._names[self._n_free :]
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
            X = whole_counts(self.counts_, "check", "Pass a part of the log as X.")
        log, counts, *_ = self._read(X)
        if self._declares_dead_ends():
            counts = inputs.with_few_dead_ends(counts, dead_ends(counts), self._n_free)
        train, test = _split(log, counts, test_size, rng)
        other = copy.copy(self)
        other.split_samples, other.lingering = False, self._move_model is not None
        other.random_state = rng
        heights = self._selection["log_likelihood"][self._selection["n_states"] == self._n_free]
        enough = CLOSE_ENOUGH * max(heights, default=math.inf)
        other._fit(train, min(self._n_free, count_free(train)), None, enough=enough)
        return check_model(
            self.describe(),
            other._endless_model or other.model_,
            train,
            test,
            counts,
            rng,
            lingering=other._probabilities if other._move_model else None,
        )

    def to_frame(self) -> pd.DataFrame:
        """Return a row per context: its id, state, the state's probability, visits and name."""
        names, counts = self.state_names_, self.counts_
        return pd.DataFrame(
            {
                "context": self.contexts_,
                "state": self.labels_,
                "probability": np.where(self.labels_ >= 0, self._sure, np.nan),
                "visits": arrivals_of(counts) + counts.starts,
                "name": pd.Categorical.from_codes(self.labels_, pd.Index(names.tolist())),
            }
        )


def check_parameters(decoder: Decoder) -> int | None:
    """Check a decoder's parameters, and return its number of states, or None for "auto"."""
    check_choice("method", decoder.method, ("auto", "spectral"))
    check_choice("svd_solver", decoder.svd_solver, SOLVERS)
    if not isinstance(decoder.lingering, bool | np.bool_) and decoder.lingering != "auto":
        raise ValueError(f"lingering must be 'auto', True or False, got {decoder.lingering!r}.")
    if decoder.method == "spectral" and decoder.context_features is not None:
        raise ValueError("The paper's method takes no context_features. Use method='auto'.")
    check_integer("max_states", decoder.max_states)
    check_number("effort", decoder.effort, 0, 1000, ends="(]")
    check_number("memory_limit", decoder.memory_limit, 0)
    if not isinstance(decoder.n_states, str):
        return check_integer("n_states", decoder.n_states)
    if decoder.n_states != "auto":
        raise ValueError(f"n_states must be an integer or 'auto', got {decoder.n_states!r}.")
    return None


@single_threaded()
def fit_states(decoder: Decoder, log: Any) -> list[Warning]:
    """Fit `decoder`, and return the findings of which its `fit` would warn.

    It is for methods that decode as one of their steps, and know which findings matter. It makes
    no restarts, so its posteriors describe only the grouping that it found. The log's terminal
    contexts stay as they are.
    """
    return decoder._fit(log, check_parameters(decoder), None)


def _split(
    log: inputs.Log, counts: TransitionCounts, test_size: float, rng: np.random.Generator
) -> tuple[TransitionCounts, TransitionCounts]:
    """Return training and test counts, with the ids and the terminal contexts of `counts`."""
    train, test = (
        with_terminal_contexts(inputs.with_ids(part, counts.context_ids), counts.terminal_contexts)
        for part in split_counts(log, counts, test_size, rng)
    )
    return train, test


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
