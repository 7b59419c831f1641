"""Modules as named tensors, with no trace of the wrappers around them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from zshard.geometry.box import Shape
from zshard.geometry.sharded import Sharded
from zshard.handlers.optional import is_a
from zshard.handlers.torch import compat, fsdp1
from zshard.handlers.torch.storages import storage_of
from zshard.handlers.torch.tensors import is_dtensor, is_sharded_tensor, local_shards


class Parameter(NamedTuple):
    """A parameter of the model, or this rank's part of one, in a tensor that an optimizer steps."""

    names: list[str]
    shape: Shape
    # Finds the parameter's elements in any tensor shaped like the stepped one, such as a moment.
    view: Callable[[torch.Tensor], torch.Tensor | Sharded]


class State(NamedTuple):
    entries: dict[str, object]  # by name
    metadata: compat.Metadata  # by torch's own names for the modules, with wrappers' levels


class ModuleAdapter:
    """A module's tensors, under the names that they would have with no wrappers."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._wrappers: list[tuple[str, nn.Module]] = []  # each wrapper, with its prefix
        self.submodules = dict(self._walk(module, ""))
        for member in self.submodules.values():
            # After a forward with no backward, FSDP2's root shows gathered parameters.
            if is_a(member, "torch.distributed.fsdp", "FSDPModule"):
                member.reshard()  # type: ignore[operator]
        self.flat = fsdp1.flat_parameters([each for _, each in self._wrappers], self.submodules)

    def _walk(self, module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        while child := compat.wrapped_child(module):
            self._wrappers.append((prefix, module))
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

    def key_of(self, name: str) -> str:
        """The state dict key for a name: the reverse of `clean`."""
        if not self._wrappers:
            return name
        module: nn.Module | None = compat.without_fabric(self.module)
        levels = []
        for level in name.split("."):
            added = ""
            while module is not None and (child := compat.wrapped_child(module)):
                added += compat.state_dict_prefix(module)
                module = getattr(module, child)
            levels.append(added + level)
            module = None if module is None else compat.children(module).get(level)
        return ".".join(levels)

    def with_wrappers(self) -> list[tuple[str, nn.Module]]:
        """Every module whose loading code may run, with its prefix."""
        wrappers = [pair for pair in self._wrappers if compat.without_fabric(pair[1]) is pair[1]]
        return [*wrappers, *self.submodules.items()]

    def state(self) -> State:
        """The state dict. Under FSDP1, every rank must call this."""
        with fsdp1.sharded_state(self.module) if self.flat else nullcontext():
            entries = self.module.state_dict(keep_vars=not self.flat)
        named = {self.clean(k): v for k, v in entries.items()} if self._wrappers else entries
        return State(named, compat.metadata_of(entries))

    def frozen(self, entries: Mapping[str, object]) -> set[str]:
        """The names of parameters that do not require grad, and of their aliases in `entries`."""
        named = (*entries.items(), *self.own_tensors())
        flat = {name: part.requires_grad for part in self.flat for name in part.names}
        own = {n: t.requires_grad for n, t in named if isinstance(t, nn.Parameter)}
        frozen = {name for name, requires_grad in (own | flat).items() if not requires_grad}
        return frozen if self.flat else frozen | self._views_of(frozen, entries)

    def _views_of(self, names: set[str], entries: Mapping[str, object]) -> set[str]:
        """The entries, such as renamed views, whose memory belongs only to the named tensors."""
        own = dict(self.own_tensors())
        renamed = {n: t for n, t in entries.items() if n not in own and isinstance(t, torch.Tensor)}
        if not renamed:
            return set()
        theirs = {storage_of(tensor) for name, tensor in own.items() if name in names}
        theirs -= {None, *(storage_of(tensor) for name, tensor in own.items() if name not in names)}
        return {name for name, tensor in renamed.items() if storage_of(tensor) in theirs}

    def spans(self, world_size: int) -> bool:
        """Whether every rank holds this module, so that there is no other pipeline stage."""
        meshes = (t.device_mesh for _, t in self.own_tensors() if is_dtensor(t))
        return bool(self.replicated(world_size)) or any(m.size() >= world_size for m in meshes)

    def own_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Every parameter and buffer by name, including those that a state dict leaves out."""
        for prefix, module in self.submodules.items():
            for name, tensor in compat.direct_tensors(module):
                if tensor is not None:
                    yield prefix + name, tensor

    def parameters(self) -> dict[int, list[Parameter]]:
        """The parameters in each tensor that an optimizer may step, by the tensor's id."""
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
            for _, wrapper in self._wrappers
            if isinstance(wrapper, nn.parallel.DistributedDataParallel)
            and wrapper.process_group.size() >= world_size
            for name, parameter in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }


def split_name(name: str) -> tuple[str, str]:
    """A tensor's name as its module's prefix, and its attribute in that module."""
    at = name.rfind(".") + 1
    return name[:at], name[at:]


def _one_shard(shape: Shape, offset: Shape, local: torch.Tensor) -> Sharded:
    return Sharded(shape, {offset: local})
