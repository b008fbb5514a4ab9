"""Times are read on the local clock, however they are held."""

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest

from daskelm import ELMRegressor, load
from daskelm._data.columns.calendar import utc_offsets_at
from tests.files.tools import write_parts

ZONED = pd.date_range("2024-01-01 07:00", periods=400, freq="19h", tz="America/Chicago")
CLOCK, UTC = ZONED.tz_localize(None), ZONED.tz_convert("UTC")
y = np.cos(CLOCK.hour.to_numpy() * np.pi / 12)


def frame(times):
    return pd.DataFrame({"at": times})


def fit(times, **options):
    return ELMRegressor(8, random_state=0, **options).fit(frame(times), y[: len(times)])


def as_onnx(model, values):
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString())
    return session.run(None, {"at": np.asarray(values)[:, None]})[0]


EXPECTED = fit(CLOCK).predict(frame(CLOCK))


@pytest.mark.parametrize("zone", ["Europe/Zurich", "Australia/Lord_Howe", "Africa/Casablanca"])
def test_offsets_are_those_of_pandas(zone):
    times = pd.date_range("2023-01-01", "2025-01-01", freq="30min", tz="UTC", unit="s")
    for instants in times, times - pd.Timedelta(seconds=1):
        local = instants.tz_convert(zone).tz_localize(None)
        expected = (local - instants.tz_localize(None)).total_seconds()
        np.testing.assert_array_equal(utc_offsets_at(instants.as_unit("s").asi8, zone), expected)


@pytest.mark.parametrize(
    "trained",
    [
        ZONED,
        ZONED.astype(str),
        ZONED.strftime("%d/%m/%Y %H:%M %z"),
        pd.arrays.ArrowExtensionArray(pa.array(ZONED)),
    ],
    ids=["typed", "ISO", "day first", "arrow"],
)
def test_zoned_times_give_the_model_of_their_clock(trained, small_blocks):
    model = fit(trained)
    for given in trained, CLOCK, UTC.astype(str), ZONED.tz_convert("Asia/Tokyo"):
        np.testing.assert_allclose(model.predict(frame(given)), EXPECTED, atol=1e-7)
        assert model.predict({"at": given[200]}) == pytest.approx(EXPECTED[200], abs=1e-7)


@pytest.mark.parametrize("tilings", [0, 2])
def test_onnx_and_matrices_take_seconds_in_utc(tilings):
    model, later = fit(ZONED, tilings=tilings), UTC + pd.Timedelta(days=200)
    seconds, expected = later.as_unit("s").asi8.astype(float), model.predict(frame(later))
    np.testing.assert_allclose(as_onnx(model, seconds), expected, atol=1e-6)
    with pytest.warns(UserWarning, match="feature names"):
        np.testing.assert_allclose(model.predict(seconds[:, None]), expected, atol=1e-9)


def test_onnx_takes_dates_and_levels_as_the_numbers_that_training_had():
    days = CLOCK.strftime("%Y%m%d").astype(float)
    np.testing.assert_allclose(as_onnx(model := fit(days), days), model.predict(frame(days)))
    model = fit(pd.Categorical(np.resize([-1, 2.5, 7], 400)))
    texts = np.array(["-1.0", "2.50", "7.0", "8"], object)
    np.testing.assert_allclose(as_onnx(model, texts), model.predict(frame(texts)))


def test_what_training_cannot_tell_of_the_clock_is_said():
    with pytest.warns(UserWarning, match="no time zone in training"):
        np.testing.assert_allclose(fit(CLOCK).predict(frame(ZONED)), EXPECTED)
    with pytest.warns(UserWarning, match="only the offset -06:00"):
        fit(ZONED[:50].astype(str)).predict({"at": str(ZONED[200])})


def test_files_and_stores_keep_the_zone(cli):
    write_parts({"at": UTC[:99], "y": y[:99]}, {"at": ZONED[99:], "y": y[99:]})
    cli("convert", "d", "-o", "d.zarr")
    cli("train", "d.zarr", "--neurons", 8, "-o", "m.elm")
    np.testing.assert_allclose(load("m.elm").predict(frame(CLOCK)), EXPECTED, atol=1e-7)
    frame(CLOCK[:200]).to_parquet("d/0.parquet")
    frame(UTC[200:]).to_parquet("d/1.parquet")
    cli("predict", "m.elm", "d", "-o", "p.csv")
    np.testing.assert_allclose(pd.read_csv("p.csv").prediction, EXPECTED, atol=1e-7)


def test_a_store_keeps_notations_and_durations(cli):
    table = pd.DataFrame({"paid": [f"${i:,}" for i in range(800, 1200)], "took": CLOCK - CLOCK[0]})
    table.assign(y=y).to_parquet("t.parquet")
    cli("convert", "t.parquet", "-o", "t.zarr")
    cli("train", "t.zarr", "--neurons", 8, "-o", "m.elm")
    expected = ELMRegressor(8, random_state=0).fit(table, y).predict(table)
    np.testing.assert_allclose(load("m.elm").predict(table), expected, atol=1e-7)


def test_utc_is_pointed_out_to_a_model_of_local_clocks():
    with pytest.warns(UserWarning, match="had no time zone in training"):
        fit(CLOCK).predict(frame(UTC.repeat(2)))
