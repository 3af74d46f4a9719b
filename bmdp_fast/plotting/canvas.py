"""What the pictures share: axes, colours, labels that stay text, and tables drawn as images."""

from pathlib import Path
from typing import Any

import numpy as np

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.extras import require
from bmdp_fast.tables.ids import lookup_known

# Told apart with any common colour blindness.
BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#777777"
MAX_TICKS = 20  # More labels would overlap on one panel of a report.
MAX_LABEL = 18  # Characters. Longer ids would squeeze the picture out of its panel.


def get_axes(ax: Any) -> Any:
    """Return `ax`, or the axes of a new pyplot figure."""
    if ax is None:
        return require("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
    if not isinstance(ax, require("matplotlib.axes", "plot").Axes):
        raise TypeError(f"ax must be one Matplotlib Axes, got {type(ax).__name__}.")
    return ax


def picture_format(path: Path) -> str:
    """Return the format that a file's extension names."""
    kind = path.suffix.lower().removeprefix(".") or "png"
    if kind not in require("matplotlib.backend_bases", "plot").FigureCanvasBase.filetypes:
        raise ValueError(f"Cannot draw {path.name}. End its name in .png, .pdf or .svg.")
    return kind


def expect(name: str, value: Any, attribute: str, wanted: str) -> None:
    """Refuse an argument that lacks what the picture is drawn from."""
    if not hasattr(value, attribute):
        raise TypeError(f"{name} must be {wanted}, got {value!r:.60}.")


def label(value: object) -> str:
    """Return an id as a short label in which a dollar sign starts no formula."""
    text = " ".join(str(value).split())
    text = text if len(text) <= MAX_LABEL else text[: MAX_LABEL - 1] + "\N{HORIZONTAL ELLIPSIS}"
    return text.replace("$", r"\$")


def action_code(action_ids: Array, action: Any) -> int:
    """Return the code of one action id."""
    return int(lookup_known(action_ids, "action", [action])[0])


def spread(size: int, most: int) -> Ints:
    """Return up to `most` evenly spaced positions among `size`."""
    return np.linspace(0, size - 1, min(size, most)).round().astype(np.int64)


def set_ticks(axis: Any, positions: Array, names: Array) -> None:
    """Label an axis with ids, leaving some out where there are many."""
    step = -(-len(names) // MAX_TICKS)
    labels = [label(name) for name in names[::step]]
    crowded = axis.axis_name == "x" and len(labels) * max(map(len, labels)) > 40
    style = {"fontsize": "small", "rotation": 90 if crowded else 0, "usetex": False}
    axis.set_ticks(positions[::step], labels, **style)


def draw_table(
    ax: Any, values: Floats, rows: Array, columns: Array, name: str, **style: Any
) -> Any:
    """Draw a table as an image with a colour bar; NaN is left blank."""
    image = ax.imshow(values, aspect="auto", interpolation="nearest", **style)
    set_ticks(ax.yaxis, np.arange(len(rows)), rows)
    set_ticks(ax.xaxis, np.arange(len(columns)), columns)
    ax.figure.colorbar(image, ax=ax, label=name)
    return image


def write_shares(ax: Any, shares: Floats, top: float) -> None:
    """Write the numbers into a small table of shares, whose darkest colour stands for `top`."""
    if max(shares.shape) > 10:
        return
    for (row, column), share in np.ndenumerate(shares):
        if share >= 0.005:
            colour = "white" if share > 0.6 * top else "black"
            text = f"{share:.2f}".removeprefix("0")
            ax.text(column, row, text, ha="center", va="center", color=colour, fontsize="x-small")
