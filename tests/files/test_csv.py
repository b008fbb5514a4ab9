"""A file as people save it gives the clean file's model, or a message that names the cause."""

import gzip
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor, load
from daskelm._io.files import csv_cells
from daskelm._io.files.csv_cells import CsvFile, Dialect
from daskelm._io.files.data_spec import KnownColumns
from tests.files.tools import read
from tests.helpers import sales

TABLE = sales()
X = TABLE.drop(columns="price")
CLEAN = TABLE.to_csv(index=False)
HEADER, *LINES = CLEAN.splitlines()
TRAIN = ("train", "data.csv", "--target", "price", "--neurons", 30, "-o", "model.elm")
EXPECTED = ELMRegressor(30, random_state=0).fit(X, TABLE.price).predict(X)


def csv_text(**options):
    return TABLE.to_csv(**{"index": False} | options)


def lines(*rows):
    return "\n".join(rows) + "\n"


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr(csv_cells, "_BATCH_BYTES", 2000)


def write(content):
    Path("data.csv").write_bytes(content if isinstance(content, bytes) else content.encode())


EQUIVALENT_FORMS = {
    "clean": CLEAN,
    "semicolons": csv_text(sep=";"),
    "tabs": csv_text(sep="\t"),
    "pipes": csv_text(sep="|"),
    "sep line": "sep=;\n" + csv_text(sep=";"),
    "CRLF": csv_text(lineterminator="\r\n"),
    "CR": csv_text(lineterminator="\r"),
    "BOM": "\ufeff" + CLEAN,
    "no last newline": CLEAN.rstrip(),
    "blank rows": lines("", ",,,,,", HEADER, "", *LINES[:9], "  ", ",,,,,", *LINES[9:], "", ""),
    "spaces": CLEAN.replace(",", " , "),
    "all quoted": csv_text(quoting=1),
    "spaces before quotes": csv_text(quoting=1).replace('","', '", "'),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "row index": csv_text(index=True),
    "header repeated": lines(HEADER, *LINES[:100], HEADER, *LINES[100:]),
    "target in capitals": CLEAN.replace("price", "PRICE"),
    "slashed dates": csv_text(date_format="%Y/%m/%d"),
    "dates with times": csv_text(date_format="%Y-%m-%dT%H:%M:%SZ"),
    "decimal commas": csv_text(sep=";", decimal=","),
    "day first": csv_text(date_format="%d/%m/%Y"),
    "named months": csv_text(date_format="%d %b %Y"),
    "money": TABLE.assign(price=TABLE.price.map(" ${:,.2f} ".format)).to_csv(index=False),
    **{
        f"missing as {spelling}": csv_text(na_rep=spelling)
        for spelling in ("NA", "N/A", "null", "NaN", "?", "-", "#N/A", "None")
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EQUIVALENT_FORMS)
def test_forms_that_need_no_flag(name, cli):
    write(EQUIVALENT_FORMS[name])
    cli(*TRAIN)
    cli("predict", "model.elm", "data.csv", "-o", "out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv").prediction, EXPECTED, atol=1e-6)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (lines("House sales", "", CLEAN), ("--skip-rows", 1)),
        (lines("House sales,,,,,", CLEAN), ("--skip-rows", 1)),
        (CLEAN.encode("cp1252"), ("--encoding", "cp1252")),
        (CLEAN.encode("utf-16"), ("--encoding", "utf-16")),
        (csv_text(date_format="%d/%m/%y"), ("--date-format", "%d/%m/%y")),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_ambiguous_forms_name_their_flag(content, flags, cli):
    write(content)
    cli(*TRAIN, fails=flags[0])
    assert not Path("model.elm").exists()
    cli(*TRAIN, *flags)
    np.testing.assert_allclose(load("model.elm").predict(X), EXPECTED, atol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lines(HEADER, *LINES, "1,2,3"), "6 columns in its header but 3"),
        (lines(HEADER, *LINES, LINES[0] + ",7"), "6 columns in its header but 7"),
        (CLEAN.replace("rooms", "area"), "several columns named 'area'"),
        (lines(HEADER, *LINES, "12 m2" + LINES[5]), "'12 m2'"),
        (lines(HEADER, "12 m2" + LINES[5], *LINES), "'12 m2'"),
        (lines(HEADER, *LINES, LINES[0] + "x"), "looks numeric but holds"),
        (lines(HEADER), "no rows"),
        (HEADER, "no rows"),
        ("", "is empty"),
        (lines(*LINES), "no column 'price'"),
    ],
    ids=lambda value: value[-20:],
)
def test_broken_files_are_refused(content, message, cli):
    write(content)
    cli(*TRAIN, fails=message)


@pytest.mark.parametrize(
    ("cells", "mark", "values"),
    [
        (["980", "1.230"], ",", [980, 1230]),
        (["1.234", "5.678"], ".", [1.234, 5.678]),
        (["1,234", "5,678"], ".", [1234, 5678]),
        ([f"{i},125 kg" for i in range(1, 21)], ",", [1.125, 2.125]),
        (["1.234 \u20ac", "(5.678 \u20ac)"], ",", [1234, -5678]),
    ],
)
def test_a_mark_with_two_readings_needs_the_flag(cells, mark, values, cli):
    write(lines("a;price", *(f"{cell};{i}" for i, cell in enumerate(cells))))
    cli(*TRAIN, fails="--decimal")
    assert read("data.csv", dialect=Dialect(decimal=mark)).X["a"][:2].tolist() == values


def test_weights_may_have_decimal_commas(cli):
    write("a;price;w\n" + "".join(f"{i};{i},5;{i % 2},0\n" for i in range(20)))
    cli(*TRAIN, "--weight-column", "w")
    assert load("model.elm").n_samples_seen_ == 10


def test_the_flag_does_not_join_currencies(cli):
    write("a;price\n$5;1\n\u00a36;2\n")
    cli(*TRAIN, "--decimal", ".", fails="different units")


def test_a_late_float_and_a_late_first_value(cli):
    table = TABLE.assign(
        rooms=[*TABLE.rooms[:-1].astype(str), "2.5"], late=[None] * 250 + list(range(50))
    )
    write(table.to_csv(index=False))
    cli(*TRAIN)
    inputs = table.drop(columns="price").astype({"rooms": float})
    expected = ELMRegressor(30, random_state=0).fit(inputs, TABLE.price)
    np.testing.assert_allclose(
        load("model.elm").predict(inputs), expected.predict(inputs), atol=1e-6
    )


def test_several_files_are_matched_by_name_and_parsed_once(cli):
    Path("parts").mkdir()
    TABLE[:100].to_csv("parts/part2.csv.gz", index=False)
    TABLE[100:][TABLE.columns[::-1]].to_csv("parts/part10.tsv", index=False, sep="\t")
    with patch.object(CsvFile, "batches", autospec=True, side_effect=CsvFile.batches) as batches:
        cli("train", "parts", *TRAIN[2:])
    assert batches.call_count == 2
    cli("predict", "model.elm", "parts/*", "-o", "out.parquet")
    np.testing.assert_allclose(pd.read_parquet("out.parquet").prediction, EXPECTED, atol=1e-6)
    X.to_csv("parts/part11.csv", index=False)
    cli("train", "parts", *TRAIN[2:], fails="part11.csv has no column 'price'")


def test_a_column_that_the_model_does_not_use_may_hold_anything(cli):
    write(CLEAN)
    cli(*TRAIN)
    write(TABLE.assign(remark=["1"] * 299 + ["see above"]).to_csv(index=False))
    cli("predict", "model.elm", "data.csv", "-o", "out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv").prediction, EXPECTED, atol=1e-6)


def test_a_truncated_archive_is_refused(cli):
    Path("data.csv.gz").write_bytes(gzip.compress(CLEAN.encode())[:-500])
    cli("train", "data.csv.gz", *TRAIN[2:], fails="truncated")


def with_notes(notes):
    """Return the clean file with one more column. ``notes`` has its raw text for some rows."""
    return lines(f"{HEADER},note", *(f"{row},{notes.get(i, 'ok')}" for i, row in enumerate(LINES)))


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (with_notes({290: '"cut off'}), 292),
        (with_notes({5: '"cut off'}), 7),
        (with_notes({5: '"cut off', 8: '"and again'}), 7),
        (with_notes({5: '"cut off', 8: '"whole"'}), 7),
        (with_notes({}).replace("note", '"note'), 1),
        (lines(HEADER, '"' + LINES[0], *LINES[1:9]), 2),
    ],
    ids=range(6),
)
def test_an_unclosed_quote_is_refused(content, line, cli):
    write(content)
    cli(*TRAIN, fails=f"A quote in line {line} of")


def test_quotes_that_join_rows_are_refused_and_other_quotes_are_read(cli):
    write('id,address\n1,"12 Main St\nSpringfield, IL"\n')
    assert len(read("data.csv").X) == 1
    write('id,note\n1,"a, b\n2,c,d,e\n3,f"\n')  # The middle line has too many cells for a row.
    assert len(read("data.csv").X) == 1
    write(with_notes({5: '"', 6: '"'}))
    cli(*TRAIN, "--drop", "note", fails="Quotes join lines 7 to 8")
    write(with_notes({5: '"two,\nlines"', 6: '12" wide', 7: '"padded" '}))
    assert "Warning" not in cli(*TRAIN, "--drop", "note").stderr
    np.testing.assert_allclose(load("model.elm").predict(X), EXPECTED, atol=1e-6)


@pytest.mark.parametrize("content", ["a,b\n1,2\nNA,NA\n,\n\n3,4\n", "a\n1\nNA\n\n3\n"])
def test_an_empty_row_is_counted_and_a_row_of_gaps_is_read(content, cli):
    write(content)
    with pytest.warns(UserWarning, match="Left out 1 empty row of"):
        np.testing.assert_array_equal(read("data.csv").X["a"], [1, np.nan, 3])


def test_numerals_before_words_stay_as_typed(cli):
    codes = ["007", "1.50", "NA", str(2**60 + 1)] * 200
    Path("a.csv").write_text(lines("code", *codes))
    Path("b.csv").write_text(lines("code", "word"))
    expected = [code.replace("NA", "gap") for code in codes]
    assert read("a.csv", "b.csv").X["code"].fillna("gap").tolist() == [*expected, "word"]


def test_in_a_category_only_the_empty_cell_is_a_gap(cli):
    write("a,b\n1,NA\n1,\n1,1.50\n")
    known = KnownColumns(2, ("a", "b"), ("b",), (), ())
    for block in (read("data.csv", categorical=("b",)), read("data.csv", known=known)):
        assert block.X["b"].astype(object).fillna("gap").tolist() == ["NA", "gap", "1.50"]


def test_a_long_cell_in_the_first_row(cli, monkeypatch):
    write(with_notes({0: "x" * 200_000}))
    cli(*TRAIN, "--drop", "note", fails="has a row of more than")
    monkeypatch.setattr(csv_cells, "_BATCH_BYTES", 2**20)
    assert len(read("data.csv").X["note"][0]) == 200_000


@pytest.mark.parametrize(
    "flags", [("--encoding", "hex"), ("--date-format", "%Q"), ("--delimiter", "\u00a7")]
)
def test_an_invalid_flag_value_is_named(flags, cli):
    write(CLEAN)
    cli(*TRAIN, *flags, fails=flags[0])


def test_a_column_of_notes_with_line_breaks_changes_nothing(cli):
    write(TABLE.assign(note=[f"row\n{i}" for i in range(300)]).to_csv(index=False))
    cli(*TRAIN)
    np.testing.assert_allclose(load("model.elm").predict(X), EXPECTED, atol=1e-6)


@pytest.mark.parametrize(("early", "late"), [("${}", "\u00a3{}"), ("{} kg", "{} lb")])
def test_the_flag_does_not_join_the_units_of_several_files(early, late, cli):
    for name, form in ("a.csv", early), ("b.csv", late):
        Path(name).write_text(lines("a;price", *(f"{form.format(i)};{i}" for i in range(30))))
    cli("train", "a.csv", "b.csv", *TRAIN[2:], "--decimal", ".", fails="different units")
