"""A lazy array's sum, mean, std, var, min and max."""

import statistics

import ml_dtypes
import numpy as np
import pytest

import zshard
from tests.support import assert_same, in_shards, on_linux, peak_memory_of
from zshard.engine import reducing

FUNCTIONS = [np.sum, np.mean, np.std, np.var, np.min, np.max]
NUMERIC = [
    *map(np.dtype, ["?", "i1", "u1", "i2", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]),
    *map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)),
]


@pytest.fixture
def stored(path):
    def stored(array, *cuts):
        zshard.save_sharded(path, {"w": in_shards(array, *cuts) if cuts else array}, overwrite=True)
        return zshard.open(path)["w"]

    return stored


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_narrow_floats_give_the_right_statistics(stored, dtype):
    values = np.random.default_rng(0).normal(0, 0.02, (700, 600)).astype(dtype)
    w, wide = stored(values, [300]), values.astype("f8")
    assert np.std(w) == w.std() == pytest.approx(0.02, rel=0.01)
    for function in FUNCTIONS:
        assert function(w) == pytest.approx(function(wide), rel=1e-9)
        assert type(function(w)) is np.float64
    assert np.std(w, dtype=dtype) == dtype(wide.std())
    assert w[...].dtype == np.concatenate([w, w]).dtype == dtype
    assert w.to_dask().dtype == ("f2" if dtype is np.float16 else "f4")


@pytest.mark.parametrize("dtype", NUMERIC, ids=str)
def test_reductions_agree_with_numpy_in_float64(stored, dtype, monkeypatch):
    monkeypatch.setattr(reducing, "CACHED_ELEMENTS", 4)  # so that a chunk has several parts
    real, imaginary = np.random.default_rng(0).integers(0, 9, (2, 5, 4, 3))
    values = real + 1j * imaginary if dtype.kind == "c" else real - 4 * (dtype.kind != "u")
    values = values.astype(dtype)
    w = stored(values, [2], [1])
    wide = values if dtype.kind in "biu" else values.astype("c16" if dtype.kind == "c" else "f8")
    for function in FUNCTIONS:
        for axis, keepdims in [(None, False), (0, False), (-1, True), ((2, 0), False), ((), False)]:
            found, expected = (function(a, axis=axis, keepdims=keepdims) for a in (w, wide))
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-12)


def test_numpys_other_arguments_work(stored):
    values = np.random.default_rng(0).normal(1, 0.5, (3000, 2)).astype(ml_dtypes.bfloat16)
    w, wide = stored(values, [7]), values.astype("f8")
    for function, options in [
        (np.std, {"ddof": 1}),
        (np.var, {"correction": 2, "axis": 0}),
        (np.var, {"mean": wide.mean(), "ddof": 1}),
        (np.mean, {"where": wide > 1}),
        (np.sum, {"initial": 5}),
        (np.sum, {"dtype": "i8"}),
        (np.max, {"initial": 99}),
    ]:
        np.testing.assert_allclose(function(w, **options), function(wide, **options), rtol=1e-12)
    out = np.zeros(2, "f4")
    assert np.sum(w, axis=0, out=out) is out
    assert_same(out, wide.sum(0).astype("f4"))
    with pytest.raises(ValueError, match="out= has shape"):
        w.sum(out=out)
    with pytest.raises(np.exceptions.AxisError):
        w.sum(axis=2)


@pytest.mark.parametrize("base, dtype", [(2**62, "i8"), (-(2**63), "i8"), (2**64 - 99, "u8")])
def test_large_integers_are_exact(stored, base, dtype):
    numbers = [base + step for step in (7, 0, 31, 2, 98)]
    w = stored(np.array(numbers, dtype), [2])
    assert (w.sum(), w.min(), w.max()) == (sum(numbers), min(numbers), max(numbers))
    assert w.mean() == sum(numbers) / 5
    assert w.std() == pytest.approx(statistics.pstdev(numbers), rel=1e-12)


def test_a_large_mean_does_not_hide_a_small_spread(stored):
    values = 1e15 + np.random.default_rng(0).integers(0, 9, 1000) / 8
    expected = statistics.pstdev(values.tolist())
    assert stored(values, [1, 300, 777]).std() == pytest.approx(expected, rel=1e-12)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("special", [[np.nan], [np.inf], [np.inf, -np.inf]])
@pytest.mark.parametrize("at", [0, 3])
def test_nan_and_infinity_spread_as_in_numpy(stored, special, at):
    values = np.insert(np.arange(5.0), at, special)
    w = stored(values.astype(ml_dtypes.bfloat16), [2])
    with np.errstate(all="ignore"):
        expected = [function(values) for function in FUNCTIONS]
    np.testing.assert_equal([function(w) for function in FUNCTIONS], expected)


def test_scalars_empty_arrays_and_dates(stored):
    scalar = stored(np.array(1.5, ml_dtypes.bfloat16))
    assert [function(scalar) for function in FUNCTIONS] == [1.5, 1.5, 0, 0, 1.5, 1.5]
    empty = stored(np.zeros((0, 3), "f2"))
    assert (empty.sum(), empty.sum(axis=0).tolist(), empty.max(axis=1).shape) == (0, [0] * 3, (0,))
    with pytest.warns(RuntimeWarning):
        assert np.isnan(empty.mean())
    with pytest.raises(ValueError, match="zero-size"):
        empty.min()
    dates = np.array(["2020-01-02", "2021-03-04"], "M8[D]")
    assert np.max(stored(dates)) == dates[1]


def test_packed_bits_are_not_taken_for_numbers(stored):
    torch = pytest.importorskip("torch")
    with pytest.raises(zshard.UnsupportedValueError, match="only as bits"):
        stored(torch.zeros(4, dtype=torch.uint8).view(torch.bits4x2)).mean()


@on_linux
def test_a_reduction_holds_little_of_the_tensor(stored):
    row = np.arange(1 << 20, dtype="f4")
    w, results = stored(np.broadcast_to(row, (96, len(row)))), []
    assert peak_memory_of(lambda: results.append(w.std())) < w.nbytes // 3
    assert results == [pytest.approx(row.std(dtype="f8"), rel=1e-12)]
