"""Modules as named tensors, with no trace of the wrappers around them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from zshard.geometry.box import Shape
from zshard.geometry.sharded import Sharded
from zshard.handlers.optional import is_a
from zshard.handlers.torch import compat, fsdp1
from zshard.handlers.torch.tensors import is_dtensor, is_sharded_tensor, local_shards

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Parameter(NamedTuple):
    """A parameter of the model, or this rank's part of one, in a tensor that an optimizer steps."""

    names: list[str]
    shape: Shape
    # Finds the parameter's elements in any tensor shaped like the stepped one, such as a moment.
    view: Callable[[torch.Tensor], torch.Tensor | Sharded]


class ModuleAdapter:
    """A module's tensors, under the names that they would have with no wrappers."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._wrappers: list[nn.Module] = []
        self.submodules = dict(self._walk(module, ""))
        for member in self.submodules.values():
            # After a forward with no backward, FSDP2's root shows gathered parameters.
            if is_a(member, "torch.distributed.fsdp", "FSDPModule"):
                member.reshard()  # type: ignore[operator]
        self.flat = fsdp1.flat_parameters(self._wrappers, self.submodules)

    def _walk(self, module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        while child := compat.wrapped_child(module):
            self._wrappers.append(module)
            module = getattr(module, child)
        yield prefix, module
        for name, member in compat.children(module).items():
            if member is not None:
                yield from self._walk(member, f"{prefix}{name}.")

    def clean(self, key: str) -> str:
        """A state dict key without the levels that wrappers add. Some wrappers add none."""
        if not self._wrappers:
            return key
        module: nn.Module | None = self.module
        kept = []
        for level in key.split("."):
            while module is not None and (child := compat.wrapped_child(module)):
                module = getattr(module, child)
                if level == child:
                    break
            else:
                kept.append(level)
                module = None if module is None else compat.children(module).get(level)
        return ".".join(kept)

    def entries_to_save(self) -> dict[str, object]:
        with fsdp1.sharded_state(self.module) if self.flat else nullcontext():
            entries = self.module.state_dict(keep_vars=not self.flat)
        return {self.clean(key): value for key, value in entries.items()}

    def entries_to_load(self) -> tuple[dict[str, object], Callable[[Mapping[str, object]], None]]:
        """The targets by name, and what to call with their values once they are loaded."""
        if self.flat:
            return fsdp1.targets(self.flat, self.submodules)
        entries = self.module.state_dict(keep_vars=True)
        keys = {self.clean(key): key for key in entries}

        def finish(loaded: Mapping[str, object]) -> None:
            for name, value in loaded.items():
                entries[keys[name]] = value
            # A ShardedTensor is already filled, and some cannot be copied onto themselves.
            for key in [key for key, value in entries.items() if is_sharded_tensor(value)]:
                del entries[key]
            self.module.load_state_dict(entries, strict=False)

        return {name: entries[key] for name, key in keys.items()}, finish

    def adapts(self, name: str) -> bool:
        """Whether an entry may be loaded with another shape, as an observer's buffers may."""
        prefix, dot, leaf = name.rpartition(".")
        owner = self.submodules.get(prefix + dot)
        return leaf == compat.EXTRA_STATE or (owner is not None and compat.has_custom_loader(owner))

    def spans(self, world_size: int) -> bool:
        """Whether every rank holds this module, so that there is no other pipeline stage."""
        meshes = (t.device_mesh for _, t in self.own_tensors() if is_dtensor(t))
        return bool(self.replicated(world_size)) or any(m.size() >= world_size for m in meshes)

    def own_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Every parameter and buffer by name, those that a state dict leaves out too."""
        for prefix, module in self.submodules.items():
            for name, tensor in compat.direct_tensors(module):
                if tensor is not None:
                    yield prefix + name, tensor

    def parameters(self) -> dict[int, list[Parameter]]:
        """What each tensor that an optimizer may hold contains, by the tensor's id."""
        found: dict[int, list[Parameter]] = {}
        for part in self.flat:
            for tensor, view in part.holders():
                parameter = Parameter(part.names, part.member.shape, view)
                found.setdefault(id(tensor), []).append(parameter)
        flattened = set(found)
        for name, tensor in self.own_tensors():
            if id(tensor) in flattened:
                continue
            if id(tensor) in found:
                found[id(tensor)][0].names.append(name)
                continue
            names, shape = [name], tuple(tensor.size())
            found[id(tensor)] = [Parameter(names, shape, lambda like: like)]
            if is_sharded_tensor(tensor):
                for offset, local in local_shards(tensor, (0,) * len(shape)):
                    found[id(local)] = [Parameter(names, shape, partial(_one_shard, shape, offset))]
        return found

    def replicated(self, world_size: int) -> set[int]:
        """The ids of parameters that DDP keeps equal on every rank."""
        return {
            id(parameter)
            for wrapper in self._wrappers
            if isinstance(wrapper, nn.parallel.DistributedDataParallel)
            and wrapper.process_group.size() >= world_size
            for name, parameter in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }


def _one_shard(shape: Shape, offset: Shape, local: torch.Tensor) -> Sharded:
    return Sharded(shape, {offset: local})


def split_unexpected(
    adapters: list[ModuleAdapter], names: Iterable[str]
) -> tuple[list[str], list[str]]:
    """Sort stored names that have no target into mistakes, and parts of other pipeline stages."""
    names = list(names)
    modules = {prefix: each for adapter in adapters for prefix, each in adapter.submodules.items()}
    # A tensor that exists but is no target is a buffer that is not persistent.
    existing = {name for each in adapters for name, _ in each.own_tensors()} if names else set()
    unknown: list[str] = []
    elsewhere: list[str] = []
    for name in names:
        if name not in existing:
            (elsewhere if _was_removed(name, modules) else unknown).append(name)
    return unknown, elsewhere


def _was_removed(name: str, modules: Mapping[str, nn.Module]) -> bool:
    """Whether a name is missing in one of the ways that pipeline stages drop parts of a model.

    They delete a child of the root or of a container, or replace one with None or Identity.
    """
    levels = name.split(".")
    prefixes = ["".join(f"{level}." for level in levels[:n]) for n in range(len(levels))]
    depth = max(n for n, prefix in enumerate(prefixes) if prefix in modules)
    owner = modules[prefixes[depth]]
    if isinstance(owner, nn.Identity):
        return True
    is_root, is_none = depth == 0, getattr(owner, levels[depth], 0) is None
    if depth == len(levels) - 1:  # the module is here, and only its tensor is missing
        return is_root and is_none and bool(compat.children(owner))
    return is_root or is_none or isinstance(owner, _CONTAINERS)
