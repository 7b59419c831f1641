"""Running read records: open, fetch, check, and copy into place."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from zshard.engine.buffers import Fill, Sink, in_host_memory
from zshard.engine.executor import compiled, fetching
from zshard.engine.executor.batches import FileRead, can_read, read_files
from zshard.engine.executor.chunks import OpenChunk, require_version
from zshard.engine.executor.encoding import encode_segments, encode_tiling
from zshard.engine.records import Compute, Gather, Part, Read, Record, Step
from zshard.engine.scheduler import Advance, ignore
from zshard.engine.scratch import NDArray, scratch_array
from zshard.geometry.box import Box
from zshard.spec.chunk import Tail
from zshard.spec.dtypes import carrier

# This many are opened before the first is read, so that the storage works ahead of us.
_OPEN_AT_ONCE = 16
# A thin column has a segment for each row, so a whole task's patterns could rival its data.
_PARTS_AT_ONCE = 8192


class Transfer(NamedTuple):
    """A record, and the box of a sink that it fills."""

    record: Record
    sink: Sink
    box: Box
    nbytes: int  # to report as progress


def run_reads(transfers: Iterable[Transfer], advance: Advance) -> None:
    for some in _in_bounded_memory(transfers):
        _run(some, advance)


def _in_bounded_memory(transfers: Iterable[Transfer]) -> Iterator[list[Transfer]]:
    some: list[Transfer] = []
    parts = 0
    for transfer in transfers:
        some.append(transfer)
        parts += _parts_of(transfer.record)
        if parts >= _PARTS_AT_ONCE:
            yield some
            some, parts = [], 0
    yield some


def _parts_of(record: Record) -> int:
    """How many segments and tiles its patterns list."""
    if isinstance(record, Compute):
        return sum(map(_parts_of, record.inputs))
    if isinstance(record, Gather):
        return sum(_parts_of(part.record) for part in record.parts)
    return sum([len(step.segments) + len(step.tiles) for step in record.pattern.steps])


def _run(transfers: list[Transfer], advance: Advance) -> None:
    batch: list[FileRead] = []
    others: list[Transfer] = []
    for transfer in transfers:
        record, sink, box, nbytes = transfer
        if (
            isinstance(record, Read)
            and can_read(record)
            and (out := in_host_memory(sink, box)) is not None
        ):
            batch.append(FileRead(record, out, nbytes))
        elif isinstance(record, Gather) and (
            reads := _file_reads(record, in_host_memory(sink, box))
        ):
            batch += reads
        else:
            others.append(transfer)
    # The kernel stops at anything amiss. The steps below then name the damage, or cope with it.
    for record, out, nbytes in batch[read_files(batch, advance) :] if batch else ():
        with ExitStack() as stack:
            _read_in_steps(record, OpenChunk(record.name, record.extent, stack), out)
        advance(nbytes)
    for first in range(0, len(others), _OPEN_AT_ONCE):
        group = others[first : first + _OPEN_AT_ONCE]
        with ExitStack() as stack:
            fills = [_open(transfer.record, stack) for transfer in group]
            for transfer, fill in zip(group, fills, strict=True):
                transfer.sink.fill(transfer.box, fill)
                advance(transfer.nbytes)


def _file_reads(record: Record, out: NDArray | None) -> list[FileRead] | None:
    """A record as reads for the kernel, if it can put all of the elements in place."""
    if out is None or isinstance(record, Compute):
        return None
    if isinstance(record, Read):
        return [FileRead(record, out, out.nbytes)] if can_read(record) else None
    found = []
    for part in record.parts:
        place, shaped = _place_of(part, out)
        reads = _file_reads(part.record, shaped if np.may_share_memory(place, shaped) else None)
        if reads is None:
            return None
        found += reads
    return found


def _place_of(part: Part, out: NDArray) -> tuple[NDArray, NDArray]:
    """Where a part goes, and that in its record's shape, which some strides make a copy."""
    place = out[part.box.slices]
    place = place if part.axes is None else place.transpose(part.axes)
    return place, place.reshape(part.record.shape)


def check(record: Record) -> None:
    """Run a record only for the errors that it raises."""
    with ExitStack() as stack:
        _open(record, stack)(_nowhere(record))


def _nowhere(record: Record) -> NDArray:
    return scratch_array("check", record.shape, carrier(record.itemsize))


def _open(record: Record, stack: ExitStack, label: str = "input") -> Fill:
    if isinstance(record, Compute):
        # Each input, at any depth, is labelled with a working buffer of its own.
        labels = [f"{label} {number}" for number in range(len(record.inputs))]
        fills = {
            own: _open(each, stack, own) for each, own in zip(record.inputs, labels, strict=True)
        }
        return partial(_compute, record, fills)
    if isinstance(record, Gather):
        if len(record.parts) > 1:  # there may be thousands, so they are opened as they are read
            return partial(_gather, record.parts, label)
        (part,) = record.parts
        return partial(_fill_part, part, _open(part.record, stack, label))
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


def _gather(parts: tuple[Part, ...], label: str, out: NDArray) -> None:
    for first in range(0, len(parts), _OPEN_AT_ONCE):
        group = parts[first : first + _OPEN_AT_ONCE]
        with ExitStack() as stack:
            fills = [_open(part.record, stack, label) for part in group]
            for part, fill in zip(group, fills, strict=True):
                _fill_part(part, fill, out)


def _fill_part(part: Part, fill: Fill, out: NDArray) -> None:
    place, shaped = _place_of(part, out)
    fill(shaped)
    if not np.may_share_memory(place, shaped):
        place[...] = shaped.reshape(place.shape)


def _read(record: Read, chunk: OpenChunk, out: NDArray) -> None:
    if not _read_in_kernel(record, out):
        _read_in_steps(record, chunk, out)


def _read_in_kernel(record: Read, out: NDArray) -> bool:
    return can_read(record) and read_files([FileRead(record, out, 0)], ignore) == 1


def _read_in_steps(record: Read, chunk: OpenChunk, out: NDArray) -> None:
    with chunk.blame:
        likely_offset = None if record.compressed else record.pattern.footer_offset
        tail = record.footer and chunk.tail(record.footer, likely_offset)
        for step in record.pattern.steps:
            buffer = _fetch(record, chunk, tail, step)
            if not _untile_in_kernel(record, tail, step, buffer, out):
                _check(record, tail, step, buffer)
                _untile(step, buffer, out)
        if record.extent.version is not None:
            require_version(chunk.blob, record.extent.version)


def check_against(record: Read, chunk: OpenChunk, tail: Tail) -> None:
    """Fetch a record's bytes only to check them."""
    if not _read_in_kernel(record, _nowhere(record)):
        for step in record.pattern.steps:
            _check(record, tail, step, _fetch(record, chunk, tail, step))


def _fetch(record: Read, chunk: OpenChunk, tail: Tail | None, step: Step) -> memoryview:
    """A step's bytes, which are valid until the next are fetched."""
    if record.footer is None or tail is None:
        return fetching.fetch_bare(chunk.blob, step.fetches, step.size)
    fetch = fetching.fetch_compressed if record.compressed else fetching.fetch_plain
    return fetch(chunk.blob, record.footer.tiling, tail, step)


def _check(record: Read, tail: Tail | None, step: Step, buffer: memoryview) -> None:
    # Compressed tiles have been checked already, since they had to be before they were unpacked.
    if record.footer is not None and tail is not None and not record.compressed:
        fetching.check_plain(record.footer.tiling, tail, step, buffer)


def _untile(step: Step, buffer: memoryview, out: NDArray) -> None:
    for segment in step.segments:
        start, box = segment.at + segment.skip, segment.target
        data = np.ndarray(segment.shape, out.dtype, buffer, start, segment.strides)
        target = out if box.size == out.shape else out[box.slices]
        # Splitting the last dim in two never needs a copy.
        target.reshape(segment.shape)[...] = data


def _untile_in_kernel(
    record: Read, tail: Tail | None, step: Step, buffer: memoryview, out: NDArray
) -> bool:
    """`_check` and `_untile` in one pass. False if that was not possible, or found damage."""
    if not compiled.is_built or record.compressed:
        return False
    tiling = record.footer and encode_tiling(record.footer.tiling)
    sums = cast(memoryview, tail.sums).cast("B") if tail else b""
    return compiled.kernel.untile_step(tiling, encode_segments(step.segments), sums, buffer, out)
