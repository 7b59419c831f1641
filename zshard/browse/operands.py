"""Tensors that users hand to views, as arrays."""

from __future__ import annotations

import hashlib

import numpy as np

from zshard.engine.array import Array, ArrayHandle, MemoryArray
from zshard.engine.buffers import as_bytes
from zshard.engine.dask_source import DaskSource
from zshard.engine.scratch import WINDOW
from zshard.errors import UnsupportedValueError
from zshard.geometry.box import Box
from zshard.handlers import table
from zshard.storage.store import Store


def as_array(name: str, tensor: object, store: Store) -> Array:
    """A tensor in memory is copied, so that a later change to it reaches no view."""
    if isinstance(tensor, ArrayHandle):
        return tensor._array
    shards = table.local_shards(name, tensor)
    if not shards.whole or shards.meta or (dtype := shards.dtype) is None:
        raise UnsupportedValueError(
            f"cannot use {name!r}: a view needs all of a tensor's values, and this one is "
            f"{'on the meta device' if shards.meta else 'sharded'}"
        )
    if shards.lazy is not None:
        source = shards.lazy.source
        if isinstance(source, Array):
            return source
        return DaskSource(name, store, source, dtype, shards.lazy.grid)
    data = np.empty(shards.shape, dtype.carrier)
    for piece in shards.pieces:
        for box in Box.whole(shards.shape).split(WINDOW // dtype.itemsize):
            data[box.slices] = piece.source.fetch(box)
    array = MemoryArray(name, store, data, dtype, shards.framework)
    # By content, so that ranks which derive the same checkpoint can load it together.
    digest = hashlib.blake2b(as_bytes(data), digest_size=16).hexdigest()
    array.token = f"{dtype.name} {shards.shape} {digest}"
    return array
