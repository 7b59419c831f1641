"""Wrappers that say how a part of a state is to be treated."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from zshard.errors import UnsupportedValueError
from zshard.handlers.optional import is_a
from zshard.tree.trees import Indivisible


class PerRank:
    """A value of which each rank has its own, such as a random generator or a data loader.

    A load at the saved world size gives each rank its own back. At any other size the value stays
    as it is, with a warning. After a load, `value` is the value, `restored` says which of the two
    happened, and `saved` maps each rank of the save to its value, read on demand.
    """

    def __init__(self, value: object) -> None:
        self.value: Any = value
        self.restored = False
        self.saved: Mapping[int, Any] = {}

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


@dataclass
class PerRankTree(Indivisible):
    """What a save makes of a `PerRank`: a subtree that each rank writes for itself."""

    tree: object

    def outline(self) -> object:
        return self.tree


class Trainable:
    """A module's buffers, and those of its parameters that require grad, such as LoRA's.

    They are stored under the module's usual names, with any extra state. A load never changes a
    frozen parameter, even if the checkpoint has a value for it. A trainable parameter that is not
    stored is an error. `module` may also be a `Merged` of modules.
    """

    def __init__(self, module: object) -> None:
        if not all(map(_is_module, module.parts if isinstance(module, Merged) else [module])):
            raise UnsupportedValueError(f"Trainable takes a module, not a {type(module).__name__}")
        self._module: Any = module

    def __repr__(self) -> str:
        return f"Trainable({type(self._module).__name__})"


class Merged:
    """Several modules, or several optimizers, under one set of names.

    Use it for the pipeline stages that one rank holds, or for optimizers that share a model.
    """

    def __init__(self, parts: Iterable[object]) -> None:
        self.parts: list[Any] = list(parts) if isinstance(parts, Iterable) else []
        if not self.parts or not (
            all(map(_is_module, self.parts)) or all(map(_is_optimizer, self.parts))
        ):
            kinds = [type(part).__name__ for part in self.parts] or type(parts).__name__
            raise UnsupportedValueError(
                f"Merged takes a list of modules, or a list of optimizers, not {kinds}"
            )

    def __repr__(self) -> str:
        return f"Merged([{', '.join(type(part).__name__ for part in self.parts)}])"


class Part(NamedTuple):
    """One module or optimizer of a `Merged` or a `Trainable`."""

    value: object
    only_trainable: bool


def parts_of(value: object, only_trainable: bool = False) -> list[Part]:
    """What is inside any nesting of `Merged` and `Trainable`. Any other value is its own part."""
    if isinstance(value, Trainable):
        return parts_of(value._module, True)
    if isinstance(value, Merged):
        return [part for each in value.parts for part in parts_of(each, only_trainable)]
    return [Part(value, only_trainable)]


def _is_module(value: object) -> bool:
    return isinstance(value, Trainable) or is_a(value, "torch.nn", "Module")


def _is_optimizer(value: object) -> bool:
    return is_a(value, "torch.optim", "Optimizer")
