"""Where tensor data comes from in a write, and where it goes in a read."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from fastcrc import crc64
from numpy.lib.array_utils import byte_bounds

from zshard.engine.scratch import WINDOW, NDArray, scratch_array
from zshard.engine.shared_memory import overlaps_itself
from zshard.geometry.box import Box, Shape
from zshard.spec.dtypes import DType

# Writes all of an array of the carrier dtype, of any strides.
Fill = Callable[[NDArray], None]


class Source(Protocol):
    def fetch(self, box: Box) -> NDArray:
        """A box of at most one window, as the carrier dtype, valid until the next fetch."""


class Sink(Protocol):
    def fill(self, box: Box, write: Fill) -> None:
        """Have `write` write a box of at most one window, as the carrier dtype."""


class Buffer(Source, Sink, Protocol):
    """A rank's own memory for a tensor."""

    def fingerprint(self, box: Box) -> str:
        """A checksum of all the bytes of a box, to compare copies."""

    def obstacle(self) -> str | None:
        """Why it cannot be filled, if it cannot."""


OVERLAPPING = "is expanded or overlaps itself, so its elements share memory; copy it first"


class HostBuffer:
    def __init__(self, array: NDArray, dtype: DType) -> None:
        self._swapped = not array.dtype.isnative and dtype.family != "opaque"
        self._array = array if self._swapped else array.view(dtype.carrier)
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
        return data.astype(self._dtype.numpy).view(self._dtype.carrier) if self._swapped else data

    def fill(self, box: Box, write: Fill) -> None:
        if self._swapped:
            write(native := scratch_array("swap", box.size, self._dtype.carrier))
            self._array[box.slices] = native.view(self._dtype.numpy)
        else:
            write(self.view(box))

    def fingerprint(self, box: Box) -> str:
        checksum = 0
        for piece in box.split(WINDOW // self._dtype.itemsize):
            checksum = crc64.xz(as_bytes(self.fetch(piece)), checksum)
        return f"{checksum:x}"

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
