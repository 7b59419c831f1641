"""The kinds of thing in a state: tensors, modules, optimizers, generators and other objects."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from zshard.browse.lazy import LazyArray, as_dask
from zshard.engine.buffers import HostBuffer
from zshard.engine.held import Held, place
from zshard.errors import UnsupportedValueError
from zshard.format import dtypes
from zshard.format import tree as trees
from zshard.geometry.layout import Shard
from zshard.geometry.sharded import Sharded
from zshard.pytorch.optional import is_a
from zshard.state.markers import Merged, PerRank, is_module, is_optimizer

if TYPE_CHECKING:
    from zshard.pytorch.modules import ModuleView


def is_torch_tensor(value: object) -> bool:
    return is_a(value, "torch", "Tensor")


def is_lazy(value: object) -> bool:
    return isinstance(value, LazyArray) or is_a(value, "dask.array", "Array")


def is_tensor(value: object) -> bool:
    return is_torch_tensor(value) or isinstance(value, np.ndarray | Sharded) or is_lazy(value)


def is_parameter(value: object) -> bool:
    return is_a(value, "torch.nn", "Parameter")


def is_sharded(value: object) -> bool:
    if is_torch_tensor(value):
        from zshard.pytorch.tensors import is_distributed

        return is_distributed(value)
    return isinstance(value, Sharded)


def modules_in(value: Any) -> list[Any]:
    parts = value.parts if isinstance(value, Merged) else [value]
    return parts if is_module(parts[0]) else []


def optimizers_in(value: Any) -> list[Any]:
    parts = value.parts if isinstance(value, Merged) else [value]
    if not is_optimizer(parts[0]):
        return []
    from zshard.pytorch.optimizers import goes_by_parameter

    if all(map(goes_by_parameter, parts)):
        return parts
    if isinstance(value, Merged):
        raise UnsupportedValueError(f"{value} has an optimizer whose state is not by parameter")
    return []  # it is saved like any other object with a state dict


def is_stateful(value: Any) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def generator_methods(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """How to get and set the state of a random generator."""
    if is_a(value, "torch", "Generator") or isinstance(value, np.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    if type(value) is random.Random:
        return value.getstate, value.setstate
    return None


def try_generator_state(generator: Any, state: Any) -> None:
    """Set the state of a copy, to learn whether it fits before anything is changed."""
    methods = generator_methods(copy.deepcopy(generator))
    assert methods is not None
    methods[1](state)


def is_filled_in_place(value: Any) -> bool:
    if isinstance(value, PerRank | Merged):
        return True
    return is_tensor(value) or is_stateful(value) or generator_methods(value) is not None


class ModuleIndex:
    """The modules of a state by name, which give its optimizers' parameters their names."""

    def __init__(self, state: Any) -> None:
        self._views: dict[int, ModuleView] = {}
        self._trees: list[tuple[trees.Path, Any]] = [((), state)]

    def include(self, path: trees.Path, state_dict: Any) -> Any:
        """Also look in an object's state dict, and return it."""
        self._trees.append((path, state_dict))
        return state_dict

    def views(self, modules: list[Any]) -> list[ModuleView]:
        from zshard.pytorch.modules import ModuleView

        for module in modules:
            if id(module) not in self._views:
                self._views[id(module)] = ModuleView(module)
        return [self._views[id(module)] for module in modules]

    def by_name(self) -> dict[str, list[ModuleView]]:
        found = {}
        for path, leaf in (pair for base, tree in self._trees for pair in trees.leaves(tree, base)):
            if modules := modules_in(leaf.value if isinstance(leaf, PerRank) else leaf):
                found[trees.name_of(path)] = self.views(modules)
        return found


def hold(name: str, value: Any) -> Held:
    """Describe anything that `is_tensor`."""
    try:
        if is_torch_tensor(value):
            from zshard.pytorch import tensors

            return tensors.hold(name, value)
        if isinstance(value, Sharded):
            shards = [(offset, hold(name, data)) for offset, data in value.shards.items()]
            return Held.of_shards(name, value.shape, shards, id(value))
        return _hold_lazy(value) if is_lazy(value) else _hold_array(value)
    except UnsupportedValueError as error:
        if repr(name) in str(error):
            raise
        raise UnsupportedValueError(f"cannot use {name!r}: {error}") from None


def _hold_array(value: Any) -> Held:
    if not isinstance(value, np.ndarray) or is_a(value, "numpy.ma", "MaskedArray"):
        raise UnsupportedValueError(f"a {type(value).__name__} is not a plain tensor or array")
    array, dtype = np.asarray(value), dtypes.of_numpy(value.dtype)
    start = array.__array_interface__["data"][0] if array.size else id(value)
    pieces = place(Shard.whole(array.shape), HostBuffer(array, dtype))
    memory = start, array.shape, array.strides, array.dtype
    return Held(array.shape, dtype, "numpy", pieces, memory, whole=True)


def _hold_lazy(value: Any) -> Held:
    if isinstance(value, LazyArray):
        array = value._array
        lazy, dtype, framework = as_dask(array, array.dtype), array.dtype, array.framework
    else:
        lazy, dtype, framework = value, dtypes.of_numpy(value.dtype), "numpy"
    if any(np.isnan(length) for length in lazy.shape):
        raise UnsupportedValueError("its chunk sizes are unknown; call compute_chunk_sizes() first")
    shape = tuple(map(int, lazy.shape))
    return Held(shape, dtype, framework, [], lazy.name, whole=True, lazy=lazy)
