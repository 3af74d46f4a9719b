"""All Numba code. Kernels take checked arrays and scalars, and import nothing else of ours."""
