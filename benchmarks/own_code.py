"""Proof that two versions of zshard in one process do not run each other's code."""

import tempfile

from benchmarks.measure import RANKS
from benchmarks.versions import running_only
from benchmarks.workloads import Workload
from tests.ranks import run_ranks


def _use_each(rank, folder, versions):
    rows, columns = Workload("tiny", 0, filled=True), Workload("tiny", 1)
    for version in versions:
        zshard, path = version.imported(), f"{folder}/{version.folder.name}"
        with running_only(version, versions):
            for layout in ("plain", "packed"):
                zshard.save_sharded(saved := f"{path}/{layout}", rows.state, layout=layout)
                zshard.load_sharded(saved, rows.state)
                zshard.load_sharded(saved, columns.state)
            zshard.save_sharded_async(f"{path}/async", rows.state).result()
            if rank == 0:
                zshard.load_sharded(saved)
                zshard.reshard(saved, f"{path}/resharded", zshard.Sharding({"x": 2}, {"*": ["x"]}))
                zshard.export(saved, f"{path}/exported")


def check(folder, versions):
    """Trace every call that the benchmarks time, in processes that time nothing."""
    with tempfile.TemporaryDirectory(dir=folder) as own:
        run_ranks(RANKS, _use_each, own, versions)
