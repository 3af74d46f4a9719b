"""Counting a log into pieces that stay on the workers.

Each partition is counted where it lies. The first and last rows of its runs of steps are too many
to bring to one place, so they are shuffled by episode, and each hand is finished as a log of its
own. That gives further pieces, with the first contexts and the steps that straddle partitions.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array
from bmdp_fast.integrations.dask import counting
from bmdp_fast.integrations.dask.pieces import Piece, as_piece
from bmdp_fast.integrations.dask.tasks import compute, persist, shuffle, task
from bmdp_fast.io.tallies import (
    MixedIdsError,
    Tally,
    are_loose,
    finish,
    tally_of_ends,
    with_one_kind_of_id,
)
from bmdp_fast.tables import ids as vocabulary
from bmdp_fast.tables.columns import ReadOptions
from bmdp_fast.tables.formats.files import no_rows
from bmdp_fast.tables.markers import Markers
from bmdp_fast.tables.table import Source, Table, check_alike, join_tables

CHUNK_SIZE = 2**22  # Rows. Larger chunks than a single process reads save merging their counts.


class Note(NamedTuple):
    """What the caller learns of a piece, which has -1 edges if it is None.

    `text` says, by role, whether its ids are text.
    """

    n_edges: int
    has_end: bool
    text: dict[str, bool]


class Counted(NamedTuple):
    """A partition's counts, the ends of its runs, and its `shape` as part of a frame."""

    piece: Piece | None
    ends: Table | None
    shape: counting.Shape | None = None


class Finished(NamedTuple):
    """The counts from a hand of ends, and the contexts that it shows to be `final` or `passed`.

    A final context ends every episode that reaches it, for good. A passed one does not.
    """

    piece: Piece | None
    final: Array
    passed: Array


class Log(NamedTuple):
    """A log on the workers. The last `n_hands` pieces are from its `finished` ends."""

    pieces: list[Any]
    finished: list[Any]
    notes: list[Note]
    n_hands: int


def read(source: Any, options: ReadOptions, hand_size: int, progress: bool) -> Log:
    """Count a source, starting again with text ids if some text files show that they are text."""
    files = counting.files_of(source, options.sheets)
    return with_one_kind_of_id(
        lambda text: _read(source, files, options, text, hand_size, progress)
    )


def _read(
    source: Any,
    files: list[Source] | None,
    options: ReadOptions,
    text: frozenset[str],
    hand_size: int,
    progress: bool,
) -> Log:
    if files is None:
        counted = [
            task(_count_partition, partition, number=number, options=options)
            for number, partition in enumerate(source.to_delayed())
        ]
    else:
        counted = [task(_count_file, file=file, options=options, text=text) for file in files]
    counted = persist(counted)
    described = compute([task(_describe, each) for each in counted], progress, "Counting")
    notes, samples, n_ends, shapes = zip(*described, strict=True)
    if not (filled := [number for number, size in enumerate(n_ends) if size]):
        raise no_rows(files) if files else ValueError("source has no rows.")
    for number in filled:
        check_alike(samples[filled[0]], samples[number])
    spelled = samples[filled[0]].spelled
    names = [counting.partition_name(number, files) for number in range(len(counted))]
    text |= _text_roles(notes, names, spelled)

    n_hands = -(-sum(n_ends) // hand_size)
    firsts = np.cumsum([0, *(shape.n_rows if shape else 0 for shape in shapes)])
    dealers = [
        task(_deal_ends, counted[number], first=int(firsts[number]), n_hands=n_hands)
        for number in filled
    ]
    finished = persist(
        [task(_finish, hand, options=options, text=text) for hand in shuffle(dealers, n_hands)]
    )
    pieces = persist([task(_piece, each) for each in (*counted, *finished)])
    del counted, dealers  # The workers may now drop the ends.
    later = compute([task(_note, piece) for piece in pieces[len(notes) :]], progress, "Joining")
    notes = (*notes, *later)
    _text_roles(notes, names + ["the end of an episode"] * n_hands, spelled)
    kept = [number for number, note in enumerate(notes) if note.n_edges >= 0]
    n_hands = sum(note.n_edges >= 0 for note in later)
    return Log([pieces[at] for at in kept], finished, [notes[at] for at in kept], n_hands)


def _text_roles(notes: tuple[Note, ...], names: list[str], spelled: bool) -> frozenset[str]:
    """Return the roles whose ids are text, after checking that all the partitions agree."""
    text = set()
    for role in ("context", "action", *(() if spelled else ("episode",))):
        first = {
            note.text.get(role): name for note, name in reversed([*zip(notes, names, strict=True)])
        }
        if True in first and False in first:
            if spelled:
                raise MixedIdsError(role)
            raise vocabulary.MixedKindsError(
                f"The {role} ids are text in {first[True]}, but integers in {first[False]}. "
                "Convert one side so that both are of one kind."
            )
        text |= {role} if True in first else set()
    return frozenset(text - {"episode"})


def _count_file(file: Source, options: ReadOptions, text: frozenset[str]) -> Counted:
    return _packed(counting.tally_file(file, options, CHUNK_SIZE, text))


def _count_partition(frame: pd.DataFrame, number: int, options: ReadOptions) -> Counted:
    tally, shape = counting.tally_partition(frame, number, options)
    return _packed(tally)._replace(shape=shape)


def _packed(tally: Tally | None) -> Counted:
    if tally is None:
        return Counted(None, None)
    ends = join_tables(tally.ends)
    piece = None if tally.counts is None else as_piece(tally.counts)
    return Counted(piece, ends if len(ends) else None)


def _piece(result: Counted | Finished) -> Piece | None:
    return result.piece


def _note(piece: Piece | None) -> Note:
    if piece is None:
        return Note(-1, False, {})
    ids = {"context": piece.contexts, "action": piece.actions}
    text = {role: vocabulary.is_text(values) for role, values in ids.items() if len(values)}
    return Note(len(piece.entries[0]), piece.has_end, text)


def _describe(counted: Counted) -> tuple[Note, Table | None, int, counting.Shape | None]:
    """Return a partition's note, a row that shows its columns, its number of ends and its shape."""
    note, ends = _note(counted.piece), counted.ends
    if ends is None:
        return note, None, 0, counted.shape
    for role in () if ends.spelled else {"context", "episode"} - note.text.keys():
        if len(rows := np.flatnonzero(~ends.missing(role))[:1]):
            note.text[role] = vocabulary.is_text(ends.ids(role, rows=rows)[0])
    return note, ends.extract(np.arange(1)), len(ends), counted.shape


def _deal_ends(counted: Counted, first: int, n_hands: int) -> list[Table]:
    ends = counted.ends
    assert ends is not None
    if counted.shape:
        ends = counting.continued(ends, counted.shape, first)
    ids, codes = ends.ids("episode")
    # In a text file, 7 is an integer or text according to the rows around it.
    hashes = pd.util.hash_array(ids.astype(str).astype(object) if ends.spelled else ids)
    hands = (hashes % np.uint64(n_hands)).astype(np.int64)[codes]
    bounds = np.cumsum(np.bincount(hands, minlength=n_hands))[:-1]
    return [ends.extract(rows) for rows in np.split(np.argsort(hands, kind="stable"), bounds)]


def _finish(tables: list[Table], options: ReadOptions, text: frozenset[str]) -> Finished:
    ends, nothing = replace(join_tables(tables), text=text), np.empty(0, np.int64)
    if not len(ends):
        return Finished(None, nothing, nothing)
    # Likely markers are judged later, among all the ids.
    trusted = {**ends.markers.declared} | {
        r: () for r in ("context", "action") if not ends.markers.values(r)
    }
    ends = replace(ends, markers=Markers(trusted))
    tally, declared = tally_of_ends(ends), options.terminal_contexts is not None
    # With no context declared terminal, one that still is must be the end context.
    undeclared = replace(options, terminal_contexts=())
    counts = finish(tally, undeclared if declared else options)
    final = counts.terminal_contexts
    has_end = bool(len(final) and (declared or len(finish(tally, undeclared).terminal_contexts)))
    piece = as_piece(counts, has_end=has_end)
    passed = (
        nothing
        if are_loose(ends)
        else piece.contexts[vocabulary.lookup(final, "ids", piece.contexts) < 0]
    )
    return Finished(piece, final[: len(final) - has_end], passed)
