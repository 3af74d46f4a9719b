"""Telling a file that a command wrote from a user's own file of the same name.

A hidden stamp beside the file holds the hash of what was written. Once the user has edited or
replaced the file, the stamp no longer fits.
"""

import hashlib
from pathlib import Path

from bmdp_fast._support.atomic import replacing


def stamp(path: Path, kind: str) -> None:
    """Record that a command wrote the file, as a "log" or as a "result"."""
    with replacing(_beside(path)) as file:
        file.write(f"{kind} {_digest(path)}\n".encode())


def stamp_of(path: Path) -> str | None:
    """Return the kind of a file that is still as a command wrote it, and otherwise None."""
    if not _beside(path).is_file():
        return None
    kind, _, digest = _beside(path).read_text("ascii", "replace").strip().partition(" ")
    return kind if digest == _digest(path) else None


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name[:200]}.bmdp-fast")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
