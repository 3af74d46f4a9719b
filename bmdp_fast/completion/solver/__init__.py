"""Fitting offsets, factors and features to observed cells, under any likelihood.

The module `cells` reduces rewards to one record for each cell, and `factors` holds the fitted
model. `fitting` is the way in: it adds factors for as long as they help. Each of its steps is a
sweep of `als`, for which `likelihoods` supplies the targets and `features` fits the feature term.
`outliers` tells corrupted rewards from real ones, and `folding` adds contexts to a finished fit.
`quasi` is the likelihood for skewed rewards, and `choice` picks a likelihood from the data.
"""

__all__ = [
    "cells",
    "choice",
    "factors",
    "features",
    "fitting",
    "folding",
    "likelihoods",
    "outliers",
]
