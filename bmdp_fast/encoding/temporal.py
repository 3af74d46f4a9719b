"""Turning observations into contexts by what the dynamics predict."""

import warnings
from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.arguments import as_array, check_choice, check_integer
from bmdp_fast._support.notebook import ShowsItsFit
from bmdp_fast._support.progress import progress_bar
from bmdp_fast._support.seeds import Seed, as_generator, draw_seed
from bmdp_fast._support.threads import single_threaded
from bmdp_fast._support.warnings import NoStructureWarning
from bmdp_fast.data.embedded import Embedded
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.trajectories import (
    Trajectories,
    column_names,
    continuous_actions,
    steps_only,
    trajectories_from_rows,
    with_contexts,
)
from bmdp_fast.encoding import codebook, neural
from bmdp_fast.encoding.discretizers import KMeansDiscretizer
from bmdp_fast.encoding.features import (
    CHUNK,
    MAX_WIDTH,
    Scaling,
    check_batch,
    chunks,
    fit_scaling,
    read_batch,
    reduced,
)
from bmdp_fast.encoding.pairs import Pairs, pairs_at, sample_steps
from bmdp_fast.encoding.search import N_TRIALS, SAMPLE, search
from bmdp_fast.encoding.traits import constant_columns, telling_traits
from bmdp_fast.linalg.nearest import nearest_centres
from bmdp_fast.regression.design import Design
from bmdp_fast.tables.ids import preview
from bmdp_fast.tables.schema import Schema

FEATURES = ("auto", "linear", "kernel", "neural")
MIN_TRANSITIONS = 20  # Fewer leave too few to hold out.
ACTION_BINS, MAX_ACTION_BINS = 5, 32  # For one continuous action, and for any number of them.


class TemporalEncoder(
    ShowsItsFit,
    ClassNamePrefixFeaturesOutMixin,  # type: ignore[misc]
    TransformerMixin,  # type: ignore[misc]
    BaseEstimator,  # type: ignore[misc]
):
    """Learn what the past and the action predict of an observation, and cut that into contexts.

    k-means on raw observations follows whatever varies most. This keeps the directions that predict
    the next observation, the rewards or the endings, or that the last step predicts. It chooses its
    features, its dimensions and its number of codes on held-out steps, and ignores units.

    The observations may be arrays, or tables with text, categories and missing values. A column
    that stays the same throughout each episode is left out, unless it bears on what happens.

    ``encoder(observations)`` gives a code for each, `transform` their embeddings, and `encode` a
    whole log as `Episodes`. Columns that have names, in the fit and later, are matched by name.

    Parameters
    ----------
    n_codes : int or "auto"
        The number of contexts. There may be fewer, if the observations have few distinct values.
    features : {"auto", "linear", "kernel", "neural"}
        "auto" tries the linear map and several Gaussian kernels. "neural" first trains a network by
        a contrastive loss: a CNN for images, and otherwise an MLP. It needs the ``torch`` extra.
    device : str
        Where torch trains and runs the network.
    progress : bool
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    n_codes_ : int
    centers_ : ndarray, shape (n_codes, n_dimensions)
        In the embedding.
    features_ : str
        The features that were chosen.
    selection_ : DataFrame
        The `features` that were tried, with their `dimensions` and held-out `score`: the sum of
        the squared correlations between one step and the next.
    explained_ : float
        The share of the variance in the next embedding, the reward and the ending that a code and
        an action explain on held-out steps.
    rounding_loss_ : float
        The share of the rest that an observation's place within its code explains. It is near zero
        if the observations stand for a few hidden states, and large if they vary continuously.
    has_structure_ : bool
        Whether anything is predictable. If not, there is one code and a `NoStructureWarning`.
    action_encoder_ : KMeansDiscretizer or None
        Codes the actions if they are continuous. Its `centers_` are the actions to take.
    unused_columns_ : list
        The names or positions of the columns that were left out: those that are empty or constant,
        that have no recurring value, or that are idle traits of an episode.
    observation_shape_ : tuple

    References
    ----------
    Wu and Noe (2020). Variational approach for learning Markov processes from time series data.
    Radhakrishnan, Beaglehole, Pandit and Belkin (2024). Mechanism for feature learning in neural
    networks and backpropagation-free machine learning models.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> states = np.arange(1000) % 2
    >>> seen = np.c_[states + rng.normal(0, 0.1, 1000), rng.normal(0, 100, (1000, 3))]
    >>> encoder = TemporalEncoder(2, random_state=0).fit(Trajectories([seen]))
    >>> codes = encoder([[0, 50, 50, 50], [0, -90, 0, 20], [1, 50, 50, 50]])
    >>> bool(codes[0] == codes[1] != codes[2])
    True
    """

    def __init__(
        self,
        n_codes: int | str = "auto",
        *,
        features: str = "auto",
        device: str = "cpu",
        progress: bool = False,
        random_state: Seed = None,
    ) -> None:
        self.n_codes = n_codes
        self.features = features
        self.device = device
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Trajectories | ArrayLike, y: None = None) -> Self:
        """Learn from `Trajectories`, or from one sequence as a table with a row per step."""
        for finding in fit_encoder(self, _as_log(X)):
            warnings.warn(finding, stacklevel=2)
        return self

    def _fit(self, log: Trajectories) -> Self:
        kind = check_choice("features", self.features, FEATURES)
        if self.n_codes != "auto":
            check_integer("n_codes", self.n_codes, at_most=codebook.SAMPLE)
        if log.n_transitions < MIN_TRANSITIONS:
            raise ValueError(
                f"{log.n_transitions} transitions are too few to learn from; the encoder needs at "
                f"least {MIN_TRANSITIONS}, and in practice thousands."
            )
        rng, observations = as_generator(self.random_state), log.observations
        steps, held = sample_steps(log, rng)
        self.observation_shape_, self._schema = observations.shape[1:], log.schema
        self.action_encoder_ = _action_encoder(log, steps, rng)
        pairs = pairs_at(log, steps, held, self._action_codes(log, steps))
        self._fit_inputs(log, pairs, rng, reduce=kind != "neural")
        self._network = None
        if kind == "neural":
            self._network = neural.train(
                lambda rows: self._standardised(observations[rows]),
                self._standardised_shape,
                pairs,
                self.device,
                self.progress,
                rng,
            )
        # Only the inputs of the sampled steps are held, each beside that of its next step.
        rows, places = np.unique(np.append(pairs.rows, pairs.rows + 1), return_inverse=True)
        inputs = np.concatenate(
            [self._inputs(observations[rows[at]]) for at in chunks(len(rows), self.n_features_in_)]
        )
        pairs = pairs._replace(rows=places[: len(steps)])
        with progress_bar(self.progress, "Encoding", total=N_TRIALS, unit="fit") as advance:
            chosen, tried = search(inputs.__getitem__, pairs, kind, advance)
        self._map, self._embedding = chosen.features, chosen.embedding
        self.features_, self.has_structure_ = chosen.name, bool(chosen.embedding.weights.size)
        self.selection_ = pd.DataFrame(
            [(each.name, each.embedding.weights.shape[1], each.score) for each in tried],
            columns=["features", "dimensions", "score"],
        )
        points = np.concatenate([chosen(inputs[at]) for at in chunks(*inputs.shape)])
        self._radius = float(np.median(np.linalg.norm(points, axis=1))) or 1.0
        points = codebook.drawn_in(points, self._radius)
        size = None if self.n_codes == "auto" else int(self.n_codes)
        found = codebook.choose_codebook(points, pairs, size, rng)
        self.centers_, self.explained_, self.rounding_loss_ = found
        self.n_codes_ = len(self.centers_)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _fit_inputs(
        self, log: Trajectories, pairs: Pairs, rng: np.random.Generator, *, reduce: bool
    ) -> None:
        """Learn how to standardise an observation, and which of its columns to leave out."""
        pairs = pairs.take(slice(max(SAMPLE, 8 * CHUNK // self.n_features_in_)))
        sample, schema = log.observations[pairs.rows], self._schema
        self._design: Design | None = None
        if sample.ndim != 2:
            self._scaling = fit_scaling(sample, rng, reduce=reduce)
            return
        categorical, levels = (
            (None, None) if schema is None else (schema.categorical, schema.levels)
        )
        design = Design.fit(sample, categorical, levels=levels)
        if not design.n_outputs:
            design = Design.fit(np.eye(2, self.n_features_in_))  # Any will do, since none is used.
        table, later = design.transform(sample), log.observations[pairs.rows + 1]
        used, going = np.ptp(table, axis=0) > 0, ~pairs.endings
        fixed = constant_columns(sample[going], later[going])[design.sources] & used
        if fixed.any() and (changing := used & ~fixed).any():
            changing &= np.cumsum(changing) <= MAX_WIDTH
            now, later = table[:, changing], design.transform(later)[:, changing]
            telling = telling_traits(table[:, fixed], now, later, pairs, log.offsets)
            used &= ~fixed | np.isin(design.sources, design.sources[fixed][telling])
        scaling = Scaling(np.zeros(len(used)), np.where(used, 1, np.inf), None)
        self._design, self._scaling = design, reduced(scaling, table, rng) if reduce else scaling

    @property
    def unused_columns_(self) -> list[Any]:
        """The columns that were left out."""
        if self._design is None:
            return []
        used = self._design.sources[np.isfinite(self._scaling.scale)]
        names = range(self.n_features_in_) if self._schema is None else self._schema.names
        return [names[at] for at in np.setdiff1d(np.arange(len(names)), used)]

    @property
    def _standardised_shape(self) -> tuple[int, ...]:
        return self.observation_shape_ if self._design is None else (self._design.n_outputs,)

    @property
    def n_features_in_(self) -> int:
        """The numbers in one observation."""
        return int(np.prod(self.observation_shape_))

    @property
    def _n_features_out(self) -> int:
        return self.centers_.shape[1]

    def transform(self, X: Trajectories | ArrayLike) -> Floats:
        """Return the embedding of each observation in a batch or in a log.

        In a pipeline, a `LatentStateDecoder` that follows gets the log of their codes instead.
        """
        rows = np.concatenate(list(self._embedded(X))).view(Embedded)
        rows.encoded = partial(copy(self)._as_episodes, X)
        return rows

    def _as_episodes(self, X: Trajectories | ArrayLike) -> Episodes:
        if isinstance(X, Trajectories):
            return self.encode(X)
        return Episodes.from_arrays(self(X), n_contexts=self.n_codes_)

    def __call__(self, observations: Trajectories | ArrayLike) -> Ints:
        """Return the code of each observation in a batch or in a log."""
        pieces = self._embedded(observations)
        return np.concatenate([nearest_centres(piece, self.centers_)[0] for piece in pieces])

    @single_threaded()
    def encode(self, log: Trajectories) -> Episodes:
        """Return a log with the code of each observation, and of each continuous action."""
        check_is_fitted(self)
        if not isinstance(log, Trajectories):
            raise TypeError(f"log must be Trajectories, got {type(log).__name__}.")
        codes, changes = self(log), {}
        if (continuous_actions(log) is None) != (self.action_encoder_ is None) and (
            log.actions is not None
        ):
            raise ValueError("The actions must be continuous if, and only if, they were in fit.")
        if self.action_encoder_ is not None and log.actions is not None:
            changes = {
                "actions": self._action_codes(log, slice(None)),
                "action_ids": np.arange(self.action_encoder_.n_codes_),
                "action_probabilities": None,
            }
        return with_contexts(log, codes, self.n_codes_, **changes)

    def _findings(self) -> tuple[str, pd.DataFrame]:
        return describe_encoder(self), self.selection_

    def _action_codes(self, log: Trajectories, steps: Ints | slice) -> Ints:
        if self.action_encoder_ is not None and log.actions is not None:
            return self.action_encoder_(log.actions[steps])
        return steps_only(log).transitions()[1][steps]

    def _standardised(self, rows: Array) -> Floats:
        return self._scaling(rows if self._design is None else self._design.transform(rows))

    def _inputs(self, rows: Array) -> Floats:
        inputs = self._standardised(rows)
        if self._network is None:
            return inputs
        return neural.run(self._network, self._standardised_shape, inputs, self.device)

    def _embed(self, inputs: Floats) -> Floats:
        return codebook.drawn_in(self._embedding(self._map(inputs)), self._radius)

    def _pieces(self, X: Any) -> Iterator[Array]:
        if not hasattr(self, "centers_"):  # The full check takes longer than a small batch.
            check_is_fitted(self, "centers_")
        batch = read_batch(X, self._schema)
        if self._schema is None or self._design is None:
            return check_batch(batch, self.observation_shape_)
        return (batch[at] for at in chunks(len(batch), self._design.n_outputs))

    def _embedded(self, X: Any) -> Iterator[Floats]:
        return (self._embed(self._inputs(piece)) for piece in self._pieces(X))


def inputs_and_embedding(encoder: TemporalEncoder, rows: Array) -> tuple[Floats, Floats]:
    """Return checked rows standardised, in at most a few hundred columns, and their embedding."""
    inputs = [encoder._inputs(rows[at]) for at in chunks(len(rows), encoder.n_features_in_)]
    return np.concatenate(inputs), np.concatenate(list(map(encoder._embed, inputs)))


def schema_of(encoder: TemporalEncoder) -> Schema | None:
    """Return the columns that an encoder was fitted on, unless it was fitted on arrays."""
    return encoder._schema


@single_threaded()
def fit_encoder(encoder: TemporalEncoder, log: Trajectories) -> list[Warning]:
    """Fit `encoder`, and return the findings of which its `fit` would warn."""
    # A copy is fitted, so that an error or Ctrl-C cannot leave parts of two fits together.
    encoder.__dict__.update(vars(copy(encoder)._fit(log)))
    if encoder.has_structure_:
        return []
    return [
        NoStructureWarning(
            "Nothing in these observations predicts the next one, the reward or the ending, so "
            "all get one code. They may be noise, too few, or not in the order of time."
        )
    ]


def describe_encoder(encoder: TemporalEncoder) -> str:
    """Describe how observations became contexts, and how any continuous actions became codes."""
    if (rounding := encoder.action_encoder_) is None:
        return describe_codes(encoder)
    actions = f"Actions: continuous, and rounded to {rounding.n_codes_} values."
    return f"{describe_codes(encoder)}\n{actions}"


def describe_codes(encoder: TemporalEncoder) -> str:
    """Describe how observations became contexts."""
    if not encoder.has_structure_:
        return "Encoder: nothing in the observations is predictable, so all share one context."
    text = (
        f"Encoder: {encoder.n_codes_:,} contexts, clustered in {encoder.centers_.shape[1]} learned "
        f"features ({encoder.features_}). They explain {encoder.explained_:.0%} of the next step."
    )
    if unused := encoder.unused_columns_:
        names = preview(np.array(unused, object))
        text += (
            f"\nThe encoder leaves out {names}: empty, constant, or fixed within each episode and "
            "predictive of nothing."
        )
    return text


def _as_log(X: Any) -> Trajectories:
    if isinstance(X, Trajectories):
        return X
    if column_names(X) is not None:
        return Trajectories([X])
    if isinstance(X, Episodes | list | dict) or (table := as_array(X)).ndim != 2:
        raise TypeError(
            "X must be Trajectories, or one sequence as a 2-D array with a row per step; got "
            f"{type(X).__name__}. Wrap episodes of observations in Trajectories."
        )
    return trajectories_from_rows(table, np.array([0, len(table)]))


def _action_encoder(
    log: Trajectories, steps: Ints, rng: np.random.Generator
) -> KMeansDiscretizer | None:
    if (actions := continuous_actions(log)) is None:
        return None
    size = min(ACTION_BINS * actions[0].size, MAX_ACTION_BINS)
    return KMeansDiscretizer(size, random_state=draw_seed(rng)).fit(actions[steps[: 5 * SAMPLE]])
