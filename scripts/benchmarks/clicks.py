"""A generated click log: users and items with tastes of low rank, and five other columns."""

from pathlib import Path

import numpy as np
import pandas as pd

RANK = 8
TEST_ROWS = 200_000


def log(n_rows: int, n_more: int = 0) -> tuple[pd.DataFrame, np.ndarray]:
    """A user per 10 rows and an item per 100, both of long-tailed popularity."""
    rng, n, n_users, n_items = (
        np.random.default_rng(0),
        n_rows + n_more,
        n_rows // 10,
        n_rows // 100,
    )

    def drawn(count: int, power: float) -> np.ndarray:
        chances = (np.arange(count) + 10.0) ** -power
        return rng.choice(count, n, p=chances / chances.sum())

    user, item = drawn(n_users, 0.8), drawn(n_items, 1.0)
    tastes, traits = rng.normal(size=(n_users, RANK)), rng.normal(size=(n_items, RANK))
    x, device, hour = rng.normal(size=(n, 3)), rng.integers(4, size=n), rng.integers(24, size=n)
    odds = -1.5 + 0.5 * rng.normal(size=n_users)[user] + 0.7 * rng.normal(size=n_items)[item]
    odds += x @ [0.4, -0.3, 0] + rng.normal(0, 0.3, 4)[device] + 0.3 * np.sin(hour * np.pi / 12)
    odds += 0.5 * sum(tastes[user, k] * traits[item, k] for k in range(RANK))
    X = pd.DataFrame(x, columns=["a", "b", "c"]).assign(
        user="u" + pd.Series(rng.permutation(n_users)[user]).astype(str),
        item=1013 * rng.permutation(n_items)[item],
        device=np.array(list("wxyz"))[device],
        hour=hour,
    )
    return X, (rng.random(n) < 1 / (1 + np.exp(-odds))).astype(int)


def written(scratch: Path, n_rows: int) -> tuple[Path, Path]:
    """The training and the test rows as Parquet files."""
    train, test = (scratch / f"clicks-{n_rows}{suffix}.parquet" for suffix in ("", "-test"))
    if not test.exists():
        X, y = log(n_rows, TEST_ROWS)
        table = X.assign(target=y.astype(bool))
        scratch.mkdir(parents=True, exist_ok=True)
        table[:n_rows].to_parquet(train, index=False, row_group_size=TEST_ROWS)
        table[n_rows:].to_parquet(test, index=False)
    return train, test
