"""The file from which a sweep resumes: JSON Lines, a header and then a line per finished trial."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

FORMAT = 1


class Journal:
    """Appends records to `path`, or only keeps them if that is None.

    `records` holds those read and written so far, by key. `seed` is the sweep's. `function`
    names what is swept with its bound data, and `by_types` with only the types of those data.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        function: str,
        by_types: str,
        seed: int,
        *,
        fixed_seed: bool,
    ) -> None:
        self.path = None if path is None else Path(path)
        self.records: dict[str, dict[str, Any]] = {}
        self.seed = seed
        if self.path is None:
            return
        header = json.dumps({"bmdp_fast_sweep": FORMAT, "function": function, "seed": seed})
        content = self.path.read_bytes() if self.path.exists() else b""
        *lines, torn = content.split(b"\n")
        if not lines and header.encode().startswith(torn[:18]):
            self.path.write_text(header + "\n")
            return
        found = self._parse(lines[0] if lines else b"", 1, "bmdp_fast_sweep")
        if found["bmdp_fast_sweep"] != FORMAT:
            raise ValueError(f"{self.path} was written by a newer bmdp_fast. Upgrade to resume it.")
        if found["function"] == by_types != function:
            warnings.warn(
                f"{self.path} does not record the data bound to its function, so it is taken on "
                "trust that they are the same.",
                stacklevel=3,
            )
        if found["function"] not in (function, by_types) or (fixed_seed and found["seed"] != seed):
            raise ValueError(
                f"{self.path} belongs to a sweep of {found['function']} with another function or "
                "random_state, or other bound data. Pass the same ones, or choose another journal."
            )
        self.seed = found["seed"]
        for number, line in enumerate(lines[1:], 2):
            record = self._parse(line, number, "key")
            self.records[record["key"]] = record
        # A kill can leave half a line, whose trial was never recorded.
        os.truncate(self.path, len(content) - len(torn))

    def _parse(self, line: bytes, number: int, field: str) -> dict[str, Any]:
        try:
            record = json.loads(line)
            record[field]
        except (ValueError, TypeError, KeyError):
            raise ValueError(
                f"Line {number} of {self.path} is not part of a sweep's journal. Correct or remove "
                "that line, or choose another journal."
            ) from None
        return record

    def add(self, record: dict[str, Any]) -> None:
        """Record a trial. Once this returns, it survives the death of the process."""
        self.records[record["key"]] = record
        if self.path is not None:
            with self.path.open("a", encoding="ascii") as file:
                file.write(json.dumps(record) + "\n")
