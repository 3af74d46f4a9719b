"""Sums over flows [action, state, next state]. Empty cells, which are most of a large table, are
skipped."""

import math

from bmdp_fast._kernels.jit import lean_inline, lean_kernel
from bmdp_fast._kernels.types import Floats

EMPTY = 1e-3  # Expected counts below this are taken as zero.


@lean_inline
def rising(start: float, count: float) -> float:
    """Return the log of start (start + 1) ... (start + count - 1)."""
    if count == 1:
        return math.log(start)
    if count == 2:
        return math.log(start * (start + 1))
    return math.lgamma(start + count) - math.lgamma(start) if count > EMPTY else 0.0


@lean_inline
def _xlogx(count: float) -> float:
    return count * math.log(count) if count > 0 and count != 1 else 0.0


@lean_inline
def _arrivals(flows: Floats, target: int) -> float:
    count = 0.0
    for action in range(len(flows)):
        for state in range(flows.shape[1]):
            count += flows[action, state, target]
    return count


@lean_inline
def fill_shares(flows: Floats, shares: Floats) -> None:
    """Write each state's share of the arrivals, with half an arrival added to each."""
    everything = 0.0
    for target in range(len(shares)):
        shares[target] = _arrivals(flows, target) + 0.5
        everything += shares[target]
    for target in range(len(shares)):
        shares[target] /= everything


@lean_kernel
def gain(flows: Floats) -> float:
    """Return the profile log-likelihood."""
    result, everything = 0.0, 0.0
    for target in range(flows.shape[2]):
        count = _arrivals(flows, target)
        result, everything = result - _xlogx(count), everything + count
    for action in range(len(flows)):
        for state in range(flows.shape[1]):
            row = 0.0
            for count in flows[action, state]:
                result, row = result + _xlogx(count), row + count
            result -= _xlogx(row)
    return result + _xlogx(everything)


@lean_inline
def _marginal_gain(flows: Floats, shares: Floats, strength: float, known: Floats) -> float:
    """Return the Dirichlet-multinomial log-likelihood of the rows, above that under `shares`.

    `known` [count, next state] is scratch, for the terms of small whole counts, which recur.
    """
    for whole in range(len(known)):
        for target in range(len(shares)):
            known[whole, target] = math.nan
    result = 0.0
    for action in range(len(flows)):
        for state in range(flows.shape[1]):
            row = 0.0
            for target in range(len(shares)):
                count = flows[action, state, target]
                if count > EMPTY:
                    # Row 0 stands for every count that is not kept.
                    whole = int(count) if count < len(known) and count == int(count) else 0
                    if not whole or math.isnan(known[whole, target]):
                        term = rising(strength * shares[target], count)
                        known[whole, target] = term - count * math.log(shares[target])
                    result, row = result + known[whole, target], row + count
            result -= rising(strength, row)
    return result


@lean_kernel
def best_marginal_gain(
    flows: Floats, shares: Floats, strengths: Floats, known: Floats
) -> tuple[float, float]:
    """Return the best marginal gain and its strength, trying the rising `strengths` in turn.

    `shares` gets the states' shares of the arrivals, on which the prior is centred.
    """
    fill_shares(flows, shares)
    best, strength = -math.inf, strengths[0]
    for each in strengths:
        found = _marginal_gain(flows, shares, each, known)
        if found < best:
            break
        best, strength = found, each
    return best, strength
