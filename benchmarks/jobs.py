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
from benchmarks.measure import RANKS, Result, in_turn, medians, over_past, speeds, wake_free_memory
from benchmarks.workloads import Workload
from tests.ranks import run_ranks


def _save(rank, folder, name):
    rows = Workload(name, 0, filled=True)
    zshard.save_sharded(f"{folder}/zshard", rows.state)
    dcp.save(rows.state, checkpoint_id=f"{folder}/dcp")


def _copy_as_plain_zarr(folder):
    """The layout that zarr-python reads fastest: no tiles, checksums or compression."""
    zshard.register_zarr_dtypes()
    group = zarr.open_group(f"{folder}/zarr", mode="w")
    for name, w in zshard.open(f"{folder}/zshard").items():
        group.create_array(name, data=w[...], chunks=tuple(map(max, w.chunks)), compressors=None)


def _time(folder, peaks, job, source, *package):
    source, out = f"{folder}/{source}", f"{folder}/out"
    os.sync()
    warm(source)
    wake_free_memory()
    command = [sys.executable, "-m", "benchmarks.job_runners", job, source, out, *package]
    elapsed, peak = map(float, subprocess.check_output(command).split())
    assert peaks or zshard.diff(f"{folder}/zshard", out).equal
    shutil.rmtree(out)
    peaks.append(peak)
    return elapsed


def run(folder, options):
    name = options.workloads[-1]  # wide, unless others are chosen
    run_ranks(RANKS, _save, folder, name)
    _copy_as_plain_zarr(folder)
    for job, peer, peer_job in (
        ("reshard", "Dask rechunk", ("rechunk", "zarr")),
        ("export", "DCP and save_file", ("convert", "dcp")),
    ):
        ours = {version.label: (job, "zshard", version.folder) for version in options.versions}
        jobs, counts = ours | {peer: peer_job}, options.rounds_for(ours, [peer], 3)
        peaks = {key: [] for key in counts}
        times = in_turn(
            {key: partial(_time, folder, peaks[key], *jobs[key]) for key in counts}, counts
        )
        yield medians(what := f"{name}: {job}", times)
        yield from speeds(what, times, {peer: 2})
        yield from over_past(what, times, options.past)
        mib = {key: statistics.median(each) for key, each in peaks.items()}
        judged = job == "export" and peer in mib
        goal = ("a quarter of the peer's", mib["zshard"] <= mib[peer] / 4) if judged else ()
        figures = ", ".join(f"{key} {peak:.0f} MiB" for key, peak in mib.items())
        yield Result(f"{what}, peak memory", figures, *goal)
