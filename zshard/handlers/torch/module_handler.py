"""Modules, which are stored as their state dicts under the names of the unwrapped model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from torch import nn

from zshard.errors import MismatchError
from zshard.handlers import table
from zshard.handlers.base import MergeableHandler
from zshard.handlers.context import LoadContext, SaveContext, StateIndex
from zshard.handlers.markers import Merged, PerRank
from zshard.handlers.stored import Dict, lookup, unclaimed
from zshard.handlers.torch.modules import ModuleAdapter, split_unexpected
from zshard.tree.trees import Group, Path, name_of


class ModuleHandler(MergeableHandler[nn.Module]):
    def expand_parts(self, parts: list[nn.Module], path: Path, context: SaveContext) -> object:
        entries = Group()
        for adapter in _adapters(context.index, parts):
            wait_before_collectives([adapter], context)
            context.trust_copies(adapter.replicated(context.world_size))
            for name, value in adapter.entries_to_save().items():
                first = entries.setdefault(name, value)
                if first is not value and not context.are_same(first, value, (*path, name)):
                    raise MismatchError(
                        f"two merged modules have different values for {name_of((*path, name))!r}. "
                        "Keep each layer's name from the whole model, as an nn.ModuleDict does, "
                        "so that none repeats"
                    )
        return context.expand(entries, path)

    def bind_parts(
        self, parts: list[nn.Module], stored: Dict, path: Path, context: LoadContext
    ) -> Callable[[], None]:
        adapters = _adapters(context.index, parts)
        bindings = [_ModuleBinding(adapter, stored, path, context) for adapter in adapters]
        spare = unclaimed(stored, (name for binding in bindings for name in binding.entries))
        unknown, elsewhere = split_unexpected(adapters, map(str, spare))
        context.problems.unknown += [name_of((*path, name)) for name in unknown]
        size = context.world_size
        if elsewhere and (size == 1 or any(adapter.spans(size) for adapter in adapters)):
            context.problems.other_stages += [name_of((*path, name)) for name in elsewhere]

        def restore() -> None:
            for binding in bindings:
                binding.restore()

        return restore


class _ModuleBinding:
    def __init__(
        self, adapter: ModuleAdapter, stored: Dict, path: Path, context: LoadContext
    ) -> None:
        targets, self._load = adapter.entries_to_load()
        self.entries = {
            name: context.bind(
                target, lookup(stored, name), (*path, name), loose=adapter.adapts(name)
            )
            for name, target in targets.items()
        }
        context.watch_meta_tensors(partial(_meta_names, adapter, path))

    def restore(self) -> None:
        loaded = {name: finish() for name, finish in self.entries.items()}
        try:
            self._load(loaded)
        except RuntimeError as error:
            raise MismatchError(f"the module refused its loaded state: {error}") from error


def _meta_names(adapter: ModuleAdapter, path: Path) -> Iterator[str]:
    return (name_of((*path, name)) for name, tensor in adapter.own_tensors() if tensor.is_meta)


def _adapters(index: StateIndex, modules: list[nn.Module]) -> list[ModuleAdapter]:
    return [index.adapter(ModuleAdapter, module) for module in modules]


def modules_by_name(index: StateIndex) -> dict[str, list[ModuleAdapter]]:
    """The modules of a state, which give its optimizers' parameters their names."""
    found = {}
    for path, leaf in index.leaves():
        value = leaf.value if isinstance(leaf, PerRank) else leaf
        parts = value.parts if isinstance(value, Merged) else [value]
        if modules := [part for part in parts if isinstance(part, nn.Module)]:
            found[name_of(path)] = _adapters(index, modules)
    return found


def wait_before_collectives(adapters: list[ModuleAdapter], context: SaveContext) -> None:
    """FSDP1 runs collectives to get its state. They would hang if a rank never joined the save."""
    if any(adapter.flat for adapter in adapters):
        context.wait_for_ranks()


table.register(ModuleHandler(), nn.Module)
