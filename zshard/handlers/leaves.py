"""The kinds of thing in a state: tensors, modules, optimizers, generators and other objects."""

from __future__ import annotations

import copy
import itertools
import random
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from zshard.engine.array import ArrayHandle
from zshard.engine.buffers import HostBuffer
from zshard.errors import UnsupportedValueError
from zshard.geometry.grid import Grid
from zshard.geometry.layout import Shard
from zshard.geometry.sharded import Sharded
from zshard.handlers.markers import Merged, PerRank, is_module, is_optimizer
from zshard.handlers.optional import is_a
from zshard.handlers.shards import Lazy, LocalShards, place
from zshard.spec import dtypes
from zshard.tree import trees

if TYPE_CHECKING:
    from zshard.handlers.torch.modules import ModuleAdapter


def is_torch_tensor(value: object) -> bool:
    return is_a(value, "torch", "Tensor")


def is_lazy(value: object) -> bool:
    return isinstance(value, ArrayHandle) or is_a(value, "dask.array", "Array")


def is_tensor(value: object) -> bool:
    return is_torch_tensor(value) or isinstance(value, np.ndarray | Sharded) or is_lazy(value)


def is_parameter(value: object) -> bool:
    return is_a(value, "torch.nn", "Parameter")


def is_sharded(value: object) -> bool:
    if is_torch_tensor(value):
        from zshard.handlers.torch.tensors import is_distributed

        return is_distributed(value)
    return isinstance(value, Sharded)


def modules_in(value: Any) -> list[Any]:
    parts = value.parts if isinstance(value, Merged) else [value]
    return parts if is_module(parts[0]) else []


def optimizers_in(value: Any) -> list[Any]:
    parts = value.parts if isinstance(value, Merged) else [value]
    if not is_optimizer(parts[0]):
        return []
    from zshard.handlers.torch.optimizers import goes_by_parameter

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
        self._views: dict[int, ModuleAdapter] = {}
        self._trees: list[tuple[trees.Path, Any]] = [((), state)]

    def include(self, path: trees.Path, state_dict: Any) -> Any:
        """Also look in an object's state dict, and return it."""
        self._trees.append((path, state_dict))
        return state_dict

    def views(self, modules: list[Any]) -> list[ModuleAdapter]:
        from zshard.handlers.torch.modules import ModuleAdapter

        for module in modules:
            if id(module) not in self._views:
                self._views[id(module)] = ModuleAdapter(module)
        return [self._views[id(module)] for module in modules]

    def by_name(self) -> dict[str, list[ModuleAdapter]]:
        found = {}
        for path, leaf in (pair for base, tree in self._trees for pair in trees.leaves(tree, base)):
            if modules := modules_in(leaf.value if isinstance(leaf, PerRank) else leaf):
                found[trees.name_of(path)] = self.views(modules)
        return found


def hold(name: str, value: Any) -> LocalShards:
    """Describe anything that `is_tensor`."""
    try:
        if is_torch_tensor(value):
            from zshard.handlers.torch import tensors

            return tensors.hold(name, value)
        if isinstance(value, Sharded):
            shards = [(offset, hold(name, data)) for offset, data in value.shards.items()]
            return LocalShards.of_shards(name, value.shape, shards, id(value))
        return _hold_lazy(value) if is_lazy(value) else _hold_array(value)
    except UnsupportedValueError as error:
        if repr(name) in str(error):
            raise
        raise UnsupportedValueError(f"cannot use {name!r}: {error}") from None


def _hold_array(value: Any) -> LocalShards:
    if not isinstance(value, np.ndarray) or is_a(value, "numpy.ma", "MaskedArray"):
        raise UnsupportedValueError(f"a {type(value).__name__} is not a plain tensor or array")
    array, dtype = np.asarray(value), dtypes.of_numpy(value.dtype)
    start = array.__array_interface__["data"][0] if array.size else id(value)
    pieces = place(Shard.whole(array.shape), HostBuffer(array, dtype))
    memory = start, array.shape, array.strides, array.dtype
    return LocalShards(array.shape, dtype, "numpy", pieces, memory, whole=True)


def _hold_lazy(value: Any) -> LocalShards:
    if isinstance(value, ArrayHandle):
        array = value._array
        lazy = Lazy(array, array.grid, array.token)
        return LocalShards(
            array.shape, array.dtype, array.framework, [], lazy.token, whole=True, lazy=lazy
        )
    if any(np.isnan(length) for length in value.shape):
        raise UnsupportedValueError("its chunk sizes are unknown; call compute_chunk_sizes() first")
    shape, dtype = tuple(map(int, value.shape)), dtypes.of_numpy(value.dtype)
    lazy = Lazy(value, Grid.from_cuts(shape, map(itertools.accumulate, value.chunks)), value.name)
    return LocalShards(shape, dtype, "numpy", [], lazy.token, whole=True, lazy=lazy)
