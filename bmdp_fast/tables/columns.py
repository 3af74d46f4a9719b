"""Which column of a table plays which role, whatever its author called it."""

import logging
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from bmdp_fast._support.arguments import check_choice, check_integer
from bmdp_fast.tables.markers import Markers, Missing
from bmdp_fast.tables.spelling import AS_VECTORS

_CONTEXTS = ("context", "observation obs", "state microstate s")
_TIMES = (
    "timestamp datetime eventtime createdat ts",
    "time",
    "date",
    "timetimestamp",
    "starttimestamp starttime startdate",
    "completetimestamp completetime endtimestamp endtime enddate",
)
# For each role, groups of usual names from the most to the least telling. The first group with a
# match decides, so beside "observation" a column "state" is taken for the latent truth. A
# name that ends in a point takes no ending: event_id numbers the events, and does not name them.
USUAL_NAMES = {
    "episode": (
        "episode",
        "trajectory traj ep eps rollout",
        "session sequence seq run",
        "caseconceptname",
        "case trace visit usersession",
    ),
    "step": ("step", "t timestep frame", *_TIMES),
    "context": (
        *_CONTEXTS,
        "from source src",
        "conceptname",
        "activity. activityname",
        "activity",
        "event. eventname eventtype page url",
    ),
    "action": ("action", "act a"),
    "reward": ("reward", "rew r"),
    "arrival_reward": ("arrivalreward",),
    "action_probability": (
        "actionprobability actionprobabilities actionprob",
        "behaviorprobability behaviourprobability behaviorprob behaviourprob loggingprob",
        "propensityscore pscore",
        "propensity propensities",
    ),
    "next_context": (),
    "count": ("count", "n frequency freq"),
    "terminal": ("terminal terminated termination isterminal isterminated",),
    "done": ("done isdone timeout truncated truncation istruncated timelimittruncated",),
    "last": ("islast",),
}
REWARD_NAMES = {
    "context": (*_CONTEXTS, "user", "customer visitor reviewer"),
    "action": (
        *USUAL_NAMES["action"],
        "item arm",
        "movie film product book song track article ad anime joke business isbn asin",
    ),
    "reward": (*USUAL_NAMES["reward"], "rating", "click clicked isclick", "score star bookrating"),
    "propensity": ("propensity propensities", "propensityscore pscore"),
    "action_probability": USUAL_NAMES["action_probability"][:2],
    "count": (),
}
# Every column that carries one of these counts.
FLAGS = ("terminal", "done", "last")
ID_ROLES = ("episode", "context", "action", "next_context", "id")
VECTOR_ROLES = ("context", "next_context", "action")
MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_PAIRS = {"from": "to", "source": "target", "src": "dst"}
_ENDINGS = ("", "s", "id", "ids", "idx", "index", "no", "nr", "num", "number")
_WEIGHT = re.compile(
    r"(sample|sampling|case|row|path|edge|transition|total|n|num)?"
    r"(counts?|cnt|weights?|wt|wgt|freq|frequency|occurrences?|conversions)|n|nobs|w|times|total"
    r"|(total|n|num|numberof)?(sessions|visits|cases|runs|trips|users|visitors|customers|journeys)"
    r"|totalnull|volume"
)
# Beside a path these say the same. Elsewhere they may describe a user, as num_reviews does.
_TALLY = re.compile(r"(?i)(n|nb|num|number)[ _]|.*[ _]count$")
_MAX_NAME = 200  # Characters that tell a name. A longer cell is data, and is slow to match.


def plain(name: object) -> str:
    """Reduce a header to lower-case letters and digits, without a unit in brackets."""
    return _plain(str(name)[:_MAX_NAME])


@lru_cache(2**14)
def _plain(name: str) -> str:
    text = re.sub(r"(?<=\w)\s*(\(.*\)|\[.*\])\s*$", "", name.casefold())
    return re.sub(r"[\W_]", "", re.sub(r"(?<=\w)'$", "prime", text))


@lru_cache(256)
def _spellings(names: str) -> set[str]:
    whole = {name.rstrip(".") for name in names.split()}
    return whole | {name + end for name in names.split() if name[1:] for end in _ENDINGS}


def role_of(name: str) -> str:
    """Return the role of a column, which for "done 2" is "done"."""
    return name.partition(" ")[0]


def is_time(name: object) -> bool:
    """Tell the name of a column of times from that of a column of step numbers."""
    return plain(name) in _spellings(" ".join(_TIMES))


def is_weight(name: object) -> bool:
    """Tell the name of a column that may say how often its row occurred."""
    return _WEIGHT.fullmatch(plain(name)) is not None


def date_beside(header: Sequence[Any], step: int) -> list[int]:
    """Return the position of the column of dates that goes with one of times, if there is one."""
    if not (clock := plain(header[step])).endswith("time"):
        return []
    dates = (clock.removesuffix("time") + "date", "date")
    return [at for at, name in enumerate(header) if plain(name) in dates][:1]


def step_series(header: Sequence[Any], member: Any = None) -> list[int]:
    """Return the positions of the longest series of names, such as y1, y2 or Jul.93, Aug.93.

    If several are as long there is none. `member` picks the series by one of its names.
    """
    series: dict[str, list[int]] = {}
    for at, name in enumerate(map(plain, header)):
        pattern = re.sub(rf"\d+|(?:{MONTHS})[a-z]*", "#", name)
        if "#" in pattern and not is_index(name):
            series.setdefault(pattern, []).append(at)
    found = [s for s in series.values() if member is None or member in (header[at] for at in s)]
    found.sort(key=len, reverse=True)
    if not found or [len(other) for other in found[1:2]] == [len(found[0])]:
        return []
    numbers = [re.findall(rf"\d+|{MONTHS}", plain(header[at])) for at in found[0]]
    if any(len(parts) != 1 or not parts[0].isdigit() for parts in numbers):
        return found[0]
    # Names that were sorted as text, with t10 before t2, are put back in order.
    names = [plain(header[at]) for at in found[0]]
    order = sorted(zip((int(parts[0]) for parts in numbers), found[0], strict=True))
    return [at for _, at in order] if names == sorted(names) else found[0]


def numbered_series(header: Sequence[Any], role: str) -> list[int]:
    """Return the positions of the parts of a vector, such as obs_0 and obs_1, by their numbers."""
    parts = [re.fullmatch(r"(\D+)(\d+)", plain(name)) for name in header]
    for known in map(_spellings, _CONTEXTS if role == "context" else USUAL_NAMES[role]):
        if found := [(int(m[2]), at) for at, m in enumerate(parts) if m and m[1] in known]:
            return [at for _, at in sorted(found)]
    return []


class VectorError(ValueError):
    """A source's observations are vectors, which only `read_trajectories` reads."""

    def __str__(self) -> str:
        return f"{self.args[0]} If the observations are vectors, use {AS_VECTORS}."


def next_names(context: str) -> str:
    """Name the next context after the context, so that "obs" is never paired with "next_state"."""
    stem = re.sub(r"(?<=..)ids?$", "", context)
    names = [f"next{stem} new{stem} {stem}next {stem}prime {stem}2 nextcontext"]
    names += [end + stem[len(start) :] for start, end in _PAIRS.items() if stem.startswith(start)]
    return " ".join([*names, "next"])


def next_column(name: str, positions: dict[str, int]) -> int | None:
    """Return the position of next_obs_0 or obs_0_next for obs_0, if there is one."""
    stem = name.rstrip("0123456789")
    spellings = [word + name[len(stem) :] for word in next_names(stem).split()] + [f"{name}next"]
    return next(
        (positions[word] for word in spellings if word in positions and "next" in word), None
    )


def is_index(name: object) -> bool:
    """Tell the row numbers that pandas, R and spreadsheets put in front."""
    return re.fullmatch(r"|unnamed\d+|index|idx|row|rownames|indexlevel0", plain(name)) is not None


class ColumnChoice(NamedTuple):
    """The position in `header` of each column to read. The first `n_own` are the source's own.

    `spare` names the columns that have no role, and so might be the episode's. `weights` names
    those that might say how often a row occurred.
    """

    roles: dict[str, int]
    header: list[Any]
    n_own: int
    spare: tuple[str, ...]
    weights: tuple[str, ...]
    spec: "TableSpec"


@dataclass(frozen=True)
class TableSpec:
    """The roles that a reader looks for, and what its caller said about the source.

    With no roles it takes every column, as a table of features does.
    """

    usual: Mapping[str, tuple[str, ...]]
    required: tuple[str, ...]
    chosen: Mapping[str, Any] = field(default_factory=dict)
    skipped: tuple[str, ...] = ()
    layout: str = "auto"
    names: Sequence[str] | None = None
    encoding: str | None = None
    markers: Markers = field(default_factory=Markers)
    vectors: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.names, str) or not (self.names is None or np.iterable(self.names)):
            raise TypeError(f"names must be a list with a name per column, got {self.names!r}.")
        try:
            b" ".decode(self.encoding or "utf-8", "ignore")
        except (LookupError, TypeError):
            raise ValueError(
                f"encoding {self.encoding!r} is unknown. Try 'cp1251' or 'gbk'."
            ) from None
        if not isinstance(self.chosen, Mapping):
            raise TypeError(
                f"columns must map roles to names, as in {{'context': 'word'}}; "
                f"got {self.chosen!r}."
            )
        for role in self.chosen:
            if role not in self.usual:
                raise ValueError(
                    f"columns has the unknown role {role!r}. The roles are "
                    f"{', '.join(self.usual)}, as in {{'context': 'word'}}."
                )

    @property
    def is_log(self) -> bool:
        """Whether the source is a log, and no table of rewards or of features."""
        return "episode" in self.usual

    @property
    def is_id_log(self) -> bool:
        """Whether the source is a log of ids, which alone may have another layout than a table."""
        return self.is_log and not self.vectors

    @property
    def names_columns(self) -> bool:
        """Whether the caller named a column, which says that the source is a table."""
        return any(name is not None for name in self.chosen.values())

    @property
    def vector_roles(self) -> tuple[str, ...]:
        """The roles that may have several columns, or an array in each row."""
        return VECTOR_ROLES if self.vectors else ()

    def candidates(self, header: Sequence[Any]) -> dict[str, list[int]]:
        """Return the positions that could play each role."""
        names = [plain(name) for name in header]
        found: dict[str, list[int]] = {}
        for role, wanted in self.chosen.items():
            if wanted is not None:
                found[role] = list(chain.from_iterable(_positions(header, _listed(wanted))))
        taken = {at for positions in found.values() for at in positions}
        if "T" in header and any(map(is_time, header)):  # Beside a time, it is a temperature.
            taken.add(list(header).index("T"))
        for role, groups in self.usual.items():
            if role in self.chosen:
                continue
            if role == "next_context" and len(_listed(self.chosen.get("context"))) > 1:
                places = {name: at for at, name in enumerate(names) if at not in taken}
                later = (next_column(names[at], places) for at in found["context"])
                found[role] = [at for at in later if at is not None]
                continue
            if role == "next_context" and found.get("context"):
                unpaired = (name for name in ("state", "obs", "observation") if name not in names)
                others = " ".join(f"next{name}" for name in unpaired)
                groups = (next_names(names[found["context"][0]]), others)
            if role == "context" and "next_context" in self.usual:
                groups = (*groups, "fromstate fromcontext sourcestate")
            for group in groups:
                known = _spellings(group)
                if hits := [at for at, n in enumerate(names) if n in known and at not in taken]:
                    found[role] = hits
                    break
        if "next_context" in self.usual and not found.get("next_context"):
            # In a table of steps these names mean something else.
            for role in {"count", "context"} & found.keys() - self.chosen.keys():
                if role == "count" or names[found[role][0]].startswith(tuple(_PAIRS)):
                    del found[role]
        return {role: positions for role, positions in found.items() if positions}

    def with_index(self, header: Sequence[Any], levels: Iterable[Any]) -> list[Any]:
        """Return the named levels of an index that count as columns: those with no rival."""
        levels = [level for level in levels if level not in (None, *header)]
        rivals = {at for found in self.candidates([*header, *levels]).values() for at in found[1:]}
        return [level for at, level in enumerate(levels, len(header)) if at not in rivals]

    def match(self, header: Sequence[Any], origin: str) -> dict[str, int]:
        """Return the position of each role that the table has."""
        if not self.usual:
            return _feature_columns(header, origin)
        found = self.candidates(header)
        if self.layout == "wide":
            return self._wide_columns(header, found, origin)
        listing = ", ".join(repr(name) for name in header[:20]) or "none"
        named = [name for wanted in self.chosen.values() for name in _listed(wanted)]
        for name, positions in zip(named, _positions(header, named), strict=True):
            if not positions:
                raise ValueError(f"{origin} has no column {name!r}. Its columns: {listing:.300}.")
        is_log, several = self.is_log, {*FLAGS, *self.vector_roles}
        # Columns that the caller lists for one role are the parts of one id.
        several |= {
            role
            for role in (*ID_ROLES, "count")
            if len(_listed(self.chosen.get(role))) == len(found.get(role, ())) > 1
        }
        if "context" in several - {*self.vector_roles} and "next_context" in found:
            if len(found["next_context"]) != len(found["context"]):
                raise ValueError(
                    f"{origin} must have a column of the next context for each column of the "
                    f"context. Name them with {option('next_context')}, once for each."
                )
            several.add("next_context")
        for role in self.required:
            if role not in found:
                problem = f"{origin} has no {role} column. Its columns: {listing:.300}. "
                problem += f"Name it with {option(role)}."
                if is_log and numbered_series(header, role):
                    raise VectorError(problem)
                if not is_log and len(header) > len(found) + 1:
                    problem += (
                        " If it is a grid, with a row per context and a column per action, pass "
                        'layout="matrix" (--layout matrix).'
                    )
                hinted = self.is_id_log and len(header) > len(found) + 1
                raise ValueError(str(VectorError(problem)) if hinted else problem)
        for role, positions in found.items():
            if len(positions) > 1 and role not in (*self.skipped, *several):
                first, second = (header[at] for at in positions[:2])
                parts = str(second).endswith("[1]")
                raise (VectorError if is_log and parts and role == "context" else ValueError)(
                    f"{origin} has two columns that could hold the {role}, {first!r} and "
                    f"{second!r}. Rename one, or choose with {option(role)}."
                )
        found = {role: at if role in several else at[:1] for role, at in found.items()}
        if "step" in found:
            found["step"] += date_beside(header, found["step"][0])
        return _numbered(found)

    def _wide_columns(
        self, header: Sequence[Any], found: dict[str, list[int]], origin: str
    ) -> dict[str, int]:
        ids = found.get("episode") or [at for at, name in enumerate(header) if plain(name) == "id"]
        ids = [] if self.chosen.get("episode", "") is None else ids
        ids = ids if "episode" in self.chosen else ids[:1]
        counts = found.get("count", [])
        steps = step_series(header, self.chosen.get("context"))
        if not any(character.isdigit() for name in header for character in plain(name)):
            others = [
                at
                for at, name in enumerate(header)
                if at not in (*ids, *counts) and not is_index(name)
            ]
            steps = steps if len(steps) > 1 else others
        if len(steps) < 2:
            raise ValueError(
                f"{origin} has no one series of columns, such as t1, t2, t3. Name the first column "
                f"of the series with {option('context')}."
            )
        return _numbered({"episode": ids, "context": steps, "count": counts})

    def select(self, own: Sequence[Any], origin: str, keys: Iterable[str] = ()) -> ColumnChoice:
        """Choose the columns to read, among a source's own and the `keys` of its folders."""
        header = [*own, *(key for key in keys if key not in own)]
        roles = self.match(header, origin)
        if self.usual:
            _log_choice(header, roles)
        used = set(roles.values())
        known = _spellings(" ".join(name for role in self.chosen for name in self.usual[role]))
        unused = [str(name) for at, name in enumerate(own) if at not in used and not is_index(name)]
        others = tuple(name for name in unused if plain(name) not in known)
        spare = () if "episode" in self.chosen else others
        # In a bare list of edges, a column of any name may be their weight.
        logged = "action" in roles and {"reward", *FLAGS} & roles.keys()
        edges = "next_context" in roles and not (logged or {"episode", "step"} & roles.keys())
        # A column such as "sessions" may count episodes, and not name them.
        guessed = (
            [header[roles["episode"]]] if "episode" in roles.keys() - self.chosen.keys() else []
        )
        weights = [str(name) for name in (*unused, *guessed) if is_weight(name)]
        if self.layout == "paths":
            weights += [name for name in unused if _TALLY.match(name) and name not in weights]
        if self.layout == "auto" and "next_context" not in roles:
            for name in filter(is_weight, guessed):
                raise unsure(origin, "episode", name)
        weights = [] if "count" in self.chosen else weights or [*others] * edges
        # Without episodes or actions, the skipped columns help to tell where an episode ends.
        skipped = self.skipped if {"episode", "action"} <= roles.keys() else ()
        roles = {role: at for role, at in roles.items() if role not in skipped}
        return ColumnChoice(roles, header, len(own), spare, tuple(weights), self)


def _listed(wanted: Any) -> list[Any]:
    return wanted if isinstance(wanted, list) else [wanted] * (wanted is not None)


def _positions(header: Sequence[Any], wanted: list[Any]) -> list[list[int]]:
    """Return the positions of each wanted name or, where it has none, of names spelled like it."""
    exact: dict[Any, list[int]] = {}
    alike: dict[str, list[int]] = {}
    for at, name in enumerate(header if wanted else ()):
        exact.setdefault(name, []).append(at)
        alike.setdefault(plain(name), []).append(at)
    return [exact.get(name) or alike.get(plain(name), []) for name in wanted]


def _numbered(found: dict[str, list[int]]) -> dict[str, int]:
    """Name the columns of a role "done", "done 2" and so on."""
    return {
        f"{role} {number}" if number > 1 else role: at
        for role, positions in found.items()
        for number, at in enumerate(positions, 1)
    }


def _log_choice(header: Sequence[Any], roles: dict[str, int]) -> None:
    """Say which columns were taken, unless their names make that plain."""
    used = set(roles.values())
    ignored = [n for at, n in enumerate(header) if at not in used and not is_index(n)]
    if ignored or any(plain(header[at]) != plain(role) for role, at in roles.items()):
        parts = groupby(roles, role_of)
        taken = ", ".join(f"{r}={'+'.join(str(header[roles[n]]) for n in own)}" for r, own in parts)
        rest = f" Ignored: {', '.join(map(str, ignored)):.200}." if ignored else ""
        logging.getLogger(__name__).info("Columns: %.300s.%s", taken, rest)


def _feature_columns(header: Sequence[Any], origin: str) -> dict[str, int]:
    """Return the id column as "id", and each feature as "feature NAME"."""
    known = _spellings(" ".join(["id", *REWARD_NAMES["context"], *REWARD_NAMES["action"]]))
    indexed = len(header) > 1 and is_index(header[0]) and plain(header[1]) in known - {"a", "s"}
    first = int(indexed)
    names = {f"feature {name}": at for at, name in enumerate(header) if at > first and name != ""}
    if not names:
        raise ValueError(
            f"{origin} must have a column of ids and then features, got {list(header)!r:.300}."
        )
    for name, times in Counter(name for name in header[first + 1 :] if name != "").items():
        if times > 1:
            raise ValueError(
                f"{origin} has {times} columns named {name!r}. Give each its own name."
            )
    return {"id": first, **names}


def option(role: str, name: str | None = "NAME") -> str:
    """Show how to name a column, in Python and on the command line."""
    return f"columns={{{role!r}: {name!r}}} (--column {role}={name or ''})"


def unsure(origin: str, role: str, name: Any) -> ValueError:
    """Return the error for a column whose name is usual for a role, and for other things too."""
    return ValueError(
        f"{origin} has the column {name!r}. If it holds the {role}, pass {option(role, name)}. "
        f"If not, name the column that does, or pass {option(role, None)}."
    )


GAPS = ("error", "split", "join")
LAYOUTS = ("auto", "lines", "sequence", "paths", "wide", "bandit", "matrix")
NUMBERS = ("reward", "arrival_reward", "action_probability")  # Counting has no use for these.

Columns = Mapping[str, Hashable | list[Hashable]] | None


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `bmdp_fast.read_episodes`, and whether the log is only being counted."""

    columns: Columns = None
    layout: str = "auto"
    gaps: str = "error"
    lag: int = 1
    terminal_contexts: Any = None
    terminated: bool = False
    names: Sequence[str] | None = None
    encoding: str | None = None
    missing: Missing = None
    sheets: Sequence[str] | None = None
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
    def spec(self) -> TableSpec:
        """The columns to look for."""
        return self.describe(TableSpec, usual=USUAL_NAMES, skipped=NUMBERS if self.counting else ())

    def describe(self, kind: type[TableSpec], **roles: Any) -> TableSpec:
        """Return a reader's `roles` together with what its caller said about the source."""
        return kind(
            required=("context",),
            chosen={} if self.columns is None else self.columns,
            layout=self.layout,
            names=self.names,
            encoding=self.encoding,
            markers=Markers.of(self.missing),
            **roles,
        )
