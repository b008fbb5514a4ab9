"""Tables with free text: daskelm beside a linear model of TF-IDF, and CatBoost's features."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks import suite
from benchmarks.harness import heading, row, timed
from daskelm import ELMClassifier, ELMRegressor

# The peers must be told which columns are text.
TEXTS = {
    "clothing_reviews": ["Title", "Review Text"],
    "food_reviews": ["review"],
    "wine_prices_pl": ["name"],
}
_GROUP_ROWS = 100_000


def _daskelm(X, y, test, texts, classify):
    model = (ELMClassifier if classify else ELMRegressor)(random_state=0).fit(X, y)
    return model.predict_proba(test) if classify else model.predict(test)


def _filled(X: pd.DataFrame) -> pd.DataFrame:
    return X.fillna(dict.fromkeys(X.select_dtypes(exclude="number"), ""))


def _linear(X, y, test, texts, classify):
    numbers = list(X.select_dtypes("number"))
    features = make_column_transformer(
        *(
            (TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True), name)
            for name in texts
        ),
        (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), numbers),
        (
            OneHotEncoder(handle_unknown="ignore"),
            [name for name in X if name not in numbers + texts],
        ),
    )
    penalties = np.logspace(-1, 2, 7)
    linear = (
        LogisticRegressionCV(Cs=penalties, cv=3, scoring="neg_log_loss")
        if classify
        else RidgeCV(penalties, cv=3)
    )
    model = make_pipeline(features, linear).fit(_filled(X), y)
    return (model.predict_proba if classify else model.predict)(_filled(test))


def _catboost(X, y, test, texts, classify):
    import catboost

    categories = [name for name in X.select_dtypes(exclude="number") if name not in texts]
    kind = catboost.CatBoostClassifier if classify else catboost.CatBoostRegressor
    model = kind(text_features=texts, cat_features=categories, verbose=0, allow_writing_files=False)
    model.fit(_filled(X), y)
    return (model.predict_proba if classify else model.predict)(_filled(test))


def run(folder: Path) -> None:
    heading("Test RMSE or log loss, and seconds", "", "daskelm", "TF-IDF, linear", "CatBoost")
    for name, texts in TEXTS.items():
        X, test = suite.read(folder, suite.Table("suite", name, reserved=False))
        y, actual = X.pop("target"), test.pop("target")
        classify = not pd.api.types.is_numeric_dtype(y)
        cells = []
        for model in _daskelm, _linear, _catboost:
            predicted, seconds = timed(model, X, y, test, texts, classify)
            error = (log_loss if classify else root_mean_squared_error)(actual, predicted)
            cells.append(f"{error:.3f} ({seconds:.1f})")
        row([name, *cells])


def _reviews(n_rows: int, seed: int) -> pa.Table:
    """Forty of 50,000 words by Zipf's law, of which each has a small effect, and noise of 0.5."""
    chances = 1 / np.arange(10, 50_010)
    effects = np.random.default_rng(0).normal(0, 0.15, len(chances))
    rng = np.random.default_rng(seed)
    words = rng.choice(len(chances), (n_rows, 40), p=chances / chances.sum())
    spelled = pa.array([f"w{number:x}ord" for number in range(len(chances))]).take(words.ravel())
    lists = pa.ListArray.from_arrays(40 * np.arange(n_rows + 1), spelled)
    x = rng.normal(size=n_rows)
    target = effects[words].sum(axis=1) * np.where(x > 0, 1.5, 1) + x + rng.normal(0, 0.5, n_rows)
    return pa.table({"review": pc.binary_join(lists, " "), "x": x, "target": target})


def written(scratch: Path, n_rows: int) -> tuple[Path, Path]:
    """The training and the test rows as Parquet files."""
    train, test = (scratch / f"reviews-{n_rows}{suffix}.parquet" for suffix in ("", "-test"))
    if not test.exists():
        scratch.mkdir(parents=True, exist_ok=True)
        with pq.ParquetWriter(train, _reviews(1, 1).schema) as writer:
            for start in range(0, n_rows, _GROUP_ROWS):
                writer.write_table(_reviews(min(_GROUP_ROWS, n_rows - start), 2 + start))
        pq.write_table(_reviews(_GROUP_ROWS, 1), test)
    return train, test
