"""A save with a base writes what changed, and stands alone."""

import logging
import os
import shutil
import struct
import threading
from functools import partial

import dask.array
import numpy as np
import pytest
import torch
import zarr

import zshard
from tests import faults
from tests.executors import on_both
from tests.ranks import run_ranks
from tests.reference_reader import Reader
from tests.support import assert_same, bytes_read_by, files_in, flip_bit, in_shards, noise, on_linux
from zshard.formats.native.base import Base
from zshard.saving.scrubbing import SCRUB_SAVES
from zshard.spec.chunk import crc32c
from zshard.storage.commit import lease

both_layouts = pytest.mark.parametrize("layout", ["plain", "packed"])
FROZEN = {"tiled": noise((64, 1024)), "bare": noise((22, 5)), "scalar": np.array(7)}
OTHER = noise((64, 1024), seed=1)
CUTS = {"tiled": [33], "bare": [6, 11, 17]}
FROZEN_BYTES = sum(array.nbytes for array in FROZEN.values())


def tree(step, **others):
    return {"frozen": FROZEN | others, "hot": noise((4, 4), seed=step), "step": step}


def state(step, **others):
    whole = tree(step, **others)
    cut = {name: in_shards(whole["frozen"][name], at) for name, at in CUTS.items()}
    return whole | {"frozen": whole["frozen"] | cut}


def assert_holds(path, expected):
    assert zshard.open(path).verify().ok
    assert_same(zshard.load_sharded(path), expected)


def largest_file(path):
    return max((file for file in path.rglob("*") if file.is_file()), key=os.path.getsize)


def rot(file):
    """Damage that leaves no other trace."""
    before = file.stat()
    flip_bit(file, 1000)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@both_layouts
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_only_what_changed_is_written_and_no_step_needs_another(tmp_path, layout, compression):
    runs = zshard.CheckpointManager(tmp_path, incremental=True)
    options = {"layout": layout, "compression": compression}
    reports = [runs.save(0, state(0), **options)]
    reports += [runs.save_async(step, state(step), **options).result() for step in (1, 2)]
    sizes = [(report.bytes_written, report.bytes_reused) for report in reports]
    assert sizes == [(FROZEN_BYTES + 64, 0), (64, FROZEN_BYTES), (64, FROZEN_BYTES)]
    assert largest_file(tmp_path / "2").stat().st_nlink == 3
    assert [Reader(tmp_path / step).manifest["version"] for step in "012"] == [1, 2, 2]
    for step in range(3):
        assert_holds(runs.path(step), tree(step))
        if layout == "plain":
            stock = zarr.open_group(runs.path(step), mode="r")
            assert_same(stock["frozen/tiled"][...], FROZEN["tiled"])
        shutil.rmtree(runs.path(step))


def test_a_report_and_one_line_in_the_log(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "zshard"):
        first = zshard.save_sharded(tmp_path / "a", state(0))
        second = zshard.save_sharded_async(tmp_path / "b", state(1), base=tmp_path / "a").result()
    assert 0 < first.seconds_blocked == first.seconds
    assert 0 < second.seconds_blocked < second.seconds
    assert caplog.messages == [f"saved '{tmp_path}/a': {first}", f"saved '{tmp_path}/b': {second}"]
    assert str(second).startswith("64 B written and 256.44 kiB reused in ")


@both_layouts
@pytest.mark.parametrize("has_hashes", [True, False])
def test_one_changed_bit_is_saved_wherever_it_is(tmp_path, layout, has_hashes):
    base, dice = tmp_path / "base", np.random.default_rng(0)
    zshard.save_sharded(base, state(0), layout=layout, base=base if has_hashes else None)
    assert ("hashes" in Reader(base).manifest) == has_hashes
    for name, array in FROZEN.items():
        for bit in (0, dice.integers(8 * array.nbytes), 8 * array.nbytes - 1):
            changed, path = array.copy(), tmp_path / f"{name}-{bit}"
            changed.reshape(-1).view("u1")[bit // 8] ^= 1 << bit % 8
            changes = {name: changed}
            saved = zshard.save_sharded(path, state(0, **changes), layout=layout, base=base)
            assert saved.bytes_written >= array.nbytes
            assert saved.bytes_reused or (layout, name) == ("packed", "tiled")
            assert_holds(path, tree(0, **changes))


@pytest.mark.parametrize("has_hashes", [True, False])
def test_a_change_that_keeps_every_crc_is_saved(tmp_path, has_hashes):
    # Any bytes followed by their own checksum have the same checksum.
    old, new = (
        np.frombuffer(data + struct.pack("<I", crc32c(data)) + bytes(100), "u1")
        for data in (b"\0" * 16, b"\1" + b"\0" * 15)
    )
    base = tmp_path / "old"
    zshard.save_sharded(base, {"w": old}, base=base if has_hashes else None)
    zshard.save_sharded(tmp_path / "new", {"w": new}, base=base)
    seals = {(tmp_path / name / "w/c.0").read_bytes()[old.size :][:8] for name in ("old", "new")}
    assert len(seals) == 1
    assert_holds(tmp_path / "new", {"w": new})


def test_equal_values_with_other_bits_and_chunks_that_swap_are_changes(tmp_path):
    w = noise((4, 4))
    old = {"zero": np.zeros(4), "type": np.zeros(4, "i4"), "w": in_shards(w, [2])}
    new = {"zero": -np.zeros(4), "type": np.zeros(4, "f4"), "w": np.roll(w, 2, 0)}
    zshard.save_sharded(tmp_path / "a", old, base=tmp_path / "none")
    swapped = new | {"w": in_shards(new["w"], [2])}
    assert not zshard.save_sharded(tmp_path / "b", swapped, base=tmp_path / "a").bytes_reused
    assert_holds(tmp_path / "b", new)


def _foreign(base):
    zshard.export(base, base.parent / "hub")
    return base.parent / "hub"


def _newer(base):
    root = base / "zarr.json"
    root.write_text(root.read_text().replace('"version":1', '"version":99'))


UNUSABLE = {
    "missing": shutil.rmtree,
    "a file": lambda base: base / "zarr.json",
    "another format": _foreign,
    "a newer format": _newer,
    "a damaged manifest": lambda base: flip_bit(base / "zarr.json", 200),
    "another layout": lambda base: zshard.reshard(base, base.parent / "b", layout="packed"),
    "another codec": lambda base: zshard.reshard(base, base.parent / "b", compression="lz4"),
}


@pytest.mark.parametrize("spoil", UNUSABLE.values(), ids=UNUSABLE)
def test_a_base_that_cannot_be_used_only_means_that_more_is_written(tmp_path, spoil):
    zshard.save_sharded(base := tmp_path / "base", {"w": FROZEN["tiled"]})
    base = spoil(base) or base
    assert not zshard.save_sharded(tmp_path / "new", {"w": FROZEN["tiled"]}, base=base).bytes_reused
    assert Reader(tmp_path / "new").manifest["version"] == 1
    assert_holds(tmp_path / "new", {"w": FROZEN["tiled"]})


def test_an_array_on_another_grid_is_written_and_the_others_are_not(tmp_path):
    zshard.save_sharded(tmp_path / "a", state(0))
    regridded = state(0)
    regridded["frozen"]["tiled"] = in_shards(FROZEN["tiled"], [], [512])
    report = zshard.save_sharded(tmp_path / "b", regridded, base=zshard.open(tmp_path / "a"))
    assert report.bytes_written == FROZEN["tiled"].nbytes
    assert_holds(tmp_path / "b", tree(0))


def _truncate(file):
    before = file.stat()
    os.truncate(file, before.st_size // 2)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@both_layouts
@pytest.mark.parametrize("spoil", [os.remove, _truncate, lambda file: flip_bit(file, 1000)])
def test_damage_that_leaves_a_trace_stops_at_the_next_save(tmp_path, caplog, layout, spoil):
    runs = zshard.CheckpointManager(tmp_path, incremental=True)
    for step in range(3):  # so that it is not just the damaged array's turn to be read
        runs.save(2 * step, state(0), layout=layout)
        spoil(largest_file(tmp_path / str(2 * step)))
        before = files_in(runs.path(2 * step))
        runs.save(2 * step + 1, state(1), layout=layout)
        assert_holds(runs.path(2 * step + 1), tree(1))
        assert files_in(runs.path(2 * step)) == before
    assert len(caplog.messages) == 3
    assert all("damaged in its base" in message for message in caplog.messages)


@both_layouts
@pytest.mark.parametrize("same_base", [False, True])
def test_bit_rot_is_found_within_a_few_saves(tmp_path, caplog, layout, same_base):
    runs = zshard.CheckpointManager(tmp_path, incremental=True)
    runs.save(0, state(0), layout=layout)
    os.utime(file := largest_file(tmp_path / "0"), (0, 0))
    rot(file)
    sound = []
    for step in range(1, SCRUB_SAVES + 3):
        runs.save(step, state(step), layout=layout, base=runs.path(0) if same_base else None)
        sound.append(zshard.open(runs.path(step)).verify().ok)
    assert sound == sorted(sound)
    assert sound.index(True) < SCRUB_SAVES
    assert "'frozen/tiled'" in caplog.messages[0]


def _rotten_run(folder):
    """Two steps that share arrays which have rotted."""
    whole = {f"w{n}": noise((32, 32), seed=n) for n in range(SCRUB_SAVES)} | {"x": np.ones(3)}
    runs = zshard.CheckpointManager(folder, incremental=True)
    runs.save(0, whole)
    for file in (files := list(folder.glob("0/w*/c.0.0"))):
        os.utime(file, (0, 0))
    runs.save(1, whole)
    list(map(rot, files))
    return runs, whole


@pytest.mark.parametrize("found_by", ["load", "verify", "save"])
def test_once_any_damage_is_found_no_rot_is_taken_over(tmp_path, found_by):
    runs, whole = _rotten_run(tmp_path)
    if found_by == "load":
        with pytest.raises(zshard.CorruptCheckpointError):
            runs.load()
    elif found_by == "verify":
        assert not zshard.open(runs.path(0)).verify().ok
    else:
        (tmp_path / "1/x/c.0").unlink()
        runs.save(2, whole)
    runs.save(3, whole)
    assert_holds(runs.path(3), whole)


def test_other_saves_from_the_same_base_take_no_turn_away(tmp_path):
    whole = {"w": FROZEN["tiled"], "x": np.ones(3)}
    for skipped in (0, 1):  # so that its turn is odd once, and even once
        runs = zshard.CheckpointManager(tmp_path / str(skipped), incremental=True)
        runs.save(0, whole)
        os.utime(file := largest_file(tmp_path / str(skipped)), (0, 0))
        rot(file)
        for step in range(SCRUB_SAVES):
            if step >= skipped:
                part = tmp_path / f"part-{skipped}-{step}"
                zshard.save_sharded(part, whole, select="x", base=runs.path(step))
            runs.save(step + 1, whole)
        assert_holds(runs.path(SCRUB_SAVES), whole)


@on_linux
def test_a_base_that_is_given_again_is_not_read_in_full_again(tmp_path):
    whole = {f"w{n}": noise((128, 1024), seed=n) for n in range(8)}
    zshard.save_sharded(tmp_path / "0", whole)
    os.utime(tmp_path / "0/zarr.json", (2e9, 2e9))  # later than its chunks by any clock
    first, second = (
        bytes_read_by(partial(zshard.save_sharded, tmp_path / name, whole, base=tmp_path / "0"))
        for name in "ab"
    )
    assert second < 0.8 * first


def _save_elsewhere(rank, path, layout):
    zshard.save_sharded(path, state(0), layout=layout, base=path)


@both_layouts
def test_a_base_from_another_process_is_read_in_full(tmp_path, layout):
    run_ranks(1, _save_elsewhere, base := tmp_path / "base", layout)
    rot(largest_file(base))
    for name in "ab":
        zshard.save_sharded(tmp_path / name, state(1), layout=layout, base=base)
        assert_holds(tmp_path / name, tree(1))


def test_damage_to_a_zarr_json_or_to_the_table_is_not_taken_over(tmp_path):
    for layout, pattern in (("plain", "frozen/*/zarr.json"), ("packed", "*/table")):
        runs = zshard.CheckpointManager(tmp_path / layout, incremental=True)
        runs.save(0, state(0), layout=layout)
        for step, at in enumerate((3, 10, 20, 27), 1):
            flip_bit(min((tmp_path / layout / str(step - 1)).glob(pattern)), at)
            runs.save(step, state(step), layout=layout)
            assert_holds(runs.path(step), tree(step))


@both_layouts
def test_a_checkpoint_can_be_its_own_base(path, layout):
    for step in range(3):
        report = zshard.save_sharded(path, state(step), base=path, overwrite=True, layout=layout)
        assert_holds(path, tree(step))
    assert report.bytes_reused == FROZEN_BYTES


@both_layouts
def test_a_base_that_is_replaced_in_mid_save_is_not_used(tmp_path, monkeypatch, layout):
    zshard.save_sharded(base := tmp_path / "base", state(0), layout=layout)
    zshard.save_sharded(tmp_path / "other", state(0, tiled=OTHER), layout=layout)
    link, first = os.link, threading.Lock()

    def replacing(*paths):
        if first.acquire(blocking=False):
            base.rename(tmp_path / "gone")
            (tmp_path / "other").rename(base)
        link(*paths)

    monkeypatch.setattr(os, "link", replacing)
    assert not zshard.save_sharded(
        tmp_path / "new", state(1), layout=layout, base=base
    ).bytes_reused
    assert_holds(tmp_path / "new", tree(1))
    assert_holds(base, tree(0, tiled=OTHER))


@both_layouts
def test_a_file_system_without_links_gets_everything_written(tmp_path, monkeypatch, layout):
    faults.without_renames(monkeypatch.setattr)
    runs = zshard.CheckpointManager(tmp_path, incremental=True)
    assert not any(runs.save(step, state(step), layout=layout).bytes_reused for step in (0, 1))
    assert_holds(runs.path(1), tree(1))


@on_both
def test_a_link_that_a_crash_left_is_never_written_through(tmp_path, monkeypatch, quick_leases):
    zshard.save_sharded(base := tmp_path / "base", state(0))
    (target := tmp_path / "new").mkdir()  # so it is written in place
    with monkeypatch.context() as patching, pytest.raises(ZeroDivisionError):
        patching.setattr(Base, "is_still_there", lambda self: 1 / 0)
        patching.setattr(lease.Lease, "clear", lambda *args: False)
        zshard.save_sharded(target, state(1), base=base)
    assert largest_file(target).stat().st_nlink == 2
    zshard.save_sharded(target, state(1, tiled=OTHER))
    assert_holds(base, tree(0))


def test_links_in_a_base_are_followed(tmp_path):
    zshard.save_sharded(base := tmp_path / "base", state(0))
    (file := largest_file(base)).rename(tmp_path / "blob")
    file.symlink_to("../../../blob")
    assert zshard.save_sharded(tmp_path / "a/b", state(1), base=base).bytes_reused == FROZEN_BYTES
    (tmp_path / "blob").unlink()
    assert_holds(tmp_path / "a/b", tree(1))


def test_arrays_that_stop_changing_get_packs_of_their_own(tmp_path):
    runs = zshard.CheckpointManager(tmp_path, incremental=True)
    small, reports = noise((16, 1024)), []
    for step in range(4):
        whole = {"small": small, "large": noise((64, 1024), seed=step)}
        reports.append(runs.save(step, whole, layout="packed"))
        assert_holds(runs.path(step), whole)
        assert sum(map(len, files_in(runs.path(step)).values())) < 1.02 * 80 * 4096
    assert [report.bytes_reused for report in reports] == [0, 0, small.nbytes, small.nbytes]


def test_stored_arrays_are_reused_and_dask_arrays_are_written(tmp_path):
    zshard.save_sharded(tmp_path / "source", state(0))
    lazy = {
        "stored": zshard.open(tmp_path / "source")["frozen/tiled"].T,
        "dask": dask.array.ones(4),
    }
    runs = zshard.CheckpointManager(tmp_path / "run", incremental=True)
    assert [runs.save(step, lazy).bytes_written for step in (0, 1)][1] == 32
    assert_holds(runs.path(1), {"stored": FROZEN["tiled"].T, "dask": np.ones(4)})


def _on_ranks(rank, size, folder, layout, steps, first_rank_alone_has_a_base=False):
    runs, reused = zshard.CheckpointManager(folder, incremental=True), []
    if rank and first_rank_alone_has_a_base:
        runs = zshard.CheckpointManager(folder)
    for step in steps:
        whole = state(step)
        for name in CUTS:
            shards = list(whole["frozen"][name].shards.items())
            whole["frozen"][name] = zshard.Sharded(FROZEN[name].shape, dict(shards[rank::size]))
        whole["own"] = zshard.PerRank(torch.full((2,), rank))
        if step == 2 and rank == 0:
            flip_bit(largest_file(folder / "1"), 1000)
        reused.append(runs.save_async(step, whole, layout=layout).result().bytes_reused)
    return reused


@both_layouts
def test_any_number_of_ranks(tmp_path, layout):
    for reused in run_ranks(3, _on_ranks, 3, tmp_path, layout, range(4), backend="fake"):
        assert reused[:2] == [0, FROZEN_BYTES]
        assert reused[2] < FROZEN["tiled"].nbytes <= reused[3]
    zshard.save_sharded(tmp_path / "4", state(4), layout=layout, base=tmp_path / "3")
    assert run_ranks(2, _on_ranks, 2, tmp_path, layout, [5], backend="fake") == [[FROZEN_BYTES]] * 2
    run_ranks(2, _on_ranks, 2, tmp_path, layout, [6], True, backend="fake")
    for step in range(2, 7):
        assert zshard.open(tmp_path / str(step)).verify().ok
        assert_same(zshard.load_sharded(tmp_path / str(step), select=[*tree(0)]), tree(step))


def _save_rows(rank, size, folder):
    runs = zshard.CheckpointManager(folder, incremental=True)
    for step in (0, 1):
        runs.save(
            step, {"w": zshard.Sharded((8, 4), {(rank * 8 // size, 0): np.ones((8 // size, 4))})}
        )


def test_the_manifest_does_not_grow_with_the_ranks(tmp_path):
    for size in (1, 4):
        run_ranks(size, _save_rows, size, tmp_path / str(size), backend="fake")
    assert len({(tmp_path / size / "1/zarr.json").stat().st_size for size in "14"}) == 1


def test_a_base_that_is_no_path_is_refused(path):
    with pytest.raises(zshard.UnsupportedValueError, match="expected a path or URL, not a int"):
        zshard.save_sharded(path, state(0), base=100)
