"""Choosing features on held-out transitions.

A linear map ignores any amount of irrelevant noise, but cannot bend. A kernel bends, but drowns in
noise unless its metric leaves that out. So each fit proposes the metric of the next.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Floats
from bmdp_fast.encoding.canonical import Embedding, Map, embed, held_out_score, moments
from bmdp_fast.encoding.features import (
    KernelFeatures,
    kernel_features,
    learned_metric,
    linear_features,
    relevance_metric,
)
from bmdp_fast.encoding.pairs import Pairs

TRIAL_PAIRS = 25_000  # Enough to rank the candidates.
SAMPLE = 2000  # Observations that set a kernel's width and metric.
LANDMARKS = 256  # At most, since the cost of a fit grows with their square.
PAIRS_PER_LANDMARK = 10  # For each action. With fewer, the noise would hide the states.
N_STRETCHES = 2  # Times that the metric is learned again from the last fit.
N_TRIALS = 4 + N_STRETCHES  # The linear map and three kernels come before those.


class Candidate(NamedTuple):
    """Features, the embedding that was fitted to them, and its held-out score."""

    name: str
    features: KernelFeatures
    embedding: Embedding
    score: float

    def __call__(self, inputs: Floats) -> Floats:
        return self.embedding(self.features(inputs))


def search(
    inputs: Map, pairs: Pairs, kind: str, advance: Callable[[int], object]
) -> tuple[Candidate, list[Candidate]]:
    """Return the best features of a `kind`, refitted to all the pairs, and all that were tried."""
    few, sample = pairs.take(slice(TRIAL_PAIRS)), inputs(pairs.rows[:SAMPLE])
    train, held = few.take(~few.held), few.take(few.held)
    per_action = len(train.rows) // (PAIRS_PER_LANDMARK * (pairs.groups.max() + 1))
    n_landmarks, tried = int(np.clip(per_action, LANDMARKS // 16, LANDMARKS)), []

    def fit(features: KernelFeatures, pairs: Pairs) -> Embedding:
        return embed(moments(lambda rows: features(inputs(rows)), pairs))

    def attempt(name: str, metric: Floats | None) -> Candidate:
        features = linear_features(sample.shape[1])
        if metric is not None:
            features = kernel_features(sample, metric, n_landmarks)
        found = Candidate(name, features, fit(features, train), 0)
        tried.append(found._replace(score=held_out_score(lambda rows: found(inputs(rows)), held)))
        advance(1)
        return tried[-1]

    def best(candidates: list[Candidate]) -> Candidate:
        return max(candidates, key=lambda candidate: candidate.score)

    linear = attempt("linear", None)
    if kind != "linear":
        attempt("kernel", linear.features.metric)
        if linear.score:
            attempt("kernel on the linear embedding", linear.embedding.weights)
        if best(tried).score:
            last = attempt(
                "kernel on weighted inputs", relevance_metric(best(tried)(sample), sample)
            )
            for turn in range(1, N_STRETCHES + 1):
                if last.score:
                    metric = learned_metric(last.features, last.embedding.weights, sample)
                    last = attempt(f"kernel with learned metric {turn}", metric)
    chosen = best(tried[1:] if kind == "kernel" else tried)
    embedding = fit(chosen.features, pairs) if chosen.score else chosen.embedding
    if not chosen.score or not embedding.weights.size:
        return chosen._replace(
            embedding=embedding._replace(weights=embedding.weights[:, :0])
        ), tried
    return chosen._replace(embedding=embedding), tried
