"""Running read records: open, fetch, check, and copy into place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np

from zshard.engine.buffers import Fill, Sink
from zshard.engine.executor import fetching
from zshard.engine.executor.chunks import OpenChunk, require_version
from zshard.engine.records import Compute, Read, Step
from zshard.engine.scheduler import Advance
from zshard.engine.scratch import NDArray, scratch_array
from zshard.geometry.box import Box
from zshard.spec.chunk import Tail
from zshard.spec.dtypes import carrier

# This many are opened before the first is read, so that the storage works ahead of us.
_OPEN_AT_ONCE = 16


class Transfer(NamedTuple):
    """A record, and the box of a sink that it fills."""

    record: Read | Compute
    sink: Sink
    box: Box
    nbytes: int  # to report as progress


def run_reads(transfers: Sequence[Transfer], advance: Advance) -> None:
    for first in range(0, len(transfers), _OPEN_AT_ONCE):
        group = transfers[first : first + _OPEN_AT_ONCE]
        with ExitStack() as stack:
            fills = [_open(transfer.record, stack) for transfer in group]
            for transfer, fill in zip(group, fills, strict=True):
                transfer.sink.fill(transfer.box, fill)
                advance(transfer.nbytes)


def check(record: Read | Compute) -> None:
    """Run a record only for the errors that it raises."""
    with ExitStack() as stack:
        _open(record, stack)(scratch_array("check", record.shape, carrier(record.itemsize)))


def _open(record: Read | Compute, stack: ExitStack, label: str = "input") -> Fill:
    if isinstance(record, Compute):
        # Each input, at any depth, is labelled with a working buffer of its own.
        labels = [f"{label} {number}" for number in range(len(record.inputs))]
        fills = {
            own: _open(each, stack, own) for each, own in zip(record.inputs, labels, strict=True)
        }
        return partial(_compute, record, fills)
    chunk = OpenChunk(record.name, record.extent, stack)
    if not record.compressed:  # or only the index knows where the tiles are
        pattern, footer = record.pattern, record.footer
        needs_footer = footer and footer.key is None and chunk.cached_tail(footer) is None
        chunk.blob.expect((needs_footer and pattern.ranges_with_footer) or pattern.ranges)
    return partial(_read, record, chunk)


def _compute(record: Compute, fills: dict[str, Fill], out: NDArray) -> None:
    inputs = []
    for each, (label, fill) in zip(record.inputs, fills.items(), strict=True):
        fill(data := scratch_array(label, each.shape, carrier(each.itemsize)))
        inputs.append(data)
    record.function(*inputs, out)


def _read(record: Read, chunk: OpenChunk, out: NDArray) -> None:
    with chunk.blame:
        likely_offset = None if record.compressed else record.pattern.footer_offset
        tail = record.footer and chunk.tail(record.footer, likely_offset)
        for step, buffer in checked_steps(record, chunk, tail):
            for segment in step.segments:
                start, box = segment.at + segment.skip, segment.target
                data = np.ndarray(segment.shape, out.dtype, buffer, start, segment.strides)
                target = out if box.size == out.shape else out[box.slices]
                # Splitting the last dim in two never needs a copy.
                target.reshape(segment.shape)[...] = data
        if record.extent.version is not None:
            require_version(chunk.blob, record.extent.version)


def checked_steps(
    record: Read, chunk: OpenChunk, tail: Tail | None
) -> Iterator[tuple[Step, memoryview]]:
    """Each step with its bytes, which are valid until the next is asked for."""
    for step in record.pattern.steps:
        if record.footer is None or tail is None:
            yield step, fetching.fetch_bare(chunk.blob, step.fetches, step.size)
        elif record.compressed:
            yield step, fetching.fetch_compressed(chunk.blob, record.footer.tiling, tail, step)
        else:
            yield step, fetching.fetch_plain(chunk.blob, record.footer.tiling, tail, step)
