"""Reducing stored arrays along some axes, a window at a time, without losing precision."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from zshard.engine.array import Array
from zshard.engine.casting import widened
from zshard.engine.executor import compiled
from zshard.engine.planner import ArraySource
from zshard.engine.scheduler import Advance, Work, batched, ignore, run
from zshard.engine.scratch import CACHED_ELEMENTS, NDArray
from zshard.engine.views.base import View
from zshard.geometry.box import Box, Shape

if TYPE_CHECKING:
    from distributed import Client

_SUMMARY_BYTES = 32  # for each element of a result
_WAITING_BYTES = 64 << 20  # the most that the summaries of windows take before they are merged
# `batched` fits at most 256 windows in that, which would leave most of a cluster idle.
_MORE_ON_A_CLUSTER = 32
# A thread's buffers take up to 35 MiB, or 50 for a view, and all must fit in 256.
_MOST_THREADS, _MOST_THREADS_FOR_VIEWS = 6, 4

Axes = tuple[int, ...]
Summary = tuple[NDArray, ...]  # of some elements; each array has length 1 along the reduced axes


class Reduction(NamedTuple):
    summarise: Callable[[NDArray, Axes], Summary]
    merge: Callable[[Summary, Summary], Summary]
    # The summary along all axes, from the distinct values and how often each occurs. For a type
    # of 8 or 16 bits, counting those is much faster than computing with every element.
    from_counts: Callable[[NDArray, NDArray], Summary] | None = None


def in_double(values: NDArray) -> NDArray:
    """Floats as float64, and complex numbers as complex128. Integers stay, and so stay exact."""
    if values.dtype.kind in "fc":
        return values.astype(np.result_type(values, np.float64), copy=False)
    return values


def _sum(values: NDArray, axes: Axes) -> Summary:
    if values.dtype.kind in "fc":
        return (in_double(values).sum(axes, keepdims=True),)

    def exact(terms: NDArray) -> NDArray:
        return np.asarray(terms.sum(axes, np.int64, keepdims=True), object)  # Python's integers

    if values.itemsize < 8:
        return (exact(values),)
    return ((exact(values >> 32) << 32) + exact(values & 0xFFFFFFFF),)


def _by(function: np.ufunc) -> Callable[[Summary, Summary], Summary]:
    return lambda first, second: tuple(map(function, first, second))


def _extreme(function: np.ufunc) -> Reduction:
    def summarise(values: NDArray, axes: Axes) -> Summary:
        return (in_double(function.reduce(values, axes, keepdims=True)),)

    return Reduction(summarise, _by(function))


class Moments(NamedTuple):
    """The mean is an offset from one element, so that a large mean cannot hide a small spread."""

    elements: NDArray
    origin: NDArray
    offset: NDArray
    squares: NDArray  # the sum of the squared distances from the mean


def _minus(first: NDArray, second: NDArray) -> NDArray:
    if first.dtype.kind in "iu" and first.itemsize == 8:  # in floats, large neighbours are equal
        distance = np.maximum(first, second).astype("u8") - np.minimum(first, second).astype("u8")
        return np.asarray(np.where(first < second, -1.0, 1.0) * distance)
    difference: NDArray = np.subtract(first, second, dtype=np.result_type(first, np.float64))
    return difference


def _moments(values: NDArray, axes: Axes) -> Summary:
    origin = values[tuple(slice(1 if dim in axes else None) for dim in range(values.ndim))]
    distances = _minus(values, origin)
    offset = distances.mean(axes, keepdims=True)
    distances -= offset
    sizes = np.abs(distances) if distances.dtype.kind == "c" else distances
    # In place, since the page faults of a second large array would double the time.
    squares = np.square(sizes, out=sizes).sum(axes, keepdims=True)
    return Moments(np.full(origin.shape, values.size / origin.size), origin, offset, squares)


def _merge_moments(first: Summary, second: Summary) -> Summary:
    """The pairwise update of Chan, Golub and LeVeque."""
    a, b = Moments(*first), Moments(*second)
    elements = a.elements + b.elements
    gap, share = _minus(b.origin, a.origin) + (b.offset - a.offset), b.elements / elements
    squares = a.squares + b.squares + np.square(np.abs(gap)) * a.elements * share
    return Moments(elements, a.origin, a.offset + gap * share, squares)


SUM = Reduction(_sum, _by(np.add))
MIN, MAX = _extreme(np.minimum), _extreme(np.maximum)
MOMENTS = Reduction(_moments, _merge_moments)


class _Window(NamedTuple):
    number: int  # of its array
    array: Array
    axes: Axes
    box: Box

    @property
    def nbytes(self) -> int:
        return self.box.volume * self.array.dtype.itemsize

    @property
    def waiting_bytes(self) -> int:
        return math.prod(_reduced(self.box.size, self.axes)) * _SUMMARY_BYTES


def summarise(array: Array, reduction: Reduction, axes: Axes) -> Summary:
    """Reduce a numeric array that has dims and elements. Threads do not change the result."""
    (summary,) = summarise_each([(array, axes)], reduction)
    return summary


def summarise_each(
    arrays: Sequence[tuple[Array, Axes]],
    reduction: Reduction,
    client: Client | None = None,
    advance: Advance = ignore,
) -> Iterator[Summary]:
    """Reduce many arrays in one pass. Wherever windows are read, they are merged here, in order.

    Give a `client` only for small summaries, since many more then wait.
    """
    summaries = _window_summaries(arrays, reduction, client, advance)
    for number, pairs in groupby(summaries, lambda pair: pair[0].number):
        array, axes = arrays[number]
        yield _merged(reduction, array.shape, axes, ((window.box, part) for window, part in pairs))


def _windows(arrays: Sequence[tuple[Array, Axes]]) -> Iterator[_Window]:
    for number, (array, axes) in enumerate(arrays):
        # Along short axes a summary is larger than its window, so the window must be smaller.
        length = math.prod(array.shape[dim] for dim in axes)
        itemsize = max(array.dtype.itemsize, _SUMMARY_BYTES // length)
        for window in array.windows(Box.whole(array.shape), itemsize):
            yield _Window(number, array, axes, window.target)


def _window_summaries(
    arrays: Sequence[tuple[Array, Axes]],
    reduction: Reduction,
    client: Client | None,
    advance: Advance,
) -> Iterator[tuple[_Window, Summary]]:
    waiting = _WAITING_BYTES * (1 if client is None else _MORE_ON_A_CLUSTER)
    for windows in batched(_windows(arrays), lambda window: window.waiting_bytes, waiting):
        stores = {window.array.store for window in windows}
        threads = min(max(store.read_threads for store in stores), _MOST_THREADS)
        if any(isinstance(window.array, View) for window in windows):
            threads = min(threads, _MOST_THREADS_FOR_VIEWS)
        most = min(store.task_bytes for store in stores)
        work = [
            Work(partial(_summarise_windows, reduction, batch), sum(w.nbytes for w in batch))
            for batch in batched(windows, lambda window: window.nbytes, most)
        ]
        results = run("reduce", work, threads=threads, client=client, advance=advance)
        yield from zip(windows, (summary for batch in results for summary in batch), strict=True)


def _summarise_windows(
    reduction: Reduction, windows: list[_Window], advance: Advance
) -> list[Summary]:
    summaries = []
    for window in windows:
        summaries.append(_summarise_window(reduction, window))
        advance(window.nbytes)
    return summaries


def _summarise_window(reduction: Reduction, window: _Window) -> Summary:
    _, array, axes, box = window
    data = ArraySource(array, array.dtype).fetch(box)
    if reduction.from_counts and len(axes) == data.ndim and 256**data.itemsize <= data.size:
        patterns, counts = _count_patterns(data)
        with np.errstate(all="ignore"):
            return reduction.from_counts(widened(patterns, array.dtype), counts)
    parts = (
        (part, reduction.summarise(widened(data[part.slices], array.dtype), axes))
        for part in Box.whole(box.size).split(CACHED_ELEMENTS)
    )
    return _merged(reduction, box.size, axes, parts)


def _count_patterns(data: NDArray) -> tuple[NDArray, NDArray]:
    """The distinct bit patterns in carrier data, and how often each occurs."""
    flat, counts = data.reshape(-1), np.zeros(256**data.itemsize, np.int64)
    if compiled.is_built:
        compiled.kernel.count_patterns(flat, counts)
    else:
        np.add.at(counts, flat, 1)
    (patterns,) = counts.nonzero()
    return patterns.astype(data.dtype), counts[patterns]


@np.errstate(all="ignore")
def _merged(
    reduction: Reduction, shape: Shape, axes: Axes, parts: Iterable[tuple[Box, Summary]]
) -> Summary:
    """Join the summaries of boxes that cover a shape, and that come in row-major order."""
    total: Summary = ()
    for box, part in parts:
        total = total or tuple(np.empty(_reduced(shape, axes), each.dtype) for each in part)
        place = tuple(slice(None) if dim in axes else at for dim, at in enumerate(box.slices))
        if any(box.offset[dim] for dim in axes):  # an earlier box has begun this part of the result
            part = reduction.merge(tuple(each[place] for each in total), part)
        for whole, each in zip(total, part, strict=True):
            whole[place] = each
    return total


def _reduced(shape: Shape, axes: Axes) -> Shape:
    return tuple(1 if dim in axes else length for dim, length in enumerate(shape))
