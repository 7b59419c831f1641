"""One timed save or load on all ranks, from a known state of the disk and the page cache."""

import os
import shutil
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
    remove(path)
    return seconds(partial(peer.save, path, workload), fresh=workload.nbytes * 5 // 4)


def time_load(workload, load, before=lambda: None):
    workload.clear()
    _on_first_rank(before)
    # Some peers read each tensor into new memory first.
    elapsed = seconds(load, fresh=max(local.nbytes for local in workload.locals.values()))
    workload.check()
    return elapsed


def time_cold_load(peer, path, workload):
    """Eviction frees the pages that the load then needs, so no others have to be woken."""
    return time_load(workload, partial(peer.load, path, workload), partial(evict, path))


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
