"""Random network distillation: novelty as the error in imitating a fixed random network.

The method is that of Burda, Edwards, Storkey and Klimov (2018), with small dense networks. They are
written out here, since scikit-learn's swallows Ctrl-C and can be stored only as a pickle.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bmdp_fast._kernels.types import Array, Floats
from bmdp_fast._support.threads import spans
from bmdp_fast.shaping.features.embedding import flat

N_HIDDEN, N_OUTPUTS = 64, 16  # Of the fixed network. The imitator has twice the hidden units.
BATCH = 32  # Observations for each step of Adam.
RATE = 3e-3  # A place then grows familiar within some thousands of visits.
DECAYS = np.array([[0.9], [0.999]])  # Adam's usual ones, for the gradient and for its square.
CLIP = 5.0  # Deviations, as in the paper.


@dataclass
class Distillation:
    """A fixed random network, and another that learns to imitate it on the observations seen."""

    first: Floats  # The fixed network's layers. The last row of this one holds the phases.
    second: Floats
    weights: Floats  # The imitator's two layers, flat and end to end.
    moments: Floats  # Adam's, [mean or mean square, weight].
    means: Floats  # Of the observations.
    squares: Floats  # About those.
    n_seen: int = 0
    n_updates: int = 0

    @classmethod
    def random(cls, width: int, rng: np.random.Generator) -> Self:
        """Return the networks for observations of `width` numbers."""
        first = rng.normal(size=(width + 1, N_HIDDEN)) / np.sqrt(width)
        first[-1] = rng.uniform(0, 2 * np.pi, N_HIDDEN)
        # With sines for units, each output has a variance near one, whatever the observations.
        second = rng.normal(size=(N_HIDDEN, N_OUTPUTS)) * np.sqrt(2 / N_HIDDEN)
        size = (width + 1 + N_OUTPUTS) * 2 * N_HIDDEN
        weights = rng.normal(size=size) / np.sqrt(width + 2 * N_HIDDEN)
        return cls(first, second, weights, np.zeros((2, size)), np.zeros(width), np.zeros(width))

    def _run(self, observations: Array) -> tuple[Floats, Floats, Floats, Floats]:
        """Return the imitator's inputs, hidden units and errors, and its last layer."""
        scales = np.sqrt(self.squares / max(self.n_seen, 1))
        scaled = (flat(observations) - self.means) / np.where(scales > 0, scales, 1)
        inputs = np.column_stack([scaled.clip(-CLIP, CLIP), np.ones(len(scaled))])
        lower, upper = np.split(self.weights.reshape(-1, 2 * N_HIDDEN), [len(self.first)])
        hidden = np.maximum(inputs @ lower, 0)
        return inputs, hidden, hidden @ upper.T - np.sin(inputs @ self.first) @ self.second, upper

    def learn(self, observations: Array) -> None:
        """Take one pass over some observations."""
        for start, stop in spans(len(observations), BATCH):
            batch = flat(observations[start:stop])
            gaps = batch - self.means
            self.n_seen += len(batch)
            self.means += gaps.sum(axis=0) / self.n_seen
            self.squares += np.maximum((gaps * (batch - self.means)).sum(axis=0), 0)
            inputs, hidden, errors, upper = self._run(batch)
            layers = [inputs.T @ (errors @ upper * (hidden > 0)), errors.T @ hidden]
            gradient = np.vstack(layers).ravel() / BATCH
            self.n_updates += 1
            self.moments += (1 - DECAYS) * ([gradient, gradient**2] - self.moments)
            mean, square = self.moments / (1 - DECAYS**self.n_updates)
            self.weights -= RATE * mean / (np.sqrt(square) + 1e-8)

    def novelty(self, observations: Array) -> Floats:
        """Return the root mean square error: one for the unknown, and near zero when familiar."""
        found = np.empty(len(observations))
        for start, stop in spans(len(observations), 8 * BATCH):
            errors = self._run(observations[start:stop])[2]
            found[start:stop] = np.sqrt(np.mean(errors**2, axis=1))
        return found.clip(max=1)
