"""Handing whole batches of records to the kernel, which opens the files itself."""

from __future__ import annotations

import errno
import os
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from zshard.engine.buffers import in_host_memory
from zshard.engine.executor import compiled
from zshard.engine.executor.encoding import encode_pattern, encode_tiling
from zshard.engine.pages import PAGE
from zshard.engine.records import ObjectWrite, Read, Write
from zshard.engine.scheduler import Advance
from zshard.engine.scratch import WINDOW, NDArray, scratch
from zshard.geometry.box import Box
from zshard.spec.chunk import CHECKSUM
from zshard.storage.failures import failure
from zshard.storage.store import Store, folders_of

# Half of the kernel's limit, since a damaged table may make a chunk shorter than its tiles.
_LARGEST_OFFSET = 1 << 61
# The kernel fetches a tail for each batch. A larger one is worth caching, which Python does.
_LARGEST_TAIL = 64 << 10
_LARGEST_ELEMENT = WINDOW // 8
_MISSING = (errno.ENOENT, errno.ENOTDIR)


class FileRead(NamedTuple):
    record: Read
    out: NDArray
    nbytes: int  # to report as progress


def can_read(record: Read) -> bool:
    store, _, offset, size, _ = record.extent
    return (
        compiled.is_built
        and store.is_folder
        and not record.compressed
        and offset + (size or 0) < _LARGEST_OFFSET
        and (record.footer is None or record.footer.tiling.tail_bytes <= _LARGEST_TAIL)
    )


def read_files(reads: Sequence[FileRead], advance: Advance) -> int:
    """Run reads until one finds a file missing, damaged or oddly laid out. Returns how many ran."""
    patterns, batch, largest = {}, [], 0
    for (_, (store, key, offset, size, version), pattern, footer, _), out, nbytes in reads:
        if id(pattern) not in patterns:
            patterns[id(pattern)] = encode_pattern(pattern, footer and footer.tiling)
            largest = max(largest, *(step.size for step in pattern.steps))
        identity, footer_path = b"", None
        if footer is not None:
            identity = footer.identity.pack(footer.tiling.block)
            footer_path = None if footer.key is None else _path(store, footer.key)
        batch.append(
            (
                _path(store, key),
                offset,
                _LARGEST_OFFSET if size is None else size,
                None if version is None else version.encode(),
                patterns[id(pattern)],
                identity,
                footer_path,
                out,
                nbytes,
            )
        )
    done, code = compiled.kernel.read_files(tuple(batch), scratch("read", largest + PAGE), advance)
    if code and code not in _MISSING:
        raise _failure("read", batch[done][0], code)
    return done


def write_files(
    store: Store, objects: Sequence[ObjectWrite], advance: Advance
) -> list[list[int]] | None:
    """Like `run_writes`. None, with nothing done, unless it is all uncompressed host memory."""
    if not (compiled.is_built and store.is_folder):
        return None
    batch: list[tuple[bytes | None, NDArray | bytes, bytes | None, bytes, bytes | None]] = []
    sizes: list[list[int]] = []
    for key, parts, _ in objects:
        sizes.append([])
        for part in parts:
            path = None if sizes[-1] else _path(store, key)
            if isinstance(part, bytes):
                batch.append((path, part, None, b"", None))
                sizes[-1].append(len(part))
                continue
            if (source := _plain_source(part)) is None:
                return None
            tiling, identity, footer_key = part.footer
            footer = identity.pack(tiling.block), _path(store, footer_key) if footer_key else None
            batch.append((path, source, encode_tiling(tiling), *footer))
            tiles = prod(tiling.stored) * (tiling.tile_bytes + CHECKSUM.size)
            sizes[-1].append(tiles + (0 if footer_key else tiling.tail_bytes))
    folders = sorted({"", *(folder for each in objects for folder in folders_of(each.key))})
    paths = tuple(_path(store, folder) for folder in folders)
    buffer = scratch("write", WINDOW)[:WINDOW]
    code, culprit = compiled.kernel.write_files(paths, tuple(batch), buffer, advance)
    if code:
        raise _failure("write", culprit, code)
    return sizes


def _plain_source(record: Write) -> NDArray | None:
    pattern = record.pattern
    if pattern.compression or pattern.tiling.itemsize > _LARGEST_ELEMENT:
        return None
    return in_host_memory(record.source, Box(record.origin, pattern.shape))


def _path(store: Store, key: str) -> bytes:
    return os.fsencode(f"{store.url}/{key}")


def _failure(doing: str, path: bytes, code: int) -> Exception:
    return failure(doing, os.fsdecode(path), OSError(code, os.strerror(code)))
