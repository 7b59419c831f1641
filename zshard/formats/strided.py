"""Arrays stored as bare strided bytes, which is what safetensors and torch.save both hold."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from zshard.engine.array import Array, Cost, Read, blaming
from zshard.engine.scratch import NDArray, scratch
from zshard.engine.segments import Span, spans
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid
from zshard.spec import limits
from zshard.spec.chunk import Damage
from zshard.spec.dtypes import DType
from zshard.spec.limits import is_within
from zshard.storage.store import Blob, Store

_Step = list[tuple[Span, int]]  # runs to read at one time, each with its place in a buffer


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

    def _steps(self, extent: Extent, box: Box) -> Iterator[_Step]:
        step: _Step = []
        used, most = 0, self.store.step_bytes
        for span in spans(box, extent.strides, self.dtype.itemsize, most):
            if step and used + span.length > most:
                yield step
                step, used = [], 0
            step.append((span, used))
            used += span.length
        yield step

    def open(self, position: Shape, box: Box, held: ExitStack) -> Read:
        extent = self.extent(position)
        steps = list(self._steps(extent, box))
        with (blame := blaming(self.name, self.store, extent.key)):
            blob = held.enter_context(closing(self.store.open(extent.key)))
        blob.expect((extent.offset + s.start, s.length) for step in steps for s, _ in step)

        def read(out: NDArray) -> None:
            buffer = scratch("read", max(self.store.step_bytes, self.dtype.itemsize)).data
            with blame:
                for step in steps:
                    blob.read(
                        [(extent.offset + s.start, buffer[at:][: s.length]) for s, at in step]
                    )
                    for span, at in step:
                        data = np.ndarray(span.box.size, out.dtype, buffer, at, extent.strides)
                        out[span.box.relative_to(box.offset).slices] = data
                require_version(blob, extent.version)

        return read

    def cost(self, position: Shape, boxes: list[Box]) -> Cost:
        steps = (step for box in boxes for step in self._steps(self.extent(position), box))
        lengths = [span.length for step in steps for span, _ in step]
        return Cost(sum(lengths), len(lengths))


class FileArray(StridedArray):
    """A whole tensor at a known place in one file."""

    def __init__(self, name: str, store: Store, dtype: DType, shape: Shape, extent: Extent) -> None:
        super().__init__(name, store, dtype, Grid.regular(shape, shape), "torch")
        self._extent = extent

    def extent(self, position: Shape) -> Extent:
        return self._extent
