"""A log of features as the learners read it: a sample of its steps, and a view of each row."""

from typing import NamedTuple

import numpy as np

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast.data.copies import copy_groups
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.splitting import MIN_PIECES, folds
from bmdp_fast.data.trajectories import Trajectories, trajectories_from_rows
from bmdp_fast.encoding.features import MAX_WIDTH
from bmdp_fast.encoding.temporal import TemporalEncoder, inputs_and_embedding, schema_of

MAX_STEPS = 150_000  # Models of a few hundred terms gain little from more.
HELD_OUT = 0.15  # Of the steps, which choose when to stop boosting and how much to shrink.


class View(NamedTuple):
    """How the models see rows: by their columns, and by what an encoder makes of them.

    `scales` gives each direction of the embedding unit variance.
    """

    encoder: TemporalEncoder
    scales: Floats

    @property
    def is_table(self) -> bool:
        """Whether an observation is a few columns, as opposed to an image or a spectrum."""
        shape = self.encoder.observation_shape_
        return len(shape) == 1 and shape[0] <= MAX_WIDTH

    @property
    def categorical(self) -> Bools | None:
        """Which of the `columns` hold codes."""
        schema = schema_of(self.encoder)
        return schema.categorical if schema is not None and self.is_table else None

    def columns(self, rows: Array) -> Array:
        """Return a table's own columns, or else standardised ones with the embedding."""
        return rows if self.is_table else self.expanded(rows)[0]

    def expanded(self, rows: Array) -> tuple[Floats, Floats]:
        """Return the columns with the embedding for trees, and finite terms for linear models."""
        inputs, embedded = inputs_and_embedding(self.encoder, rows)
        terms = np.hstack([inputs, embedded / self.scales], dtype=np.float32)
        if not self.is_table:
            return terms, terms
        return np.hstack([rows, terms[:, inputs.shape[1] :]], dtype=np.float64), terms


def view_of(encoder: TemporalEncoder, log: Trajectories) -> View:
    """Return the view through an encoder that is fitted."""
    sample = log.observations[:: len(log.observations) // 2000 + 1]
    scales = inputs_and_embedding(encoder, sample)[1].std(axis=0)
    return View(encoder, np.where(scales > 0, scales, 1).astype(np.float32))


def acting_rows(log: Episodes | Trajectories) -> Ints:
    """Return the row of the observation at which each step starts."""
    return np.delete(np.arange(log.offsets[-1]), log.offsets[1:] - 1)


def pieces_of_steps(log: Trajectories) -> Ints:
    """Number each step's episode by its content, with any long one cut into pieces."""
    lengths = log.lengths - 1
    times = np.arange(log.n_transitions) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    size = log.n_transitions // MIN_PIECES + 1
    return np.repeat(copy_groups(log), lengths) * (MIN_PIECES + 1) + times // size


def sample_of(log: Trajectories, wanted: Bools, rng: np.random.Generator) -> Trajectories:
    """Return the `wanted` steps, or about `MAX_STEPS` of them, in an order set by their content."""
    pieces = pieces_of_steps(log)
    if (n_wanted := np.count_nonzero(wanted)) > MAX_STEPS:
        wanted = wanted & next(folds(pieces, MAX_STEPS / n_wanted, rng))
    steps = np.flatnonzero(wanted)
    return take_steps(log, steps[np.argsort(pieces[steps], kind="stable")])


def take_steps(log: Trajectories, steps: Ints) -> Trajectories:
    """Return a log with an episode for each run of consecutive `steps`."""
    rows = acting_rows(log)[steps]
    stops = np.append(np.flatnonzero(np.diff(rows) != 1) + 1, len(rows))
    lasts = rows[stops - 1] + 1
    ended = np.isin(lasts, log.offsets[1:][log.terminated] - 1)
    columns = {name: getattr(log, name) for name in ("actions", "rewards", "action_probabilities")}
    return trajectories_from_rows(
        log.observations[np.insert(rows, stops, lasts)],
        np.append(0, stops + np.arange(1, len(stops) + 1)),
        schema=log.schema,
        terminated=ended,
        **{name: column[steps] for name, column in columns.items() if column is not None},
    )


def held_out(log: Trajectories, rng: np.random.Generator) -> Bools:
    """Flag the steps that a model keeps back to tune itself."""
    return next(folds(pieces_of_steps(log), HELD_OUT, rng), np.zeros(log.n_transitions, bool))
