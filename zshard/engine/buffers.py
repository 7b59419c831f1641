"""Where tensor data comes from in a write, and where it goes in a read."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
from fastcrc import crc64

from zshard.engine.array import Array
from zshard.engine.casting import cast
from zshard.engine.scratch import WINDOW, NDArray, scratch_array
from zshard.format.dtypes import DType
from zshard.geometry.box import Box, Shape


class Source(Protocol):
    def fetch(self, box: Box) -> NDArray:
        """A box of at most one window, as the carrier dtype, valid until the next fetch."""


class Sink(Protocol):
    def fill(self, box: Box, read: Callable[[NDArray], None]) -> None:
        """Have `read` write a box of at most one window, as the carrier dtype."""


class Buffer(Source, Sink, Protocol):
    """A rank's own memory for a tensor."""

    def fingerprint(self, box: Box) -> str:
        """A checksum of all the bytes of a box, to compare copies."""


class HostBuffer:
    def __init__(self, array: NDArray, dtype: DType) -> None:
        self._swapped = not array.dtype.isnative and dtype.family != "opaque"
        self._array = array if self._swapped else array.view(dtype.carrier)
        self._dtype = dtype

    def view(self, box: Box) -> NDArray:
        view: NDArray = self._array[box.slices]
        return view

    def fetch(self, box: Box) -> NDArray:
        data = self.view(box)
        return data.astype(self._dtype.numpy).view(self._dtype.carrier) if self._swapped else data

    def fill(self, box: Box, read: Callable[[NDArray], None]) -> None:
        if self._swapped:
            read(native := scratch_array("swap", box.size, self._dtype.carrier))
            self._array[box.slices] = native.view(self._dtype.numpy)
        else:
            read(self._array[box.slices])

    def fingerprint(self, box: Box) -> str:
        checksum = 0
        for piece in box.split(WINDOW // self._dtype.itemsize):
            checksum = crc64.xz(as_bytes(self.fetch(piece)), checksum)
        return f"{checksum:x}"


def new_array(shape: Shape, dtype: DType) -> NDArray:
    if dtype.name == "float8_e5m2" and "distributed" in sys.modules:
        _let_distributed_send_float8_e5m2()
    return np.empty(shape, dtype.numpy)


@cache
def _let_distributed_send_float8_e5m2() -> None:
    """distributed sends that dtype as "<f1", which NumPy cannot read. Have it pickle instead."""
    from distributed.protocol.serialize import dask_serialize

    usual = dask_serialize.dispatch(np.ndarray)

    def serialize(array: NDArray, context: Any = None) -> Any:
        if array.dtype.str == "<f1":
            raise NotImplementedError
        return usual(array, context)

    dask_serialize.register(np.ndarray, serialize)


def as_bytes(data: NDArray) -> memoryview:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data


@dataclass(frozen=True)
class Shifted:
    """A source seen from another origin."""

    source: Source
    by: Shape

    def fetch(self, box: Box) -> NDArray:
        return self.source.fetch(box.shift(self.by))


@dataclass(frozen=True)
class ArraySource:
    """A stored array as the source of a write, cast on the way if need be."""

    array: Array
    dtype: DType

    def fetch(self, box: Box) -> NDArray:
        out = scratch_array("source", box.size, self.dtype.carrier)
        if self.dtype == self.array.dtype:
            self.array.read_box(box, out)
            return out
        for piece in box.split(WINDOW // self.array.dtype.itemsize):
            self.array.read_box(
                piece, stored := scratch_array("cast", piece.size, self.array.dtype.carrier)
            )
            into = out[piece.relative_to(box.offset).slices]
            cast(self.array.name, stored, self.array.dtype, into, self.dtype)
        return out
