"""Timing, memory and reporting."""

import ctypes
import gc
import re
import statistics
import time
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

ROUNDS = 5
MIB = 1 << 20


class Result(NamedTuple):
    what: str
    figures: str
    target: str = ""
    met: bool | None = None


def seconds(function):
    """The time until the slowest rank is done."""
    gc.collect()
    together = dist.barrier if dist.is_initialized() else lambda: None
    together()
    start = time.perf_counter()
    function()
    together()
    return time.perf_counter() - start


def in_turn(contenders, rounds=ROUNDS):
    """The median result of each function, called in turn so that noise falls on all alike."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            samples[name].append(function())
    return {name: statistics.median(values) for name, values in samples.items()}


def proc_field(file, field):
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/self/{file}").read_text())[1])


def extra_memory(function):
    """How far the process's resident memory rises, in MiB, while a function runs."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or memory freed earlier would hide the rise
    Path("/proc/self/clear_refs").write_text("5")
    before = proc_field("status", "VmRSS")
    function()
    return (proc_field("status", "VmHWM") - before) / 1024


def speedup(what, times, peer, target=None, ours="zshard"):
    ratio = times[peer] / times[ours]
    listed = ", ".join(f"{name} {value:.3g} s" for name, value in times.items())
    goal = (f"{target}× {peer}", ratio >= target) if target else ()
    return Result(what, f"{ratio:.2f}× ({listed})", *goal)
