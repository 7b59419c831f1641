"""Loads on 2 ranks into tensors that exist, and in one process into new ones."""

import shutil
from functools import partial

import torch
import torch.distributed as dist
from safetensors.torch import load_file

import zshard
from benchmarks.files import evict, warm
from benchmarks.measure import NOISY_ROUNDS, in_turn, medians, on_ranks, seconds, speeds
from benchmarks.peers import PEERS
from benchmarks.workloads import MODELS, Workload, memory_of
from tests.ranks import run_ranks
from tests.support import process_field
from zshard.spec.chunk import crc32c
from zshard.storage.posix import cores_per_rank

TARGETS = {
    "cached load, same sharding": {"DCP": 3, "TensorStore": 1.5, "floor": 1 / 1.5},
    "cached load, rows to columns": {"DCP": 5, "TensorStore": 2.5, "floor": None},
    "cold load": {"DCP": None, "floor": 0.85},
}
_TRIES = 8


def time_load(workload, load, before=lambda: None):
    workload.clear()
    if dist.get_rank() == 0:
        before()
    elapsed = seconds(load)
    workload.check()
    return elapsed


def time_cached_load(peer, path, workload):
    """Some machines drop pages from the cache at any time. A load that meets that is redone."""
    from_disk = torch.tensor(0)

    def load():
        before = process_field("io", "read_bytes")
        peer.load(path, workload)
        from_disk.fill_(process_field("io", "read_bytes") - before)

    for _ in range(_TRIES):
        elapsed = time_load(workload, load, partial(warm, path))
        dist.all_reduce(from_disk, dist.ReduceOp.MAX)
        if from_disk < workload.nbytes / 100:
            return elapsed
    raise RuntimeError(f"{path} does not stay in the page cache; free some memory")


def _each_load(peer, path, rows, columns):
    """One round of one peer. It leaves the page cache empty, for the next peer's files."""
    cached = [time_cached_load(peer, path, target) for target in (rows, columns)]
    cold = time_load(rows, partial(peer.load, path, rows), partial(evict, path))
    evict(path)
    return *cached, cold


def _into_a_state(folder, name):
    rows, columns = Workload(name, 0, filled=True), Workload(name, 1)
    for key, peer in PEERS.items():
        peer.save(f"{folder}/{key}", rows)
        dist.barrier()
        evict(f"{folder}/{key}")
    rounds = in_turn(
        {
            key: partial(_each_load, peer, f"{folder}/{key}", rows, columns)
            for key, peer in PEERS.items()
        }
    )
    for number, (load, targets) in enumerate(TARGETS.items()):
        times = {key: [each[number] for each in rounds[key]] for key in PEERS}
        yield medians(f"{name}: {load}", times)
        yield from speeds(f"{name}: {load}", times, targets)


def _checksums(tensors):
    return {key: (t.shape, t.dtype, crc32c(memory_of(t))) for key, t in tensors.items()}


def _save_for_one_process(rank, folder, name):
    whole = Workload(name, 0, filled=True).locals
    zshard.save_sharded(f"{folder}/whole", whole)
    zshard.reshard(f"{folder}/whole", f"{folder}/zshard", zshard.Sharding({"x": 2}, {"*": ["x"]}))
    zshard.export(f"{folder}/zshard", f"{folder}/safetensors")
    shutil.rmtree(f"{folder}/whole")
    return _checksums(whole)


def _load_and_copy(path):
    return {key: t.clone() for key, t in load_file(f"{path}/model.safetensors").items()}


def _first_load(rank, load, path):
    torch.set_num_threads(cores_per_rank())
    warm(path)
    tensors = {}
    return seconds(lambda: tensors.update(load(path))), _checksums(tensors)


def _time_in_a_new_process(load, path, expected):
    """In one process, a peer's tensors would get the huge pages that zshard had asked for."""
    [(elapsed, found)] = run_ranks(1, _first_load, load, path)
    assert found == expected, f"{path} loaded wrong"
    return elapsed


def into_a_state(folder):
    return on_ranks(_into_a_state, folder, MODELS)


def into_new_tensors(folder):
    loads = {"zshard": zshard.load_sharded, "safetensors": _load_and_copy}
    for name in MODELS:
        [expected] = run_ranks(1, _save_for_one_process, saved := f"{folder}/{name}", name)
        contenders = {
            key: partial(_time_in_a_new_process, load, f"{saved}/{key}", expected)
            for key, load in loads.items()
        }
        times = in_turn(contenders, rounds=NOISY_ROUNDS)
        shutil.rmtree(saved)
        yield medians(what := f"{name}: one process, into new tensors", times)
        yield from speeds(what, times, {"safetensors": 1.5})
