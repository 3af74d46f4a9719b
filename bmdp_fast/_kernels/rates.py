"""The rate function of equations 28 to 30, in units of n q(x).

Context x of state i is moved to state j with emission c q. A cell is a pair (s, a), numbered
s * A + a, and ``into[t, cell]`` is p(t | s, a). `moments[i, j, k]` holds sums over the cells,
weighted by their occupancy, as (value, change for each unit of x's initial probability).
"""

import numpy as np

from bmdp_fast._kernels.jit import lean_inline, lean_kernel
from bmdp_fast._kernels.types import Floats, Ints

# The sums of p_j, p_i, the coefficient of c, p_j^2, p_i^2 and p_i p_j, and of the cells in which
# the move makes something impossible happen.
THEIRS, OURS, COST, THEIRS_SQUARED, OURS_SQUARED, CROSS, IMPOSSIBLE = range(7)
NEGLIGIBLE = 1e-14  # A smaller occupancy is rounding error.
HEAVY = 1e-4  # A context with more probability than this is solved without the series.

# The first step's occupancy [s, a], the second step's states, and for each later step the states'
# mean policy [h, s, a] and chain [h, s, t]. A single h stands for every step.
Flow = tuple[Floats, Floats, Floats, Floats]


@lean_inline
def _moment(moments: Floats, i: int, j: int, which: int, first: float) -> float:
    return moments[i, j, which, 0] + first * moments[i, j, which, 1]


@lean_inline
def _limit(moments: Floats, i: int, j: int, first: float) -> tuple[float, float]:
    """Return the rate as q tends to zero, which bounds it from below, and the best c."""
    theirs = _moment(moments, i, j, THEIRS, first)
    scale = np.exp(-_moment(moments, i, j, COST, first) / theirs) if theirs > 1e-300 else 0.0
    return _moment(moments, i, j, OURS, first) - scale * theirs, scale


@lean_kernel
def series_rates(
    moments: Floats, decoding: Ints, emissions: Floats, initial: Floats, rates: Floats
) -> None:
    """Fill in the rates to first order in q, and NaN where that is not enough."""
    for x in range(len(decoding)):
        i, q, first = decoding[x], emissions[x], initial[x]
        best, weight = np.inf, max(q, first)
        for j in range(len(moments)):
            if j == i or _moment(moments, i, j, IMPOSSIBLE, first) > NEGLIGIBLE:
                continue
            rate, scale = _limit(moments, i, j, first)
            if rate < best:
                weight = max(weight, scale * q)
                square = scale * scale * _moment(moments, i, j, THEIRS_SQUARED, first)
                square += _moment(moments, i, j, OURS_SQUARED, first)
                rate += q * (square / 2 - scale * _moment(moments, i, j, CROSS, first))
                best = min(best, rate)
        rates[x] = np.nan if weight > HEAVY else best


@lean_kernel
def _moved_occupancy(
    transitions: Floats,
    flow: Flow,
    own: Floats,
    move: tuple[int, int, float, float, float],
    n_steps: int,
    states: Floats,
    shares: Floats,
) -> None:
    """Fill in equation 29 for the model in which x, which plays `own` [h, a], has moved."""
    opening, second, policies, chains = flow
    i, j, first, taken, given = move
    n_actions, n_states = len(transitions), len(second)
    for s in range(n_states):
        states[0, s] = second[s]
        for a in range(n_actions):
            shares[s * n_actions + a] = opening[s, a]
    for a in range(n_actions):
        moved = first * own[0, a]
        shares[i * n_actions + a] -= moved
        shares[j * n_actions + a] += moved
        for t in range(n_states):
            states[0, t] += moved * (transitions[a, j, t] - transitions[a, i, t])
    for step in range(1, n_steps):
        now, then, stage = states[1 - step % 2], states[step % 2], min(step, len(policies) - 1)
        for t in range(n_states):
            then[t] = 0
        for s in range(n_states):
            mass, row = now[s], chains[stage, s]
            for t in range(n_states):
                then[t] += mass * row[t]
        lost, gained = now[i] * taken / (1 - taken), now[j] * given
        for a in range(n_actions):
            ours = lost * (policies[stage, i, a] - own[stage, a])
            theirs = gained * (own[stage, a] - policies[stage, j, a])
            our_row, their_row = transitions[a, i], transitions[a, j]
            for t in range(n_states):
                then[t] += ours * our_row[t] + theirs * their_row[t]
        change = 0.0
        for t in range(n_states):
            change += abs(then[t] - now[t])
        # Once a stationary chain has settled, the remaining steps are all alike.
        settled = len(policies) == 1 and change * (n_steps - step) < 1e-10 + 1e-15 * n_steps
        repeats = n_steps - step if settled else 1
        for a in range(n_actions):
            shares[i * n_actions + a] += repeats * lost * (policies[stage, i, a] - own[stage, a])
            shares[j * n_actions + a] += repeats * gained * (own[stage, a] - policies[stage, j, a])
        for s in range(n_states):
            for a in range(n_actions):
                shares[s * n_actions + a] += repeats * now[s] * policies[stage, s, a]
        if settled:
            break
    for cell in range(len(shares)):
        shares[cell] /= n_steps


@lean_kernel
def _equation_28(
    ours: Floats, theirs: Floats, exits: Floats, j: int, q: float, log_c: float, shares: Floats
) -> tuple[float, float, float]:
    """Return its value, and with the occupancy fixed its slope in c and that slope's in log c.

    ``exits[a]`` is the divergence of p(. | j, a) from p(. | i, a).
    """
    c, value, slope, curve = np.exp(log_c), 0.0, 0.0, 0.0
    for a in range(len(exits)):
        if shares[j * len(exits) + a] > NEGLIGIBLE:
            slope += shares[j * len(exits) + a] * exits[a]
    value += c * slope
    for cell in range(len(shares)):
        if shares[cell] > NEGLIGIBLE:
            chance = min(c * q * theirs[cell], 1 - 1e-16)
            missed = np.log1p((q * ours[cell] - chance) / (1 - q * ours[cell]))
            value += shares[cell] * (1 - chance) * missed / q
            if chance > 0:
                hit, mass = np.log(c * theirs[cell] / ours[cell]), shares[cell] * theirs[cell]
                value += c * mass * hit
                slope += mass * (hit - missed)
                curve += mass / (1 - chance)
    return value, slope, curve


@lean_kernel
def exact_rates(
    model: tuple[Floats, Floats, Floats, Floats],
    flow: Flow,
    contexts: tuple[Ints, Floats, Floats, Floats],
    n_steps: int,
    memory: float,
    work: tuple[Floats, Floats, Floats],
    rates: Floats,
) -> None:
    """Fill in the rates by Newton's method in log c.

    Rival states are tried in order of their lower bounds. A move changes the mean policy of two
    states, which tells on the occupancy for about `memory` steps. That is zero if all contexts
    share a policy, and then the occupancy does not depend on c.
    """
    transitions, into, exits, moments = model
    decoding, emissions, initial, policies = contexts
    bounds, states, shares = work
    shared = memory == 0
    for x in range(len(decoding)):
        i, q, first, own = decoding[x], emissions[x], initial[x], policies[x]
        weight = q  # The largest part that x has in any of its state's cells.
        for a in range(own.shape[1]):
            weight = max(weight, first * own[0, a] / (flow[0][i, a] + 1e-300) / n_steps)
            for stage in range(len(own)):
                weight = max(weight, q * own[stage, a] / (flow[2][stage, i, a] + 1e-300))
        for j in range(len(bounds)):
            bounds[j], scale = _limit(moments, i, j, first)
            bounds[j] *= max(1 - 2 * memory * (weight + min(scale * q, 1)), 0)
        bounds[i], best, top = np.inf, np.inf, -np.log(q)
        while True:
            j = 0
            for rival in range(len(bounds)):
                j = rival if bounds[rival] < bounds[j] else j
            if not bounds[j] < best:
                break
            bounds[j] = np.inf
            log_c = min(np.log(max(_limit(moments, i, j, first)[1], 1e-100)), top - 0.7)
            for iteration in range(100):
                c = np.exp(log_c)
                if not shared or iteration == 0:
                    move = i, j, first, q, c * q
                    _moved_occupancy(transitions, flow, own, move, n_steps, states, shares)
                value, slope, curve = _equation_28(
                    into[i], into[j], exits[i, j], j, q, log_c, shares
                )
                best = min(best, value)
                # Near its minimum, a rival well above the best cannot come down to it.
                near = q < 0.01 and abs(slope) < 0.02 * curve
                if near and value - c * curve * 0.02**2 > 1.005 * best:
                    break
                if not shared:
                    move = i, j, first, q, c * q * (1 - 1e-3)
                    _moved_occupancy(transitions, flow, own, move, n_steps, states, shares)
                    lower = _equation_28(into[i], into[j], exits[i, j], j, q, log_c, shares)[0]
                    slope += (value - lower) / (1e-3 * c)
                step = -slope / curve if iteration < 10 else -slope / curve / 2
                if not np.isfinite(step):
                    break
                if abs(step) < min(3e-4, top - log_c):
                    best = min(best, value + c * slope * step / 2)
                    break
                step = min(max(step, -20), 0.9 * (top - log_c))
                if abs(step) < 1e-12 or log_c < -200:
                    break
                log_c += step
        rates[x] = best
