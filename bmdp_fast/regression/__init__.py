"""The supervised models that every method shares.

`design` turns the encoded columns of a table into a finite, standardised matrix.
`shrinkage` shrinks the means of groups by how far the groups are seen to differ.
"""

__all__ = ["design", "shrinkage"]
