"""The supervised models that every method shares.

`shrinkage` shrinks the means of groups by how far the groups are seen to differ.
"""

__all__ = ["shrinkage"]
