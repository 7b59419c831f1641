"""The kernel's count of bytes read over the bytes needed: by all ranks, and by the worst."""

import shutil
from itertools import starmap
from operator import truediv
from pathlib import Path

import torch.distributed as dist

import zshard
from benchmarks.measure import Result, on_ranks
from benchmarks.workloads import Workload, memory_of
from tests.support import bytes_read_by
from zshard.spec.chunk import crc32c

RULES = {"rows": {"*": ["x"]}, "columns": {"*norm*": ["x"], "*": [None, "x"]}}
# For each number of ranks that saved by rows: those that load, and the target onto columns.
RESHARDS = {2: ((2, 4, 8), 1.15), 3: ((5,), 1.7), 8: ((6,), 1.7)}
REPLICAS, MOST_FOR_REPLICAS = 4, 1.1


def _read_and_needed(path, sharding, rank):
    tree = {}
    read = bytes_read_by(
        lambda: tree.update(zshard.load_sharded(path, sharding=sharding, rank=rank))
    )
    return read, sum(tensor.nbytes for tensor in tree.values())


def _reshards(folder, name):
    zshard.save_sharded(f"{folder}/whole", Workload(name, 0, filled=True).locals)
    for saved, (sizes, onto_columns) in RESHARDS.items():
        path = f"{folder}/{saved}"
        zshard.reshard(f"{folder}/whole", path, zshard.Sharding({"x": saved}, RULES["rows"]))
        for kind, most in (("rows", 1.15), ("columns", onto_columns)):
            for size in sizes:
                sharding = zshard.Sharding({"x": size}, RULES[kind])
                ranks = [_read_and_needed(path, sharding, rank) for rank in range(size)]
                total, worst = (
                    truediv(*map(sum, zip(*ranks, strict=True))),
                    max(starmap(truediv, ranks)),
                )
                what = f"{name}: bytes read over needed, {saved} rows to {size} {kind}"
                figures = f"{total:.3f}, and {worst:.3f} on the worst rank"
                yield Result(what, figures, f"at most {most}", total <= most)
        shutil.rmtree(path)


def run(folder, options):
    return on_ranks(_reshards, folder, options.workloads, ranks=1)


def _replicas(path, name):
    saved = Workload(name, 0, filled=True)
    zshard.save_sharded(path, saved.state)
    boxes, checksums = saved.boxes, {k: crc32c(memory_of(t)) for k, t in saved.locals.items()}
    del saved
    tree = {}
    read = bytes_read_by(lambda: tree.update(zshard.load_sharded(path, collective=True)))
    dist.all_gather_object(of_ranks := [None] * REPLICAS, (read, boxes, checksums))
    for _, boxes, checksums in of_ranks:
        assert {k: crc32c(memory_of(tree[k][box.slices])) for k, box in boxes.items()} == checksums
    size = sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file())
    shares = [read / size for read, _, _ in of_ranks]
    yield Result(
        f"{name}: bytes read by {REPLICAS} replicas with collective=True, over those stored",
        f"{sum(shares):.3f}, and {max(shares):.3f} on the busiest rank",
        f"at most {MOST_FOR_REPLICAS}",
        sum(shares) <= MOST_FOR_REPLICAS,
    )


def collective(folder, options):
    return on_ranks(_replicas, folder, options.workloads, ranks=REPLICAS)
