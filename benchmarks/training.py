"""Saves and loads on 2 ranks: zshard, DCP and the floor."""

import os
import shutil
import statistics
import time
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh

import zshard
from benchmarks import floor
from benchmarks.measure import Result, extra_memory, in_turn, seconds, speedup
from benchmarks.workloads import WORKLOADS, Workload
from tests.ranks import run_ranks
from tests.support import process_field

RANKS = 2
NAMES = ("many", "wide")


def _clean(path):
    """Start each save on an idle disk."""
    if dist.get_rank() == 0:
        shutil.rmtree(path, ignore_errors=True)
        os.sync()
    dist.barrier()


def _time_save(path, save):
    _clean(path)
    return seconds(partial(save, path))


def time_load(workload, load):
    workload.clear()
    elapsed = seconds(load)
    workload.check()
    return elapsed


def _dcp_save(state, threads, path):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(path, thread_count=threads))


def _saves(rank, folder, name):
    rows = Workload(name, init_device_mesh("cpu", (RANKS,)), 0, filled=True)
    savers = {
        "zshard": lambda path: zshard.save_sharded(path, rows.state),
        "packed": lambda path: zshard.save_sharded(path, rows.state, layout="packed"),
        "floor": lambda path: floor.save(path, rank, rows.locals),
        **{f"DCP{threads}": partial(_dcp_save, rows.state, threads) for threads in (1, 2, 4)},
    }
    times = in_turn(
        {key: partial(_time_save, f"{folder}/{key}", save) for key, save in savers.items()}
    )
    for key in ("zshard", "packed"):
        time_load(rows, partial(zshard.load_sharded, f"{folder}/{key}", rows.state))
    times["DCP"] = min(times.pop(f"DCP{threads}") for threads in (1, 2, 4))
    packed = {key: times[key] for key in ("packed", "floor")}
    del times["packed"]
    return [
        speedup(f"{name}: durable save", times, "DCP", 1),
        speedup(
            f"{name}: durable save, packed",
            packed,
            "floor",
            0.8 if name == "many" else None,
            "packed",
        ),
    ]


def _loads(rank, folder, name):
    mesh = init_device_mesh("cpu", (RANKS,))
    rows, columns = Workload(name, mesh, 0, filled=True), Workload(name, mesh, 1, filled=False)
    zshard.save_sharded(f"{folder}/zshard", rows.state)
    _dcp_save(rows.state, 1, f"{folder}/dcp")
    floor.save(f"{folder}/floor", rank, rows.locals)
    results = []
    for what, target, goal, bare in (
        ("same sharding", rows, 2, partial(floor.load, f"{folder}/floor", rank, rows.locals)),
        (
            "rows to columns",
            columns,
            3.5,
            partial(
                floor.load_columns, f"{folder}/floor", rank, RANKS, rows.locals, columns.locals
            ),
        ),
    ):
        loaders = {
            "zshard": partial(zshard.load_sharded, f"{folder}/zshard", target.state),
            "DCP": partial(dcp.load, target.state, checkpoint_id=f"{folder}/dcp"),
            "floor": bare,
        }
        times = in_turn({key: partial(time_load, target, load) for key, load in loaders.items()})
        results.append(speedup(f"{name}: cached load, {what}", times, "DCP", goal))
    return results + (_bytes_read(f"{folder}/zshard", name) if rank == 0 else [])


def _bytes_read(path, name):
    """The kernel's count of bytes read, for the rank that wastes the most."""
    ratios = {}
    for kind, rules in (("rows", {"*": ["x"]}), ("columns", {"*norm*": ["x"], "*": [None, "x"]})):
        for size in (2, 4, 8):
            for rank in range(size):
                before = process_field("io", "rchar")
                tree = zshard.load_sharded(
                    path, sharding=zshard.Sharding({"x": size}, rules), rank=rank
                )
                ratio = (process_field("io", "rchar") - before) / sum(
                    t.nbytes for t in tree.values()
                )
                ratios[f"{size} {kind}"] = max(ratio, ratios.get(f"{size} {kind}", 0))
    figures = ", ".join(f"{shards} {ratio:.3f}" for shards, ratio in ratios.items())
    return [
        Result(
            f"{name}: bytes read over needed", figures, "at most 1.15", max(ratios.values()) <= 1.15
        )
    ]


def _memory(rank, folder, name):
    mesh, path = init_device_mesh("cpu", (RANKS,)), f"{folder}/zshard"
    workload = Workload(name, mesh, 0, filled=True)
    rises = {"save": extra_memory(partial(zshard.save_sharded, path, workload.state))}
    for dim, kind in enumerate(("rows", "columns")):
        del workload
        workload = Workload(name, mesh, dim, filled=False)
        rises[f"load {kind}"] = extra_memory(partial(zshard.load_sharded, path, workload.state))
        workload.check()
    return rises


def _train_step(weights=torch.ones(384, 384)):  # noqa: B008
    start = time.perf_counter()
    for _ in range(8):
        torch.tanh(weights @ weights)
    return time.perf_counter() - start


def _async_saves(rank, folder, name):
    rows = Workload(name, init_device_mesh("cpu", (RANKS,)), 0, filled=True)
    starters = {
        "zshard": lambda path: zshard.save_sharded_async(path, rows.state),
        "DCP": lambda path: dcp.async_save(rows.state, checkpoint_id=path),
    }
    during = {key: [] for key in starters}

    def blocked(key):
        _clean(path := f"{folder}/{key}")
        idle = statistics.median(_train_step() for _ in range(20))
        dist.barrier()
        start = time.perf_counter()
        future = starters[key](path)
        elapsed = torch.tensor(time.perf_counter() - start)
        steps = [_train_step()]
        while not future.done():
            steps.append(_train_step())
        future.result()
        during[key].append(
            (sum(steps) / len(steps) / idle, sum(steps), sum(steps) - len(steps) * idle)
        )
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        return elapsed.item()

    contenders = {key: partial(blocked, key) for key in starters}
    in_turn(contenders, rounds=1)  # the first save allocates its buffers
    times = in_turn(contenders)
    time_load(rows, partial(zshard.load_sharded, f"{folder}/zshard", rows.state))
    slowdowns = "; ".join(
        "{} {:.2f}× for {:.1f} s, losing {:.2f} s".format(
            key, *map(statistics.median, zip(*samples[1:], strict=True))
        )
        for key, samples in during.items()
    )
    return [
        speedup(f"{name}: async save, time blocked", times, "DCP", 3),
        Result(f"{name}: training step during it", slowdowns),
    ]


def _on_ranks(function, folder, names=NAMES):
    for name in names:
        yield name, run_ranks(RANKS, function, f"{folder}/{name}", name)
        shutil.rmtree(f"{folder}/{name}")


def saves(folder):
    return (result for _, ranks in _on_ranks(_saves, folder) for result in ranks[0])


def loads(folder):
    return (result for _, ranks in _on_ranks(_loads, folder) for result in ranks[0])


def async_saves(folder):
    return (result for _, ranks in _on_ranks(_async_saves, folder) for result in ranks[0])


def memory(folder):
    for name, ranks in _on_ranks(_memory, folder, WORKLOADS):
        rises = {verb: max(rank[verb] for rank in ranks) for verb in ranks[0]}
        figures = ", ".join(f"{verb} {rise:.0f} MiB" for verb, rise in rises.items())
        yield Result(
            f"{name}: memory beyond the tensors",
            figures,
            "under 256 MiB",
            max(rises.values()) < 256,
        )
