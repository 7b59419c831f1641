"""reshard and export, against the usual ways to do each, with fsync on both sides."""

import os
import shutil
import statistics
import subprocess
import sys
from functools import partial

import torch.distributed.checkpoint as dcp
import zarr
from torch.distributed.device_mesh import init_device_mesh

import zshard
from benchmarks.measure import Result, in_turn, speedup
from benchmarks.workloads import Workload
from tests.ranks import run_ranks


def _save(rank, folder):
    rows = Workload("wide", init_device_mesh("cpu", (2,)), 0, filled=True)
    zshard.save_sharded(f"{folder}/zshard", rows.state)
    dcp.save(rows.state, checkpoint_id=f"{folder}/dcp")


def _copy_as_plain_zarr(folder):
    """The layout that zarr-python reads fastest: no tiles, checksums or compression."""
    zshard.register_zarr_dtypes()
    group = zarr.open_group(f"{folder}/zarr", mode="w")
    for name, w in zshard.open(f"{folder}/zshard").items():
        group.create_array(name, data=w[...], chunks=tuple(map(max, w.chunks)), compressors=None)


def run(folder):
    run_ranks(2, _save, folder)
    _copy_as_plain_zarr(folder)
    peaks = {}

    def timed(job, source):
        os.sync()
        command = [
            sys.executable,
            "-m",
            "benchmarks.job_runners",
            job,
            f"{folder}/{source}",
            out := f"{folder}/out",
        ]
        elapsed, peak = map(
            float, subprocess.check_output(command, stderr=subprocess.DEVNULL).split()
        )
        assert job in peaks or zshard.diff(f"{folder}/zshard", out).equal
        shutil.rmtree(out)
        peaks.setdefault(job, []).append(peak)
        return elapsed

    for ours, peer, job, source in (
        ("reshard", "Dask rechunk", "rechunk", "zarr"),
        ("export", "DCP and save_file", "convert", "dcp"),
    ):
        times = in_turn(
            {"zshard": partial(timed, ours, "zshard"), peer: partial(timed, job, source)}
        )
        yield speedup(f"wide: {ours}", times, peer, 2)
        mine, theirs = statistics.median(peaks[ours]), statistics.median(peaks[job])
        goal = ("a quarter of the peer's", mine <= theirs / 4) if ours == "export" else ()
        yield Result(
            f"wide: {ours}, peak memory", f"zshard {mine:.0f} MiB, {peer} {theirs:.0f} MiB", *goal
        )
