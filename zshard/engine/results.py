"""New NumPy arrays for the caller, which a Dask worker can send back."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

import numpy as np

from zshard.engine.scratch import NDArray
from zshard.geometry.box import Shape
from zshard.spec.dtypes import DType


def new_array(shape: Shape, dtype: DType) -> NDArray:
    if dtype.name == "float8_e5m2" and "distributed" in sys.modules:
        _let_distributed_send_float8_e5m2()
    return np.empty(shape, dtype.numpy)


@cache
def _let_distributed_send_float8_e5m2() -> None:
    """distributed sends that dtype as "<f1", which NumPy cannot read. Have it pickle instead."""
    from distributed.protocol.serialize import dask_serialize

    usual = dask_serialize.dispatch(np.ndarray)

    def serialize(array: NDArray, context: Any = None) -> Any:
        if array.dtype.str == "<f1":
            raise NotImplementedError
        return usual(array, context)

    dask_serialize.register(np.ndarray, serialize)
