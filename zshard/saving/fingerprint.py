"""Checksums of a tensor's local shards, which tell whether two copies of it are equal."""

from __future__ import annotations

from typing import NamedTuple

from zshard.geometry.box import Box, Shape
from zshard.handlers.shards import LocalShards


class BoxChecksum(NamedTuple):
    offset: Shape  # in the global tensor
    checksum: str


Fingerprint = tuple[BoxChecksum, ...]


def fingerprint(shards: LocalShards) -> Fingerprint:
    """A lazy tensor is not read for this: its token stands for its contents."""
    if shards.lazy is not None:
        return (BoxChecksum((0,) * len(shards.shape), shards.lazy.token),)
    return tuple(
        BoxChecksum(piece.box.offset, piece.buffer.fingerprint(Box(piece.start, piece.box.size)))
        for piece in shards.pieces
    )
