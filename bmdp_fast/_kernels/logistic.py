"""Rates whose logits are uncertain.

For a normal logit of mean m and variance s, the mean rate is taken to be the a that solves
a = sigmoid(m + (1/2 - a) s). That is exact in both tails, where the usual probit formula is not.
"""

import math

from bmdp_fast._kernels.jit import fast_kernel, inline
from bmdp_fast._kernels.types import Floats, Ints

MAX_STEPS = 50  # Only a backstop: so many of the longest steps cross any logit that matters.
LONGEST_STEP = 2.0  # In logits. Newton's method can cycle on a sigmoid if it goes further.
LAST_STEP = 1e-2  # After so short a step, the error is about its square.
LEAST_SLOPE = 1e-12  # Keeps the target finite where a rate rounds to 0 or 1.


@inline
def _sigmoid(logit: float) -> float:
    return 1.0 / (1.0 + math.exp(-logit))


@inline
def _solve(logit: float, total: float, pull: float) -> tuple[float, float]:
    """Return the x, and its sigmoid a, at which ``x + pull * a == total``. Start from `logit`."""
    logit = min(max(logit, total - pull), total)
    rate = 0.5
    for _ in range(MAX_STEPS):
        rate = _sigmoid(logit)
        slope = rate * (1.0 - rate)
        step = (total - logit - pull * rate) / (1.0 + pull * slope)
        if abs(step) < LAST_STEP:
            return logit + step, rate + slope * step
        logit += min(max(step, -LONGEST_STEP), LONGEST_STEP)
    return logit, rate


@fast_kernel
def mean_rates(logits: Floats, variances: Floats, out: Floats) -> None:
    """Set `out` to the mean rate of each normal logit."""
    for cell in range(len(out)):
        out[cell] = _solve(0.0, logits[cell] + variances[cell] / 2, variances[cell])[1]


@fast_kernel
def click_sites(
    fitted: Floats,
    variances: Floats,
    counts: Ints,
    shares: Floats,
    misfit: float,
    logits: Floats,
    spreads: Floats,
    targets: Floats,
    precisions: Floats,
) -> None:
    """Replace each cell's clicks by a Gaussian observation of the model's logit.

    The cell's logit is the model's, which has the mean `fitted` and the variance `variances`, plus
    a term of its own with the variance `misfit`. `shares` of its `counts` impressions were clicked.
    `logits` (of the cells' mean rates), `spreads` (the variances of the cells' logits) and
    `precisions` hold the last answer, and are updated.
    """
    for cell in range(len(fitted)):
        count, share = counts[cell], shares[cell]
        kept = max(1.0 - misfit * precisions[cell], 0.0)
        wanted, spread = (misfit + variances[cell] * kept) * kept, spreads[cell]
        # A wider logit has a higher mean rate and so is better known. A full step would swing.
        spread = spreads[cell] = spread + (wanted - spread) / (1.0 + wanted / 2)
        total = fitted[cell] + misfit * count * share + spread / 2
        logits[cell], rate = _solve(logits[cell], total, misfit * count + spread)
        slope = max(rate * (1.0 - rate), LEAST_SLOPE)
        precisions[cell] = count * slope / (1.0 + misfit * count * slope)
        targets[cell] = fitted[cell] + (share - rate) * (1.0 / slope + misfit * count)
