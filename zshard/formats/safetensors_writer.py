"""Dividing tensors among safetensors files, and writing one."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import partial

from zshard.engine.buffers import as_bytes
from zshard.engine.planner import ArraySource
from zshard.engine.scheduler import Advance
from zshard.engine.scratch import WINDOW
from zshard.errors import UnsupportedValueError
from zshard.formats import safetensors
from zshard.formats.hub.weight_files import Model
from zshard.geometry.box import Box
from zshard.storage.commit.journal import JournaledFile

_CODES = {name: code for code, name in safetensors.DTYPES.items()}
Tensors = dict[str, ArraySource]


def nbytes_of(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def in_files(tensors: Tensors, most: int, model: Model) -> dict[str, Tensors]:
    groups: list[list[str]] = [[]]
    size = 0
    for name, tensor in tensors.items():
        if size and size + tensor.nbytes > most:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += tensor.nbytes
    # The widest elements go first, so that every tensor is aligned.
    shards = [
        {n: tensors[n] for n in sorted(g, key=lambda n: -tensors[n].dtype.itemsize)} for g in groups
    ]
    if len(shards) == 1:
        return {model.single_file: shards[0]}
    return {model.shard(n, len(shards)): shard for n, shard in enumerate(shards, 1)}


def header_of(tensors: Tensors) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        shape, packed = list(tensor.array.shape), tensor.dtype.name == safetensors.PACKED_FLOAT4
        if name in header or tensor.dtype.name not in _CODES or (packed and not shape):
            raise UnsupportedValueError(
                f"safetensors cannot hold {name!r}, of dtype {tensor.dtype.name}; "
                "leave it out with select="
            )
        if packed:
            shape[-1] *= 2
        start, end = end, end + tensor.nbytes
        header[name] = {
            "dtype": _CODES[tensor.dtype.name],
            "shape": shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_file(file: JournaledFile, header: bytes, tensors: Tensors, advance: Advance) -> None:
    if not file.write(partial(_bytes_from, header, tensors, advance)):
        advance(nbytes_of(tensors))


def _bytes_from(
    header: bytes, tensors: Tensors, advance: Advance, start: int
) -> Iterator[bytes | memoryview]:
    """A file's bytes from an offset on. The tensors before that are not read."""
    yield header[start:]
    skip = start - len(header)
    for tensor in tensors.values():
        itemsize = tensor.dtype.itemsize
        for box in Box.whole(tensor.array.shape).split(WINDOW // itemsize):
            if (size := box.volume * itemsize) > skip:
                yield as_bytes(tensor.fetch(box))[max(skip, 0) :]
            skip -= size
            advance(size)
