"""A table as people save it gives the same episodes as a clean one."""

import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pytest
from xopen import xopen

import bmdp_fast as bf

CLEAN = """\
episode,step,context,action,reward
1,0,café,3,0.5
1,1,NA,4,-1.25
1,2,007,,
2,0,null,3,2
2,1,nan,3,
2,2,café,,
"""
HEADER, *ROWS = CLEAN.splitlines()
R_ROWS = [",".join(cell or "NA" for cell in row.split(",")) for row in ROWS]


@pytest.fixture
def read(tmp_path):
    def read(content, name="log.csv", reader=bf.read_episodes, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return reader(path, **options)

    return read


def lines(*parts):
    return "\n".join(parts) + "\n"


def assert_is_the_clean_log(episodes):
    assert episodes.context_ids[episodes.contexts].tolist() == [
        *("café", "NA", "007"),
        *("null", "nan", "café"),
    ]
    assert episodes.offsets.tolist() == [0, 3, 6]
    assert episodes.episode_ids.tolist() == [1, 2]
    assert episodes.action_ids[episodes.actions].tolist() == [3, 4, 3, 3]
    np.testing.assert_array_equal(episodes.rewards, [0.5, -1.25, 2, np.nan])


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "double colons": CLEAN.replace(",", "::"),
    "quotes after spaces": lines(HEADER + ", note", *(row + ', "a, b"' for row in ROWS)),
    "long comment": lines(HEADER, *ROWS[:2], "# a, b, c, d, e, f", *ROWS[2:]),
    "bars": CLEAN.replace(",", "|"),
    "quoted decimal commas": CLEAN.replace("0.5", '"0,5"').replace("-1.25", '"-1,25"'),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.rstrip(),
    "blank rows": lines("", HEADER, "", *ROWS[:2], ",,,,", "  ", *ROWS[2:], "", ",,,,"),
    "title": lines("State of the study, autumn", "Exported by,me", "", HEADER, *ROWS),
    "title that is a usual name": lines("Observations", HEADER, *ROWS),
    "sep line": lines("sep=,", HEADER, *ROWS),
    "comments": lines("# state, as logged", HEADER, *ROWS[:2], "# a break", *ROWS[2:]),
    "header as a comment": lines("# " + HEADER, *ROWS),
    "header case and spaces": lines(" Episode ID ,STEP,Context ,Action,Reward (EUR)", *ROWS),
    "usual names": lines("trajectory,t,obs,act,r", *ROWS),
    "other usual names": lines("traj_id,timestep,state,a,rewards", *ROWS),
    "index column": lines("," + HEADER, *(f"{n},{row}" for n, row in enumerate(ROWS))),
    "R": lines(HEADER, *(f'"{n}",{row}' for n, row in enumerate(R_ROWS, 1))),
    "extra column": lines(HEADER + ",note", *(row + ',"a, b"' for row in ROWS)),
    "note over two lines": lines(HEADER + ",note", *(row + ',"a\nb"' for row in ROWS)),
    "shuffled rows": lines(HEADER, *(ROWS[n] for n in (4, 2, 0, 5, 1, 3))),
    "3.0 for 3": CLEAN.replace(",3,", ",3.0,").replace(",4,", ",4.0,").replace("\n1,", "\n1.0,"),
    "spaces after separators": CLEAN.replace(",", ", "),
    "all quoted": lines(*('"' + row.replace(",", '","') + '"' for row in (HEADER, *ROWS))),
    "trailing separators": lines(HEADER, *(row + ",," for row in ROWS)),
    "short last rows": CLEAN.replace(",,\n", "\n"),
    "files joined": lines(HEADER, *ROWS[:3], "\ufeff" + HEADER, *ROWS[3:]),
    "typographic minus and per cent": CLEAN.replace("-", "\u2212").replace("0.5", "50%"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode("utf-16")),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_saved_file_reads_like_the_clean_one(read, content):
    episodes = read(content)
    assert_is_the_clean_log(episodes)
    assert read(content, reader=bf.read_counts) == bf.TransitionCounts.from_episodes(episodes)


@pytest.mark.parametrize("name", ["log.txt", "log", "log.dat", "LOG.CSV"])
def test_a_header_makes_a_table_under_any_name(read, name):
    assert_is_the_clean_log(read(CLEAN, name))


def test_zstandard(tmp_path):
    with xopen(tmp_path / "log.csv.zst", "wb", threads=0) as file:
        file.write(CLEAN.encode())
    assert_is_the_clean_log(bf.read_episodes(tmp_path / "log.csv.zst"))


def test_a_cell_does_not_name_the_encoding(read):
    assert "café" in read(contexts("<meta charset=windows-1252>", "café")).context_ids


def test_zip_of_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "log.csv.zip", "w") as archive:
        archive.writestr("log.csv", CLEAN)
    assert_is_the_clean_log(bf.read_episodes(tmp_path / "log.csv.zip"))
    with zipfile.ZipFile(tmp_path / "log.csv.zip", "a") as archive:
        archive.writestr("sheet.xml", "")
    with pytest.raises(ValueError, match="Save a spreadsheet as CSV"):
        bf.read_episodes(tmp_path / "log.csv.zip")


def test_table_from_numpy_savetxt(tmp_path):
    rows = [[0, 0, 5], [0, 1, 70], [1, 0, 5], [1, 1, -2]]
    np.savetxt(tmp_path / "log.txt", rows, header="episode step state")
    episodes = bf.read_episodes(tmp_path / "log.txt")
    assert episodes.to_frame().to_numpy().tolist() == rows


def contexts(*cells):
    return lines("episode,context", *(f"0,{cell}" for cell in cells))


@pytest.mark.parametrize(
    "cells",
    [("7", "007"), ("7", "+7"), ("7", "0x7"), ("1000", "1e3"), ("1.5", "1.50"), ("1", "true")],
)
@pytest.mark.parametrize("before", [0, 3000])
def test_ids_that_parse_as_one_number_stay_apart(read, cells, before):
    episodes = read(contexts(*[cells[0]] * (before + 1), cells[1]))
    assert episodes.context_ids.tolist() == sorted(cells)


def test_long_integers_are_exact(read):
    ids = [-(2**63), 2**53 + 1, 2**53 + 2, 2**63 - 1]
    assert read(contexts(*ids)).context_ids.tolist() == ids
    assert read(contexts(1, 2**64 - 1)).context_ids.tolist() == ["1", str(2**64 - 1)]


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        (("1", "1.000"), "save it without separators"),
        (("1.001", "2.500"), "save it without separators"),
        (("1.23457E+11", "12"), "spreadsheet rounded"),
        (("0.12345", "0.98765", "0.55512"), "looks continuous"),
        (("café", "cafe\u0301"), "spell them alike"),
    ],
)
def test_doubtful_ids_are_kept_with_a_warning(read, cells, warning):
    with pytest.warns(UserWarning, match=warning):
        assert read(contexts(*cells)).context_ids.tolist() == sorted(cells)


@pytest.mark.parametrize(
    ("separator", "cells", "numbers"),
    [
        (";", ["1,234", "2"], [1.234, 2]),
        (";", ["1.234", "0,5"], [1234, 0.5]),
        (";", ["1.234", "0.5"], [1.234, 0.5]),
        (";", ["1.234,5", "1 000"], [1234.5, 1000]),
        ("\t", ["1,234", "0.5"], [1234, 0.5]),
        ("\t", ["1,234", "0,5"], [1.234, 0.5]),
        (",", ["TRUE", "n/a"], [1, np.nan]),
        (",", ["0.1234567890123456789", "1e-320"], [0.1234567890123456789, 1e-320]),
    ],
)
def test_the_column_decides_the_decimal_mark(read, separator, cells, numbers):
    rows = [["context", "reward"], ["a", cells[0]], ["b", cells[1]], ["c", ""]]
    np.testing.assert_array_equal(read(lines(*map(separator.join, rows))).rewards, numbers)


BAD = {
    "duplicate step": (CLEAN + "1,1,x,3,0\n", "line 8: episode 1 has step 1 twice; see .* line 3"),
    "gap": (CLEAN.replace("2,2,", "2,3,"), "line 7: episode 2 jumps from step 1 to 3.*split"),
    "no context": (CLEAN.replace("NA", ""), "line 3: the context is missing"),
    "no action": (CLEAN.replace("NA,4", "NA,"), "line 3: the action is missing"),
    "no episode": (CLEAN.replace("2,1,", ",1,"), "line 6: the episode is missing"),
    "no step": (CLEAN.replace("2,1,", "2,,"), "line 6: the step is missing"),
    "lines count blanks": ("t\n\n" + CLEAN.replace("\n1,1,NA", "\n\n1,1,"), "line 6: the context"),
    "word for a reward": (CLEAN.replace("0.5", "#DIV/0!"), "line 2: the reward '#DIV/0!'"),
    "infinite reward": (CLEAN.replace("0.5", "inf"), "line 2: the reward is infinite"),
    "bare decimal comma": (CLEAN.replace("1.25", "1,25"), "line 3: there are more cells"),
    "two decimal marks": (CLEAN.replace("-1.25", '"-1,25"'), "line 3: the reward '-1,25'"),
    "thousand or not": ('context,reward\na,"1,234"\nb,\n', "line 2: .* thousands separator"),
    "open quote": (CLEAN.replace("null", '"'), "line 5: a double quote is never closed"),
    "open quote in a note": (
        lines(HEADER + ",note", ROWS[0] + ',"a', *ROWS[1:]),
        "line 2: .* never closed",
    ),
    "XES": ('<?xml version="1.0"?>\n<log>\n</log>\n', "is XES or other XML"),
    "two lone quotes": (contexts("a", '"', "b", '"', "c"), "line 3: .* runs over several lines"),
    "no such column": (CLEAN.replace("context", "word"), "no context column.*'word'"),
    "two such columns": (CLEAN.replace("reward", "Context"), "two columns"),
    "no header": (lines(*ROWS), 'no context column.*layout="lines"'),
    "rows above the header": (lines(*ROWS[:2], HEADER, *ROWS[3:]), "line 1 looks like data"),
    "header only": (HEADER, "has no rows"),
    "empty": ("\n\n", "is empty"),
    "binary": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file"),
    "cut short": (gzip.compress(CLEAN.encode())[:-12], "damaged or cut short"),
}


@pytest.mark.parametrize(("content", "message"), BAD.values(), ids=BAD)
def test_bad_file_names_the_line_and_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_columns_can_be_named_and_left_out(read):
    content = lines("A title", "visit;page;state", "1;a;x", "1;b;y")
    columns = {"episode": "Visit", "context": "page"}
    assert read(content, columns=columns).context_ids.tolist() == ["a", "b"]
    assert read(CLEAN, columns={"action": None}).actions is None
    with pytest.raises(ValueError, match="no column 'word'"):
        read(CLEAN, columns={"context": "word"})
    with pytest.raises(ValueError, match="unknown role 'word'"):
        read(CLEAN, columns={"word": "context"})


def test_any_other_encoding_can_be_named(read):
    text = contexts("дом", "поиск")
    assert read(text.encode("cp1251"), encoding="cp1251").context_ids.tolist() == ["дом", "поиск"]
    with pytest.raises(ValueError, match="not all in the encoding"):
        read(text.encode("cp1251"), encoding="utf-8")
    with pytest.raises(ValueError, match="encoding 'klingon' is unknown"):
        read(text, encoding="klingon")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_first_accent_far_into_the_file(read, encoding):
    content = contexts(*["home"] * 30_000, "café").encode(encoding)
    counts = read(content, reader=bf.read_counts, chunk_size=1000)
    assert counts.context_ids.tolist() == ["café", "home"]


def test_files_joined_in_two_encodings_get_a_warning(read):
    with pytest.warns(UserWarning, match="spell them alike"):
        read(lines(HEADER, *ROWS[:3]).encode("cp1252") + lines(*ROWS[3:]).encode())


@pytest.mark.parametrize("separator", [",", "\t", ";", "::"])
def test_names_stand_in_for_a_header(read, separator):
    names = HEADER.split(",")
    for rows in (["# a comment", *ROWS], [HEADER, *ROWS]):
        assert_is_the_clean_log(read(lines(*rows).replace(",", separator), "log.dat", names=names))


def test_names_that_do_not_fit(read):
    with pytest.raises(ValueError, match=r"names has 2 names, but .* has 5 columns"):
        read(lines(*ROWS[:2]), names=["episode", "context"])
    with pytest.raises(ValueError, match="line 1 looks like a header"):
        read(CLEAN, names=["run", "t", "s", "a", "r"])
    with pytest.raises(TypeError, match="names must be a list"):
        read(CLEAN, names=HEADER)


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (contexts("New York", "New\xa0York"), "spell them alike"),
        ("context,action\na,buy\nb,Buy.\nc,\n", "spell them alike"),
    ],
)
@pytest.mark.parametrize("reader", [bf.read_episodes, bf.read_counts])
def test_twins_get_a_warning(read, content, warning, reader):
    with pytest.warns(UserWarning, match=warning):
        assert read(content, reader=reader).n_transitions == content.count("\n") - 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (contexts(1, "NA", 2), "'NA' among integers"),
        (contexts(0, -1, 2), "-1 below its other values"),
        ('"episode","state"\n1,"a"\n1,NA\n', "'NA' without quotes"),
    ],
)
@pytest.mark.parametrize("reader", [bf.read_episodes, bf.read_counts])
def test_markers_are_ids_only_if_the_caller_says_so(read, content, message, reader):
    with pytest.raises(ValueError, match=message):
        read(content, reader=reader)
    assert read(content, reader=reader, missing=[]).n_transitions == content.count("\n") - 2


def test_what_only_resembles_a_marker_gets_none(read):
    assert read(contexts(-1, 0, 1)).n_contexts == read(contexts(-2, -1, 5)).n_contexts == 3
    assert read('"episode","state"\n1,"a"\n1,"NA"\n').n_contexts == 2


def test_a_row_of_totals(read):
    with pytest.warns(UserWarning, match="line 8 looks like a row of totals, and is left out"):
        assert_is_the_clean_log(read(CLEAN + "Total,,,,1.25\n"))
    with pytest.raises(ValueError, match="line 4: this looks like a row of totals"):
        read("from,to,n\na,b,1\nb,a,2\nTotal,all,3\n", reader=bf.read_counts)
