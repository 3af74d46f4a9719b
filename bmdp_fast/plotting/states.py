"""Pictures of a decoding."""

import textwrap
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from bmdp_fast._kernels.types import Bools, Floats, Ints
from bmdp_fast._support.arguments import check_integer, check_number
from bmdp_fast._support.extras import require
from bmdp_fast.data.counts import entries_of
from bmdp_fast.data.labelled import terminals_of
from bmdp_fast.decoding.graphs.sharded import whole_counts
from bmdp_fast.plotting.canvas import (
    BLUE,
    GREY,
    ORANGE,
    action_code,
    draw_table,
    expect,
    get_axes,
    label,
    set_ticks,
    write_shares,
)

MAX_PIXELS = 300  # Cells along one side: about as many as a report's panel can show.
LABEL_ROOM = 0.055  # The share of an axis that keeps two states' names from touching.
BOX_WIDTH, BOX_LINES = 16, 3  # Characters and lines of a name, with which twelve boxes fit a ring.
MAX_ARROWS = 3  # From one state. More cannot be followed by eye.
# Of an arrow's length. Arrows bend into the ring, clear of the boxes, and those that run against
# it bend further, clear of those that run with it.
BEND, BEND_BACK = 0.15, 0.33
RING = np.array([1.45, 1])  # Its half width and height, since the boxes are wide.
RING_INCHES, ROOMY_STATES = 3.1, 8  # The half height of a new figure, which grows with more states.
FITTED = "a fitted LatentStateDecoder"


def count_matrix(decoder: Any, *, action: Any = None, ax: Any = None) -> Any:
    """Draw the counts of (context, next context), with the contexts grouped by state.

    A context is as wide as its visits, and rare ones are pooled. The colour is the count over what
    it would be if the next context did not depend on this one, so a block model gives even blocks.

    Parameters
    ----------
    decoder : LatentStateDecoder
    action : id, optional
        By default all actions are summed, which can hide blocks in which they differ.
    ax : Axes, optional

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> from matplotlib.figure import Figure
    >>> log = bf.generators.symmetric_mdp(100, random_state=0).simulate(500, 21, random_state=0)
    >>> decoder = bf.LatentStateDecoder(2, random_state=0).fit(log)
    >>> count_matrix(decoder, action=0, ax=Figure().subplots()).get_title()
    'Counts by state, action 0'
    """
    expect("decoder", decoder, "counts_", FITTED)
    counts, labels = whole_counts(decoder.counts_, "count_matrix"), decoder.labels_
    sources, actions, targets, weights = entries_of(counts)
    visits = np.bincount(sources, weights, len(labels)) + np.bincount(targets, weights, len(labels))
    order = np.lexsort((-visits, labels))[np.count_nonzero(labels < 0) :]
    if action is not None:
        chosen = actions == action_code(counts.action_ids, action)
        sources, targets, weights = sources[chosen], targets[chosen], weights[chosen]
    widths = visits[order] / visits.sum()
    lefts = np.cumsum(widths) - widths
    # Pixels that hold less than a few transitions each would show only noise.
    spots = np.floor(lefts * np.clip(np.sqrt(weights.sum() / 6), 20, MAX_PIXELS)) + labels[order]
    _, firsts, pixels = np.unique(spots, return_index=True, return_inverse=True)
    pixel, side = np.zeros(len(labels), np.int64), len(firsts)
    pixel[order] = pixels
    sums = np.bincount(pixel[sources] * side + pixel[targets], weights, side**2).reshape(side, side)
    chance = np.outer(sums.sum(axis=1), sums.sum(axis=0)) / max(weights.sum(), 1)
    ratios = np.divide(sums, chance, out=np.zeros(sums.shape), where=chance > 0)
    top = np.quantile(ratios[ratios > 0], 0.98) if ratios.any() else 1

    ax = get_axes(ax)
    edges = np.append(lefts[firsts], 1)
    image = ax.pcolormesh(edges, edges, ratios, cmap="Blues", vmin=0, vmax=top, rasterized=True)
    beyond = "max" if ratios.max() > top else "neither"
    ax.figure.colorbar(image, ax=ax, label="count over chance", extend=beyond)
    sizes = np.bincount(labels[order], widths, decoder.n_states_)
    ends = np.cumsum(sizes)
    for draw in (ax.hlines, ax.vlines):
        draw(ends[:-1], 0, 1, color=ORANGE, linewidth=0.8 if len(sizes) < 12 else 0.3)
    names = decoder.state_names_
    middles, named = ends - sizes / 2, [0]
    for state in range(1, len(sizes)):
        if middles[state] - middles[named[-1]] >= LABEL_ROOM:
            named.append(state)
    for axis in (ax.xaxis, ax.yaxis):
        set_ticks(axis, middles[named], names[named])
    ax.set(
        ylim=(1, 0),
        xlabel="next contexts, by state",
        ylabel="contexts, by state",
        title="Counts by state" + ("" if action is None else f", action {label(action)}"),
    )
    return ax


def latent_transitions(model: Any, *, action: Any = None, ax: Any = None) -> Any:
    """Draw p(next state | state, action) for one action.

    Parameters
    ----------
    model : BlockMDP or LatentStateDecoder
    action : id, optional
        Needed where there are several.
    ax : Axes, optional

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> from matplotlib.figure import Figure
    >>> model = bf.BlockMDP([[0.9, 0.1], [0.2, 0.8]], [0, 0, 1])
    >>> latent_transitions(model, ax=Figure().subplots()).get_title()
    'Latent transitions'
    """
    names, model = getattr(model, "state_names_", None), getattr(model, "model_", model)
    expect("model", model, "decoding", f"a BlockMDP or {FITTED}")
    if action is None and model.n_actions > 1:
        raise ValueError(f"model has {model.n_actions} actions. Choose one with action=.")
    table = model.transitions[0 if action is None else action_code(model.action_ids, action)]
    ax, columns = get_axes(ax), np.arange(model.n_states) if names is None else names
    if names is None:
        names = columns.astype(object)
        for code in terminals_of(model):
            names[model.decoding[code]] = f"{model.decoding[code]} ({model.context_ids[code]})"
    draw_table(ax, table, names, columns, "probability", cmap="Blues", vmin=0, vmax=1)
    write_shares(ax, table, 1)
    title = "Latent transitions" + ("" if action is None else f", action {label(action)}")
    ax.set(xlabel="next state", ylabel="state", title=title)
    return ax


def state_graph(
    decoder: Any, *, min_chance: float = 0.1, max_states: int = 12, ax: Any = None
) -> Any:
    """Draw the states by name, with arrows for the main ways from one to another.

    The states go clockwise from the one in which most episodes start, whose box is shaded. A box
    gives the state's share of the visits, and the chances of staying and of the episode's ending.
    All the chances are those of `LatentStateDecoder.state_transitions`.

    Parameters
    ----------
    decoder : LatentStateDecoder
    min_chance : float
        Each state gets up to three arrows with at least this chance. The busiest way into each
        later state is always drawn.
    max_states : int
        With more, only the most visited are drawn. `coarsen` merges them instead.
    ax : Axes, optional

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> from matplotlib.figure import Figure
    >>> log = [["home", "shoe", "cart", "home"], ["ad", "hat", "cart"], ["home", "hat"]]
    >>> decoder = bf.LatentStateDecoder(3, random_state=0).fit(50 * log)
    >>> state_graph(decoder, ax=Figure().subplots()).get_title()
    'States and their main transitions'
    """
    expect("decoder", decoder, "counts_", FITTED)
    min_chance = check_number("min_chance", min_chance, 0, 1)
    states, table = decoder.describe(), decoder.state_transitions().to_numpy()
    visits, known = states.visits.to_numpy(), decoder.labels_ >= 0
    starts = np.bincount(decoder.labels_[known], decoder.counts_.starts[known], len(visits))
    shown = np.argsort(-visits, kind="stable")[: check_integer("max_states", max_states)]
    shown = shown[
        _tour((visits[:, None] * table)[np.ix_(shown, shown)], int(starts[shown].argmax()))
    ]
    angles = np.pi - 2 * np.pi * np.arange(len(shown)) / len(shown)
    places = np.column_stack([np.cos(angles), np.sin(angles)]) * RING * (len(shown) > 1)

    if ax is None:
        inches = 2 * RING_INCHES * RING * max(len(shown) / ROOMY_STATES, 1)
        ax = require("matplotlib.pyplot", "plot").subplots(figsize=inches, layout="constrained")[1]
    ax, boxes, taken = get_axes(ax), [], list(places)
    ax.set(xlim=(-1.25 * RING[0], 1.25 * RING[0]), ylim=(-1.2, 1.2), aspect="equal")
    style = {
        "ha": "center",
        "va": "center",
        "fontsize": "small",
        "usetex": False,
        "parse_math": False,
    }
    for state, place in zip(shown, places, strict=True):
        lines = textwrap.wrap(
            states["name"][state], BOX_WIDTH, max_lines=BOX_LINES, placeholder="..."
        )
        lines.append(f"{_percent(visits[state])} of visits")
        facts = {"stays": table[state, state], "ends": table[state, -1]}
        told = [f"{fact} {_percent(share)}" for fact, share in facts.items() if share >= 0.005]
        fill = "#dcecf5" if state == shown[0] and starts.any() else "white"
        box = {"boxstyle": "round,pad=0.4", "facecolor": fill, "edgecolor": BLUE}
        text = "\n".join([*lines, ", ".join(told)]).rstrip()
        boxes.append(ax.text(*place, text, bbox=box, **style).get_bbox_patch())
    chances = table[np.ix_(shown, shown)]
    pairs = np.argwhere(_main_arrows(chances, visits[shown], min_chance))
    bends = [_bend((target - source) % len(shown), len(shown)) for source, target in pairs]
    curves = [
        _curve(places[tail], places[head], bend)
        for (tail, head), bend in zip(pairs, bends, strict=True)
    ]
    for (source, target), bend, curve in zip(pairs, bends, curves, strict=True):
        chance, tail, head = chances[source, target], places[source], places[target]
        arrow = {
            "arrowstyle": "-|>",
            "connectionstyle": f"arc3,rad={bend}",
            "patchA": boxes[source],
            "patchB": boxes[target],
            "linewidth": 0.6 + 3 * chance,
            "mutation_scale": 14,
            "color": GREY,
        }
        ax.annotate("", head, tail, arrowprops=arrow)
        others = np.vstack([places, *(each for each in curves if each is not curve)])
        taken.append(place := _label_place(curve, np.array(taken), others))
        backing = {"boxstyle": "round,pad=0.1", "facecolor": "white", "edgecolor": "none"}
        ax.text(*place, _percent(chance), bbox=backing, color=ORANGE, zorder=4, **style)
    title = "States and their main transitions"
    if len(shown) < len(visits):
        title += f": the {len(shown)} most visited of {len(visits)}"
    ax.set_title(title)
    ax.set_axis_off()
    return ax


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.005 else "<1%"


def _bend(ahead: int, n_states: int) -> float:
    """Return how far to its right an arrow bends, that goes so many places clockwise."""
    if ahead == 1:
        return -BEND  # It has the outside of the ring to itself.
    return BEND if 2 * ahead <= n_states else -BEND_BACK


def _curve(tail: Floats, head: Floats, bend: float) -> Floats:
    """Return fifty points along an arrow, as Matplotlib draws it."""
    along, step = np.linspace(0, 1)[:, None], head - tail
    return tail + along * step + 2 * along * (1 - along) * bend * step[::-1] * [1, -1]


def _label_place(curve: Floats, texts: Floats, arrows: Floats) -> Floats:
    """Return the point in an arrow's middle part that is clearest of other texts and arrows."""
    points = curve[10:35]
    # A text needs about four times the room of a line.
    room = np.minimum(cdist(points, texts).min(axis=1), 4 * cdist(points, arrows).min(axis=1))
    return points[room.argmax()]


def _tour(flows: Floats, first: int) -> Ints:
    """Order the states so that each is followed by the new one that it leads to most."""
    order = [first]
    while len(order) < len(flows):
        pull = flows[order[-1]] + 1e-6 * flows[order].sum(axis=0)
        pull[order] = -1
        order.append(int(pull.argmax()))
    return np.array(order)


def _main_arrows(chances: Floats, visits: Floats, min_chance: float) -> Bools:
    """Flag each state's likeliest ways out, and the busiest way into any but the first."""
    chances = chances - np.diag(chances.diagonal())
    ranks = np.argsort(np.argsort(-chances, axis=1, kind="stable"), axis=1)
    main = (ranks < MAX_ARROWS) & (chances >= min_chance)
    main[(visits[:, None] * chances).argmax(axis=0)[1:], np.arange(1, len(visits))] = True
    return main & (chances > 0)


def selection_curve(decoder: Any, *, ax: Any = None) -> Any:
    """Draw the evidence for each number of states that was tried, and mark the one kept.

    Parameters
    ----------
    decoder : LatentStateDecoder
        Fitted with ``n_states="auto"``; otherwise there is a single point.
    ax : Axes, optional

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> from matplotlib.figure import Figure
    >>> log = bf.generators.symmetric_mdp(40, random_state=0).simulate(300, 21, random_state=0)
    >>> decoder = bf.LatentStateDecoder(random_state=0).fit(log)
    >>> selection_curve(decoder, ax=Figure().subplots()).get_title()
    'Number of states'
    """
    expect("decoder", decoder, "selection_", FITTED)
    curve, ax = decoder.selection_, get_axes(ax)
    n_states = decoder.n_states_ - len(decoder.counts_.terminal_contexts)
    kept = curve[curve["n_states"] == n_states]
    ax.plot(curve["n_states"], curve["evidence"], "o-", color=BLUE, markersize=4)
    style = {"color": ORANGE, "markersize": 11, "fillstyle": "none", "markeredgewidth": 2}
    ax.plot(kept["n_states"], kept["evidence"], "o", label=f"kept: {n_states}", **style)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.set(xlabel="states", ylabel="evidence above one state, nats", title="Number of states")
    ax.legend()
    return ax


def singular_values(check: Any, *, ax: Any = None) -> Any:
    """Draw the singular values of the counts against the level of noise.

    Parameters
    ----------
    check : ModelCheck
        From `LatentStateDecoder.check`.
    ax : Axes, optional

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> from matplotlib.figure import Figure
    >>> log = bf.generators.symmetric_mdp(40, random_state=0).simulate(300, 21, random_state=0)
    >>> decoder = bf.LatentStateDecoder(random_state=0).fit(log)
    >>> singular_values(decoder.check(), ax=Figure().subplots()).get_title()
    'Spectrum of the counts'
    """
    expect("check", check, "noise_level", "the result of decoder.check()")
    values, ax = check.singular_values, get_axes(ax)
    ax.plot(np.arange(1, len(values) + 1), values, "o", color=BLUE, markersize=5)
    ax.axhline(check.noise_level, color=GREY, linestyle="--", label="shuffled data")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.set(xlabel="rank", ylabel="singular value", title="Spectrum of the counts", ylim=(0, None))
    ax.legend()
    return ax
