"""Belief propagation that keeps nothing on the edges, for counts that lie in shards.

At a fixed point, the joint belief of an edge's two ends is its table of affinities, with rows and
columns scaled so that the margins are the beliefs of those ends. A few rounds of such scaling
therefore give back the messages, from the beliefs alone. Tables are as in `sweeps`.
"""

from bmdp_fast._kernels.counting import Edges
from bmdp_fast._kernels.jit import lean_inline, lean_kernel
from bmdp_fast._kernels.types import Floats, Ints, signed
from bmdp_fast._kernels.vectors import WIDTH, load, log, splat, store, total

SCALINGS = 3  # Each shrinks the error by the squared correlation of the two ends, which is small.
UNIT = 2.0**24  # Sums are kept in whole multiples of 1 / UNIT, so that their order plays no part.


@lean_inline
def _hear(
    table: Floats, channel: int, beliefs: Floats, context: int, work: Floats, end: int
) -> None:
    """Work out the message to one `end` of an edge from the other's cavity, and then its own."""
    n_states, width = table.shape[1], table.shape[2]
    for lane in range(0, width, WIDTH):
        message = splat(0)
        for other in range(n_states):
            row = (channel * n_states + other) * width + lane
            message = message + splat(work[1 - end, other]) * load(table, row)
        store(work, (2 + end) * width + lane, message)
        store(work, end * width + lane, load(beliefs, context * width + lane) / message)


@lean_kernel
def gather_messages(
    graph: tuple[Edges, Edges],
    origin: int,
    rows: tuple[int, int],
    table: Floats,
    beliefs: Floats,
    scores: Floats,
    terms: Floats,
    flows: Ints,
    work: Floats,
) -> None:
    """Add the log-messages that reach a range of `rows` to their `scores`.

    The transitions that leave a row add their part of the Bethe evidence to its entry in `terms`,
    and their expected counts to `flows` [action, state, next state]. The four rows of `work` are
    the cavities of this end and of the other, and then the messages to them.
    """
    n_actions, n_states, width = len(table) // 2, table.shape[1], table.shape[2]
    for row in range(rows[0], rows[1]):
        context = origin + row
        for side in range(2):
            indptr, neighbours, actions, weights = graph[side]
            for entry in range(indptr[row], indptr[row + 1]):
                action, neighbour = signed(actions[entry]), signed(neighbours[entry])
                inward, outward = side * n_actions + action, (1 - side) * n_actions + action
                loop, weight = neighbour == context, float(weights[entry])
                if loop and side:
                    continue
                for state in range(width):
                    work[0, state], work[2, state], work[3, state] = beliefs[context, state], 1, 1
                for state in range(n_states if loop else 0):
                    work[2, state] = table[action, state, state]
                    flows[action, state, state] += round(UNIT * weight * work[0, state])
                for _ in range(0 if loop else SCALINGS):
                    _hear(table, outward, beliefs, neighbour, work, 1)
                    _hear(table, inward, beliefs, context, work, 0)
                for lane in range(0, width, WIDTH):
                    at, heard = row * width + lane, log(load(work, 2 * width + lane))
                    store(scores, at, load(scores, at) + splat(weight) * heard)
                    if side == 0:
                        told = log(load(work, 3 * width + lane))
                        heard = heard * load(beliefs, context * width + lane)
                        told = told * load(beliefs, neighbour * width + lane)
                        terms[row] += weight * total(heard + told)
                for state in range(0 if side or loop else n_states):
                    share = UNIT * weight * work[0, state]
                    for other in range(n_states):
                        pair = share * table[outward, state, other] * work[1, other]
                        flows[action, state, other] += int(pair + 0.5)
