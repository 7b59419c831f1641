"""Saves and loads on 2 ranks. In its turn, a contender saves and then loads what it saved."""

import gc
from functools import partial
from statistics import median

from benchmarks.measure import (
    MOST_OVER_PAST,
    NOISY_ROUNDS,
    ROUNDS,
    in_turn,
    medians,
    on_ranks,
    over_past,
    speeds,
)
from benchmarks.peers import DCP_SETTINGS, LAYOUTS, PEERS, zshards
from benchmarks.timings import time_cached_load, time_cold_load, time_save
from benchmarks.workloads import Workload

LOADS = {
    "cached": "cached load, same sharding",
    "columns": "cached load, rows to columns",
    "cold": "cold load",
}
SAVES = {"save": "durable save", "cpu": "durable save, CPU time"}
MEASUREMENTS = LOADS | SAVES
_PACKED = "zshard, packed"
# The least speed over each peer's, where there is a target.
_TARGETS = {
    "cached": {"zshard": {"safetensors": 0.9, "DCP": None}, _PACKED: {"safetensors": 0.9}},
    "columns": {"zshard": {"DCP": 7, "TensorStore": None}, _PACKED: {"DCP": 7}},
    "cold": {"zshard": {"DCP": None, "floor": None}, _PACKED: {"floor": 0.85}},
    "save": {"zshard": {"DCP": 1}, _PACKED: {"floor": 0.9}},
    "cpu": {},
}
_MOST_OVER_PAST = {("save", "packed"): 1, ("cpu", "packed"): 0.5}


def _turn(peer, path, rows, cached):
    """The cold load checks the save, and brings its files into the page cache for the others."""
    times = time_save(peer, path, rows) | {"cold": time_cold_load(peer, path, rows)}
    return times | {key: time_cached_load(peer, path, into) for key, into in cached.items()}


def compare(folder, name, options, measurements, peers, usual_rounds, seconds=None):
    if not (chosen := [key for key in measurements if key in options.measurements]):
        return
    path, rows = f"{folder}/saved", Workload(name, 0, filled=True)
    cached = {"cached": rows} if "cached" in chosen else {}
    if "columns" in chosen:
        cached["columns"] = Workload(rows.name, 1)
    ours = zshards(options.versions)
    turns = {key: partial(_turn, peer, path, rows, cached) for key, peer in (ours | peers).items()}
    gc.freeze()  # or the collection before each timing would scan all of torch
    rounds = in_turn(turns, options.rounds_for(ours, peers, *usual_rounds), seconds)
    for measurement in chosen:
        times = {key: [turn[measurement] for turn in each] for key, each in rounds.items()}
        if settings := [times.pop(key) for key in DCP_SETTINGS if key in times]:
            times["DCP"] = min(times["DCP"], *settings, key=median)
        yield medians(what := f"{rows.name}: {MEASUREMENTS[measurement]}", times)
        for contender, targets in _TARGETS[measurement].items():
            yield from speeds(what, times, targets, ours=contender)
        for layout, suffix in LAYOUTS.items():
            most = _MOST_OVER_PAST.get((measurement, layout), MOST_OVER_PAST)
            yield from over_past(what, times, options.past, suffix, most)


def loads(folder, options):
    return on_ranks(compare, folder, options.workloads, options, LOADS, PEERS, [ROUNDS])


def saves(folder, options):
    plan = SAVES, PEERS | DCP_SETTINGS, [NOISY_ROUNDS]
    return on_ranks(compare, folder, options.workloads, options, *plan)
