"""Decode a log whose columns have names of their own, and keep the result."""

import tempfile
from pathlib import Path

import bmdp_fast as bf


def write_example(path: Path) -> None:
    """Stand in for your export: page views by visit, with semicolons and in no order."""
    site = bf.generators.dirichlet_mdp(200, 3, 2, random_state=0)
    frame = site.simulate(1000, 15, random_state=0).to_frame()
    frame["context"] = "/page/" + frame["context"].astype(str)
    frame.columns = ["Visit", "Step", "Page", "Banner"]
    frame.sample(frac=1, random_state=0).to_csv(path, sep=";", index=False)


def main(folder: Path) -> None:
    write_example(folder / "views.csv")
    columns = {"episode": "Visit", "context": "Page", "action": "Banner"}
    # For a log that does not fit in memory, call bf.read_counts in the same way.
    log = bf.read_episodes(folder / "views.csv", columns=columns)

    decoder = bf.LatentStateDecoder(random_state=0).fit(log)
    print(decoder.check(log))
    bf.save(decoder, folder / "pages.bmdp")

    later = bf.load(folder / "pages.bmdp")
    print("States of a known and a new page:", later.predict(["/page/7", "/page/new"]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
