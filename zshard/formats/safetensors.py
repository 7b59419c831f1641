"""Reading a safetensors file."""

from __future__ import annotations

import json
import math
from contextlib import closing

from zshard.engine.executor.chunks import blaming
from zshard.formats.strided import StridedArray, StridedChunk, checked_shape
from zshard.geometry.box import row_major_strides
from zshard.spec import dtypes
from zshard.spec.limits import is_within
from zshard.spec.manifest import parsing
from zshard.spec.values import Json, Unreadable
from zshard.storage.store import Store, read_bytes

HEADER_BYTES = 100_000_000  # the format's own limit
PACKED_FLOAT4 = "float4_e2m1fn_x2"  # its header counts 4-bit elements, where torch counts pairs
DTYPES = {
    "BOOL": "bool",
    **{
        f"{kind[0].upper()}{bits}": f"{kind}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": PACKED_FLOAT4,
}


def looks_like(start: bytes) -> bool:
    return start[8:].lstrip().startswith(b"{") and not any(start[4:8])


Tensors = dict[str, StridedArray | Unreadable]


def read_file(store: Store, key: str, start: int = 0) -> tuple[Tensors, dict[str, object]]:
    """The tensors and the metadata of a file, or of what fills it from `start`."""
    with blaming("the safetensors header", store, key), closing(store.open(key)) as blob:
        version = blob.version()
        size, length = blob.size(), int.from_bytes(read_bytes(blob, start, 8), "little")
        data = start + 8 + length
        with parsing(store.where(key)):
            if length > HEADER_BYTES or data > size:
                raise ValueError("its header is longer than the file, or than safetensors allows")
            text = read_bytes(blob, start + 8, length).decode()
            header = json.loads(text, object_pairs_hook=_distinct)
            metadata = dict(header.pop("__metadata__", None) or {})
            arrays = {
                name: _array(store, key, version, name, entry, data)
                for name, entry in header.items()
            }
            end = 0
            for first, stop in sorted(entry["data_offsets"] for entry in header.values()):
                if first != end or stop < first:
                    raise ValueError("its tensors overlap, or leave a gap")
                end = stop
            if data + end != size:
                raise ValueError(f"it has {size:,} bytes where its header says {data + end:,}")
    return arrays, metadata


def _distinct(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("its header lists a name twice")
    return members


def _array(
    store: Store, key: str, version: str, name: str, entry: Json, data: int
) -> StridedArray | Unreadable:
    if entry["dtype"] not in DTYPES:
        return Unreadable(
            f"{name!r} in {store.where(key)} has dtype {entry['dtype']!r}, which zshard cannot read"
        )
    dtype, shape = dtypes.named(DTYPES[entry["dtype"]]), checked_shape(entry["shape"])
    if dtype.name == PACKED_FLOAT4:
        if shape[-1] % 2:
            return Unreadable(f"{name!r} has rows of float4 that do not fill whole bytes")
        shape = (*shape[:-1], shape[-1] // 2)
    start, stop = entry["data_offsets"]
    if (
        not is_within(start, 0, 2**62)
        or type(stop) is not int
        or stop - start != math.prod(shape) * dtype.itemsize
    ):
        raise ValueError(f"the offsets of {name!r} do not fit its shape")
    chunk = StridedChunk(key, version, data + start, row_major_strides(shape, dtype.itemsize))
    return StridedArray(name, store, dtype, shape, chunk)
