"""Writing those chunks that an earlier attempt at the same job did not leave whole and sound."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from functools import partial

from zshard.engine.executor.chunks import blaming
from zshard.engine.executor.writes import run_writes
from zshard.engine.scheduler import Advance, Work, batched
from zshard.errors import CorruptCheckpointError
from zshard.formats.native.array import footer_of
from zshard.formats.native.parts import Chunk, check_chunks
from zshard.formats.native.writer import ChunkWrite, Destination, Packed, placed
from zshard.spec import keys, limits
from zshard.spec.chunk import NO_TILE, Damage, decode_tail
from zshard.spec.table import PackEntry
from zshard.storage.store import Section


def remaining_work(
    destination: Destination,
    chunks: Iterable[ChunkWrite],
    task_bytes: int,
    leftovers: Mapping[str, int],
) -> list[Work[list[Packed]]]:
    """Packs are numbered in order, so that every attempt puts the same chunks in each."""
    work = []
    for number, batch in enumerate(batched(chunks, lambda chunk: chunk.nbytes, task_bytes)):
        if destination.packed:
            size = leftovers.get(keys.pack_key(destination.save_id, number))
            call = partial(_write_pack, destination, batch, number, size)
        else:
            files = (chunk.entry.files(chunk.position) for chunk in batch)
            found = [bool(leftovers) and all(key in leftovers for key in own) for own in files]
            call = partial(_write_files, destination, batch, found)
        work.append(Work(call, sum(chunk.nbytes for chunk in batch)))
    return work


def _write_files(
    destination: Destination, chunks: list[ChunkWrite], found: list[bool], advance: Advance
) -> list[Packed]:
    store, objects = destination.store, []
    for chunk, is_there in zip(chunks, found, strict=True):
        own, *metadata = destination.objects(chunk)
        if is_there and _is_sound(destination, chunk, advance):
            advance(chunk.nbytes)
            objects += [m for m in metadata if [store.get(m.key, limits.DOCUMENT_BYTES)] != m.parts]
        else:
            objects += [own, *metadata]
    if objects:
        run_writes(store, objects, advance, may_repeat=destination.may_repeat)
    return []


def _is_sound(destination: Destination, chunk: ChunkWrite, advance: Advance) -> bool:
    with suppress(CorruptCheckpointError):
        stored = Chunk(chunk.entry, chunk.position)
        check_chunks(destination.save_id, [stored], destination.store, advance)
        return True
    return False


def _write_pack(
    destination: Destination,
    chunks: list[ChunkWrite],
    pack: int,
    size: int | None,
    advance: Advance,
) -> list[Packed]:
    if size:
        with suppress(CorruptCheckpointError):
            sizes = _checked_sizes(destination, chunks, pack, size, advance)
            advance(sum(chunk.nbytes for chunk in chunks))
            return placed(chunks, pack, sizes)
    # Even with no cluster, an earlier attempt that stalled may wake and write the same pack.
    return destination.write_pack(chunks, pack, advance, may_repeat=True)


def _checked_sizes(
    destination: Destination, chunks: list[ChunkWrite], pack: int, end: int, advance: Advance
) -> list[int]:
    """The chunks' sizes in a pack that has no table yet. Each one's tail says where it starts."""
    store, save_id, sizes = destination.store, destination.save_id, []
    key = keys.pack_key(save_id, pack)
    with blaming("a pack", store, key), closing(store.open(key)) as blob:
        for entry, position, _ in reversed(chunks):
            tiling, identity, _ = footer_of(entry, position, save_id, packed=True)
            tail = decode_tail(tiling, identity, Section(blob, 0, end).tail(tiling.tail_bytes))
            tiles = zip(tail.offsets, tail.sizes, strict=True)
            size = max(at + length for at, length in tiles if at != NO_TILE) + tiling.tail_bytes
            if (end := end - size) < 0:
                raise Damage("it is cut short")
            chunk = Chunk(entry, position, PackEntry(pack, end, size))
            check_chunks(save_id, [chunk], store, advance)
            sizes.append(size)
        if end:
            raise Damage("it has bytes before its first chunk")
    return sizes[::-1]
