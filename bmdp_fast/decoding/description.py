"""The states as a person reads them: names, typical contexts, where they lead, and endings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.sparse.csgraph import dijkstra

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast.decoding.graphs.graph import Graph
from bmdp_fast.decoding.graphs.sharded import Groups
from bmdp_fast.decoding.inputs import FeatureTable
from bmdp_fast.regression.side_features import HIGH
from bmdp_fast.tables.ids import is_text, preview

TYPICAL = 6  # Contexts that are listed for each state, which fill a line.
NAME_PARTS, NAME_LENGTH = 3, 28  # A name takes more contexts only while it fits a picture's label.
TELLING_SHARE = (
    1 / 3
)  # Of a state's visits. Contexts with less say little of it, so features name it.
MIN_TRAIT = 0.3  # Standard deviations by which a feature must differ in a state, to name it.
MAIN_ARROWS, MIN_ARROW = (
    3,
    0.1,
)  # Next states that are listed, and the least chance of a further one.
END, START = "(end)", "(start)"


def typical_contexts(labels: Ints, weights: Floats, n_states: int) -> list[Ints]:
    """Return the codes of each state's heaviest contexts, the heaviest first."""
    order = np.argsort(labels.astype(np.int16), kind="stable")
    bounds = np.searchsorted(labels[order], np.arange(n_states + 1))
    typical: list[Ints] = []
    for members in np.split(order, bounds)[1:-1]:
        if len(members) > TYPICAL:
            members = members[
                weights[members] >= np.partition(weights[members], -TYPICAL)[-TYPICAL]
            ]
        typical.append(members[np.argsort(-weights[members], kind="stable")[:TYPICAL]])
    return typical


def _joined(parts: list[str]) -> str:
    """Join the first part and as many more as keep the name short."""
    names = [", ".join(dict.fromkeys(parts[:count])) for count in range(1, NAME_PARTS + 1)]
    return max([names[0], *(name for name in names if len(name) <= NAME_LENGTH)], key=len)


def state_names(ids: Array, typical: list[Ints], chosen: Array) -> Array:
    """Return the `chosen` names, with those that are empty made of typical contexts."""
    names: dict[str, None] = {}
    for state, (codes, name) in enumerate(zip(typical, chosen, strict=True)):
        name = name or _joined([str(each) for each in ids[codes]])
        while not name or name in names or (name in chosen and name != chosen[state]):
            name = f"{name} #{state}".lstrip()
        names[name] = None
    return np.array(list(names), dtype=object)


def names_by_features(
    features: FeatureTable, rows: Floats, ids: Array, posteriors: Floats, labels: Ints, visits: Ints
) -> list[str]:
    """Name each state of `posteriors` by its features, or "" where contexts tell more of it."""
    n_states, step = posteriors.shape[1], len(rows) // 2**16 + 1
    sample, shares = rows[::step], posteriors[::step]
    means = shares.T @ sample / (shares.sum(axis=0)[:, None] + 1)
    traits = (means - sample.mean(axis=0)) / (sample.std(axis=0) + 1e-12)
    measured = np.array([meaning.endswith(HIGH) for meaning in features.meanings], dtype=bool)
    strengths = np.where(measured, np.abs(traits), traits)  # What a state lacks makes a poor name.
    names: list[str] = []
    for state, codes in enumerate(typical_contexts(labels, visits * 1.0, n_states)):
        telling = visits[codes[:NAME_PARTS]].sum() > TELLING_SHARE * visits[labels == state].sum()
        parts = [
            features.meanings[at].removesuffix(HIGH) + " low"
            if traits[state, at] < 0
            else features.meanings[at]
            for at in np.argsort(-strengths[state], kind="stable")[:NAME_PARTS]
            if strengths[state, at] > max(MIN_TRAIT, strengths[state].max() / 2)
        ]
        name = _joined(parts)
        names.append("" if (telling and is_text(ids)) or name in names else name)
    return names


def merged_names(chosen: Array, groups: Ints) -> list[str]:
    """Return the names of groups of states: their members' joined, if each of those has one."""
    members = [chosen[groups == group] for group in range(groups.max() + 1)]
    return [
        " + ".join(names) if all(names) and len(names) <= NAME_PARTS else "" for names in members
    ]


def state_numbers(name: str, names: Array, states: Any) -> Ints:
    """Return the numbers of one state or several, each given by its number or its name."""
    numbers = {each: number for number, own in enumerate(names) for each in (number, own)}
    wanted = [states] if isinstance(states, str | int | np.integer) else list(states)
    for state in wanted:
        if state not in numbers:
            raise ValueError(
                f"{name} has {state!r}, which is no state. Give a number from 0 to "
                f"{len(names) - 1}, or a name such as {names[0]!r}."
            )
    return np.array([numbers[state] for state in wanted], np.int64)


def renamed(present: Array, chosen: Array, names: Any) -> Array:
    """Return the `chosen` names with a user's, given as a list or by state."""
    if not isinstance(names, Mapping | pd.Series):
        if isinstance(names, str) or len(names) != len(present):
            raise ValueError(f"names must be a dict by state, or a list of {len(present)} names.")
        names = dict(enumerate(names))
    names, result = dict(names), chosen.copy()
    if not all(isinstance(name, str) and name for name in names.values()):
        raise TypeError("Each name must be text, and not empty.")
    result[state_numbers("names", present, names)] = [str(name) for name in names.values()]
    for name in names.values():
        if np.count_nonzero(result == name) > 1:
            raise ValueError(f"Two states would be named {name!r}. Give each its own name.")
    return result


def moves_and_endings(graph: Graph | Groups, labels: Ints, size: int) -> tuple[Floats, Floats]:
    """Count the steps [state, next state] by any action, and the episodes that end in each state.

    An episode ends at its last context, for whatever reason. Counts that do not say where episodes
    start show only the endings in terminal contexts.
    """
    labels = np.maximum(labels, 0).astype(np.uint16)
    moves, starts = graph.flows(labels, size).sum(axis=0), graph.counts.starts
    endings = np.zeros(size)
    if starts.any():
        endings = np.bincount(labels, starts + 2 * graph.arrivals - graph.visits, size).clip(0)
    # Steps after a terminal context are padding.
    terminal = np.unique(labels[graph.terminal])
    moves[terminal], endings[terminal] = 0, np.maximum(endings[terminal], 1)
    return moves, endings


def chances(moves: Floats, endings: Floats) -> Floats:
    """Return the chance of each next state, with that of ending as the last column."""
    table = np.column_stack([moves, endings])
    table[~table.any(axis=1), -1] = 1
    return table / table.sum(axis=1, keepdims=True)


def main_arrows(table: Floats, names: Array) -> list[str]:
    """Say where each state mostly leads, from the table of `chances`."""
    targets, texts = [*names, END], []
    for row in table:
        first, *rest = np.argsort(-row, kind="stable")[:MAIN_ARROWS]
        main = [first, *(target for target in rest if row[target] >= MIN_ARROW)]
        texts.append("; ".join(f"{targets[target]} {row[target]:.0%}" for target in main))
    return texts


def describe_states(
    graph: Graph | Groups, labels: Ints, sure: Floats, names: Array
) -> pd.DataFrame:
    """Return a row per state. `sure` is the probability of each context's label."""
    size, ids, known = len(names), graph.counts.context_ids, labels >= 0
    visits = graph.arrivals + graph.counts.starts
    table = chances(*moves_and_endings(graph, labels, size))
    typical = typical_contexts(labels, visits * sure, size)
    members = np.bincount(labels[known], minlength=size)
    columns = {
        "name": names,
        "contexts": members,
        "visits": np.bincount(labels[known], visits[known], size) / visits[known].sum(),
        "firmness": np.bincount(labels[known], sure[known], size) / np.maximum(members, 1),
        "ends": table[:, -1],
        "leads_to": main_arrows(table, names),
        "typical": [ids[codes].tolist() for codes in typical],
    }
    return pd.DataFrame(columns).rename_axis("state")


def reach_table(graph: Graph | Groups, labels: Ints, names: Array, goals: Bools) -> pd.DataFrame:
    """Return the chance of reaching the contexts `goals` before the end, and the steps it takes."""
    # The goals get a state of their own, and so do the contexts that are never left. Neither need
    # be like the rest of their states, since the decoder does not group contexts by their endings.
    size, dead = len(names), graph.visits == graph.arrivals
    split = np.select([goals, dead], [size, size + 1], np.maximum(labels, 0))
    chain = chances(*moves_and_endings(graph, split, size + 2))[:, :-1]
    chance, steps = reaching(chain, np.arange(size + 2) == size)
    there = np.setdiff1d(labels[goals & (labels >= 0)], split)
    chance[there], steps[there] = 1, 0
    starts = np.bincount(split, graph.counts.starts, size + 2)
    table = pd.DataFrame(
        {"chance": chance[:size], "steps": steps[:size]}, pd.Index(names, name="name")
    )
    if starts.any():
        arriving = starts * chance
        mean = arriving @ np.nan_to_num(steps) / arriving.sum() if arriving.any() else np.nan
        table.loc[START] = arriving.sum() / starts.sum(), mean
    return table


def reaching(chain: Floats, goals: Bools) -> tuple[Floats, Floats]:
    """Return each state's chance of reaching the goals, and its expected steps if it does.

    What a row of `chain` lacks of one is the chance of ending. With Q the chain among the other
    states and r their step to a goal, the chances solve (I - Q) h = r. The steps are m / h, where
    (I - Q) m = h.
    """
    backward = sp.csr_array(chain.T > 0)
    live = np.isfinite(dijkstra(backward, indices=np.flatnonzero(goals), min_only=True)) & ~goals
    system = np.eye(live.sum()) - chain[np.ix_(live, live)]
    chance, steps = goals.astype(np.float64), np.where(goals, 0, np.nan)
    chance[live] = np.linalg.solve(system, chain[np.ix_(live, goals)].sum(axis=1))
    steps[live] = np.linalg.solve(system, chance[live]) / chance[live]
    return chance.clip(0, 1), steps


def describe_fit(decoder: Any) -> str:
    """Say how many states a fitted decoder found, and how sure it is of them."""
    n_terminal = len(decoder.model_.terminal_contexts)
    text = f"States: {decoder.n_states_ - n_terminal}"
    if decoder.n_states == "auto" and decoder.n_states_ - n_terminal >= decoder.max_states:
        text += " (the most allowed)"
    text += f", and {n_terminal} terminal." if n_terminal else "."
    return f"{text} {describe_certainty(decoder)}"


def describe_certainty(decoder: Any) -> str:
    """Say how far a fitted decoder's labels can be trusted."""
    error = f"about {decoder.expected_error_:.1%} of the contexts"
    if not decoder.has_structure_:
        text = "No latent structure was found."
    elif decoder.n_groupings_ > 1:
        text = f"Other groupings fit about as well, and {error} could be in another state."
    else:
        text = f"If the model is right, {error} are in the wrong state."
    if len(decoder.dead_ends_):
        names = preview(decoder.dead_ends_)
        text += f" Episodes that reach {names} never go on, so they count as ended."
    if decoder.n_copies_:
        text += f" {decoder.n_copies_:,} episodes were left out as copies of others."
    return text


def format_states(states: pd.DataFrame) -> str:
    """Return the table of `LatentStateDecoder.describe` as text."""
    width = max(len("Name"), *map(len, states["name"]))
    lines = [
        f"{row.Index:5d}  {row.name:{width}}  {row.contexts:8d}  {row.visits:6.1%}  "
        f"{row.firmness:8.0%}  {row.leads_to}"
        for row in states.itertuples()
    ]
    return "\n".join([f"State  {'Name':{width}}  Contexts  Visits  Firmness  Leads to", *lines])
