"""Whatever adds across blocks must equal its definition on all rows, for any cuts."""

from functools import reduce
from itertools import pairwise
from operator import add

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

from daskelm._data.columns.moments import Moments
from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import hash_rows
from daskelm._data.scan.sample import Sample
from daskelm._terms.dense.ridge.hth_tsqr import Gram, RowSummary, TSQRFactor
from tests.helpers import assign_folds, frozen, regression, weights

N = 120
cuts = st.sets(st.integers(1, N - 1), max_size=6).map(
    lambda inner: [slice(*pair) for pair in pairwise([0, *sorted(inner), N])]
)
X, Y = regression(N, outputs=2)
LAYER = frozen(X, 12).estimator._features.layer


@given(cuts, st.sampled_from([Gram, TSQRFactor, RowSummary]))
def test_summaries_with_a_large_offset(spans, form):
    w = weights(N)
    block = Block(X, Y + 1e8, w, batch_bytes=1000)
    summary = reduce(add, (form.of(block[span], LAYER) for span in spans)).gram()
    both = np.hstack([LAYER(X).toarray(), Y])
    np.testing.assert_allclose(
        summary.products / w.sum(), np.cov(both.T, aweights=w, ddof=0), atol=1e-6
    )
    np.testing.assert_allclose(summary.mean[:-2], np.average(both, 0, w)[:-2], atol=1e-12)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_gram_over_several_batches(dtype):
    inputs, targets = regression(2000, outputs=2)
    layer = frozen(inputs, 12, dtype=dtype).estimator._features.layer
    summary = Gram.of(Block(inputs, targets, batch_bytes=1000), layer)
    expected = np.cov(np.hstack([layer(inputs).toarray(), targets]).T, ddof=0)
    np.testing.assert_array_equal(summary.products, summary.products.T)
    np.testing.assert_allclose(summary.products / 2000, expected, atol=100 * np.finfo(dtype).eps)


@given(cuts)
def test_moments_with_gaps(spans):
    data = np.where(X > 1, np.nan, X + 1e9)
    counts = 1 + np.arange(N) % 3
    moments = reduce(add, (Moments.of(data[span], counts[span] / 1000) for span in spans))
    data = data.repeat(counts, axis=0)
    np.testing.assert_allclose(moments.mean, np.nanmean(data, axis=0), rtol=1e-14)
    np.testing.assert_allclose(moments.deviation, np.nanstd(data, axis=0), rtol=1e-5)
    np.testing.assert_array_equal(moments.high, np.nanmax(data, axis=0))


def test_sparse_equals_dense():
    data = X * (X > 0.5)
    actual, expected = Moments.of(sp.csr_array(data), weights(N)), Moments.of(data, weights(N))
    for name, value in vars(expected).items():
        np.testing.assert_allclose(getattr(actual, name), value)
    np.testing.assert_array_equal(hash_rows(sp.csr_array(data), 3), hash_rows(data, 3))


@given(cuts, st.integers(0, 99))
def test_sample_ignores_chunks_order_and_repeats(spans, seed):
    data = np.vstack([X[:40], np.repeat(X[:1], N - 40, axis=0)])
    shuffled = np.random.default_rng(seed).permutation(data)

    def sample(rows):
        return Sample.of(10, hash_rows(rows, seed), Block(rows))

    actual = reduce(add, (sample(shuffled[span]) for span in spans))
    np.testing.assert_array_equal(actual.X, X[:40][np.argsort(hash_rows(X[:40], seed))[:10]])
    np.testing.assert_array_equal(actual.repeats, np.where((X[0] == actual.X).all(axis=1), 81, 1))


def test_hash_overlooks_the_last_digit_and_the_sign_of_zero():
    data = np.array([[0.1, 0.0, np.nan], [np.nextafter(0.1, 1), -0.0, -np.nan], [0.1001, 0, 1]])
    first, second, third = hash_rows(data, 0)
    assert first == second != third


@pytest.mark.parametrize("start", [0, 7, 10**11])
def test_folds_are_even_and_depend_on_position_alone(start):
    folds = assign_folds(start, 1000, seed=1)
    assert np.ptp(np.bincount(folds)) <= 2
    np.testing.assert_array_equal(folds[333:], assign_folds(start + 333, 667, seed=1))
    assert len(set(folds[::5])) == 5
