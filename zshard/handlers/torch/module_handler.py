"""Modules, which are stored as their state dicts under the names of the unwrapped model."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from torch import nn

from zshard.errors import MismatchError
from zshard.handlers import table
from zshard.handlers.base import MergeableHandler
from zshard.handlers.context import LoadContext, SaveContext, StateIndex
from zshard.handlers.markers import PerRank, parts_of
from zshard.handlers.stored import Dict, stored_at, unclaimed
from zshard.handlers.torch import compat, deepspeed, lazy_layers, offloading, stages, versions
from zshard.handlers.torch.custom_loading import CustomLoad
from zshard.handlers.torch.module_binding import ModuleTargets, bind_in_place
from zshard.handlers.torch.modules import ModuleAdapter
from zshard.handlers.torch.pretrained import pretrained_load
from zshard.tree.trees import Group, Path, name_of


class ModuleHandler(MergeableHandler[nn.Module]):
    """Its parts may also be `Trainable`."""

    def expand_parts(self, parts: list[nn.Module], path: Path, context: SaveContext) -> object:
        entries, metadata = Group(), compat.Metadata()
        for adapter, only_trainable in _adapters(context.index, parts):
            wait_before_collectives([adapter], context)
            context.trust_copies(adapter.replicated(context.world_size))
            state, offloaded = adapter.state(), offloading.offloaded(adapter)
            frozen = adapter.frozen(state.entries) if only_trainable else ()
            metadata |= versions.to_save(adapter, state.metadata)
            for name, value in state.entries.items():
                if name in frozen:
                    continue
                if name in offloaded and isinstance(value, torch.Tensor):
                    value = offloaded[name].value().to(value.dtype)
                first = entries.setdefault(name, value)
                if first is not value and not context.are_same(first, value, (*path, name)):
                    raise MismatchError(
                        f"two merged modules have different values for {name_of((*path, name))!r}. "
                        "Keep each layer's name from the whole model, as an nn.ModuleDict does, "
                        "so that none repeats"
                    )
        if metadata and any(map(table.is_tensor, entries.values())):
            return context.expand(compat.with_metadata(entries, metadata), path)
        return context.expand(entries, path)

    def bind_parts(
        self, parts: list[nn.Module], stored: Dict, path: Path, context: LoadContext
    ) -> Callable[[], None]:
        adapters = [adapter for adapter, _ in _adapters(context.index, parts)]
        for adapter in adapters:
            deepspeed.refuse_module(context, path, adapter.own_tensors())
        if pretrained := pretrained_load(adapters, path, context):
            stored = pretrained.converted(stored)
        modules = [
            ModuleTargets(adapter, only_trainable, stored, path, context)
            for adapter, only_trainable in _adapters(context.index, parts)
        ]
        size = context.world_size
        claimed = (name for each in modules for name in (*each.entries, *each.unsaved))
        spare = [str(key) for key in unclaimed(stored, claimed)]
        alone = bool(spare) and (size == 1 or any(adapter.spans(size) for adapter in adapters))
        elsewhere = stages.of_other_stages(adapters, spare, alone)

        steps: list[Callable[[], None]] = []
        offered: set[str] = set()
        for each in modules:
            if pretrained:
                each.frozen |= pretrained.optional
            context.watch_meta_tensors(each.left_on_meta)
            steps += each.free_recurrent_layers()
            if not each.custom or each.adapter.flat:
                _report_code_under_fsdp1(each)
                steps.append(bind_in_place(each))
                continue
            names = [
                n for n in (*spare, *each.unsaved) if n.startswith(each.custom) and n in stored
            ]
            foreign = stages.of_other_stages([each.adapter], names, alone and len(modules) == 1)
            foreign -= each.unsaved.keys()
            # A name that belongs to another of this rank's stages is left for that stage to report.
            offered.update(name for name in names if name in elsewhere or name not in foreign)
            load = CustomLoad(each, names, foreign, warn_of=elsewhere if alone else set())
            steps.append(load.restore)
        for name in (name for name in spare if name not in offered):
            if name not in elsewhere:
                context.problems.unknown.append(name_of((*path, name)))
            elif alone:
                context.problems.other_stages.append(name_of((*path, name)))

        def restore() -> None:
            for step in steps:
                step()
            if pretrained:
                pretrained.finish()

        return restore


def _report_code_under_fsdp1(targets: ModuleTargets) -> None:
    """Report custom loaders under FSDP1. They cannot run, since the targets are flat shards."""
    problems = targets.context.problems
    for prefix, module in targets.adapter.with_wrappers() if targets.adapter.flat else ():
        if not compat.has_custom_loader(module):
            continue
        name = targets.full_name(prefix.rstrip(".") or type(module).__name__)
        if compat.has_custom_saver(module) and not compat.has_torchs_loader(module):
            problems.misfits.append(
                f"{name!r} converts its state as it saves and loads, which cannot be done to "
                "FSDP1's shards; load the model before wrapping it, or use fully_shard"
            )
        else:
            problems.not_hooked.append(name)


def _adapters(index: StateIndex, values: Iterable[object]) -> list[tuple[ModuleAdapter, bool]]:
    """Each module among or inside the values, and whether it is `Trainable`."""
    return [
        (index.adapter(ModuleAdapter, module), only_trainable)
        for value in values
        for module, only_trainable in parts_of(value)
        if isinstance(module, nn.Module)
    ]


def modules_by_name(index: StateIndex) -> dict[str, list[ModuleAdapter]]:
    """The modules of a state, which give its optimizers' parameters their names and shapes."""
    found: dict[str, list[ModuleAdapter]] = {}
    for path, leaf in index.leaves():
        value = leaf.value if isinstance(leaf, PerRank) else leaf
        for adapter, only_trainable in _adapters(index, [value]):
            found.setdefault(name_of(path), []).append(adapter)
            frozen = adapter.frozen({}) if only_trainable else ()
            lazy_layers.give_shapes(adapter, stored_at(index.stored, path), index.undo, frozen)
    return found


def wait_before_collectives(adapters: list[ModuleAdapter], context: SaveContext) -> None:
    """FSDP1 runs collectives to get its state. They would hang if a rank never joined the save."""
    if any(adapter.flat for adapter in adapters):
        context.wait_for_ranks()


table.register(ModuleHandler(), nn.Module)
