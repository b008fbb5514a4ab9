"""Generated sales: 50,000 stores, 200 items, two years, a price and an offer, with noise."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

GROUP_ROWS = 200_000
NOISE = 0.5


def training(scratch: Path, n_rows: int) -> Path:
    return _written(scratch / f"sales-{n_rows}.parquet", n_rows, first_seed=1)


def testing(scratch: Path) -> Path:
    return _written(scratch / "sales-test.parquet", 400_000, first_seed=10**6)


def _written(path: Path, n_rows: int, first_seed: int) -> Path:
    if path.exists():
        return path
    rng = np.random.default_rng(0)
    stores, items, responses = rng.normal(size=50_000), *rng.normal(size=(2, 200))
    store_names, item_names = (pa.array([f"{x}{i}" for i in range(50_000)]) for x in "si")

    def rows(seed: int) -> pa.Table:
        rng = np.random.default_rng(seed)
        store, item, day = (rng.integers(count, size=GROUP_ROWS) for count in (50_000, 200, 730))
        price, offer = rng.lognormal(0, 0.3, GROUP_ROWS), rng.random(GROUP_ROWS) < 0.2
        target = stores[store] + 0.7 * items[item] + offer * (0.5 + 0.3 * responses[item])
        target += 0.5 * np.sin(day / 58.1) + 0.4 * (day % 7 > 4) - np.log(price)
        columns = {"store": store_names.take(store), "item": item_names.take(item)}
        columns |= {"date": np.datetime64("2020-01-01") + day, "price": price, "offer": offer}
        return pa.table(columns | {"target": target + NOISE * rng.normal(size=GROUP_ROWS)})

    path.parent.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(draft := path.with_suffix(".tmp"), rows(0).schema) as writer:
        for seed in range(first_seed, first_seed + n_rows // GROUP_ROWS):
            writer.write_table(rows(seed))
    return draft.rename(path)
