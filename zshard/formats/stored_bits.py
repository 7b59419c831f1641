"""Arrays whose stored bits differ from their values: byte-swapped, conjugated or negated."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from zshard.engine.array import Array
from zshard.engine.scratch import NDArray
from zshard.engine.views.elementwise import Elementwise
from zshard.errors import UnsupportedValueError

Edit = Callable[[NDArray], None]  # changes rows of bytes in place, one row for each number


def byte_swapped(array: Array) -> Array:
    parts = 2 if array.dtype.family == "complex" else 1
    return _edited(array, "swap", array.dtype.itemsize // parts, _reverse)


def signs_flipped(array: Array, *, conjugate: bool, negate: bool) -> Array:
    dtype = array.dtype
    if dtype.family == "complex" or dtype.name.endswith("complex32"):
        flips = [negate, negate != conjugate]
    elif dtype.family == "float" and not dtype.is_float8:
        flips = [negate]
    else:
        raise UnsupportedValueError(
            f"it is a lazily negated {dtype.name} tensor; call resolve_neg() before saving it"
        )
    size = dtype.itemsize // len(flips)
    mask = b"".join((flip << 8 * size - 1).to_bytes(size, "little") for flip in flips)
    return _edited(array, mask, dtype.itemsize, partial(_toggle, mask))


def _reverse(rows: NDArray) -> None:
    rows.view(f"u{rows.shape[1]}").byteswap(inplace=True)


def _toggle(mask: bytes, rows: NDArray) -> None:
    rows ^= np.frombuffer(mask, np.uint8)


def _apply(edit: Edit, width: int, data: NDArray, out: NDArray) -> None:
    flat = data.reshape(-1)
    edit(flat.view(np.uint8).reshape(-1, width))
    out[...] = flat.reshape(out.shape)


def _edited(array: Array, settings: object, width: int, edit: Edit) -> Array:
    return Elementwise(array, partial(_apply, edit, width), settings, array.dtype)
