"""Reading what torch.save writes, without torch: a pickle, and storages that are read by range."""

from __future__ import annotations

import io
import itertools
import struct
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import closing
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from zshard.engine.array import Array, MemoryArray
from zshard.engine.executor.chunks import blaming
from zshard.engine.scratch import NDArray
from zshard.errors import UnsupportedValueError
from zshard.formats import zip_file
from zshard.formats.pickled.pickles import (
    Allowed,
    Namespace,
    NumpyArray,
    NumpyDType,
    a_function,
    unknown_in,
    unpickle,
)
from zshard.formats.stored_bits import signs_flipped
from zshard.formats.strided import StridedArray, StridedChunk, checked_shape, token_of
from zshard.geometry.box import Shape
from zshard.spec import dtypes, values
from zshard.spec.dtypes import DType
from zshard.spec.limits import is_within
from zshard.spec.manifest import Framework, parsing
from zshard.spec.values import Unreadable
from zshard.storage.store import Section, Store, read_bytes
from zshard.tree import trees
from zshard.tree.trees import Path, Tree

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C  # which the format before torch 1.6 starts with, pickled
# A pickle may refer to one container many times, and a tree has a copy for each.
_SPARE_NODES = 1 << 17
# torchao's weights for float8 training. They hold the whole weight, and cast it only to gather it.
_FLOAT8_WEIGHTS = {
    f"torchao.float8.fsdp_utils.WeightWith{scaling}Float8CastTensor"
    for scaling in ("Dynamic", "Delayed", "Static")
}
_STORAGE_TYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


class _Storage(NamedTuple):
    key: str
    dtype: str
    offset: int = 0  # in elements, where it is a view of another


class _Tensor(NamedTuple):
    storage: str
    dtype: str
    offset: int
    shape: Shape
    strides: Shape
    is_conjugated: bool
    is_negated: bool


def _tensor(
    storage: _Storage, offset: int, shape: Any, strides: Any, flags: Any = None, dtype: Any = None
) -> object:
    for part in (storage.dtype, dtype):
        if unknown := unknown_in(part):
            return unknown
    sizes, strides = checked_shape(getattr(shape, "value", shape)), tuple(strides)
    steps = (offset, storage.offset, *strides)
    if len(strides) != len(sizes) or not all(is_within(n, 0, 2**58) for n in steps):
        raise ValueError("a tensor has invalid strides")
    name = dtype.value if dtype else storage.dtype
    conjugated, negated = (bool(flags and flags.get(flag)) for flag in ("conj", "neg"))
    return _Tensor(storage.key, name, storage.offset + offset, sizes, strides, conjugated, negated)


def _subclass(rebuild: Callable[..., object], kind: object, args: Any, state: Any) -> object:
    """A subclass is read as its data. One that only wraps other tensors has none of its own."""
    unknown = unknown_in(kind)
    if unknown and unknown.name in _FLOAT8_WEIGHTS:
        return state["_tensor"]
    return unknown if unknown and unknown_in(rebuild) else rebuild(*args)


_TORCH: Allowed = {
    "torch._utils._rebuild_tensor": a_function(_tensor),
    "torch._utils._rebuild_tensor_v2": a_function(lambda *a: _tensor(*a[:4], *a[6:7])),
    "torch._utils._rebuild_tensor_v3": a_function(lambda *a: _tensor(*a[:4], a[7:] and a[7], a[6])),  # type: ignore[call-arg]
    "torch._utils._rebuild_parameter": a_function(lambda data, *_: data),
    "torch._utils._rebuild_parameter_with_state": a_function(lambda data, *_: data),
    "torch.nn.parameter.Parameter": a_function(lambda data, *_: data),
    "torch._tensor._rebuild_from_type": a_function(_subclass),
    "torch._tensor._rebuild_from_type_v2": a_function(_subclass),
    "torch.Tensor": str,
    "torch.storage.UntypedStorage": partial(str, "uint8"),
    **{f"torch.{kind}Storage": partial(str, name) for kind, name in _STORAGE_TYPES.items()},
}


def looks_like(start: bytes) -> bool:
    is_binary = start.startswith(b"\x80") and _MAGIC_NUMBER.to_bytes(10, "little") in start
    return is_binary or start.startswith((zip_file.MAGIC, b"L%dL" % _MAGIC_NUMBER))


Places = Callable[[str], tuple[int, int]]  # a storage's offset and size in bytes


def read_saved(
    name: str,
    store: Store,
    key: str,
    section: tuple[int, int] | None = None,
    decode: Callable[[bytes], bytes] | None = None,
) -> Tree:
    """The saved object as a tree of arrays and plain values. `section` is an offset and a size.

    With `decode`, which undoes a compression, its arrays are held in memory.
    """
    where = store.where(key)
    with blaming(name or key, store, key), closing(store.open(key)) as blob, parsing(where):
        version, (start, size) = blob.version(), section or (0, blob.size())
        if decode is None:
            data, file = None, zip_file.as_file(Section(blob, start, size))
        elif start + size > blob.size():
            raise EOFError
        else:
            file = io.BytesIO(data := decode(read_bytes(blob, start, size)))
            size = len(data)
        read = _read_zip if file.read(4) == zip_file.MAGIC else _read_legacy
        file.seek(0)
        saved, places, pickle_bytes = read(file, where)
        if _count_nodes(saved, {}) > 4 * pickle_bytes + _SPARE_NODES:
            raise ValueError("its pickle repeats its parts impossibly often")
        origin = _Origin(store, key, version, start, size, places, data)
        return _Converter(origin).tree(saved, (name,) if name else ())


def _count_nodes(node: Tree, counts: dict[int, int]) -> int:
    """How large a tree it makes. One that contains itself is refused later, for its depth."""
    node = node.state if isinstance(node, Namespace) else node
    if type(node) is _Tensor or not isinstance(node, dict | list | tuple | deque | set | frozenset):
        return 1
    if id(node) not in counts:
        counts[id(node)] = 1
        members = node.values() if isinstance(node, dict) else node
        counts[id(node)] += sum(_count_nodes(member, counts) for member in members)
    return counts[id(node)]


class _Origin(NamedTuple):
    store: Store
    key: str
    version: str
    start: int
    size: int
    places: Places
    data: bytes | None  # all of it, if it had to be decompressed


class _Converter:
    """Turns what a pickle built into a tree. A value that it cannot read spoils no other."""

    def __init__(self, origin: _Origin) -> None:
        self._origin = origin
        self._arrays: dict[_Tensor, Array] = {}
        self._numbers = itertools.count()

    def tree(self, node: Tree, path: Path) -> Tree:
        node = dict(node.state or {}) if isinstance(node, Namespace) else node
        if (members := trees.children(node)) is not None:
            return trees.rebuild(node, [self._entry(key, m, path) for key, m in members])
        try:
            return self._leaf(node, path)
        except UnsupportedValueError as error:
            return Unreadable(f"cannot read {trees.name_of(path)!r}: {error}")

    def _entry(self, key: Hashable, member: Tree, path: Path) -> tuple[Hashable, Tree]:
        if type(key) is not str and not isinstance(key, int):
            try:
                _require_plain(key)
            except UnsupportedValueError as error:
                reason = f"cannot read a key of {trees.name_of(path)!r}: {error}"
                return f"<key {next(self._numbers)}>", Unreadable(reason)
        return key, self.tree(member, trees.descend(path, key))

    def _leaf(self, node: object, path: Path) -> object:
        if type(node) is _Tensor:
            if node not in self._arrays:
                self._arrays[node] = self._array(trees.name_of(path), node)
            return self._arrays[node]
        if isinstance(node, NumpyArray):
            data = node.resolve()
            return self._held(trees.name_of(path), data, dtypes.of_numpy(data.dtype), "numpy")
        if isinstance(node, NumpyDType):
            return node.resolve()
        _require_plain(node)
        return node

    def _array(self, name: str, tensor: _Tensor) -> Array:
        store, key, version, start, size, places, data = self._origin
        dtype, (at, length) = dtypes.named(tensor.dtype), places(tensor.storage)
        last = tensor.offset + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.strides, strict=True)
        )
        if at + length > size or (all(tensor.shape) and (last + 1) * dtype.itemsize > length):
            raise ValueError(f"the data of {name!r} is cut short")
        at += tensor.offset * dtype.itemsize if all(tensor.shape) else 0
        strides = tuple(step * dtype.itemsize for step in tensor.strides)
        array: Array
        if data is None:
            chunk = StridedChunk(key, version, start + at, strides)
            array = StridedArray(name, store, dtype, tensor.shape, chunk)
        else:
            elements = np.ndarray(tensor.shape, dtype.carrier, data, at, strides)
            array = self._held(name, elements, dtype, "torch")
        if tensor.is_conjugated or tensor.is_negated:
            return signs_flipped(array, conjugate=tensor.is_conjugated, negate=tensor.is_negated)
        return array

    def _held(self, name: str, data: NDArray, dtype: DType, framework: Framework) -> Array:
        store, key, version, start, *_ = self._origin
        held = MemoryArray(name, store, data, dtype, framework)
        held.token = token_of(store, key, version, start, next(self._numbers))
        return held


def _require_plain(node: object) -> None:
    """Refuse a stand-in that stands for no value."""
    if unknown := unknown_in(node):
        raise UnsupportedValueError(unknown.reason)
    try:
        values.encode(node)
    except UnsupportedValueError:
        raise UnsupportedValueError(
            "it is a pickled object, or holds one, and zshard never runs a pickle"
        ) from None


def _read_zip(file: IO[bytes], where: str) -> tuple[object, Places, int]:
    members = {info.filename.partition("/")[2]: info for info in zip_file.members(file)}
    if "data.pkl" not in members:
        raise UnsupportedValueError(f"{where} is a zip file, but not one from torch.save or NumPy")
    if any(info.compress_type for info in members.values()):
        raise UnsupportedValueError(
            f"{where} was compressed after saving; save it again with torch"
        )

    def places(member: str) -> tuple[int, int]:
        return zip_file.offset_of(file, members[member]), members[member].file_size

    if "byteorder" in members:
        file.seek(places("byteorder")[0])
        if file.read(3) == b"big":
            raise UnsupportedValueError(f"{where} was saved on a big-endian machine")
    file.seek(start := places("data.pkl")[0])
    saved = unpickle(file, where, _TORCH, lambda saved: _Storage(f"data/{saved[2]}", saved[1]))
    return saved, places, file.tell() - start


def _read_legacy(file: IO[bytes], where: str) -> tuple[object, Places, int]:
    """The format before torch 1.6: five pickles, then each storage after its length."""
    storages: dict[str, _Storage] = {}

    def persistent(saved: Any) -> object:
        if saved[0] == "module":  # a module's class, with its source
            return saved[1]
        _, dtype, key, _, _, view = saved
        storages[key] = _Storage(key, dtype, view[1] if view else 0)
        return storages[key]

    *_, saved, order = (unpickle(file, where, _TORCH, persistent) for _ in range(5))
    places, pickle_bytes = {}, file.tell()
    for key in order:
        # Without the size of its elements, no later storage can be found.
        _require_plain(dtype := storages[key].dtype)
        length = struct.unpack("<Q", file.read(8))[0] * dtypes.named(dtype).itemsize
        places[key] = file.tell(), length
        file.seek(length, io.SEEK_CUR)
    return saved, places.__getitem__, pickle_bytes
