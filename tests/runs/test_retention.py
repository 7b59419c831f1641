"""Deleting old steps in runs that are long, linked or partly unreadable."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import zshard
from tests import services
from tests.proxy import Proxy
from tests.storage.test_races import crash_while_saving
from tests.support import Place
from zshard import CheckpointManager, ZshardWarning
from zshard.spec import limits
from zshard.storage.commit import lease


def state(step):
    return {"w": np.full(2, step)}


def save_steps(path, *steps):
    for step in steps:
        CheckpointManager(path).save(step, state(step))


def failing(call, code):
    def spoil(folder, patch):
        real = getattr(os, call)

        def refuse(path, *args, **options):
            if f"{path}/".startswith(f"{folder}/"):
                raise OSError(code, os.strerror(code))
            return real(path, *args, **options)

        patch.setattr(os, call, refuse)

    return spoil


NEWER = '{"attributes": {"zshard": {"version": 99}}}'
SPOILERS = {
    "forbidden": failing("open", errno.EACCES),
    "I/O error": failing("open", errno.EIO),
    "unlistable": failing("scandir", errno.EIO),
    "oversized": lambda folder, _: os.truncate(folder / "zarr.json", limits.DOCUMENT_BYTES + 1),
    "newer": lambda folder, _: (folder / "zarr.json").write_text(NEWER),
}


@pytest.mark.parametrize("how", SPOILERS)
def test_an_unreadable_step_does_not_save_the_others(path, monkeypatch, how):
    save_steps(path, 1, 2, 3, 4)
    with monkeypatch.context() as patch:
        SPOILERS[how](path / "2", patch)
        with pytest.warns(ZshardWarning, match="step 2"):
            CheckpointManager(path, keep_last=2).save(5, state(5))
    assert CheckpointManager(path).steps() == [2, 4, 5]


def test_an_unreadable_step_does_not_count_as_kept_and_goes_once_it_is_readable(path, monkeypatch):
    save_steps(path, 1, 2, 3)
    runs = CheckpointManager(path, keep_last=2)
    with monkeypatch.context() as patch:
        SPOILERS["forbidden"](path / "3", patch)
        with pytest.warns(ZshardWarning, match="step 3"):
            runs.save(4, state(4))
    assert runs.steps() == [2, 3, 4]
    runs.save(5, state(5))
    assert runs.steps() == [4, 5]


def test_a_warning_that_is_an_error_comes_after_the_deletions(path):
    save_steps(path, 1, 2)
    SPOILERS["newer"](path / "2", None)
    with pytest.raises(ZshardWarning):
        CheckpointManager(path, keep_last=1).save(3, state(3))
    assert not (path / "1").exists()


def test_a_forbidden_step_on_s3_does_not_save_the_others(s3, s3_port):
    for step in (1, 2, 3):
        s3.manager().save(step, state(step))
    with Proxy(
        s3_port, 0, lambda line: "AccessDenied" if "/2/zarr.json" in line else None
    ) as proxy:
        runs = Place(s3.url, services.s3_options(proxy.port)).manager(keep_last=1)
        with pytest.warns(ZshardWarning, match="step 2"):
            runs.save(4, state(4))
    assert s3.manager().steps() == [2, 4]


@pytest.mark.parametrize(
    ("links", "keep", "expected"),
    [
        ({"3": "2"}, {"keep_last": 2}, {2: 2, 3: 2, 5: 5}),
        ({"4": "3", "3": "1"}, {"keep_last": 2}, {1: 1, 3: 1, 4: 1, 5: 5}),
        ({"4": "../away", "../away": "run/1"}, {"keep_last": 2}, {1: 1, 4: 1, 5: 5}),
        ({"3": "1"}, {"keep_last": 1, "keep_every": 3}, {1: 1, 3: 1, 5: 5}),
        ({"0": "2"}, {"keep_last": 1, "keep_every": 10}, {0: 2, 2: 2, 5: 5}),
        ({"3": "2"}, {"keep_last": 1}, {5: 5}),
    ],
)
def test_a_kept_step_keeps_what_it_links_to(tmp_path, links, keep, expected):
    save_steps(path := tmp_path / "run", 1, 2)
    for name, target in links.items():
        (path / name).symlink_to(target)
    (runs := CheckpointManager(path, **keep)).save(5, state(5))
    assert {step: runs.load(step=step)["w"][0] for step in runs.steps()} == expected


def test_a_step_made_of_links_keeps_their_targets_until_it_goes_itself(path):
    save_steps(path, 1)
    (path / "3").mkdir()
    for name in os.listdir(path / "1"):
        (path / "3" / name).symlink_to(f"../1/{name}")
    runs = CheckpointManager(path, keep_last=2)
    runs.save(4, state(4))
    assert runs.load(step=3)["w"][0] == 1
    with pytest.warns(ZshardWarning, match="step 3"):
        runs.save(5, state(5))
    assert runs.steps() == [4, 5]


def fill(place, steps, files):
    keys = [(f"{step}/{name}", data) for step in steps for name, data in files.items()]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda item: place.put(*item), keys))


CONFIG = {"config.json": b"{}"}


@pytest.fixture
def root(tmp_path_factory):
    """The only file of a step that holds no tensors."""
    zshard.save_sharded(folder := tmp_path_factory.mktemp("step") / "0", {"step": 0})
    return (folder / "zarr.json").read_bytes()


@pytest.mark.filterwarnings("ignore:.*(left files|later steps)")
@pytest.mark.parametrize("size", [100, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", ["all", "milestones", "window", "leftovers", "rolled back"])
def test_requests_do_not_grow_with_the_steps(s3, s3_port, root, case, size):
    def requests(place, size):
        keep = {
            "all": {},
            "milestones": {"keep_last": 2, "keep_every": 1},
            "window": {"keep_last": size},
        }.get(case, {"keep_last": 2})
        kept = {"leftovers": range(size - 2, size), "rolled back": range(2)}.get(case, range(size))
        fill(place, range(size), CONFIG)
        fill(place, kept, {"zarr.json": root})
        counts = []
        with Proxy(s3_port, latency=0) as proxy:
            runs = Place(place.url, services.s3_options(proxy.port)).manager(**keep)
            assert runs.latest() == kept[-1]
            for step in (size, size + 1):
                counts.append(len(proxy.requests) - sum(counts))
                runs.save(step, {})
            counts.append(len(proxy.requests) - sum(counts))
        gone = 0 if case in ("all", "milestones") else 2
        roots = {int(key.partition("/")[0]) for key in place.files() if key.endswith("zarr.json")}
        assert roots == {*kept[gone:], size, size + 1}
        return counts

    short, long = requests(s3 / "short", 25), requests(s3 / "long", size)
    pages = 2 * (2 * size // 1000 + 1)
    assert all(many <= few + pages + 8 for few, many in zip(short, long, strict=True)), (
        short,
        long,
    )


@pytest.mark.filterwarnings("ignore:.*left files")
def test_an_old_step_below_many_leftovers_goes_at_the_first_save(place, root):
    for step in range(40):
        (place / str(step)).put("config.json", b"{}")
    for step in (3, 20):
        (place / str(step)).put("zarr.json", root)
    (runs := place.manager(keep_last=2)).save(40, {})
    assert runs.steps() == [20, 40]


@pytest.mark.usefixtures("quick_leases")
@pytest.mark.parametrize("keep_last", [None, 1000, 1])
def test_a_crash_among_many_steps_is_cleaned_up_in_the_end(s3, monkeypatch, keep_last):
    fill(s3, set(range(40)) - {7}, CONFIG)
    crash_while_saving(s3 / "7", monkeypatch)
    assert (s3 / "7").files()
    runs = s3.manager(keep_last=keep_last)
    for step in range(40, 47):
        runs.save(step, {})
        time.sleep(lease.DEAD_SECONDS)
    assert (s3 / "7").files() == []
