"""A stored array that is read only when it is indexed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from zshard.browse.arguments import (
    Integers,
    dim_of,
    full_shape,
    integer,
    integers,
    split_sizes,
)
from zshard.browse.dask_array import Chunks, as_dask
from zshard.browse.display import Display, Shown
from zshard.browse.indexing import read_index
from zshard.browse.overview import array_overview
from zshard.browse.plots.grid import draw
from zshard.browse.plots.histogram import hist
from zshard.browse.plots.image import imshow
from zshard.browse.reductions import Axis, reduce
from zshard.engine import views
from zshard.engine.array import Array, ArrayHandle
from zshard.engine.scratch import NDArray
from zshard.errors import Caller, UnsupportedValueError, needing_extra, warn
from zshard.geometry.box import Shape
from zshard.handlers.reads import Device, read_now
from zshard.spec import dtypes

if TYPE_CHECKING:
    import dask.array
    import torch
    from matplotlib.axes import Axes


class LazyArray(Shown, ArrayHandle):
    """One tensor of a checkpoint, or a view. Indexing it reads just that part, and gives NumPy.

    It has a `name`, and `shape`, `ndim`, `size` and `nbytes` as a NumPy array does. Its reductions
    take NumPy's arguments, so `np.std(w)` and the like call them.
    """

    def __init__(self, name: str, array: Array) -> None:
        self.name = name
        self._array = array

    @property
    def shape(self) -> Shape:
        return self._array.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    @property
    def dtype(self) -> np.dtype[np.generic]:
        """Its NumPy dtype. bfloat16 and float8 are those of ml_dtypes."""
        return self._array.dtype.numpy

    @property
    def chunks(self) -> tuple[Shape, ...]:
        """The sizes of the stored shards along each dim, as in a Dask array."""
        return self._array.grid.chunks

    def __getitem__(self, index: object) -> Any:
        return read_index(self._array, index, self._array.dtype)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray:
        if copy is False:
            raise UnsupportedValueError("a stored array cannot be read without a copy")
        return np.asarray(self[...], dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    @property
    def T(self) -> LazyArray:
        """A view with its dims in reverse order."""
        return self._view(views.transposed(self._array, range(self.ndim)[::-1]))

    def transpose(self, *axes: Integers | None) -> LazyArray:
        """A view with its dims in this order, as in NumPy. By default they are reversed."""
        if Caller.here().namespace.get("__name__", "").startswith("numpy."):
            # NumPy's own functions call this method if there is one, and must give NumPy arrays.
            return np.asarray(self).transpose(*axes)  # type: ignore[return-value]
        if not (given := [axis for axis in axes if axis is not None]):
            return self.T
        order = [dim_of(self.name, self.ndim, dim) for dim in integers(given)]
        if order == [0, 1] and len(axes) == self.ndim:
            warn(
                f"this transpose leaves {self.name!r} as it is: it takes the new order of the "
                "dims, as in NumPy, and not two dims to swap. To swap them, use .T"
            )
        return self._view(views.transposed(self._array, order))

    def reshape(self, *shape: Integers) -> LazyArray:
        """A view of the same elements in another shape, in which one length may be -1."""
        return self._view(views.reshaped(self._array, full_shape(integers(shape), self.size)))

    def narrow(self, dim: int, start: int, length: int) -> LazyArray:
        """A view of `length` indices along a dim, from `start`, which may count from the end."""
        dim, start = dim_of(self.name, self.ndim, dim), integer(start)
        start += self.shape[dim] if -self.shape[dim] <= start < 0 else 0
        return self._view(views.narrowed(self._array, dim, start, integer(length)))

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> list[LazyArray]:
        """Views of consecutive parts along a dim. As in torch, one number is each part's size."""
        parts = split_sizes(self.name, self.shape[dim_of(self.name, self.ndim, dim)], sizes)
        starts = itertools.accumulate(parts, initial=0)
        return [self.narrow(dim, start, size) for start, size in zip(starts, parts, strict=False)]

    def astype(self, dtype: object) -> LazyArray:
        """A view as another dtype. Floats may round, but reading one that overflows is an error.

        So is reading an integer that would change. Floats do not become integers.
        """
        return self._view(views.converted(self._array, dtypes.option(dtype)))

    def _view(self, array: Array) -> LazyArray:
        return LazyArray(self.name, array)

    def to_dask(self, *, chunks: Chunks = None, dtype: object = None) -> dask.array.Array:
        """A Dask array with a block for each chunk, or for each 128 MiB of a larger one.

        `chunks` chooses other blocks, as in `dask.array.from_array`. Each reads its own overlaps.
        bfloat16 and float8 are widened to float32, since sums in them go wrong. `dtype` chooses
        another float type, or keeps the stored one.
        """
        stored, option = self._array.dtype, dtypes.float_option(dtype)
        if option is None and stored.name in dtypes.EXTENSION_FLOATS:
            option = dtypes.named("float32")
        wanted = option if option is not None and stored.family == "float" else stored
        return as_dask(self._array, wanted, chunks)

    def to_torch(self, device: Device = None) -> torch.Tensor:
        """All of it as a new torch tensor of the same dtype, by default on the CPU."""
        with needing_extra("torch", "to_torch"):
            import torch  # noqa: F401
        if not self._array.dtype.in_torch:
            raise UnsupportedValueError(
                f"{self.name!r} is {self.dtype}, which torch lacks; index it to get a NumPy array"
            )
        tensor: torch.Tensor = read_now(self._array, framework="torch", device=device)
        return tensor

    def sum(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: NDArray | None = None,
        keepdims: bool = False,
        **options: object,
    ) -> Any:
        """The sum, streamed, in float64. That of integers is exact."""
        return reduce(self._array, "sum", axis, dtype, out, keepdims, options)

    def mean(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: NDArray | None = None,
        keepdims: bool = False,
        **options: object,
    ) -> Any:
        """The mean, streamed, in float64."""
        return reduce(self._array, "mean", axis, dtype, out, keepdims, options)

    def std(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: NDArray | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        **options: object,
    ) -> Any:
        """The standard deviation, streamed, in float64."""
        return reduce(self._array, "std", axis, dtype, out, keepdims, options, ddof)

    def var(
        self,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        out: NDArray | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        **options: object,
    ) -> Any:
        """The variance, streamed, in float64."""
        return reduce(self._array, "var", axis, dtype, out, keepdims, options, ddof)

    def min(
        self,
        axis: Axis = None,
        out: NDArray | None = None,
        keepdims: bool = False,
        **options: object,
    ) -> Any:
        """The least element, streamed. It is NaN if any element is."""
        return reduce(self._array, "min", axis, None, out, keepdims, options)

    def max(
        self,
        axis: Axis = None,
        out: NDArray | None = None,
        keepdims: bool = False,
        **options: object,
    ) -> Any:
        """The greatest element, streamed. It is NaN if any element is."""
        return reduce(self._array, "max", axis, None, out, keepdims, options)

    def plot(self, *, ax: Axes | None = None) -> Axes:
        """Draw the chunk grid, with matplotlib."""
        return draw(self.name, self._array.grid, None, ax)

    def hist(self, bins: int = 100, *, ax: Axes | None = None) -> Axes:
        """Draw a histogram of the finite values, streamed. The title counts NaNs and infinities.

        The counts are on a logarithmic scale. Complex numbers count by their magnitudes.
        """
        return hist(self.name, self._array, bins, ax)

    def imshow(self, *, ax: Axes | None = None) -> Axes:
        """Draw the values as an image, streamed. More dims than two are flattened into two.

        A matrix too large for the axes is pooled: each cell shows the value in its block that is
        furthest from the tensor's mean, or black if the block holds a NaN or an infinity.
        """
        return imshow(self.name, self._array, ax)

    def _display(self) -> Display:
        return array_overview(self.name, self._array)

    def __repr__(self) -> str:
        return f"<LazyArray {self.name!r} {self._array.dtype.name} {self.shape}>"
