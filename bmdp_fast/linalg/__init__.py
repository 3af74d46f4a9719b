"""The checked truncated SVD, structured operators and the multigrid solve."""
