"""A small object of each stored kind. Run as a script, this writes the files of today's format.

Once users have a format, its files stay as they are, since they stand for what users have stored.
``answers.json`` records what each object said before it was saved.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import bmdp_fast as bf
from bmdp_fast.data.episodes import revised
from bmdp_fast.encoding.discretizers import KMeansDiscretizer, QuantileDiscretizer
from bmdp_fast.persistence import FORMAT

RELEASED_FORMAT = 2
CONTEXTS = ["007", "=1", "NA", "b", "c", "d", "e", "f", "g", "h", "z end", "é"]
PAIRS = pd.DataFrame({"context": ["NA", "é", "unknown"], "action": [0, 7, 3]})
POINTS = [[-1.0, 0.0], [0.3, 2.0], [5.0, -5.0]]


def steps(rng, size):
    contexts, actions = rng.integers(8, size=size), rng.integers(4, size=size)
    rewards = (contexts - 3) * (actions - 1) + 0.1 * rng.normal(size=size)
    return contexts, actions, np.where(rng.random(size) < 0.5, rewards, np.nan)


def on_features():
    rng, pamc = np.random.default_rng(2), bf.PAMC(refit_every=80, random_state=0)
    for size in (80, 5):
        seen, actions = rng.normal(size=(size, 2)), rng.integers(2, size=size)
        pamc.observe(seen, actions, np.where(np.arange(size) % 2, seen[:, 0] * actions, np.nan))
    return pamc


def build():
    """Return an object of each kind, with every optional part present."""
    rng = np.random.default_rng(0)
    model = bf.BlockMDP(
        [[[0.9, 0.1], [0.1, 0.9]], [[0.1, 0.9], [0.8, 0.2]]],
        np.arange(12) % 2,
        terminal_contexts=["z end"],
        context_ids=CONTEXTS,
        action_ids=[5, 10**12],
    )
    log = model.simulate(120, 8, random_state=0)
    contexts, actions, _ = log.transitions()
    log = log.with_rewards(
        np.where(rng.random(len(actions)) < 0.8, contexts % 2 == actions, np.nan)
    )
    counts = bf.TransitionCounts.from_episodes(log)
    tabular = bf.TabularMDP.from_counts(counts)

    rows, columns = np.repeat(np.argwhere(rng.random((12, 10)) < 0.7), 3, axis=0).T
    rewards = np.sin(rows) * np.cos(columns) + 0.05 * rng.normal(size=len(rows))
    rewards[:3] += 9
    features = pd.DataFrame({"parity": np.arange(12.0) % 2}, index=CONTEXTS)
    completer = bf.RewardCompleter(context_features=features, random_state=rng.spawn(1)[0])
    completer.fit(pd.DataFrame({"x": np.array(CONTEXTS)[rows], "a": columns}), rewards)

    pamc = bf.PAMC(8, 4, refit_every=100, random_state=0)
    for _ in range(7):
        pamc.observe(*steps(rng, 50))
    samples = rng.normal(size=(50, 2))
    chances = np.full(log.n_transitions, 0.5)
    ending = revised(log, terminated=np.arange(120) % 3 == 0, action_probabilities=chances)
    segments = np.random.default_rng(1).integers((12, 10), size=(2, 300, 3, 2))
    lead = np.subtract(*(np.sin(segments[..., 0]) * np.cos(segments[..., 1])).sum(axis=2))
    preferences = bf.PreferenceCompleter(action_features=np.eye(10)[:, :2], random_state=0)
    seen = np.eye(2)[np.arange(30 * 9) % 2].reshape(30, 9, 2) + rng.normal(0, 0.1, (30, 9, 2))
    vectors = bf.Trajectories(seen, rng.normal(size=(30, 8, 1)), seen[:, 1:, 0])
    return {
        "Episodes": ending[:20],
        "Trajectories": vectors[:3],
        "TransitionCounts": counts,
        "BlockMDP": model,
        "TabularMDP": tabular,
        "SmoothedMDP": bf.SmoothedMDP.from_counts(ending, model),
        "ValueEstimate": bf.estimate_value(None, ending),
        "Plan": bf.plan(tabular, rng.random((12, 2)), discount=0.9),
        "LearnedPolicy": bf.learn_policy(log, n_states=2, horizon=3, random_state=0),
        "LatentStateDecoder": bf.LatentStateDecoder(random_state=0).fit(log),
        "RewardCompleter": completer,
        "PreferenceCompleter": preferences.fit(*segments, lead > 0),
        "PAMC": pamc,
        "FeaturePAMC": on_features(),
        "KMeansDiscretizer": KMeansDiscretizer(3, random_state=0).fit(samples),
        "TemporalEncoder": bf.TemporalEncoder(3, features="kernel", random_state=0).fit(vectors),
        "QuantileDiscretizer": QuantileDiscretizer(3).fit(samples),
    }


def answers(kind, specimen):
    """Return what a user would ask of an object, as lists by name."""
    if kind.endswith(("Discretizer", "Encoder")):
        return {"codes": specimen(POINTS).tolist()}
    if kind == "Trajectories":
        names = ("observations", "actions", "rewards", "offsets")
        return {name: getattr(specimen, name).ravel().tolist() for name in names}
    if kind == "ValueEstimate":
        return {"values": [specimen.value, *specimen.interval, specimen.importance_sampling]}
    if kind == "FeaturePAMC":
        return {"rewards": specimen.shaped_rewards(POINTS, [1, 1, 0]).tolist()}
    if kind == "PAMC":
        cells = np.arange(8), np.arange(8) % 4
        return {
            "rewards": specimen.predict(*cells).tolist(),
            "intervals": specimen.predict_interval(*cells).ravel().tolist(),
            "refits": specimen.history["step"].tolist(),
        }
    if kind == "PreferenceCompleter":
        cells = [[0, 0], [3, 7], [99, 3]]
        return {
            "intervals": specimen.predict_interval(cells).ravel().tolist(),
            "chances": specimen.predict_proba(cells, cells[::-1]).tolist(),
        }
    if kind == "RewardCompleter":
        return {
            "rewards": specimen.predict(PAIRS).tolist(),
            "intervals": specimen.predict_interval(PAIRS, coverage=0.5).ravel().tolist(),
            "outliers": specimen.outliers_["context"].tolist(),
        }
    frame = specimen.to_frame().head(12).astype(object)
    found = frame.where(frame.notna(), None).to_dict("list")
    if kind in ("BlockMDP", "LatentStateDecoder"):
        found["transitions"] = getattr(specimen, "model_", specimen).transitions.ravel().tolist()
    return found


if __name__ == "__main__":  # Writes the files of the kinds that are named, or of all.
    if FORMAT <= RELEASED_FORMAT:
        sys.exit(f"Users have files of format {FORMAT}, so its specimens are never rewritten.")
    folder = Path(__file__).with_name(f"format_{FORMAT}")
    folder.mkdir(exist_ok=True)
    record = folder / "answers.json"
    known = json.loads(record.read_text()) if record.exists() else {}
    for kind, specimen in build().items():
        if kind in sys.argv[1:] or not sys.argv[1:]:
            bf.save(specimen, folder / f"{kind}.bmdp")
            known[kind] = answers(kind, specimen)
    # A blank line between kinds lets changes to two of them merge.
    lines = [f'"{kind}": {json.dumps(found)}' for kind, found in known.items()]
    record.write_text("{\n" + ",\n\n".join(lines) + "\n}\n")
