"""Which steps are due, in one process and on real ranks, and what becomes of signals."""

import itertools
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import zshard
from tests.ranks import run_ranks
from zshard import CheckpointManager
from zshard.coordination import voter
from zshard.coordination.store_coordinator import StoreCoordinator
from zshard.handlers.torch import compat
from zshard.runs import schedule

TERM, USR1 = signal.SIGTERM, signal.SIGUSR1


@pytest.fixture(autouse=True)
def _handlers_are_put_back():
    handlers = {number: signal.getsignal(number) for number in (TERM, USR1, signal.SIGINT)}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(schedule, "time", clock)
    return clock


def test_every_makes_its_multiples_due_but_not_step_0(tmp_path):
    runs = CheckpointManager(tmp_path, every=np.int64(4))
    assert [step for step in range(13) if runs.due(step)] == [4, 8, 12]
    assert runs.due(np.int64(8)) is True
    assert not runs.preempted


def test_a_resumed_loop_saves_each_step_once(tmp_path):
    for last in (4, 5, 8):
        runs = CheckpointManager(tmp_path, every=2, every_seconds=1000)
        for step in range((runs.latest() or 0) + 1, last + 1):
            if runs.due(step):
                runs.save(step, {"step": step})
    assert runs.steps() == [2, 4, 6, 8]


def test_time_counts_from_the_start_a_due_step_or_a_save(tmp_path, clock):
    runs = CheckpointManager(tmp_path, every=14, every_seconds=timedelta(seconds=30))
    due = []
    for step in range(1, 19):
        clock.now += 10
        if runs.due(step):
            due.append(step)
        assert runs.due(step) == (step in due)
        if step == 7:
            runs.save(step, {})
    assert due == [3, 6, 10, 13, 14, 17]
    assert not runs.preempted


@pytest.mark.parametrize(
    ("option", "values"),
    [
        ("every", [0, -1, 1.5, True, "10"]),
        ("every_seconds", [0, -1, float("nan"), True, "10", timedelta(0)]),
        ("signals", ["SIGTERM", ["SIGTERM"], b"\x0f", [0], [999], [True], [TERM, signal.SIGKILL]]),
    ],
)
def test_bad_options_are_refused_and_set_no_handler(tmp_path, option, values):
    before = signal.getsignal(TERM)
    for value in values:
        with pytest.raises(zshard.UnsupportedValueError, match=f"{option}="):
            CheckpointManager(tmp_path, **{"signals": [TERM], option: value})
        assert signal.getsignal(TERM) is before


def test_due_needs_a_schedule_and_a_step_on_the_host(tmp_path):
    with pytest.raises(zshard.UnsupportedValueError, match="every=, every_seconds= or signals="):
        CheckpointManager(tmp_path).due(1)
    for step in (-1, 1.0, True, None, torch.tensor(1)):
        with pytest.raises(zshard.UnsupportedValueError, match="whole number"):
            CheckpointManager(tmp_path, every=1).due(step)


def test_each_signal_makes_the_next_step_due_for_each_manager_that_takes_it(tmp_path):
    first, second = (CheckpointManager(tmp_path, signals=given) for given in (TERM, [TERM, USR1]))
    assert not first.due(1)
    signal.raise_signal(TERM)
    signal.raise_signal(TERM)
    assert not first.due(1) and not first.preempted  # an answer stands
    assert first.due(2) and first.due(2) and first.preempted and not second.preempted
    assert second.due(2) and not second.due(3)
    signal.raise_signal(USR1)
    assert second.due(4) and not first.due(4)
    assert first.preempted
    assert not CheckpointManager(tmp_path, signals=TERM).due(5)


@pytest.mark.parametrize("is_set_first", [True, False])
def test_the_programs_own_handler_runs_and_stays(tmp_path, is_set_first):
    calls = []

    def handler(number, frame):
        calls.append(number)

    signal.signal(USR1, handler if is_set_first else signal.SIG_IGN)
    runs = CheckpointManager(tmp_path, signals=USR1)
    if not is_set_first:
        signal.signal(USR1, handler)
    signal.raise_signal(USR1)
    assert calls == [USR1] and runs.due(1) and runs.preempted and not runs.due(2)
    del runs
    assert signal.getsignal(USR1) is handler


def test_a_handler_that_calls_the_managers_outlives_it(tmp_path):
    signal.signal(USR1, signal.SIG_IGN)
    runs = CheckpointManager(tmp_path, signals=USR1)
    earlier = signal.signal(USR1, handler := lambda *args: earlier(*args))
    signal.raise_signal(USR1)
    assert runs.due(1) and not runs.due(2)
    del runs
    signal.raise_signal(USR1)
    assert signal.getsignal(USR1) is handler


def test_an_event_loop_keeps_its_wakeup_pipe(tmp_path):
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    before = signal.set_wakeup_fd(writing)
    runs = CheckpointManager(tmp_path, signals=USR1)
    signal.raise_signal(USR1)
    assert runs.due(1) and os.read(reading, 9) == bytes([USR1])
    del runs
    assert signal.set_wakeup_fd(before) == writing
    os.close(reading), os.close(writing)


def test_only_a_second_ctrl_c_interrupts(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    runs = CheckpointManager(tmp_path, signals=signal.SIGINT)
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        pytest.fail("the first interrupted")
    assert runs.due(1)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_signals_need_the_main_thread_only_to_make_the_manager(tmp_path):
    with ThreadPoolExecutor(1) as other:
        with pytest.raises(zshard.UnsupportedValueError, match="main thread"):
            other.submit(CheckpointManager, tmp_path, signals=TERM).result()
        assert not other.submit(CheckpointManager, tmp_path, every_seconds=99).result().due(1)
        runs = CheckpointManager(tmp_path, signals=TERM)
        signal.raise_signal(TERM)
        assert other.submit(runs.due, 1).result()


def test_a_pickled_manager_watches_from_its_first_question(tmp_path):
    runs = pickle.loads(pickle.dumps(CheckpointManager(tmp_path, signals=TERM)))
    assert not runs.due(1)
    signal.raise_signal(TERM)
    assert runs.due(2)


WITHOUT_TORCH = """
import multiprocessing, signal, sys, threading, time, zshard
held = [zshard.CheckpointManager(sys.argv[1], signals=signal.SIGTERM)]

def train():
    assert not held[0].due(1)
    signal.raise_signal(signal.SIGTERM)
    assert held[0].due(2)

fork = multiprocessing.get_context("fork")
for step in range(10):
    (worker := fork.Process(target=time.sleep, args=[20])).start()
    worker.terminate()
    worker.join()
    assert worker.exitcode == -signal.SIGTERM and not held[0].due(step)
(trainer := fork.Process(target=train)).start()
trainer.join()
assert trainer.exitcode == 0
train()
assert "torch" not in sys.modules
(thread := threading.Thread(target=held.clear)).start()
thread.join()
print("alive", flush=True)
signal.raise_signal(signal.SIGTERM)
"""


def test_forked_workers_die_and_so_does_a_process_whose_manager_is_gone(tmp_path):
    command = [sys.executable, "-c", WITHOUT_TORCH, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("alive\n", -TERM), done.stderr


def _train(state, rank):
    state["weights"] = np.sin(state["weights"] + state["rng"].value.random(8))
    gradient = torch.tensor([state["weights"].sum() + rank])
    dist.all_reduce(gradient)
    state["weights"] += gradient.item() / 100
    state["step"] += 1


def _fresh(rank):
    return {"weights": np.zeros(8), "rng": zshard.PerRank(np.random.default_rng(rank)), "step": 0}


def _saved(state, rank):
    return state | {"weights": zshard.PerRank(state["weights"])}


def _preempted_once(rank, folder, seed):
    """One job, from its resumption until a signal has reached one rank. Returns its last state."""
    dice = random.Random(seed)
    victim, delay = dice.randrange(4), dice.uniform(0, 0.04)
    message_in_save = dice.choice([None, None, None, 0, 1])
    runs = CheckpointManager(folder, keep_last=2, every=30, signals=[TERM])
    save = dice.choice([runs.save, runs.save_async])
    state, messages = _fresh(rank), itertools.count()
    if runs.latest() is not None:
        state = runs.load(_saved(state, rank))
        state["weights"] = state["weights"].value

    def send():
        if rank == victim:
            os.kill(os.getpid(), TERM)

    def gather(coordinator, message, gather=StoreCoordinator.gather):
        if not coordinator.call.is_vote and next(messages) == message_in_save:
            send()
        return gather(coordinator, message)

    if message_in_save is None:
        threading.Timer(delay, send).start()
    with mock.patch.object(StoreCoordinator, "gather", gather):
        while not runs.preempted:
            _train(state, rank)
            if runs.due(state["step"]):
                save(state["step"], _saved(state, rank))
        runs.wait()
    assert runs.latest() == state["step"]
    return state


def _preempted_often(rank, folder):
    voter._NAP_SECONDS = 0.005
    ends = [_preempted_once(rank, folder, seed) for seed in range(50)]
    steady = _fresh(rank)
    for end in ends:
        while steady["step"] < end["step"]:
            _train(steady, rank)
        assert end["weights"].tobytes() == steady["weights"].tobytes()
    return [end["step"] for end in ends]


def test_sigterm_to_one_of_4_ranks_at_50_moments_saves_one_step_and_resumes_exactly(tmp_path):
    first, *others = run_ranks(4, _preempted_often, tmp_path)
    assert others == [first] * 3 and len(set(first)) == 50


def _assert_alike(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    assert all(each == value for each in values), values


def _until_preempted(runs, step=1):
    while not (runs.due(step) and runs.preempted):
        step += 1
        time.sleep(0.001)
    return step


def _until_a_vote_is_over(runs):
    while not runs._schedule._alarm._voter._results:
        time.sleep(0.001)


def _drifting(rank, folder):
    """No collective, steps that leap and go back, repeated questions, and two managers."""
    ours = random.Random(rank)
    timed = CheckpointManager(f"{folder}/as-rank-{rank}-knows-it", every_seconds=0.01)
    signalled = CheckpointManager(folder, signals=USR1)
    answers, step = [], 0
    for count in itertools.count():
        step = step - 12 if count % 10 == 9 else step + 4
        answers.append((timed.due(step), signalled.due(step), signalled.preempted))
        if ours.random() < 0.3:
            assert (timed.due(step), signalled.due(step), signalled.preempted) == answers[-1]
        if (rank, count) == (2, 20):
            signal.raise_signal(USR1)
        if signalled.preempted and sum(answer[0] for answer in answers) >= 5:
            break
        time.sleep(ours.uniform(0, 0.001 * (1 + rank)))
    _assert_alike(answers)
    assert sum(answer[1] for answer in answers) == 1


def _promptly(rank, folder):
    """The very next step is due, though the signalled rank was inside a collective all along."""
    runs = CheckpointManager(folder, signals=TERM)
    assert not runs.due(1)
    dist.barrier()
    if rank == 1:
        threading.Timer(0.05, os.kill, [os.getpid(), TERM]).start()
    else:
        _until_a_vote_is_over(runs)
    dist.barrier()
    assert runs.due(2) and runs.preempted


def _with_clocks_that_differ(rank, folder):
    clock = SimpleNamespace(now=1e6 * rank, monotonic=lambda: clock.now)
    schedule.time = clock
    runs = CheckpointManager(folder, every_seconds=60)
    clock.now += 3600 * rank
    for step in range(30):
        assert not runs.due(step)
        time.sleep(0.002)
    dist.barrier()
    clock.now += 60
    step = next(step for step in itertools.count(30) if time.sleep(0.001) or runs.due(step))
    schedule.time = time
    _assert_alike(step)
    assert not runs.preempted


class _NoOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, *_, **__):
        raise AssertionError(f"due ran {operator}")


def _without_torch_operators(rank, folder):
    """Collectives, copies and `.item()` are operators. gloo counts those of any thread."""
    runs = CheckpointManager(folder, every=3, every_seconds=0.01, signals=TERM)
    collectives = dist.group.WORLD._get_sequence_number_for_group
    before, synchronised = collectives(), []
    with pytest.MonkeyPatch.context() as patch, _NoOperators():
        for module in (torch.cuda, torch.accelerator, torch.cpu):
            patch.setattr(module, "synchronize", lambda *_: synchronised.append(True))
        if rank == 3:
            signal.raise_signal(TERM)
        step = _until_preempted(runs)
    assert collectives() == before and not synchronised
    _assert_alike(step)
    assert collectives() > before


def _without_talking(rank, folder):
    threads = set(threading.enumerate())
    if rank == 1:
        runs = CheckpointManager(folder, every=2)
        assert [runs.due(step) for step in (1, 2)] == [False, True]
        assert set(threading.enumerate()) <= threads


def _about_different_steps(rank, folder):
    runs = CheckpointManager(folder, signals=TERM)
    assert not runs.due(100 if rank else 1)
    dist.barrier()
    if rank == 0:
        signal.raise_signal(TERM)
    _until_a_vote_is_over(runs)
    if rank:
        assert runs.due(101)
    else:
        with pytest.raises(zshard.MismatchError, match="the same steps"):
            runs.due(2)


def _with_an_absent_rank(rank, folder):
    voter.TIMEOUT_SECONDS = 0.3
    if rank != 2:
        runs = CheckpointManager(folder, every_seconds=0.01)
        with pytest.raises(zshard.RankTimeoutError, match=r"waiting for .*due\(\)"):
            _until_preempted(runs)


def _while_torch_waits_on_the_store(rank, folder):
    """As in `new_group`, one rank waits for a key that the others set only after their answer."""
    runs, store = CheckpointManager(folder, signals=TERM), compat.default_store()
    if not hasattr(store, "clone"):
        return
    has_connected = _when_called("_attend")
    assert not runs.due(1)
    has_connected.wait()
    dist.barrier()
    if rank == 1:
        store.wait(["answered"])
    else:
        signal.raise_signal(TERM)
        _until_a_vote_is_over(runs)
        store.set("answered", "")
    dist.barrier()
    assert runs.due(2)


def _in_turn(rank, folder, scenes):
    voter._NAP_SECONDS = 0.005
    for scene in scenes:
        scene(rank, folder)
        dist.barrier()


def test_ranks_agree_however_they_ask(tmp_path):
    scenes = [_drifting, _promptly, _with_clocks_that_differ, _without_torch_operators]
    scenes += [_without_talking, _while_torch_waits_on_the_store, _about_different_steps]
    scenes += [_with_an_absent_rank]
    run_ranks(4, _in_turn, tmp_path, scenes)


def _job(rank, folder, port, attempt):
    """A process whose manager is older than its process group."""
    runs = CheckpointManager(folder, signals=TERM)
    dist.destroy_process_group()
    assert not runs.due(0)
    store = dist.TCPStore("127.0.0.1", port, is_master=False)
    dist.init_process_group("fake", store=store, rank=rank, world_size=2)
    if attempt == "dies in a vote":
        voter.Voter._vote = lambda *_: os._exit(1)
    if attempt == "is left alone":
        while not runs._schedule._alarm._voter or not runs._schedule._alarm._voter._settled:
            assert not runs.due(1)
            time.sleep(0.001)
        assert not any(map(runs.due, range(2, 2000)))
    if rank == 1:
        signal.raise_signal(TERM)
    return _until_preempted(runs, 2000)


def test_a_restarted_job_takes_nothing_from_the_keys_of_the_last(tmp_path):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    for attempt in ("is preempted", "dies in a vote", "is left alone"):
        first, second = run_ranks(2, _job, tmp_path, store.port, attempt, may_die=True)
        assert first == second and (first == "died") == (attempt == "dies in a vote")


def _when_called(name):
    event, method = threading.Event(), getattr(voter.Voter, name)
    setattr(voter.Voter, name, lambda *args: event.set() or method(*args))
    return event


def _outliving_the_host(rank, folder, ports):
    dist.destroy_process_group()
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        ports.put(store.port)
    else:
        store = dist.TCPStore("127.0.0.1", ports.get(), is_master=False)
    dist.init_process_group("fake", store=store, rank=rank, world_size=2)
    has_connected, has_noticed = _when_called("_attend"), _when_called("_outlast_the_store")
    runs = CheckpointManager(folder, every=5, every_seconds=1000, signals=TERM)
    assert not runs.due(1)
    if rank == 0:
        store.wait(["rank 1 has asked"])
        os._exit(0)
    has_connected.wait()
    store.set("rank 1 has asked", "")
    has_noticed.wait()
    assert [step for step in range(2, 12) if runs.due(step)] == [5, 10]
    signal.raise_signal(TERM)
    with pytest.raises(zshard.RankTimeoutError, match="lost the process group's store"):
        _until_preempted(runs, 12)
    return "ended"


def test_the_stores_host_may_end_first_but_then_a_signal_is_an_error(tmp_path):
    ports = multiprocessing.get_context("forkserver").SimpleQueue()
    assert run_ranks(2, _outliving_the_host, tmp_path, ports, may_die=True) == ["died", "ended"]
