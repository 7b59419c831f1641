"""Reading NumPy's files: `.npy`, and `.npz`, which is a zip file of those."""

from __future__ import annotations

import io
import math
import tokenize
import zipfile
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, partial
from typing import IO, Any, NamedTuple

import numpy as np

from zshard.engine.array import Array, Cost
from zshard.engine.executor.chunks import blaming, require_version
from zshard.engine.read_patterns import strided_pattern
from zshard.engine.records import Compute
from zshard.engine.scratch import WINDOW, NDArray
from zshard.engine.views import transposed
from zshard.errors import UnsupportedValueError
from zshard.formats import zip_file
from zshard.formats.npz.inflating import Deflated, Inflater, shared_inflater
from zshard.formats.stored_bits import byte_swapped
from zshard.formats.strided import StridedArray, StridedChunk, checked_shape, token_of
from zshard.geometry.box import Box, Shape, row_major_strides
from zshard.geometry.grid import Grid
from zshard.spec import dtypes
from zshard.spec.dtypes import DType
from zshard.spec.manifest import parsing
from zshard.spec.values import Unreadable
from zshard.storage.store import Blob, Store, read_bytes

_NPY = np.lib.format.MAGIC_PREFIX
_EMPTY_ZIP = b"PK\x05\x06"
_HEADER_BYTES = 10_000  # NumPy's own limit
_MOST_EXPANSION = 1032  # of deflate

ReadRange = Callable[[int, int], bytes | bytearray]


class _File(NamedTuple):
    store: Store
    key: str
    version: str


class _Header(NamedTuple):
    shape: Shape
    is_fortran: bool
    dtype: np.dtype[Any]
    size: int  # of the header itself


def looks_like(start: bytes, file: IO[bytes]) -> bool:
    is_npz = start.startswith(zip_file.MAGIC) and zip_file.first_name(file).endswith(b".npy")
    return is_npz or start.startswith((_NPY, _EMPTY_ZIP))


def read_file(store: Store, key: str) -> dict[str, object]:
    with blaming(key, store, key), closing(store.open(key)) as blob, parsing(store.where(key)):
        origin, size = _File(store, key, blob.version()), blob.size()
        if (file := zip_file.as_file(blob)).read(len(_NPY)) == _NPY:
            return {"value": _array("value", origin, blob, 0, size, None)}
        arrays: dict[str, object] = {}
        for member in zip_file.members(file):
            if (name := member.filename.removesuffix(".npy")) in arrays:
                raise ValueError(f"it lists {name!r} twice")
            if reason := _obstacle(member):
                arrays[name] = Unreadable(f"cannot read {name!r} in {store.where(key)}: {reason}")
                continue
            offset, length = zip_file.offset_of(file, member), member.compress_size
            most = length * (_MOST_EXPANSION if member.compress_type else 1)
            if offset + length > size or member.file_size > most:
                raise ValueError(f"the data of {name!r} is cut short")
            packed = Deflated(offset, length, member.file_size, member.CRC)
            deflated = packed if member.compress_type else None
            arrays[name] = _array(name, origin, blob, offset, member.file_size, deflated)
        return arrays


def _obstacle(member: zipfile.ZipInfo) -> str | None:
    if not member.filename.endswith(".npy"):
        return "it is not an array"
    if member.flag_bits & 1 or member.compress_type not in (0, zipfile.ZIP_DEFLATED):
        return "it is encrypted, or compressed in a way that NumPy does not write"
    return None


def _array(
    name: str, origin: _File, blob: Blob, offset: int, size: int, deflated: Deflated | None
) -> Array | Unreadable:
    def stored(start: int, length: int) -> bytes:
        return read_bytes(blob, offset + start, length)

    header = _header(partial(Inflater(deflated).read, blob) if deflated else stored, size)
    try:
        dtype = _dtype(header.dtype)
    except UnsupportedValueError as error:
        return Unreadable(f"cannot read {name!r} in {origin.store.where(origin.key)}: {error}")
    if header.size + math.prod(header.shape) * dtype.itemsize != size:
        raise ValueError(f"the data of {name!r} does not fit its shape")
    shape = header.shape[::-1] if header.is_fortran else header.shape
    array: Array
    if deflated:
        array = DeflatedArray(name, origin, dtype, shape, deflated, header.size)
    else:
        strides = row_major_strides(shape, dtype.itemsize)
        chunk = StridedChunk(origin.key, origin.version, offset + header.size, strides)
        array = StridedArray(name, origin.store, dtype, shape, chunk, "numpy")
    if not header.dtype.isnative and dtype.family != "opaque":
        array = byte_swapped(array)
    return transposed(array, range(len(shape))[::-1]) if header.is_fortran else array


def _dtype(dtype: np.dtype[Any]) -> DType:
    if dtype.hasobject:
        raise UnsupportedValueError("it holds pickled objects, and zshard never runs a pickle")
    if dtype.itemsize > WINDOW:
        raise UnsupportedValueError(f"each of its elements has over {WINDOW:,} bytes")
    return dtypes.of_numpy(dtype)


def _header(read: ReadRange, size: int) -> _Header:
    start = bytes(read(0, min(12, size)))
    major, _ = np.lib.format.read_magic(io.BytesIO(start))
    at = 10 if major == 1 else 12
    length = int.from_bytes(start[8:at], "little")
    if major not in (1, 2, 3) or length > min(_HEADER_BYTES, size - at):
        raise ValueError("an array's header is too long, or of an unknown version")
    # NumPy has no public reader for version 3, which differs from 2 only in being UTF-8.
    text = read(at, length).decode("utf-8" if major == 3 else "latin1")
    escaped = text.encode("ascii", "backslashreplace")
    try:
        as_version_2 = io.BytesIO(len(escaped).to_bytes(4, "little") + escaped)
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(as_version_2)
    except (tokenize.TokenError, MemoryError):
        raise ValueError("an array's header does not parse") from None
    return _Header(checked_shape(shape), is_fortran, dtype, at + length)


class DeflatedArray(Array):
    def __init__(
        self, name: str, origin: _File, dtype: DType, shape: Shape, member: Deflated, start: int
    ) -> None:
        super().__init__(name, origin.store, dtype, Grid.regular(shape, shape), "numpy")
        self._origin, self._member, self._start = origin, member, start
        self.key = origin.key

    @cached_property
    def token(self) -> str:
        return token_of(*self._origin, self._member)

    def resolve(self, position: Shape, box: Box) -> Compute:
        return Compute(partial(self._read, box), (), box.size, self.dtype.itemsize)

    def cost(self, position: Shape, boxes: list[Box]) -> Cost:
        """All that comes before the last box has to be inflated too."""
        rows = max(box.stop[0] for box in boxes) / self.shape[0] if self.shape else 1
        return Cost(math.ceil(self._member.length * rows), len(boxes))

    def _read(self, box: Box, out: NDArray) -> None:
        (store, key, version), itemsize = self._origin, self.dtype.itemsize
        pattern = strided_pattern(row_major_strides(self.shape, itemsize), itemsize, box, WINDOW)
        inflater = shared_inflater(self.token, self._member)
        with blaming(self.name, store, key), closing(store.open(key)) as blob:
            require_version(blob, version)
            for part in (segment for step in pattern.steps for segment in step.segments):
                data = inflater.read(blob, self._start + part.start, part.stop - part.start)
                out[part.target.slices] = np.ndarray(part.shape, out.dtype, data, 0, part.strides)
            require_version(blob, version)
