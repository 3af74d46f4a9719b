"""The product that an iterative SVD repeats."""

from bmdp_fast._kernels.jit import fast_kernel
from bmdp_fast._kernels.types import Floats, Ints, unsigned


@fast_kernel
def gram_product(indptr: Ints, indices: Ints, data: Floats, vector: Floats, out: Floats) -> None:
    """Add ``M.T @ (M @ vector)`` to `out`, for a CSR matrix M that is read once and not twice."""
    for row in range(len(indptr) - 1):
        start, stop, inner = unsigned(indptr[row]), unsigned(indptr[row + 1]), out.dtype.type(0)
        for entry in range(start, stop):
            inner += data[entry] * vector[unsigned(indices[entry])]
        for entry in range(start, stop):
            out[unsigned(indices[entry])] += data[entry] * inner
