"""The supervised models that every method shares. Each is made of arrays, and needs no pickle.

`design` turns the encoded columns of a table into a finite, standardised matrix.
`linear` has ridge and logistic regression on such a matrix, and `trees` has boosted trees on the
encoded columns themselves. `classifier` mixes the two kinds by their held-out likelihood.
`blend` mixes trees with ridge regressions on products and bumps, by their held-out error.
`shrinkage` shrinks the means of groups by how far the groups are seen to differ.
`side_features` reads a table with a row of features for each id.
"""

__all__ = ["blend", "classifier", "design", "linear", "shrinkage", "side_features", "trees"]
