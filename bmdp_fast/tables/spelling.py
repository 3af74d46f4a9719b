"""How ids and numbers are spelled in text files, which have no types."""

import re
import unicodedata
import warnings
from contextlib import suppress

import numpy as np

from bmdp_fast._kernels.types import Array

MISSING_MARKS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "-", "\\n"})
# What R, pandas, spreadsheets and databases write for an empty cell.
NULLS = frozenset({"NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"})
UNCALCULATED = "#UNCALCULATED!"  # What stands in a workbook's text for a formula with no result.
MAX_ID_LENGTH = 2**16  # Far beyond any address. A longer cell is a document, or a damaged file.
MAX_NUMBER_LENGTH = 400  # The largest float has 309 digits. Matching longer text can take minutes.
_SPACES = re.compile(r"[^\S\n]")
_FULL_WIDTH = {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}
_TRUTH = {"true": "1", "false": "0", "t": "1", "f": "0", "yes": "1", "no": "0"}

# Exactly three zeros could be a thousand, so "1.000" is not taken for 1.
_INTEGER = re.compile(r"(0|-?[1-9][0-9]{0,18})(?:[.,](?:0{1,2}|0{4,}))?")
_INTEGERS = re.compile(r"(?:(?:0|[1-9][0-9]{0,17})\n)*+")
_SAVETXT = re.compile(r"-?[0-9]\.[0-9]{15,}e\+(0[0-9]|1[0-4])")
_ROUNDED = re.compile(r"[1-9][.,][0-9]{1,5}E\+[0-9]{2}")
_DECIMAL = re.compile(r"-?[0-9]+[.,][0-9]{4,}([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}([.,\s'][0-9]{3})+")
_THOUSAND = re.compile(r"[1-9][0-9]{0,2}[.,\xa0\u202f][0-9]{3}")  # Unlike an address or a tuple.
_FORMULA = re.compile(r"'*[=+\-@]")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|[-+]?inf(inity)?")
_GROUPED = {
    ".": re.compile(r"[-+]?[1-9][0-9]{0,2}(\.[0-9]{3})+(,[0-9]*)?"),
    ",": re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?"),
}
AS_VECTORS = "read_trajectories (--vectors) or Trajectories.from_frame"
NO_NUMBER = "is not a number like the others in its column. Correct it, or empty the cell."


class CellError(ValueError):
    """A value cannot be read. The caller knows which row holds it."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(position, problem)
        self.position, self.problem = position, problem


def _is_enclosed(text: str) -> bool:
    return len(text) > 2 and text[0] == text[-1] == "'"


def _needs_enclosing(text: str) -> bool:
    """Tell an id that trimming or a line break would damage, or that would pass for such a one."""
    while not (_FORMULA.match(text) and text[-1] == "'"):
        if not _is_enclosed(text):
            return text != text.strip() or "\n" in text or "\r" in text
        text = text[1:-1]
    return True


def escape(text: str) -> str:
    """Spell a text id so that a spreadsheet keeps it as text, and `unescape` restores it."""
    if _needs_enclosing(text):
        return f"'{text}'"
    return f"'{text}" if _FORMULA.match(text) else text


def unescape(text: str) -> str:
    """Undo `escape`."""
    if not text.startswith("'"):
        return text
    if _is_enclosed(text):
        return text[1:-1] if _needs_enclosing(text[1:-1]) else text
    return text[1:] if _FORMULA.match(text) else text


def _integer(text: str) -> int | None:
    if match := _INTEGER.fullmatch(text):
        return number if -(2**63) <= (number := int(match[1])) < 2**63 else None
    if _SAVETXT.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    return None


def as_integers(texts: list[str]) -> Array | None:
    """Return the integers that all the texts spell, or None. "3.0" is one and "007" is not."""
    joined = "\n".join([*texts, ""])
    if _INTEGERS.fullmatch(joined) and joined.count("\n") == len(texts):
        return np.array(texts, dtype=np.int64)
    numbers = []
    for text in texts:
        if (number := _integer(text)) is None:
            return None
        numbers.append(number)
    return np.array(numbers, dtype=np.int64)


def parse_ids(name: str, texts: list[str], n_rows: int, *, keep_text: bool) -> Array:
    """Return the ids that the distinct, trimmed cells of a column spell."""
    if not keep_text:
        if (integers := as_integers(texts)) is not None:
            return integers
        _warn_of_damage(name, texts, n_rows)
    for position, text in enumerate(texts):
        if len(text) > MAX_ID_LENGTH:
            limit = f"{len(text):,} characters, and an id may have {MAX_ID_LENGTH:,}"
            raise CellError(position, f"the {name} {text!r:.40} has {limit}.")
        if ("\n" in text or "\r" in text) and not _is_enclosed(text):
            raise CellError(
                position,
                f"the {name} {text!r:.40} runs over several lines. Look for a lone double quote, "
                'and write it as """".',
            )
    return np.array([unescape(text) for text in texts], dtype=object)


def _warn_of_damage(name: str, texts: list[str], n_rows: int) -> None:
    """Warn of a column that looks like numbers, and was not read as such."""
    others = []
    for text in texts:
        if _integer(text) is None:
            if text.lower() not in MISSING_MARKS and not text.lstrip("-")[:1].isdigit():
                return
            others.append(text)
    if any(text.lower() in MISSING_MARKS for text in others):
        return
    if all(map((_THOUSANDS if len(others) < len(texts) else _THOUSAND).fullmatch, others)):
        problem = f"has {others[0]!r}. If that is an integer, save it without separators"
    elif rounded := next(filter(_ROUNDED.fullmatch, others), None):
        problem = f"has {rounded!r}. If a spreadsheet rounded long ids, export them again as text"
    elif 2 * sum(1 for text in others if _DECIMAL.fullmatch(text)) > n_rows:
        problem = f"looks continuous. If it is, discretise it or use {AS_VECTORS}"
    else:
        return
    warnings.warn(f"The {name} column is read as text ids, but {problem}.", stacklevel=2)


def warn_of_twins(name: str, texts: list[str]) -> None:
    """Warn of ids that look the same. Words may differ in case, but actions hardly do."""
    if name != "action" and "".join(texts).isascii():
        return
    seen: dict[str, str] = {}
    for text in texts:
        key = text
        with suppress(UnicodeError):  # Joining files in two encodings garbles the ids of one.
            key = text.encode("cp1252").decode()
        key = _SPACES.sub(" ", unicodedata.normalize("NFC", key)).replace("\u200b", "")
        if name == "action" and len(key) > 1:
            key = unicodedata.normalize("NFKC", key).lower().removesuffix(".")
        if seen.setdefault(key, text) != text:
            warnings.warn(
                f"The {name} column has both {seen[key]!a} and {text!a}, which are read as two "
                "ids. If they are one, spell them alike.",
                stacklevel=2,
            )
            return


def parse_numbers(
    name: str, texts: list[str], *, semicolons: bool, problem: str = NO_NUMBER
) -> Array:
    """Return the numbers that the cells of a column spell, with NaN for a missing one.

    The column as a whole decides whether a comma or a point is its decimal mark.
    """
    cells = [_tidy(text) for text in texts]
    thousands = "." if _decimal_mark(name, texts, cells, semicolons) == "," else ","
    numbers = np.full(len(cells), np.nan)
    for position, cell in enumerate(cells):
        if cell in MISSING_MARKS:
            continue
        digits = cell.removesuffix("%")
        if thousands in digits:
            grouped = _GROUPED[thousands].fullmatch(digits)
            digits = digits.replace(thousands, "") if grouped else "?"
        if not _NUMBER.fullmatch(digits := digits.replace(",", ".")):
            raise CellError(position, f"the {name} {texts[position]!r:.40} {problem}")
        numbers[position] = float(digits) / (100 if cell.endswith("%") else 1)
    return numbers


def are_words(texts: list[str]) -> bool:
    """Tell the distinct cells of a column of text from those of numbers with a few slips."""
    cells = [cell for cell in map(_tidy, texts) if cell not in MISSING_MARKS]
    numbers = sum(1 for cell in cells if _NUMBER.fullmatch(re.sub("[.,]|%$", "", cell)))
    return 2 * numbers <= len(cells) > 0


def _tidy(text: str) -> str:
    if len(text) > MAX_NUMBER_LENGTH:
        return "?"
    text = text if text.isascii() else text.translate(_FULL_WIDTH)
    text = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    if not text.replace(".", "").isdigit():
        text = re.sub(r"(?<=[0-9])[\s'\u2019](?=[0-9]{3}(?![0-9])|%)", "", text)
    return _TRUTH.get(text, text)


def _decimal_mark(name: str, texts: list[str], cells: list[str], semicolons: bool) -> str:
    doubtful = None
    for position, cell in enumerate(cells):
        last = max(cell.rfind("."), cell.rfind(","))
        if last < 0:
            continue
        mark = cell[last]
        if not _GROUPED[mark].fullmatch(cell):
            return mark
        if cell.count(mark) > 1:
            return "." if mark == "," else ","
        # "1,234" is a decimal among semicolons, and "1.234" everywhere else.
        if doubtful is None and (mark == ",") != semicolons:
            doubtful = position
    if doubtful is not None:
        raise CellError(
            doubtful,
            f"the {name} {texts[doubtful]!r} could have a decimal mark or a thousands separator. "
            "Save the file with commas between cells, decimal points and no thousands separators.",
        )
    return "," if semicolons else "."
