"""Event logs: their usual names, and dates in any spelling that cannot be misread."""

import pandas as pd
import pytest

import bmdp_fast as bf


@pytest.fixture
def read(tmp_path):
    def read(header, *rows, **options):
        path = tmp_path / "log.csv"
        path.write_text("\n".join([header, *rows, ""]))
        log = bf.read_episodes(path, **options)
        assert bf.read_counts(path, **options) == bf.TransitionCounts.from_episodes(log)
        return "".join(log.context_ids[log.contexts])

    return read


@pytest.mark.parametrize(
    "header",
    [
        "case:concept:name,concept:name,time:timestamp,org:resource",
        "Case ID,Activity,Start Timestamp,Complete Timestamp",
        "case,event,time,event_id",
        "session_id,page,ts,user",
    ],
)
def test_usual_names_and_equal_times(read, header):
    rows = "1,c,2024-01-02,x", "2,d,2023-01-01,x", "1,b,2024-01-02,x", "1,a,2024-01-01,x"
    assert read(header, *rows) == "acbd"


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("2024/03/04 14:00", "2024/03/05 9:00"),
        ("2024-03-04T14:00:00+05:00", "2024-03-04T10:00:00.5Z"),
        ("2024-03-04 09:00:00 UTC", "2024-03-04 10:00:00 UTC"),
        ("30 Jan 2024 14:00", "5 Feb 2024 09:00"),
        ('"May 30, 2024 11:00 AM"', '"May 30, 2024 1:00 PM"'),
        ("2023-12", "2024-01"),
        ("20240131T2300", "20240201T0100"),
        ("31/Jan/2024:09:00:00 +0000", "01/Feb/2024:08:00:00 +0000"),
        ("12/31/99", "1/1/00"),
        ("30-Jan-24", "02-Feb-24"),
        ("31.01.2024", "01.02.2024"),
        ("1/31/2024 9:00", "2/1/2024 8:00"),
        ("1/31/24", "2/1/24"),
        ("01/02/2024 09:00", "01/02/2024 10:00"),
        ("1709560800", "1709629200"),
        ("20240131", "20240201"),
    ],
)
def test_spellings(read, earlier, later):
    assert read("case,activity,timestamp", f"1,b,{later}", f"1,a,{earlier}") == "ab"


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("01/02/2024", "02/01/2024"), "more than one order"),
        (("24-02-01", "23-02-05"), "more than one order"),
        (("13/01/2024", "01/13/2024"), "day first in some rows"),
        (("2024-01-02", "01/02/2024"), "line 3: the step '01/02/2024'"),
        (("2024-01-02", "2024-02-30"), "line 3: the step '2024-02-30'"),
        (("23:50", "00:10"), "line 3: the time goes from 23:50 to 00:10"),
    ],
)
def test_dates_that_leave_the_order_in_doubt(read, cells, message):
    rows = [f"1,{name},{cell}" for name, cell in zip("ab", cells, strict=True)]
    with pytest.raises(ValueError, match=message):
        read("case,activity,date", *rows)
    assert read("case,activity,date", *rows, columns={"step": None}) == "ab"


@pytest.mark.parametrize("convert", [str, pd.to_timedelta, lambda t: pd.Timestamp(t).time()])
def test_date_and_time_in_two_columns(read, convert):
    assert read("case,activity,Time,Date", "1,b,9:00,5 Mar 2024", "1,a,14:00,4 Mar 2024") == "ab"
    assert (
        read("case,event,date,time", "1,b,20240305,900", "1,a,20240304,1400", gaps="join") == "ab"
    )
    dates = pd.to_datetime(["2024-03-05", "2024-03-04", "2024-03-04"])
    times = [convert(time) for time in ("09:00:00", "14:00:00", "13:00:00")]
    frame = pd.DataFrame({"case": 1, "event": [3, 2, 1], "date": dates, "time": times})
    assert bf.Episodes.from_frame(frame).contexts.tolist() == [0, 1, 2]


def test_small_times_may_be_steps_so_a_tie_needs_join(read):
    table = "case,activity,time", "1,c,5", "1,b,5", "1,a,2"
    with pytest.raises(ValueError, match=r'step 5 twice.*gaps="join"'):
        read(*table)
    assert read(*table, gaps="join") == "acb"


@pytest.mark.parametrize(
    "times",
    [
        ("9:58:00", "09:59:58", "10:00:03"),
        ("11:59 AM", "12:01 PM", "1:00 pm"),
        ("0:09.5", "0:10.25", "59:58"),
        ("23:00:00", "25:10:00", "1 day 03:00:00"),
    ],
)
def test_times_without_a_date(read, times):
    rows = [f"1,{name},{time}" for name, time in zip("abc", times, strict=True)]
    assert read("case,activity,time", *rows) == "abc"
    assert read("case,activity,time", rows[1], rows[0]) == "ab"


def test_a_stopwatch_that_passes_the_hour(read):
    assert read("case,activity,time", "1,a,59:58", "1,b,1:00:03") == "ab"


def test_office_hours_of_two_days_are_not_interleaved(read):
    rows = [f"1,a,{hour}:00" for hour in [*range(9, 18), *range(9, 18)]]
    with pytest.raises(ValueError, match="line 11: the time goes from 17:00 to 9:00"):
        read("case,activity,time", *rows)


def test_times_with_points_beside_a_date_and_a_temperature(read):
    rows = "1,b,13/03/2004,09.00.00,1", "1,a,12/03/2004,18.00.00,2"
    assert read("case,activity,Date,Time,T", *rows) == "ab"


@pytest.mark.parametrize("gaps", ["error", "split"])
def test_fractions_of_a_second_are_times(read, tmp_path, gaps):
    rows = "1,c,2.5", "1,a,0.04", "1,b,0.04"
    assert read("case,activity,Start Time [s]", *rows, gaps=gaps) == "abc"
    assert bf.read_episodes(tmp_path / "log.csv", gaps=gaps).n_transitions == 2
