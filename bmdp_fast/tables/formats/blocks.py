"""Text files as blocks of whole lines in UTF-8, whatever their compression and encoding."""

import codecs
import logging
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
EXCEL = (".xlsx", ".xlsm")
# A block holds at least this much, since the layout of a file is judged from the first.
SAMPLE_BYTES = 2**16
# What is held whole takes about ten times its size once parsed. These keep that to a few gigabytes.
MAX_LINE_BYTES, MAX_WHOLE_BYTES = 2**26, 2**28
_PIECE_BYTES = 2**20  # Unpacked at a time, so that a limit is never passed by much.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)
_NAME_IT = 'name its encoding, as in encoding="cp1251" (--encoding cp1251)'


def extension(path: Path) -> str:
    """Return the extension that tells the format: ``.csv`` for ``log.CSV.gz``."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a library raises about a damaged file into one kind of error."""
    try:
        yield
    except (PermissionError, ImportError, Warning):
        raise
    except Exception as error:
        raise ValueError(
            f"{path} cannot be read as {kind}, and may be damaged or cut short: {error}"
        ) from None


def _open(path: Path, stack: ExitStack) -> Any:
    from xopen import xopen

    file: Any = stack.enter_context(path.open("rb"))
    if file.peek(4).startswith(b"PK\x03\x04"):
        with parsing(path, "a zip file"):
            archive = stack.enter_context(zipfile.ZipFile(file))
        names = [n for n in archive.namelist() if n[-1:] != "/" and not n.startswith("__MACOSX")]
        if len(names) != 1:
            raise ValueError(
                f"{path} is an archive of {len(names)} files, not a log. Save a spreadsheet as "
                "CSV or .xlsx, unpack a zip file, and open a stored result with bmdp_fast.load."
            )
        with parsing(path, "a zip file"):
            return stack.enter_context(archive.open(names[0]))
    with parsing(path, "text"):
        return stack.enter_context(xopen(file, "rb", threads=0))


def _pieces(path: Path, size: int, encoding: str | None) -> Iterator[bytes]:
    """Yield the file in UTF-8. Pieces of plain ASCII are that already, and show no encoding."""
    decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
    with ExitStack() as stack:
        file, data = _open(path, stack), None
        while data != b"":
            with parsing(path, "text"):
                data = file.read(size)
                if decoder is None and not data[-3:].isascii():
                    data += file.read(3)  # The first accent must not be cut in two.
            if decoder is None and data.isascii() and b"\0" not in data:
                yield data
                continue
            decoder = decoder or codecs.getincrementaldecoder(_encoding(path, data))()
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeError as error:
                raise ValueError(
                    f"{path} is not all in the encoding that it is read in ({error}). Save it as "
                    f"UTF-8, or {_NAME_IT}."
                ) from None
            # Files that were joined end to end keep their byte-order marks.
            yield text.replace("\n\ufeff", "\n").lstrip("\ufeff").encode()


def _encoding(path: Path, data: bytes) -> str:
    from chardet import detect

    found = detect(data, include_encodings=_ENCODINGS, max_bytes=len(data))["encoding"]
    if found is None:
        raise ValueError(f"{path} is not a text file. If it is one, {_NAME_IT}.")
    if not found.lower().startswith("utf"):
        note = "%s is read as %s. If that garbles its text, %s."
        logging.getLogger(__name__).info(note, path, found, _NAME_IT)
    return found


def _last_line_end(data: bytes, quoted: bool) -> int:
    """Return where the last whole line ends, outside double quotes if it can."""
    mark = b"\n" if b"\n" in data else b"\r"
    # A final carriage return may be half of a line ending.
    last = end = data.rfind(mark, 0, len(data) - (mark == b"\r")) + 1
    if quoted and b'"' in data:
        quotes = data.count(b'"', 0, end)
        while quotes % 2 and end and last - end < SAMPLE_BYTES:
            earlier = data.rfind(mark, 0, end - 1) + 1
            quotes, end = quotes - data.count(b'"', earlier, end), earlier
        return last if quotes % 2 else end
    return last


def text_blocks(
    path: Path, size: int, encoding: str | None, *, quoted: bool = False
) -> Iterator[bytes]:
    """Yield blocks of about `size` bytes. With `quoted`, keep a quoted line break in one block."""
    held: list[bytes] = []
    length, size = 0, max(size, SAMPLE_BYTES)
    unended = 0  # The bytes since the last line end.
    for piece in filter(None, _pieces(path, min(size, _PIECE_BYTES), encoding)):
        if length >= size and unended < length:
            data = b"".join(held)
            if end := _last_line_end(data, quoted):
                yield data[:end]
            held, length = [data[end:]], 0
        held.append(piece)
        length += len(piece)
        last = max(piece.rfind(b"\n"), piece.rfind(b"\r"))
        unended = unended + len(piece) if last < 0 else len(piece) - last - 1
        if unended > MAX_LINE_BYTES:
            raise ValueError(
                f"{path} has a line of more than {MAX_LINE_BYTES >> 20} MB, which is the limit. "
                "Give each step a line of its own."
            )
    if held:
        yield b"".join(held)


def whole_text(path: Path, encoding: str | None, mend: str) -> bytes:
    """Return a file that cannot be parsed in blocks. `mend` says what to do if it is too large."""
    text = bytearray()
    for piece in _pieces(path, _PIECE_BYTES, encoding):
        text += piece
        if len(text) > MAX_WHOLE_BYTES:
            raise ValueError(
                f"{path} holds more than {MAX_WHOLE_BYTES >> 20} MB of text, which is the limit "
                f"for a file that is read whole. {mend}"
            )
    return bytes(text)


def count_bytes(path: Path, limit: int) -> int:
    """Return a file's size without its compression, counted no further than just past a limit."""
    total = 0
    with ExitStack() as stack:
        file = _open(path, stack)
        with parsing(path, "text"):
            while total <= limit and (piece := file.read(_PIECE_BYTES)):
                total += len(piece)
    return total
