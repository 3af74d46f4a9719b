"""Values such as NA and -999, which stand in a column but say that its value is missing.

Only the author of a log knows whether -1 is a context. So such a value is left out if the caller
declares it, kept if the caller declares that there are none, and otherwise refused in a table and
left out of an array. The decision rests on all the distinct ids of a role, and so does not depend
on how a file is cut into chunks.
"""

import re
import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd

from bmdp_fast._kernels.types import Array, Bools, Floats
from bmdp_fast.tables.ids import END
from bmdp_fast.tables.spelling import MISSING_MARKS, as_integers, warn_of_twins

TOTAL = re.compile(
    r"(Grand |Sub)?[Tt]otals?:?|(GRAND )?TOTALS?:?|Sum|SUM|Summe|Gesamt|Totaal|Totale|Average|Mean"
)
SUBTOTAL = re.compile(r"(Grand [Tt]|Subt|T)otal|(GRAND |SUB)?TOTAL")  # Hardly ever an id.
# What loggers, surveys and clustering programs write for no value.
_NUMBERS = (-1, -9, -99, -999, -9999, -99999, -32768)
# Beside the marks of an empty cell: those of SAS and Stata, of the UCI files and of spreadsheets.
_WORDS = re.compile(r"[.?*]|-+|#.*[!?]|n\.a\.?|nil|missing|unknown|undefined|all")
_ROLES = ("context", "action", "episode", "step", "reward", "feature")
# A reward of -1 or -99 is a usual penalty. One this low, with no other below zero, hardly is.
_LOWEST_PENALTY = -999
_FAR = 10  # Times as low as every other value, which no tail of a distribution is.

Missing = Collection[Any] | Mapping[str, Collection[Any]] | None


@dataclass(frozen=True)
class Markers:
    """The values that mark a missing cell, for each role of which the caller spoke."""

    declared: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)

    @classmethod
    def of(cls, missing: Missing) -> Self:
        """Check a reader's `missing`. An empty list says that no role has markers."""
        if missing is None:
            return cls()
        if not isinstance(missing, Mapping):
            values = _listed(missing)
            missing = {"context": values} if values else dict.fromkeys(_ROLES, ())
            # A number may be a marker in one column and data in the next, unlike a word.
            if words := [value for value in values if isinstance(_as_number(value), str)]:
                missing = {**missing, "action": words, "episode": words}
        for role in missing.keys() - set(_ROLES):
            raise ValueError(
                f"missing has the unknown role {role!r}. The roles are {', '.join(_ROLES)}."
            )
        return cls({role: _listed(values) for role, values in missing.items()})

    def values(self, role: str) -> tuple[Any, ...]:
        """Return the markers that were declared for a role."""
        return self.declared.get(_family(role), ())

    def trusts(self, role: str) -> bool:
        """Tell whether the caller declared that a role has no markers."""
        return self.declared.get(_family(role)) == ()

    def flag(self, role: str, values: Array) -> Bools:
        """Flag the values that are declared markers. The text "-1" and the number -1 are one."""
        marks = set(map(_as_number, self.values(role)))
        if values.dtype.kind in "OUT":
            codes, distinct = pd.factorize(values.ravel())
            hits = np.array([*(_as_number(value) in marks for value in distinct), False])
            flags: Bools = hits[codes].reshape(values.shape)
        else:
            flags = np.isin(values, [mark for mark in marks if isinstance(mark, int | float)])
        return flags | pd.isna(values) if any(map(pd.isna, marks)) else flags

    def likely(self, role: str, ids: Array, terminal: Any = ()) -> list[Any]:
        """Return the likely markers in a vocabulary of integers. A `terminal` number is none."""
        if self.trusts(role):
            return []
        if ids.dtype == object:
            words = []
            for text in ids.tolist():
                if text.lower() in MISSING_MARKS or _is_marker_word(text):
                    words.append(text)
                elif text != END and as_integers([text]) is None:
                    return []
            return words if len(words) + (END in ids[-1:]) < len(ids) else []
        ids = np.setdiff1d(ids, terminal) if len(terminal) and ids[0] < 0 else ids
        negative = ids[: np.searchsorted(ids, 0)].tolist()
        if not negative or len(negative) == len(ids):
            return []
        # Among other negative ids, only a number far below them all stands out.
        if not all(number in _NUMBERS for number in negative):
            return [negative[0]] * bool(negative[0] in _NUMBERS[2:] and ids[0] < _FAR * ids[1])
        # -1 is a usual move, and the -1, 0 and 1 of a sign or a spin are all states.
        if role == "action" or ids[-1] <= 1 or self.values(role):
            return [number for number in negative if number != -1]
        return negative

    def check(self, role: str, ids: Array, terminal: Any = ()) -> None:
        """Refuse the `likely` markers."""
        if found := self.likely(role, ids, terminal):
            where = "among integers" if ids.dtype == object else "below its other values"
            self.refuse(role, found, where)

    def assuming(self, context_ids: Array, terminal: Any) -> dict[str, Any] | None:
        """Return a `missing` that has the likely markers among an array's contexts, if any.

        In an array they are nearly always padding, or the noise label of a clustering.
        """
        if not (found := self.likely("context", context_ids, terminal)):
            return None
        warnings.warn(
            f"The contexts {found} are taken to mark what is missing, and are left out. Pass "
            f"missing={found} if they do, or missing=[] if they are ids.",
            stacklevel=3,
        )
        return {**self.declared, "context": [*self.values("context"), *found]}

    def check_amounts(self, role: str, numbers: Floats) -> None:
        """Refuse rewards whose only negative value is a marker such as -999."""
        if not self.trusts(role) and len(negative := numbers[numbers < 0]):
            lowest = negative.min()
            alone = lowest == negative.max() and len(negative) < np.count_nonzero(numbers >= 0)
            if alone and lowest <= _LOWEST_PENALTY and lowest in _NUMBERS:
                self.refuse(role, [int(lowest)], "as its only negative value")

    def check_ratings(self, numbers: Floats) -> None:
        """Refuse a -1 or the like below a scale of whole numbers, where it says "not rated"."""
        levels = np.unique(numbers[~np.isnan(numbers)])
        if np.count_nonzero(levels < 0) == 1 and not (levels % 1).any():
            self.check("reward", levels.astype(np.int64))

    def in_feature(self, role: str, numbers: Floats) -> tuple[float, ...]:
        """Return a feature's numeric markers: those declared, and a -999 far below all the rest.

        The latter need no word from the caller, since a model can still tell missing from present.
        """
        marks = [mark for mark in map(_as_number, self.values(role)) if not isinstance(mark, str)]
        low = np.isin(numbers, [number for number in _NUMBERS if number <= _LOWEST_PENALTY])
        if low.any() and not self.trusts(role):
            rest = numbers[~low & ~np.isnan(numbers)]
            if len(rest) and _FAR * rest.min() > numbers[low].max():
                marks += np.unique(numbers[low]).tolist()
        return tuple(sorted({float(mark) for mark in marks if not pd.isna(mark)}))

    def refuse(self, role: str, values: list[Any], where: str) -> NoReturn:
        """Raise about likely markers, and name the two choices."""
        raise ValueError(
            f"The {role} has {', '.join(map(repr, values))} {where}. If that marks a gap, "
            f"pass {self.option(role, values)} to leave it out. If it is a value like the others, "
            f"pass {self.option(role, [])}."
        )

    def option(self, role: str, values: list[Any]) -> str:
        """Show how to declare markers, in Python and on the command line."""
        role = _family(role)
        values = [*self.values(role), *values] if values else []
        words = [f'"{value}"' if re.search(r"[^-\w./]", str(value)) else value for value in values]
        if role == "context":
            return f"missing={values!r} ({' '.join(map(str, ['--missing', *words]))})"
        flags = " ".join(f"{role}={word}" for word in words or [""])
        return f"missing={{{role!r}: {values!r}}} (--missing {flags})"

    def check_log(self, context_ids: Array, action_ids: Array, terminal: Any = ()) -> None:
        """Refuse likely markers among the ids of a log, and warn of ids that look the same."""
        for role, ids in (("context", context_ids), ("action", action_ids)):
            self.check(role, ids, terminal if role == "context" else ())
            if ids.dtype == object:
                warn_of_twins(role, ids.tolist())


def _family(role: str) -> str:
    """Return the role under which a column's markers are declared."""
    role = role.partition(" ")[0]
    return {"next_context": "context", "arrival_reward": "reward"}.get(role, role)


def _is_marker_word(text: str) -> bool:
    return bool(_WORDS.fullmatch(text.lower()) or TOTAL.fullmatch(text))


def _listed(values: Any) -> tuple[Any, ...]:
    return tuple(values) if np.iterable(values) and not isinstance(values, str) else (values,)


def _as_number(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str) and re.fullmatch(r"-?(0|[1-9]\d{0,18})([.,]\d+)?", value):
        with suppress(ValueError):
            return int(value)
        return float(value.replace(",", "."))
    return value
