"""Sending rows down decision trees. `regression.trees.Trees` says what the arrays mean."""

from bmdp_fast._kernels.jit import lean_inline, lean_kernel
from bmdp_fast._kernels.types import Array, Bools, Floats, Ints, unsigned

Nodes = tuple[Ints, Floats, Ints, Bools, Ints, Bools]


@lean_inline
def _leaf(rows: Floats, row: int, node: int, nodes: Nodes) -> int:
    columns, thresholds, children, missing_left, spans, members = nodes
    while node >= 0:
        at = unsigned(node)
        value = rows[row, unsigned(columns[at])]
        start, size = spans[at], spans[node + 1] - spans[at]
        if size:
            left = value >= 0 and value < size and members[start + int(value)]
        else:
            left = (value <= thresholds[at]) | (missing_left[at] & (value != value))
        node = children[at, unsigned(1 - left)]
    return ~node


@lean_kernel
def find_leaves(rows: Floats, roots: Ints, nodes: Nodes, leaves: Ints) -> None:
    """Write the leaf that each row reaches in each tree."""
    for row in range(len(rows)):
        for tree in range(len(roots)):
            leaves[row, tree] = _leaf(rows, row, roots[tree], nodes)


@lean_kernel
def add_leaves(rows: Floats, roots: Ints, nodes: Nodes, values: Floats, sums: Array) -> None:
    """Add the values of the leaves to `sums` [row, output]. The trees take the outputs in turn."""
    n_outputs = sums.shape[1]
    for row in range(len(rows)):
        output = 0
        for tree in range(len(roots)):
            sums[row, output] += values[unsigned(_leaf(rows, row, roots[tree], nodes))]
            output = output + 1 if output + 1 < n_outputs else 0
