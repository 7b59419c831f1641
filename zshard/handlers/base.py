"""What a handler does: describe a leaf for a save, bind it for a load, and finish that load."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from zshard.engine.array import Array
from zshard.errors import UnsupportedValueError
from zshard.geometry.box import Shape
from zshard.handlers.context import LoadContext, SaveContext
from zshard.handlers.finish import Constant, Finish
from zshard.handlers.markers import Merged
from zshard.handlers.shards import LocalShards
from zshard.handlers.stored import Dict, is_dict
from zshard.spec.dtypes import DType
from zshard.spec.manifest import Framework
from zshard.tree.trees import Path, name_of

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


class Handler(ABC, Generic[T]):
    """Saves and loads one kind of value. One instance serves every save, so it keeps no state."""

    is_composite: ClassVar[bool] = False  # it is a tensor, but is stored as a dict of tensors
    sees_all_ranks: ClassVar[bool] = False  # `bind` gets RankValues, not only this rank's value

    def accepts(self, value: object) -> bool:
        """False passes a value of the registered type on to the handler of a base class."""
        return True

    @abstractmethod
    def expand(self, value: T, path: Path, context: SaveContext) -> object:
        """What to save for the value: built-in containers of tensors and plain values."""

    @abstractmethod
    def bind(
        self, target: T, stored: object, path: Path, context: LoadContext, loose: bool
    ) -> Finish:
        """Plan the reads and report the problems, but change nothing until the `Finish` is called.

        With `loose`, the result has the stored structure, and the target only offers memory to
        fill.
        """

    def loads_in_place(self, value: T) -> bool:
        """Whether a load changes the value in place. Otherwise it replaces the value."""
        return True

    def is_learned(self, value: T) -> bool:
        """Whether it is a result of training, so that no other rank's value may replace it."""
        return False

    def is_sharded(self, value: T) -> bool:
        """Whether it is this rank's part of a global tensor."""
        return False

    def is_required(self, value: T) -> bool:
        """Whether it is an error for it not to be stored. Otherwise a load may drop it."""
        return self.loads_in_place(value)

    def has_members(self, value: T) -> bool:
        """Whether select= can choose names inside it without choosing all of it."""
        return False

    def outline(self, value: T) -> object:
        """For a value that is stored under several names, a tree with those names."""
        return None


class TensorHandler(Handler[T]):
    """The handler of a type that is stored as one array. Only `describe` has to be written."""

    allocates: ClassVar[Framework | None] = None  # the framework= whose new tensors it makes

    @abstractmethod
    def describe(self, name: str, tensor: T) -> LocalShards:
        """The tensor's global shape, and the memory that holds this rank's boxes of it."""

    def allocate(self, shape: Shape, dtype: DType, device: torch.device | None) -> T:
        """A new, unfilled tensor. Needed only with `allocates`."""
        raise NotImplementedError

    def materialise(self, name: str, aliases: list[T], device: torch.device | None) -> None:
        """Give the aliases one memory. Needed only if `describe` can say `meta`."""
        raise NotImplementedError

    def finish(self, tensors: list[T]) -> None:
        """Called after a load's reads, even if they failed, with the tensors that it wrote to."""

    def local_shards(self, name: str, tensor: T) -> LocalShards:
        """`describe`, with the tensor's name in any refusal."""
        try:
            return self.describe(name, tensor)
        except UnsupportedValueError as error:
            if repr(name) in str(error):
                raise
            raise UnsupportedValueError(f"cannot use {name!r}: {error}") from None

    def expand(self, value: T, path: Path, context: SaveContext) -> object:
        return value  # it is described later, and only if select= keeps it

    def bind(
        self, target: T, stored: object, path: Path, context: LoadContext, loose: bool
    ) -> Finish:
        shards = self.local_shards(name_of(path), target)
        if shards.lazy is not None:  # it has no memory to fill
            return Constant(context.fresh(stored, path))
        context.found += 1
        if isinstance(stored, Array) and stored.shape == shards.shape:
            return self.bind_array(target, shards, stored, path, context)
        name, resizing = name_of(path), context.resizing
        if loose and shards.whole and not self.is_learned(target) and not resizing.names(name):
            return Constant(context.fresh(stored, path))
        if isinstance(stored, Array) and resizing.takes(name, stored, shards):
            return self.bind_array(target, shards, stored, path, context)
        context.misfit(path, stored, f"a tensor of shape {shards.shape}")
        return Constant(target)

    def bind_array(
        self, target: T, shards: LocalShards, array: Array, path: Path, context: LoadContext
    ) -> Finish:
        """Bind the target to a stored array of its shape, or of one that resize= allows."""
        if misfit := context.reads.fill(name_of(path), array, target, shards):
            context.problems.misfits.append(misfit)
        return Constant(target)

    def is_required(self, value: T) -> bool:
        return self.is_learned(value) or self.is_sharded(value)


class MergeableHandler(Handler[T]):
    """The handler of a type that is stored as a dict by name, which `Merged` parts can share."""

    @abstractmethod
    def expand_parts(self, parts: list[T], path: Path, context: SaveContext) -> object:
        """`expand`, for one value or for all of a `Merged`."""

    @abstractmethod
    def bind_parts(
        self, parts: list[T], stored: Dict, path: Path, context: LoadContext
    ) -> Callable[[], None]:
        """`bind`, for one value or for all of a `Merged`. The result restores them."""

    def check_merged(self, merged: Merged) -> None:
        """Raise if these parts cannot share one dict."""

    def expand(self, value: T, path: Path, context: SaveContext) -> object:
        return self.expand_parts([value], path, context)

    def bind(
        self, target: T, stored: object, path: Path, context: LoadContext, loose: bool
    ) -> Finish:
        return self.bind_as_one(target, [target], stored, path, context)

    def bind_as_one(
        self, target: T | Merged, parts: list[T], stored: object, path: Path, context: LoadContext
    ) -> Finish:
        if not is_dict(stored):
            context.misfit(path, stored, "a dict")
            return Constant(target)
        restore = self.bind_parts(parts, stored, path, context)

        def finish() -> object:
            restore()
            return target

        return finish

    def is_learned(self, value: T) -> bool:
        return True

    def has_members(self, value: T) -> bool:
        return True
