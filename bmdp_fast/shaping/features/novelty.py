"""Random network distillation: novelty as the error in imitating a fixed random network.

The method is that of Burda, Edwards, Storkey and Klimov (2018), with small dense networks.
"""

import numpy as np
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import StandardScaler

from bmdp_fast._kernels.types import Array, Floats
from bmdp_fast._support.threads import spans
from bmdp_fast.shaping.features.embedding import flat

N_HIDDEN, N_OUTPUTS = 64, 16
BATCH = 32
CLIP = 5.0  # Deviations.


class Distillation:
    """A fixed random network, and another that learns to imitate it on the observations seen."""

    def __init__(self, width: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self._first = rng.normal(size=(width, N_HIDDEN)) / np.sqrt(width)
        self._phases = rng.uniform(0, 2 * np.pi, N_HIDDEN)
        # With sines for units, each output has a variance near one, whatever the observations.
        self._second = rng.normal(size=(N_HIDDEN, N_OUTPUTS)) * np.sqrt(2 / N_HIDDEN)
        self._scaler = StandardScaler()
        self._predictor = MLPRegressor(
            hidden_layer_sizes=(2 * N_HIDDEN,),
            batch_size=BATCH,
            learning_rate_init=3e-3,
            random_state=seed,
        )

    def _pairs(self, observations: Array) -> tuple[Floats, Floats]:
        inputs = ((flat(observations) - self._scaler.mean_) / self._scaler.scale_).clip(-CLIP, CLIP)
        return inputs, np.sin(inputs @ self._first + self._phases) @ self._second

    def learn(self, observations: Array) -> None:
        """Take one pass over some observations, leaving out a last piece of less than a batch."""
        for start, stop in spans(len(observations), 8 * BATCH):
            if stop - start >= BATCH:
                self._scaler.partial_fit(flat(observations[start:stop]))
                self._predictor.partial_fit(*self._pairs(observations[start:stop]))

    def novelty(self, observations: Array) -> Floats:
        """Return the root mean square error: one for the unknown, and near zero when familiar."""
        found = np.ones(len(observations))
        if hasattr(self._predictor, "coefs_"):
            for start, stop in spans(len(observations), 8 * BATCH):
                inputs, targets = self._pairs(observations[start:stop])
                squares = (self._predictor.predict(inputs) - targets) ** 2
                found[start:stop] = np.sqrt(squares.mean(axis=1))
        return found.clip(max=1)
