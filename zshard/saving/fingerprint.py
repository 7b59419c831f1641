"""Checksums of a tensor's local shards, which tell whether two copies of it are equal."""

from __future__ import annotations

from typing import NamedTuple

from fastcrc import crc64

from zshard.engine.buffers import as_bytes
from zshard.engine.scratch import WINDOW
from zshard.geometry.box import Box, Shape
from zshard.handlers.shards import BufferPiece, LocalShards
from zshard.spec.dtypes import DType


class BoxChecksum(NamedTuple):
    offset: Shape  # in the global tensor
    checksum: str


Fingerprint = tuple[BoxChecksum, ...]


def fingerprint(shards: LocalShards) -> Fingerprint:
    """A lazy tensor is not read for this: its token stands for its contents."""
    if shards.lazy is not None:
        return (BoxChecksum((0,) * len(shards.shape), shards.lazy.token),)
    return tuple(_checksum(piece, shards.dtype) for piece in shards.pieces)


def _checksum(piece: BufferPiece, dtype: DType | None) -> BoxChecksum:
    """Always taken on the host, so that it does not depend on where the tensor is."""
    assert dtype is not None
    checksum = 0
    for window in Box(piece.start, piece.box.size).split(WINDOW // dtype.itemsize):
        checksum = crc64.xz(as_bytes(piece.buffer.fetch(window)), checksum)
    return BoxChecksum(piece.box.offset, f"{checksum:x}")
