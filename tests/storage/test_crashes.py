"""Whatever step a save dies or fails at, the path holds the old checkpoint or the new, whole."""

import os
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import zshard
from tests import faults
from tests.executors import in_a_child, on_both
from tests.ranks import DIED, context, run_ranks
from tests.support import Place, on_linux
from zshard.storage.commit import lease

pytestmark = [pytest.mark.usefixtures("quick_leases"), on_both]
OLD, NEW, NEXT = 1, 2, 3


def state(version, rank=0, size=1):
    w = zshard.Sharded((2,), {at: np.full(1, version) for at in range(rank, 2, size)})
    return {"model": {"w": w}, "own": zshard.PerRank(version)}


def version_at(place):
    """The version of the whole checkpoint at a place, or None if there is none."""
    try:
        checkpoint = place.open()
    except zshard.CheckpointNotFoundError:
        return None
    assert checkpoint.verify().ok
    (version,) = {*checkpoint["model/w"][:], *checkpoint.tree["own"].values()}
    return version


class FirstSave:
    before = None

    def __init__(self, place, layout="plain"):
        self.place, self.target, self.layout = place, place / "ckpt", layout

    def prepare(self):
        if self.before:
            self.target.save(state(self.before))

    def act(self, *rank, **options):
        self.target.save(
            state(NEW, *rank), overwrite=bool(self.before), layout=self.layout, **options
        )

    def check(self, succeeded):
        found = version_at(self.target)
        assert found in ({NEW} if succeeded else {self.before, NEW})
        if found is None or self.before:
            self.target.save(state(NEXT), overwrite=found is not None)
            assert version_at(self.target) == NEXT
            assert len(self.place.files()) == 7, self.place.files()
        return found


class InAnEmptyFolder(FirstSave):
    def prepare(self):
        os.makedirs(self.target.url)


class Overwrite(FirstSave):
    before = OLD


class Retention(FirstSave):
    """A manager saves a step, and deletes the one before."""

    foreign = ()

    def prepare(self):
        self.place.manager().save(OLD, state(OLD))
        for key in self.foreign:
            self.place.put(key, b"mine")

    def act(self, *rank, **options):
        self.place.manager(keep_last=1).save(NEW, state(NEW, *rank), layout=self.layout, **options)

    def check(self, succeeded):
        runs = self.place.manager(keep_last=1)
        steps = runs.steps()
        assert steps in ([[OLD, NEW], [NEW]] + [[OLD]] * (not succeeded))
        assert [version_at(self.place / step) for step in steps] == steps
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*left files that zshard did not write")
            for step in (NEXT, NEXT + 1, NEXT + 2):
                time.sleep(lease.DEAD_SECONDS)
                runs.save(step, {})
        litter = [key for key in self.place.files() if "/_zshard." not in key]
        assert litter == [*self.foreign, f"{NEXT + 2}/zarr.json"]
        return tuple(steps)


class RetentionAroundNotes(Retention):
    foreign = (f"{OLD}/notes.txt",)


class Incremental(FirstSave):
    """One array is reused, one has changed, and one is linked by half and then found damaged."""

    def save(self, step, *rank, **options):
        first, size = rank or (0, 1)
        halves = {at: np.full(9, at) for at in (0, 9)[first::size]}
        frozen = {"sound": np.ones(999), "damaged": zshard.Sharded((18,), halves)}
        runs = self.place.manager(incremental=True)
        return runs.save(step, state(step, *rank) | frozen, layout=self.layout, **options)

    def prepare(self):
        self.save(OLD)
        self.base = self.place / OLD
        self.base.store.delete(["damaged/c.1"])
        self.before = {key: self.base.store.get(key, 1 << 20) for key in self.base.files()}

    def act(self, *rank, **options):
        self.save(NEW, *rank, **options)

    def check(self, succeeded):
        found = version_at(self.place / NEW)
        assert found in ({NEW} if succeeded else {None, NEW})
        if found is None:  # with other values, over whatever links are left
            (self.place / NEW).save(state(NEXT) | {"sound": np.zeros(999)})
        assert {key: self.base.store.get(key, 1 << 20) for key in self.before} == self.before
        return found


class IncrementalInAnEmptyFolder(Incremental):
    def prepare(self):
        super().prepare()
        os.makedirs((self.place / NEW).url)


def attempt(scenario, fault, patch, *rank, **options):
    """Whether the save returned, and whether the fault was reached."""
    faults.watch(patch, fault)
    with warnings.catch_warnings(action="ignore"):
        try:
            scenario.act(*rank, **options)
        except zshard.ZshardError:
            return False, fault.happened
    return True, fault.happened


def die(scenario, at, quirk):
    if quirk:
        quirk(setattr)
    assert attempt(scenario, faults.Fault("kill", at), setattr) == (True, False)


def killed_at(scenario, at, quirk=None):
    process = context.Process(target=in_a_child(die), args=(scenario, at, quirk))
    process.start()
    process.join()
    assert process.exitcode in (0, -9)
    return process.exitcode == 0, process.exitcode != 0


def at_every_step(kind, place, layout, trial):
    """Run a trial at each step in turn, and require that they straddle the commit."""
    outcomes = set()
    for at in range(200):
        scenario = kind(place / str(at), layout)
        scenario.prepare()
        succeeded, reached = trial(scenario, at)
        outcomes.add(scenario.check(succeeded))
        if succeeded and not reached:
            return outcomes
    raise AssertionError("the save never finished")


SCENARIOS = [
    (FirstSave, None, "plain", 2),
    (FirstSave, None, "packed", 2),
    (InAnEmptyFolder, None, "plain", 2),
    (Overwrite, None, "plain", 2),
    (Overwrite, faults.without_exchange, "packed", 2),
    (Retention, None, "packed", 3),
    (RetentionAroundNotes, None, "packed", 3),
]


INCREMENTAL = [(IncrementalInAnEmptyFolder, None, "plain", 2), (Incremental, None, "packed", 2)]
SYNCED_LINKS = [(Incremental, None, layout, 2) for layout in ("plain", "packed")]


@pytest.mark.parametrize("fault", ["kill", "error", pytest.param("full", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("kind", "quirk", "layout", "outcomes"), SCENARIOS + INCREMENTAL)
def test_a_fault_at_every_step(tmp_path, monkeypatch, kind, quirk, layout, outcomes, fault):
    def trial(scenario, at):
        if fault == "kill":
            return killed_at(scenario, at, quirk)
        with monkeypatch.context() as patching:
            return attempt(scenario, faults.Fault(fault, at), patching.setattr)

    if quirk:
        quirk(monkeypatch.setattr)
    assert len(at_every_step(kind, Place(str(tmp_path), None), layout, trial)) == outcomes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout", "outcomes"),
    [(FirstSave, "plain", 2), (Retention, "packed", 3), (Incremental, "packed", 2)],
)
def test_a_kill_at_every_step_on_s3(s3, kind, layout, outcomes):
    assert len(at_every_step(kind, s3, layout, killed_at)) == outcomes


def die_on_one_rank(rank, scenario, victim, at):
    fault = faults.Fault("kill", at if rank == victim else 10**9)
    return attempt(scenario, fault, setattr, rank, 2, timeout=0.25)[0]


@pytest.mark.parametrize("victim", [0, 1], ids=["rank 0", "rank 1"])
@pytest.mark.parametrize(
    "kind",
    [
        FirstSave,
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in (Overwrite, Retention, Incremental)
        ),
    ],
)
def test_one_of_two_ranks_is_killed_at_every_step(tmp_path, kind, victim):
    def trial(scenario, at):
        results = run_ranks(2, die_on_one_rank, scenario, victim, at, backend="fake", may_die=True)
        return True in results, DIED in results

    assert len(at_every_step(kind, Place(str(tmp_path), None), "packed", trial)) >= 2


def test_a_kill_at_every_step_of_moving_files_in_one_by_one(tmp_path):
    def trial(scenario, at):
        return killed_at(scenario, at, faults.as_gcsfuse_with_a_limit)

    assert len(at_every_step(FirstSave, Place(str(tmp_path), None), "packed", trial)) == 2


def test_a_file_system_with_no_renames_links_or_locks(tmp_path, monkeypatch):
    faults.without_renames(monkeypatch.setattr)
    runs = Place(str(tmp_path), None).manager(keep_last=1)
    for version in (OLD, NEW):
        runs.save(version, state(version))
    with pytest.raises(zshard.CheckpointExistsError, match="cannot be replaced atomically"):
        runs.save(NEW, state(NEXT), overwrite=True)
    assert os.listdir(tmp_path) == [str(NEW)]
    assert version_at(Place(runs.path(NEW), None)) == NEW


@on_linux
@pytest.mark.parametrize(("kind", "quirk", "layout", "_"), [*SCENARIOS, *SYNCED_LINKS])
def test_everything_is_synced_before_the_commit_and_the_commit_before_any_deletion(
    tmp_path, monkeypatch, kind, quirk, layout, _
):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 1000)  # its writes are no part of the order
    scenario = kind(Place(str(tmp_path / "new/parents"), None), layout)
    scenario.prepare()
    target = f"{scenario.place.url}/{NEW if issubclass(kind, Retention | Incremental) else 'ckpt'}"
    unsynced, pending, commits = set(), set(), []

    def undoes_a_link(path):
        return issubclass(kind, Incremental) and "/damaged" in path

    def record(name, first, second=None, *_):
        if name == "write":
            unsynced.add(os.readlink(f"/proc/self/fd/{first}"))
        elif name == "fsync":
            for paths in (unsynced, pending):
                paths.discard(os.readlink(f"/proc/self/fd/{first}"))
        elif name in ("open", "mkdir") and not os.path.exists(first):
            unsynced.add(os.path.dirname(first))
        elif name == "link" and second != f"{target}/zarr.json":
            unsynced.add(os.path.dirname(second))
        elif second in (target, f"{target}/zarr.json"):
            staged = Path(target if name == "link" else first)
            assert not [path for path in unsynced if Path(path).is_relative_to(staged)]
            # The commit's own folder, and any above it that this save created.
            pending.update(
                {os.path.dirname(second)} | (unsynced & set(map(str, Path(second).parents)))
            )
            commits.append(name)
        elif name in ("unlink", "rmdir") and ".tmp-" not in first and not undoes_a_link(first):
            assert commits
            assert not pending

    if quirk:
        quirk(monkeypatch.setattr)
    with monkeypatch.context() as patching, warnings.catch_warnings(action="ignore"):
        faults.watch(patching.setattr, record)
        scenario.act()
    assert commits
    assert not pending
