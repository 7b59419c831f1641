"""All the time that a loop of small torch calls loses to one background save.

One rank saves, so that there is a core to spare. The unit is a bare copy of the state, which is
the least that a snapshot can cost.
"""

import gc
import time
from functools import partial
from statistics import median

import numpy as np
import torch

from benchmarks.measure import Result, in_turn, medians, over_past, ratio, wake_free_memory
from benchmarks.peers import LAYOUTS, dcp_at_its_best, zshard_peer
from benchmarks.timings import remove, time_load
from benchmarks.versions import TODAY
from benchmarks.workloads import Workload, memory_of

MEASUREMENTS = {"blocked": "async save, time blocked", "lost": "async save, time lost by a loop"}
_MOST_COPIES = 2
_DCP, _COPY = "DCP's writer process", "bare copy"
_IDLE_SECONDS = 0.5


def _loop_until(is_done):
    """The number of steps, each of which is a few torch calls that take microseconds."""
    weights, steps = torch.ones(16, 16), 0
    while not (steps and is_done()):
        for _ in range(20):
            torch.tanh(weights @ weights)
        steps += 1
    return steps


def _idle_step():
    start = time.perf_counter()
    steps = _loop_until(lambda: time.perf_counter() > start + _IDLE_SECONDS)
    return (time.perf_counter() - start) / steps


def _save(peer, path, rows):
    """The loop's own speed drifts, so it is measured just before and just after the save."""
    remove(path)
    wake_free_memory(rows.nbytes * 5 // 4)
    before, start = _idle_step(), time.perf_counter()
    future = peer.start_save(path, rows)
    blocked = time.perf_counter() - start
    steps = _loop_until(future.done)
    elapsed = time.perf_counter() - start
    future.result()
    return {"blocked": blocked, "lost": elapsed - steps * (before + _idle_step()) / 2}


def _copy(pairs):
    start = time.perf_counter()
    for target, source in pairs:
        np.copyto(target, source)
    return dict.fromkeys(MEASUREMENTS, time.perf_counter() - start)


def _in_copies(what, times):
    copies = {key: ratio(each, times[_COPY]) for key, each in times.items() if key != _COPY}
    for key, (count, text) in copies.items():
        goal = ()
        if key in (TODAY.label + suffix for suffix in LAYOUTS.values()):
            goal = f"at most {_MOST_COPIES}×", count <= _MOST_COPIES
            if _DCP in copies:
                beats_dcp = median(times[key]) < median(times[_DCP])
                goal = f"{goal[0]}, and less than {_DCP}", goal[1] and beats_dcp
        yield Result(f"{what}, with {key}, over a {_COPY}", text, *goal)


def compare(folder, name, options, rounds, seconds=None):
    began = time.perf_counter()
    path, rows = f"{folder}/saved", Workload(name, 0, filled=True)
    ours = {TODAY.label + suffix: zshard_peer(TODAY, layout) for layout, suffix in LAYOUTS.items()}
    if options.past:
        ours[options.past.label] = zshard_peer(options.past)
    counts = options.rounds_for([*ours, _COPY], [_DCP], rounds)
    sources = [np.asarray(memory_of(local)) for local in rows.locals.values()]
    turns = {_COPY: partial(_copy, [(source.copy(), source) for source in sources])}
    with dcp_at_its_best() as dcp:
        for key, peer in (ours | {_DCP: dcp}).items():
            if key in counts:  # the first save makes its buffers, so it is checked but not reported
                remove(path)
                peer.start_save(path, rows).result()
                time_load(rows, partial(peer.load, path, rows))
                turns[key] = partial(_save, peer, path, rows)
        gc.freeze()
        results = in_turn(turns, counts, seconds and seconds - (time.perf_counter() - began))
    for measurement in (key for key in MEASUREMENTS if key in options.measurements):
        times = {key: [turn[measurement] for turn in each] for key, each in results.items()}
        yield medians(what := f"{name}: {MEASUREMENTS[measurement]}", times)
        if measurement == "lost":
            yield from _in_copies(what, times)
        else:
            yield from over_past(what, times, options.past)
