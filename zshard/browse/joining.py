"""zshard.concatenate and zshard.stack."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from zshard.browse.arguments import dim_of
from zshard.browse.lazy import LazyArray
from zshard.browse.operands import as_array
from zshard.engine import views
from zshard.engine.array import Array
from zshard.errors import UnsupportedValueError


def concatenate(arrays: Iterable[object], dim: int = 0) -> LazyArray:
    """A view of tensors joined end to end along a dim.

    They may come from several checkpoints, and some may be NumPy, Dask or torch arrays.
    """
    name, inputs = _inputs("concatenate", arrays)
    dim = dim_of(inputs[0].name, len(inputs[0].shape), dim)
    return LazyArray(name, views.concatenated(inputs, dim))


def stack(arrays: Iterable[object], dim: int = 0) -> LazyArray:
    """A view of tensors of one shape, joined along a new dim. It takes what `concatenate` does."""
    name, inputs = _inputs("stack", arrays)
    return LazyArray(name, views.stacked(inputs, dim_of(name, len(inputs[0].shape) + 1, dim)))


def _inputs(verb: str, arrays: Iterable[object]) -> tuple[str, list[Array]]:
    is_list = isinstance(arrays, Iterable) and not isinstance(arrays, Mapping)
    given = list(arrays) if is_list else []
    if not (lazy := [each for each in given if isinstance(each, LazyArray)]):
        raise UnsupportedValueError(
            f"zshard.{verb} takes a list with at least one tensor of an opened checkpoint"
        )
    store = lazy[0]._array.store
    inputs = [as_array(f"input {at}", each, store) for at, each in enumerate(given)]
    return f"{verb}({lazy[0].name}, …)", inputs
