"""Exports that change from month to month, as real ones do."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from daskelm import ELMClassifier

CLAIMS = ["--target", "claims", "--loss", "poisson", "--exposure-column", "years"]
SMALL = ["--neurons", "10", "--tilings", "8", "--seed", "0"]


def month(seed, n_rows=2000):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"fee": rng.uniform(10, 90, n_rows), "years": rng.uniform(0.2, 1, n_rows)})
    table["claims"] = rng.poisson(table["years"] * (0.2 + (table["fee"] % 20 > 10)))
    return table


def test_an_update_notices_another_unit(cli):
    month(0).to_csv("old.csv", index=False)
    cli("train", "old.csv", *CLAIMS, *SMALL, "-o", "m.elm")
    update = "train", "new.csv", "--update", "m.elm", "-o", "u.elm"
    for factor in 365, 1 / 12:
        month(1).assign(years=lambda t, f=factor: f * t["years"]).to_csv("new.csv", index=False)
        cli(*update, fails="Check the unit of 'years'")
    assert not Path("u.elm").exists()
    month(1).to_csv("new.csv", index=False)
    assert "Warning" not in cli(*update).stderr
    cli("train", "old.csv", "--target", "claims", "--task", "regression", *SMALL, "-o", "m.elm")
    month(1).assign(fee=lambda table: 100 * table["fee"]).to_csv("new.csv", index=False)
    assert "'fee': of the rows, 100% lie outside" in cli(*update).stderr


@pytest.mark.parametrize("other", [("no", "yes"), ("N", "Y"), ("0", "1")])
def test_labels_in_another_spelling_are_pointed_out(cli, other):
    table = month(0, 200)
    table["claims"] = np.where(table["claims"], "Yes", "No")
    table.to_csv("old.csv", index=False)
    cli("train", "old.csv", "--target", "claims", "--neurons", "5", "-o", "m.elm")
    table.loc[:49, "claims"] = table["claims"].map(dict(zip(["No", "Yes"], other, strict=True)))
    table.to_csv("new.csv", index=False)
    assert "50 row(s) have a label other than" in cli("evaluate", "m.elm", "new.csv").stderr
    with pytest.warns(UserWarning, match="are 4 classes. If some mean the same"):
        ELMClassifier(5).fit(table[["fee"]], table["claims"])


def test_a_month_that_would_count_twice_is_pointed_out(cli):
    Path("months").mkdir()
    for number in range(2):
        month(number).to_csv(f"months/{number}.csv", index=False)
    plain = "--target", "fee", "--neurons", "5", "--seed", "0"
    cli("train", "months", *plain, "-o", "both.elm")
    cli("train", "months/1.csv", "--target", "fee", "--layer-from", "both.elm", "-o", "one.elm")
    assert "counts twice" in cli("merge", "both.elm", "one.elm", "-o", "m.elm").stderr
    update = "train", "months/1.csv", "--update", "both.elm", "-o", "m.elm"
    cli(*update, "--where", "years < 0.5", fails="has already seen 1.csv")
    month(1).to_csv("months/1.csv.gz", index=False)
    assert "1.csv.gz is a copy of" in cli("train", "months", *plain, "-o", "m.elm").stderr
    Path("months/1.csv.gz").unlink()
    shutil.copy("months/1.csv", "months/1 (1).csv")
    assert "is a copy of" in cli("train", "months", *plain, "-o", "m.elm").stderr


@pytest.mark.parametrize("quote", ["", '"'])
def test_joined_files_may_each_have_a_byte_order_mark(cli, quote):
    export = f"\ufeff{quote}town{quote},churn\n" + "Bern,No\nChur,Yes\n" * 20
    Path("joined.csv").write_text(2 * export, "utf-8")
    trained = cli("train", "joined.csv", "--target", "churn", "--neurons", "5", "-o", "m.elm")
    assert "80 rows" in trained.stdout


def test_the_commands_point_out_times_that_are_dated_otherwise(cli):
    table = pd.DataFrame({"day": pd.date_range("2015", periods=60, freq="MS"), "y": range(60)})
    table.to_csv("starts.csv", index=False)
    timed = "--target", "y", "--time-column", "day", "--horizon", "3"
    cli("train", "starts.csv", *timed, "-o", "m.elm")
    table.assign(day=table["day"] + pd.offsets.MonthEnd()).to_csv("ends.csv", index=False)
    assert "not dated like" in cli("evaluate", "m.elm", "ends.csv").stderr
    assert "not dated like" in cli("predict", "m.elm", "ends.csv", "-o", "p.csv").stderr


def test_a_month_that_groups_its_thousands_with_points_is_refused(cli):
    Path("months").mkdir()
    for number in range(2):
        table = month(number, 200).assign(cover=np.arange(5001, 5201))
        if number:
            table["cover"] = table["cover"].map("{:,}".format).str.replace(",", ".")
        table.to_csv(f"months/{number}.csv", index=False)
    train = "train", "months", "--target", "fee", "--neurons", "5", "-o", "m.elm"
    cli(*train, fails="'cover' has '5.001', whose mark may set off decimals or thousands")
    cli(*train, "--decimal", ".")


def test_a_version_number_does_not_make_points_decimal(cli):
    rows = [f"{1 + row % 2}.1;{row},5;{1 + row % 9}.{row:03}" for row in range(200)]
    Path("t.csv").write_text("\n".join(["version;price;y", *rows]))
    train = "train", "t.csv", "--neurons", "5", "-o", "m.elm"
    cli(*train, fails="'y' has '1.000', whose mark may set off decimals or thousands")
    cli(*train, "--decimal", ",", fails="--categorical")
    cli(*train, "--decimal", ",", "--categorical", "version")
    cli("predict", "m.elm", "t.csv", "-o", "p.csv")
    assert pd.read_csv("p.csv")["prediction"].mean() == pytest.approx(5000, rel=0.05)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_decimal_comma_that_the_fit_found_holds_for_new_numerals(cli, suffix):
    amounts = np.arange(1, 400) * 7.5
    texts = [f"{amount:,}".translate(str.maketrans(",.", ".,")) for amount in amounts]
    pd.DataFrame({"amount": texts, "y": amounts}).to_csv("old.csv", index=False)
    cli("train", "old.csv", "--neurons", "5", "-o", "m.elm")
    for cells, expected in {
        ("1.234", "2.500"): [1234, 2500],
        ("1.234", "750,5"): [1234, 750.5],
        ("123.456", "750.5"): [123.456, 750.5],
        ("123.456", "1234.567"): [123.456, 1234.567],
    }.items():
        getattr(pd.DataFrame({"amount": cells}), f"to_{suffix}")(f"new.{suffix}", index=False)
        cli("predict", "m.elm", f"new.{suffix}", "-o", "p.csv")
        assert pd.read_csv("p.csv")["prediction"].tolist() == pytest.approx(expected, abs=5)


@pytest.mark.parametrize("units", [("%", ""), (" $", " €")])
def test_a_target_in_two_units_is_refused_however_long_the_files(cli, units):
    Path("months").mkdir()
    for number, unit in enumerate(units):
        table = month(number, 5000)
        table.assign(fee=table["fee"].astype(str) + unit).to_csv(f"months/{number}.csv")
    cli("train", "months", "--target", "fee", "--neurons", "5", "-o", "m.elm", fails="units")


@pytest.mark.parametrize("minus", ["-", "\N{MINUS SIGN}", "\N{EN DASH}"])
@pytest.mark.parametrize("mark", [".", ","])
def test_negative_amounts_are_read_and_kept(cli, minus, mark):
    y = np.arange(-100, 100) + 0.5
    balances = [str(value).replace("-", minus).replace(".", mark) for value in y]
    pd.DataFrame({"balance": balances, "y": y}).to_csv("t.csv", index=False)
    cli("train", "t.csv", "--neurons", "5", "-o", "m.elm")
    cli("predict", "m.elm", "t.csv", "--keep", "balance", "-o", "p.csv")
    written = pd.read_csv("p.csv", dtype={"balance": str})
    assert written["balance"].tolist() == balances
    assert written["prediction"].to_numpy() == pytest.approx(y, abs=1)
