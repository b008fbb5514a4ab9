"""Digests tell values apart, and stay as checkpoints have stored them."""

import numpy as np
import pandas as pd
import scipy.sparse as sp

from daskelm._data.rows.hashing import digest

TIMES = pd.Series(pd.date_range("2024-01-01", periods=2, tz="UTC", unit="s"))
MATRIX = np.arange(6.0).reshape(3, 2)
VALUES = [
    *(None, 1, 1.5, "1", b"1", "a;b", ["a", "b"], [["a"], "b"], [["a", "b"]], {"a": 1}, {"a": 2}),
    *(MATRIX, MATRIX.T, MATRIX.ravel(), MATRIX.view(np.int64), MATRIX[:0], np.array(1.0)),
    *(sp.csr_array(MATRIX), sp.csr_array(MATRIX[::-1]), sp.csr_array(2 * MATRIX)),
    *(pd.DataFrame(MATRIX), pd.DataFrame(MATRIX, columns=["a", "b"]), pd.DataFrame(MATRIX + 1)),
    *(pd.Series(cells, dtype=object) for cells in (["ab", "c"], ["a", "bc"], ["1", 2], [1, 2])),
    *(pd.Series(pd.Categorical(["a"], levels)) for levels in (["a"], ["a", "b"], ["b", "a"])),
    *(pd.Series(cells, dtype="Int64") for cells in ([2**62, 0], [2**62, None], [2**62 + 1, None])),
    *(TIMES, TIMES.dt.tz_convert("Asia/Tokyo"), TIMES.dt.tz_localize(None), TIMES[::-1]),
]


def test_other_values_have_other_digests():
    assert len({digest(value) for value in VALUES}) == len(VALUES)


def test_any_cell_of_a_large_array_counts_and_its_layout_does_not():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200_000, 3))
    assert digest(X) == digest(np.asfortranarray(X))
    for row in (0, *rng.integers(len(X), size=3), -1):
        before = digest(X)
        X[row, 2] += 1
        assert digest(X) != before


def test_digests_stay_as_they_were_stored():
    frame = pd.DataFrame({"town": ["Zürich", "Bern"], "when": TIMES, "rooms": [1, 2]})
    assert digest(frame, MATRIX, {"rows": (3, None)}) == "0608200c6f8c83622b10d5c1c26c6723"
