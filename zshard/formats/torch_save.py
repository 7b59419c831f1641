"""Reading what torch.save writes, without torch: a pickle, and storages that are read by range."""

from __future__ import annotations

import io
import itertools
import struct
import zipfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import IO, Any, NamedTuple

from zshard.engine.array import Array, MemoryArray
from zshard.engine.executor.chunks import blaming
from zshard.errors import UnsupportedValueError
from zshard.formats.pickles import (
    Allowed,
    Namespace,
    NumpyArray,
    NumpyDType,
    Unknown,
    a_function,
    unpickle,
)
from zshard.formats.strided import FileArray, StridedChunk, checked_shape, token_of
from zshard.geometry.box import Shape
from zshard.spec import dtypes, values
from zshard.spec.limits import is_within
from zshard.spec.manifest import parsing
from zshard.spec.values import Unreadable
from zshard.storage.store import Blob, Section, Store
from zshard.tree import trees
from zshard.tree.trees import Tree

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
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


class _Tensor(NamedTuple):
    storage: str
    dtype: str
    offset: int
    shape: Shape
    strides: Shape


def _tensor(
    storage: _Storage, offset: int, shape: Any, strides: Any, flags: Any, dtype: Any = None
) -> _Tensor:
    if flags and any(flags.values()):
        raise UnsupportedValueError(
            "a tensor was saved lazily conjugated or negated; resolve it first"
        )
    sizes = checked_shape(getattr(shape, "value", shape))
    if len(strides) != len(sizes) or not all(is_within(n, 0, 2**58) for n in (offset, *strides)):
        raise ValueError("a tensor has invalid strides")
    return _Tensor(
        storage.key, dtype.value if dtype else storage.dtype, offset, sizes, tuple(strides)
    )


_TORCH: Allowed = {
    "torch._utils._rebuild_tensor_v2": a_function(lambda *a: _tensor(*a[:4], a[6:] and a[6])),  # type: ignore[call-arg]
    "torch._utils._rebuild_tensor_v3": a_function(lambda *a: _tensor(*a[:4], a[7:] and a[7], a[6])),  # type: ignore[call-arg]
    "torch._utils._rebuild_parameter": a_function(lambda data, *_: data),
    "torch._utils._rebuild_parameter_with_state": a_function(lambda data, *_: data),
    "torch._tensor._rebuild_from_type_v2": a_function(lambda rebuild, _, args, __: rebuild(*args)),
    "torch.Tensor": str,
    "torch.storage.UntypedStorage": partial(str, "uint8"),
    **{f"torch.{kind}Storage": partial(str, name) for kind, name in _STORAGE_TYPES.items()},
}


def looks_like(start: bytes) -> bool:
    return start.startswith(_ZIP_MAGIC) or (start.startswith(b"\x80") and _LEGACY_MAGIC in start)


class _BlobFile(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob, self._size, self._position = blob, blob.size(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(self._size - self._position, 0)]
        if view:
            self._blob.read([(self._position, view)])
        self._position += len(view)
        return len(view)


Places = Callable[[str], tuple[int, int]]  # a storage's offset and size in bytes


def read_saved(name: str, store: Store, key: str, section: tuple[int, int] | None = None) -> Tree:
    """The saved object as a tree of arrays and plain values. `section` is an offset and a size."""
    where = store.where(key)
    with blaming(name or key, store, key), closing(store.open(key)) as blob, parsing(where):
        version, (start, size) = blob.version(), section or (0, blob.size())
        file = io.BufferedReader(_BlobFile(Section(blob, start, size)), 4096)
        saved, places = (_read_zip if file.peek().startswith(_ZIP_MAGIC) else _read_legacy)(
            file, where
        )
        arrays: dict[_Tensor, Array] = {}
        numpy_numbers = itertools.count()

        def array(label: str, tensor: _Tensor) -> Array:
            dtype, (at, length) = dtypes.named(tensor.dtype), places(tensor.storage)
            last = tensor.offset + sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.strides, strict=True)
            )
            if at + length > size or (all(tensor.shape) and (last + 1) * dtype.itemsize > length):
                raise ValueError(f"the data of {label!r} is cut short")
            strides = tuple(step * dtype.itemsize for step in tensor.strides)
            chunk = StridedChunk(key, version, start + at + tensor.offset * dtype.itemsize, strides)
            return FileArray(label, store, dtype, tensor.shape, chunk)

        def convert(node: Tree, path: trees.Path) -> Tree:
            label = trees.name_of(path)
            if type(node) is _Tensor:
                return arrays.get(node) or arrays.setdefault(node, array(label, node))
            if isinstance(node, Unknown) or (isinstance(node, type) and issubclass(node, Unknown)):
                return Unreadable(f"cannot read {label!r}: {node.reason}")
            if isinstance(node, NumpyArray):
                data = node.resolve()
                held = MemoryArray(label, store, data, dtypes.of_numpy(data.dtype), "numpy")
                held.token = token_of(store, key, version, start, next(numpy_numbers))
                return held
            if isinstance(node, NumpyDType):
                return node.resolve()
            node = dict(node.state or {}) if isinstance(node, Namespace) else node
            if (members := trees.children(node)) is None:
                values.encode(node, path)  # refuses a stand-in that stands for no value
                return node
            return trees.rebuild(
                node, [(k, convert(m, trees.descend(path, k))) for k, m in members]
            )

        return convert(saved, (name,) if name else ())


def _read_zip(file: IO[bytes], where: str) -> tuple[object, Places]:
    try:
        archive = zipfile.ZipFile(file)
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "data.pkl" not in members:
            raise UnsupportedValueError(f"{where} is a zip file, but not one from torch.save")
        if any(info.compress_type for info in members.values()):
            raise UnsupportedValueError(
                f"{where} was compressed after saving; save it again with torch"
            )
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(f"it is cut short, or is no zip file ({error})") from None

    def places(member: str) -> tuple[int, int]:
        info = members[member]
        file.seek(info.header_offset + 26)
        return info.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))), info.file_size

    if "byteorder" in members:
        file.seek(places("byteorder")[0])
        if file.read(3) == b"big":
            raise UnsupportedValueError(f"{where} was saved on a big-endian machine")
    file.seek(places("data.pkl")[0])
    return unpickle(
        file, where, _TORCH, lambda saved: _Storage(f"data/{saved[2]}", saved[1])
    ), places


def _read_legacy(file: IO[bytes], where: str) -> tuple[object, Places]:
    """The format before torch 1.6: five pickles, then each storage after its length."""
    itemsizes: dict[str, int] = {}

    def storage(saved: Any) -> _Storage:
        if saved[5] is not None:
            raise UnsupportedValueError(
                f"{where} has storage views; save it again with a newer torch"
            )
        itemsizes[saved[2]] = dtypes.named(saved[1]).itemsize
        return _Storage(saved[2], saved[1])

    *_, saved, order = (unpickle(file, where, _TORCH, storage) for _ in range(5))
    places = {}
    for key in order:
        length = struct.unpack("<Q", file.read(8))[0] * itemsizes[key]
        places[key] = file.tell(), length
        file.seek(length, io.SEEK_CUR)
    return saved, places.__getitem__
