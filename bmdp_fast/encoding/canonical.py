"""The directions in feature space that the dynamics, the rewards and the endings single out.

Let f be whitened features, and C_a the mean of f(x) f(y)' over the transitions by action a. The
embedding holds the eigenvectors of the mean over actions of (C_a C_a' + C_a' C_a) / 2 that stand
above those of shuffled pairs, each scaled by the root of its eigenvalue. This is canonical
correlation analysis, the closed-form relative of a temporal contrastive loss. The reward and the
ending count as two more features of y, and a constant as one more of each side.

What is easy to predict need not be what matters to a policy. So the embedding also holds
*value directions*: the rewards and the endings to come, and how each action changes them.
These are least-squares temporal difference estimates, which the same sums give.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from bmdp_fast._kernels.types import Floats, Ints
from bmdp_fast.encoding.pairs import Pairs

CHUNK = 2048  # Transitions whose features are held at a time.
MAX_DIMENSIONS, MAX_VALUE_DIRECTIONS = 32, 4  # A thousand codes cannot resolve more.
RIDGE = 1e-4  # Of each feature's variance. Single precision cannot resolve much less.
MARGIN = 1.2  # How far above the shuffled pairs' largest eigenvalue a direction must stand.
LOOKAHEAD = 0.95  # The discount of the rewards and endings to come.
VALUE_LENGTH = 2  # Of one that is surely no noise, over that of all other directions together.
VALUE_RIDGE = 1e-3  # Keeps the values finite along a direction that never changes.
STANDARD_ERRORS = 3  # By which two halves must agree on a value direction.
LEVEL = 1e-5  # The chance of taking noise for structure, for one choice of features.

Map = Callable[[Ints], Floats]  # From positions in the log to a row of numbers for each.


class Embedding(NamedTuple):
    """A linear map of features."""

    mean: Floats
    weights: Floats

    def __call__(self, features: Floats) -> Floats:
        return (features - self.mean) @ self.weights


class Moments(NamedTuple):
    """Means of products of the whitened features f = (features - mean) @ whitening.

    Attributes
    ----------
    shares : the share of the transitions that each action has.
    own : [half, a, i, i'], for i and i' among (f(x), 1), in two halves of the transitions.
    crossed : [half, a, i, j], for j among (f(y), 1, reward, ending).
    noise : [a, i, j], an error like that of `crossed`, from joining each x to another step's y.
    """

    mean: Floats
    whitening: Floats
    shares: Floats
    own: Floats
    crossed: Floats
    noise: Floats


def moments(features: Map, pairs: Pairs) -> Moments:
    """Sum the products of features over the transitions, a chunk at a time."""
    groups, counts = np.unique(pairs.groups, return_counts=True)
    centre, share = features(pairs.rows[:CHUNK]).mean(axis=0), pairs.endings.mean()
    m, endings = len(centre), (pairs.endings - share) / (np.sqrt(share * (1 - share)) or 1)
    own: Floats = np.zeros((2, len(groups), m + 1, m + 1), np.float32)
    crossed: Floats = np.zeros((2, len(groups), m + 1, m + 3), np.float32)
    shuffled, later = np.zeros_like(crossed[0]), np.zeros(m + 1)
    for at, group in enumerate(groups):
        members = np.flatnonzero(pairs.groups == group)
        pieces = np.array_split(members, 2 * (len(members) // (2 * CHUNK) + 1))
        for turn, chosen in enumerate(filter(len, pieces)):
            x, y = (np.ones((len(chosen), m + extra), np.float32) for extra in (1, 3))
            np.subtract(features(pairs.rows[chosen]), centre, out=x[:, :m])
            np.subtract(features(pairs.rows[chosen] + 1), centre, out=y[:, :m])
            y[pairs.endings[chosen], : m + 1] = 0
            y[:, -2], y[:, -1] = pairs.rewards[chosen], endings[chosen]
            own[turn % 2, at] += x.T @ x
            later = later + (y.T @ y)[:-2, :-2]
            crossed[turn % 2, at] += x.T @ y
            shuffled[at] += x.T @ np.roll(y, 1, axis=0)
    both = own.sum(axis=(0, 1), dtype=np.float64) + later
    shift = both[m, :m] / both[m, m]
    whitening = _whitening(both[:m, :m] / both[m, m] - np.outer(shift, shift))
    k = whitening.shape[1]
    right = np.zeros((m + 3, k + 3), np.float32)
    right[:m, :k], right[m, :k], right[m:, k:] = whitening, -shift @ whitening, np.eye(3)
    left = right[:-2, :-2].T / counts[:, None, None].astype(np.float32)
    own, crossed = 2 * left @ own @ right[:-2, :-2], 2 * left @ crossed @ right
    # Within an action, shuffled pairs still share their means.
    means = own[..., k, None].mean(axis=0) * crossed[:, :, k, None].mean(axis=0)
    noise = left @ shuffled @ right - means
    return Moments(centre + shift, whitening, counts / counts.sum(), own, crossed, noise)


def _whitening(covariance: Floats) -> Floats:
    deviations = np.sqrt(np.maximum(covariance.diagonal(), 0))
    deviations[deviations <= 1e-6 * deviations.max(initial=0)] = np.inf
    variances, axes = np.linalg.eigh(covariance / np.outer(deviations, deviations))
    kept = variances > RIDGE
    return axes[:, kept] / np.sqrt(variances[kept] + RIDGE) / deviations[:, None]


def _predictability(shares: Floats, crossed: Floats) -> Floats:
    """Return the quadratic form that says how well a direction predicts and is predicted."""
    k, weighted = crossed.shape[1] - 1, crossed * np.sqrt(shares, dtype=np.float32)[:, None, None]
    weighted[:, :, -2:] *= np.sqrt(2)  # These are seen from one side only.
    forward, backward = weighted[:, :k], weighted[:, :, :k]
    return (
        np.tensordot(forward, forward, ([0, 2], [0, 2]))
        + np.tensordot(backward, backward, ([0, 1], [0, 1]))
    ) / 2


def embed(sums: Moments) -> Embedding:
    """Return the directions that stand above the noise, strongest first, then those of value."""
    strengths, axes = np.linalg.eigh(_predictability(sums.shares, sums.crossed.mean(axis=0)))
    noise = np.linalg.eigvalsh(_predictability(sums.shares, sums.noise))
    kept = np.flatnonzero(strengths > MARGIN * noise.max(initial=0))[::-1][:MAX_DIMENSIONS]
    strengths = np.minimum(strengths[kept] - noise.sum() / max(len(noise), 1), 1)
    length = VALUE_LENGTH * np.sqrt(strengths.sum() or 1)
    valued = (part * length for part in _reliable_value_directions(sums))
    weights = sums.whitening @ np.hstack([axes[:, kept] * np.sqrt(strengths), *valued])
    return Embedding(sums.mean.astype(np.float32), weights.astype(np.float32))


def _reliable_value_directions(sums: Moments) -> Iterator[Floats]:
    """Yield the value directions on which the halves agree, scaled by their squared correlation."""
    if not sums.crossed[..., -2:].any():
        return
    halves = (
        _value_directions(sums.shares, *half) for half in zip(sums.own, sums.crossed, strict=True)
    )
    for first, second in zip(*halves, strict=True):
        agreement = np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second) or 1)
        if agreement > STANDARD_ERRORS / np.sqrt(max(len(first), 1)):
            axes, lengths, _ = np.linalg.svd(first + second, full_matrices=False)
            lengths = lengths[: min(max(len(lengths) - 1, 1), MAX_VALUE_DIRECTIONS)]
            yield axes[:, : len(lengths)] * lengths * agreement**2 / np.linalg.norm(lengths)


def _value_directions(shares: Floats, own: Floats, crossed: Floats) -> list[Floats]:
    """Return the weights of the values, and of the actions' advantages, of rewards and endings."""
    ridge = VALUE_RIDGE * np.eye(own.shape[1])
    step, paid = LOOKAHEAD * crossed[..., :-2], crossed[..., -2:]
    values = np.linalg.solve(
        np.tensordot(shares, own - step, 1) + ridge, np.tensordot(shares, paid, 1)
    )
    advantages = np.linalg.solve(own + ridge, paid + (step - own) @ values)
    advantages -= np.tensordot(shares, advantages, 1)
    advantages *= np.sqrt(shares)[:, None, None]
    return [values[:-1, :1], values[:-1, 1:], *advantages[:, :-1].T]


def held_out_score(embedded: Map, held: Pairs) -> float:
    """Return the sum of the squared correlations on other transitions, or 0 if chance explains it.

    This is the VAMP-2 score of Wu and Noe, less what noise would give.
    """
    sums, n = moments(embedded, held), len(held.rows)
    k = sums.whitening.shape[1]
    n_terms = len(sums.shares) * k * (k + 1 + np.any(held.rewards) + np.any(held.endings))
    score = float(np.trace(_predictability(sums.shares, sums.crossed.mean(axis=0))))
    return score - n_terms / n if k and chdtrc(n_terms, n * score) < LEVEL else 0.0
