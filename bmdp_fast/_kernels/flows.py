"""Sums over flows [action, state, next state] that the search needs thousands of times."""

import math

from bmdp_fast._kernels.jit import lean_inline, lean_kernel
from bmdp_fast._kernels.types import Floats


@lean_inline
def _pooling(one: float, other: float) -> float:
    """Return f(one + other) - f(one) - f(other) for f(x) = x log x."""
    if one < 1e-9 or other < 1e-9:
        return 0.0
    return one * math.log((one + other) / one) + other * math.log((one + other) / other)


@lean_kernel
def merge_losses(
    flows: Floats, leaving: Floats, arriving: Floats, state: int, start: int, losses: Floats
) -> None:
    """Set the log-likelihood lost by merging `state` with each other state from `start` on."""
    for other in range(start, len(losses)):
        loss = _pooling(arriving[state], arriving[other])
        for action in range(len(flows)):
            loss += _pooling(leaving[action, state], leaving[action, other])
            if leaving[action, state] + leaving[action, other] > 0:
                # The pair's own columns pool first, and then the two rows that result.
                ours = flows[action, state, state] + flows[action, state, other]
                theirs = flows[action, other, state] + flows[action, other, other]
                loss -= _pooling(ours, theirs)
            for third in range(len(losses)):
                loss -= _pooling(flows[action, third, state], flows[action, third, other])
                if third != state and third != other:
                    loss -= _pooling(flows[action, state, third], flows[action, other, third])
        losses[state, other] = losses[other, state] = math.inf if other == state else loss


@lean_kernel
def marginal_gain(flows: Floats, shares: Floats, strength: float) -> float:
    """Return the Dirichlet-multinomial log-likelihood of the rows, above that under `shares`."""
    gain = 0.0
    for action in range(len(flows)):
        for state in range(flows.shape[1]):
            row = 0.0
            for target in range(len(shares)):
                count, prior = flows[action, state, target], strength * shares[target]
                if count > 1e-3:
                    gain += math.lgamma(count + prior) - math.lgamma(prior)
                    gain -= count * math.log(shares[target])
                    row += count
            gain -= math.lgamma(row + strength) - math.lgamma(strength)
    return gain
