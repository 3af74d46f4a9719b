"""Products of sparse rows that all have the same number of entries."""

from bmdp_fast._kernels.jit import lean_kernel
from bmdp_fast._kernels.types import Floats, Ints, unsigned


@lean_kernel
def add_products(
    left: Ints, left_values: Floats, right: Ints, right_values: Floats, sums: Floats
) -> None:
    """Add each left row times its right row to `sums`. A row is given by its columns and values."""
    for row in range(len(left)):
        for first in range(left.shape[1]):
            line, factor = sums[unsigned(left[row, first])], left_values[row, first]
            if factor != 0:
                for second in range(right.shape[1]):
                    line[unsigned(right[row, second])] += factor * right_values[row, second]
