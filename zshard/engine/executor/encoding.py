"""Patterns as 64-bit words, in the layouts that kernel/kernel.h declares."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from math import prod

from zshard.engine.records import ReadPattern, Segment
from zshard.geometry.box import Shape
from zshard.spec.chunk import Tiling


def _words(values: Iterable[int]) -> bytes:
    return array("q", values).tobytes()


@lru_cache(maxsize=1024)
def encode_tiling(tiling: Tiling, counts: Shape | None = None) -> bytes:
    """With `counts`, the tiling of a band of that many tiles."""
    counts = tiling.counts if counts is None else counts
    head = prod(counts), tiling.tile_bytes, tiling.block, tiling.blocks, tiling.indexed
    return _words(chain(head, *zip(tiling.tile, counts, strict=True)))


def encode_segments(segments: Iterable[Segment]) -> bytes:
    words: list[int] = []
    for tiles, start, stop, at, spacing, skip, shape, strides, target in segments:
        words += tiles.start, len(tiles), start, stop, at, spacing, skip
        if len(tiles) > 1:  # the kernel adds the dim that runs across the tiles
            shape, strides = (*shape[:-2], shape[-1]), (*strides[:-2], strides[-1])
        for offset, size, stride in zip(target.offset, shape, strides, strict=True):
            words += offset, size, stride if size > 1 else 0  # a file may give any unused stride
    return _words(words)


def encode_pattern(
    pattern: ReadPattern, tiling: Tiling | None
) -> tuple[bytes | None, bytes, bytes, int]:
    return (
        tiling and encode_tiling(tiling),
        encode_segments(segment for step in pattern.steps for segment in step.segments),
        _words(chain.from_iterable(pattern.ranges_with_footer or pattern.ranges)),
        pattern.footer_offset or 0,
    )
