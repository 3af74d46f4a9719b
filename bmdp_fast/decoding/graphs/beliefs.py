"""What belief propagation keeps between sweeps, on either kind of graph."""

from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._kernels.vectors import padded
from bmdp_fast.decoding.graphs.contexts import Contexts


class Sweep(NamedTuple):
    """The expected flows, the Bethe evidence, and the mean change of a belief."""

    flows: Floats
    bethe: float
    change: float


class Propagator:
    """The beliefs of one run, and the sweep that updates them.

    Attributes
    ----------
    beliefs : [context, padded state].
    start : the flows of the labels that it began with.
    mass : the expected departures [action, padded state], with the arrivals as one more row.
    """

    def __init__(self, graph: Contexts, labels: Ints, size: int) -> None:
        self.beliefs: Floats = np.eye(size, padded(size), dtype=np.float32)[labels]
        self.start, self.n_transitions = graph.flows(labels, size), graph.n_transitions
        self.mass: Floats = np.zeros((graph.n_actions + 1, padded(size)))
        self.mass[:-1, :size] = self.start.sum(axis=2)
        self.mass[-1, :size] = self.start.sum(axis=(0, 1))

    def sweep(self, affinities: Floats, classes: Ints, log_priors: Floats) -> Sweep:
        """Update every belief. Context x has the prior ``log_priors[classes[x]]``."""
        raise NotImplementedError

    def expected(self, affinities: Floats) -> float:
        """Return the number of transitions that the beliefs and the affinities predict."""
        mass = self.mass[:, : affinities.shape[1]]
        return float(np.einsum("as,ast,t->", mass[:-1], affinities, mass[-1]) / self.n_transitions)


def log_softmax(logs: Floats) -> Floats:
    """Normalise rows of log-weights. SciPy's is several times slower on short rows."""
    columns = np.ascontiguousarray(logs.T)
    columns = columns - columns.max(axis=0)
    return (columns - np.log(np.exp(columns).sum(axis=0))).T
