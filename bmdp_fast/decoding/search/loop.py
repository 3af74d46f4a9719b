"""The default decoder's search: one loop that proposes, improves, and keeps the best evidence.

A proposal is a fresh start, or the best solution so far with each state split at random. It is
improved, its most alike states are merged, and it is improved again. The merging stops at the
number of states asked for, or else where the evidence peaks. That cures the usual local optimum,
in which one true state is split while two others share a label.

Labels are improved by climbing the likelihood. Where that leaves many of them uncertain, or finds
nothing, it is fitting noise, and belief propagation takes over.

Fresh starts come in this order, and each finds what the others miss:

- Random labels with states to spare are enough for most logs, and cost least.
- The start from features, if there are any, finds states where ids hardly recur.
- The spectral start finds many states on scant data, where climbing from random labels fails.
- While labels are uncertain, the probe and guesses at p take turns. The probe finds a division in
  two that only some mix of the actions shows, and the guesses find a few faint states.
- Those need all the transitions in one place. In shards, and past the memory limit, annealing takes
  their place: from a guess at p for many states, and from power iteration for two.

Budgets are counted in edges and states, never in seconds, so one seed gives one result.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from bmdp_fast._kernels.propagation import FEW
from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._kernels.vectors import WIDTH, padded
from bmdp_fast.decoding.graphs import flows as flow
from bmdp_fast.decoding.graphs.local_search import MAX_SWEEPS, Advance, silent
from bmdp_fast.decoding.graphs.sharded import AnyGraph
from bmdp_fast.decoding.graphs.solution import Solution, one_state
from bmdp_fast.decoding.search import propagation, starts
from bmdp_fast.decoding.search.features import ContextFeatures, feature_start
from bmdp_fast.decoding.search.hierarchy import agglomerate, evidence_path
from bmdp_fast.decoding.search.uncertainty import Candidates, same_grouping

MIN_EVIDENCE = 1.0  # Nats above one state that count as structure. Pure noise stays below zero.
# A round must add this share of the evidence to count as progress, since on a large log two runs
# that find the same states still differ by many nats.
MIN_GAIN = 5e-3
TELLING = 0.95  # With less of the final evidence, a proposal was too rough to show the peak.
LOW_ERROR = 0.015  # Below this `edge_error`, belief propagation would change next to nothing.
HIGH_ERROR = 0.05  # Above it, climbing fits noise, so proposals are propagated too.
FIRST_STATES = WIDTH  # Where nothing is known yet. A sweep costs no more for these than for two.
GUESSED_STATES = 4, 8, 3  # A guess at p takes hold only with about the right number of states.
# A proposal doubles the states, but adds at most so many or a quarter, whichever is more. A sweep's
# cost grows with the states if it climbs, and with their square if it propagates.
SPARE_CLIMBED, SPARE_PROPAGATED = 64, 4
ROUGH_CLIMB, ROUGH_PROPAGATION = 12, 50  # Sweeps of a proposal, which need only show what to merge.
# Rounds in a row that may fail, on a large log and on a small one, where they are cheap. Faint
# structure needs five, for the two opening starts, the probe and two guesses.
CLIMBING_PATIENCE, PROPAGATING_PATIENCE, FAINT_PATIENCE = (1, 12), (2, 10), (6, 8)
SCANT = 16  # With no more `branching`, climbing from random labels mostly fits noise.
PATIENT_WORK = 4e6  # Edges times states that failed rounds may take: some hundredths of a second.
CONFIRMATION = 3  # Failed rounds that one counts for if it finds the best solution again.
RESTARTS = 8  # A label that n groupings all keep survives another (n + 1) / (n + 2) of the time.
RESTART_EFFORT, RESTART_SPARE = 0.1, 16  # With more of either, they find no fewer groupings.
# A restart with less of the best evidence has failed. On real logs they have from 0.91 upwards.
RIVAL_EVIDENCE = 0.85


@dataclass(frozen=True)
class SearchBudget:
    """What a search may spend. It ends early at `enough` log-likelihood per transition."""

    effort: float = 1.0
    memory_limit: float = math.inf
    svd_solver: str = "auto"
    n_threads: int = 1
    advance: Advance = silent
    enough: float = math.inf
    spare: int = SPARE_CLIMBED


class Search:
    """A search for a solution whose size, terminal states included, is from `least` to `most`.

    Attributes
    ----------
    one_state : the solution that every other must beat.
    best : the best solution so far.
    candidates : what has been tried.
    at_peak : whether the last proposal, with states to spare, had most evidence at its final size.
    settled : whether the search has seen that no other grouping rivals the best. A proposal with
        states to spare must have gained nothing by them, and come back to it.
    """

    def __init__(
        self,
        graph: AnyGraph,
        least: int,
        most: int,
        budget: SearchBudget,
        rng: np.random.Generator,
        features: ContextFeatures | None = None,
    ) -> None:
        self.graph, self.least, self.most, self.budget, self.rng = graph, least, most, budget, rng
        self.one_state = one_state(graph, budget.n_threads)
        self.candidates, self.at_peak = Candidates(self.one_state), False
        self.best, self.settled, self.features = self.one_state, False, features
        self._opening = [(self._from_random, FIRST_STATES), (self._from_spectrum, FIRST_STATES)]
        size = self._size(self.best, FEW)
        if graph.in_memory and size <= graph.first + WIDTH and self._can_propagate(size):
            self._opening.insert(int(graph.branching > SCANT), (self._from_noise, FEW))
        # Between two states, one probe is worth dozens of guesses.
        guessed = GUESSED_STATES if most > graph.first + 2 else (2,)
        guesses = [(self._from_guess, n_states) for n_states in guessed]
        if features is not None:
            self._opening.insert(int(graph.branching > SCANT), (self._from_features, FIRST_STATES))
            guesses = [(self._from_features, n_states) for n_states in guessed] + guesses
        self._faint = itertools.cycle([(self._from_probe, 2), *guesses])
        self._lean = itertools.cycle([self._annealed_guess, self._annealed_vectors])

    def structured(self, found: Solution) -> bool:
        """Tell whether a solution beats one state."""
        return found.evidence > self.one_state.evidence + MIN_EVIDENCE

    def run(self) -> Solution:
        """Return the best solution found."""
        best, failures, splitting = self.one_state, 0, False
        while self.most > self.one_state.size and failures < self._patience(best):
            self.best = best
            # A split that failed is not tried again before a fresh start has had its turn.
            splitting = self.structured(best) and not (splitting and failures)
            proposal = self._split(best) if splitting else self._fresh(best)
            found = self.merged(proposal, self.least)
            before, best = best, max(best, found, key=self._merit)
            if not self.structured(best):
                failures += 1
                continue
            gain = found.evidence - before.evidence
            margin = MIN_EVIDENCE + MIN_GAIN * (best.evidence - self.one_state.evidence)
            # Where hard labels cannot show the peak, a second way to the same evidence must do.
            confirmed = gain < margin if self.uncertain(best) else self.at_peak
            again = gain < margin and best.propagated and same_grouping(self.graph, before, found)
            confirmed = (confirmed or again) and gain > -margin
            if gain > margin or not self.settled:
                spare = proposal.size > best.size and proposal.evidence < best.evidence + margin
                self.settled = (
                    spare
                    and gain > -margin
                    and (self.at_peak or same_grouping(self.graph, before, found))
                )
            if (confirmed and self.least == self.most) or self._enough(best):
                break
            failures += CONFIRMATION if confirmed else 1
            if gain > margin or best.size > before.size:
                failures = 0
        if self.structured(best) and not best.propagated:
            best = max(best, self._refined(best), key=self._merit)
        return best

    def groupings(self, best: Solution) -> list[Solution]:
        """Return `best` and those of some quick restarts that rival it, the most evidence first.

        The restarts end as soon as one finds the same grouping, as on a log that has only one.
        """
        found, base = [best], self.one_state.evidence
        budget = replace(
            self.budget, effort=RESTART_EFFORT * self.budget.effort, spare=RESTART_SPARE
        )
        for _ in range(0 if self.settled else RESTARTS):
            rival = Search(self.graph, best.size, best.size, budget, self.rng, self.features).run()
            if len(found) == 1 and same_grouping(self.graph, best, rival):
                break
            if rival.size == best.size:
                found.append(self.candidates.add(rival))
        found.sort(key=lambda each: -each.evidence)
        least = base + RIVAL_EVIDENCE * (found[0].evidence - base)
        return [each for each in found if each.evidence >= least]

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
        if found.propagated and found.error < LOW_ERROR and self.features is None:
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
            smaller = self._continue(propagation.pooled_start(found, groups))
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
        size = size if propagating else self._widened(best.size, self.budget.spare)
        labels = starts.split(self.graph, best.labels, best.size, size, self.rng)
        if propagating:
            return self._propagate(labels, size, max_sweeps=ROUGH_PROPAGATION)
        return self._climb(labels, size, rough=True)

    def _fresh(self, best: Solution) -> Solution:
        """Propose the next start that suits the data, and owes nothing to the best solution."""
        if self._opening:
            start, n_states = self._opening.pop(0)
            return start(self._size(best, n_states))
        if not self.uncertain(best):
            return self._from_random(self._size(best, FIRST_STATES))
        start, n_states = next(self._faint)
        if self._can_propagate(size := self._size(best, n_states)) and self.graph.in_memory:
            return start(size)
        if self.least == self.most:
            return next(self._lean)(self._widened(self.most, SPARE_PROPAGATED))
        return next(self._lean)(max(size, min(self.graph.first + FIRST_STATES, self.most)))

    def _size(self, best: Solution, guess: int) -> int:
        """Return the size for a start: one more than the best has, or `guess` states if none."""
        size = best.size + 1 if self.structured(best) else self.graph.first + guess
        return min(max(size, self.least), self.most)

    def _from_random(self, size: int) -> Solution:
        size = self._widened(size, self.budget.spare)
        return self._climb(starts.at_random(self.graph, size, self.rng), size, rough=True)

    def _from_noise(self, size: int) -> Solution:
        if not self.uncertain(self.best) or not self._can_propagate(size):
            return self._fresh(self.best)
        return self._propagate(starts.at_random(self.graph, size, self.rng), size)

    def _from_spectrum(self, size: int) -> Solution:
        graph, budget, n_states = self.graph, self.budget, size - self.graph.first
        if (
            not graph.in_memory
            or starts.joint_memory(graph.whole(), n_states) > budget.memory_limit
        ):
            return self._fresh(self.best)
        labels = starts.joint_start(graph.whole(), n_states, budget.svd_solver, self.rng)
        return self._improved(labels, size)

    def _from_features(self, size: int) -> Solution:
        if self.features is None or not self._can_propagate(size):
            return self._fresh(self.best)
        labels = feature_start(self.features, self.graph.whole(), size, self.rng)
        return self._propagate(labels, size)

    def _improved(self, labels: Ints, size: int, *, rough: bool = False) -> Solution:
        """Climb from a start or, if that shows no structure, propagate from it."""
        found = self._climb(labels, size, rough=rough)
        if self.structured(found) or not self._can_propagate(size):
            return found
        return self._propagate(labels, size)

    def _from_probe(self, size: int) -> Solution:
        labels = starts.probed(self.graph.whole(), size, self._patience(self.best), self.rng)
        return self._propagate(labels, size)

    def _from_guess(self, size: int) -> Solution:
        guess = starts.random_flows(self.graph, size, self.rng)
        return self._propagate(starts.at_random(self.graph, size, self.rng), size, guess)

    def _annealed_guess(self, size: int) -> Solution:
        labels = starts.at_random(self.graph, size, self.rng)
        return self._annealed(labels, starts.random_flows(self.graph, size, self.rng))

    def _annealed_vectors(self, size: int) -> Solution:
        graph, n_jobs = self.graph, self.budget.n_threads
        labels = starts.by_power_iteration(graph, size, self.rng, n_jobs, self.budget.advance)
        return self._annealed(labels, graph.flows(labels, size, n_jobs))

    def _annealed(self, labels: Ints, flows: Floats) -> Solution:
        budget = self.budget
        labels = starts.annealed(
            self.graph, labels, flows, self.rng, budget.n_threads, budget.advance
        )
        return self._improved(labels, flows.shape[1], rough=True)

    def _widened(self, size: int, spare: int) -> int:
        n_states = size - self.graph.first
        spare = min(n_states, max(spare, n_states // 4), len(self.graph.free) - n_states)
        return size + spare

    def uncertain(self, found: Solution) -> bool:
        """Tell whether a solution is beyond the judgement of hard labels."""
        if found.propagated and self.features is not None:
            return True  # It may owe its certainty to the features, which climbing ignores.
        return found.error > HIGH_ERROR or not self.structured(found)

    def _patience(self, best: Solution) -> int:
        """Return how many rounds in a row may fail."""
        work, choosing = self._work(best), self.least < self.most
        if not self.structured(best):
            least, most = FAINT_PATIENCE
        elif self.uncertain(best):
            least, most = PROPAGATING_PATIENCE
        else:
            least, most = CLIMBING_PATIENCE
        if choosing and self.structured(best):  # A state more makes up for a poor grouping.
            least, most = 1, most if self.uncertain(best) else 1
        work *= padded(best.size) if self.uncertain(best) else 1
        rounds = min(max(PATIENT_WORK / work, least), most)
        return math.ceil(self.budget.effort * rounds)

    def _work(self, found: Solution) -> int:
        """Return the cost of a sweep, in which a context counts as four edges."""
        return (self.graph.n_edges + 4 * len(self.graph.free)) * padded(found.size)

    def _can_propagate(self, size: int) -> bool:
        return self.graph.propagation_memory(size) <= self.budget.memory_limit

    def _refined(self, found: Solution) -> Solution:
        if found.error > LOW_ERROR and self._can_propagate(found.size):
            refined = self._propagate(found.labels, found.size)
            # Beliefs that never settle can lose structure that the hard labels have proved.
            if self.structured(refined) or not self.structured(found):
                return refined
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
        return self._continue(propagation.sure_of(self.graph, labels, size, guess), max_sweeps)

    def _continue(self, start: propagation.Start, max_sweeps: int = 0) -> Solution:
        found = propagation.propagate(
            self.graph,
            start,
            features=self.features,
            max_sweeps=max_sweeps or self._allowed(propagation.MAX_SWEEPS),
            advance=self.budget.advance,
        )
        return self.candidates.add(found)

    def _allowed(self, sweeps: int) -> int:
        return math.ceil(sweeps * max(self.budget.effort, 1))
