"""One fit of the decoder, from checked arguments to labels and their posteriors."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast.decoding import estimation, spectral, warm
from bmdp_fast.decoding.graphs.contexts import Contexts
from bmdp_fast.decoding.graphs.graph import Graph
from bmdp_fast.decoding.graphs.local_search import Advance
from bmdp_fast.decoding.graphs.sharded import AnyGraph
from bmdp_fast.decoding.graphs.solution import Solution, assess
from bmdp_fast.decoding.lingering import Repeats, may_linger
from bmdp_fast.decoding.search.features import ContextFeatures, informed
from bmdp_fast.decoding.search.hierarchy import agglomerate
from bmdp_fast.decoding.search.loop import Search, SearchBudget
from bmdp_fast.decoding.search.uncertainty import averaged, pooled


class Request(NamedTuple):
    """What is asked for. `n_states` and `lingering` are None where the data are to decide.

    `given` holds a state, or -1, for each free context. `restarts` asks for posteriors that allow
    for other groupings, and `features` has a standardised row for each context.
    """

    n_states: int | None
    max_states: int
    method: str
    lingering: bool | None
    given: Ints | None
    restarts: bool = False
    features: Floats | None = None


class Decoding(NamedTuple):
    """The result, with the free states in their final order.

    `posteriors` are over the free states, `n_surplus` of which the data do not support. They
    are the mean of `n_groupings`.
    """

    labels: Ints
    posteriors: Floats
    structured: bool
    lingers: bool
    n_surplus: int
    n_groupings: int
    expected_error: float
    selection: dict[str, Array]
    n_iter: int
    converged: bool


def decode(
    graph: AnyGraph,
    advance: Advance,
    request: Request,
    budget: SearchBudget,
    rng: np.random.Generator,
) -> Decoding:
    """Fit the moves if the contexts linger, and all the transitions otherwise."""
    fitted, budget = None, replace(budget, advance=advance)
    if request.lingering is not False:
        fitted = _fit_moves(graph.whole(), request, budget, rng)
    search, found = fitted or _fit(graph, request, budget, rng)
    structured, n_surplus, rivals = search.structured(found), 0, list[Solution]()
    searched = structured and request.method == "auto"
    if searched and request.n_states:
        n_surplus = _surplus(search, found)
    if n_surplus and request.given is None:  # States also seem spare where a search is stuck.
        second = Search(search.graph, search.least, search.most, budget, rng, search.features)
        if (other := second.run()).evidence > found.evidence:
            search, found, n_surplus = second, other, _surplus(second, other)
    if searched and request.restarts and not n_surplus:
        groupings = search.groupings(found)
        # Given labels are continued, even where another grouping has more evidence.
        found = groupings[0] if request.given is None else found
        rivals = [each for each in groupings if each is not found]
    posteriors = averaged(graph, found, rivals) if rivals else found.posteriors
    if structured and search.features is not None:
        posteriors = informed(
            search.features, search.graph, posteriors, found.size, heard=found.propagated
        )
    found = found._replace(beliefs=posteriors)
    labels, order = _numbered(graph, found, request)
    if n_surplus:
        size = found.size - n_surplus
        groups = agglomerate(found.flows, graph.first, size - graph.first).groups(size)
        posteriors = pooled(posteriors, groups)
    posteriors = posteriors.take(graph.first + order, axis=1)  # Indexing would transpose them.
    if not structured:
        posteriors[:] = 1 / len(order)
    error = estimation.mean_error(graph, posteriors)
    if structured and request.n_states is None:
        error = search.candidates.expected_error(graph, found, labels, error)
    return Decoding(
        labels,
        posteriors,
        structured,
        fitted is not None,
        n_surplus,
        len(rivals) + 1,
        error,
        _selection(search, found),
        found.n_iter,
        found.converged,
    )


def _surplus(search: Search, found: Solution) -> int:
    """Return how many states a solution has beyond those that raise its evidence."""
    if search.at_peak:
        return 0
    first = search.graph.first
    return found.size - max(search.merged(found, first + 1).size, first + 2)


def _fit_moves(
    graph: Graph, request: Request, budget: SearchBudget, rng: np.random.Generator
) -> tuple[Search, Solution] | None:
    """Decode the moves, unless the data are to decide and show no need for it."""
    optional = request.lingering is None
    if optional and not may_linger(graph):
        return None
    repeats, one_state = Repeats(graph), (graph.labels(0), graph.first + 1)
    if optional and not repeats.exceed(*one_state):
        return None
    moves = Graph(repeats.explain(*one_state).moves, budget.n_threads)
    # With fewer states than the moves call for, the best summary is that of all the transitions.
    if optional and request.n_states and _wants_more(moves, request, budget, rng):
        return None
    search, found = _fit(moves, request, budget, rng)
    # Small states that lead to themselves also repeat their contexts.
    if optional and not repeats.exceed(found.labels, found.size):
        return None
    if found.size in (search.least, search.most) or request.method != "auto":
        return search, found
    # One state misjudges how often a busy context comes back, which can set it apart.
    moves = Graph(repeats.explain(found.labels, found.size).moves, budget.n_threads)
    again = Search(moves, search.least, search.most, budget, rng, search.features)
    again.settled = search.settled
    return again, again.merged(again.resume(found.labels, found.size), again.least)


def _wants_more(
    graph: Graph, request: Request, budget: SearchBudget, rng: np.random.Generator
) -> bool:
    """Tell whether the first structure found has more evidence with more states than asked for."""
    search, found = _fit(graph, request._replace(given=None), replace(budget, enough=0), rng)
    curve = search.candidates.curve
    return any(size > found.size and curve[size][0] > found.evidence for size in curve)


def _fit(
    graph: AnyGraph, request: Request, budget: SearchBudget, rng: np.random.Generator
) -> tuple[Search, Solution]:
    least = most = graph.first + (request.n_states or 1)
    if request.n_states is None:
        most = graph.first + min(request.max_states, len(graph.free), graph.max_states)
    features = None if request.features is None else ContextFeatures(request.features, graph)
    search = Search(graph, least, most, budget, rng, features)
    if most == search.one_state.size:
        return search, search.one_state
    start = None if request.given is None else warm.spread(graph.whole(), request.given, most)
    if request.method == "auto":
        return search, search.run() if start is None else search.resume(start, most)
    size = most if request.n_states else search.run().size
    if size == search.one_state.size:
        return search, search.one_state
    if start is None:
        n_states = size - graph.first
        start = spectral.initial_labels(
            graph.whole(), n_states, budget.svd_solver, rng, budget.n_threads
        )
    improved = spectral.improve(graph.whole(), start, size, None, budget.n_threads, budget.advance)
    return search, search.candidates.add(assess(graph, improved, with_prior=False))


def _numbered(graph: Contexts, found: Solution, request: Request) -> tuple[Ints, Ints]:
    """Return the final labels, and the order into which they put the free states."""
    first, size, labels = graph.first, found.size, found.labels.copy()
    if request.method == "auto":
        labels[graph.free] = first + found.posteriors[:, first:size].argmax(axis=1)[graph.free]
    estimation.fill_empty_states(graph, labels, size, found.posteriors)
    states = labels[graph.free] - first
    if request.given is None:
        order = estimation.by_visits(graph, states)
    else:
        order = warm.kept_numbers(request.given, states, size - first)
    return graph.labels(np.argsort(order)[states]), order


def _selection(search: Search, found: Solution) -> dict[str, Array]:
    """Tabulate the best evidence met at each size allowed, above that of one state."""
    curve, graph = search.candidates.curve, search.graph
    sizes = sorted(size for size in curve if search.least <= size <= search.most)
    if search.uncertain(found) and (fair := search.candidates.propagated):
        sizes = [size for size in sizes if size in fair or size in (search.least, found.size)]
    evidence, gains = (np.array([curve[size] for size in sizes]) - curve[graph.first + 1]).T
    return {
        "n_states": np.array(sizes) - graph.first,
        "log_likelihood": gains / graph.n_transitions,
        "evidence": evidence,
    }
