"""Episodes that end by chance, in a context that is not terminal.

A model has one number for this in each cell [x, a]: the chance that the decision ends the episode.
Its transitions still sum to one, and say where the decision leads if it does not:

    P(y, and the episode goes on | x, a) = (1 - endings[x, a]) P(y | x, a)

Where an episode was when it ended changes no value, so a model does not keep that.
"""

from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Floats
from bmdp_fast._support.arguments import as_pandas, check_probabilities, check_shape, first_offender
from bmdp_fast.data.alignment import aligned
from bmdp_fast.data.labelled import Labelled, terminals_of


def check_endings(model: Labelled, endings: Any) -> Floats | None:
    """Return a user's chances of ending as [x, a], or None if they are all zero."""
    if endings is None:
        return None
    if isinstance(endings := as_pandas(endings, indexed=True), pd.DataFrame | pd.Series):
        endings = aligned(model, "endings", endings).to_numpy(float)
    chances = np.array(check_probabilities("endings", endings))
    shape = model.n_contexts, model.n_actions
    check_shape("endings", chances, shape, shape[:1], meaning="[x, a] or [x]")
    if (bad := chances > 1).any():
        raise ValueError(f"endings are chances, but {first_offender('endings', chances, bad)}.")
    chances[terminals_of(model)] = 0
    return np.broadcast_to(chances.reshape(shape[0], -1), shape) if chances.any() else None


def endings_error() -> ValueError:
    """Return the error for a quantity that only a chain which never stops has."""
    return ValueError(
        "The model's episodes can end outside its terminal contexts, and this quantity is only "
        "defined for a chain that goes on. For that chain, pass model.without_endings()."
    )
