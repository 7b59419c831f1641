"""One timed save or load on all ranks, from a known state of the disk and the page cache."""

import os
import shutil
import time
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.files import evict, warm
from benchmarks.measure import seconds
from tests.support import process_field

_TRIES = 8


def _on_first_rank(function):
    dist.barrier()
    if dist.get_rank() == 0:
        function()
    dist.barrier()


def remove(path):
    """So that the next save starts on an idle disk."""
    _on_first_rank(lambda: (shutil.rmtree(path, ignore_errors=True), os.sync()))


def time_save(peer, path, workload):
    """The time on the clock, and the CPU time of all the ranks' processes together."""
    cpu = torch.tensor(0.0)

    def save():
        before = time.process_time()
        peer.save(path, workload)
        cpu.fill_(time.process_time() - before)

    remove(path)
    elapsed = seconds(save, fresh=workload.nbytes * 5 // 4)
    dist.all_reduce(cpu)
    return {"save": elapsed, "cpu": cpu.item()}


def time_load(workload, load, before=lambda: None, fresh=0):
    workload.clear()
    _on_first_rank(before)
    # Some peers read each tensor into new memory first.
    largest = max(local.nbytes for local in workload.locals.values())
    elapsed = seconds(load, fresh=fresh + largest)
    workload.check()
    return elapsed


def time_cold_load(peer, path, workload):
    """The page cache needs free memory, and after a direct write eviction frees none."""
    load = partial(peer.load, path, workload)
    return time_load(workload, load, partial(evict, path), fresh=workload.nbytes)


def time_cached_load(peer, path, workload):
    """Some machines drop pages from the cache at any time. A load that meets that is redone."""
    from_disk = torch.tensor(0)

    def load():
        before = process_field("io", "read_bytes")
        peer.load(path, workload)
        from_disk.fill_(process_field("io", "read_bytes") - before)

    for _ in range(_TRIES):
        elapsed = time_load(workload, load)
        dist.all_reduce(from_disk, dist.ReduceOp.MAX)
        if from_disk < workload.nbytes / 100:
            return elapsed
        _on_first_rank(partial(warm, path))
    raise RuntimeError(f"{path} does not stay in the page cache; free some memory")
