"""Where tensor data comes from in a write, and where it goes in a read."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

from zshard.engine.scratch import NDArray, scratch_array
from zshard.engine.shared_memory import overlaps_itself
from zshard.errors import UnsupportedValueError
from zshard.geometry.box import Box, Shape
from zshard.spec.dtypes import DType

# Writes all of an array of the carrier dtype, of any strides.
Fill = Callable[[NDArray], None]
Unpin = Callable[[], None]

B = TypeVar("B")
# A buffer, a box of it of any size, and the contiguous host memory that the box goes to.
Copy = tuple[B, Box, NDArray]


class Source(Protocol):
    def fetch(self, box: Box) -> NDArray:
        """A box of at most one window, as the carrier dtype, valid until the next fetch."""


class Sink(Protocol):
    def fill(self, box: Box, write: Fill) -> None:
        """Have `write` write a box of at most one window, as the carrier dtype."""


class Device(Protocol):
    """An accelerator, as a snapshot uses it."""

    def pin(self, memory: NDArray) -> Unpin | None:
        """Let it write straight to whole pages. None if it never can; MemoryError if not these."""

    def copying(self, copies: Sequence[Copy[Any]]) -> AbstractContextManager[None]:
        """Queue copies from its own buffers on entry, and wait for them all on exit."""


class Buffer(Source, Sink, Protocol):
    """A rank's own memory for a tensor."""

    @property
    def device(self) -> Device | None:
        """None if NumPy can read the memory."""

    def obstacle(self) -> str | None:
        """Why it cannot be filled, if it cannot."""


OVERLAPPING = "is expanded or overlaps itself, so its elements share memory; copy it first"


def refuse_masked(name: str, array: object) -> None:
    # NumPy imports that module only on first use, and until then nothing can be masked.
    if isinstance(array, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise UnsupportedValueError(
            f"cannot use {name!r}: a MaskedArray is not a plain tensor or array, and its mask "
            "would be lost; store its data and its mask as two arrays"
        )


class HostBuffer:
    device = None

    def __init__(self, array: NDArray, dtype: DType) -> None:
        self.swapped = not array.dtype.isnative and dtype.family != "opaque"
        self._array = array if self.swapped else array.view(dtype.carrier)
        self._dtype = dtype

    @property
    def bounds(self) -> tuple[int, int]:
        """The addresses that it lies between."""
        return byte_bounds(self._array)

    def view(self, box: Box) -> NDArray:
        view: NDArray = self._array if box.size == self._array.shape else self._array[box.slices]
        return view

    def fetch(self, box: Box) -> NDArray:
        data = self.view(box)
        return data.astype(self._dtype.numpy).view(self._dtype.carrier) if self.swapped else data

    def fill(self, box: Box, write: Fill) -> None:
        if self.swapped:
            write(native := scratch_array("swap", box.size, self._dtype.carrier))
            self._array[box.slices] = native.view(self._dtype.numpy)
        else:
            write(self.view(box))

    def obstacle(self) -> str | None:
        array, flags = self._array, self._array.flags
        if not flags.writeable:
            return "is a read-only array; pass a writable copy"
        if flags.c_contiguous or not overlaps_itself(array.shape, array.strides, array.itemsize):
            return None
        return OVERLAPPING


def as_bytes(data: NDArray) -> memoryview:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data


@dataclass(frozen=True)
class Shifted:
    """A source seen from another origin."""

    source: Source
    by: Shape

    def fetch(self, box: Box) -> NDArray:
        return self.source.fetch(box.shift(self.by))


def in_host_memory(place: Source | Sink, box: Box) -> NDArray | None:
    """The memory that holds a box of any size, if it can be read and written as it is."""
    if isinstance(place, Shifted):
        return in_host_memory(place.source, box.shift(place.by))
    return place.view(box) if isinstance(place, HostBuffer) and not place.swapped else None
