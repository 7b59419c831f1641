"""Ctrl-C, and a signal handler that saves, at any moment of a save."""

import itertools
import linecache
import os
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import torch
import torch.distributed as dist

import zshard
from tests import faults
from tests.executors import on_both, through_os
from tests.models import Model, parallelise
from tests.ranks import run_ranks
from tests.support import ROOT, on_linux

pytestmark = on_linux
SAVES = {"sync": zshard.save_sharded, "async": zshard.save_sharded_async}
ASYNC_FIRST = [SAVES["async"], pytest.param(SAVES["sync"], marks=pytest.mark.slow)]
_BY_CHANCE = 5  # lines that run only if the working thread is not done yet


def state(value, rank=0, size=1):
    w = zshard.Sharded((2,), {at: np.full(1, value) for at in range(rank, 2, size)})
    return {"w": w, "t": torch.full((3,), value), "step": value}


def value_at(path):
    """The one value that a checkpoint holds, or None if there is no checkpoint."""
    if not os.path.exists(path):
        return None
    tree = zshard.load_sharded(path)
    (value,) = {*tree["w"].tolist(), *tree["t"].tolist(), tree["step"]}
    return value


def finish(result):
    return result.result(60) if isinstance(result, Future) else result


def resources():
    return threading.active_count(), len(os.listdir("/proc/self/fd"))


def assert_nothing_is_left(folder, before):
    deadline = time.monotonic() + 10  # a thread ends just after its work does
    while any(map(int.__gt__, resources(), before)) and time.monotonic() < deadline:
        time.sleep(0.0005)
    assert not any(map(int.__gt__, resources(), before))
    assert [name for name in os.listdir(folder) if name.startswith(".")] == []


@contextmanager
def tracing(on_line):
    def trace(frame, event, argument):
        if event == "line" and frame.f_code.co_filename != __file__:
            on_line((frame.f_code.co_filename, frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def lines_run_by(save, folder, state):
    """Every line that a call executes on this thread, in zshard and in any library."""
    for name in ("cold", "warm"):
        lines, path = {}, folder / name
        with tracing(lines.setdefault):
            result = save(path, state)
        finish(result)
    assert sum("zshard" in file for file, _ in lines) > 200
    return list(lines)


def assert_few_were_missed(missed, lines):
    """Python's own lines also depend on its caches and its garbage collector."""
    assert sum(file.startswith(str(ROOT / "zshard")) for file, _ in missed) <= _BY_CHANCE, missed
    assert len(missed) <= len(lines) // 10, missed


def at_line(line, handler):
    """Call a handler once, just before that line."""
    handlers = [handler]
    return tracing(lambda reached: reached == line and handlers and handlers.pop()())


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture
def folder(tmp_path, monkeypatch):
    through_os(monkeypatch.setattr)
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # thousands of saves, none of them durable
    return tmp_path


@pytest.mark.parametrize("save", ASYNC_FIRST)
def test_an_interrupt_at_every_line(folder, save):
    lines = lines_run_by(save, folder, state(0))
    before, missed = resources(), set(lines)
    for number, line in enumerate(lines):
        live, result = state(1), None
        try:
            with at_line(line, interrupt):
                result = save(folder / str(number), live)
        except KeyboardInterrupt:
            missed.remove(line)
        live["t"].zero_()
        finish(save(folder / "next", state(number + 2), overwrite=True))
        assert value_at(folder / str(number)) in (1, None if result is None else 1), line
        assert value_at(folder / "next") == number + 2, line
        assert_nothing_is_left(folder, before)
    assert_few_were_missed(missed, lines)


@pytest.mark.parametrize("save", ASYNC_FIRST)
def test_a_save_from_a_handler_at_every_line(folder, save):
    lines = lines_run_by(save, folder, state(0))
    before, inner, missed = resources(), itertools.cycle(SAVES.values()), set(lines)
    for number, line in enumerate(lines):
        live, results, other = state(1), [], folder / f"inner {number}"

        def handler(results=results, other=other):
            results.append(next(inner)(other, state(2)))

        with at_line(line, handler):
            results.append(save(folder / str(number), live))
        live["t"].zero_()
        list(map(finish, results))
        if len(results) == 2:
            missed.remove(line)
        assert value_at(folder / str(number)) == 1, line
        assert value_at(other) == (2 if len(results) == 2 else None), line
        assert_nothing_is_left(folder, before)
    assert_few_were_missed(missed, lines)


def interrupt_one_of_two_ranks(rank, folder, save, victim):
    through_os(setattr)
    os.fsync = lambda fd: None
    lines = lines_run_by(save, folder, state(0, rank, 2))
    # Before its capture begins, an interrupted call is a skipped one, which other tests cover.
    lines = itertools.dropwhile(lambda line: "save.prepare(" not in linecache.getline(*line), lines)
    shared = [[line for line in lines if line[0].startswith(str(ROOT / "zshard/saving"))]]
    assert len(shared[0]) > 50
    dist.broadcast_object_list(shared, victim)
    for number, line in enumerate(shared[0]):
        dist.barrier()
        path, result = folder / f"step {number}", None
        ours = line if rank == victim else None
        with suppress(KeyboardInterrupt, zshard.ZshardError), at_line(ours, interrupt):
            result = save(path, state(1, rank, 2), timeout=60)
        finish(save(folder / "emergency", state(number, rank, 2), overwrite=True, timeout=60))
        assert not isinstance(result, Future) or result.done()
        assert (value_at(path) in (1, None), value_at(folder / "emergency")) == (True, number), line


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_the_next_save_works_after_an_interrupt_on_one_of_two_ranks(tmp_path, save, victim):
    run_ranks(2, interrupt_one_of_two_ranks, tmp_path, save, victim)
    assert [name for name in os.listdir(tmp_path) if name.startswith(".")] == []


@pytest.fixture
def ctrl_c():
    """Sends SIGINT to the main thread, and returns once its handler has raised."""
    handled = threading.Event()

    def handler(*_):
        handled.set()
        raise KeyboardInterrupt

    def send():
        handled.clear()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert handled.wait(60)
        time.sleep(0.002)

    previous = signal.signal(signal.SIGINT, handler)
    yield send
    signal.signal(signal.SIGINT, previous)


@on_both
@pytest.mark.parametrize("in_place", [False, True])
def test_ctrl_c_at_every_storage_call(place, monkeypatch, ctrl_c, in_place):
    options = {"layout": "plain" if in_place else "packed"}
    for at in itertools.count():
        target, calls = place / str(at), itertools.count()
        if in_place and place.options is None:
            os.mkdir(target.url)
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            faults.watch(
                patch.setattr, lambda *_, at=at, calls=calls: next(calls) == at and ctrl_c()
            )
            target.save(state(1), **options)
            break
        assert not [t for t in threading.enumerate() if t.name in ("zshard-heartbeat", "zshard-io")]
        if not target.store.has("zarr.json"):
            assert target.files() == []
            target.save(state(1), **options)
        assert target.load()["t"].tolist() == [1, 1, 1]
    assert at > 3
    assert not [key for key in place.files() if key.startswith(".")]


def test_real_signals_at_random_moments(folder):
    large, dice = {"w": np.ones(1 << 20)}, random.Random(0)
    finish(zshard.save_sharded_async(folder / "next", large))
    before, previous = resources(), signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        for number, save in zip(range(60), itertools.cycle(SAVES.values()), strict=False):
            main = threading.main_thread().ident
            timer = threading.Timer(
                dice.uniform(0, 0.01), signal.pthread_kill, (main, signal.SIGUSR1)
            )
            large["w"][:] = number
            with suppress(KeyboardInterrupt):
                timer.start()
                save(folder / "maybe", large, overwrite=True)
                while True:  # a signal that comes just before a long sleep would not end it
                    time.sleep(0.001)
            large["w"][:] = -1
            finish(zshard.save_sharded_async(folder / "next", large, overwrite=True))
            if (folder / "maybe").exists():
                (value,) = np.unique(zshard.load_sharded(folder / "maybe")["w"])
                assert 0 <= value <= number
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert_nothing_is_left(folder, before)


class SavesWhileItIsCaptured:
    def __init__(self, path):
        self._path = path

    def state_dict(self):
        zshard.save_sharded(self._path, {"step": 1}, timeout=60)
        return {}

    def load_state_dict(self, state): ...


def save_during_a_capture_with_collectives(rank, folder):
    model = parallelise(Model(), "fsdp1", rank, 2)
    with pytest.raises(zshard.ZshardError, match="interrupted"):
        state = {"model": model, "handler": SavesWhileItIsCaptured(folder / "inner")}
        zshard.save_sharded(folder / "outer", state, timeout=60)
    zshard.save_sharded(folder / "next", model, timeout=60)


def test_a_handlers_save_does_not_wait_for_one_that_it_has_suspended(tmp_path):
    run_ranks(2, save_during_a_capture_with_collectives, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["inner", "next"]


def test_a_warning_from_the_working_thread_points_at_the_caller(path):
    runs = zshard.CheckpointManager(path)
    runs.save(2, {})
    with warnings.catch_warnings(record=True, action="always") as caught:
        runs.save_async(1, {}).result()
    assert [warning.filename for warning in caught] == [__file__]


def test_a_background_save_from_the_last_exit_handler_is_finished(path):
    program = """
import atexit, sys
atexit.register(lambda: zshard.save_sharded_async(sys.argv[1], {"a": numpy.ones(1 << 20)}))
import numpy, zshard
zshard.save_sharded(sys.argv[1] + "-first", {"a": numpy.ones(1)})
"""
    subprocess.run([sys.executable, "-c", program, path], check=True)
    assert zshard.load_sharded(path)["a"].sum() == 1 << 20
