"""How time and memory grow with the number of tensors and with their size, on 2 ranks."""

from functools import partial

import torch
import torch.distributed as dist

from benchmarks.measure import Result, in_turn, on_ranks, ratio
from benchmarks.peers import PEERS, zshard_peer
from benchmarks.timings import time_cached_load, time_save
from benchmarks.versions import TODAY
from benchmarks.workloads import GROWN, SMALL, TENFOLD, Workload
from tests.support import peak_memory_of

_ZSHARD = zshard_peer(TODAY)


def _save_and_load(path, workload):
    floor = time_save(PEERS["floor"], path, workload)["save"]  # how the disk takes to growth
    save = time_save(_ZSHARD, path, workload)["save"]
    return save, time_cached_load(_ZSHARD, path, workload), floor


def _time(folder, name, options):
    small = Workload(SMALL.format(name), 0, filled=True)
    for more in TENFOLD:
        large = Workload(GROWN.format(name, more), 0, filled=True)
        contenders = {
            size: partial(_save_and_load, f"{folder}/saved", size) for size in (small, large)
        }
        rounds = in_turn(contenders, options.rounds or 3)
        for number, verb in enumerate(("save", "cached load", "save by the floor")):
            growth, text = ratio(
                *([each[number] for each in rounds[size]] for size in (large, small))
            )
            what = f"{GROWN.format(name, more)}: time of a {verb}"
            yield Result(what, text, *(() if "floor" in verb else ("at most 11×", growth <= 11)))
        del large, contenders, rounds


def _most_mib(function):
    rise = torch.tensor(peak_memory_of(function) / (1 << 20))
    dist.all_reduce(rise, dist.ReduceOp.MAX)
    return rise.item()


def _memory(folder, name):
    path = f"{folder}/saved"
    rises = {"save": _most_mib(partial(_ZSHARD.save, path, Workload(name, 0, filled=True)))}
    for dim, kind in enumerate(("rows", "columns")):
        workload = Workload(name, dim)
        rises[f"load onto {kind}"] = _most_mib(partial(_ZSHARD.load, path, workload))
        workload.check()
        del workload
    figures = ", ".join(f"{verb} {rise:.0f} MiB" for verb, rise in rises.items())
    what = f"{name}: memory beyond the tensors"
    yield Result(what, figures, "under 256 MiB", max(rises.values()) < 256)


def time(folder, options):
    return on_ranks(_time, folder, options.workloads, options)


def memory(folder, options):
    models = options.workloads
    grown = [GROWN.format(name, more) for name in models for more in TENFOLD]
    tall = ["wide's largest tensor, ten times as tall"] if "wide" in models else []
    return on_ranks(_memory, folder, [*models, *grown, *tall])
