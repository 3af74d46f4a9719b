"""A readable check of whether a block model suits a log."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.optimize import minimize_scalar

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.data.counts import TransitionCounts
from bmdp_fast.decoding import estimation
from bmdp_fast.decoding.graph import Graph
from bmdp_fast.decoding.joint import joint_matrix
from bmdp_fast.linalg.svd import truncated_svd
from bmdp_fast.models.block_mdp import BlockMDP

MAX_SPECTRUM_TRANSITIONS = 2_000_000  # Larger logs are thinned to this for the singular values.
MAX_SINGULAR_VALUES = 40
TYPICAL = 6


@dataclass(frozen=True, eq=False)
class ModelCheck:
    """What `LatentStateDecoder.check` found. Print it.

    Attributes
    ----------
    likelihoods : Series
        Held-out nats a transition of "one state", the "block model", the "unclustered table"
        (smoothed towards one state) and the "table backing off to blocks".
    singular_values : array
        Of the scaled counts of all actions. The first is always large, and each further one above
        `noise_level` shows one more state. Weaker structure may still be decodable.
    noise_level : float
        The second singular value once next contexts are shuffled.
    states : DataFrame
        Each state's number of contexts, share of the visits and most typical contexts.
    """

    likelihoods: pd.Series
    singular_values: Floats
    noise_level: float
    states: pd.DataFrame

    @property
    def verdict(self) -> str:
        """One sentence on what the likelihoods mean."""
        one, blocks, table, _ = self.likelihoods
        best = self.likelihoods.max()
        if blocks - one < 0.005:
            return "The states predict no better than a single state."
        if best - blocks < 0.05 * (best - one):
            return "The block model suits these data: no table predicts clearly better."
        share = f"{(blocks - one) / (best - one):.0%}"
        rival = "the unclustered table" if table > blocks else "a table backing off to them"
        return f"The states capture {share} of what can be predicted; {rival} does better."

    def __str__(self) -> str:
        above = int(np.sum(self.singular_values > 1.02 * self.noise_level))
        lines = ["State  Contexts  Visits  Most typical"]
        lines += [
            f"{state:5d}  {count:8d}  {share:6.1%}  {', '.join(map(str, typical))}"
            for state, count, share, typical in self.states.itertuples()
        ]
        lines += ["", "Held-out log-likelihood, nats a transition (higher is better):"]
        lines += [f"  {name:28}{value:9.3f}" for name, value in self.likelihoods.items()]
        values = " ".join(f"{value:.3f}" for value in self.singular_values[:12])
        lines += [
            self.verdict,
            "",
            f"Singular values: {values}{' ...' * (len(self.singular_values) > 12)}",
            f"{above} of the first {len(self.singular_values)} are above the noise level of "
            f"{self.noise_level:.3f}.",
        ]
        return "\n".join(lines)


def check_model(
    decoded: pd.DataFrame,
    model: BlockMDP,
    train: TransitionCounts,
    test: TransitionCounts,
    counts: TransitionCounts,
    rng: np.random.Generator,
) -> ModelCheck:
    """Score `model`, which was fitted on `train`, and describe the decoding of all the `counts`."""
    states = _describe_states(decoded[decoded.state >= 0])
    if counts.n_transitions > MAX_SPECTRUM_TRANSITIONS and len(counts._targets) > 10**6:
        counts = counts.split(MAX_SPECTRUM_TRANSITIONS / counts.n_transitions, random_state=rng)[1]
    values = _spectrum(counts, min(len(states) + 4, MAX_SINGULAR_VALUES), rng)
    noise = _spectrum(_shuffled(counts, rng), 2, rng)[-1]
    return ModelCheck(_likelihoods(model, train, test), values, float(noise), states)


def _describe_states(decoded: pd.DataFrame) -> pd.DataFrame:
    ranked = decoded.assign(weight=decoded.visits * decoded.probability)
    ranked = ranked.sort_values("weight", ascending=False, kind="stable")
    groups = ranked.groupby("state")
    return pd.DataFrame(
        {
            "contexts": groups.size(),
            "visits": groups.visits.sum() / decoded.visits.sum(),
            "typical": groups.head(TYPICAL).groupby("state").context.agg(list),
        }
    )


def _likelihoods(model: BlockMDP, train: TransitionCounts, test: TransitionCounts) -> pd.Series:
    n = model.n_contexts
    *seen, counts = train._entries()
    *held, weights = test._entries()
    arrivals = np.bincount(seen[2], counts, n) + estimation.UNSEEN
    shares = arrivals / arrivals.sum()
    one = shares[seen[2]], shares[held[2]]
    blocks = estimation.probabilities(model, *seen), estimation.probabilities(model, *held)
    rows, held_rows = (x.astype(np.int64) * model.n_actions + a for x, a, _ in (seen, held))
    table = sp.csr_array((counts.astype(np.float64), (rows, seen[2])), (n * model.n_actions, n))
    hits, totals = table[held_rows, held[2]], table.sum(axis=1)

    def backing_off(fitted: Floats, base: Floats) -> Floats:
        strength = _back_off_strength(counts, totals[rows], fitted)
        return (hits + strength * base) / (totals[held_rows] + strength)

    predictions = {
        "one state": one[1],
        "block model": blocks[1],
        "unclustered table": backing_off(*one),
        "table backing off to blocks": backing_off(*blocks),
    }
    return pd.Series(
        {name: np.average(np.log(p), weights=weights) for name, p in predictions.items()}
    )


def _back_off_strength(counts: Ints, totals: Floats, base: Floats) -> float:
    """Choose the weight of the base model by leaving out one training transition at a time."""
    step = len(counts) // 200_000 + 1
    counts, totals, base = counts[::step], totals[::step], base[::step]

    def loss(log_strength: float) -> float:
        strength = np.exp(log_strength)
        return -float(counts @ np.log((counts - 1 + strength * base) / (totals - 1 + strength)))

    return float(np.exp(minimize_scalar(loss, bounds=(-3, 16), options={"xatol": 0.05}).x))


def _spectrum(counts: TransitionCounts, rank: int, rng: np.random.Generator) -> Floats:
    matrix = joint_matrix(Graph(counts))
    return truncated_svd(matrix, min(rank, *matrix.shape), tol=5e-3, random_state=rng).values


def _shuffled(counts: TransitionCounts, rng: np.random.Generator) -> TransitionCounts:
    """Draw counts with the same departures, whose next contexts ignore where they came from."""
    sources, actions, targets, weights = counts._entries()
    if weights.sum() > 4 * MAX_SPECTRUM_TRANSITIONS:
        weights = rng.binomial(weights, 4 * MAX_SPECTRUM_TRANSITIONS / weights.sum())
    return TransitionCounts._from_codes(
        sources=np.repeat(sources, weights),
        actions=np.repeat(actions, weights),
        targets=rng.permutation(np.repeat(targets, weights)),
        counts=np.ones(weights.sum(), np.int64),
        context_ids=counts.context_ids,
        action_ids=counts.action_ids,
        terminal_contexts=None,
    )
