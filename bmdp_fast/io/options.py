"""What the caller of a reader chose, checked once."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bmdp_fast._support.arguments import check_choice, check_integer
from bmdp_fast.tables.schema import USUAL_NAMES, Schema

GAPS = ("error", "split", "join")
LAYOUTS = ("auto", "lines", "sequence", "wide", "bandit", "matrix")
NUMBERS = ("reward", "arrival_reward", "action_probability")  # Counting has no use for these.

Columns = Mapping[str, Hashable | list[Hashable]] | None


@dataclass(frozen=True)
class Options:
    """The arguments of `bmdp_fast.read_episodes`, and whether the log is only being counted."""

    columns: Columns = None
    layout: str = "auto"
    gaps: str = "error"
    lag: int = 1
    terminal_contexts: Any = None
    terminated: bool = False
    names: Sequence[str] | None = None
    encoding: str | None = None
    counting: bool = False

    def __post_init__(self) -> None:
        check_choice("gaps", self.gaps, GAPS)
        check_choice("layout", self.layout, LAYOUTS)
        check_integer("lag", self.lag)
        if not isinstance(self.terminated, bool):
            raise TypeError(
                f"terminated must be True or False, got {self.terminated!r:.60}. To flag some "
                "episodes only, add a column named terminated."
            )

    @cached_property
    def schema(self) -> Schema:
        """The columns to look for."""
        chosen = {} if self.columns is None else self.columns
        skipped = NUMBERS if self.counting else ()
        said = self.layout, self.names, self.encoding
        return Schema(USUAL_NAMES, ("context",), chosen, skipped, *said)
