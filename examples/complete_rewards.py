"""Complete a table of rewards that a greedy policy sampled, and check the intervals."""

import numpy as np

import bmdp_fast as bf

rng = np.random.default_rng(0)
true = rng.normal(size=(500, 3)) @ rng.normal(size=(3, 100))
rewards = true + 0.2 * rng.normal(size=true.shape)
seen = rng.random(true.shape) < 0.4 / (1 + np.exp(-true))  # High rewards are tried more often.
X, y = np.argwhere(seen), rewards[seen]
y[::100] += 50  # A few readings are wild.

print(bf.audit_rewards(X, y, random_state=0), end="\n\n")

completer = bf.RewardCompleter(random_state=0).fit(X, y)
unseen = np.argwhere(~seen)
error = np.linalg.norm(completer.predict(unseen) - true[~seen]) / np.linalg.norm(true[~seen])
low, high = completer.predict_interval(unseen, coverage=0.9).T
covered = np.mean((low <= rewards[~seen]) & (rewards[~seen] <= high))
print(
    f"Rank {completer.rank_}, with {len(completer.outliers_)} outliers ({len(y[::100])} planted)."
)
print(f"On unseen cells: relative error {error:.3f}; 90% intervals cover {covered:.1%}.")
