"""Arrays stored as bare strided bytes, which is what safetensors and torch.save both hold."""

from __future__ import annotations

import hashlib
from functools import cached_property, lru_cache
from typing import NamedTuple

from zshard.engine.array import Array, Cost
from zshard.engine.read_patterns import span_length, strided_pattern
from zshard.engine.records import Extent, Read
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid
from zshard.spec import limits
from zshard.spec.dtypes import DType
from zshard.spec.limits import is_within
from zshard.spec.manifest import Framework
from zshard.storage.store import Store


class StridedChunk(NamedTuple):
    """Where a chunk's first element lies, and the bytes between neighbours along each dim."""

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


@lru_cache(maxsize=4)  # it follows links, which is slow to do for each of a file's tensors
def _url_of(store: Store, key: str) -> str:
    return store.child(key).url


def token_of(store: Store, key: str, *place: object) -> str:
    """An `Array.token` from a file, and from plain values that give its version and the place."""
    identity = repr((_url_of(store, key), *place))
    return hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()


class StridedArray(Array):
    """A whole tensor at a known place in one file."""

    def __init__(
        self,
        name: str,
        store: Store,
        dtype: DType,
        shape: Shape,
        chunk: StridedChunk,
        framework: Framework = "torch",
    ) -> None:
        super().__init__(name, store, dtype, Grid.regular(shape, shape), framework)
        self.chunk = chunk

    @cached_property
    def token(self) -> str:
        return token_of(self.store, *self.chunk, self.shape, self.dtype.name)

    def resolve(self, position: Shape, box: Box) -> Read:
        (key, version, offset, strides), itemsize = self.chunk, self.dtype.itemsize
        size = span_length(box.stop, strides, itemsize)
        pattern = strided_pattern(strides, itemsize, box, self.store.step_bytes)
        return Read(self.name, Extent(self.store, key, offset, size, version), pattern)

    def cost(self, position: Shape, boxes: list[Box]) -> Cost:
        return Cost.of(self.resolve(position, box).pattern for box in boxes)
