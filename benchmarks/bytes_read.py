"""The kernel's count of bytes read over the bytes needed, for the rank that wastes the most."""

import shutil

import zshard
from benchmarks.measure import Result, on_ranks
from benchmarks.workloads import MODELS, Workload
from tests.support import bytes_read_by

RULES = {"rows": {"*": ["x"]}, "columns": {"*norm*": ["x"], "*": [None, "x"]}}
# For each number of ranks that saved by rows: those that load, and the target onto columns.
RESHARDS = {2: ((2, 4, 8), 1.15), 3: ((5,), 1.7), 8: ((6,), 1.7)}


def _waste(path, sharding, rank):
    tree = {}
    read = bytes_read_by(
        lambda: tree.update(zshard.load_sharded(path, sharding=sharding, rank=rank))
    )
    return read / sum(tensor.nbytes for tensor in tree.values())


def _reshards(folder, name):
    zshard.save_sharded(f"{folder}/whole", Workload(name, 0, filled=True).locals)
    for saved, (sizes, onto_columns) in RESHARDS.items():
        path = f"{folder}/{saved}"
        zshard.reshard(f"{folder}/whole", path, zshard.Sharding({"x": saved}, RULES["rows"]))
        for kind, most in (("rows", 1.15), ("columns", onto_columns)):
            for size in sizes:
                sharding = zshard.Sharding({"x": size}, RULES[kind])
                worst = max(_waste(path, sharding, rank) for rank in range(size))
                what = f"{name}: bytes read over needed, {saved} rows to {size} {kind}"
                yield Result(what, f"{worst:.3f}", f"at most {most}", worst <= most)
        shutil.rmtree(path)


def run(folder):
    return on_ranks(_reshards, folder, MODELS, ranks=1)
