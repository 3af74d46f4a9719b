"""The MDP in which each context's own transitions back off to those of its state."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numpy.typing import ArrayLike

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.arguments import as_pandas, check_codes, check_shape
from bmdp_fast._support.frozen import replaced
from bmdp_fast._support.threads import single_threaded, spans
from bmdp_fast.data.alignment import recode
from bmdp_fast.data.counts import TransitionCounts, flagged_entries, without_endings
from bmdp_fast.data.endings import ending_at_dead_ends
from bmdp_fast.data.episodes import Episodes
from bmdp_fast.data.labelled import Labelled, terminals_of
from bmdp_fast.io.readers import as_counts
from bmdp_fast.models.smoothing import (
    MAX_TUNING,
    Pooled,
    Weights,
    learn_weights,
    left_out,
    mix,
    state_deltas,
)
from bmdp_fast.tables.ids import as_contexts, lookup, lookup_known

# 400 MB of floats: the limit on contexts x actions, on actions x states^2, and on one prediction.
MAX_CELLS = 50_000_000
MAX_DEAD_ENDS = 128  # Each takes a state, and the tables grow with the square of their number.
BATCH = 2**22  # Probabilities that `predict` holds at a time, which is 32 MB.


class SmoothedMDP(Labelled):
    """An MDP that is the table where blocks fail, and the blocks where they hold.

    Each context follows its own logged transitions, and borrows from its state as far as the log
    shows that to help. Build one with `from_counts`. It goes wherever a `TabularMDP` does.

    Attributes
    ----------
    weights : named tuple
        The imaginary transitions behind each prior. A cell's own next contexts back off with
        `alpha` to those of the context's other actions, these with `beta` to the cell's own next
        states, these with `delta` to the state's for that action, and these with `gamma` to the
        state's for any action. Infinity leaves a level out.
    deltas : array
        Each state's own `delta`, which is lower where its contexts turn out to differ.
    misfit : float
        Nats per transition by which the model predicts better than its blocks alone.
    decoding : (n,) integer array
        The state of each context. Terminal contexts and those with no label have states apart.
    initial : (n,) array
    terminal_contexts, context_ids, action_ids : arrays

    Examples
    --------
    >>> import bmdp_fast as bf
    >>> model = SmoothedMDP.from_counts(bf.Episodes.from_arrays([list("abcabcabca")]))
    >>> model.predict(["a", "c"])
    array(['b', 'a'], dtype=object)
    >>> truth = bf.generators.dirichlet_mdp(200, 3, 2, random_state=0)
    >>> SmoothedMDP.from_counts(truth.simulate(200, 11, random_state=0), truth).misfit
    0.0
    """

    weights: Weights
    deltas: Floats
    misfit: float
    decoding: Ints
    initial: Floats
    _pooled: Pooled

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("Build a SmoothedMDP with SmoothedMDP.from_counts.")

    @classmethod
    @single_threaded()
    def from_counts(cls, counts: Any, states: Any = None) -> "SmoothedMDP":
        """Estimate the model from `Episodes`, `TransitionCounts` or a frame of steps.

        Parameters
        ----------
        counts : Episodes, TransitionCounts or DataFrame
            They also give the chance that a transition ends the episode. A context that ends too
            many episodes for chance, and is never left, is terminal.
        states : LatentStateDecoder, BlockMDP, Series or array, optional
            The state of each context, by id or by code, with -1 for none. None is a single state.
        """
        log = Episodes.from_frame(counts) if _holds_steps(counts) else counts
        if isinstance(log, Episodes | TransitionCounts):
            check_cells(log.n_contexts, log.n_actions)
        log = ending_at_dead_ends(as_counts(log), MAX_DEAD_ENDS)
        table = _count_table(log, log)
        departures = table.sum(axis=1).reshape(log.n_contexts, -1).sum(axis=1)
        starts = log.starts if log.starts.any() else departures
        return smooth(log, table, _labels(log, states), starts / starts.sum())

    def without_endings(self) -> "SmoothedMDP":
        """Return the model of the transitions that went on, or that reached a terminal context."""
        table = self._pooled.table[:, :-1]
        table.resize(self._pooled.table.shape)
        return replaced(self, _pooled=Pooled(table, self.decoding))

    def predict_proba(self, contexts: ArrayLike, actions: ArrayLike | None = None) -> Floats:
        """Return a row of next contexts' probabilities for each context id and action id.

        What a row lacks of one is the chance that the episode ends outside the terminal contexts.
        `actions` may be left out if there is only one.
        """
        rows = self._rows(contexts, actions)
        if len(rows) * self.n_contexts > MAX_CELLS:
            raise ValueError(
                f"{len(rows):,} rows of {self.n_contexts:,} probabilities are past the limit of "
                f"{MAX_CELLS:,}. Ask for fewer at a time, or use predict or score."
            )
        return self._distributions(rows)

    def predict(self, contexts: ArrayLike, actions: ArrayLike | None = None) -> Array:
        """Return the id of the likeliest next context, for each context id and action id.

        `contexts` and `actions` are as in `predict_proba`.
        """
        rows, inverse = np.unique(self._rows(contexts, actions), return_inverse=True)
        best = np.empty(len(rows), np.int64)
        for start, stop in spans(len(rows), BATCH // self.n_contexts + 1):
            best[start:stop] = self._distributions(rows[start:stop]).argmax(axis=1)
        return self.context_ids[best[inverse]]

    def score(self, X: Any) -> float:
        """Return the mean log-probability, in nats, of what followed each decision in a log.

        Transitions with a context or an action that the model does not have are left out.
        """
        log = as_counts(Episodes.from_frame(X) if _holds_steps(X) else X)
        table = _count_table(log, self).tocoo()
        with np.errstate(divide="ignore"):  # An ending where none was logged is impossible.
            logs = np.log(self._probabilities(table.row, table.col))
        return float(np.average(logs, weights=table.data))

    def to_frame(self) -> pd.DataFrame:
        """Return a row per logged transition: context, action, next_context, count, probability."""
        table = self._pooled.table[:, :-1].tocoo()
        contexts, actions = np.divmod(table.row, self.n_actions)
        return pd.DataFrame(
            {
                "context": self.context_ids[contexts],
                "action": self.action_ids[actions],
                "next_context": self.context_ids[table.col],
                "count": table.data.astype(np.int64),
                "probability": self._probabilities(table.row, table.col),
            }
        )

    def _rows(self, contexts: Any, actions: Any) -> Ints:
        if actions is None and self.n_actions > 1:
            raise ValueError(f"The model has {self.n_actions} actions, so pass actions too.")
        ids = self.context_ids
        codes = np.ravel(lookup_known(ids, "contexts", as_contexts(ids, "contexts", contexts)))
        chosen = np.asarray(
            0 if actions is None else lookup_known(self.action_ids, "actions", actions)
        )
        check_shape("actions", chosen, codes.shape, (), meaning="one per context")
        return codes.astype(np.int64) * self.n_actions + chosen

    def _probabilities(self, rows: Ints, outcomes: Ints) -> Floats:
        if not len(rows):
            return np.empty(0)
        pooled, (alpha, beta, _, gamma) = self._pooled, self.weights
        hits, tries = pooled.evidence(rows, outcomes)
        contexts, actions = np.divmod(rows, self.n_actions)
        blocks = pooled.transitions(gamma)[
            self.decoding[contexts], actions, pooled.states[outcomes]
        ]
        delta = self.deltas[self.decoding[contexts]]
        chances = mix(hits[2], tries[2], delta, blocks) * pooled.emissions()[outcomes]
        return mix(hits[0], tries[0], alpha, mix(hits[1], tries[1], beta, chances))

    def _distributions(self, rows: Ints) -> Floats:
        n = self.n_contexts
        chances = self._probabilities(np.repeat(rows, n), np.tile(np.arange(n), len(rows)))
        chances, contexts = chances.reshape(-1, n), rows // self.n_actions
        absorbed = np.isin(contexts, terminals_of(self))
        chances[absorbed] = contexts[absorbed, None] == np.arange(n)
        return chances

    def __repr__(self) -> str:
        weights = ", ".join(f"{name}={value:.3g}" for name, value in self.weights._asdict().items())
        return f"SmoothedMDP({self.n_contexts} contexts, {self.n_actions} actions, {weights})"


def states_of(ids: Labelled, labels: Ints) -> Ints:
    """Number the states, with one for the unlabelled contexts and one for each terminal one."""
    terminal = terminals_of(ids)
    size = int(labels.max()) + 1
    states = np.where(labels < 0, size, labels)
    states[terminal] = size + 1 + np.arange(len(terminal))
    decoding = np.unique(states, return_inverse=True)[1].astype(np.int32)
    check_cells(len(decoding), ids.n_actions, int(decoding.max()) + 1)
    return decoding


def smooth(
    ids: Labelled,
    table: sp.csr_array,
    labels: Ints,
    initial: Floats,
    weights: Weights | None = None,
    deltas: Floats | None = None,
    misfit: float = 0.0,
    n_tuning: int = MAX_TUNING,
) -> SmoothedMDP:
    """Build the model of a `Steps.table`, learning the weights unless they are given."""
    decoding = states_of(ids, labels)
    pooled = Pooled(table, decoding)
    if weights is None or deltas is None:
        sample = left_out(pooled, n_tuning)
        if weights is None:
            weights, misfit = learn_weights(sample)
        if deltas is None:
            deltas = state_deltas(pooled, sample, weights)
    model = object.__new__(SmoothedMDP)
    model._set(
        weights=weights,
        deltas=np.resize(deltas, len(pooled.flows)),
        misfit=misfit,
        decoding=decoding,
        initial=initial,
        terminal_contexts=ids.terminal_contexts,
        context_ids=ids.context_ids,
        action_ids=ids.action_ids,
        _pooled=pooled,
    )
    return model


def next_context_model(
    counts: TransitionCounts, labels: Ints, n_tuning: int = MAX_TUNING
) -> SmoothedMDP:
    """Return the model of where transitions lead, whether or not they end their episodes."""
    counts = without_endings(counts)
    table = _count_table(counts, counts)
    initial = np.full(counts.n_contexts, 1 / counts.n_contexts)
    return smooth(counts, table, labels, initial, n_tuning=n_tuning)


def held_out_scores(
    train: TransitionCounts, test: TransitionCounts, labellings: list[Ints], n_tuning: int
) -> list[float]:
    """Score on `test` the `next_context_model` of `train` under each labelling of its contexts."""
    test = without_endings(test)
    return [next_context_model(train, labels, n_tuning).score(test) for labels in labellings]


def check_cells(n_contexts: int, n_actions: int, n_states: int = 1) -> None:
    """Refuse a model whose dense tables would be too large."""
    if max(n_contexts, n_states**2) * n_actions > MAX_CELLS:
        size = (
            f"{n_contexts:,} contexts"
            if n_contexts > n_states**2
            else f"{n_states:,} states squared"
        )
        raise ValueError(
            f"{size} by {n_actions:,} actions are past the limit of {MAX_CELLS:,} cells. Merge or "
            "drop rare ones."
        )


def _holds_steps(data: Any) -> bool:
    return isinstance(data := as_pandas(data), pd.DataFrame) and "count" not in data


def _count_table(counts: TransitionCounts, ids: Labelled) -> sp.csr_array:
    """Return counts as `Steps.table` does, in the codes of `ids`."""
    (*codes, repeats), ended = flagged_entries(counts)
    ended |= np.isin(codes[2], terminals_of(counts))
    sources, actions, targets = codes if counts is ids else recode(ids, "X", counts, *codes)
    terminal = terminals_of(ids)
    if ended.any():
        targets = np.where(ended & ~np.isin(targets, terminal), ids.n_contexts, targets)
    kept = (sources >= 0) & (actions >= 0) & (targets >= 0) & ~np.isin(sources, terminal)
    if not kept.any():
        raise ValueError("The counts hold no transition from a known context that is not terminal.")
    n, n_actions = ids.n_contexts, ids.n_actions
    rows = sources[kept].astype(np.int64) * n_actions + actions[kept]
    return sp.csr_array((repeats[kept] * 1.0, (rows, targets[kept])), shape=(n * n_actions, n + 1))


def _labels(log: Labelled, states: Any) -> Ints:
    """Return the state of each of a log's contexts, or -1."""
    n = log.n_contexts
    if states is None:
        return np.zeros(n, np.int32)
    if hasattr(states, "labels_"):
        states = pd.Series(states.labels_, states.contexts_)
    elif hasattr(states, "decoding"):
        states = pd.Series(states.decoding, states.context_ids)
    labels = check_codes("states", states, 2**31 - 1, low=-1)
    if not isinstance(states, pd.Series):
        check_shape("states", labels, (n,), meaning="one per context; or pass a Series by id")
        return labels
    codes, found = lookup(log.context_ids, "states.index", states.index), np.full(n, -1, np.int32)
    if (codes < 0).all():
        raise ValueError("states labels none of the log's contexts. Are the ids of one kind?")
    found[codes[codes >= 0]] = labels[codes >= 0]
    return found


def step_probabilities(model: SmoothedMDP, sources: Ints, actions: Ints, targets: Ints) -> Floats:
    """Return P(target | source, action) for arrays of codes, whose sources are not terminal."""
    return model._probabilities(sources.astype(np.int64) * model.n_actions + actions, targets)


def pooled_counts(model: SmoothedMDP) -> Pooled:
    """Return the counts behind a model, for the planner and for storage."""
    return model._pooled
