"""Placements, in torch's remote-device forms: which worker holds a rank, and on what device."""

import re
from typing import NamedTuple

from zshard.errors import ShardingError, listing

_DEVICE = re.compile(r"(cpu|cuda|xpu|mps|hpu|npu|mtia|xla)(:\d+)?")
_FORMS = "'trainer0', 'trainer0/cuda:0' or 'rank:0/cuda:0'"


class Placement(NamedTuple):
    worker: str
    device: str | None


def parse_placement(text: str, workers: list[str]) -> Placement:
    """`workers` are the cluster's names, in name order."""
    worker, slash, device = text.partition("/")
    by_rank = re.fullmatch(r"rank:(\d+)", worker)
    if slash and _DEVICE.fullmatch(device) and by_rank:
        if int(by_rank[1]) >= len(workers):
            raise ShardingError(
                f"placement {text!r} counts past the cluster's {len(workers)} workers"
            )
        return Placement(workers[int(by_rank[1])], device)
    if (
        not worker
        or (slash and not _DEVICE.fullmatch(device))
        or by_rank
        or _DEVICE.fullmatch(text)
    ):
        raise ShardingError(f"placement {text!r} is not of the form {_FORMS}")
    if worker not in workers:
        raise ShardingError(
            f"placement {text!r} names no worker of the cluster, which has {listing(workers)}; "
            f"use the form {_FORMS}"
        )
    return Placement(worker, device or None)
