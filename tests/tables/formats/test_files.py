"""Files without a header, JSON Lines, Parquet and NumPy files."""

import datetime
import decimal
import gzip
import json
import re
import uuid
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse as sp
from pyarrow import feather
from pyarrow.dataset import write_dataset

import bmdp_fast as bf
from bmdp_fast.tables.formats.files import is_larger, list_files


def paths(episodes):
    return [episode.context_ids[episode.contexts].tolist() for episode in episodes]


@pytest.fixture
def read(tmp_path):
    def read(text, name="log.txt", **options):
        (tmp_path / name).write_text(text)
        episodes = bf.read_episodes(tmp_path / name, **options)
        counts = bf.read_counts(tmp_path / name, chunk_size=2, **options)
        assert counts == bf.TransitionCounts.from_episodes(episodes)
        return paths(episodes)

    return read


def test_one_id_a_line_with_comments(read):
    text = "# state, by density\n#@ radius = 0.1\n3\n4\n# half way\n3\n12\n\n"
    assert read(text) == [[3, 4, 3, 12]]
    assert read("state\n3\n4\n") == read("3\r\n4", "log.csv") == [[3, 4]]
    assert read("state\nis\nthe\nstate\n") == [["state", "is", "the", "state"]]


def test_blank_line_between_ids_is_a_gap(read):
    with pytest.raises(ValueError, match="line 4: a blank row"):
        read("a\nb\n\nc\nd\n")
    assert read("a\nb\n\nc\nd\n", gaps="split") == [["a", "b"], ["c", "d"]]
    assert read("a\nb\n\nc\nd\n", gaps="join") == [["a", "b", "c", "d"]]


def test_blank_row_in_a_table_without_episodes_is_a_gap(read):
    text = "context,action\na,0\nb,1\n,\nc,0\nd,\n"
    with pytest.raises(ValueError, match="line 5: a blank row"):
        read(text, "log.csv")
    assert read(text, "log.csv", gaps="split") == [["a", "b"], ["c", "d"]]


def test_lag_pairs_every_id_with_a_later_one(read):
    assert read("0\n1\n2\n3\n4\n5\n6\n", lag=3) == [[0, 3, 6], [1, 4], [2, 5]]
    assert read("0 1 2\n3\n", lag=2) == [[0, 2], [1], [3]]
    assert read("0\n1\n", lag=10**12) == [[0], [1]]


def test_one_episode_a_line(read):
    assert read("# text\nthe state , a state\n\nNA  007\n") == [
        ["the", "state", ",", "a", "state"],
        ["NA", "007"],
    ]
    assert read("1,2,3\n2,1,\n4\n") == [[1, 2, 3], [2, 1], [4]]
    assert read("New York\tOslo\nOslo\tRome\tOslo\n") == [
        ["New York", "Oslo"],
        ["Oslo", "Rome", "Oslo"],
    ]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("0 0 5\n0 1 6\n1 0 5\n", "log.txt"),
        ("4,2,9\n1,7,7\n", "log.txt"),
        ("1,2\n3,4,5\n", "a.csv"),
    ],
)
def test_what_could_be_a_table_without_its_header_needs_a_layout(read, text, name):
    with pytest.raises(ValueError, match='layout="lines"'):
        read(text, name)
    assert len(read(text, name, layout="lines")) == text.count("\n")


def test_sentences_are_not_taken_for_a_header(read):
    assert len(read("the state of a session\nan action and a reward\n")) == 2


def test_a_late_line_with_several_ids_overturns_the_guess(read):
    with pytest.raises(ValueError, match="line 41 has several ids"):
        read("1\n" * 40 + "1 2 3\n")


def test_the_empty_cell_of_a_single_column_is_a_gap(read):
    assert read('context\na\n""\n"b,c"\n', "log.csv", gaps="split") == [["a"], ["b,c"]]


def test_layout_sequence_keeps_spaces_in_ids(read):
    assert read("New York\nOslo\n", layout="sequence") == [["New York", "Oslo"]]
    with pytest.raises(ValueError, match="layout must be one of"):
        read("a\n", layout="rows")


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_json_keeps_types_and_long_integers(read):
    big = 2**53 + 1
    steps = [{"episode": 0, "obs": big, "action": 1}, {"episode": 0, "obs": big + 1}]
    assert read(jsonl(*steps), "log.jsonl") == [[big, big + 1]]
    assert read(json.dumps(steps, indent=2), "log.json") == [[big, big + 1]]
    assert read(jsonl(["1", "2"], ["2"]), "log.ndjson") == [["1", "2"], ["2"]]


def test_flags_in_lists(read):
    flat = {"observations": [1, 2, 3, 4], "terminals": [False, True, False, False]}
    assert read(json.dumps(flat), "log.json") == [[1, 2], [3, 4]]
    one = {"observations": [1, 2, 3], "terminations": [False, True], "truncated": False}
    assert read(jsonl(one), "log.jsonl") == [[1, 2, 3]]


def test_json_with_an_episode_a_record(tmp_path):
    records = [
        {"observations": [1, 2, 3], "actions": ["a", "b"], "rewards": [0.5, None]},
        {"observations": [3, 1], "actions": ["b"], "rewards": [2]},
    ]
    (tmp_path / "log.jsonl").write_text(jsonl(*records))
    pd.DataFrame(records).to_parquet(tmp_path / "log.parquet")
    for name in ("log.jsonl", "log.parquet"):
        episodes = bf.read_episodes(tmp_path / name)
        assert paths(episodes) == [[1, 2, 3], [3, 1]]
        assert episodes.action_ids[episodes.actions].tolist() == ["a", "b", "b"]
        np.testing.assert_array_equal(episodes.rewards, [0.5, np.nan, 2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"context": 1}\n\n{"context": 2\n', "line 3: not valid JSON"),
        (jsonl({"obs": [1, 2, 3], "action": [0]}), "line 1: the episode has 3 contexts and 1 of"),
        (jsonl({"episode": 0, "obs": [1, 2.5], "action": 0}), "vectors, use read_trajectories"),
    ],
)
def test_bad_json(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text, "log.jsonl")


def test_parquet_integers_with_gaps_are_exact(tmp_path):
    actions = pd.array([2**53 + 1, 2**53 + 2, None], dtype="Int64")
    pd.DataFrame({"context": [1, 2, 1], "action": actions}).to_parquet(tmp_path / "log.parquet")
    assert bf.read_episodes(tmp_path / "log.parquet").action_ids.tolist() == [2**53 + 1, 2**53 + 2]


@pytest.mark.parametrize(("kind", "suffix"), [("parquet",) * 2, ("csv",) * 2, ("ipc", "feather")])
@pytest.mark.parametrize("actions", [[0, 12, 0, None], ["1", "a/b", "1", None]])
def test_columns_in_folder_names(tmp_path, kind, suffix, actions):
    table = pa.table(
        {"episode": [7] * 4, "step": range(4), "context": [1, 2, 1, 3], "action": actions}
    )
    folder = tmp_path / "t=0.5"
    layout = {"partitioning": ["action", "episode"], "partitioning_flavor": "hive"}
    write_dataset(table, folder, format=kind, basename_template=f"{{i}}.{suffix}", **layout)
    expected = bf.Episodes.from_frame(table)
    for source in (folder, sorted(folder.rglob(f"*.{suffix}"))):
        assert bf.read_episodes(source).to_frame().equals(expected.to_frame())
        assert bf.read_counts(source) == bf.TransitionCounts.from_episodes(expected)


def test_excel_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "log.xlsx"
    book.active.append(["Exported in March"])
    sheet = book.create_sheet("Events")
    for row in (
        ["A title"],
        [],
        ["Case ID", "Activity", "Date", "Time", "Reward"],
        [1, "007", datetime.date(2024, 3, 2), datetime.time(8)],
        [1, "NA", datetime.date(2024, 3, 1), datetime.time(17, 30), 0.5],
    ):
        sheet.append(row)
    book.save(path)
    log = bf.read_episodes(path)
    assert (paths(log), log.rewards.tolist()) == ([["NA", "007"]], [0.5])
    sheet["E5"] = "#DIV/0!"
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(ValueError, match=r"tables in the sheets \['Events', 'Events Copy'\]"):
        bf.read_episodes(path)
    with pytest.raises(ValueError, match="sheet 'Events', line 5: the reward '#DIV/0!'"):
        bf.read_episodes(path, sheets=["Events"])


def test_a_small_file_that_claims_a_huge_size_is_refused(tmp_path):
    head = "%%MatrixMarket matrix {} integer general\n"
    for name, text in {
        "wide.mtx": head.format("coordinate") + "2000000000 2000000000 1\n1 2 3\n",
        "long.mtx": head.format("coordinate") + "2 2 9000000000\n1 2 3\n",
        "dense.mtx": head.format("array") + "900000 900000\n1\n",
    }.items():
        (tmp_path / name).write_text(text)
    sp.save_npz(tmp_path / "wide.npz", sp.coo_array(([1], ([0], [1])), shape=(10**9,) * 2))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="claims"):
            bf.read_counts(path)
    np.save(tmp_path / "empty.npy", np.empty((10**12, 0)))
    with pytest.raises(ValueError, match="no rows"):
        bf.read_episodes(tmp_path / "empty.npy")


def test_names_for_the_columns_of_an_array(tmp_path):
    np.save(tmp_path / "log.npy", [[0, 5], [0, 6], [1, 5]])
    assert paths(bf.read_episodes(tmp_path / "log.npy", names=["episode", "obs"])) == [[5, 6], [5]]


def test_numpy_arrays(tmp_path):
    file = tmp_path / "log.npy"
    for array, expected in [
        (np.array([3, 4, 3], np.uint8), [[3, 4, 3]]),
        (np.array([[3.0], [4.0]]), [[3, 4]]),
        (np.array([["a", "b", "c"], ["c", "b", "a"]]), [["a", "b", "c"], ["c", "b", "a"]]),
        (np.array([(0, b"x"), (0, b"y")], [("episode", "i4"), ("state", "S1")]), [["x", "y"]]),
    ]:
        np.save(file, array)
        assert paths(bf.read_episodes(file)) == expected
        whole = bf.TransitionCounts.from_episodes(bf.read_episodes(file))
        assert bf.read_counts(file, chunk_size=1) == whole


def test_square_array_could_be_counts(tmp_path):
    np.save(tmp_path / "log.npy", [[1, 2], [3, 4]])
    with pytest.raises(ValueError, match="square"):
        bf.read_counts(tmp_path / "log.npy")
    assert paths(bf.read_episodes(tmp_path / "log.npy", layout="lines")) == [[1, 2], [3, 4]]


def test_numpy_archives(tmp_path):
    np.savez(tmp_path / "a.npz", observations=[[1, 2, 3], [3, 2, 2]], actions=[[0, 1], [1, 1]])
    assert bf.read_episodes(tmp_path / "a.npz").actions.tolist() == [0, 1, 1, 1]
    np.savez(tmp_path / "b.npz", observations=[1, 2, 3, 4], timeouts=[0, 1, 0, 1])
    assert paths(bf.read_episodes(tmp_path / "b.npz")) == [[1, 2], [3, 4]]


@pytest.mark.parametrize("name", ["log.npy", "log.npz"])
def test_pickled_arrays_are_not_opened(tmp_path, name):
    ragged = np.array([[1, 2], [3]], dtype=object)
    (np.save if name == "log.npy" else np.savez)(tmp_path / name, ragged)
    with pytest.raises(ValueError, match="without pickled objects"):
        bf.read_episodes(tmp_path / name)


def test_count_matrices(tmp_path):
    matrix = sp.csr_array([[0, 5, 1], [2, 0, 0], [0, 0, 0]])
    sp.save_npz(tmp_path / "counts.npz", matrix)
    scipy.io.mmwrite(tmp_path / "counts.mtx", matrix)
    for source in (tmp_path / "counts.npz", tmp_path / "counts.mtx", matrix):
        counts = bf.read_counts(source, terminal_contexts=["2"])
        assert counts == bf.TransitionCounts.from_matrices(matrix, terminal_contexts=[2])
    for name in ("counts.npz", "counts.mtx"):
        with pytest.raises(ValueError, match="Read it with read_counts"):
            bf.read_episodes(tmp_path / name)
    with pytest.raises(ValueError, match="no steps to skip"):
        bf.read_counts(matrix, lag=2)


def test_stray_text_in_a_matrix_market_file_does_not_crash(tmp_path):
    path, text = (
        tmp_path / "a.mtx",
        "%%MatrixMarket matrix coordinate integer general\n2 2 1\n1 2 3",
    )
    path.write_text(text + " ")
    assert bf.read_counts(path).n_transitions == 3
    path.write_text(text + "\0\n")
    with pytest.raises(ValueError, match=r"a\.mtx"):
        bf.read_counts(path)


def test_folders_and_lists(tmp_path):
    for name, text in {"run10.txt": "5\n6\n", "run2.txt": "1\n2\n", "_log.txt": "x\n"}.items():
        (tmp_path / name).write_text(text)
    assert paths(bf.read_episodes(tmp_path)) == [[1, 2], [5, 6]]
    assert paths(bf.read_episodes([tmp_path / "run10.txt", tmp_path / "_log.txt"])) == [
        ["5", "6"],
        ["x"],
    ]
    (tmp_path / "labels.csv").write_text("context\n1\n")
    with pytest.raises(ValueError, match=r"one format, but has \.csv and \.txt"):
        bf.read_episodes(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"nothing\.csv"):
        bf.read_episodes(tmp_path / "nothing.csv")
    with pytest.raises(TypeError, match="path must be"):
        bf.read_episodes(3)


@pytest.mark.parametrize("separator", [",", "\t", ";", "|", " "])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("cells", [["7"] * 9, ["ann", "2024-03-01 10:00:00", "Paid Search"]])
def test_a_table_is_never_read_as_sentences(read, separator, header, cells):
    top = [[f"c{letter}" for letter in "abcdefghi"[: len(cells)]]] * header
    with pytest.raises(ValueError, match="no context column"):
        read("".join(separator.join(row) + "\n" for row in [*top, *[cells] * 4]), "log.dat")


def test_aligned_columns_of_words_are_no_sentences(read):
    with pytest.raises(ValueError, match="no context column"):
        read("who  channel\n1  Paid Search\n1  Email\n2  Some Other Site\n")
    with pytest.raises(ValueError, match="no context column"):
        read("who\twhen\twhere\nann\t1 Mar\thome\nbob\t2 Mar\n")


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_sheets_are_read_as_files_are(tmp_path):
    top = ["episode", "step", "context"]
    path = workbook(tmp_path / "a.xlsx", x=[top, [1, 0, "a"]], y=[top, [1, 1, "b"], [2, 0, "c"]])
    assert paths(bf.read_episodes(path, sheets=["x", "y"])) == [["a", "b"], ["c"]]
    assert bf.read_counts(path, sheets=["x", "y"]).n_transitions == 1
    with pytest.raises(ValueError, match="tables in the sheets"):
        bf.read_episodes(workbook(path, x=[top, [1, 0, "a"]], more=[[1, 1, "b"]]))


def test_a_formula_gives_its_stored_result_or_an_error(tmp_path):
    rows = [["context", "reward", "episode", "note"], ["a", "=2*3", 1, "=1"], ["b", None, 1]]
    path = workbook(tmp_path / "a.xlsx", log=rows)

    def with_result(result, *, calculated):
        with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
            for name in old.namelist():
                text = re.sub(r"(?<=2\*3</f>)<v ?(/|></v)>", result, old.read(name).decode())
                new.writestr(name, text.replace('fullCalcOnLoad="1"', "") if calculated else text)
        return bf.read_episodes(tmp_path / "b.xlsx").rewards.tolist()

    assert with_result("<v>6</v>", calculated=True) == [6]
    assert with_result("<v>0</v>", calculated=True) == [0]
    for placeholder in ("<v/>", "<v>0</v>"):
        with pytest.raises(ValueError, match="line 2: the reward is a formula with no stored"):
            with_result(placeholder, calculated=False)


def test_an_index_in_parquet_s_metadata(tmp_path):
    frame = pd.DataFrame({"context": list("dcba")}, index=pd.RangeIndex(3, -1, -1, name="step"))
    frame.to_parquet(tmp_path / "log.parquet")
    assert paths(bf.read_episodes(tmp_path / "log.parquet")) == [list("abcd")]
    counts = bf.read_counts(tmp_path / "log.parquet", chunk_size=3)
    assert counts == bf.read_counts(frame)


@pytest.mark.filterwarnings("ignore:.*[Ff]eather")
def test_arrow_streams_and_the_first_feather(tmp_path):
    table = pa.table({"episode": [1, 1], "context": ["a", "b"]})
    feather.write_feather(table, tmp_path / "old.feather", version=1)
    with pa.ipc.new_stream(str(tmp_path / "log.arrow"), table.schema) as stream:
        stream.write(table)
    for path in tmp_path.iterdir():
        assert paths(bf.read_episodes(path)) == [["a", "b"]]


def test_ids_from_a_database(tmp_path):
    key, contexts = uuid.UUID(int=2**100), [decimal.Decimal(7), decimal.Decimal(2**60 + 1)]
    table = pa.table({"episode": pa.array([key.bytes] * 2, pa.uuid()), "context": contexts})
    pq.write_table(table, tmp_path / "log.parquet")
    log = bf.read_episodes(tmp_path / "log.parquet")
    assert (paths(log), log.episode_ids.tolist()) == ([[7, 2**60 + 1]], [str(key)])


def test_a_column_that_is_not_read_may_have_any_type():
    frame = pl.DataFrame({"episode": [1, 1], "context": ["a", "b"]}).with_columns(
        tags=pl.Series([["x"], ["y"]], dtype=pl.List(pl.Categorical)), big=pl.lit(1, pl.Int128)
    )
    assert paths(bf.Episodes.from_frame(frame)) == [["a", "b"]]
    assert bf.read_counts(frame).n_transitions == 1
    assert len(bf.Trajectories.from_frame(frame, columns={"context": ["context"]})) == 1


def test_polars_categories():
    frame = pl.DataFrame({"context": pl.Series(["b", "a"], dtype=pl.Categorical)})
    assert paths(bf.Episodes.from_frame(frame)) == [["b", "a"]]


def test_an_array_for_each_episode(tmp_path):
    np.savez(tmp_path / "ids.npz", first=[1, 2, 3], second=[3, 1])
    assert paths(bf.read_episodes(tmp_path / "ids.npz", layout="lines")) == [[1, 2, 3], [3, 1]]
    runs = np.random.default_rng(0).normal(size=(3, 4, 2))
    np.savez(tmp_path / "runs.npz", *runs)
    log = bf.read_trajectories(tmp_path / "runs.npz", layout="lines")
    assert log.lengths.tolist() == [4] * 3
    np.testing.assert_array_equal(log.observations, runs.reshape(-1, 2))


def test_a_header_longer_than_a_block(tmp_path, monkeypatch):
    monkeypatch.setattr("bmdp_fast.tables.formats.blocks.SAMPLE_BYTES", 500)
    table = pd.DataFrame(np.arange(1200).reshape(12, 100) % 7).add_prefix("pixel_")
    table.assign(episode=np.arange(12) // 4).to_csv(tmp_path / "log.csv", index=False)
    np.testing.assert_array_equal(bf.read_trajectories(tmp_path / "log.csv").observations, table)


def test_long_rows_are_read_up_to_the_limits(read, monkeypatch):
    note = "x" * 9 * 10**6
    assert read(f"episode,context,note\n1,a,{note}\n1,b,\n", "log.csv") == [["a", "b"]]
    with pytest.raises(ValueError, match="an id may have 65,536"):
        read(f"episode,context\n1,a\n1,{note[:70_000]}\n", "log.csv")
    monkeypatch.setattr("bmdp_fast.tables.formats.blocks.MAX_LINE_BYTES", 2**20)
    monkeypatch.setattr("bmdp_fast.tables.formats.blocks.MAX_WHOLE_BYTES", 2**20)
    with pytest.raises(ValueError, match="a line of more than 1 MB"):
        read(f"episode,context\n1,{note}", "log.csv")
    with pytest.raises(ValueError, match="more than 1 MB of text"):
        read("[1,\n" * 10**6, "log.json")


def test_a_log_s_size_is_that_of_its_text(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"1\n" * 50_000))
    pd.DataFrame({"context": [1] * 6250}).to_parquet(tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        files = list_files(path)
        assert (is_larger(files, 99_999), is_larger(files, 100_000)) == (True, False)


@pytest.mark.parametrize("mark", [",", ";", "|", "\t"])
def test_ids_with_spaces_between_separators(read, mark):
    baskets = [["whole milk", "tea", "ice cream"], ["brown bread"], ["tea", "whole milk"]]
    text = "".join(mark.join(basket) + "\n" for basket in baskets)
    assert read(text, layout="lines") == baskets


def test_row_names_from_r_need_not_start_at_one(read):
    assert read('"episode","context"\n"140",1,"a"\n"143",1,"b"\n') == [["a", "b"]]
    with pytest.raises(ValueError, match="more cells than the header"):
        read("episode,context\n140,1,a\n143,1,b\n", "log.csv")


def test_json_as_pandas_writes_it_by_default(read):
    frame = pd.DataFrame({"episode": [1, 1, 2], "context": ["b", "a", "c"]})
    assert read(frame.to_json(), "log.json") == [["b", "a"], ["c"]]
