"""Element types. Inside zshard data moves as bytes; a dtype matters at the edges and in casts."""

from __future__ import annotations

import base64
import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from zshard.errors import UnsupportedValueError, nearest

Family = Literal["bool", "int", "float", "complex", "opaque"]

# Zarr's extension names, which ml_dtypes and torch share.
EXTENSION_FLOATS = {
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2": 1,
    "float8_e5m2fnuz": 1,
    "float8_e8m0fnu": 1,
}
_NUMPY_PREFIX = "numpy:"
_ZARR_STRINGS = {"<U": "fixed_length_utf32", "|S": "null_terminated_bytes"}


class DType(NamedTuple):
    name: str
    itemsize: int
    family: Family

    @property
    def carrier(self) -> np.dtype[np.generic]:
        """A NumPy dtype of the same size that copies every bit pattern unchanged."""
        return carrier(self.itemsize)

    @property
    def numpy(self) -> np.dtype[np.generic]:
        """The dtype that users see. A torch-only type shows as unsigned integers."""
        if self.name in EXTENSION_FLOATS:
            import ml_dtypes  # slow to import, and most work never needs it

            extension: np.dtype[np.generic] = np.dtype(getattr(ml_dtypes, self.name))
            return extension
        if self.name.startswith(_NUMPY_PREFIX):
            return _parse_numpy(self.name)
        return self.carrier if self.family == "opaque" else np.dtype(self.name)

    @property
    def is_float8(self) -> bool:
        return self.family == "float" and self.itemsize == 1

    @property
    def in_torch(self) -> bool:
        return not self.name.startswith(_NUMPY_PREFIX)

    @property
    def zarr_type(self) -> object:
        """Its `data_type`. zarr-python cannot list a group that holds one of Zarr's `r<N>`."""
        if self.family != "opaque":
            return self.name
        if self.carrier.kind == "u":
            return f"uint{8 * self.itemsize}"
        kind = _ZARR_STRINGS.get(self.numpy.str[:2], "raw_bytes")
        return {"name": kind, "configuration": {"length_bytes": self.itemsize}}

    @property
    def zarr_fill(self) -> object:
        if self.name in EXTENSION_FLOATS:
            return "0x" + "00" * self.itemsize
        if self.family == "opaque" and self.carrier.kind == "V":
            is_string = self.numpy.str[:2] in _ZARR_STRINGS
            return "" if is_string else base64.b64encode(bytes(self.itemsize)).decode()
        return {"bool": False, "complex": [0, 0]}.get(self.family, 0)


@lru_cache
def carrier(itemsize: int) -> np.dtype[np.generic]:
    return np.dtype(f"<u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}")


_TORCH_ONLY = {
    "complex32": 4,
    "bcomplex32": 4,
    "bits16": 2,
    **dict.fromkeys(["float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2"], 1),
    **{f"{sign}int{bits}": 1 for sign in ("", "u") for bits in range(1, 8)},
}
_NAMED = {
    dtype.name: dtype
    for dtype in (
        DType("bool", 1, "bool"),
        *(DType(f"{sign}int{8 * n}", n, "int") for sign in ("", "u") for n in (1, 2, 4, 8)),
        *(DType(f"float{8 * n}", n, "float") for n in (2, 4, 8)),
        *(DType(f"complex{8 * n}", n, "complex") for n in (8, 16)),
        *(DType(name, n, "float") for name, n in EXTENSION_FLOATS.items()),
        *(DType(name, n, "opaque") for name, n in _TORCH_ONLY.items()),
    )
}
TORCH_NAMES = tuple(_NAMED)


def quantization(name: str) -> tuple[str, float, int] | None:
    """The torch dtype, scale and zero point in a name such as `qint8:0.5:-3`."""
    match = re.fullmatch(r"(qint8|quint8|qint32):([^:]+):(-?\d{1,10})", name)
    return match and (match[1], float(match[2]), int(match[3]))


def named(name: str) -> DType:
    if name in _NAMED:
        return _NAMED[name]
    if quantization(name):
        return DType(name, 4 if name.startswith("qint32") else 1, "opaque")
    if name.startswith(_NUMPY_PREFIX):
        return DType(name, _parse_numpy(name).itemsize, "opaque")
    raise UnsupportedValueError(f"dtype {name!r} is not one that zshard has{nearest(name, _NAMED)}")


@lru_cache(maxsize=256)
def of_numpy(dtype: np.dtype[np.generic]) -> DType:
    """The type that stores a NumPy dtype. Numbers are stored little-endian."""
    if dtype.name in _NAMED and dtype.name not in _TORCH_ONLY:
        return _NAMED[dtype.name]
    return verbatim(dtype)


def verbatim(dtype: np.dtype[np.generic]) -> DType:
    if not dtype.hasobject and dtype.itemsize and dtype.type.__module__ == "numpy":
        stored = _NUMPY_PREFIX + json.dumps(dtype.descr if dtype.names else dtype.str)
        if _parse_numpy(stored) == dtype:
            return DType(stored, dtype.itemsize, "opaque")
    raise UnsupportedValueError(f"NumPy dtype {dtype} cannot be stored; convert it to numbers")


def option(value: object) -> DType:
    """Read a type as users give it: a name, or a NumPy or torch dtype."""
    if isinstance(value, str) or type(value).__module__ == "torch":
        name = str(value).removeprefix("torch.")
        aliases = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "half": "float16"}
        return named(aliases.get(name, name))
    with suppress(TypeError, ValueError):
        if value is not None:  # NumPy would take None for float64
            return of_numpy(np.dtype(value))  # type: ignore[call-overload]
    raise UnsupportedValueError(f"dtype={value!r} is not a dtype")


def float_option(value: object) -> DType | None:
    """One float type from a `dtype=` argument."""
    if value is None:
        return None
    dtype = option(value)
    if dtype.family != "float":
        raise UnsupportedValueError(
            f"dtype= casts floating-point tensors to another float type, not to {dtype.name}"
        )
    return dtype


def _parse_numpy(name: str) -> np.dtype[np.generic]:
    def fields(description: Any) -> Any:
        if isinstance(description, str):
            return description
        return [(field, fields(kind), *map(tuple, shape)) for field, kind, *shape in description]

    dtype = np.lib.format.descr_to_dtype(fields(json.loads(name.removeprefix(_NUMPY_PREFIX))))
    if dtype.hasobject or not dtype.itemsize:
        raise UnsupportedValueError(f"dtype {name!r} does not describe plain bytes")
    return dtype
