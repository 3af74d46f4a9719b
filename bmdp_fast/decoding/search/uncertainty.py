"""What the other solutions that a search met say about the error of the one it chose."""

import math

import numpy as np
import scipy.sparse as sp
from scipy.optimize import linear_sum_assignment

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.decoding.graphs import flows as flow
from bmdp_fast.decoding.graphs.contexts import Contexts
from bmdp_fast.decoding.graphs.solution import Solution

NEGLIGIBLE = 8.0  # A solution whose log-weight is this far behind has no say.
SAME_LABELS = 0.002  # Of the visits. A climb may stop with about so many still to move.


class Candidates:
    """The best solution at each size, for as long as it might be the truth.

    Attributes
    ----------
    curve : the best evidence at each size tried, and the log-likelihood that came with it.
    propagated : the sizes at which beliefs were propagated.
    """

    def __init__(self, one_state: Solution) -> None:
        self.curve: dict[int, tuple[float, float]] = {}
        self._kept: dict[int, Solution] = {}
        self.propagated: set[int] = set()
        self.add(one_state)

    def add(self, found: Solution) -> Solution:
        """Record a solution, and return it."""
        self._note(found.size, found.evidence, flow.gain(found.flows))
        if found.propagated:
            self.propagated.add(found.size)
        if found.evidence >= self._kept.get(found.size, found).evidence:
            self._kept[found.size] = found
            top = max(each.evidence for each in self._kept.values())
            self._kept = {
                size: each for size, each in self._kept.items() if _lead(each, top) > -NEGLIGIBLE
            }
        return found

    def add_merges(self, found: Solution, evidence: Floats, losses: Floats, below: float) -> None:
        """Record a solution's `evidence` after 0, 1, ... merges, short of the last.

        Points that are not `below` the evidence of the refit that followed proved too hopeful.
        """
        gains = flow.gain(found.flows) - np.append(0, np.cumsum(losses))
        for step in np.flatnonzero(evidence[:-1] < below).tolist():
            self._note(found.size - step, evidence[step], gains[step])

    def _note(self, size: int, evidence: float, gain: float) -> None:
        self.curve[size] = max(self.curve.get(size, (-math.inf, 0.0)), (evidence, gain))

    def expected_error(self, graph: Contexts, chosen: Solution, labels: Ints, own: float) -> float:
        """Average the error of `labels` over the sizes, given their `own` error at the chosen."""
        rivals = [each for size, each in self._kept.items() if size != chosen.size]
        top = max(each.evidence for each in (chosen, *rivals))
        weights = np.exp([_lead(each, top) for each in (chosen, *rivals)])
        errors = [own, *(max(_error_if_true(graph, labels, each), own) for each in rivals)]
        return float(np.average(errors, weights=weights))


def _lead(found: Solution, top: float) -> float:
    """Return the log-weight of a solution, beside one whose evidence is `top`.

    The evidence is an estimate. What the k parameters of one more state gain by chance has a spread
    of about sqrt(k) nats, so differences are counted in that unit.
    """
    return (found.evidence - top) / math.sqrt(2 * len(found.flows) * found.size)


def _error_if_true(graph: Contexts, labels: Ints, rival: Solution) -> float:
    """Return the expected share of `labels` wrong, if the states are the rival's."""
    free = graph.free
    members = sp.csr_array((np.ones(len(free), np.float32), (labels[free], free)))
    if rival.size == graph.first + 1:
        posteriors: Floats = np.ones((members.shape[1], 1), np.float32)
    else:
        posteriors = rival.posteriors[: members.shape[1]]
    table = members @ posteriors
    wrong = len(free) - table[linear_sum_assignment(table, maximize=True)].sum()
    return float(wrong / (len(free) + graph.first))


def same_grouping(graph: Contexts, one: Solution, other: Solution) -> bool:
    """Tell whether two solutions differ in no more labels than their own posteriors doubt."""
    if one.size != other.size:
        return False
    cells = one.labels.astype(np.int64) * one.size + other.labels
    table = np.bincount(cells, graph.visits, one.size**2).reshape(one.size, -1)
    moved = 1 - table[linear_sum_assignment(table, maximize=True)].sum() / table.sum()
    return bool(moved <= one.error + SAME_LABELS)


def averaged(graph: Contexts, chosen: Solution, rivals: list[Solution]) -> Floats:
    """Return the mean posteriors of several groupings, each matched to the states of the chosen.

    A vote among them would predict worse than any one, as it mixes groups that do not fit together.
    So the chosen labels stay, and no other state is counted as likelier than they are.
    """
    rows, own = graph.free, chosen.posteriors[:, graph.first : chosen.size]
    result = chosen.posteriors.copy()
    mean, labels = own[rows], own.argmax(axis=1)[rows]
    for rival in rivals:
        theirs = rival.posteriors[rows, graph.first : chosen.size]
        mean += theirs[:, linear_sum_assignment(own[rows].T @ theirs, maximize=True)[1]]
    mean[np.arange(len(rows)), labels] = mean.max(axis=1) * np.float32(1 + 1e-5)
    result[rows, graph.first : chosen.size] = mean / mean.sum(axis=1, keepdims=True)
    return result


def pooled(posteriors: Floats, groups: Ints) -> Floats:
    """Spread posteriors evenly over the states of each group.

    Given too many states, a fit divides some on noise and is then sure of that division.
    """
    together = (groups[:, None] == groups).astype(np.float32)
    return posteriors[:, : len(groups)] @ (together / together.sum(axis=0))
