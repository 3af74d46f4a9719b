"""What the decoder is given: logs in their several forms, ids to answer for, and features."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from bmdp_fast._kernels.types import Array, Floats, Ints
from bmdp_fast._support.arguments import as_pandas
from bmdp_fast._support.threads import spans
from bmdp_fast.data.copies import originals_of
from bmdp_fast.data.counts import TransitionCounts, counts_from_codes, with_terminal_contexts
from bmdp_fast.data.embedded import Embedded
from bmdp_fast.data.episodes import Episodes, episodes_from_table
from bmdp_fast.data.labelled import terminals_of
from bmdp_fast.decoding.graphs.endings import MAX_DEAD_ENDS
from bmdp_fast.decoding.graphs.graph import count_free
from bmdp_fast.io.readers import as_counts
from bmdp_fast.io.tallies import are_loose
from bmdp_fast.regression.design import Design
from bmdp_fast.regression.side_features import HIGH, named_features
from bmdp_fast.tables import ids as vocabulary
from bmdp_fast.tables.columns import ReadOptions
from bmdp_fast.tables.formats.memory import memory_table
from bmdp_fast.tables.rows import number_rows
from bmdp_fast.tables.shapes import MatrixError
from bmdp_fast.tables.table import Table

Log = Episodes | TransitionCounts

COUNTING = ReadOptions(counting=True)  # The decoder has no use for rewards.
DESIGN_ROWS = 50_000  # Of an array of features, which set its columns' scales to within 1%.
CHUNK = 2**14  # Rows that are standardised at a time, and so stay in the cache.


def as_log(X: Any) -> Log:
    """Return episodes if `X` has them, and otherwise its counts."""
    if isinstance(X, Embedded) and X.encoded is not None:
        return X.encoded()
    if isinstance(X, list | tuple | pd.Series):
        return Episodes.from_arrays(list(X))
    if (table := _table(X)) is not None and "episode" in table and not are_loose(table):
        return episodes_from_table(number_rows(table, COUNTING), COUNTING)
    return X if isinstance(X, Episodes) else as_counts(X)


def _table(X: Any) -> Table | None:
    """Return the columns of a frame by role, or None for a matrix and for anything else."""
    if not isinstance(frame := as_pandas(X), pd.DataFrame):
        return None
    try:
        return memory_table(frame, COUNTING.spec)
    except MatrixError:
        return None


def without_copies(log: Log, n_jobs: int | None) -> tuple[Log, TransitionCounts, int]:
    """Return a log without its copied episodes, its counts, and the number that were left out."""
    counts = as_counts(log, n_jobs=n_jobs)
    if isinstance(log, TransitionCounts) or len(kept := originals_of(log, counts)) == len(log):
        return log, counts, 0
    originals = log[kept]
    return originals, as_counts(originals, n_jobs=n_jobs), len(log) - len(kept)


def with_few_dead_ends(counts: TransitionCounts, dead: Array, n_states: int) -> TransitionCounts:
    """Declare the `dead` ids terminal, if they are few and leave enough contexts for the states."""
    if not 0 < len(dead) <= MAX_DEAD_ENDS:
        return counts
    declared = with_terminal_contexts(counts, [*counts.terminal_contexts, *dead])
    return declared if count_free(declared) >= n_states else counts


def asked_codes(known: Array, X: Any) -> tuple[Ints, Ints | None]:
    """Return the code among `known`, or -1, of each context in `X`.

    Sequences of unequal lengths are put end to end, and the places to cut them apart are returned.
    """
    codes: Ints
    if (table := _table(X)) is not None:
        filled, codes = ~table.missing("context"), np.full(len(table), -1, np.int32)
        ids, rows = table.ids("context", rows=filled)
        codes[filled] = vocabulary.lookup_asked(known, "ids", ids)[rows]
        return codes, None
    if isinstance(
        as_pandas(X), Embedded | Episodes | TransitionCounts | pd.DataFrame
    ) or sp.issparse(X):
        log = as_log(X)
        codes = vocabulary.lookup_asked(known, "ids", log.context_ids)
        return (codes[log.contexts] if isinstance(log, Episodes) else codes), None
    if not isinstance(X, list | tuple | pd.Series) or not _holds_sequences(known, X):
        return vocabulary.lookup_asked(known, "ids", _spelled(X)), None
    codes = vocabulary.lookup_asked(known, "ids", _spelled([one for each in X for one in each]))
    lengths = np.array([len(each) for each in X])
    if np.ptp(lengths):
        return codes, np.cumsum(lengths)[:-1]
    return codes.reshape(len(lengths), -1), None


def _holds_sequences(known: Array, X: Any) -> bool:
    """Tell a list of sequences from a list of ids, which may be tuples."""
    if not len(X) or not all(isinstance(each, list | tuple | np.ndarray | pd.Series) for each in X):
        return False
    if not vocabulary.is_text(known) or not all(isinstance(each, tuple) for each in X):
        return True
    tuples = _spelled([each for each in X if len(each) > 1])
    if (vocabulary.lookup(known, "ids", tuples) >= 0).any():
        return False
    parts = _spelled([one for each in X for one in each])
    return bool((vocabulary.lookup(known, "ids", parts) >= 0).any())


def _spelled(ids: Any) -> Any:
    """Return a list of tuples as an array of them, so that each is one id."""
    if isinstance(ids, list | tuple) and len(ids) and isinstance(ids[0], tuple):
        return np.fromiter(ids, object, len(ids))
    return ids


class FeatureTable(NamedTuple):
    """Standardised features for sorted ids, and what each column means."""

    ids: Array
    matrix: Floats
    meanings: list[str]

    def rows_of(self, counts: TransitionCounts) -> Floats:
        """Return a row for each context of `counts`. A terminal one may get any."""
        codes = vocabulary.lookup(self.ids, "context_features", counts.context_ids)
        return self.matrix if np.array_equal(counts.context_ids, self.ids) else self.matrix[codes]


def read_features(table: Any, counts: TransitionCounts) -> FeatureTable:
    """Check that `table` has a row for each context that is not terminal, and standardise it."""
    needed = np.delete(counts.context_ids, terminals_of(counts))
    ids, values, meanings = named_features("context_features", table, needed, "context")
    if meanings is not None:
        return FeatureTable(ids, values.astype(np.float32), meanings)
    design = Design.fit(values[:: len(values) // DESIGN_ROWS + 1])
    matrix = np.empty((len(ids), design.n_outputs), np.float32)
    for start, stop in spans(len(ids), CHUNK):
        matrix[start:stop] = design.transform(values[start:stop])
    return FeatureTable(ids, matrix, [f"feature {source}{HIGH}" for source in design.sources])


def with_ids(counts: TransitionCounts, ids: Array) -> TransitionCounts:
    """Return counts that also have some other contexts, in no transition."""
    if (vocabulary.lookup(counts.context_ids, "ids", ids) >= 0).all():
        return counts
    none = np.empty(0, np.int64)
    return counts + counts_from_codes(
        sources=none,
        actions=none,
        targets=none,
        counts=none,
        context_ids=ids,
        action_ids=counts.action_ids,
    )
