"""reshard and export, against the usual ways to do each, with fsync on both sides."""

import os
import shutil
import statistics
import subprocess
import sys
from functools import partial

import torch.distributed.checkpoint as dcp
import zarr

import zshard
from benchmarks.files import warm
from benchmarks.measure import RANKS, Result, in_turn, medians, speeds, wake_free_memory
from benchmarks.workloads import Workload
from tests.ranks import run_ranks


def _save(rank, folder):
    rows = Workload("wide", 0, filled=True)
    zshard.save_sharded(f"{folder}/zshard", rows.state)
    dcp.save(rows.state, checkpoint_id=f"{folder}/dcp")


def _copy_as_plain_zarr(folder):
    """The layout that zarr-python reads fastest: no tiles, checksums or compression."""
    zshard.register_zarr_dtypes()
    group = zarr.open_group(f"{folder}/zarr", mode="w")
    for name, w in zshard.open(f"{folder}/zshard").items():
        group.create_array(name, data=w[...], chunks=tuple(map(max, w.chunks)), compressors=None)


def run(folder):
    run_ranks(RANKS, _save, folder)
    _copy_as_plain_zarr(folder)
    peaks = {}

    def timed(job, source):
        source, out = f"{folder}/{source}", f"{folder}/out"
        os.sync()
        warm(source)
        wake_free_memory()
        command = [sys.executable, "-m", "benchmarks.job_runners", job, source, out]
        elapsed, peak = map(float, subprocess.check_output(command).split())
        assert job in peaks or zshard.diff(f"{folder}/zshard", out).equal
        shutil.rmtree(out)
        peaks.setdefault(job, []).append(peak)
        return elapsed

    for ours, peer, job, source in (
        ("reshard", "Dask rechunk", "rechunk", "zarr"),
        ("export", "DCP and save_file", "convert", "dcp"),
    ):
        times = in_turn(
            {"zshard": partial(timed, ours, "zshard"), peer: partial(timed, job, source)}, rounds=3
        )
        yield medians(f"wide: {ours}", times)
        yield from speeds(f"wide: {ours}", times, {peer: 2})
        mine, theirs = statistics.median(peaks[ours]), statistics.median(peaks[job])
        goal = ("a quarter of the peer's", mine <= theirs / 4) if ours == "export" else ()
        yield Result(
            f"wide: {ours}, peak memory", f"zshard {mine:.0f} MiB, {peer} {theirs:.0f} MiB", *goal
        )
