"""The ranks' protocol, through thousands of simulated schedules."""

import importlib
import random
from collections import Counter

import pytest

from benchmarks.versions import unpack
from tests.coordination.simulation import MISHAPS, TIMEOUT, Clock, Job, KeyValues
from zshard import RankTimeoutError
from zshard.coordination import store_coordinator
from zshard.coordination.calls import Call
from zshard.coordination.epoch import Turn, current_epoch
from zshard.storage import cancellation


def on_clock(monkeypatch, clock, modules=(store_coordinator, cancellation)):
    for module in modules:
        monkeypatch.setattr(module, "time", clock)


@pytest.mark.parametrize(
    "seeds", [range(400), pytest.param(range(400, 3000), marks=pytest.mark.slow)], ids=str
)
def test_no_schedule_mixes_two_calls_or_hangs_and_the_second_calm_save_commits(monkeypatch, seeds):
    seen = Counter()
    for seed in seeds:
        on_clock(monkeypatch, (job := Job(seed)).clock)
        assert job.run() == set(), f"seed {seed}"
        seen += job.seen
    outcomes = ["commit", "Superseded", "Abandoned", "RankTimeoutError", "StorageError"]
    assert min(seen[kind] for kind in [*MISHAPS, *outcomes]) > 20


def test_the_simulation_catches_release_1(tmp_path, monkeypatch):
    try:
        past = unpack("150cf42", tmp_path).imported().__name__
    except LookupError:
        pytest.skip("needs the git history")
    teams = importlib.import_module(f"{past}.state.store_team")
    groups = importlib.import_module(f"{past}.pytorch.groups")
    monkeypatch.setattr(teams, "process_place", lambda place: place)

    class Release1:
        def __init__(self, store, size, rank):
            self._place = list(range(size)), rank
            monkeypatch.setattr(groups, "key_value_store", store.within)

        def join(self, path, wait, error):
            team = teams.assemble(path, self._place, True, TIMEOUT)
            if error is not None:
                team.fail(error)
                raise error
            return team

        @staticmethod
        def broadcast(team, shard):
            return type(shard)(*team.broadcast(shard))

    found = Counter()
    for seed in range(60):
        job = Job(seed, Release1, ["skip", "repeat", "delay", "long delay", "refuse"])
        on_clock(monkeypatch, job.clock, [teams])
        found.update(job.run())
    assert found["mixture"] and found["stuck"]


@pytest.mark.parametrize("doing", ["waiting", "writing"])
def test_16384_ranks_ask_a_third_of_what_the_store_can_answer(monkeypatch, doing):
    on_clock(monkeypatch, clock := Clock())
    store, ranks = KeyValues(clock, random.Random(0)), 16_384
    turn = Turn(current_epoch(store), 1)
    coordinator = store_coordinator.StoreCoordinator(store, [*range(ranks)], 7, 600, Call(), turn)

    def write():
        while True:
            coordinator.heartbeat()
            clock.sleep(0.01)

    clock.start(write if doing == "writing" else coordinator.wait_for_arrivals)
    assert not clock.run_until(lambda: False, 60)
    assert 0 < store.requests / 60 * ranks < 84_000 / 3


def test_at_a_time_out_only_one_rank_asks_who_is_absent(monkeypatch):
    on_clock(monkeypatch, clock := Clock())
    store, ranks, errors = KeyValues(clock, random.Random(0)), [*range(300)], []
    turn = Turn(current_epoch(store), 1)

    def wait(rank):
        coordinator = store_coordinator.StoreCoordinator(store, ranks, rank, 0.3, Call(), turn)
        coordinator.enter()
        with pytest.raises(RankTimeoutError, match="waiting for rank 299") as caught:
            coordinator.wait_for_arrivals()
        errors.append(coordinator.fail(caught.value))

    for rank in ranks[:-1]:
        clock.start(lambda rank=rank: wait(rank))
    assert clock.run_until(lambda: False, 60)
    assert len(errors) == 299
    assert store.requests < 100 * len(ranks)
