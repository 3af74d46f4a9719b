"""Transitions that lie elsewhere, in shards, and the totals that a decoder keeps of them.

The side that searches holds a few numbers per context. Each round sends the shards every label and
the flows, and gets back new labels or counts of flows. Posteriors are fetched only when asked for.

A shard never changes, and each function of a shard depends on its arguments alone. So a lost shard
can be built again, and a step repeated, with the same result. No function lets one context see what
another did in the same call, so it makes no difference where the contexts are cut into shards.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy.sparse as sp
from scipy.special import entr

from bmdp_fast._kernels import sweeps
from bmdp_fast._kernels.beliefs import UNIT, gather_messages
from bmdp_fast._kernels.counting import Edges
from bmdp_fast._kernels.mixing import mix_neighbours
from bmdp_fast._kernels.propagation import FLOOR, normalise
from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._kernels.vectors import WIDTH, padded
from bmdp_fast._support.frozen import read_only, replaced
from bmdp_fast._support.threads import single_threaded, spans
from bmdp_fast.data.counts import (
    Entries,
    TransitionCounts,
    counts_from_edges,
    edges_of,
    marked_endings,
)
from bmdp_fast.data.edges import frozen_edges
from bmdp_fast.data.endings import dead_codes, open_visits
from bmdp_fast.data.labelled import Labelled
from bmdp_fast.data.steps import tally
from bmdp_fast.decoding.graphs import flows as flow
from bmdp_fast.decoding.graphs.beliefs import Propagator, Sweep, log_softmax
from bmdp_fast.decoding.graphs.contexts import Contexts, free_classes
from bmdp_fast.decoding.graphs.endings import MAX_DEAD_ENDS, Endings, count_endings
from bmdp_fast.decoding.graphs.graph import Graph, Result, Shard, row_sums
from bmdp_fast.decoding.graphs.local_search import (
    SAFE_LEAD,
    Advance,
    Climber,
    exact_tables,
    score_table,
    silent,
)
from bmdp_fast.decoding.graphs.solution import Solution, fit_prior, hard_evidence, take_census
from bmdp_fast.tables.ids import terminal_codes

STAGES = 2  # Rounds per sweep. Moving everyone at once can oscillate.
RUN = 16  # Neighbouring codes that share a round, and so are read from memory together.
GATHERED = 2**14  # Contexts in one call of the kernel, after which Ctrl-C gets a turn.
STEP = 0.5  # The most of the way to its new belief that a context goes. More oscillates.
SHRINK = 0.6  # Of that step after an overshoot. Ten good sweeps make up for one.
FETCHED = 2**19  # Contexts whose posteriors travel together, since each hop holds a copy.


def as_shard(origin: int, leaving: Edges, arriving: Edges) -> Shard:
    """Return the shard with these edges, whose neighbours are codes among all the contexts."""
    departures, arrivals, _ = row_sums((frozen_edges(leaving), frozen_edges(arriving)), origin)
    return Shard(origin, leaving, arriving, departures, arrivals)


def sums(shard: Shard, n_actions: int) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    """Return each row's departures, arrivals, repeats and degree, and each action's transitions."""
    degrees = np.diff(shard.leaving[0] + shard.arriving[0]).astype(np.int32)
    by_action = np.bincount(shard.leaving[2], shard.leaving[3], n_actions).astype(np.int64)
    return *row_sums(shard.edges, shard.origin), degrees, by_action


def count_flows(shard: Shard, labels: Ints, n_actions: int, size: int) -> Ints:
    """Count the transitions [state, action, next state] that leave the shard."""
    counts = np.zeros((size, n_actions, size), np.int64)
    labels = np.require(labels, requirements="W")
    sweeps.count_blocks(shard.edges[0], shard.origin, 0, shard.n_rows, labels, counts)
    return counts


class Round(NamedTuple):
    """What every shard is told: all labels, their flows, and whom to score, as packed bits."""

    labels: Ints
    flows: Floats
    first: int
    quick: Array
    exact: Array


def as_round(
    labels: Ints, flows: Floats, first: int, *, quick: Ints | None = None, exact: Ints | None = None
) -> Round:
    """Return the round that gives the contexts in `quick` and in `exact` those kinds of score."""
    return Round(labels, flows, first, as_bits(quick, len(labels)), as_bits(exact, len(labels)))


def as_bits(contexts: Ints | None, n_contexts: int) -> Array:
    """Return a packed bit per context, or none if no context is chosen."""
    if contexts is None or not len(contexts):
        return np.zeros(0, np.uint8)
    chosen = np.zeros(n_contexts, dtype=bool)
    chosen[contexts] = True
    return np.packbits(chosen)


def _score(shard: Shard, told: Round) -> tuple[Ints, Floats, Floats]:
    """Return the rows asked for, and every row's scores and lead."""
    graph = shard.edges
    labels, origin = np.require(told.labels, requirements="W"), shard.origin
    scores = np.zeros((shard.n_rows, padded(told.flows.shape[1])), np.float32)
    leads, best = np.zeros(shard.n_rows, np.float32), np.empty(shard.n_rows, np.uint16)
    if len(quick := shard.rows(told.quick)):
        table = score_table(told.flows)
        sweeps.score_contexts(graph, origin, quick, labels, table, told.first, scores, leads, best)
    if len(exact := shard.rows(told.exact)):
        tables = exact_tables(told.flows)
        sweeps.exchange(graph, origin, exact, labels, told.first, *tables, scores, leads, False)
    return np.sort(np.append(quick, exact), kind="stable"), scores, leads


def proposed_states(shard: Shard, told: Round) -> tuple[Ints, Array]:
    """Return the best state of each context asked for, and whether its present one leads safely."""
    rows, scores, leads = _score(shard, told)
    best, moves = told.labels[shard.origin + rows], leads[rows] < 0
    best[moves] = told.first + scores[rows[moves], told.first : told.flows.shape[1]].argmax(axis=1)
    return best, np.packbits(leads[rows] >= SAFE_LEAD)


def drawn_states(shard: Shard, told: Round, power: float, seed: int) -> Ints:
    """Draw a state for each context asked for, in proportion to its likelihood to a `power`."""
    rows, scores, _ = _score(shard, told)
    weights = np.ascontiguousarray(scores[rows, told.first : told.flows.shape[1]].T)
    weights = np.exp(power * (weights - weights.max(axis=0))).cumsum(axis=0)
    # Each context has its own place in one stream.
    draws = np.random.Generator(np.random.PCG64(seed).advance(shard.origin)).random(shard.n_rows)
    return (told.first + (weights < draws[rows] * weights[-1]).sum(axis=0)).astype(np.uint16)


def mixed(shard: Shard, mixes: Floats, vectors: Ints) -> Floats:
    """Return the shard's rows of the product in `mix_neighbours`."""
    out = np.empty((shard.n_rows, WIDTH), np.float32)
    mix_neighbours(shard.edges, read_only(mixes), read_only(vectors), out)
    return out


def _believe(shard: Shard, told: Round, log_priors: Floats) -> tuple[Floats, Floats, float]:
    rows, scores, _ = _score(shard, told)
    labels = told.labels[shard.origin : shard.origin + shard.n_rows].copy()
    classes, confusion = free_classes(shard.arrivals, told.first), np.zeros(told.flows.shape[1:])
    normalise(scores, rows, classes, log_priors.copy(), labels, scores, confusion)
    visits = shard.departures[rows] + shard.arrivals[rows]
    return scores[rows], confusion, float(np.sum((1 - scores[rows, labels[rows]]) * visits))


def _posteriors(shard: Shard, told: Round, log_priors: Floats) -> Floats:
    """Return the posteriors of the contexts asked for, taking all other labels as true."""
    return _believe(shard, told, log_priors)[0]


def uncertainty(shard: Shard, told: Round, log_priors: Floats) -> tuple[Floats, float]:
    """Return the shard's part of a `Solution`'s confusion, and its visits expected to be wrong."""
    return _believe(shard, told, log_priors)[1:]


def updated_beliefs(
    shard: Shard,
    beliefs: Floats,
    table: Floats,
    field: Floats,
    log_priors: Floats,
    first: int,
    step: float,
) -> tuple[Floats, Ints, Ints, Ints]:
    """Return the shard's new beliefs and their mass, and the old ones' flows, evidence and change.

    All but the beliefs are in multiples of 1 / `UNIT`. `field` [action + 1, state] is the charge
    for each departure by an action, and for each arrival. Beliefs go a share `step` of the way.
    """
    n_actions, size, width = len(table) // 2, *table.shape[1:]
    beliefs, table = read_only(beliefs), read_only(table)
    scores, terms = np.zeros((shard.n_rows, width), np.float32), np.zeros(shard.n_rows)
    flows, work = np.zeros((n_actions, size, size), np.int64), np.empty((4, width), np.float32)
    for rows in spans(shard.n_rows, GATHERED):
        gather_messages(shard.edges, shard.origin, rows, table, beliefs, scores, terms, flows, work)

    indptr, _, actions, weights = shard.leaving
    leaving = sp.csr_array((weights, actions.astype(np.int32), indptr), (shard.n_rows, n_actions))
    old = beliefs[shard.origin : shard.origin + shard.n_rows]
    visits = shard.departures + shard.arrivals
    free = (visits > 0) & ~old[:, :first].any(axis=1)
    priors = log_priors[free_classes(shard.arrivals, first).clip(max=len(log_priors) - 1)]
    terms += free * np.sum(old * priors + entr(old), axis=1)
    logs = scores + priors - leaving @ field[:-1] - shard.arrivals[:, None] * field[-1]
    wanted = np.exp(np.maximum(log_softmax(logs[:, first:size]), FLOOR))
    new = old.copy()
    new[:, first:size] += step * free[:, None] * (wanted - old[:, first:size])
    units = np.rint(UNIT * new).astype(np.int64)
    change = np.maximum(new - old, 0).sum(axis=1) * visits
    totals = np.rint(UNIT * np.stack([terms, change])).astype(np.int64).sum(axis=1)
    return new, np.vstack([leaving.T @ units, shard.arrivals @ units]), flows, totals


def joined(shards: list[Shard]) -> Edges:
    """Return the leaving edges of all the shards as one."""
    sizes = np.concatenate([np.diff(shard.leaving[0]) for shard in shards])
    targets, actions, weights = map(
        np.concatenate, zip(*(shard.leaving[1:] for shard in shards), strict=True)
    )
    return np.append(0, np.cumsum(sizes)), targets, actions, weights


class CountTotals(Labelled):
    """The ids of some counts, and their sums by context and by group of contexts.

    Attributes
    ----------
    starts, departures, arrivals, repeats : (n,) arrays
        `repeats` are the transitions from a context to itself.
    groups : (n,) array
        The group of each context.
    flows : (A, groups, groups) array
        The transitions between the groups.
    endings : Endings or None
        The transitions that ended an episode outside the terminal contexts.
    """

    starts: Ints
    departures: Ints
    arrivals: Ints
    repeats: Ints
    groups: Ints
    flows: Floats
    endings: Endings | None

    def __init__(self, **fields: Any) -> None:
        self._set(**fields)

    @property
    def n_transitions(self) -> int:
        """Number of transitions, repeats included."""
        return int(self.departures.sum())

    def grouped(self, groups: Ints, flows: Floats) -> "CountTotals":
        """Return the totals with other groups."""
        return CountTotals(**vars(self) | {"groups": groups.astype(np.int32), "flows": flows})

    def __repr__(self) -> str:
        return (
            f"CountTotals({self.n_transitions} transitions, {self.n_contexts} contexts, "
            f"{self.n_actions} actions; the counts themselves stayed on a cluster)"
        )


class Groups(Contexts):
    """Contexts of which only totals are left, with the transitions between their groups.

    Labels that divide a group share its transitions out by their contexts' departures and arrivals.
    """

    counts: CountTotals

    def __init__(self, totals: CountTotals) -> None:
        super().__init__(totals, totals.departures, totals.arrivals, totals.repeats)

    def flows(self, labels: Ints, size: int, n_jobs: int | None = 1) -> Floats:
        groups, flows = self.counts.groups, self.counts.flows
        leaving, arriving = (
            tally(groups, labels, weights, (flows.shape[1], size))
            for weights in (self.counts.departures, self.arrivals)
        )
        for shares in (leaving, arriving):
            shares /= np.maximum(shares.sum(axis=1, keepdims=True), 1)
        return leaving.T @ flows @ arriving

    def whole(self) -> Graph:
        """Refuse a stage that needs all the transitions in one place."""
        raise ValueError("Only the totals of these transitions were kept.")


def graph_of(counts: TransitionCounts | CountTotals, n_jobs: int | None = 1) -> Graph | Groups:
    """Return the graph of a fitted decoder's counts."""
    return Groups(counts) if isinstance(counts, CountTotals) else Graph(counts, n_jobs)


def graph_endings(graph: Graph | Groups, dead_ends: Array) -> Endings | None:
    """Return what ended an episode outside the terminal contexts: a flag, or one of `dead_ends`."""
    if isinstance(graph, Groups):
        return graph.counts.endings
    dead = terminal_codes(graph.counts.context_ids, dead_ends)
    return count_endings(graph, graph.map_shards, marked_endings(graph.counts), dead)


def arrivals_of(counts: TransitionCounts | CountTotals) -> Ints:
    """Return the transitions that reach each context."""
    if isinstance(counts, CountTotals):
        return counts.arrivals
    _, targets, _, weights = edges_of(counts)
    return np.bincount(targets, weights, counts.n_contexts).astype(np.int64)


def whole_counts(
    counts: TransitionCounts | CountTotals, job: str, mend: str = ""
) -> TransitionCounts:
    """Return a decoder's counts, or say why `job` cannot be done without them."""
    if isinstance(counts, CountTotals):
        raise ValueError(
            f"{job} needs all the counts, but this decoder was fitted on a cluster and has only "
            f"their totals. {mend or 'Use a decoder fitted in this process, on part of the log.'}"
        )
    return counts


class Shards(Protocol):
    """Shards that cover the contexts in order. Counts of up to `size` edges fit in one place."""

    size: int

    def map(self, function: Callable[..., Result], *arguments: Any) -> list[Result]:
        """Call ``function(shard, *arguments)`` where each shard lies."""

    def gather(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call ``function(shards, *arguments)`` once, with a list of them all."""


class ShardedGraph(Contexts):
    """Contexts whose transitions are in shards."""

    counts: CountTotals
    in_memory = False

    def __init__(
        self,
        shards: Shards,
        context_ids: Array,
        action_ids: Array,
        starts: Ints,
        terminal: Ints,
        final: Ints,
        ended: Entries,
        declare: bool,
    ) -> None:
        """`terminal` holds codes. Those in `final` are terminal too, if nothing leaves them.

        With `declare`, so are a few dead ends. `ended` has the transitions that ended an episode.
        """
        self.shards = shards
        *by_context, by_action = zip(*shards.map(sums, len(action_ids)), strict=True)
        departures, arrivals, repeats, self.degrees = map(np.concatenate, by_context)
        for code in terminal[departures[terminal] > repeats[terminal]][:1]:
            raise ValueError(
                f"Transitions leave the terminal context {context_ids[code]}. Remove them, or "
                "leave that context out of terminal_contexts."
            )
        terminal = np.union1d(terminal, final[departures[final] == 0])
        dead = dead_codes(open_visits(starts, departures, arrivals, ended), departures, terminal)
        self.dead_ends = context_ids[dead]
        if declare and len(dead) <= MAX_DEAD_ENDS:
            terminal = np.union1d(terminal, dead)
        self.n_edges = int(self.degrees.sum()) // 2
        totals = CountTotals(
            context_ids=context_ids,
            action_ids=action_ids,
            terminal_contexts=context_ids[terminal],
            starts=starts,
            departures=departures,
            arrivals=arrivals,
            repeats=repeats,
            groups=np.zeros(len(context_ids), np.int32),
            flows=np.sum(by_action, axis=0, dtype=np.float64).reshape(-1, 1, 1),
        )
        super().__init__(totals, departures, arrivals, repeats)
        self.counts = replaced(totals, endings=count_endings(self, self.map_shards, ended, dead))

    def whole(self) -> Graph:
        """Refuse a stage that needs all the transitions in one place."""
        raise ValueError("These transitions are in shards, and cannot be read in one place.")

    def climber(self, labels: Ints, size: int, n_jobs: int) -> Climber:
        """Return a local search that starts from `labels`."""
        return ShardedAscent(self, labels, size, n_jobs)

    def propagator(self, beliefs: Floats, flows: Floats) -> Propagator:
        """Return belief propagation that starts from `beliefs`, whose expected flows are given."""
        return ShardedPropagator(self, beliefs, flows)

    def propagation_memory(self, size: int) -> int:
        """Return the bytes that belief propagation takes here: the old beliefs and the new."""
        return 8 * padded(size) * self.n_contexts

    def run(self, function: Callable[..., Result], advance: Advance, *arguments: Any) -> Result:
        """Call ``function(graph, advance, *arguments)`` on one worker if the transitions fit there.

        It then gets a `Graph`, on which every stage can run, but shows no progress.
        """
        if self.n_edges > self.shards.size:
            return function(self, advance, *arguments)
        return self.shards.gather(_run_whole, self.counts, function, arguments)

    def map_shards(
        self, n_jobs: int, function: Callable[..., Result], *arguments: Any
    ) -> list[Result]:
        """Call ``function(shard, *arguments)`` where each shard lies."""
        return self.shards.map(function, *arguments)

    def flows(self, labels: Ints, size: int, n_jobs: int | None = 1) -> Floats:
        counts = sum(self.shards.map(count_flows, labels, self.n_actions, size))
        return np.ascontiguousarray(np.transpose(counts, (1, 0, 2)), dtype=np.float64)

    def kept(self, labels: Ints, size: int) -> Groups:
        """Return what is still known of the counts when only the flows of `labels` are kept."""
        return Groups(self.counts.grouped(labels, self.flows(labels, size)))


AnyGraph = Graph | ShardedGraph


def stages(contexts: Ints, n_stages: int = STAGES) -> list[Ints]:
    """Divide contexts among the rounds of a sweep, each of which has some from every shard."""
    turns = (contexts // RUN % n_stages).astype(np.uint16)
    return [stage for turn in range(n_stages) if len(stage := contexts[turns == turn])]


def _run_whole(
    shards: list[Shard], totals: CountTotals, function: Callable[..., Result], arguments: Any
) -> Result:
    ids = totals.context_ids, totals.action_ids, totals.terminal_contexts
    graph = Graph(counts_from_edges(joined(shards), totals.starts, *ids))
    # A task that is run again must find its arguments, such as a random stream, as they were.
    with single_threaded():
        return function(graph, silent, *copy.deepcopy(arguments))


class ShardedAscent(Climber):
    """A climb over shards. Within a round, all its contexts move at once."""

    graph: ShardedGraph

    def quick_sweep(self, contexts: Ints) -> float:
        before = self.labels
        for stage in stages(contexts):
            self.labels = self._moved(stage, exact=False)
        if not np.array_equal(before, self.labels):
            self.flows = self.graph.flows(self.labels, self.flows.shape[1])
        return flow.gain(self.flows) - self.height

    def exact_sweeper(self) -> Callable[[Ints], float]:
        return self._exact_sweep

    def _exact_sweep(self, contexts: Ints) -> float:
        for stage in stages(contexts):
            labels = self._moved(stage, exact=True)
            movers = np.flatnonzero(labels != self.labels)
            # Each move alone gains, but busy contexts that move together can lose. Then fewer do.
            while len(movers):
                flows = self.graph.flows(labels, self.flows.shape[1])
                if flow.gain(flows) > flow.gain(self.flows):
                    self.labels, self.flows = labels, flows
                    break
                labels = labels.copy()
                labels[movers[::2]], movers = self.labels[movers[::2]], movers[1::2]
        return flow.gain(self.flows) - self.height

    def _moved(self, contexts: Ints, *, exact: bool) -> Ints:
        """Return the labels with `contexts` in their best states, and note which lead safely."""
        chosen = {"exact" if exact else "quick": contexts}
        told = as_round(self.labels, self.flows, self.graph.first, **chosen)
        parts, labels = self.graph.shards.map(proposed_states, told), self.labels.copy()
        labels[contexts] = np.concatenate([best for best, _ in parts])
        safe = np.concatenate([np.unpackbits(bits, count=len(best)) for best, bits in parts])
        self.leads[contexts] = SAFE_LEAD * safe
        return labels

    def solution(self, converged: bool) -> Solution:
        graph, size, free = self.graph, self.flows.shape[1], self.graph.free
        quick = np.setdiff1d(free, self.exact, assume_unique=True)
        told = as_round(self.labels, self.flows, graph.first, quick=quick, exact=self.exact)
        prior = fit_prior(graph, take_census(graph, self.labels, size))
        parts = graph.shards.map(uncertainty, told, prior.table)
        confusion = np.sum([part[0] for part in parts], axis=0)
        error = sum(part[1] for part in parts) / int(graph.visits[free].sum())
        posteriors = partial(_fetch_posteriors, graph, told, prior.table)
        evidence = hard_evidence(self.flows, prior, confusion)
        return Solution(
            self.labels, posteriors, self.flows, evidence, error, self.n_iter, converged, confusion
        )


class ShardedPropagator(Propagator):
    """Belief propagation in which a sweep sends the shards every belief, and all move at once."""

    def __init__(self, graph: ShardedGraph, beliefs: Floats, flows: Floats) -> None:
        self.graph, self.beliefs, self.step, self.bethe = graph, beliefs, STEP, -np.inf
        self.mass = flow.tables(flows, np.float64)[1]

    def sweep(self, flows: Floats, classes: Ints, log_priors: Floats) -> Sweep:
        # The shards work out their contexts' classes, which saves sending them.
        graph, size, total = self.graph, flows.shape[1], self.graph.n_transitions
        affinities = flow.affinities(flows)
        table = flow.as_table(affinities, affinities, 1)
        field, shares = np.zeros(self.mass.shape), self.mass[:, :size] / total
        field[:-1, :size] = affinities @ shares[-1]
        field[-1, :size] = np.einsum("as,ast->t", shares[:-1], affinities)
        expected = float(field[-1] @ self.mass[-1])
        parts = graph.shards.map(
            updated_beliefs, self.beliefs, table, field, log_priors, graph.first, self.step
        )
        beliefs, *sums = zip(*parts, strict=True)
        self.beliefs = np.concatenate(beliefs)
        self.mass, flows, (bethe, change) = (np.sum(each, axis=0) / UNIT for each in sums)
        swept = Sweep(flows, bethe + total - expected, change / (2 * total * self.step))
        # The evidence is that of the beliefs as they stand, so it falls only if they overshoot.
        self.step = (
            self.step * SHRINK if swept.bethe < self.bethe else min(self.step / SHRINK**0.1, STEP)
        )
        self.bethe = swept.bethe
        return swept


def _fetch_posteriors(graph: ShardedGraph, told: Round, log_priors: Floats) -> Floats:
    """Return the posteriors [context, padded state] of the contexts that a round scores."""
    posteriors = np.zeros((graph.n_contexts, log_priors.shape[1]), np.float32)
    for stage in stages(graph.free, -(-len(graph.free) // FETCHED)):
        wanted = as_bits(stage, graph.n_contexts)
        quick, exact = (bits & wanted[: len(bits)] for bits in (told.quick, told.exact))
        parts = graph.shards.map(_posteriors, told._replace(quick=quick, exact=exact), log_priors)
        posteriors[stage] = np.concatenate(parts)
    return posteriors
