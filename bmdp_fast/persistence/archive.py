"""The container: a zip file of a manifest, .npy files of numbers and .json lists of text."""

import json
import math
import os
import zipfile
from typing import IO, Any, BinaryIO, Literal, Self

import numpy as np
from numpy.lib import format as npy

from bmdp_fast._kernels.types import Array

FORMAT = 3
MANIFEST = "bmdp_fast.json"


class Archive:
    """An open archive. Members are not compressed, and the zip format keeps a checksum of each.

    Attributes
    ----------
    format : int
        The version of the format that the file is in.
    sizes : dict
        The named lengths met so far, such as the number of contexts, which all arrays must share.
    """

    def __init__(self, file: BinaryIO, mode: Literal["r", "w"]) -> None:
        self._zip = zipfile.ZipFile(file, mode)
        self._length = os.fstat(file.fileno()).st_size
        self.format = FORMAT
        self.sizes: dict[str, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._zip.close()

    def _create(self, name: str) -> IO[bytes]:
        # The default date is fixed, so one object always gives the same bytes.
        return self._zip.open(zipfile.ZipInfo(name), "w", force_zip64=True)

    def _open(self, name: Any) -> tuple[IO[bytes], int]:
        """Open a member, which can claim no more memory than the file has bytes."""
        if name not in self._zip.NameToInfo:
            raise ValueError(f"it lacks the member {name!r:.60}")
        info = self._zip.getinfo(name)
        if info.compress_type != zipfile.ZIP_STORED or info.file_size > self._length:
            raise ValueError(f"{name} is compressed or has the wrong size")
        return self._zip.open(info), info.file_size

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        """Write the description of the content."""
        with self._create(MANIFEST) as member:
            member.write(json.dumps(manifest, indent=1).encode())

    def read_manifest(self) -> dict[str, Any] | None:
        """Return the description, or None if this is some other zip file."""
        if MANIFEST not in self._zip.NameToInfo:
            return None
        with self._open(MANIFEST)[0] as member:
            return dict(json.load(member))

    def write_array(self, array: Array, name: str) -> str:
        """Store numbers, or a flat array of text, and return the member's name."""
        name += ".json" if array.dtype == object else ".npy"
        with self._create(name) as member:
            if array.dtype == object:
                member.write(json.dumps(array.tolist()).encode())
            else:
                little = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
                npy.write_array(member, little, version=(1, 0), allow_pickle=False)
        return name

    def read_array(self, name: Any) -> Array:
        """Return a stored array."""
        member, size = self._open(name)
        with member:
            if name.endswith(".json"):
                texts = json.load(member)
                if not isinstance(texts, list) or not all(type(text) is str for text in texts):
                    raise ValueError(f"{name} is not a list of text")
                return np.array(texts, dtype=object)
            npy.read_magic(member)
            shape, fortran, dtype = npy.read_array_header_1_0(member)
            announced = member.tell() + math.prod(shape) * dtype.itemsize
            if dtype.kind not in "biuf" or fortran or announced != size:
                raise ValueError(f"{name} is not the array of numbers that it claims to be")
            member.seek(0)
            array = npy.read_array(member, allow_pickle=False)
            return array.astype(dtype.newbyteorder("="), copy=False)
