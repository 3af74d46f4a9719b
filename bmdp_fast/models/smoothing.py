"""The levels of the smoothed model, and the weights that join them.

N counts a context's transitions, N' those by its other actions, and M a state's. With s and t the
states of x and y, each line is the prior of the one above, worth so many imaginary transitions:

    P(y | x, a) = ( N(x, a, y) + alpha B(y | x, a)          ) / ( N(x, a) + alpha )
    B(y | x, a) = ( N'(x, y)   + beta C(t | x, a) q(y | t)  ) / ( N'(x)   + beta  )
    C(t | x, a) = ( N(x, a, t) + delta p(t | s, a)          ) / ( N(x, a) + delta )
    p(t | s, a) = ( M(s, a, t) + gamma p(t | s)             ) / ( M(s, a) + gamma )

An infinite weight leaves its level out. B catches contexts that linger, and C those whose state is
wrong. The weights maximise the leave-one-out likelihood. One bad state among many good ones would
not move them, so each state may also lower delta for itself.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.special import softmax

from bmdp_fast._kernels.smoothing import count_hits
from bmdp_fast._kernels.types import Array, Floats, Ints

UNSEEN = 0.5  # Jeffreys's imaginary arrivals at every context, so that none is impossible.
MAX_TUNING = 100_000  # Distinct transitions that choose the weights: plenty for four numbers.
LOG_BOUNDS = (-18.0, 14.0)  # Past these the likelihood is flat in a log-weight.
STARTS = (0.0, 5.0)  # Of all the log-weights: near the table, and near the blocks.
MIN_GAIN = 2.0  # Nats by which a level must raise the likelihood to be kept.
FAULTY = 0.1  # The prior chance that a state's contexts are less alike than delta says.
FAULTY_DELTAS = (0.25, 1.0, 4.0, 16.0)  # What such a state may use instead, evenly in the log.
NEGLIGIBLE = 1e-3  # A smaller change in the share of one own transition is not made.


class Weights(NamedTuple):
    """The imaginary transitions behind each level's prior."""

    alpha: float
    beta: float
    delta: float
    gamma: float


class Pooled:
    """A table [context * A + action, outcome] of counts, summed over the states.

    The last outcome is an ending outside the terminal contexts, and has the last state to itself.

    Attributes
    ----------
    states : the state of each outcome.
    lifted : N(x, a, t), sparse.
    tries, visits : N(x, a) and N(x).
    flows : M as [s, a, t].
    arrivals : the arrivals at each outcome, imaginary ones included.
    """

    def __init__(self, table: sp.csr_array, decoding: Ints) -> None:
        n, size = len(decoding), int(decoding.max()) + 1
        table.sum_duplicates()  # It also sorts the rows.
        self.table, self.states = table, np.append(decoding, size).astype(np.int32)
        self.lifted = table @ indicator(self.states, size + 1)
        self.tries: Floats = self.lifted.sum(axis=1).reshape(n, -1)
        self.visits, n_actions = self.tries.sum(axis=1), self.tries.shape[1]
        cells = (decoding.astype(np.int64)[:, None] * n_actions + np.arange(n_actions)).ravel()
        flows = indicator(cells, size * n_actions).T @ self.lifted
        self.flows: Floats = flows.toarray().reshape(size, n_actions, size + 1)
        self.arrivals: Floats = table.sum(axis=0) + np.append(np.full(n, UNSEEN), 0)
        self.masses: Array = np.bincount(self.states, self.arrivals)

    def emissions(self) -> Floats:
        """Return q(y | t) for each outcome."""
        return self.arrivals / np.maximum(self.masses, UNSEEN)[self.states]

    def transitions(self, gamma: float) -> Floats:
        """Return p as [s, a, t]."""
        by_state = self.flows.sum(axis=1, keepdims=True) + self.masses / self.masses.sum()
        rows = self.flows + gamma * by_state / by_state.sum(axis=2, keepdims=True)
        return rows / rows.sum(axis=2, keepdims=True)

    def evidence(self, rows: Ints, outcomes: Ints) -> tuple[Floats, Floats]:
        """Return the hits and tries [level, transition] of the top three levels, top first."""
        n_actions, hits = self.tries.shape[1], np.zeros((3, len(rows)))
        table, lifted = ((m.indptr, m.indices, m.data) for m in (self.table, self.lifted))
        rows, outcomes = rows.astype(np.int64), outcomes.astype(np.int64)
        count_hits(table, lifted, self.states, n_actions, rows, outcomes, hits)
        tries = self.tries.ravel()[rows]
        return hits, np.stack([tries, self.visits[rows // n_actions] - tries, tries])


def indicator(codes: Ints, size: int) -> sp.csr_array:
    """Return the matrix with a one in column ``codes[i]`` of row i."""
    index = np.int32 if max(len(codes), size) < 2**31 else np.int64
    parts = np.ones(len(codes)), codes.astype(index), np.arange(len(codes) + 1, dtype=index)
    return sp.csr_array(parts, shape=(len(codes), size))


def mix(hits: Floats, tries: Floats, weight: float | Floats, prior: Floats) -> Floats:
    """Return one level's probabilities."""
    return (hits / weight + prior) / (tries / weight + 1)


LeftOut = tuple[Floats, Floats, Floats, Floats, Ints]  # What `left_out` returns.


def learn_weights(sample: LeftOut) -> tuple[Weights, float]:
    """Return the weights, and the nats per transition that they gain over the blocks alone."""
    from scipy.optimize import minimize

    hits, tries, base, counts, _ = sample

    def loss(logs: Floats) -> tuple[float, Floats]:
        chances, slopes = base, np.zeros(hits.shape)
        for level in reversed(range(len(logs))):
            weight, prior = np.exp(logs[level]), chances
            chances = mix(hits[level], tries[level], weight, prior)
            slopes[level] = prior - chances
            slopes[level:] /= 1 + tries[level] / weight
        return float(-counts @ np.log(chances)), -slopes @ (counts / chances)

    found = [minimize(loss, [start] * 4, jac=True, bounds=[LOG_BOUNDS] * 4) for start in STARTS]
    logs = min(found, key=lambda result: result.fun).x
    for level in (1, 2, 0):
        without = np.where(np.arange(4) == level, np.inf, logs)
        if loss(without)[0] - loss(logs)[0] < MIN_GAIN:
            logs = without
    gain = loss(np.append([np.inf] * 3, logs[3]))[0] - loss(logs)[0]
    return Weights(*np.exp(logs).tolist()), max(gain / float(counts.sum()), 0.0)


def state_deltas(pooled: Pooled, sample: LeftOut, weights: Weights) -> Floats:
    """Return each state's delta, from the posterior mean of one own transition's share."""
    hits, tries, base, counts, states = sample
    blocks, size = mix(hits[3], tries[3], weights.gamma, base), len(pooled.flows)
    deltas, logs = np.minimum([weights.delta, *FAULTY_DELTAS], weights.delta), []
    for delta in deltas:
        chances = mix(hits[1], tries[1], weights.beta, mix(hits[2], tries[2], delta, blocks))
        chances = mix(hits[0], tries[0], weights.alpha, chances)
        logs.append(np.bincount(states, counts * np.log(chances), size))
    prior = np.append(1 - FAULTY, np.full(len(FAULTY_DELTAS), FAULTY / len(FAULTY_DELTAS)))
    shares = softmax(np.transpose(logs) + np.log(prior), axis=1) @ (1 / (1 + deltas))
    changed = (shares - 1 / (1 + weights.delta) > NEGLIGIBLE) & pooled.flows.any(axis=(1, 2))
    return np.where(changed, 1 / np.maximum(shares, NEGLIGIBLE) - 1, weights.delta)


def left_out(pooled: Pooled, size: int) -> LeftOut:
    """Return, for a sample of transitions, each level's hits and tries without that transition.

    Also return the probability beneath all the levels, the transition's count and its state.
    """
    table, flows, masses = pooled.table, pooled.flows, pooled.masses
    chosen = np.arange(0, table.nnz, table.nnz // size + 1)
    rows, outcomes = np.searchsorted(table.indptr, chosen, side="right") - 1, table.indices[chosen]
    contexts, actions = np.divmod(rows, flows.shape[1])
    s, t = pooled.states[contexts], pooled.states[outcomes]
    hits, tries = pooled.evidence(rows, outcomes)
    itself = np.array([[1], [0], [1], [1]])
    hits = np.vstack([hits, flows[s, actions, t]]) - itself
    tries = np.vstack([tries, flows.sum(axis=2)[s, actions]]) - itself
    rest = np.maximum(masses[t] - 1, UNSEEN)
    emissions = np.maximum(pooled.arrivals[outcomes] - 1, UNSEEN) / rest
    hits[2:] *= emissions
    by_state = flows.sum(axis=1)
    base = (by_state[s, t] - 1 + rest / (masses.sum() - 1)) / by_state.sum(axis=1)[s]
    return hits, tries, base * emissions, table.data[chosen], s
