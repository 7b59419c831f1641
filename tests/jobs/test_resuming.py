"""A `reshard` or `export` that was stopped goes on where it was, if it is still the same job."""

import logging
import os
import signal
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import torch
import zarr
from distributed import Client
from safetensors.numpy import load_file

import zshard
from tests import faults
from tests.formats.test_tokens import WRITERS, state_of
from tests.ranks import context
from tests.support import Place, assert_same, files_in, noise, on_linux
from tests.web import Site
from zshard.engine.planner import ArraySource
from zshard.jobs import carried_files
from zshard.jobs import reshard as resharding
from zshard.storage.commit import journal
from zshard.storage.local import LocalStore

pytestmark = [
    pytest.mark.usefixtures("quick_leases", "small_units"),
    pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an"),
]
COUNT, SHAPE = 40, (8, 256)
ROWS = zshard.Sharding({"x": 4}, {"*": ["x"]})
JOBS = {
    "plain": partial(zshard.reshard, sharding=ROWS),
    "packed": partial(zshard.reshard, sharding=ROWS, layout="packed"),
    "plain lz4": partial(zshard.reshard, sharding=ROWS, compression="lz4"),
    "packed zstd": partial(zshard.reshard, sharding=ROWS, layout="packed", compression="zstd"),
    "export": zshard.export,
    "export in shards": partial(zshard.export, max_shard_size=1),
}


def use_small_units(patch):
    """Packs and marks stand to these small states as the real ones do to a large model."""
    patch(resharding, "_LEAST_PACK_BYTES", 1)
    patch(journal, "_MARK_BYTES", 1)


@pytest.fixture
def small_units(monkeypatch):
    use_small_units(monkeypatch.setattr)


def state(seed=0, count=COUNT):
    return {f"w{n}": noise(SHAPE, seed=1000 * seed + n) for n in range(count)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / "ckpt"
    zshard.save_sharded(path, state(), files={"config.json": b"{}"})
    return path


@pytest.fixture
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("small") / "ckpt"
    zshard.save_sharded(path, state(count=4), files={"config.json": b"{}"})
    return path


class Stop(Exception):
    pass


def at_half(act):
    def progress(done, total):
        if done >= total / 2:
            act(done)

    return progress


def stop_half_way(job, *arguments, **options):
    def stop(done):
        raise Stop

    with pytest.raises(Stop):
        job(*arguments, progress=at_half(stop), **options)


def stop_at_the_end(job, *arguments, **options):
    """With every file written, so that any of them could be taken for the next job's."""

    def stop(*_):
        raise Stop

    with pytest.raises(Stop), pytest.MonkeyPatch.context() as patching:
        patching.setattr("zshard.storage.commit.resuming._delete_temporary_files", stop)
        job(*arguments, **options)


@contextmanager
def counting_what_is_made():
    """The sizes of the pieces that this process takes from a source, in order to write them."""
    sizes, fetch = [], ArraySource.fetch

    def counted(self, box):
        sizes.append(box.volume * self.dtype.itemsize)
        return fetch(self, box)

    with pytest.MonkeyPatch.context() as patching:
        patching.setattr(ArraySource, "fetch", counted)
        yield sizes


def made_by(job, *arguments, **options):
    with counting_what_is_made() as sizes:
        job(*arguments, **options)
    return sum(sizes)


def die_half_way(job, source, target, finished, number, scheduler):
    def die(done):
        finished.value = done
        os.kill(os.getpid(), number)
        time.sleep(0.2)  # so that this thread does not run on before the signal is handled

    use_small_units(setattr)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with Client(scheduler) if scheduler else nullcontext() as client:
        options = {"dst_storage_options": target.options, "client": client}
        JOBS[job](source, target.url, progress=at_half(die), **options)


def killed_half_way(job, source, target, number=signal.SIGKILL, client=None):
    """How many bytes the job had reported as done."""
    finished, scheduler = context.RawValue("q", 0), client and client.scheduler.address
    arguments = job, source, target, finished, number, scheduler
    process = context.Process(target=die_half_way, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == (1 if number == signal.SIGINT else -number)
    with pytest.raises(zshard.CheckpointNotFoundError):
        target.open()
    return finished.value


def assert_as_if_undisturbed(job, source, target, tmp_path_factory):
    """Every file has the same bytes, and there are no others."""
    JOBS[job](source, expected := tmp_path_factory.mktemp("undisturbed") / "out")
    found = {key: target.store.get(key, 1 << 30) for key in target.files()}
    assert found == {f"out/{key}": data for key, data in files_in(expected).items()}
    assert_same(zshard.load_sharded(expected, framework="numpy"), state())


TOTAL = sum(w.nbytes for w in state().values())


@pytest.mark.parametrize(
    ("job", "store", "number"),
    [
        ("plain", "local", signal.SIGKILL),
        ("packed zstd", "local", signal.SIGKILL),
        ("export", "local", signal.SIGINT),
        ("export", "empty folder", signal.SIGKILL),
        ("packed", "s3", signal.SIGKILL),
        ("export in shards", "s3", signal.SIGKILL),
        pytest.param("plain", "empty folder", signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param("plain lz4", "s3", signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_a_job_killed_half_way_redoes_at_most_a_tenth(
    request, source, tmp_path, tmp_path_factory, caplog, job, store, number
):
    place = request.getfixturevalue("s3") if store == "s3" else Place(str(tmp_path), None)
    target, reports = place / "out", []
    if store == "empty folder":
        os.mkdir(target.url)
    finished = killed_half_way(job, source, target, number)
    with caplog.at_level(logging.INFO, "zshard"):
        options = {"dst_storage_options": target.options, "progress": lambda *n: reports.append(n)}
        made = made_by(JOBS[job], source, target.url, **options)
    # An object is kept only if it is whole, and each thread has one under way.
    under_way = target.store.write_threads * TOTAL // COUNT if job == "export in shards" else 0
    assert made - (TOTAL - finished) <= max(finished / 10, under_way)
    assert reports[-1] == (TOTAL, TOTAL)
    assert [record.message.split()[0] for record in caplog.records] == ["resuming"]
    assert_as_if_undisturbed(job, source, place, tmp_path_factory)


@pytest.mark.parametrize(
    ("job", "place"),
    [
        ("packed zstd", "local"),
        ("export in shards", "local"),
        pytest.param("plain", "s3", marks=pytest.mark.slow),
    ],
    indirect=["place"],
)
def test_a_clusters_job_outlives_its_client(source, place, tmp_path_factory, client, job):
    def tensor_files():
        kinds = ("c.", "pack.", "model-")
        found = (f for f in place.store.statuses() if ".tmp-" not in f.key)
        return [file[1:] for file in found if os.path.basename(file.key).startswith(kinds)]

    killed_half_way(job, source, target := place / "out", client=client)
    while any(client.run(lambda dask_worker: len(dask_worker.state.executing)).values()):
        time.sleep(0.01)
    finished = tensor_files()
    JOBS[job](source, target.url, dst_storage_options=target.options, client=client)
    assert set(finished) <= set(tensor_files())  # with the same times, so none was written again
    assert len(finished) >= len(tensor_files()) / 2
    assert_as_if_undisturbed(job, source, place, tmp_path_factory)


def test_many_small_chunks_share_a_bounded_number_of_packs(source, tmp_path, monkeypatch):
    monkeypatch.setattr(resharding, "_PACKS", 10)
    JOBS["packed"](source, tmp_path / "out")
    assert len(list(tmp_path.rglob("pack.*"))) == 10


def cut_short(file):
    os.truncate(file, file.stat().st_size - 1)


def never_synced(file):
    """Its size and its ends reached the disk, but not its middle."""
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2] + bytes(64) + data[len(data) // 2 + 64 :])


def lengthened(file):
    file.write_bytes(file.read_bytes() + bytes(64))


@pytest.mark.parametrize("harm", [cut_short, never_synced, lengthened])
@pytest.mark.parametrize("job", ["plain", "packed zstd", "export"])
def test_a_file_that_did_not_arrive_whole_is_written_again(small, tmp_path, job, harm):
    JOBS[job](small, tmp_path / "expected")
    stop_at_the_end(JOBS[job], small, tmp_path / "out")
    for file in tmp_path.glob(".out.zshard-*/new/**/*"):
        if file.is_file() and ".tmp-" not in file.name:
            harm(file)
    JOBS[job](small, tmp_path / "out")
    assert files_in(tmp_path / "out") == files_in(tmp_path / "expected")


@pytest.mark.parametrize("harm", [cut_short, never_synced, lengthened, Path.unlink])
@pytest.mark.parametrize("which", ["journal", "part"])
def test_an_export_goes_on_only_from_what_it_can_check(source, tmp_path, which, harm):
    stop_half_way(zshard.export, source, tmp_path / "out")
    files = sorted(tmp_path.glob(".out.zshard-*/new/*.tmp-*"), key=lambda f: f.stat().st_size)
    harm(dict(zip(["journal", "part"], files, strict=True))[which])
    zshard.export(source, tmp_path / "out")
    assert_same(
        dict(sorted(load_file(tmp_path / "out/model.safetensors").items())),
        dict(sorted(state().items())),
    )


def test_an_export_resumes_more_than_once_and_inside_a_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("zshard.formats.safetensors_writer.WINDOW", 1000)
    zshard.save_sharded(tmp_path / "source", {"w": (w := noise((100, 1000), "uint8"))})
    job = partial(zshard.export, tmp_path / "source", tmp_path / "out")
    for share in (0.3, 0.8):

        def stop(done, total, share=share):
            if done >= share * total:
                raise Stop

        with pytest.raises(Stop):
            job(progress=stop)
    assert made_by(job) == 20_000
    assert_same(load_file(tmp_path / "out/model.safetensors")["w"], w)


@on_linux
def test_a_continued_file_is_synced_before_it_gets_its_name(source, tmp_path, monkeypatch):
    stop_half_way(zshard.export, source, tmp_path / "out")
    steps = []

    def note(name, first, *others):
        path = os.readlink(f"/proc/self/fd/{first}") if name == "fsync" else str(first)
        if name in ("fsync", "rename") and "model.safetensors.tmp-" in path:
            steps.append(name)

    faults.watch(monkeypatch.setattr, note)
    zshard.export(source, tmp_path / "out")
    assert steps == ["rename", "fsync", "rename"]


def test_a_file_of_another_export_is_not_taken_for_this_ones(small, s3):
    """A worker of a killed job may finish its upload after the next job has begun."""
    job = partial(zshard.export, small, s3.url, dst_storage_options=s3.options)
    stop_at_the_end(job)
    ours = s3.store.get("model.safetensors", 1 << 20)
    s3.put("model.safetensors", ours[:-4] + b"else")
    job()
    assert s3.store.get("model.safetensors", 1 << 20) == ours


def with_numpy(write):
    def in_place(state, path):
        with open(path, "wb") as file:
            write(file, **{name: tensor.numpy() for name, tensor in state.items()})

    return in_place


FORMATS = {
    **WRITERS,
    "npz": with_numpy(np.savez),
    "compressed npz": with_numpy(np.savez_compressed),
    "zshard": lambda state, path: zshard.save_sharded(path, state, overwrite=True),
}


def write_timeless(kind, value, path):
    FORMATS[kind](state_of(value), path)
    for file in [path, *path.rglob("*")]:
        os.utime(file, (0, 0))  # as in an image or an archive


@pytest.mark.parametrize(
    ("kind", "job"), [*((kind, zshard.reshard) for kind in FORMATS), ("Zarr", zshard.export)]
)
def test_a_source_that_changed_in_place_starts_afresh(tmp_path, path, kind, job):
    write_timeless(kind, 1.0, path)
    stop_at_the_end(job, path, tmp_path / "same")
    assert made_by(job, path, tmp_path / "same") == 0
    stop_at_the_end(job, path, tmp_path / "out")
    write_timeless(kind, 5.0, path)
    job(path, tmp_path / "out")
    assert_same(
        zshard.load_sharded(tmp_path / "out", framework="torch")["b"], torch.full((4,), 6.0)
    )
    assert sorted(os.listdir(tmp_path)) == [path.name, "out", "same"]


@pytest.mark.parametrize("kind", ["NumPy in torch.save", "compressed npz"])
def test_a_second_source_that_changed_starts_afresh(small, tmp_path, path, kind):
    def derived():
        return zshard.open(small).assign({"b": zshard.open(path)["b"]})

    write_timeless(kind, 1.0, path)
    stop_at_the_end(zshard.reshard, derived(), tmp_path / "out")
    write_timeless(kind, 5.0, path)
    assert zshard.reshard(derived(), tmp_path / "out")["b"][:].tolist() == [6] * 4


def test_values_that_were_read_before_their_file_changed_are_not_taken_for_its_own(tmp_path, path):
    write_timeless("NumPy in torch.save", 1.0, path)
    stale = zshard.open(path)
    write_timeless("NumPy in torch.save", 5.0, path)
    stop_at_the_end(zshard.reshard, stale, tmp_path / "out")
    assert zshard.reshard(path, tmp_path / "out")["a"][:].tolist() == [5] * 4


def test_a_linked_zarr_array_that_changed_starts_afresh(tmp_path, path):
    zarr.open_group(path, mode="w")
    array = zarr.create_array(tmp_path / "elsewhere", data=np.ones((2, 2)))
    (path / "a").symlink_to(tmp_path / "elsewhere")
    stop_at_the_end(zshard.reshard, path, tmp_path / "out")
    array[...] = 5
    assert zshard.reshard(path, tmp_path / "out")["a"][0].tolist() == [5, 5]


def test_zarr_that_changed_inside_the_destination_starts_afresh(small, tmp_path):
    zshard.export(small, out := tmp_path / "out")
    WRITERS["Zarr"](state_of(1.0), out / "zarr")
    stop_at_the_end(zshard.export, out / "zarr", out, overwrite=True)
    WRITERS["Zarr"](state_of(5.0), out / "zarr")
    zshard.export(out / "zarr", out, overwrite=True)
    assert load_file(out / "model.safetensors")["a"].tolist() == [5] * 4


@pytest.mark.parametrize("job", [zshard.reshard, zshard.export])
def test_zarr_that_changes_during_the_job_is_refused(tmp_path, path, job):
    write_timeless("Zarr", 1.0, path)
    job(path, tmp_path / "out", progress=lambda *_: (path / "log").write_text("no array's"))

    def change(done, total):
        if 0 < done < total:
            WRITERS["Zarr"](state_of(5.0), path)

    with pytest.raises(zshard.CorruptCheckpointError, match="changed while it was read"):
        job(path, tmp_path / "mixed", progress=change)
    assert not list(tmp_path.glob("*mixed*"))


def test_zarr_that_changed_since_it_was_opened_starts_afresh(tmp_path, path):
    WRITERS["Zarr"](state_of(1.0), path)
    stop_at_the_end(zshard.reshard, opened := zshard.open(path), tmp_path / "out")
    WRITERS["Zarr"](state_of(5.0), path)
    assert zshard.reshard(opened, tmp_path / "out")["a"][:].tolist() == [5] * 4


def test_an_object_that_was_replaced_starts_afresh(tmp_path, s3):
    def write(value):
        WRITERS["safetensors"](state_of(value), tmp_path / "file")
        s3.put("source/model.safetensors", (tmp_path / "file").read_bytes())

    job = partial(zshard.reshard, (s3 / "source").url, (s3 / "out").url, storage_options=s3.options)
    write(1.0)
    stop_at_the_end(job)
    write(5.0)
    assert job()["a"][:].tolist() == [5] * 4
    assert not [key for key in (s3 / "out").files() if key.startswith("_zshard.")]


@pytest.mark.parametrize("etags", [True, False])
@pytest.mark.parametrize("kind", ["safetensors", "compressed npz", "DCP"])
def test_a_web_source_resumes_only_if_a_change_would_show(tmp_path, kind, etags):
    with Site(tmp_path / "site") as site:
        site.sends_etags, url = etags, f"{site.url}/model"
        FORMATS[kind](state_of(1.0), site.root / "model")
        stop_at_the_end(zshard.reshard, url, tmp_path / "same")
        assert made_by(zshard.reshard, url, tmp_path / "same") == (0 if etags else 32)
        stop_at_the_end(zshard.reshard, url, tmp_path / "out")
        FORMATS[kind](state_of(5.0), site.root / "model")
        assert zshard.reshard(url, tmp_path / "out")["a"][:].tolist() == [5] * 4


SWAPPED = {"w0": "w1", "w1": "w0"}
CHANGES = [
    {"select": lambda name: name != "w0"},
    {"rename": lambda name: SWAPPED.get(name, name)},
    {"dtype": "float64"},
]


@pytest.mark.parametrize(
    ("job", "change"),
    [
        *((job, change) for job in ("plain", "export") for change in CHANGES),
        ("plain", {"sharding": zshard.Sharding({"x": 4}, {"*": [None, "x"]})}),
        ("plain", {"compression": "lz4"}),
        ("plain", {"layout": "packed"}),
        ("export", {"files": {"config.json": b"[]"}}),
        ("export", {"max_shard_size": 1}),
    ],
)
def test_changed_options_start_afresh(small, tmp_path, job, change):
    stop_at_the_end(JOBS[job], small, tmp_path / "out")
    made = [made_by(JOBS[job], small, tmp_path / name, **change) for name in ("out", "expected")]
    assert made[0] == made[1] > 0
    assert files_in(tmp_path / "out") == files_in(tmp_path / "expected")
    assert sorted(os.listdir(tmp_path)) == ["expected", "out"]


def test_a_function_counts_by_what_it_selects(small, tmp_path):
    stop_at_the_end(zshard.reshard, small, tmp_path / "out", select=["w1", "w2"])
    assert made_by(zshard.reshard, small, tmp_path / "out", select=lambda n: n in "w1 w2") == 0


DERIVED = {
    "a view": lambda c, n: c.assign({"x": c["w0"].narrow(0, n, 2)}),
    "NumPy": lambda c, n: c.assign({"x": np.full(3, n)}),
    "an average": lambda c, n: zshard.average([c, c.assign({"w0": c["w1"]})], [1, n]),
}


@pytest.mark.parametrize("kind", DERIVED)
def test_a_derived_checkpoint_resumes_if_it_is_derived_alike(tmp_path, path, kind):
    zshard.save_sharded(path, {f"w{n}": np.arange(8.0) + n for n in range(2)})

    def derived(number):
        return DERIVED[kind](zshard.open(path), number)

    stop_at_the_end(zshard.reshard, derived(1), tmp_path / "same")
    assert made_by(zshard.reshard, derived(1), tmp_path / "same") == 0
    stop_at_the_end(zshard.reshard, derived(1), tmp_path / "other")
    assert zshard.diff(zshard.reshard(derived(2), tmp_path / "other"), derived(2)).equal


def test_a_dequantized_checkpoint_resumes(tmp_path, path):
    zshard.save_sharded(path, {"weight": torch.ones(4).to(torch.float8_e4m3fn), "scale": 0.25})
    stop_at_the_end(
        zshard.reshard, zshard.open(path).dequantize("float32"), out := tmp_path / "out"
    )
    assert made_by(zshard.reshard, zshard.open(path).dequantize("float32"), out) == 0
    assert zshard.open(out)["weight"][:].tolist() == [0.25] * 4


def test_a_dask_array_is_never_known_to_be_the_same(small, tmp_path):
    lazy = zshard.open(small).assign({"x": da.ones(4)})
    stop_at_the_end(zshard.reshard, lazy, tmp_path / "out")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("job", ["plain", "packed zstd"])
def test_every_kind_of_value_resumes(tmp_path, path, job):
    saved = {
        "own": zshard.PerRank({"seed": np.arange(3), "at": 7}),
        "log": "x" * 10_000,
        "empty": np.ones((0, 2)),
        "scalar": np.array(2.0),
        "uneven": noise((1001, 333)),
    }
    zshard.save_sharded(path, saved)
    job = partial(JOBS[job], sharding=zshard.Sharding({"x": 3}, {"uneven": ["x"]}))
    stop_at_the_end(job, path, tmp_path / "out")
    assert made_by(job, path, tmp_path / "out") == 0
    assert zshard.open(tmp_path / "out").verify().ok
    assert zshard.diff(path, tmp_path / "out").equal


@pytest.mark.parametrize("job", [zshard.reshard, zshard.export])
def test_the_old_output_stays_until_the_commit(small, source, tmp_path, job):
    job(small, out := tmp_path / "out")
    before = files_in(out)
    stop_at_the_end(job, source, out, overwrite=True)
    assert files_in(out) == before
    assert made_by(job, source, out, overwrite=True) == 0
    assert (len(zshard.open(out)), os.listdir(tmp_path)) == (COUNT, ["out"])


@pytest.mark.parametrize("job", ["plain", "export"])
def test_a_live_job_keeps_its_files_to_itself(small, tmp_path, job):
    made = []

    def run_a_rival(done, total):
        if done == total and not made:
            made.append(made_by(JOBS[job], small, tmp_path / "out"))

    with pytest.raises(zshard.CheckpointExistsError):
        JOBS[job](small, tmp_path / "out", progress=run_a_rival)
    assert made == [sum(w.nbytes for w in state(count=4).values())]
    assert zshard.diff(small, tmp_path / "out").equal
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("job", [zshard.reshard, zshard.export])
def test_delete_frees_what_a_stopped_job_left(small, place, job):
    stop_at_the_end(job, small, (out := place / "out").url, dst_storage_options=out.options)
    assert place.files()
    zshard.delete(out.url, storage_options=out.options)
    assert not place.files()


def test_delete_spares_an_export_that_is_under_way_or_done(small, path):
    def delete():
        with pytest.raises(zshard.CheckpointExistsError, match="another job"):
            zshard.delete(path)

    path.mkdir()
    zshard.export(small, path, progress=lambda done, total: done == total and delete())
    with pytest.raises(zshard.UnsupportedValueError, match="not a zshard checkpoint"):
        zshard.delete(path)
    assert zshard.diff(small, path).equal


@pytest.mark.parametrize("job", [zshard.reshard, zshard.export])
@pytest.mark.parametrize("part", ["model", "model/w", "_zshard-*/rank.0"])
def test_nobody_is_told_to_move_a_checkpoints_own_files(small, path, job, part):
    zshard.save_sharded(path, {"model": {"w": np.ones(2)}, "own": zshard.PerRank(1)})
    before = files_in(path)
    with pytest.raises(zshard.CheckpointExistsError, match="lies inside the checkpoint"):
        job(small, next(path.glob(part)), overwrite=True)
    assert files_in(path) == before


def test_a_large_file_that_changes_between_its_two_reads_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(carried_files, "_HELD_BYTES", 0)
    versions = iter([b"one", b"one", b"two"])
    files = carried_files.CarriedFiles(lambda names: [(names[0], next(versions))], ["notes"])
    files.write_to(store := LocalStore(str(tmp_path)))
    with pytest.raises(zshard.CorruptCheckpointError, match="'notes' changed"):
        files.write_to(store)
    assert files_in(tmp_path) == {"notes": b"one"}
