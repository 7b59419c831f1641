"""Modules as named tensors, with no trace of the wrappers around them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from zshard.geometry.box import Shape
from zshard.geometry.sharded import Sharded
from zshard.handlers.optional import is_a
from zshard.handlers.torch import fsdp1
from zshard.handlers.torch.tensors import is_dtensor, is_sharded_tensor, local_shards

EXTRA_STATE = "_extra_state"

# Known by type: a model may have a real child named `module`.
_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", "_fsdp_wrapped_module"),
    ("lightning.fabric.wrappers", "_FabricModule", "_forward_module"),
    ("lightning_fabric.wrappers", "_FabricModule", "_forward_module"),
)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_WRAPPED = frozenset(child for _, _, child in _WRAPPERS)


def _wrapped_child(module: nn.Module) -> str | None:
    if _WRAPPED.isdisjoint(module._modules):
        return None
    return next((child for where, kind, child in _WRAPPERS if is_a(module, where, kind)), None)


class Parameter(NamedTuple):
    """A parameter, or this rank's part of one, as it lies in a tensor that an optimizer steps."""

    names: list[str]
    shape: Shape
    view: Callable[[torch.Tensor], Any]  # from a tensor shaped like that one, to a leaf of a state


class ModuleAdapter:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._wrappers: list[tuple[str, nn.Module]] = []
        self.submodules = dict(self._walk(module, ""))
        for member in self.submodules.values():
            # After a forward with no backward, FSDP2's root shows gathered parameters.
            if is_a(member, "torch.distributed.fsdp", "FSDPModule"):
                member.reshard()  # type: ignore[operator]
        self.flat = fsdp1.flat_parameters(self._wrappers, self.submodules)

    def _walk(self, module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        while child := _wrapped_child(module):
            self._wrappers.append((prefix, module))
            module = getattr(module, child)
        yield prefix, module
        for name, member in module._modules.items():
            if member is not None:
                yield from self._walk(member, f"{prefix}{name}.")

    def clean(self, key: str) -> str:
        """A state dict key without wrappers' levels, some of which drop theirs already."""
        if not self._wrappers:
            return key
        module: nn.Module | None = self.module
        kept = []
        for level in key.split("."):
            while module is not None and (child := _wrapped_child(module)):
                module = getattr(module, child)
                if level == child:
                    break
            else:
                kept.append(level)
                module = None if module is None else module._modules.get(level)
        return ".".join(kept)

    def entries_to_save(self) -> dict[str, Any]:
        with fsdp1.sharded_state(self.module) if self.flat else nullcontext():
            entries = self.module.state_dict(keep_vars=not self.flat)
        return {self.clean(key): value for key, value in entries.items()}

    def entries_to_load(self) -> tuple[dict[str, Any], Callable[[dict[str, Any]], None]]:
        """The targets by name, and what to call with their values once they are loaded."""
        if self.flat:
            return fsdp1.targets(self.flat, self.submodules)
        entries = self.module.state_dict(keep_vars=True)
        keys = {self.clean(key): key for key in entries}

        def finish(loaded: dict[str, Any]) -> None:
            for name, value in loaded.items():
                entries[keys[name]] = value
            # A ShardedTensor is already filled, and some cannot be copied onto themselves.
            for key in [key for key, value in entries.items() if is_sharded_tensor(value)]:
                del entries[key]
            self.module.load_state_dict(entries, strict=False)

        return {name: entries[key] for name, key in keys.items()}, finish

    def adapts(self, name: str) -> bool:
        """Whether the module takes an entry as it comes, as observers resize their buffers."""
        prefix, dot, leaf = name.rpartition(".")
        owner = self.submodules.get(prefix + dot)
        own_loader = getattr(type(owner), "_load_from_state_dict", None)
        custom = own_loader not in (None, nn.Module._load_from_state_dict)
        return leaf == EXTRA_STATE or (
            custom and not isinstance(owner, nn.modules.batchnorm._NormBase)
        )

    def spans(self, world_size: int) -> bool:
        """Whether every rank holds this module, so that there is no other pipeline stage."""
        meshes = (t.device_mesh for _, t in self.own_tensors() if is_dtensor(t))
        return bool(self.replicated(world_size)) or any(m.size() >= world_size for m in meshes)

    def own_tensors(self) -> Iterator[tuple[str, Any]]:
        """Every parameter and buffer by name, those that a state dict leaves out too."""
        for prefix, module in self.submodules.items():
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    yield prefix + name, tensor

    def parameters(self) -> dict[int, list[Parameter]]:
        """What each tensor that an optimizer may hold contains, by the tensor's id."""
        found: dict[int, list[Parameter]] = {}
        for part in self.flat:
            for tensor, view in part.holders():
                found.setdefault(id(tensor), []).append(Parameter(part.names, part.shape, view))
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
            for _, wrapper in self._wrappers
            if isinstance(wrapper, nn.parallel.DistributedDataParallel)
            and wrapper.process_group.size() >= world_size
            for name, parameter in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }


def _one_shard(shape: Shape, offset: Shape, local: torch.Tensor) -> Sharded:
    return Sharded(shape, {offset: local})


def split_unexpected(
    views: list[ModuleAdapter], names: Iterable[str]
) -> tuple[list[str], list[str]]:
    """Sort stored names that have no target into mistakes, and parts of other pipeline stages."""
    names = list(names)
    held = {prefix: module for view in views for prefix, module in view.submodules.items()}
    transient = {name for view in views for name, _ in view.own_tensors()} if names else set()
    unknown: list[str] = []
    elsewhere: list[str] = []
    for name in names:
        if name in transient:
            continue
        levels = name.split(".")
        prefixes = ["".join(f"{level}." for level in levels[:n]) for n in range(len(levels))]
        depth = max(n for n, prefix in enumerate(prefixes) if prefix in held)
        owner, missing = held[prefixes[depth]], levels[depth]
        if isinstance(owner, nn.Identity):
            removed = True
        elif depth == len(levels) - 1:  # a tensor of a module that this rank holds
            removed = not depth and bool(owner._modules) and getattr(owner, missing, 0) is None
        else:
            removed = (
                not depth or isinstance(owner, _CONTAINERS) or getattr(owner, missing, 0) is None
            )
        (elsewhere if removed else unknown).append(name)
    return unknown, elsewhere
