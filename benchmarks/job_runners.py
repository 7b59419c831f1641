"""python -m benchmarks.job_runners NAME SOURCE DESTINATION [PACKAGE]: prints seconds and peak MiB.

Each contender gets a process of its own, which imports only what it needs before the clock starts.
zshard's jobs take the folder of the package to run.
"""

import os
import sys
import time
from pathlib import Path

from benchmarks.files import sync_all
from benchmarks.versions import Version


def reshard(source, destination, package):
    zshard = Version(package, Path(package)).imported()
    columns = zshard.Sharding({"x": 2}, {"*norm*": ["x"], "*": [None, "x"]})
    return lambda: zshard.reshard(source, destination, columns)


def rechunk(source, destination):
    import dask
    import dask.array as da
    import zarr

    import zshard

    zshard.register_zarr_dtypes()

    # Or Dask splits the largest chunks, and their writers overwrite each other.
    dask.config.set({"array.chunk-size": "512MiB"})

    def run():
        writes = []
        for name in zarr.open_group(source, mode="r"):
            rows = da.from_zarr(source, name)
            columns = rows.rechunk((*rows.shape[:-1], rows.shape[-1] // 2))
            options = {"shape": rows.shape, "dtype": rows.dtype, "chunks": columns.chunksize}
            target = zarr.create_array(destination, name=name, compressors=None, **options)
            writes.append(columns.to_zarr(target, compute=False))
        dask.compute(writes)
        sync_all(destination)

    return run


def export(source, destination, package):
    zshard = Version(package, Path(package)).imported()
    return lambda: zshard.export(source, destination)


def convert(source, destination):
    import torch
    from safetensors.torch import save_file
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    def run():
        os.mkdir(destination)
        dcp_to_torch_save(source, between := f"{destination}/between.pt")
        save_file(torch.load(between, mmap=True), f"{destination}/model.safetensors")
        os.unlink(between)  # never synced
        sync_all(destination)

    return run


if __name__ == "__main__":
    job = globals()[sys.argv[1]](*sys.argv[2:])
    start = time.perf_counter()
    job()
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(time.perf_counter() - start, int(peak) / 1024)
