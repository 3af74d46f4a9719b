"""How fast the chain of contexts forgets its start (appendix C).

Two distributions of contexts that both come from the emissions are as far apart, in total
variation, as their distributions of states. So everything after the first step is S-dimensional.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from bmdp_fast._kernels.types import Floats
from bmdp_fast._support.arguments import check_number
from bmdp_fast._support.threads import single_threaded, spans
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.occupancy import check_block_mdp, policy_stages
from bmdp_fast.models.stationary import long_run
from bmdp_fast.theory.behaviour import Behaviour, context_rows
from bmdp_fast.theory.structure import sign_vectors

MAX_DOUBLINGS = 50  # After 2^50 steps, rounding error would pass for mixing.
BLOCK_ROWS = 1024  # The distances between two blocks of rows then take 8 MB.


@single_threaded()
def dobrushin_coefficient(model: BlockMDP, policy: ArrayLike | None = None) -> float:
    """Return the largest total variation between two rows of the chain of contexts.

    Each step shrinks the distance between any two distributions by at least this factor. The
    `policy` is action codes [x] or probabilities [x, a]; None is uniform.

    Examples
    --------
    >>> round(dobrushin_coefficient(BlockMDP([[0.8, 0.2], [0.3, 0.7]], [0, 0, 1])), 6)
    0.5
    """
    check_block_mdp(model)
    stage = policy_stages(policy, model, None)[0]
    return min(_diameter(context_rows(model, stage)) / 2, 1.0)


def _diameter(rows: Floats) -> float:
    """Return the largest l1 distance between two rows."""
    n_rows, size = rows.shape
    if 2 ** (size - 1) <= min(n_rows, BLOCK_ROWS):
        # An l1 norm is the largest product with a vector of signs.
        signs = sign_vectors(size, 0, 2 ** (size - 1)).T
        blocks = (rows[slice(*span)] @ signs for span in spans(n_rows, BLOCK_ROWS))
        ends = np.array([(block.min(axis=0), block.max(axis=0)) for block in blocks])
        return float(np.ptp(ends, axis=(0, 1)).max())
    # Two rows are no further apart than the sum of their distances to the centre.
    radii = np.abs(rows - rows.mean(axis=0)).sum(axis=1)
    order = np.argsort(-radii)
    rows, radii, best = rows[order], radii[order], 0.0
    for start, stop in spans(n_rows, BLOCK_ROWS):
        for other in range(start, n_rows, BLOCK_ROWS):
            if min(radii[start] + radii[other], 2) <= best:
                break
            pairs = cdist(rows[start:stop], rows[other : other + BLOCK_ROWS], "cityblock")
            best = max(best, float(pairs.max()))
    return best


@single_threaded()
def mixing_time(
    model: BlockMDP,
    policy: ArrayLike | None = None,
    *,
    distance: float = 0.25,
    worst_case: bool = False,
) -> float:
    """Return the steps, one at least, that bring the contexts near their stationary distribution.

    Parameters
    ----------
    model : BlockMDP
    policy : array, optional
        Action codes [x] or probabilities [x, a]. None is uniform.
    distance : float
        The total variation that counts as near.
    worst_case : bool
        Start from the worst single context, and not as the paper does from ``model.initial``.

    Returns
    -------
    float
        A whole number, or infinity for a chain that cycles for ever or, in the worst case, cannot
        get from one part to another.

    Examples
    --------
    >>> sticky = BlockMDP([[0.9, 0.1], [0.1, 0.9]], [0, 1], initial=[1, 0])
    >>> mixing_time(sticky), mixing_time(sticky, distance=0.01)
    (4.0, 18.0)
    """
    distance = check_number("distance", distance, 1e-9, 1, ends="[)")
    check_block_mdp(model)
    stage = policy_stages(policy, model, None)[0]
    behaviour = Behaviour(model, None if policy is None else stage, 2)
    limit = long_run(behaviour.chains[0], behaviour.second)
    rows = context_rows(model, stage) if worst_case else behaviour.second[None]

    def far(rows: Floats) -> bool:
        return np.abs(rows - limit).sum(axis=1).max() > 2 * distance + 1e-12

    if not far(rows):
        return 1.0
    # The distance never grows, so the last step that is still far can be found bit by bit.
    powers = [behaviour.chains[0]]
    while far(rows @ powers[-1]):
        if len(powers) > MAX_DOUBLINGS:
            return np.inf
        square = powers[-1] @ powers[-1]
        powers.append(square / square.sum(axis=1, keepdims=True))
    steps = 1
    for bit in reversed(range(len(powers) - 1)):
        if far(later := rows @ powers[bit]):
            rows, steps = later, steps + 2**bit
    return float(steps + 1)
