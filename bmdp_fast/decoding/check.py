"""A readable check of whether a block model suits a log."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast._support.notebook import Bundle, bundle
from bmdp_fast._support.seeds import draw_seed
from bmdp_fast.data.counts import TransitionCounts, counts_from_codes, entries_of
from bmdp_fast.data.labelled import terminals_of
from bmdp_fast.decoding import estimation
from bmdp_fast.decoding.description import format_states
from bmdp_fast.decoding.graphs.graph import Graph
from bmdp_fast.decoding.lingering import MIN_EXCESS
from bmdp_fast.decoding.search.starts import joint_matrix
from bmdp_fast.linalg.svd import truncated_svd
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.smoothed_mdp import held_out_scores

MAX_SPECTRUM_TRANSITIONS = 2_000_000  # Larger logs are thinned to this for the singular values.
MAX_SCORED = 50_000  # Held-out transitions; they tell models apart to a few thousandths of a nat.
MAX_TUNED = 5_000  # Distinct transitions that tune the tables, which have only a few weights.
MAX_SINGULAR_VALUES = 40  # More cannot be told apart in the picture.


@dataclass(frozen=True, eq=False)
class ModelCheck:
    """What `LatentStateDecoder.check` found. Print it.

    Attributes
    ----------
    likelihoods : Series
        Held-out nats per transition of "one state", the "block model", the "unclustered table"
        (smoothed towards one state) and the "table backing off to blocks". Where the decoder models
        lingering, so does the block model.
    states : DataFrame
        As from `LatentStateDecoder.describe`.
    repeats : (float, float)
        The share of transitions that stay in their context, and the share that the model expects.
    singular_values : array
        Of the scaled counts of all actions. The first is always large, and each further one above
        `noise_level` shows one more state, or a way in which the behaviour policy depends on the
        context. Weaker structure may still be decodable.
    noise_level : float
        The second singular value once actions and next contexts are shuffled. On a large log these
        two cost more than all the rest, so they are computed when first read, and not printed.

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> log = bf.generators.symmetric_mdp(40, random_state=0).simulate(300, 21, random_state=0)
    >>> check = bf.LatentStateDecoder(random_state=0).fit(log).check(log)
    >>> check.states.contexts.tolist(), int(np.sum(check.singular_values > 1.1 * check.noise_level))
    ([20, 20], 2)
    """

    likelihoods: pd.Series
    states: pd.DataFrame
    repeats: tuple[float, float]
    _counts: TransitionCounts = field(repr=False)
    _seed: int = field(repr=False)

    @cached_property
    def _spectra(self) -> tuple[Floats, float]:
        rng = np.random.default_rng(self._seed)
        counts = _at_most(self._counts, MAX_SPECTRUM_TRANSITIONS, rng)
        values = _spectrum(counts, min(len(self.states) + 4, MAX_SINGULAR_VALUES), rng)
        return values, float(_spectrum(_shuffled(counts, rng), 2, rng)[-1])

    @property
    def singular_values(self) -> Floats:
        """The leading singular values of the scaled counts."""
        return self._spectra[0]

    @property
    def noise_level(self) -> float:
        """The singular value that noise alone would reach."""
        return self._spectra[1]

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

    def _repr_mimebundle_(self, **_: object) -> Bundle:
        return bundle(format_scores(self), self.states.reset_index())

    def __str__(self) -> str:
        return f"{format_states(self.states)}\n\n{format_scores(self)}"


def check_model(
    states: pd.DataFrame,
    model: BlockMDP,
    train: TransitionCounts,
    test: TransitionCounts,
    counts: TransitionCounts,
    rng: np.random.Generator,
    *,
    lingering: Callable[[Ints, Ints, Ints], Floats] | None = None,
) -> ModelCheck:
    """Score `model`, which was fitted on `train`. `states` describes a fit to all the `counts`.

    `lingering` gives the probabilities of transitions under a model with stays, if there is one.
    """
    test = _at_most(test, MAX_SCORED, rng)
    sources, actions, targets, weights = entries_of(test)
    predict = lingering or partial(estimation.probabilities, model)
    seen = np.average(sources == targets, weights=weights)
    expected = np.average(predict(sources, actions, sources), weights=weights)
    likelihoods = _likelihoods(model, train, test)
    if lingering:
        logs = np.log(lingering(sources, actions, targets))
        likelihoods["block model"] = np.average(logs, weights=weights)
    repeats = float(seen), float(expected)
    return ModelCheck(likelihoods, states, repeats, counts, draw_seed(rng))


def _at_most(counts: TransitionCounts, size: int, rng: np.random.Generator) -> TransitionCounts:
    """Return the counts, thinned to about `size` transitions if they have more."""
    share = size / counts.n_transitions
    return counts.split(share, random_state=rng)[1] if share < 1 else counts


def format_scores(check: ModelCheck) -> str:
    """Return the likelihoods and what they mean, as text."""
    lines = ["Held-out log-likelihood, nats per transition (higher is better):"]
    lines += [f"  {name:28}{value:9.3f}" for name, value in check.likelihoods.items()]
    lines.append(check.verdict)
    seen, expected = check.repeats
    if seen > 1.2 * expected + MIN_EXCESS:
        lines.append(
            f"{seen:.0%} of the transitions repeat their context, where the model explains "
            f"{expected:.0%}. To model that, fit with lingering=True (--lingering yes)."
        )
    return "\n".join(lines)


def _likelihoods(model: BlockMDP, train: TransitionCounts, test: TransitionCounts) -> pd.Series:
    *seen, counts = entries_of(train)
    *held, weights = entries_of(test)
    arrivals = np.bincount(seen[2], counts, model.n_contexts) + estimation.UNSEEN
    deciding = ~np.isin(held[0], terminals_of(model))
    held, weights = [codes[deciding] for codes in held], weights[deciding]
    predictions = {
        "one state": (arrivals / arrivals.sum())[held[2]],
        "block model": estimation.probabilities(model, *held),
    }
    scores = {name: np.average(np.log(p), weights=weights) for name, p in predictions.items()}
    labellings = [np.zeros_like(model.decoding), model.decoding]
    tables = held_out_scores(train, test, labellings, MAX_TUNED)
    scores |= zip(("unclustered table", "table backing off to blocks"), tables, strict=True)
    return pd.Series(scores)


def _spectrum(counts: TransitionCounts, rank: int, rng: np.random.Generator) -> Floats:
    matrix = joint_matrix(Graph(counts))
    return truncated_svd(matrix, min(rank, *matrix.shape), tol=5e-3, random_state=rng).values


def _shuffled(counts: TransitionCounts, rng: np.random.Generator) -> TransitionCounts:
    """Draw counts with the same margins, but no link among context, action and next context."""
    sources, actions, targets, weights = entries_of(counts)
    weights = weights * ~np.isin(sources, terminals_of(counts))
    return counts_from_codes(
        sources=np.repeat(sources, weights),
        actions=rng.permutation(np.repeat(actions, weights)),
        targets=rng.permutation(np.repeat(targets, weights)),
        counts=np.ones(weights.sum(), np.int64),
        context_ids=counts.context_ids,
        action_ids=counts.action_ids,
        terminal_contexts=counts.terminal_contexts,
    )
