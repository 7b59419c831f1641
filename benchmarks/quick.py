"""The default section: each target once, in under ten minutes."""

from benchmarks import bytes_read, due, incremental, lost_time, round_trips, stats
from benchmarks.measure import on_ranks
from benchmarks.peers import PEERS

MEASUREMENTS = [
    *round_trips.MEASUREMENTS,
    *lost_time.MEASUREMENTS,
    "collective",
    *incremental.MEASUREMENTS,
    "due",
    "stats",
]
_PEERS = {name: PEERS[name] for name in ("DCP", "safetensors", "floor")}
_ROUNDS, _PEER_ROUNDS, _ASYNC_ROUNDS = 7, 3, 5
# For each workload. A slow disk gets fewer rounds, so that the whole run stays within its time.
_SECONDS, _ASYNC_SECONDS = 90, 60


def run(folder, options):
    chosen, is_timed = set(options.measurements), not options.rounds
    if chosen & round_trips.MEASUREMENTS.keys():
        plan = round_trips.MEASUREMENTS, _PEERS, [_ROUNDS, _PEER_ROUNDS], is_timed and _SECONDS
        yield from on_ranks(round_trips.compare, folder, options.workloads, options, *plan)
    if chosen & lost_time.MEASUREMENTS.keys():
        plan = _ASYNC_ROUNDS, is_timed and _ASYNC_SECONDS
        yield from on_ranks(lost_time.compare, folder, options.workloads, options, *plan, ranks=1)
    if "collective" in chosen:
        yield from bytes_read.collective(folder, options)
    yield from incremental.run(folder, options)
    if "due" in chosen:
        yield from due.run(folder, options)
    if "stats" in chosen:
        yield from stats.run(folder, options)
