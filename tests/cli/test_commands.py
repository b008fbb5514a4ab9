"""The commands from end to end: they agree with Python, and a mistake gets one clear line."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from sklearn import metrics

from daskelm import ELMClassifier, ELMRegressor, load
from tests.helpers import classification, regression, sales, write_group

X, y = regression()
TRAIN = ("train", "data.zarr", "--neurons", 20, "-o", "model.elm")


@pytest.fixture(autouse=True)
def store(cli):
    write_group("data.zarr", X=X, y=y, kind=classification()[1], id=np.arange(400))


def folder_contents():
    """Return every path under the working directory, with its bytes if it is a file."""
    return {path: path.read_bytes() if path.is_file() else None for path in Path().rglob("*")}


def test_train_predict_evaluate_info(cli):
    result = cli(*TRAIN, "--seed", 3)
    assert "Pass 3 (leave-one-out)" in result.stderr and "Pass" not in result.stdout
    expected = ELMRegressor(20, random_state=3).fit(X, y)
    cli("predict", "model.elm", "data.zarr", "-o", "out.zarr", "--keep", "id")
    out = zarr.open_group("out.zarr", mode="r")
    predicted = expected.predict(X)
    np.testing.assert_allclose(out["prediction"][:], predicted)
    np.testing.assert_array_equal(out["id"][:], np.arange(400))
    scores = json.loads(cli("evaluate", "model.elm", "data.zarr", "--json").stdout)
    assert scores.pop("baseline")["rmse"] == pytest.approx(y.std())
    assert scores == pytest.approx(
        {
            "rows": 400,
            "rmse": metrics.root_mean_squared_error(y, predicted),
            "mae": metrics.mean_absolute_error(y, predicted),
            "r2": metrics.r2_score(y, predicted),
        }
    )
    assert json.loads(cli("info", "model.elm", "--json").stdout)["alpha"] == expected.alpha_
    assert (
        f"RMSE {expected.loss_path_.min() ** 0.5:.4g}, by leave-one-out"
        in cli("info", "model.elm").stdout
    )


@pytest.mark.slow
def test_classification_with_probabilities(cli):
    penalty = "--l1-ratio", 0.5, "--alpha", "0.01,0.1"
    cli(*TRAIN, "--target", "kind", "--loss", "log_loss", "--solver", "apg", *penalty)
    labels = classification()[1]
    options = {"loss": "log_loss", "l1_ratio": 0.5, "alpha": [0.01, 0.1], "solver": "apg"}
    probabilities = ELMClassifier(20, random_state=0, **options).fit(X, labels).predict_proba(X)
    cli("predict", "model.elm", "data.zarr", "-o", "out.csv", "--probabilities")
    np.testing.assert_allclose(
        pd.read_csv("out.csv").filter(like="probability_"), probabilities, atol=1e-9
    )
    scores = json.loads(
        cli("evaluate", "model.elm", "data.zarr", "--target", "kind", "--json").stdout
    )
    assert scores["log_loss"] == pytest.approx(metrics.log_loss(labels, probabilities))


def test_few_whole_numbers_say_how_to_set_the_task(cli):
    assert "pass --task regression" in cli(*TRAIN, "--target", "kind").stderr
    cli(*TRAIN, "--target", "kind", "--task", "regression")
    assert isinstance(load("model.elm"), ELMRegressor)


@pytest.mark.parametrize(
    "labels", [["01", "02"], ["None", "Some"], ["True", "False"], ["-1", "1"], ["1.5", "2.50"]]
)
def test_labels_and_identifiers_come_back_as_typed(labels, cli):
    table = pd.DataFrame({"id": [f"{i:05d}" for i in range(400)], "a": X[:, 0].round() + 0.5})
    table.assign(target=np.where(table.a > 0, labels[1], labels[0])).to_csv("data.csv", index=False)
    cli("train", "data.csv", "--drop", "id", "--task", "classification", *TRAIN[2:])
    cli("predict", "model.elm", "data.csv", "-o", "out.csv", "--keep", "id,target")
    out = pd.read_csv("out.csv", dtype=str, keep_default_na=False)
    assert list(out.id) == list(table.id)
    assert list(out.prediction) == list(out.target)


def test_several_targets(cli):
    sales().to_parquet("data.parquet")
    cli("train", "data.parquet", "--target", "price,rooms", *TRAIN[2:])
    cli("predict", "model.elm", "data.parquet", "-o", "out.csv")
    assert list(pd.read_csv("out.csv")) == ["prediction_price", "prediction_rooms"]


def test_users_text_stays_text(cli):
    names = ["<script>alert(1)</script>", "[bold]a$_$", "\x1b[31mred", "=A1"]
    table = pd.DataFrame(X[:, :4], columns=names).assign(target=np.where(y > 0, "=1+1", "<b>@x"))
    table.to_parquet("data.parquet")
    shown = cli("train", "data.parquet", *TRAIN[2:]).stdout
    assert "[bold]a$_$" in shown and r"\x1b[31mred" in shown
    cli("predict", "model.elm", "data.parquet", "-o", "out.csv", "--keep", "=A1")
    out = pd.read_csv("out.csv")
    assert set(out.prediction) == {"'=1+1", "<b>@x"}
    np.testing.assert_allclose(out["'=A1"], X[:, 3])
    cli("report", "model.elm", "--data", "data.parquet", "-o", "report.html")
    page = Path("report.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "<b>" not in page
    assert page.count('src="data:image/svg') == page.count("src=") > 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [(), ("--alpha", 0.1), ("--alpha", "0.0,1"), ("--l1-ratio", "0.5,1")]
)
def test_report_of_a_regressor(flags, cli):
    cli(*TRAIN, *flags)
    cli("report", "model.elm", "--data", "data.zarr", "-o", "report.html")
    page = Path("report.html").read_text()
    assert "Predicted against actual" in page
    assert ('alt="Validation curve"' in page) == (flags != ("--alpha", 0.1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "typo.zarr", "-o", "m"), "typo.zarr does not exist"),
        ((*TRAIN, "--target", "z"), "no array 'z'"),
        ((*TRAIN, "--weights", "best"), "'best' is not one of"),
        ((*TRAIN, "--alpha", "0,5"), "ambiguous"),
        ((*TRAIN, "--l1-ratio", 0.5, "--criterion", "loo"), "Use --criterion kfold"),
        ((*TRAIN, "--neurons", 0), "--neurons must be"),
        ((*TRAIN, "--task", "regression", "--loss", "log_loss"), "classification only"),
        ((*TRAIN, "--workers", 2, "--scheduler", "tcp://127.0.0.1:1"), "only one of"),
        ((*TRAIN, "--neurons", 10**9), "of memory"),
        ((*TRAIN, "-o", "data.zarr/X/zarr.json"), "would overwrite the input"),
        ((*TRAIN, "-o", "nowhere/model.elm"), "does not exist"),
        ((*TRAIN, "-o", "mine.zarr"), "did not write"),
        (("predict", "model.elm", "data.zarr", "-o", "data.zarr"), "would overwrite the input"),
        (("predict", "model.elm", "data.zarr", "-o", "mine.zarr"), "did not write"),
        (("predict", "model.elm", "data.zarr", "-o", "out.xlsx"), "must end in"),
        (
            ("predict", "model.elm", "data.zarr", "-o", "out.csv", "--probabilities"),
            "needs a classifier",
        ),
        (("info", "mine.zarr/notes"), "not a daskelm model"),
        (("info", "typo.elm"), "No such file"),
    ],
)
def test_mistakes_get_one_line_and_change_nothing(arguments, message, cli):
    ELMRegressor(5).fit(X, y).save("model.elm")
    Path("mine.zarr").mkdir()
    Path("mine.zarr/notes").write_text("precious")
    before = folder_contents()
    cli(*arguments, fails=message)
    assert folder_contents() == before


@pytest.mark.parametrize("suffix", ["zarr", "parquet", "csv"])
def test_a_late_failure_keeps_the_earlier_output(suffix, cli, small_blocks):
    cli(*TRAIN)
    cli("predict", "model.elm", "data.zarr", "-o", f"out.{suffix}")
    zarr.open_array("data.zarr/X")[399, 0] = np.inf
    before = folder_contents()
    cli("predict", "model.elm", "data.zarr", "-o", f"out.{suffix}", fails="infinity")
    assert folder_contents() == before


def test_shards_merge_and_update(cli):
    table = sales(600)
    table[:200].to_csv("a.csv", index=False)
    table[200:][table.columns[::-1]].to_csv("b.csv", index=False)
    cli("train", "a.csv", "--target", "price", "--neurons", 20, "-o", "a.elm")
    cli("train", "b.csv", "--layer-from", "a.elm", "-o", "b.elm")
    facts = json.loads(cli("merge", "a.elm", "b.elm", "-o", "merged.elm", "--json").stdout)
    assert (facts["rows"], facts["criterion"]) == (600, "gcv")
    cli("train", "b.csv", "--update", "a.elm", "-o", "updated.elm")
    np.testing.assert_allclose(load("merged.elm").coef_, load("updated.elm").coef_, atol=1e-8)
    cli("train", "b.csv", "--target", "price", "--neurons", 20, "-o", "other.elm")
    cli("merge", "a.elm", "other.elm", "-o", "merged.elm", fails="different hidden layers")
    cli("merge", "a.elm", "./a.elm", "-o", "merged.elm", fails="twice")


def test_job_file(cli):
    job = "data: {path: data.zarr}\noutput: m.elm\n"
    job += "model: {neurons: 7, alpha: [1e-3, 0.1], l1_ratio: 0}\n"
    Path("job.yaml").write_text(job)
    cli("train", "--config", "job.yaml", "--neurons", 9)
    assert (load("m.elm").n_neurons_, list(load("m.elm").alphas_)) == (9, [0.001, 0.1])
    Path("job.yaml").write_text(job.replace("neurons", "nuerons"))
    cli("train", "--config", "job.yaml", fails="unknown key 'nuerons'")


def test_the_shipped_job_file(cli):
    sales().to_parquet("data.parquet")
    job = Path(__file__).parents[2] / "deploy" / "job.yaml"
    cli("train", "data.parquet", "--config", job, "-o", "m.elm", "--checkpoint", "progress")
    assert load("m.elm").n_neurons_ == 1000


@pytest.mark.parametrize("flags", [(), ("--alpha", 1), ("--l1-ratio", 1)])
def test_a_dry_run_predicts_the_passes(flags, cli):
    plan = json.loads(cli(*TRAIN, *flags, "--dry-run", "--json").stdout)
    assert not Path("model.elm").exists()
    assert plan["passes"] == json.loads(cli(*TRAIN, *flags, "--json").stdout)["passes"]


def test_a_dry_run_says_what_the_fit_will_leave_out(cli):
    def left_out(output):
        return re.search(r"^Left out .*\n(?: .*\n)*", output, re.MULTILINE).group()

    write_group("few.zarr", X=X[:40], y=y[:40])
    train = "train", "few.zarr", "-o", "model.elm"
    reason = "there are fewer than 250 rows"
    plan = json.loads(cli(*train, "--dry-run", "--json").stdout)
    assert plan["skipped"] == {"Tile neurons": reason, "Factor neurons": reason}
    assert left_out(cli(*train, "--dry-run").stdout) == left_out(cli(*train).stdout)
    assert "Left out" not in cli(*TRAIN, "--dry-run").stdout


@pytest.mark.slow
def test_training_does_not_wait_for_scikit_learn_to_import(cli):
    sales().to_csv("t.csv", index=False)
    arguments = ["train", "t.csv", "--target", "price", "--neurons", "5", "-o", "m.elm"]
    code = (
        "import sys; from daskelm._cli.main import main\n"
        f"main({arguments}, standalone_mode=False)\n"
        "assert not {'sklearn', 'scipy.stats', 'distributed'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_help_imports_nothing_heavy_and_dask_finds_the_command():
    code = "import sys, daskelm._cli.main; print({'numpy', 'dask', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
    assert "evaluate" in subprocess.check_output(
        [sys.executable, "-m", "dask", "elm", "--help"], text=True
    )


def test_all_missing_arguments_are_reported_at_once(cli):
    sales().to_csv("t.csv", index=False)
    sales().rename(columns={"price": "y"}).to_parquet("t.parquet")
    assert "-o MODEL" in cli("train", "t.csv", fails="with --target. t.csv has 'area'").stderr
    assert "-o MODEL" in cli("train", "typo.csv", fails="typo.csv does not exist").stderr
    assert "-o MODEL" in cli("train", fails="Name the DATA").stderr
    for known in (["t.parquet"], ["t.csv", "--target", "price"], ["t.csv", "--update", "m"]):
        assert "--target" not in cli("train", *known, fails="-o MODEL").stderr


@pytest.mark.slow
def test_demo(cli, monkeypatch):
    monkeypatch.setattr("daskelm._cli.demo._FRIEDMAN_ROWS", 50_000)
    monkeypatch.setattr("daskelm._cli.demo._SALES_ROWS", 5000)
    shown = cli("demo").stdout
    assert float(re.findall(r"Test +Accuracy (\S+)", shown)[0]) > 0.95
    assert [float(r2) > 0.8 for r2 in re.findall(r"Test +R2 (\S+)", shown)] == [True, True]
    assert "Tile neurons" in shown


def test_a_bug_of_ours_is_not_shown_as_a_mistake(cli, monkeypatch):
    monkeypatch.setattr("numpy.linalg.eigh", lambda _: np.ones(2) + np.ones(3))
    with pytest.raises(ValueError, match="fault in daskelm"):
        cli(*TRAIN)


def test_a_job_file_is_taken_as_typed_and_left_alone(cli):
    X, y = regression(d=3)
    pd.DataFrame(X, columns=["1.1", "1.10", "on"]).assign(no=y).to_csv("t.csv", index=False)
    job = "data:\n  path: t.csv\n  target: no\n  drop: [1.10]\n  text:\nmodel: {neurons: 3}\n"
    Path("job.yaml").write_text(job)
    cli("train", "--config", "job.yaml", "-o", "m.elm")
    assert load("m.elm").feature_names_in_.tolist() == ["1.1", "on"]
    cli("train", "--config", "job.yaml", "-o", "job.yaml", fails="would overwrite the input")
    Path("job.yaml").write_text(job.replace("text:", "drop: on"))
    cli("train", "--config", "job.yaml", "-o", "m.elm", fails="the key 'drop' twice")
