"""python -m benchmarks.gpu: saves and loads of sharded tensors, with a rank on each GPU.

It needs only the `test` dependency group, so that it can run where CUDA's torch is installed.
"""

import argparse
import shutil
import tempfile
import time
from concurrent.futures import Future
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch.distributed.checkpoint import staging
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, zeros

import zshard
from benchmarks.files import save_safetensors
from benchmarks.measure import Result, in_turn, medians, speeds
from benchmarks.workloads import DEFAULT_MODELS, MODELS
from tests.ranks import run_ranks
from zshard.storage.posix import cores_per_rank

ROUNDS = 5
SECONDS = 30  # for each table, after which no further round starts
BARE = "bare pinned copy"


class Shards:
    """One rank's rows of a workload, and a pinned buffer for each of its tensors."""

    def __init__(self, name, device):
        dtype, shapes = MODELS[name]
        mesh = init_device_mesh(device, (dist.get_world_size(),))
        self.is_cuda = device == "cuda"
        self.state = {
            key: zeros(shape, dtype=dtype, device_mesh=mesh, placements=[Shard(0)])
            for key, shape in shapes.items()
        }
        self.locals = {key: tensor.to_local().normal_() for key, tensor in self.state.items()}
        self._expected = {key: local.clone() for key, local in self.locals.items()}
        self._pinned = {
            key: torch.empty(local.shape, dtype=dtype, pin_memory=self.is_cuda)
            for key, local in self.locals.items()
        }

    def download(self):
        for key, local in self.locals.items():
            self._pinned[key].copy_(local, non_blocking=True)

    def upload(self):
        for key, local in self.locals.items():
            local.copy_(self._pinned[key], non_blocking=True)

    def seconds(self, function):
        """The slowest rank's time until the function has returned and its device is idle."""
        self._synchronize()
        dist.all_reduce(torch.zeros(1))
        start = time.perf_counter()
        result = function()
        self._synchronize()
        taken = torch.tensor(time.perf_counter() - start)
        if isinstance(result, Future):
            result.result()  # first, since DCP runs collectives of its own until then
        dist.all_reduce(taken, dist.ReduceOp.MAX)
        return taken.item()

    def _synchronize(self):
        if self.is_cuda:
            torch.cuda.synchronize()

    def time_save(self, save, path):
        """For an async save, the time that it blocks."""
        dist.all_reduce(torch.zeros(1))
        if dist.get_rank() == 0:
            shutil.rmtree(path, ignore_errors=True)
        return self.seconds(partial(save, path))

    def time_load(self, load, path):
        for local in self.locals.values():
            local.zero_()
        taken = self.seconds(partial(load, path))
        for key, local in self.locals.items():
            assert torch.equal(local, self._expected[key]), f"{key} is wrong in {path}"
        return taken


def _save_safetensors(shards, path):
    save_safetensors(shards.locals, path, dist.get_rank())


def _load_safetensors(shards, path):
    with safe_open(f"{path}/{dist.get_rank()}.safetensors", "pt") as file:
        for key, local in shards.locals.items():
            local.copy_(file.get_tensor(key))


def _kept_stager(shards):
    """DCP's fastest way to snapshot, in the versions of torch that have it."""
    if not hasattr(staging, "DefaultStager"):
        return {}
    options = staging.StagingOptions(
        use_pinned_memory=shards.is_cuda,
        use_shared_memory=True,
        use_async_staging=False,
        use_non_blocking_copy=shards.is_cuda,
    )
    save = partial(dcp.async_save, shards.state, async_stager=staging.DefaultStager(options))
    return {"DCP, kept stager": lambda path: save(checkpoint_id=path)}


def _table(what, turns, rounds):
    for turn in turns.values():  # the first call allocates and pins its buffers
        turn()
    times = in_turn(turns, rounds, SECONDS)
    yield medians(what, times)
    yield from speeds(what, times, {peer: None for peer in times if peer != "zshard"})


def _measure(folder, name, device, rounds):
    shards = Shards(name, device)
    state = shards.state
    async_saves = {
        "zshard": lambda path: zshard.save_sharded_async(path, state),
        "DCP": lambda path: dcp.async_save(state, checkpoint_id=path),
        **_kept_stager(shards),
        BARE: lambda path: shards.download(),
    }
    saves = {
        "zshard": lambda path: zshard.save_sharded(path, state),
        "DCP": lambda path: dcp.save(state, checkpoint_id=path),
        "safetensors": partial(_save_safetensors, shards),
    }
    loads = {
        "zshard": lambda path: zshard.load_sharded(path, state),
        "DCP": lambda path: dcp.load(state, checkpoint_id=path),
        "safetensors": partial(_load_safetensors, shards),
        BARE: lambda path: shards.upload(),
    }

    def turns(timer, contenders):
        return {key: partial(timer, call, f"{folder}/{key}") for key, call in contenders.items()}

    yield from _table(
        f"{name}: async save, time blocked", turns(shards.time_save, async_saves), rounds
    )
    shards.time_load(loads["zshard"], f"{folder}/zshard")  # checks what the snapshot held
    yield from _table(f"{name}: durable save", turns(shards.time_save, saves), rounds)
    yield from _table(f"{name}: cached load", turns(shards.time_load, loads), rounds)


def _on_rank(rank, folder, name, device, rounds):
    if device == "cuda":
        torch.cuda.set_device(rank)
    # run_ranks leaves one thread, which would slow the peers' copies on the host.
    torch.set_num_threads(cores_per_rank())
    return list(_measure(folder, name, device, rounds))


def measure(folder, workloads, device, ranks, rounds):
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    yield Result("ranks", f"{ranks} on {hardware}, with torch {torch.__version__}")
    for name in workloads:
        with tempfile.TemporaryDirectory(prefix="zshard-bench-", dir=folder) as own:
            yield from run_ranks(ranks, _on_rank, own, name, device, rounds, backend=backend)[0]


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Run nothing else on the machine meanwhile.")
    add = parser.add_argument
    add("--workloads", nargs="+", choices=MODELS, default=DEFAULT_MODELS)
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the code")
    add("--ranks", type=int, help="by default, one for each GPU")
    add("--rounds", type=int, default=ROUNDS)
    add("--folder", help="where to write, on a real disk with 10 GB free")
    given, gpus = parser.parse_args(arguments), torch.cuda.device_count()
    ranks = max(gpus, 1) if given.ranks is None else given.ranks
    if min(ranks, given.rounds) < 1:
        parser.error("--ranks and --rounds must be at least 1")
    if given.device == "cuda" and gpus < ranks:
        parser.error(f"each rank needs a CUDA GPU, and torch {torch.__version__} finds {gpus}")
    for result in measure(given.folder, given.workloads, given.device, ranks, given.rounds):
        print(f"{result.what}: {result.figures}", flush=True)


if __name__ == "__main__":
    main()
