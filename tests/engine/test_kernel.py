"""The kernel on a system that misbehaves, and beside other threads."""

import errno
import fcntl
import os
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import zshard
from tests import executors
from tests.executors import on_both, system_call
from tests.support import assert_same, in_shards, noise, on_linux
from zshard.engine.executor import batches, compiled

STATE = {"w": noise((1030, 1024)), "small": noise((3,)), "tall": noise((70_001,), "int8")}


@pytest.fixture
def kernel():
    executors.require_kernel()
    return compiled.kernel


def evict(folder):
    for file in filter(os.path.isfile, folder.rglob("*")):
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@on_both
@pytest.mark.parametrize("source", ["plain", "packed", "safetensors"])
@pytest.mark.parametrize("keep", [0, 1000, 3 << 20])
def test_a_file_cut_short_during_a_read_raises(tmp_path, path, source, keep):
    if source == "safetensors":
        safetensors.numpy.save_file({"w": STATE["w"]}, path)
    else:
        zshard.save_sharded(path, {"w": STATE["w"]}, layout=source)
    largest = max(filter(os.path.isfile, tmp_path.rglob("*")), key=os.path.getsize)

    def read_and_cut(fd, buffers, offset, preadv=os.preadv):
        count = preadv(fd, buffers, offset)
        if count > 100_000:
            os.truncate(largest, keep)
        return count

    with system_call("preadv", read_and_cut), pytest.raises(zshard.CorruptCheckpointError):
        zshard.load_sharded(path)
    assert largest.stat().st_size == keep


@on_both
@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES, errno.ESTALE])
def test_a_failed_read_is_a_storage_error_that_names_the_file(path, code):
    zshard.save_sharded(path, STATE)
    w = zshard.open(path)["w"]

    def fail(*_):
        raise OSError(code, os.strerror(code))

    with system_call("preadv", fail), pytest.raises(zshard.StorageError) as caught:
        w[:]
    assert f"{path}/w/c.0.0" in str(caught.value)
    assert os.strerror(code) in str(caught.value)


@on_both
def test_short_reads_and_writes_are_continued(path):
    def write(fd, data, write=os.write):
        return write(fd, memoryview(data)[: 1 << 16])

    def read(fd, buffers, offset, preadv=os.preadv):
        return preadv(fd, [buffers[0][:9999]], offset)

    with system_call("write", write), system_call("preadv", read):
        zshard.save_sharded(path, STATE)
        assert_same(zshard.load_sharded(path), STATE)


@pytest.mark.parametrize("name", ["open", "preadv", "write", "fsync", "mkdir"])
def test_the_kernel_repeats_a_call_that_a_signal_interrupted(path, kernel, name):
    interrupted, real = {}, getattr(os, name)

    def call(*args):
        is_kernels = sys._getframe(1).f_code.co_filename == executors.__file__
        thread = threading.get_ident()
        if is_kernels and not interrupted.get(thread):
            interrupted[thread] = True
            raise OSError(errno.EINTR, "Interrupted system call")
        interrupted.update({thread: False} if is_kernels else {})
        return real(*args)

    with system_call(name, call):
        zshard.save_sharded(path, STATE)
        assert_same(zshard.load_sharded(path), STATE)
    assert interrupted


@on_linux
@pytest.mark.parametrize("layout", ["plain", "packed"])
@pytest.mark.parametrize("is_refused", [False, True])
def test_large_files_bypass_the_page_cache_where_that_is_allowed(path, kernel, layout, is_refused):
    try:
        os.close(os.open(path.with_name("probe"), os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct I/O")
    direct = []

    def write(fd, data, write=os.write):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT:
            direct.append(len(data))
            if is_refused:
                raise OSError(errno.EINVAL, "Invalid argument")
        return write(fd, data)

    with system_call("write", write):
        zshard.save_sharded(path, STATE, layout=layout)
    assert len(direct) == 1 if is_refused else sum(direct) >= STATE["w"].nbytes
    assert_same(zshard.load_sharded(path), STATE)


@on_linux
@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_a_cold_load_is_right_and_leaves_no_thread_or_file_open(path, kernel, layout):
    state = {str(n): noise((300 * n + 1, 1024), seed=n) for n in range(12)}
    zshard.save_sharded(path, state, layout=layout)
    zshard.load_sharded(path)
    before = [set(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]
    evict(path)
    assert_same(zshard.load_sharded(path), state)
    evict(path)
    columns = {name: np.zeros((len(w), 100), w.dtype) for name, w in state.items()}
    targets = {name: zshard.Sharded(state[name].shape, {(0, 500): columns[name]}) for name in state}
    zshard.load_sharded(path, targets)
    assert_same(columns, {name: w[:, 500:600] for name, w in state.items()})
    for kind, old in zip(("task", "fd"), before, strict=True):
        assert len(set(os.listdir(f"/proc/self/{kind}")) - old) <= 2  # pool threads end lazily


@on_linux
@on_both
def test_a_cold_load_of_a_damaged_checkpoint_raises(path):
    zshard.save_sharded(path, {"w": in_shards(STATE["w"], range(0, 1030, 103))})
    os.truncate(path / "w/c.5.0", 5000)
    (path / "w/c.7.0").unlink()
    evict(path)
    with pytest.raises(zshard.CorruptCheckpointError, match="w/c.[57].0"):
        zshard.load_sharded(path)


@on_linux
def test_files_in_memory_are_not_prefetched(kernel):
    if " /dev/shm tmpfs " not in Path("/proc/mounts").read_text():
        pytest.skip("/dev/shm is not a tmpfs")
    opened, refusals = [], [OSError(errno.EOPNOTSUPP, "Operation not supported")]

    def read(fd, buffers, offset, preadv=os.preadv):
        if refusals:
            raise refusals.pop()
        return preadv(fd, buffers, offset)

    def record(path, *args, real=os.open):
        opened.append(path)
        return real(path, *args)

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        zshard.save_sharded(f"{folder}/a", STATE)
        w = zshard.open(f"{folder}/a")["w"]
        with system_call("preadv", read), system_call("open", record):
            assert_same(w[:], STATE["w"])
    assert len(opened) == 1


def test_python_runs_while_the_kernel_waits(tmp_path, kernel):
    """A write to a pipe ends only once this thread has read it, which takes the GIL."""
    os.mkfifo(pipe := tmp_path / "pipe")
    data, buffer = noise((200_000,), "uint8").tobytes(), np.empty(1 << 20, np.uint8)
    parts = ((os.fsencode(pipe), data, None, b"", None),)
    writer = threading.Thread(target=kernel.write_files, args=((), parts, buffer, int))
    writer.start()
    assert pipe.read_bytes() == data
    writer.join()


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_hundreds_of_small_tensors_take_a_few_calls(path, kernel, monkeypatch, layout):
    calls = []
    for name in ("read_files", "write_files"):
        real = getattr(kernel, name)
        monkeypatch.setattr(kernel, name, lambda *args, real=real: calls.append(1) or real(*args))
    state = {str(n): np.full(3, n) for n in range(400)}
    zshard.save_sharded(path, state, layout=layout)
    saved = len(calls)
    assert_same(zshard.load_sharded(path), state)
    assert 0 < saved < 10
    assert 0 < len(calls) - saved < 40


def test_a_read_from_a_progress_function_uses_another_buffer(tmp_path, kernel, monkeypatch):
    zshard.save_sharded(tmp_path / "a", STATE)
    other, buffers, scratch = zshard.open(tmp_path / "a")["w"], [], batches.scratch
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4096")  # so that all runs on this thread
    monkeypatch.setattr(batches, "scratch", lambda *a: buffers.append(scratch(*a)) or buffers[-1])
    found = zshard.load_sharded(tmp_path / "a", progress=lambda done, _: done and other[:1])
    assert_same(found, STATE)
    assert len({buffer.ctypes.data for buffer in buffers}) > 1


def test_patterns_are_counted_only_into_a_table_that_holds_them_all(kernel):
    for dtype, size in [("u1", 1 << 8), ("u2", 1 << 16)]:
        data, counts = noise((100_001,), dtype), np.ones(size, "i8")
        kernel.count_patterns(data, counts)
        assert_same(counts, np.bincount(data, minlength=size) + 1)
        for unfit in [(data, counts[1:]), (data.astype("u4"), counts), (data[::2], counts)]:
            with pytest.raises(ValueError):
                kernel.count_patterns(*unfit)
