"""Saves and loads on 2 ranks. In its turn, a contender saves and then loads what it saved."""

import gc
from functools import partial
from statistics import median

from benchmarks import async_saves
from benchmarks.measure import NOISY_ROUNDS, ROUNDS, in_turn, medians, on_ranks, over_past, speeds
from benchmarks.peers import DCP_SETTINGS, LAYOUTS, PEERS, zshards
from benchmarks.timings import time_cached_load, time_cold_load, time_save
from benchmarks.workloads import Workload

LOADS = {
    "cached": "cached load, same sharding",
    "columns": "cached load, rows to columns",
    "cold": "cold load",
}
MEASUREMENTS = {**LOADS, "save": "durable save", "blocked": "async save, time blocked"}
_TARGETS = {
    "cached": {"zshard": {"DCP": 3, "TensorStore": 1.5, "floor": 1 / 1.5}},
    "columns": {"zshard": {"DCP": 5, "TensorStore": 2.5, "floor": None}},
    "cold": {"zshard": {"DCP": None, "floor": 0.85}},
    "save": {"zshard": {"DCP": 1}, "zshard, packed": {"floor": 0.9}},
}
_QUICK_PEERS = {name: PEERS[name] for name in ("DCP", "safetensors", "floor")}
_QUICK_ROUNDS, _QUICK_ASYNC_ROUNDS, _QUICK_PEER_ROUNDS = 7, 5, 3
# For each workload. A slow disk gets fewer rounds, so that the whole run stays under ten minutes.
_QUICK_SECONDS, _QUICK_ASYNC_SECONDS = 190, 35


def _turn(peer, path, rows, cached):
    """The cold load checks the save, and brings its files into the page cache for the others."""
    times = {"save": time_save(peer, path, rows), "cold": time_cold_load(peer, path, rows)}
    return times | {key: time_cached_load(peer, path, into) for key, into in cached.items()}


def _compare(path, rows, options, measurements, peers, *usual_rounds, seconds=None):
    if not (chosen := [key for key in measurements if key in options.measurements]):
        return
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
        for suffix in LAYOUTS.values():
            yield from over_past(what, times, options.past, suffix)


def _quick(folder, name, options):
    path, rows = f"{folder}/saved", Workload(name, 0, filled=True)
    usual_rounds = _QUICK_ROUNDS, _QUICK_PEER_ROUNDS
    seconds = None if options.rounds else _QUICK_SECONDS
    measurements = [*LOADS, "save"]
    yield from _compare(
        path, rows, options, measurements, _QUICK_PEERS, *usual_rounds, seconds=seconds
    )
    if "blocked" in options.measurements:
        yield from async_saves.blocked(
            path,
            rows,
            options,
            _QUICK_ASYNC_ROUNDS,
            _QUICK_PEER_ROUNDS,
            seconds=seconds and _QUICK_ASYNC_SECONDS,
        )


def _with_every_peer(folder, name, options, *plan):
    return _compare(f"{folder}/saved", Workload(name, 0, filled=True), options, *plan)


def quick(folder, options):
    return on_ranks(_quick, folder, options.workloads, options)


def loads(folder, options):
    return on_ranks(_with_every_peer, folder, options.workloads, options, LOADS, PEERS, ROUNDS)


def saves(folder, options):
    plan = ["save"], PEERS | DCP_SETTINGS, NOISY_ROUNDS
    return on_ranks(_with_every_peer, folder, options.workloads, options, *plan)
