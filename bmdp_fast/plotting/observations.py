"""A picture of what an encoder makes of observations."""

from typing import Any

import numpy as np

from bmdp_fast._support.arguments import as_array
from bmdp_fast.data.trajectories import Trajectories
from bmdp_fast.plotting.canvas import BLUE, expect, get_axes, spread

MAX_POINTS = 3000  # More would hide one another, and swell a PDF or SVG file.


def embedding(encoder: Any, observations: Any, *, color: Any = None, ax: Any = None) -> Any:
    """Draw observations and the codes' centres in the two widest directions of an embedding.

    Parameters
    ----------
    encoder : TemporalEncoder
    observations : Trajectories or array
    color : array, optional
        A number for each observation, such as its decoded state.
    ax : Axes, optional

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> from matplotlib.figure import Figure
    >>> seen = np.eye(3)[np.arange(600) % 3] + np.random.default_rng(0).normal(0, 0.1, (600, 3))
    >>> encoder = bf.TemporalEncoder(3, random_state=0).fit(seen)
    >>> embedding(encoder, seen, ax=Figure().subplots()).get_title()
    'Embedding, with 3 codes'
    """
    expect("encoder", encoder, "has_structure_", "a fitted TemporalEncoder")
    if not encoder.has_structure_:
        raise ValueError("The encoder found nothing predictable, so its embedding is empty.")
    whole = isinstance(observations, Trajectories)
    batch = observations.observations if whole else as_array(observations)
    if color is not None and (color := as_array(color)).shape != (len(batch),):
        raise ValueError(f"color must have one number for each of {len(batch)} observations.")
    shown, ax = spread(len(batch), MAX_POINTS), get_axes(ax)
    points = encoder.transform(batch[shown])
    axes = np.zeros((points.shape[1], 2))
    widest = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)[2][:2]
    axes[:, : len(widest)] = widest.T
    points, centres = points @ axes, encoder.centers_ @ axes
    if len(widest) == 1:  # A single direction is drawn against the order of the observations.
        points[:, 1] = shown
    colours = BLUE if color is None else color[shown]
    dots = ax.scatter(*points.T, s=6, c=colours, alpha=0.6, linewidths=0)
    ax.scatter(*centres.T, s=20, c="black", marker="+", linewidths=0.8, label="centres")
    if color is not None:
        ax.figure.colorbar(dots, ax=ax)
    ax.set(
        xlabel="first direction", ylabel="second direction" if len(widest) > 1 else "observation"
    )
    ax.set_title(f"Embedding, with {encoder.n_codes_} codes")
    ax.legend()
    return ax
