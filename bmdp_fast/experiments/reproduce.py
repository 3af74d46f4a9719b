"""Figures 1 and 3 of the decoding paper, with the default decoder and the genie added."""

import os
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from bmdp_fast._support.extras import require
from bmdp_fast.data.counts import TransitionCounts
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.decoding.decoder import LatentStateDecoder
from bmdp_fast.decoding.matching import misclassification_rate
from bmdp_fast.experiments.genie import genie_labels
from bmdp_fast.experiments.sweep import sweep
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.generators import corrupt, symmetric_mdp

TENTHS = [tenth / 10 for tenth in range(10)]
PANELS: dict[str, tuple[str, list[Any]]] = {
    "n_episodes": ("Figure 1a: episodes T", list(range(5, 50, 5))),
    "episode_length": ("Figure 1b: episode length H", list(range(20, 110, 10))),
    "eta": ("Figure 1c: regularity $\\eta$", [half / 2 for half in range(3, 13)]),
    "episode_rate": ("Figure 3a: share of episodes corrupted", TENTHS),
    "context_rate": ("Figure 3b: share of contexts corrupted", TENTHS),
    "action_rate": ("Figure 3c: share of actions corrupted", TENTHS),
}
STYLES = {"paper": ("#D55E00", "s-"), "default": ("#0072B2", "o-"), "genie": ("#444444", "--")}


def decoding_errors(
    model: BlockMDP, episodes: Episodes, rng: np.random.Generator
) -> Iterator[dict[str, Any]]:
    """Yield each method's share of mislabelled contexts, among those that were visited."""
    counts, visited = TransitionCounts.from_episodes(episodes), np.unique(episodes.contexts)
    for name, method in (("paper", "spectral"), ("default", "auto"), ("genie", None)):
        if method is None:
            labels = genie_labels(model, episodes, rng)
        else:
            decoder = LatentStateDecoder(model.n_states, method=method, random_state=rng)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # Hopeless settings are part of it.
                labels = decoder.fit(counts).labels_
        error = misclassification_rate(model.decoding[visited], labels[visited])
        yield {"method": name, "error": error}


def paper_trial(panel: str, value: float, random_state: int) -> list[dict[str, Any]]:
    """Run one repeat of one panel, with the other settings as in the paper's appendix M."""
    rng = np.random.default_rng(random_state)
    settings: dict[str, Any] = {"n_episodes": 30, "episode_length": 100, "eta": 4.0, panel: value}
    model = symmetric_mdp(100, eta=settings["eta"], random_state=rng)
    episodes = model.simulate(settings["n_episodes"], settings["episode_length"], random_state=rng)
    if panel.endswith("_rate"):
        rates = {"episode_rate": 0.3, "context_rate": 0.3, "action_rate": 0.3, panel: value}
        episodes = corrupt(episodes, model, **rates, random_state=rng)
    return list(decoding_errors(model, episodes, rng))


def run(repeats: int, **options: Any) -> pd.DataFrame:
    """Return the errors of all six panels. `options` go to `sweep`."""
    grid = [{"panel": [panel], "value": values} for panel, (_, values) in PANELS.items()]
    return sweep(paper_trial, grid, repeats=repeats, **options)


def draw_errors(ax: Any, table: pd.DataFrame, along: str) -> None:
    """Draw each method's mean error against a column, shading the 10th to 90th percentiles."""
    for method, (colour, style) in STYLES.items():
        errors = table[table.method == method].groupby(along).error
        means = errors.mean()
        ax.plot(means.index, means, style, color=colour, label=method, markersize=4)
        band = errors.quantile(0.1), errors.quantile(0.9)
        ax.fill_between(means.index, *band, color=colour, alpha=0.15, linewidth=0)
    ax.grid(alpha=0.3)


def draw(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Save the six panels."""
    figure = require("matplotlib.figure", "plot").Figure(figsize=(11, 6), layout="constrained")
    axes = figure.subplots(2, 3)
    for ax, (panel, (label, _)) in zip(axes.flat, PANELS.items(), strict=True):
        draw_errors(ax, table[table.panel == panel], "value")
        ax.set_xlabel(label)
        ax.set_yscale("symlog", linthresh=1e-3, linscale=0.5)
        ax.set_ylim(-1e-4, 0.7)
    axes[0, 0].legend()
    figure.supylabel("Share of contexts mislabelled", fontsize="medium")
    repeats = table["repeat"].nunique()
    figure.suptitle(f"Means of {repeats:,} repeats, with the 10th to 90th percentiles shaded")
    figure.savefig(path, dpi=110)
