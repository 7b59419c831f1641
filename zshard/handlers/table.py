"""The table from types to their handlers.

Every `*_handler.py` in this folder is imported at the first look-up. A subfolder is named for a
library, such as torch, and its handlers are imported only once that library is needed.
"""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from zshard.errors import UnsupportedValueError
from zshard.handlers.base import Handler, TensorHandler
from zshard.handlers.optional import imported_class
from zshard.handlers.shards import LocalShards
from zshard.handlers.value_handler import PlainValueHandler
from zshard.spec.manifest import Framework


class TypeName(NamedTuple):
    """A class in a module that zshard must not import, since it is slow or optional."""

    module: str
    name: str


_handlers: dict[type | TypeName, tuple[Handler[Any], ...]] = {}
_allocators: dict[Framework, TensorHandler[Any]] = {}
_PLAIN = PlainValueHandler()


def register(handler: Handler[Any], *types: type | TypeName) -> None:
    """Use a handler for these types and their subclasses. Later handlers are asked first."""
    _handlers.update({kind: (handler, *_handlers.get(kind, ())) for kind in types})
    if isinstance(handler, TensorHandler) and handler.allocates is not None:
        _allocators[handler.allocates] = handler
    _candidates.cache_clear()


def handler_for(value: object) -> Handler[Any]:
    """The handler of the nearest base class that accepts the value, or that of plain values."""
    kind: type = value.__class__  # unlike type(), this sees through a proxy, as isinstance does
    for handler in _candidates(kind):
        if handler.accepts(value):
            return handler
    return _PLAIN


def allocator_for(framework: Framework) -> TensorHandler[Any]:
    if framework not in _allocators:
        _import_handlers_for(framework)
    return _allocators[framework]


def tensor_handler_for(name: str, value: object) -> TensorHandler[Any]:
    if (handler := handler_for(value)).is_composite:
        raise UnsupportedValueError(
            f"cannot use {name!r} here: this {type(value).__name__} is made of several tensors. "
            "Give it to save_sharded or load_sharded, alone or in a DTensor"
        )
    if not isinstance(handler, TensorHandler):
        raise UnsupportedValueError(
            f"cannot use {name!r}: a {type(value).__name__} is not a plain tensor or array"
        )
    return handler


def local_shards(name: str, tensor: object) -> LocalShards:
    return tensor_handler_for(name, tensor).local_shards(name, tensor)


def is_tensor(value: object) -> bool:
    return isinstance(handler_for(value), TensorHandler)


def is_loaded_in_place(value: object) -> bool:
    return handler_for(value).loads_in_place(value)


def is_required(value: object) -> bool:
    return handler_for(value).is_required(value)


# dask.utils.Dispatch would not do. It caches its answers as if they were registrations. Once it has
# seen a plain mixin, it gives that mixin's handler to a module that inherits from the mixin.
@lru_cache(maxsize=1024)
def _candidates(kind: type) -> tuple[Handler[Any], ...]:
    for base in kind.__mro__:
        _import_handlers_for(str(base.__module__).partition(".")[0])
    known = {_imported(key): handlers for key, handlers in _handlers.copy().items()}
    return tuple(handler for base in kind.__mro__ for handler in known.get(base, ()))


def _imported(key: type | TypeName) -> type | None:
    return imported_class(*key) if isinstance(key, TypeName) else key


def _import_handlers_for(library: str) -> None:
    if library in _import_handlers():
        _import_handlers(library)


@cache
def _import_handlers(*subfolder: str) -> frozenset[str]:
    """Import the handlers of one folder, and return the names of the folders in it."""
    found = list(pkgutil.iter_modules([str(Path(__file__).parent.joinpath(*subfolder))]))
    for module in found:
        if module.name.endswith("_handler"):
            importlib.import_module(".".join([__package__, *subfolder, module.name]))
    return frozenset(module.name for module in found if module.ispkg)
