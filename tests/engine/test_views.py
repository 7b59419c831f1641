"""Any chain of views, read in any way, equals NumPy's result, and reads little more than that."""

import itertools
import math
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.numpy import save_file

import zshard
from tests import executors
from tests.engine.test_any_to_any import cuts, options, part
from tests.support import assert_same, bytes_read_by, in_shards, noise, on_linux, peak_memory_of
from zshard.engine import array as array_module
from zshard.engine.views import reshaping

shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6, 8, 12]), max_size=4).map(tuple) | st.sampled_from(
    [(0,), (3, 0, 2), (720,), (96, 1536), (6, 130, 64)]
)


def reshapes(size):
    """Shapes of this size, with some dims of length 1."""

    def multiplied(choices):
        shape, left = [], size
        for choice in choices:
            divisors = [n for n in range(1, 200) if left % n == 0]
            shape.append(divisors[choice % len(divisors)])
            left //= shape[-1]
        return [*shape, left]

    factored = st.lists(st.integers(0, 20), max_size=3).map(multiplied).flatmap(st.permutations)
    return factored.map(tuple) | st.just(()) if size == 1 else factored.map(tuple)


def one_more_view(draw, lazy, whole):
    kinds = ["T", "transpose", "reshape", "reshape", "astype", "stack"]
    kind = draw(st.sampled_from(kinds + ["narrow", "split", "concatenate"] * bool(whole.ndim)))
    if kind == "T":
        return lazy.T, whole.T
    if kind == "transpose":
        axes = draw(st.permutations(range(whole.ndim)))
        return lazy.transpose(axes), whole.transpose(axes)
    if kind == "reshape":
        shape = draw(reshapes(whole.size))
        return lazy.reshape(shape), whole.reshape(shape)
    if kind == "astype":
        dtype = draw(st.sampled_from(["float32", "float64"]))
        return lazy.astype(dtype), whole.astype(dtype)
    if kind == "stack":
        dim, other = draw(st.integers(-whole.ndim - 1, whole.ndim)), np.asarray(whole + 1)
        return zshard.stack([other, lazy], dim), np.stack([other, whole], dim)
    dim = draw(st.integers(-whole.ndim, whole.ndim - 1))
    length = whole.shape[dim]
    start = draw(st.integers(0, length))
    stop = draw(st.integers(min(start + 1, length), length))
    inside = whole.take(range(start, stop), dim)
    if kind == "narrow":
        return lazy.narrow(dim, start, stop - start), inside
    first, middle, last = lazy.split([start, stop - start, length - stop], dim)
    if kind == "split":
        return middle, inside
    order = [*range(stop, length), *range(length), *range(start)]
    return zshard.concatenate([last, lazy, first], dim), whole.take(order, dim)


@pytest.mark.parametrize("executor_name", executors.EXECUTORS)
@settings(max_examples=150)
@given(shapes, options | st.none(), st.booleans(), st.data())
def test_any_chain_onto_any_sharding(executor_name, shape, options, cramped, data):
    whole = np.arange(math.prod(shape), dtype="int32").reshape(shape)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        executors.use(patch.setattr, executor_name)
        path = f"{folder}/c"
        if options is None:
            save_file({"w": whole}, path)
        else:
            zshard.save_sharded(path, {"w": in_shards(whole, *data.draw(cuts(shape)))}, **options)
        if cramped and whole.size < 1000:  # so that small arrays have many windows and runs
            patch.setattr(array_module, "WINDOW", 160)
            patch.setattr(reshaping, "WINDOW", 160)
            patch.setattr(reshaping, "GAP_BYTES", 8)
        stored = zshard.open(path)
        view = stored["w"]
        for _ in range(data.draw(st.integers(1, 5))):
            view, whole = one_more_view(data.draw, view, whole)
        derived, shape = stored.assign({"w": view}), whole.shape

        target = np.zeros(shape, whole.dtype, order=data.draw(st.sampled_from("CF")))
        zshard.load_sharded(derived, {"w": in_shards(target, *data.draw(cuts(shape)))})
        assert_same(target, whole)

        count, dim = data.draw(st.integers(1, 4)), data.draw(st.integers(0, max(len(shape) - 1, 0)))
        rank = data.draw(st.integers(0, count - 1))
        rule = ["a" if each == dim else None for each in range(len(shape))]
        expected = part(whole, count, rank, dim) if shape else whole
        sharding = zshard.Sharding({"a": count}, {"w": rule})
        loaded = zshard.load_sharded(derived, sharding=sharding, rank=rank, framework="numpy")
        assert_same(loaded, {"w": expected})
        assert_same(np.asarray(derived.plan(sharding, rank=rank).compute()[rank]["w"]), expected)

        index = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
        assert_same(view[index], whole[index])
        if shape and whole.size:
            assert np.array_equal(view.sum(dim), whole.sum(dim, "float64"))


@pytest.fixture(params=["apart", "stacked", "flat", "transposed", "safetensors"])
def experts(request, path):
    """64 experts as one view, from each way that they come."""
    whole = noise((64, 256, 512), "uint16")
    if request.param == "safetensors":
        save_file({str(n): expert for n, expert in enumerate(whole)}, path)
    elif request.param == "apart":
        zshard.save_sharded(path, {str(n): expert for n, expert in enumerate(whole)})
    else:
        forms = {"stacked": whole, "flat": whole.ravel(), "transposed": whole.transpose(0, 2, 1)}
        zshard.save_sharded(path, {"w": forms[request.param]})
    stored = zshard.open(path)
    if "w" not in stored:
        view = zshard.stack([stored[str(n)] for n in range(64)])
    elif request.param == "transposed":
        view = stored["w"].transpose(0, 2, 1)
    else:
        view = zshard.stack(
            expert.reshape(256, 512) for expert in stored["w"].split(len(stored["w"]) // 64)
        )
    return stored.assign(dict.fromkeys(stored) | {"w": view}), whole


@on_linux
def test_a_rank_reads_only_its_own_expert(experts, executor):
    derived, whole = experts
    sharding, target = zshard.Sharding({"ep": 64}, {"w": ["ep"]}), np.zeros_like(whole[:1])

    def load(rank):
        zshard.load_sharded(derived, {"w": target}, sharding=sharding, rank=rank)

    load(0)  # which imports what a load needs
    assert target.nbytes <= bytes_read_by(lambda: load(37)) <= 1.15 * target.nbytes
    assert_same(target[0], whole[37])
    assert target.nbytes <= derived.plan(sharding, rank=37).bytes_read <= 1.15 * target.nbytes


@on_linux
def test_a_transpose_of_a_large_matrix_reads_it_once(path):
    whole = noise((2048, 6000), "uint32")
    save_file({"w": whole}, path)
    view = zshard.open(path)["w"].T
    assert_same(view[...], whole.T)
    assert bytes_read_by(lambda: view[...]) < 1.05 * whole.nbytes
    assert bytes_read_by(lambda: zshard.stack([view, view])[...]) < 2.1 * whole.nbytes


@on_linux
def test_long_gaps_in_a_reshape_are_not_read(path):
    whole = noise((64, 1 << 16), "uint32")
    save_file({"w": whole.ravel()}, path)
    columns = zshard.open(path)["w"].reshape(64, -1).narrow(1, 5000, 8000)
    assert_same(columns[...], whole[:, 5000:13000])
    assert bytes_read_by(lambda: columns[...]) < 1.05 * columns.nbytes


def test_a_window_of_thousands_of_parts_opens_few_files_at_once(path):
    resource = pytest.importorskip("resource")
    whole = noise((3, 600))
    zshard.save_sharded(path, {"w": in_shards(whole, [], range(600))})
    view, limits = zshard.open(path)["w"].reshape(-1), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, limits[1]))
    try:
        found = view.astype("float64")[...]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with np.errstate(invalid="ignore"):
        assert_same(found, whole.ravel().astype("float64"))


def test_chunks_follow_the_stored_ones(path):
    zshard.save_sharded(path, {"w": in_shards(noise((12, 8)), [4, 6], [2])})
    w = zshard.open(path)["w"]
    assert w.T.chunks == ((2, 6), (4, 2, 6))
    assert w.narrow(0, 5, 6).chunks == ((1, 5), (2, 6))
    assert w.reshape(3, 4, 8).chunks == ((1, 2), (4,), (2, 6))
    assert zshard.stack([w, w], 1).chunks == ((4, 2, 6), (1, 1), (2, 6))


def test_views_that_differ_are_different_dask_arrays(path):
    zshard.save_sharded(path, {"a": noise((4, 4)), "b": noise((4, 4), seed=1)})
    a, b = zshard.open(path).values()
    made = [a, a.T, b.T, *a.split(2), *a.split(2, 1), a.reshape(2, 8), a.T.reshape(2, 8)]
    made += [zshard.stack(pair, dim) for pair in itertools.permutations([a, b]) for dim in (0, 1)]
    made += [zshard.stack([a, np.full((4, 4), n, "float32")]) for n in range(2)]
    assert len({view.to_dask().name for view in made}) == len(made)
    assert a.T.to_dask().name == zshard.open(path)["a"].T.to_dask().name


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stacked", "dequantized"])
def test_exporting_a_view_of_two_gigabytes_takes_little_memory(tmp_path, kind):
    import ml_dtypes

    expert = (noise((4096, 4096), "uint8") % 120).view(ml_dtypes.float8_e4m3fn)
    values = expert.astype(ml_dtypes.bfloat16)
    if kind == "stacked":
        zshard.save_sharded(tmp_path / "in", {"a": values, "b": -values})
        stored = zshard.open(tmp_path / "in")
        derived = stored.assign({"a": None, "b": None, "w": zshard.stack([*stored.values()] * 32)})
    else:
        codes = zshard.Sharded((64, 4096, 4096), {(n, 0, 0): expert[None] for n in range(64)})
        scales = np.full((64, 32, 32), -1, "float32")
        zshard.save_sharded(tmp_path / "in", {"w": codes, "w_scale_inv": scales})
        derived = zshard.open(tmp_path / "in").dequantize("bfloat16")
    assert derived["w"].nbytes == 2 << 30
    assert peak_memory_of(lambda: zshard.export(derived, tmp_path / "out")) < 256 << 20
    assert_same(zshard.open(tmp_path / "out")["w"][63], -values)
