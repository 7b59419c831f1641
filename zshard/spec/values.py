"""Plain values as tagged JSON, which keeps their exact type and runs no code when read."""

from __future__ import annotations

import base64
import datetime
import io
import json
import math
import pathlib
import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np

from zshard.errors import UnsupportedValueError
from zshard.spec import dtypes
from zshard.tree import structs
from zshard.tree.trees import NESTING, Group, Path, Tree, descend, name_of, require_room_below

Json: TypeAlias = Any
Readers: TypeAlias = Mapping[str, Callable[[Json], object]]

_EXACT_IN_JSON = 1 << 53
_AS_THEY_ARE = frozenset({str, int, bool, type(None)})  # in a document


@dataclass(frozen=True)
class Encoded:
    """A value already in its JSON form."""

    json: Json


@dataclass(frozen=True, repr=False)
class TorchValue:
    """A torch dtype, device or size, held so that reading it needs no torch."""

    kind: str
    value: str | tuple[int, ...]

    def __repr__(self) -> str:
        return f"torch.{self.value}" if self.kind == "dtype" else str(self.value)


@dataclass(frozen=True, repr=False)
class Unreadable:
    """Stands for a value in a foreign file that zshard cannot read. It is an error only if used."""

    reason: str

    def error(self) -> UnsupportedValueError:
        return UnsupportedValueError(f"{self.reason}; or leave it out with select=")

    def __repr__(self) -> str:
        return "<unreadable>"


canonical = json.JSONEncoder(separators=(",", ":"), sort_keys=True, allow_nan=False).encode


def _to_base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def _from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _float_text(value: float) -> str:
    return "nan:" + struct.pack(">d", value).hex() if math.isnan(value) else repr(value)


def _text_float(text: str) -> float:
    if text.startswith("nan:"):
        return float(struct.unpack(">d", bytes.fromhex(text[4:]))[0])
    return float(text)


def _write_time(value: datetime.datetime | datetime.time) -> str:
    if value.tzinfo is not None and type(value.tzinfo) is not datetime.timezone:
        raise UnsupportedValueError("its time zone is not a fixed offset; convert it to UTC")
    if value.fold:
        raise UnsupportedValueError("it is an ambiguous local time; convert it to UTC")
    return value.isoformat()


def _write_numpy_scalar(scalar: np.generic) -> Json:
    array = np.asarray(scalar)  # in an array, even an empty string's dtype has a size
    return [dtypes.of_numpy(array.dtype).name, _to_base64(array.tobytes())]


def _write_numpy_dtype(dtype: np.dtype[np.generic]) -> str:
    return dtypes.of_numpy(dtype).name if dtype.isnative else dtypes.verbatim(dtype).name


def _read_bytes_io(parts: Json) -> io.BytesIO:
    stream = io.BytesIO(_from_base64(parts[0]))
    stream.seek(parts[1])
    return stream


def _read_numpy_scalar(parts: Json) -> object:
    (scalar,) = np.frombuffer(_from_base64(parts[1]), dtypes.named(parts[0]).numpy)
    return scalar


def _read_torch(parts: Json) -> TorchValue:
    kind, value = parts
    if kind == "Size" and all(type(length) is int for length in value):
        return TorchValue(kind, tuple(value))
    if kind in ("dtype", "device") and type(value) is str:
        return TorchValue(kind, value)
    raise ValueError(f"unknown torch value {parts!r}")


# For each type: its tag, a function to the JSON under the tag, and a function back.
_SIMPLE: dict[type, tuple[str, Callable[[Any], Json], Callable[[Json], object]]] = {
    int: ("int", hex, lambda text: int(text, 16)),
    float: ("float", _float_text, _text_float),
    str: (
        "str",
        lambda text: _to_base64(text.encode(errors="surrogatepass")),
        lambda text: _from_base64(text).decode(errors="surrogatepass"),
    ),
    bytes: ("bytes", _to_base64, _from_base64),
    bytearray: ("bytearray", _to_base64, lambda text: bytearray(_from_base64(text))),
    io.BytesIO: ("BytesIO", lambda io_: [_to_base64(io_.getvalue()), io_.tell()], _read_bytes_io),
    Decimal: ("Decimal", str, Decimal),
    datetime.datetime: ("datetime", _write_time, datetime.datetime.fromisoformat),
    datetime.time: ("time", _write_time, datetime.time.fromisoformat),
    datetime.date: ("date", datetime.date.isoformat, datetime.date.fromisoformat),
    np.generic: ("numpy.scalar", _write_numpy_scalar, _read_numpy_scalar),
    np.dtype: ("numpy.dtype", _write_numpy_dtype, lambda name: dtypes.named(name).numpy),
    TorchValue: ("torch", lambda held: [held.kind, held.value], _read_torch),
}

_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, dict, set, tuple, bool)}


def _pairs(flat: list[object]) -> dict[object, object]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def _read_ordered(members: list[object]) -> OrderedDict[object, object]:
    ordered = OrderedDict(_pairs(members[1:]))
    if members[0] is not None:
        ordered._metadata = members[0]  # type: ignore[attr-defined]
    return ordered


def _factory_name(mapping: defaultdict[object, object]) -> list[str | None]:
    factory = mapping.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise UnsupportedValueError("its default factory is code; convert it to a dict")
    return [factory and factory.__name__]


# For each type that is made of other values: its tag, a function that gives the values to store
# before its members, and a function that makes it again from the whole list.
_COMPOSITE: dict[type, tuple[str, Callable[[Any], list[Any]], Callable[[list[Any]], Any]]] = {
    dict: ("dict", lambda _: [], _pairs),
    Counter: ("Counter", lambda _: [], lambda flat: Counter(_pairs(flat))),
    OrderedDict: ("OrderedDict", lambda d: [getattr(d, "_metadata", None)], _read_ordered),
    defaultdict: (
        "defaultdict",
        _factory_name,
        lambda flat: defaultdict(
            None if flat[0] is None else _FACTORIES[flat[0]], _pairs(flat[1:])
        ),
    ),
    tuple: ("tuple", lambda _: [], tuple),
    set: ("set", lambda _: [], set),
    frozenset: ("frozenset", lambda _: [], frozenset),
    deque: ("deque", lambda d: [d.maxlen], lambda flat: deque(flat[1:], flat[0])),
    complex: ("complex", lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    range: ("range", lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    Fraction: ("Fraction", lambda f: [*f.as_integer_ratio()], lambda p: Fraction(p[0], p[1])),
    datetime.timedelta: (
        "timedelta",
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    type(pathlib.Path()): ("Path", lambda path: [str(path)], lambda parts: pathlib.Path(*parts)),
}
_COMPOSITE[Group] = _COMPOSITE[dict]
_SIMPLE_READERS = {tag: read for tag, _, read in _SIMPLE.values()}
_COMPOSITE_READERS = {tag: read for tag, _, read in _COMPOSITE.values()}


def encode(value: Tree, path: Path = ()) -> Json:
    """The JSON for a plain value. Anything else is refused by name."""
    kind = type(value)
    if value is None or kind is bool or (kind is int and abs(value) < _EXACT_IN_JSON):
        return value
    if kind is str and (value.isascii() or not any("\ud800" <= c <= "\udfff" for c in value)):
        return value
    if kind is Encoded:
        return value.json
    if kind is Unreadable:
        raise value.error()
    if kind is list:
        return _encode_members(value, path)
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device", "Size"):
        held = tuple(value) if kind.__name__ == "Size" else str(value).removeprefix("torch.")
        return encode(TorchValue(kind.__name__, held), path)
    if isinstance(value, Enum):
        return encode(without_enum(value), path)
    if structs.is_struct(value):
        return encode(structs.fields_of(value), path)
    if isinstance(value, (np.generic, np.dtype)):
        kind = np.generic if isinstance(value, np.generic) else np.dtype
    try:
        if kind in _SIMPLE:
            tag, write, _ = _SIMPLE[kind]
            return {tag: write(value)}
        if kind not in _COMPOSITE:
            raise UnsupportedValueError(
                "zshard stores no pickles, so convert it to tensors, dicts, lists and plain "
                "values, or give it state_dict and load_state_dict methods"
            )
        tag, lead, _ = _COMPOSITE[kind]
        leading = lead(value)
    except UnsupportedValueError as error:
        what = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
        raise UnsupportedValueError(f"cannot store {name_of(path)!r}, a {what}: {error}") from None
    return {tag: [encode(part, path) for part in leading] + _encode_members(value, path)}


def without_enum(value: object) -> object:
    """An enum's value, or its name if that value cannot be stored. Anything else as it is."""
    if not isinstance(value, Enum):
        return value
    try:
        encode(value.value)
    except UnsupportedValueError:
        others = (member.value for member in type(value))
        if any(type(other) is str and other == value.name for other in others):
            raise UnsupportedValueError(
                f"cannot store {value!r:.200}: its value is not plain data, and its name is the "
                "value of another member"
            ) from None
        return value.name
    return without_enum(value.value)


def require_plain_keys(keys: Collection[object], path: Path) -> None:
    """A dict's keys, or a set's members, must be hashable and distinct when they are read."""
    if _AS_THEY_ARE.issuperset(map(type, keys)):
        return
    read = [decode(encode(key, (*path, key))) for key in keys]
    with suppress(TypeError):
        if len(set(read)) == len(read):
            return
    raise UnsupportedValueError(
        f"cannot store {name_of(path)!r}: its keys would not be hashable and distinct as plain "
        "data; use strings or numbers in place of its dataclasses and enums"
    )


def _encode_members(value: object, path: Path) -> list[Json]:
    if isinstance(value, dict | set | frozenset):
        require_plain_keys(value, path)
    if isinstance(value, dict):
        flat = []
        if value:
            require_room_below(path)
        for key, member in value.items():
            below = (*path, key)
            flat += [encode(key, below), encode(member, below)]
        return flat
    if not isinstance(value, list | tuple | deque | set | frozenset):
        return []
    members = [encode(member, descend(path, index)) for index, member in enumerate(value)]
    # A set's order differs between processes, and equal values must encode equally.
    return sorted(members, key=canonical) if isinstance(value, set | frozenset) else members


def decode(document: Json, readers: Readers | None = None, depth: int = 0) -> Tree:
    """The value that `encode` wrote. `readers` gives meaning to further tags."""
    if (kind := type(document)) in _AS_THEY_ARE:
        return document
    if depth > NESTING:
        raise ValueError(f"it is nested deeper than the limit of {NESTING} levels")
    if kind is list:
        return _decode_members(document, readers, depth + 1)
    ((tag, body),) = document.items()
    if tag in _COMPOSITE_READERS:
        return _COMPOSITE_READERS[tag](_decode_members(body, readers, depth + 1))
    if readers and tag in readers:
        return readers[tag](body)
    if tag not in _SIMPLE_READERS:
        raise ValueError(f"it has a value of unknown type {tag!r}")
    return _SIMPLE_READERS[tag](body)


def _decode_members(members: Json, readers: Readers | None, depth: int) -> list[Tree]:
    return [m if type(m) in _AS_THEY_ARE else decode(m, readers, depth) for m in members]
