"""The kernel and the NumPy executor write the same bytes, and read the same bits."""

import math
import os
import tempfile
import tracemalloc
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import zshard
from tests import executors
from tests.ranks import run_ranks
from tests.support import assert_same, files_in, in_shards, noise
from zshard.engine.buffers import HostBuffer
from zshard.engine.executor import batches, compiled, reads
from zshard.engine.executor.reads import Transfer, run_reads
from zshard.engine.executor.writes import run_writes
from zshard.engine.read_patterns import span_length, strided_pattern, tiled_pattern
from zshard.engine.records import Extent, Footer, ObjectWrite, Read, Write
from zshard.engine.scheduler import ignore
from zshard.engine.write_patterns import write_pattern
from zshard.geometry.box import Box
from zshard.geometry.grid import Grid
from zshard.spec import dtypes
from zshard.spec.array_spec import ArraySpec
from zshard.spec.chunk import Identity, tiling_of
from zshard.storage.local import LocalStore

DTYPES = st.sampled_from(["uint8", "int16", "float32", "int64", "complex128", "S3", "S70"])
IDENTITY = Identity("ab" * 16, 1, 7)
# On files, the kernel makes the system calls too. Elsewhere, Python hands it the bytes.
WAYS = ["numpy", "kernel", "kernel on fetched bytes", "kernel with portable loops"]


def _never(*_):
    raise AssertionError("the kernel left sound bytes to NumPy")


@contextmanager
def running(way):
    with pytest.MonkeyPatch.context() as patch:
        executors.use(patch.setattr, way.split()[0])
        if way == "numpy":
            yield
            return
        patch.setattr(reads, "_untile", _never)
        if "fetched" in way:
            patch.setattr(LocalStore, "is_folder", False)
        else:
            patch.setattr(reads, "_fetch", _never)
            patch.setattr(LocalStore, "batch", _never)
        # From malloc and with no byte to spare, so that AddressSanitizer sees any overrun.
        patch.setattr(batches, "scratch", lambda _, size: np.empty(size, np.uint8))
        compiled.kernel.use_portable_loops("portable" in way)
        try:
            yield
        finally:
            compiled.kernel.use_portable_loops(False)


@st.composite
def views(draw, shape, dtype):
    """An array of any order, steps, directions and alignment, and the bytes that it lies in."""
    dtype, plain = np.dtype(dtype), draw(st.booleans())
    order = range(len(shape)) if plain else draw(st.permutations(range(len(shape))))
    steps = [1 if plain else draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    outer = [shape[dim] * abs(steps[dim]) for dim in order]
    memory = noise((math.prod(outer) * dtype.itemsize + 96,), "uint8", seed=1)
    start = -memory.ctypes.data % 64 + draw(st.sampled_from([0, 0, 1, 16, 32]))
    array = np.ndarray(outer, dtype, memory, start).transpose(np.argsort(order))
    return array[(*(slice(None, None, step) for step in steps), ...)], memory


@st.composite
def boxes_in(draw, shape):
    if draw(st.booleans()):
        return Box.whole(shape)
    offset = tuple(draw(st.integers(0, length - 1)) for length in shape)
    room = [length - at for length, at in zip(shape, offset, strict=True)]
    return Box(offset, tuple(draw(st.integers(1, most)) for most in room))


@st.composite
def chunks(draw):
    """The tiling of an array's last chunk, which may be padded, and the shape that it holds."""
    tiny = st.lists(st.integers(1, 5), max_size=4).map(tuple)
    tile = draw(tiny | st.sampled_from([(64, 256), (37, 129), (3, 16, 128), (9001,), (128, 16)]))
    counts = [draw(st.integers(1, 2)) for _ in tile[1:]] + [draw(st.integers(1, 19))][: len(tile)]
    steps = [edge * count for edge, count in zip(tile, counts, strict=True)]
    held = tuple(draw(st.just(step) | st.integers(1, step)) for step in steps)
    dtype = dtypes.of_numpy(np.dtype(draw(DTYPES if math.prod(steps) < 99_999 else st.just("f4"))))
    grid = Grid.regular(tuple(map(sum, zip(steps, held, strict=True))), steps)
    nbytes = math.prod(tile) * dtype.itemsize
    block = draw(st.integers(nbytes // 40 + 1, 2 * nbytes) | st.just(4096))
    is_bare = draw(st.integers(0, 5)) == 0
    spec = ArraySpec(dtype, grid, not is_bare, None if is_bare else tile, block, None)
    return dtype, tiling_of(spec, (1,) * len(tile)), held


def check_read(record, dtype, expected, data):
    """Each way fills the target, and no byte around it."""
    target, memory = data.draw(views(expected.shape, dtype.numpy))
    before = memory.copy()
    target[...] = expected
    after = memory.tobytes()
    for way in WAYS:
        memory[...] = before
        with running(way):
            transfer = Transfer(record, HostBuffer(target, dtype), Box.whole(target.shape), 0)
            run_reads([transfer], ignore)
        assert memory.tobytes() == after, way


@settings(max_examples=300)
@given(chunks(), st.sampled_from([1, 5000, 1 << 20]), st.data())
def test_any_chunk_is_written_and_read_alike(chunk, step_bytes, data):
    dtype, tiling, shape = chunk
    source, _ = data.draw(views(shape, dtype.numpy))
    footer = Footer(tiling, IDENTITY, None if tiling.indexed else "a/b/chunk.sum")
    pattern = write_pattern(tiling, shape, None)
    write = Write(HostBuffer(source, dtype), (0,) * len(shape), pattern, footer)
    prefix = bytes(data.draw(st.sampled_from([0, 5, 4096])))
    written = []
    with tempfile.TemporaryDirectory() as folder, executors.system_call("fsync", lambda fd: None):
        store = LocalStore(folder)
        for way in WAYS:
            progress = []
            with running(way):
                objects = [ObjectWrite("a/b/chunk", [prefix, write], 0)]
                sizes = run_writes(store, objects, progress.append)
            written.append((sizes, sum(progress), files_in(folder)))
            assert written[-1] == written[0], way
        box = data.draw(boxes_in(shape))
        extent = Extent(store, "a/b/chunk", len(prefix), sizes[0][1])
        record = Read("w", extent, tiled_pattern(tiling, box, step_bytes), footer)
        check_read(record, dtype, source[box.slices], data)


@settings(max_examples=150)
@given(st.lists(st.sampled_from([1, 2, 7, 64]), max_size=3).map(tuple), DTYPES, st.data())
def test_bare_bytes_of_any_strides_are_read_alike(shape, name, data):
    dtype = dtypes.of_numpy(np.dtype(name))
    strides = tuple(dtype.itemsize * data.draw(st.sampled_from([0, 1, 3, 64, 500])) for _ in shape)
    size, offset = span_length(shape, strides, dtype.itemsize), data.draw(st.integers(0, 9))
    stored, box = noise((offset + size,), "uint8"), data.draw(boxes_in(shape))
    pattern = strided_pattern(strides, dtype.itemsize, box, data.draw(st.sampled_from([99, 65536])))
    with tempfile.TemporaryDirectory() as folder:
        stored.tofile(f"{folder}/file")
        record = Read("w", Extent(LocalStore(folder), "file", offset, size), pattern)
        whole = np.ndarray(shape, name, stored, offset, strides)
        check_read(record, dtype, whole[box.slices], data)


@pytest.mark.parametrize("shape", [(5_000_011,), (2, 3_000_017), (4099, 1024)])
def test_tiles_and_chunks_larger_than_the_buffer_are_written_alike(tmp_path, shape):
    source, dtype = noise(shape), dtypes.named("float32")
    tile = (*shape[:-1], 128) if shape[-1] == 1024 else shape
    spec = ArraySpec(dtype, Grid.regular(shape, shape), True, tile, 100_003, None)
    origin = (0,) * len(shape)
    tiling, written = tiling_of(spec, origin), []
    pattern, footer = write_pattern(tiling, shape, None), Footer(tiling, IDENTITY)
    objects = [ObjectWrite("chunk", [Write(HostBuffer(source, dtype), origin, pattern, footer)], 0)]
    for way in WAYS:
        with running(way):
            run_writes(LocalStore(str(tmp_path)), objects, ignore)
        written.append(hash((tmp_path / "chunk").read_bytes()))
    assert len(set(written)) == 1


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("source", ["plain", "packed", "safetensors"])
@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_casts_give_the_bits_of_astype(path, way, source, dtype):
    whole = np.random.default_rng(0).normal(size=(301, 768)).astype(np.float32)
    if source == "safetensors":
        safetensors.numpy.save_file({"w": whole}, path)
    else:
        zshard.save_sharded(path, {"w": in_shards(whole, [151])}, layout=source)
    target = np.zeros(whole.shape, dtype, order="F")
    with running(way):
        zshard.load_sharded(path, {"w": in_shards(target, [7], [100])})
    assert_same(target, whole.astype(dtype))


@executors.on_both
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_load_of_many_thin_columns_holds_few_of_their_patterns(path, dtype):
    # In a process of its own, since tracemalloc would count a Dask client's threads too.
    run_ranks(1, load_thin_columns, path, dtype)


def load_thin_columns(rank, path, dtype):
    whole = noise((100, 8300), "uint8").astype("float32")
    state = {str(n): whole + n for n in range(16)}
    safetensors.numpy.save_file(state, path)
    os.environ["LOCAL_WORLD_SIZE"] = "4096"  # so that one task reads them all
    reads._PARTS_AT_ONCE = 100
    columns = {name: np.zeros((100, 5), dtype) for name in state}
    targets = {name: zshard.Sharded(whole.shape, {(0, 7): columns[name]}) for name in state}
    peaks = []
    for count in (4, 4, 16):  # the first load fills caches
        tracemalloc.start()
        try:
            zshard.load_sharded(path, dict(list(targets.items())[:count]), strict=False)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[2] < 2 * peaks[1]
    assert_same(columns, {name: w[:, 7:12].astype(dtype) for name, w in state.items()})
