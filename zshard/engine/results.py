"""New NumPy arrays for the caller, which a Dask worker can send back."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, NoReturn, SupportsIndex

import numpy as np

from zshard.engine.scratch import NDArray
from zshard.geometry.box import Shape
from zshard.spec.dtypes import DType


def new_array(shape: Shape, dtype: DType) -> NDArray:
    array = np.empty(shape, dtype.numpy)
    return _sendable(array) if dtype.name == "float8_e5m2" and is_on_worker() else array


def is_on_worker() -> bool:
    """Whether this thread runs a task of a Dask cluster."""
    if "distributed" not in sys.modules:
        return False
    from distributed import get_worker

    try:
        return get_worker() is not None
    except ValueError:
        return False


class SendableArray(np.ndarray[Any, Any]):
    """An array that distributed pickles.

    Its serialiser for plain arrays describes float8_e5m2 as "<f1", which NumPy cannot read back.
    """

    def __reduce_ex__(self, protocol: SupportsIndex, /) -> tuple[Any, ...]:
        return _sendable, (self.view(np.ndarray),)

    def __array_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Iterable[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        # Dask joins blocks with np.concatenate, which would return a plain array.
        result = super().__array_function__(func, types, args, kwargs)
        return _sendable(result) if isinstance(result, np.ndarray) else result


def _sendable(array: NDArray) -> NDArray:
    if array.dtype.str != "<f1":
        return np.asarray(array)
    if "distributed" in sys.modules:
        _prefer_pickle()
    return array.view(SendableArray)


@cache
def _prefer_pickle() -> None:
    from distributed.protocol.serialize import dask_serialize

    def decline(array: SendableArray) -> NoReturn:
        raise NotImplementedError

    dask_serialize.register(SendableArray, decline)
