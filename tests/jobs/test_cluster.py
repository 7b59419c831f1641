"""`dask scheduler` and `dask worker` as separate processes."""

import shutil
import subprocess
import sys
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from distributed import Client

import zshard
from tests.services import dask_cluster, health
from tests.support import assert_same, in_shards, noise, on_linux, process_field

COLUMNS = zshard.Sharding({"x": 4}, {"*": [None, "x"]})
ROWS = zshard.Sharding({"x": 3}, {"*": ["x"]})


def test_scatter_puts_each_rank_on_its_worker(path, client):
    zshard.save_sharded(path, {"model": {"w": torch.arange(7.0)}, "step": 1})
    placements = ["trainer10/cpu", "trainer1", "rank:1/cpu"]
    futures = zshard.scatter(
        path, ROWS, client=client, placements=placements, select="model", dtype="float16"
    )
    parts = client.gather(futures)
    names = client.run(lambda dask_worker: dask_worker.name)
    holders = client.who_has(futures)
    assert [names[holders[future.key][0]] for future in futures] == [
        "trainer10",
        "trainer1",
        "trainer2",
    ]
    assert_same(
        parts,
        [{"model": {"w": part}} for part in torch.arange(7.0).half().chunk(3)],
    )


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_extension_floats_survive_the_trip_to_the_client(path, client, dtype):
    zshard.save_sharded(path, {"w": in_shards(w := noise((6, 2), dtype), [3])})
    assert_same(
        [part["w"] for part in client.gather(zshard.scatter(path, ROWS, client=client))],
        np.split(w, 3),
    )
    assert_same(client.compute(zshard.open(path)["w"].to_dask(dtype=dtype)).result(), w)


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        ("trainer3", "names no worker.*'trainer1', 'trainer2', 'trainer10'"),
        ("rank:3/cpu", "counts past"),
        *(
            (text, "not of the form")
            for text in ("rank:0", "cuda:0", "trainer1/gpu", "trainer1/cuda:0/x", "")
        ),
    ],
)
def test_bad_placements(path, client, placement, message):
    zshard.save_sharded(path, {"w": np.ones(3)})
    with pytest.raises(zshard.ShardingError, match=message):
        zshard.scatter(path, ROWS, client=client, placements=["trainer1", "trainer2", placement])
    with pytest.raises(zshard.ShardingError, match="each of the 3 ranks"):
        zshard.scatter(path, ROWS, client=client, placements=[placement])


def test_a_default_client_does_not_take_a_local_load_elsewhere(path, client):
    zshard.save_sharded(path, {"w": np.ones(20 << 20)})
    with Client(client.scheduler.address):
        assert zshard.load_sharded(path, {"w": np.zeros(20 << 20)})["w"].all()


def patterned(rows, seed):
    """A large matrix whose rows all differ, in little memory."""
    values = noise((3 * rows + 16384,), "uint32", seed)
    return np.lib.stride_tricks.as_strided(values, (rows, 16384), (12, 4))


RESHARD = """
import sys, zshard
from distributed import Client
with Client(sys.argv[1]) as client:
    zshard.reshard(*sys.argv[2:], zshard.Sharding({"x": 4}, {"*": [None, "x"]}), client=client)
assert "torch" not in sys.modules
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@on_linux
@pytest.mark.slow
def test_8_gb_are_resharded_by_workers_of_512_mib(tmp_path, path):
    arrays = {f"w{n}": patterned(32768 if n == 0 else 4096, n) for n in range(25)}
    assert (arrays["w0"].nbytes, sum(w.nbytes for w in arrays.values())) == (2 << 30, 8 << 30)
    try:
        zshard.save_sharded(path, {name: in_shards(w, [len(w) // 2]) for name, w in arrays.items()})
        with dask_cluster(tmp_path, "ab", "--memory-limit=512MiB") as (client, _):
            before = client.run(health)
            command = [
                sys.executable,
                "-c",
                RESHARD,
                client.scheduler.address,
                path,
                tmp_path / "new",
            ]
            assert int(subprocess.check_output(command)) < 300 << 10
            assert client.run(health) == before
            assert {state[1:] for state in before.values()} == {(0, False, "running")}
            assert max(client.run(process_field, "status", "VmHWM").values()) < 0.6 * (512 << 10)
        for name, w in zshard.open(tmp_path / "new").items():
            assert w.chunks == ((len(w),), (4096,) * 4)
            for at in range(0, len(w), 2048):
                assert np.array_equal(w[at : at + 2048], arrays[name][at : at + 2048])
    finally:
        shutil.rmtree(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_a_killed_worker_changes_nothing(tmp_path, path, layout):
    zshard.save_sharded(path, {f"w{n}": patterned(512, n) for n in range(20)})
    with dask_cluster(tmp_path, "ab", "--no-nanny") as (client, workers):
        killed_at = []

        def kill_once(done, total):
            if not killed_at and done > total / 4:
                workers[0].kill()
                killed_at.append(done / total)

        zshard.reshard(
            path, tmp_path / "new", COLUMNS, layout=layout, client=client, progress=kill_once
        )
        assert killed_at[0] < 0.6
        assert len(client.nthreads()) == 1
    assert zshard.diff(path, tmp_path / "new").equal
    zshard.reshard(path, tmp_path / "undisturbed", COLUMNS, layout=layout)
    sizes = [
        sorted(f.stat().st_size for f in (tmp_path / name).rglob("*") if f.is_file())
        for name in ("new", "undisturbed")
    ]
    assert sizes[0] == sizes[1]


def test_an_opened_checkpoint_can_be_sent_to_a_worker(client, path):
    zshard.save_sharded(path, {"own": zshard.PerRank(5), "log": "x" * 10_000})
    tree = client.submit(
        lambda ckpt: dict(ckpt.tree, own=dict(ckpt.tree["own"])), zshard.open(path)
    ).result()
    assert (tree["own"][0], tree["log"]) == (5, "x" * 10_000)


@pytest.mark.parametrize(
    "job", [zshard.reshard, partial(zshard.reshard, layout="packed"), zshard.export]
)
def test_files_that_only_the_workers_see_are_not_committed(tmp_path, client, job):
    zshard.save_sharded(tmp_path / "source", {"w": np.ones(4)})
    (target := tmp_path / "target").mkdir()  # so that each machine could have a folder of this name

    def as_on_another_disk(done, total):
        for pattern in ("c.*", "pack.*", "*.safetensors"):
            for file in target.rglob(pattern):
                file.unlink()

    with pytest.raises(zshard.StorageError, match="need the same storage"):
        job(tmp_path / "source", target, client=client, progress=as_on_another_disk)
    assert not list(target.glob("*.json"))
