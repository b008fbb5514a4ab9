"""Text that spells an amount, a date or a duration is read as that, or refused."""

from datetime import time, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from dateutil.tz import tzoffset

from daskelm import ELMRegressor, HiddenLayer, load
from daskelm._data.rows.rows import Rows
from daskelm._data.scan import tally

N = 137.0 * np.arange(1, 61)
TIMES = pd.Timestamp("2024-01-05 15:00") + pd.to_timedelta(np.arange(60) * 77, "h")


def frame(cells):
    return cells if isinstance(cells, pl.DataFrame) else pd.DataFrame({"c": cells})


def read(cells, given=None):
    columns = HiddenLayer(1).fit(frame(cells))._features.columns
    rows = Rows.of(frame(cells if given is None else given)).apply(columns.read)
    values = rows.map("read", lambda block: block.X[:, 0], like=np.empty(0))
    if given is None and columns[0].is_numeric:
        ends = np.array([np.nanmin(values), np.nanmax(values)])
        np.testing.assert_allclose(columns.ranges[:, 0], ends, atol=0.01 * np.ptp(ends))  # rounded
    return values


def seconds(times):
    return (times - pd.Timestamp(0)).total_seconds()


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        *(
            (list(map(form.format, N)), N)
            for form in ("{:,.0f}", "$  {:,.2f}", "USD {}", "{} kg", "Rs. {:,}", "CHF {:.0f}.-")
        ),
        (["1.234,50 \u20ac", "-1.200 \u20ac", "NA"], [1234.5, -1200, np.nan]),
        (["($5.00)", "-$6", "$-7", "$8-", "$ -", "$1,200"], [-5, -6, -7, -8, 0, 1200]),
        (["1,23,456", "1'234.5"], [123_456, 1234.5]),
        (["1 200", "3"], [1200, 3]),
        (["0,125", "1,250"], [0.125, 1.25]),
        (["12.5%", "7 %", "0"], [0.125, 0.07, 0]),
        (["08:30", "3:05 PM"], [30_600, 54_300]),
        (["1 day, 2:00:00", "PT5M", "2h 30m"], [93_600, 300, 9000]),
        (["7.52am", "12:05 a.m.", "12pm"], [28_320, 300, 43_200]),
        (["1H 30m", "2d 5S", "1h30m"], [5400, 172_805, 5400]),
        (["PT1.5H", "P1W", "P2DT3S"], [5400, 604_800, 172_803]),
        (["Jan 05, 1970 12:41 am", "Jan 01, 1970 01:00 pm"], [348_060, 46_800]),
        (["01/13/1970 12:41 am", "01/01/1970 01:00 am"], [1_039_260, 3600]),
        ([time(1, 2), None, time(3)], [3720, np.nan, 10_800]),
        (pd.Series([timedelta(minutes=-1), timedelta(2)], dtype=object), [-60, 172_800]),
        (pl.DataFrame({"c": [time(1, 2), None]}), [3720, np.nan]),
        (pl.DataFrame({"c": [timedelta(1), None]}), [86_400, np.nan]),
        *(
            (TIMES.strftime(form), seconds(TIMES))
            for form in ("%Y-%m-%d %I:%M %p", "%m/%d/%Y %H:%M", "%d.%m.%Y %H:%M", "%c")
        ),
        (TIMES.strftime("%Y%m%d").astype(int), seconds(TIMES.normalize())),
        *((TIMES.to_period(f), seconds(TIMES.to_period(f).start_time)) for f in "WMQ"),
    ],
)
def test_one_meaning_is_read(cells, values):
    np.testing.assert_array_equal(read(cells), values)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["980", "1.230"], "decimals or thousands"),
        (["1,5", "2.5"], "two decimal marks"),
        (["$5", "\u00a36"], "different units"),
        (["5%", "6%", "0.1"], "different units"),
        ([f"{i}{'KM'[i % 2]}" for i in range(30)], "different units"),
        (["free"] + [f"${i}.99" for i in range(30)], "mostly numbers but also holds 'free'"),
        (["13/02/2024", "14/02/2024", "02/15/2024"], "'02/15/2024', of unclear form"),
        *(
            (TIMES.strftime(f), "unclear form")
            for f in (
                "%d/%m/%y",
                "%b-%y",
                "%Y_%m_%d",
                "%F %R EST",
                "%F %r GMT+2",
                "%FT%H-%M-%S",
                "%d %b %Y %H.%M",
            )
        ),
    ],
)
def test_two_meanings_are_refused(cells, message):
    with pytest.raises(ValueError, match=message):
        read(cells)


@pytest.mark.parametrize(
    "cells",
    [
        ["2.4.10", "1.2.13"],
        ["10.0.0.1", "192.168.1.1"],
        ["<=50K", ">50K"],
        ["$10-$20", "$20-$30"],
        ["08:00-10:00", "10:00-12:00"],
        ["P1M", "P3M", "P7D"],
        ["2019-20", "2020-21"],
        ["2024-001", "2024-002"],
        *([form.format(i) for i in range(30)] for form in ("s{}", "{}A", "TOP{}", "shop {}")),
    ],
    ids=lambda cells: cells[1],
)
def test_codes_stay_levels(cells):
    assert HiddenLayer(1).fit(frame(cells * 5))._features.columns[0].kind == "category"


@pytest.mark.parametrize("number", [20230229, 20241301, 20240100, 20240431, 18991231, 20240101.5])
def test_a_number_that_is_no_date_is_not_read_as_one(number):
    days = TIMES.strftime("%Y%m%d").astype(int)
    assert read(days, [20240229]) == seconds(pd.Timestamp("2024-02-29"))
    with pytest.raises(ValueError, match="held timestamps in training"):
        read(days, [number])


def test_later_cells_are_read_as_training_wrote_them():
    assert read(["1,5", "2"], ["1.230"]) == 1230
    assert read(TIMES.strftime("%d/%m/%Y"), ["01/02/1970"]) == 31 * 86_400
    assert read(TIMES, ["2 Jan 1970"]) == 86_400
    for trained, given in (["$5", "$6"], "\u00a35"), (N, "5%"), (N, "1,234"), (TIMES, "01/02/2024"):
        with pytest.raises(ValueError, match="in training, but has"):
            read(trained, [given])


def test_written_amounts_give_the_model_of_plain_ones(tmp_path, small_blocks):
    plain, written = frame(N), frame([f"${n:,.2f}" for n in N])
    ELMRegressor(5, random_state=0).fit(written, np.sqrt(N)).save(tmp_path / "m")
    expected = ELMRegressor(5, random_state=0).fit(plain, np.sqrt(N)).predict(plain)
    np.testing.assert_allclose(load(tmp_path / "m").predict(written), expected)


def test_too_many_written_amounts_are_not_called_identifiers(monkeypatch):
    monkeypatch.setattr(tally, "MAX_QUANTITIES", 30)
    with pytest.raises(ValueError, match="30 different amounts as text"):
        read([f"${n}" for n in N])


def test_months_and_periods_in_files_are_times(cli):
    months = pd.period_range("2015-01", periods=60, freq="M")
    table = pd.DataFrame({"month": months, "y": N})
    table.to_csv("t.csv", index=False)
    table.to_parquet("t.parquet")
    for name in "t.csv", "t.parquet":
        cli("train", name, "--time-column", "month", "--neurons", 3, "-o", "m.elm")
        time_range = load("m.elm")._model.features.columns.ranges[:, 0]
        np.testing.assert_array_equal(time_range, seconds(months.start_time[[0, -1]]))


def test_a_duration_is_no_exposure(cli):
    pd.DataFrame({"x": N, "cover": TIMES - TIMES[0], "y": N}).to_parquet("t.parquet")
    cli("train", "t.parquet", "--exposure-column", "cover", "-o", "m.elm", fails="'cover' holds")


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%d%m%Y"])
def test_a_date_format_leaves_words_and_prices_alone(cli, form):
    prices = np.r_[1012020, 112020, N[2:]].astype(int)
    table = {"day": TIMES.strftime(form), "due": ["today", "now"] * 30, "price": prices, "y": N}
    pd.DataFrame(table).to_csv("t.csv", index=False)
    cli("train", "t.csv", "--date-format", form, "--neurons", 3, "-o", "m.elm")
    columns = load("m.elm")._model.columns
    assert [columns[index].kind for index in range(3)] == ["timestamp", "category", "number"]


@pytest.mark.parametrize("dtype", ["timestamp[us][pyarrow]", "timestamp[us, tz=UTC][pyarrow]"])
def test_times_in_arrow_may_have_gaps(dtype):
    times = pd.Series([*TIMES, None], dtype=dtype)
    np.testing.assert_array_equal(read(times), [*seconds(TIMES), np.nan])


def test_an_offset_with_a_name_is_that_offset():
    times = TIMES.tz_localize(tzoffset("BRT", -3 * 3600))
    np.testing.assert_array_equal(read(times), seconds(TIMES))


@pytest.mark.parametrize("form", ["{}MB", "CHF{}", '="{}"'])
def test_numbers_that_pass_for_identifiers_are_pointed_out(form):
    with pytest.warns(UserWarning, match="'c' is not read as numbers"):
        HiddenLayer(1).fit(frame(list(map(form.format, N))).assign(x=N))
