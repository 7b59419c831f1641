"""NumPy indexing of a stored array, reading only the indices that are asked for."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from zshard.engine import planner
from zshard.engine.array import Array
from zshard.engine.buffers import Fill, HostBuffer, Sink
from zshard.engine.planner import Request
from zshard.engine.results import new_array
from zshard.engine.scratch import NDArray, scratch_array
from zshard.geometry.box import Box
from zshard.spec.dtypes import DType

_GAP_BYTES = 256 << 10  # a longer run of unwanted rows is worth a new request

Wanted = range | NDArray  # the distinct indices along one dim, rising


def read_index(
    array: Array, index: object, dtype: DType, *, in_task: bool = False
) -> NDArray | np.generic:
    wanted, rest = _resolve(index, array.shape)
    out = new_array(tuple(map(len, wanted)), dtype)
    if out.size:
        bounds = Box(tuple(int(w[0]) for w in wanted), tuple(int(w[-1] - w[0]) + 1 for w in wanted))
        sink: Sink = HostBuffer(out, dtype)
        requests = [Request(array, bounds, sink, (0,) * out.ndim, dtype)]
        if bounds.size != out.shape:
            sink = _Picker(out.view(dtype.carrier), wanted)
            requests = [
                Request(array, box, sink, box.offset, dtype) for box in _runs(bounds, wanted, dtype)
            ]
        (planner.read_here if in_task else planner.read)(requests)
    result: NDArray | np.generic = out[rest]
    return result


def _resolve(index: object, shape: Sequence[int]) -> tuple[list[Wanted], tuple[Any, ...]]:
    """What to read along each dim, and the index that turns that into the result."""
    items = [
        item if item is None or item is ... or isinstance(item, slice) else np.asarray(item)
        for item in (index if isinstance(index, tuple) else (index,))
    ]
    used = sum(_dims_used(item) for item in items)
    if used > len(shape) or sum(item is ... for item in items) > 1:
        raise IndexError(f"too many indices for an array of {len(shape)} dims")
    wanted: list[Wanted] = []
    rest: list[Any] = []
    for item in items:
        if item is ...:
            wanted += map(range, shape[len(wanted) :][: len(shape) - used])
            rest.append(item)
        elif item is None or not _dims_used(item):
            rest.append(item)
        elif isinstance(item, slice):
            picked = range(*item.indices(shape[len(wanted)]))
            wanted.append(picked if picked.step > 0 else picked[::-1])
            rest.append(slice(None, None, 1 if picked.step > 0 else -1))
        else:
            for indices in _integer_indices(item, shape[len(wanted) :]):
                distinct, inverse = np.unique(indices, return_inverse=True)
                wanted.append(distinct)
                rest.append(inverse.reshape(indices.shape) if indices.ndim else 0)
    return [*wanted, *map(range, shape[len(wanted) :])], tuple(rest)


def _dims_used(item: object) -> int:
    if item is None or item is ...:
        return 0
    return int(item.ndim) if isinstance(item, np.ndarray) and item.dtype == bool else 1


def _integer_indices(item: NDArray, shape: Sequence[int]) -> Sequence[NDArray]:
    if item.dtype == bool:
        if item.shape != tuple(shape[: item.ndim]):
            raise IndexError(
                f"a mask of shape {item.shape} does not fit dims {tuple(shape[: item.ndim])}"
            )
        return np.nonzero(item)
    if item.size and item.dtype.kind not in "iu":
        raise IndexError(
            "only integers, slices, ..., None, and integer or boolean arrays are indices"
        )
    if (outside := item[(item < -shape[0]) | (item >= shape[0])]).size:
        raise IndexError(f"index {outside[0]} is out of bounds for a dim of length {shape[0]}")
    return [np.asarray(item.astype(np.int64) % max(shape[0], 1))]


def _runs(bounds: Box, wanted: list[Wanted], dtype: DType) -> list[Box]:
    """The bounding box, less the long gaps along its first dim that has any."""
    dim = next(d for d, indices in enumerate(wanted) if len(indices) < bounds.size[d])
    indices, row_bytes = np.asarray(wanted[dim]), bounds.volume // bounds.size[dim] * dtype.itemsize
    breaks = np.flatnonzero((np.diff(indices) - 1) * row_bytes > _GAP_BYTES) + 1
    return [
        bounds.along(dim, int(indices[first]), int(indices[stop - 1] - indices[first]) + 1)
        for first, stop in itertools.pairwise([0, *breaks, len(indices)])
    ]


class _Picker:
    """A sink, addressed in the array's coordinates, that keeps only the wanted indices."""

    def __init__(self, out: NDArray, wanted: list[Wanted]) -> None:
        self._out, self._wanted = out, [np.asarray(indices) for indices in wanted]

    def fill(self, box: Box, write: Fill) -> None:
        edges = zip(self._wanted, box.offset, box.stop, strict=True)
        places = [slice(*np.searchsorted(indices, (start, stop))) for indices, start, stop in edges]
        picks = [
            w[place] - at for w, place, at in zip(self._wanted, places, box.offset, strict=True)
        ]
        if all(map(len, picks)):
            write(data := scratch_array("pick", box.size, self._out.dtype))
            self._out[tuple(places)] = data[np.ix_(*picks)]
