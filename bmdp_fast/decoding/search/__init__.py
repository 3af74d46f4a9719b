"""The default decoder's search for the labels with most evidence.

`loop` proposes, improves and keeps the best. Its proposals come from `starts`, some of which use
the k-means and k-medians of `clustering`. `propagation` improves labels that are too uncertain for
a local search, with the prior of `features` where the contexts have some, and `hierarchy` merges
the states that are most alike. `uncertainty` works out what the other solutions that were met say
about the chosen one.
"""

__all__ = ["clustering", "features", "hierarchy", "loop", "starts", "uncertainty"]
