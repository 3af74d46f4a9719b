"""The default decoder's search: one loop that proposes, improves, and keeps the best evidence.

A proposal is a fresh start, or the best solution so far with each state split at random. It is
improved, its most alike states are merged, and it is improved again. The merging stops at the
number of states asked for, or else where the evidence peaks. That cures the usual local optimum,
in which one true state is split while two others share a label.

Labels are improved by climbing the likelihood. Where that leaves many of them uncertain, or finds
nothing, it is fitting noise, and belief propagation takes over. That, and the spectral start, need
all the transitions in one place, so a graph in shards, like one past the memory limit, starts
from annealed labels instead.

Budgets are counted in edges and states, never in seconds, so one seed gives one result.
"""

import math
from dataclasses import dataclass

import numpy as np

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._kernels.vectors import padded
from bmdp_fast.decoding.graphs import flows as flow
from bmdp_fast.decoding.graphs.local_search import MAX_SWEEPS, Advance, silent
from bmdp_fast.decoding.graphs.sharded import AnyGraph
from bmdp_fast.decoding.graphs.solution import Solution, one_state
from bmdp_fast.decoding.search import propagation, starts
from bmdp_fast.decoding.search.hierarchy import agglomerate, evidence_path
from bmdp_fast.decoding.search.uncertainty import Candidates

MIN_EVIDENCE = 1.0  # Nats above one state that count as structure.
MIN_GAIN = 5e-3  # A round must add this share of the evidence to count as progress.
TELLING = 0.95  # With less of the final evidence, a proposal was too rough to show the peak.
LOW_ERROR = 0.015  # Below this `edge_error`, belief propagation would change next to nothing.
LOW_ERROR_IF_SMALL = 0.0015  # It still learns the states' shares, which climbing ignores.
HIGH_ERROR = 0.05  # Above it, climbing fits noise, so proposals are propagated too.
# Weak structure shows only with about the right number of states, so starts try these in turn.
GUESSED_STATES = 8, 8, 2, 4, 8, 3
LEAN_STATES = 2, 16, 4, 8
# A proposal doubles the states, but adds at most so many or a quarter, whichever is more.
SPARE_CLIMBED, SPARE_PROPAGATED = 64, 4
PROBED_STATES = 3  # The probe finds divisions in two, which is a good start for up to so many.
ROUGH_CLIMB, ROUGH_PROPAGATION = 12, 50  # Sweeps of a proposal, which need only show what to merge.
# Rounds in a row that may fail, on a large log and on a small one, where they are cheap.
CLIMBING_PATIENCE, PROPAGATING_PATIENCE = (1, 12), (5, 10)
CONFIRMATION = 3  # Failed rounds that one counts for if it finds the best solution again.
PATIENT_WORK = 4e6  # Edges times states that failed rounds may take, between those limits.


@dataclass(frozen=True)
class SearchBudget:
    """What a search may spend. It ends early at `enough` log-likelihood per transition."""

    effort: float = 1.0
    memory_limit: float = math.inf
    svd_solver: str = "auto"
    n_threads: int = 1
    advance: Advance = silent
    enough: float = math.inf


class Search:
    """A search for a solution whose size, terminal states included, is from `least` to `most`.

    Attributes
    ----------
    one_state : the solution that every other must beat.
    candidates : what has been tried.
    at_peak : whether the last proposal, with states to spare, had most evidence at its final size.
    """

    def __init__(
        self, graph: AnyGraph, least: int, most: int, budget: SearchBudget, rng: np.random.Generator
    ) -> None:
        self.graph, self.least, self.most, self.budget, self.rng = graph, least, most, budget, rng
        self.one_state = one_state(graph, budget.n_threads)
        self.candidates, self.at_peak = Candidates(self.one_state), False

    def structured(self, found: Solution) -> bool:
        """Tell whether a solution beats one state."""
        return found.evidence > self.one_state.evidence + MIN_EVIDENCE

    def run(self) -> Solution:
        """Return the best solution found."""
        best, failures, n_fresh = self.one_state, 0, 0
        while self.most > self.one_state.size and failures < self._patience(best):
            if self.structured(best) and failures % 2 == 0:
                proposal = self._split(best)
            else:
                proposal, n_fresh = self._fresh(best, n_fresh), n_fresh + 1
            found = self.merged(proposal, self.least)
            before, best = best, max(best, found, key=self._merit)
            if not self.structured(best):
                failures += 1
                continue
            gain = found.evidence - before.evidence
            margin = MIN_EVIDENCE + MIN_GAIN * (best.evidence - self.one_state.evidence)
            # Where hard labels cannot show the peak, a second way to the same evidence must do.
            confirmed = gain < margin if self.uncertain(best) else self.at_peak
            confirmed = confirmed and gain > -margin
            if (confirmed and self.least == self.most) or self._enough(best):
                break
            failures += CONFIRMATION if confirmed else 1
            if gain > margin or best.size > before.size:
                failures = 0
        small = self._work(best) * best.size < PATIENT_WORK
        if self.structured(best) and not best.propagated:
            refined = self._refined(best, LOW_ERROR_IF_SMALL if small else LOW_ERROR)
            best = max(best, refined, key=self._merit)
        return best

    def _enough(self, found: Solution) -> bool:
        height = flow.gain(found.flows) - flow.gain(self.one_state.flows)
        return height > self.budget.enough * self.graph.n_transitions

    def _merit(self, found: Solution) -> tuple[int, float]:
        """Rank solutions. Without structure, most evidence goes to labels that say nothing at all.

        If states are asked for even so, the best guess is the likeliest that propagation found.
        """
        if self.structured(found):
            return 3, found.evidence
        if found.size == self.one_state.size:
            return (2 if self.least == found.size else -1), 0
        return int(found.propagated), flow.gain(found.flows)

    def resume(self, labels: Ints, size: int) -> Solution:
        """Improve given labels, with no restarts and no regrouping."""
        found = self._climb(labels, size)
        # On scant data, hard moves fit noise and lose some of what the given labels knew.
        if self.uncertain(found) and self._can_propagate(size):
            return self._propagate(labels, size)
        return self._refined(found)

    def merged(self, found: Solution, least: int) -> Solution:
        """Merge states for as long as the evidence rises or they are too many, but keep `least`."""
        if found.propagated and found.error < LOW_ERROR:
            found = self._climb(found.labels, found.size)
        widest, first, self.at_peak = found, self.graph.first, False
        if found.propagated:
            return self._merged_by_propagation(found, least)
        paths = []
        while True:
            hierarchy = agglomerate(found.flows, first, max(least - first - 1, 1))
            path = evidence_path(self.graph, found, hierarchy)
            paths.append((found, path, hierarchy.losses))
            peak = found.size - int(path.argmax())
            size = min(max(peak, least), self.most)
            if size == self.one_state.size:
                found = self.one_state
                break
            if found is not widest and size == found.size:
                break
            found = self._climb(hierarchy.groups(size)[found.labels], size)
            if size == least:
                top = peak == size or (peak > size and found.evidence > path.max())
                heights = np.array([path.max(), found.evidence]) - self.one_state.evidence
                telling = size < widest.size and heights[0] > TELLING * heights[1]
                self.at_peak = bool(top and telling and found.error < HIGH_ERROR)
                break
        for each in paths:
            self.candidates.add_merges(*each, below=found.evidence)
        # While no state is to spare, more of them are a cheaper cure for uncertain labels.
        growing = found.size == widest.size < self.most
        if self.structured(found) and not growing and (found := self._refined(found)).propagated:
            return self._merged_by_propagation(found, least)
        return found

    def _merged_by_propagation(self, found: Solution, least: int) -> Solution:
        """Merge a pair at a time, since only a refit can tell what a merge does to the evidence."""
        first = self.graph.first
        while found.size > max(least, first + 2):
            if found.size <= self.most and not self.structured(found):
                break
            size = min(found.size - 1, self.most)
            groups = agglomerate(found.flows, first, size - first).groups(size)
            smaller = self._propagate(groups[found.labels], size)
            if found.size <= self.most and smaller.evidence < found.evidence:
                break
            found = smaller
        return found

    def _split(self, best: Solution) -> Solution:
        """Propose the best solution with its states split."""
        size = self._widened(best.size, SPARE_PROPAGATED)
        # A state that propagation can only just tell apart is lost on hard labels.
        wanted = best.propagated and (self.least < self.most or self.uncertain(best))
        propagating = wanted and self._can_propagate(size)
        size = size if propagating else self._widened(best.size, SPARE_CLIMBED)
        labels = starts.split(self.graph, best.labels, best.size, size, self.rng)
        if propagating:
            return self._propagate(labels, size, max_sweeps=ROUGH_PROPAGATION)
        return self._climb(labels, size, rough=True)

    def _fresh(self, best: Solution, turn: int) -> Solution:
        """Propose a new start: random, then spectral, then whichever suits the data."""
        graph, rng, first, size = self.graph, self.rng, self.graph.first, self.most
        if self.least < size and self.structured(best):
            size = min(best.size + 1 + turn % 2, size)
        elif self.least < size:
            size = min(first + GUESSED_STATES[turn % len(GUESSED_STATES)], size)
        limit, whole = self.budget.memory_limit, graph.in_memory
        if turn == 1 and whole and starts.joint_memory(self.graph.whole(), size - first) <= limit:
            labels = starts.joint_start(
                self.graph.whole(), size - first, self.budget.svd_solver, rng
            )
            found = self._climb(labels, size)
            if self.structured(found) or not self._can_propagate(size):
                return found
            return self._propagate(labels, size)
        if turn and self.uncertain(best) and not self._can_propagate(size):
            return self._lean(turn)
        if turn == 0 or not (self.uncertain(best) and self._can_propagate(size)):
            size = self._widened(size, SPARE_CLIMBED)
            return self._climb(starts.at_random(graph, size, rng), size, rough=True)
        if size - first <= PROBED_STATES and turn % 2 == 0:
            labels = starts.probed(self.graph.whole(), size, self._patience(best), rng)
            return self._propagate(labels, size)
        guess = starts.random_flows(graph, size, rng)
        return self._propagate(starts.at_random(graph, size, rng), size, guess)

    def _lean(self, turn: int) -> Solution:
        """Propose annealed labels, from a guess at p or from power iteration in turn."""
        graph, rng, size = self.graph, self.rng, self._widened(self.most, SPARE_PROPAGATED)
        if self.least < self.most:
            size = min(graph.first + LEAN_STATES[turn % len(LEAN_STATES)], size)
        budget = rng, self.budget.n_threads, self.budget.advance
        if turn % 2:
            labels, flows = (
                starts.at_random(graph, size, rng),
                starts.random_flows(graph, size, rng),
            )
        else:
            labels = starts.by_power_iteration(graph, size, *budget)
            flows = graph.flows(labels, size, self.budget.n_threads)
        return self._climb(starts.annealed(graph, labels, flows, *budget), size, rough=True)

    def _widened(self, size: int, spare: int) -> int:
        n_states = size - self.graph.first
        spare = min(n_states, max(spare, n_states // 4), len(self.graph.free) - n_states)
        return size + spare

    def uncertain(self, found: Solution) -> bool:
        """Tell whether a solution is beyond the judgement of hard labels."""
        return found.error > HIGH_ERROR or not self.structured(found)

    def _patience(self, best: Solution) -> int:
        """Return how many rounds in a row may fail."""
        work = self._work(best)
        if self.uncertain(best):
            rounds = np.clip(PATIENT_WORK / (work * padded(best.size)), *PROPAGATING_PATIENCE)
        elif self.least == self.most:
            rounds = np.clip(PATIENT_WORK / work, *CLIMBING_PATIENCE)
        else:
            rounds = CLIMBING_PATIENCE[0]  # A state more makes up for a poor grouping.
        return math.ceil(self.budget.effort * rounds)

    def _work(self, found: Solution) -> int:
        """Return the cost of a sweep, in which a context counts as four edges."""
        return (self.graph.n_edges + 4 * len(self.graph.free)) * padded(found.size)

    def _can_propagate(self, size: int) -> bool:
        graph, limit = self.graph, self.budget.memory_limit
        return graph.in_memory and propagation.memory_needed(graph.whole(), size) <= limit

    def _refined(self, found: Solution, tolerated: float = LOW_ERROR) -> Solution:
        if found.error > tolerated and self._can_propagate(found.size):
            return self._propagate(found.labels, found.size)
        return found

    def _climb(self, labels: Ints, size: int, *, rough: bool = False) -> Solution:
        sweeps = ROUGH_CLIMB if rough else self._allowed(MAX_SWEEPS)
        climber = self.graph.climber(labels, size, self.budget.n_threads)
        solution = climber.solution(climber.climb(rough, sweeps, self.budget.advance))
        # A rough climb's evidence is a guide only, but past the limit on size there is no other.
        return solution if rough and size <= self.most else self.candidates.add(solution)

    def _propagate(
        self, labels: Ints, size: int, guess: Floats | None = None, *, max_sweeps: int = 0
    ) -> Solution:
        found = propagation.propagate(
            self.graph.whole(),
            labels,
            size,
            guess,
            max_sweeps=max_sweeps or self._allowed(propagation.MAX_SWEEPS),
            advance=self.budget.advance,
        )
        return self.candidates.add(found)

    def _allowed(self, sweeps: int) -> int:
        return math.ceil(sweeps * max(self.budget.effort, 1))
