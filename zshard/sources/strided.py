"""Arrays stored as bare strided bytes, which is what safetensors and torch.save both hold."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from zshard.engine.array import Array, Cost, blaming
from zshard.engine.scratch import WINDOW, NDArray, scratch
from zshard.engine.segments import Span, spans
from zshard.format import limits
from zshard.format.chunk import Damage
from zshard.format.dtypes import DType
from zshard.format.limits import is_within
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid
from zshard.storage.store import Blob, Store


class Extent(NamedTuple):
    """Where a chunk's first element lies, and the bytes between its neighbours."""

    key: str
    version: str  # of the file, when its header was read
    offset: int
    strides: Shape


def checked_shape(shape: object) -> Shape:
    """A shape read from a foreign file."""
    if not isinstance(shape, list | tuple) or len(shape) > limits.DIMS:
        raise ValueError(f"a tensor's shape is not a list of at most {limits.DIMS} dims")
    volume = 1
    for length in shape:
        if not is_within(length, 0, limits.ARRAY_BYTES):
            raise ValueError("a tensor has an invalid shape")
        volume *= max(length, 1)
    if volume > limits.ARRAY_BYTES // 16:
        raise ValueError("a tensor has an impossible size")
    return tuple(shape)


def checked_key(key: object) -> str:
    """A file's name read from a foreign index, which must not lead out of its folder."""
    if not isinstance(key, str) or {"", ".", ".."} & set(key.split("/")) or not key.isprintable():
        raise ValueError(f"it names the file {key!r}, which is outside its folder")
    return key


def require_version(blob: Blob, version: str) -> None:
    """With no checksums, old offsets into a new file would give garbage unnoticed."""
    if blob.version() != version:
        raise Damage("it has changed since it was opened")


class StridedArray(Array):
    @abstractmethod
    def extent(self, position: Shape) -> Extent: ...

    def _windows(self, extent: Extent, box: Box) -> Iterator[list[tuple[Span, int]]]:
        """Runs to read, each with its place in a buffer, in groups that fit the buffer."""
        window: list[tuple[Span, int]] = []
        used = 0
        for span in spans(box, extent.strides, self.dtype.itemsize, WINDOW):
            if window and used + span.stop - span.start > WINDOW:
                yield window
                window, used = [], 0
            window.append((span, used))
            used += span.stop - span.start
        yield window

    def read(self, position: Shape, box: Box, out: NDArray) -> None:
        extent, buffer = self.extent(position), scratch("read", WINDOW).data
        with (
            blaming(self.name, self.store, extent.key),
            closing(self.store.open(extent.key)) as blob,
        ):
            for window in self._windows(extent, box):
                blob.read(
                    [
                        (extent.offset + s.start, buffer[at : at + s.stop - s.start])
                        for s, at in window
                    ]
                )
                for span, at in window:
                    data = np.ndarray(span.box.size, out.dtype, buffer, at, extent.strides)
                    out[span.box.relative_to(box.offset).slices] = data
            require_version(blob, extent.version)

    def cost(self, position: Shape, box: Box) -> Cost:
        runs = list(spans(box, self.extent(position).strides, self.dtype.itemsize, WINDOW))
        return Cost(sum(span.stop - span.start for span in runs), len(runs))


class FileArray(StridedArray):
    """A whole tensor at a known place in one file."""

    def __init__(self, name: str, store: Store, dtype: DType, shape: Shape, extent: Extent) -> None:
        super().__init__(name, store, dtype, Grid.regular(shape, shape), "torch")
        self._extent = extent

    def extent(self, position: Shape) -> Extent:
        return self._extent
