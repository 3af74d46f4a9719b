"""Decoding a log whose counts stay on the workers."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from bmdp_fast._kernels.types import Array, Ints
from bmdp_fast._support.arguments import check_integer
from bmdp_fast._support.extras import require
from bmdp_fast._support.seeds import Seed
from bmdp_fast.data.counts import Entries
from bmdp_fast.data.edges import check_size
from bmdp_fast.decoding.core import check_parameters
from bmdp_fast.decoding.decoder import LatentStateDecoder
from bmdp_fast.decoding.graphs.sharded import ShardedGraph
from bmdp_fast.decoding.lingering import unexplained_repeats
from bmdp_fast.integrations.dask import pieces, reading
from bmdp_fast.integrations.dask.tasks import compute, persist, shuffle, task, tree
from bmdp_fast.tables import ids as vocabulary
from bmdp_fast.tables.columns import ReadOptions
from bmdp_fast.tables.markers import Missing
from bmdp_fast.tables.rows import spell_like

ROWS_PER_SHARD = 0.25  # Ends of runs that one task finishes, for each edge that a shard holds.


def decode(
    source: Any,
    n_states: int | str = "auto",
    *,
    effort: float = 1.0,
    max_states: int = 64,
    progress: bool = False,
    random_state: Seed = None,
    columns: Mapping[str, Hashable] | None = None,
    layout: str = "auto",
    gaps: str = "error",
    terminal_contexts: Any = None,
    terminated: bool = False,
    names: Sequence[str] | None = None,
    encoding: str | None = None,
    missing: Missing = None,
    sheets: Sequence[str] | None = None,
    shard_size: int = 2**23,
) -> LatentStateDecoder:
    """Fit a decoder on the current Dask client or scheduler, leaving the counts on the workers.

    Parameters
    ----------
    source : Dask DataFrame, folder or list of files
        As in `count_transitions`. A worker holds the counts of a whole file or partition at once.
    n_states, effort, max_states, progress, random_state
        As in `bmdp_fast.LatentStateDecoder`. The result does not depend on the number of workers.
    columns, layout, gaps, terminal_contexts, terminated, names, encoding, missing, sheets
        As in `bmdp_fast.read_counts`.
    shard_size : int
        About the most distinct transitions that leave one shard. Counts with no more than this
        are decoded by one worker, with all the starts.

    Returns
    -------
    LatentStateDecoder
        Its `counts_` holds only ids and totals, so `partial_fit` and the plots of counts refuse,
        and `check` needs data. Lingering is not modelled, copied episodes are not found, and
        `context_features` cannot be used.

    Examples
    --------
    >>> import bmdp_fast as bf, dask.dataframe as dd
    >>> model = bf.generators.dirichlet_mdp(300, 4, 3, random_state=0)
    >>> frame = dd.from_pandas(model.simulate(1000, 21, random_state=0).to_frame(), npartitions=3)
    >>> decoder = decode(frame, random_state=0)
    >>> decoder.n_states_, bf.misclassification_rate(model.decoding, decoder.labels_)
    (4, 0.0)
    """
    dask = require("dask", "dask")
    decoder = LatentStateDecoder(
        n_states,
        effort=effort,
        max_states=max_states,
        lingering=False,
        progress=progress,
        random_state=random_state,
    )
    check_parameters(decoder)
    options = ReadOptions(
        columns,
        layout,
        gaps,
        1,
        terminal_contexts,
        terminated,
        names,
        encoding,
        missing,
        sheets,
        counting=True,
    )
    # Imported inside the block below, distributed would lose all its settings when the block ends.
    require("distributed", "dask")
    # The labels are sent as part of a graph, since Dask cannot recover scattered data.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "2 GiB"}):
        shard_size = check_integer("shard_size", shard_size)
        graph = distribute(source, options, shard_size, progress, declare=n_states == "auto")
        decoder.fit(graph)
    if share := unexplained_repeats(graph.n_repeats, decoder.counts_):
        warnings.warn(
            f"{share:.0%} of the transitions repeat their context, beyond what the states explain. "
            "Lingering is not modelled on a cluster, so remove the repeats from the log to decode "
            "its moves.",
            stacklevel=2,
        )
    return decoder


class WorkerShards:
    """Shards that Dask holds, and rebuilds if their worker is lost."""

    def __init__(self, shards: list[Any], size: int) -> None:
        self.shards, self.size = persist(shards), size

    def map(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        # One copy of the arguments goes to each worker, however many shards it holds.
        call = task(_constant, value=(function, arguments))
        return compute([task(_apply, shard, call) for shard in self.shards])

    def gather(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return compute([task(_apply, self.shards, call=(function, arguments))])[0]


def _constant(value: Any) -> Any:
    return value


def _apply(shards: Any, call: tuple[Callable[..., Any], tuple[Any, ...]]) -> Any:
    return call[0](shards, *call[1])


def distribute(
    source: Any, options: ReadOptions, shard_size: int, progress: bool, declare: bool = False
) -> ShardedGraph:
    """Count a log, and shuffle its counts into shards. With `declare`, dead ends are terminal."""
    log = reading.read(source, options, int(ROWS_PER_SHARD * shard_size) + 1, progress)
    if not (n_edges := sum(note.n_edges for note in log.notes)):
        raise ValueError(
            "There are no transitions to decode. At least one episode needs two contexts."
        )
    n_hands, has_end = log.n_hands, any(note.has_end for note in log.notes)
    united = persist([tree(pieces.unite, [task(pieces.ids_of, piece) for piece in log.pieces])])
    coded = persist([task(pieces.recoded, piece, united[0]) for piece in log.pieces])
    final = _final_contexts(log.finished) if options.terminal_contexts is None else None
    del log
    context_ids, action_ids = (vocabulary.as_ids("ids", ids) for ids in compute(united)[0])
    if has_end:
        context_ids = np.append(context_ids, vocabulary.end_id(context_ids))
    n_contexts, n_actions = len(context_ids), len(action_ids)
    check_size(n_contexts, n_actions)
    named = spell_like(context_ids, options.terminal_contexts) if final is None else []
    terminal = [*named, *context_ids[n_contexts - has_end :]]
    ending = terminal if final is None else [*terminal, *final]
    options.spec.markers.check_log(context_ids, action_ids, ending)
    declared = vocabulary.terminal_codes(context_ids, terminal)

    starts = np.zeros(n_contexts, np.int64)
    for codes, counts in compute(
        [task(pieces.first_contexts, piece) for piece in coded[-n_hands:]]
    ):
        starts[codes] += counts.astype(np.int64)
    ended = Entries._make(
        np.hstack(compute([task(pieces.endings, piece) for piece in coded])).astype(np.int64)
    )
    loads = tree(_add, [task(pieces.loads, piece, n_contexts=n_contexts) for piece in coded])
    # A power of two divides evenly among most clusters.
    n_shards = 1 << ((n_edges - 1) // shard_size).bit_length()
    cuts = pieces.even_cuts(compute([loads])[0], n_contexts, n_shards)
    buckets = shuffle(
        [task(pieces.into_buckets, piece, cuts=cuts) for piece in coded], len(cuts) - 1
    )
    sizes = {"n_contexts": n_contexts, "n_actions": n_actions}
    shards = WorkerShards(
        [
            task(pieces.assemble, bucket, start=start, stop=stop, **sizes)
            for bucket, (start, stop) in zip(buckets, pairwise(cuts), strict=True)
        ],
        shard_size,
    )
    del coded, buckets, loads, united  # The workers may drop each piece once it is in buckets.
    compute([task(len, shard) for shard in shards.shards], progress, "Shuffling")
    candidates = declared[:0] if final is None else vocabulary.lookup(context_ids, "ids", final)
    return ShardedGraph(
        shards, context_ids, action_ids, starts, declared, candidates, ended, declare
    )


def _add(*arrays: Array) -> Array:
    return np.sum(arrays, axis=0)


def _final_contexts(finished: list[Any]) -> Ints:
    """Return the ids that some buckets of ends show to be final, and none to be passed."""
    parts = compute([task(getattr, each, "final") for each in finished])
    if len(final := pieces.union(parts)):
        vetoes = compute([task(_passed, each, among=final) for each in finished])
        final = final[~np.any(vetoes, axis=0)]
    return final


def _passed(finished: reading.Finished, among: Array) -> Array:
    return vocabulary.lookup(vocabulary.as_ids("ids", finished.passed), "ids", among) >= 0
