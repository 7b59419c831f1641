"""Any saved layout gives, on any target layout, the same bits as slicing the whole array."""

import tempfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import zshard
from tests.support import assert_same, bytes_read_by, in_shards, noise, on_linux, peak_memory_of

DTYPES = ["bool", "uint8", "int16", "float32", "int64", "complex128", ml_dtypes.bfloat16, "S3"]
small = st.lists(st.integers(0, 7), max_size=4).map(tuple)
# Large enough for several tiles, blocks and strips.
large = st.sampled_from(
    [(70_001,), (683, 512), (96, 1536), (1024, 769), (3, 130, 640), (40, 30, 8, 16)]
)
options = st.fixed_dictionaries(
    {
        "compression": st.sampled_from([None, None, "lz4", "zstd"]),
        "layout": st.sampled_from(["plain", "packed"]),
    }
)


def cuts(shape):
    def along(length):
        even = st.integers(1, 4).map(lambda count: range(0, length, -(-length // count) or 1))
        return even | st.lists(st.integers(0, length), max_size=3)

    return st.tuples(*map(along, shape))


def part(array, count, index, dim):
    step = -(-array.shape[dim] // count)
    return array[(*[slice(None)] * dim, slice(index * step, (index + 1) * step))]


@settings(max_examples=250)
@given(small | large, st.sampled_from(DTYPES), options, st.data())
def test_any_layout_to_any_other(shape, dtype, options, data):
    whole = noise(shape, dtype)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/c"
        zshard.save_sharded(path, {"w": in_shards(whole, *data.draw(cuts(shape)))}, **options)
        assert zshard.open(path).verify().ok

        target = np.zeros(shape, dtype, order=data.draw(st.sampled_from("CF")))
        zshard.load_sharded(path, {"w": in_shards(target, *data.draw(cuts(shape)))})
        assert_same(target, whole)

        mesh = {"a": data.draw(st.integers(1, 4)), "b": data.draw(st.integers(1, 3))}
        dims = {axis: data.draw(st.sampled_from([None, *range(len(shape))])) for axis in mesh}
        rule = [[axis for axis in mesh if dims[axis] == dim] for dim in range(len(shape))]
        rank = data.draw(st.integers(0, mesh["a"] * mesh["b"] - 1))
        expected = whole
        for axis, index in zip(mesh, divmod(rank, mesh["b"]), strict=True):
            if dims[axis] is not None:
                expected = part(expected, mesh[axis], index, dims[axis])
        sharding = zshard.Sharding(mesh, {"w": rule})
        assert_same(zshard.load_sharded(path, sharding=sharding, rank=rank), {"w": expected})
        assert zshard.open(path).plan(sharding, rank=rank).bytes_needed == expected.nbytes

        index = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
        assert_same(zshard.open(path)["w"][index], whole[index])


@pytest.mark.parametrize("compression", [None, "lz4"])
@pytest.mark.parametrize(
    ("shape", "at"),
    [
        ((10_007 * 2, 2048), [[10_007]]),
        ((5_000_011,), [[7]]),
        ((2, 3_000_017), []),
        ((9000, 1024), [[4001, 8003]]),
    ],
)
def test_chunks_and_tiles_larger_than_a_buffer(path, shape, at, compression):
    whole = noise(shape)
    zshard.save_sharded(path, {"w": in_shards(whole, *at)}, compression=compression)
    assert zshard.open(path).verify().ok
    assert_same(zshard.load_sharded(path), {"w": whole})
    for index in (np.s_[..., 5:-300], np.s_[1:, ...], np.s_[..., ::997]):
        assert_same(zshard.open(path)["w"][index], whole[index])


@pytest.mark.parametrize(
    "index",
    [
        [3, 0, 3],
        ([1, 5], [2, -1]),
        (slice(None), [[0], [2]]),
        (2, ..., [1, 0]),
        np.arange(7) % 2 == 0,
        [],
        True,
    ],
)
def test_fancy_indexing_is_numpys(path, index):
    whole = noise((7, 5, 3))
    zshard.save_sharded(path, {"w": in_shards(whole, [2, 5], [1])})
    assert_same(zshard.open(path)["w"][index], whole[index])


@pytest.mark.parametrize("index", [7, -8, (0, 0, 0), 1.5, "a", [9], np.ones(3, bool)])
def test_bad_indices(path, index):
    zshard.save_sharded(path, {"w": noise((7, 5))})
    with pytest.raises(IndexError):
        zshard.open(path)["w"][index]


@on_linux
@pytest.mark.parametrize("rule", [["x"], [None, "x"]])
@pytest.mark.parametrize("size", [2, 4, 8])
def test_a_rank_reads_what_its_plan_says_and_little_more_than_it_needs(path, rule, size):
    zshard.save_sharded(path, {"w": in_shards(noise((2049, 2048)), [683, 1366])})
    sharding = zshard.Sharding({"x": size}, {"w": rule})
    plan = zshard.open(path).plan(sharding, rank=1)
    read = min(
        bytes_read_by(lambda: zshard.load_sharded(path, sharding=sharding, rank=1))
        for _ in range(2)
    )
    assert plan.bytes_needed <= plan.bytes_read <= read <= plan.bytes_read + 2000
    assert read <= 1.15 * plan.bytes_needed


@on_linux
def test_memory_is_bounded_whatever_the_strides_or_cast(path):
    source = np.ones((8192, 16384), np.float32).T
    target = np.ones(source.shape, np.float16)
    assert peak_memory_of(lambda: zshard.save_sharded(path, {"w": source})) < 128 << 20
    assert peak_memory_of(lambda: zshard.load_sharded(path, {"w": target})) < 200 << 20


@on_linux
def test_thin_reads_keep_little_memory(tmp_path):
    wide, tall = noise((2003, 10007)), noise((15013, 4096), "uint16")
    zshard.save_sharded(tmp_path / "wide", {"w": in_shards(wide, [1000])})
    zshard.save_sharded(tmp_path / "tall", {"w": tall}, compression="lz4")
    columns, rows = (zshard.open(tmp_path / name)["w"] for name in ("wide", "tall"))

    def read():
        assert_same(rows[0], tall[0])
        for column in range(60):
            assert_same(columns[:, column], wide[:, column])

    assert peak_memory_of(read) < 80 << 20


@on_linux
def test_reads_of_many_tiny_tiles_keep_little_memory(path):
    whole, cut = noise((9, 256 * 2001), "uint8"), 256 * 1009
    zshard.save_sharded(path, {"w": in_shards(whole, [5], [cut])})
    w = zshard.open(path)["w"]

    def read():
        for start in range(80):
            assert_same(w[:5, start:cut], whole[:5, start:cut])

    assert peak_memory_of(read) < 20 << 20


def test_numpy_is_refused_a_view_of_storage(path):
    zshard.save_sharded(path, {"w": np.arange(3)})
    assert_same(np.asarray(w := zshard.open(path)["w"]), np.arange(3))
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(w, copy=False)
