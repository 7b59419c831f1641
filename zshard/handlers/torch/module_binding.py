"""Matching one module to its stored values. A module with no loading code is filled in place."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np
import torch
from torch import nn

from zshard.engine.array import Array
from zshard.engine.casting import can_cast
from zshard.errors import MismatchError
from zshard.handlers.context import LoadContext
from zshard.handlers.finish import Finish
from zshard.handlers.stored import ABSENT, Dict, lookup, stored_at
from zshard.handlers.torch import allocation, compat, fsdp1, lazy_layers, offloading
from zshard.handlers.torch.lazy_layers import is_lazy
from zshard.handlers.torch.modules import ModuleAdapter, State, split_name
from zshard.handlers.torch.tensors import dtype_of, is_composite, is_distributed
from zshard.tree import structs, trees
from zshard.tree.trees import Path, name_of

COUNTER = "num_batches_tracked"  # norm layers of old versions of torch have none


class ModuleTargets:
    """The tensors and other entries of one module that a load can fill."""

    def __init__(
        self,
        adapter: ModuleAdapter,
        only_trainable: bool,
        stored: Dict,
        path: Path,
        context: LoadContext,
    ) -> None:
        self.adapter, self.stored, self.path, self.context = adapter, stored, path, context
        self.finish_flat = None
        if adapter.flat:
            entries, self.finish_flat = fsdp1.targets(adapter.flat, adapter.submodules)
            state = State(entries, {})
        else:
            state = adapter.state()
        self.entries, self.metadata = state.entries, state.metadata
        if torch.__future__.get_swap_module_params_on_conversion():
            # torch cannot swap a parameter while a view refers to it.
            views = {n: t for n, t in self.entries.items() if compat.is_view_of_parameter(t)}
            self.entries.update({name: view.data for name, view in views.items()})
        self.frozen = adapter.frozen(self.entries) if only_trainable else set()
        lazy_layers.give_shapes(adapter, stored, context.index.undo, self.frozen)
        self.offloaded = offloading.offloaded(adapter)
        # A stored buffer is loaded even if this model would not save it.
        self.unsaved = {
            prefix + name: buffer
            for prefix, module in adapter.submodules.items()
            for name, buffer in compat.unsaved_buffers(module)
            if prefix + name in stored and prefix + name not in self.entries
        }

    def full_name(self, name: str) -> str:
        return name_of((*self.path, name))

    def is_wanted(self, name: str) -> bool:
        """Whether a target must be given a value."""
        return name not in self.frozen and self.context.selection.covers(self.full_name(name))

    def left_on_meta(self) -> Iterator[str]:
        for name, tensor in self.adapter.own_tensors():
            if tensor.is_meta and name not in self.offloaded and name not in self.frozen:
                yield self.full_name(name)

    @cached_property
    def custom(self) -> tuple[str, ...]:
        """The prefixes of the modules whose values only torch's own loading can place."""
        adapter, stored = self.adapter, self.stored
        found = [
            prefix
            for prefix, module in adapter.with_wrappers()
            if compat.has_custom_loader(module)
            or compat.has_custom_saver(module)
            or _has_half_of_extra_state(module)
            or (compat.is_norm_layer(module) and self._lacks_counter(prefix))
        ]
        if compat.overrides_load_state_dict(compat.without_fabric(adapter.module)):
            found.append("")
        for name, target in self.entries.items():
            is_usual = isinstance(target, nn.Parameter) and (is_lazy(target) or target.ndim)
            if not is_usual and _needs_conversion(stored.get(name), target):
                found.append(split_name(name)[0])
        return tuple(dict.fromkeys(found))

    def _lacks_counter(self, prefix: str) -> bool:
        name = prefix + COUNTER
        return name in self.entries and name not in self.stored and self.is_wanted(name)

    def bind_value(self, name: str, target: object, stored: object) -> Finish:
        """Bind an entry such as extra state. It gets a new value, and the target is unchanged."""

        def offer(above: Path, below: Path, leaf: object) -> object:
            below = (*above, *below)
            if structs.is_struct(leaf):
                fields = trees.map_leaves(partial(offer, below), structs.fields_of(leaf))
                return structs.with_fields(leaf, fields)
            if isinstance(leaf, np.ndarray):
                return None
            if not isinstance(leaf, torch.Tensor) or is_distributed(leaf) or is_composite(leaf):
                return leaf
            array = stored_at(stored, below)
            if not isinstance(array, Array) or array.framework != "torch" or leaf.is_meta:
                return None
            return allocation.empty(array.shape, array.dtype, leaf.device)

        offered = target if stored is ABSENT else trees.map_leaves(partial(offer, ()), target)
        return self.context.bind(offered, stored, (*self.path, name), loose=True)

    def free_recurrent_layers(self) -> list[Callable[[], None]]:
        """Let recurrent layers' weights leave the meta device. Call the results once they have."""
        renewals = [
            compat.drop_weak_references(module)
            for module in self.adapter.submodules.values()
            if isinstance(module, nn.RNNBase) and any(p.is_meta for p in module.parameters())
        ]
        for renew in renewals:
            self.context.index.undo.callback(renew)
        return renewals


def _has_half_of_extra_state(module: nn.Module) -> bool:
    kind = module.__class__
    gets = kind.get_extra_state is not nn.Module.get_extra_state
    return gets != (kind.set_extra_state is not nn.Module.set_extra_state)


def _needs_conversion(stored: object, target: object) -> bool:
    """torch takes a scalar that is stored as a vector, and a count that is stored as a float."""
    if not isinstance(stored, Array) or not isinstance(target, torch.Tensor) or is_lazy(target):
        return False
    if is_distributed(target) or target.is_quantized:
        return False
    if stored.shape == (1,) and not target.ndim:
        return True
    return not target.is_floating_point() and not can_cast(stored.dtype, dtype_of(target))


def bind_in_place(targets: ModuleTargets) -> Callable[[], None]:
    """Read each stored tensor straight into the module's own. The result completes the load."""
    adapter, context, path = targets.adapter, targets.context, targets.path
    bound: dict[str, Finish] = {}
    has_values = False
    for name, target in (targets.entries | targets.unsaved).items():
        if name in targets.frozen:
            continue
        stored = lookup(targets.stored, name)
        if name.endswith(compat.EXTRA_STATE):
            finish = targets.bind_value(name, target, stored)
            if stored is not ABSENT:
                bound[name], has_values = finish, True
            continue
        if stored is ABSENT and (is_lazy(target) or _is_old_norm_layer(targets, name)):
            if is_lazy(target) and targets.is_wanted(name):
                context.problems.missing.append(targets.full_name(name))
            continue
        if name in targets.offloaded:
            target = _offloaded_target(targets, name, target, stored)
        bound[name] = context.bind(target, stored, (*path, name))
    context.has_objects |= has_values

    def restore() -> None:
        loaded = {name: finish() for name, finish in bound.items()}
        if targets.finish_flat is not None:
            targets.finish_flat(loaded)
        elif has_values or any(map(compat.has_load_hooks, adapter.submodules.values())):
            # The tensors are in place. This sets extra state, and has FSDP2 check its shards.
            values = {
                adapter.key_of(n): v for n, v in loaded.items() if n.endswith(compat.EXTRA_STATE)
            }
            try:
                adapter.module.load_state_dict(
                    compat.with_metadata(values, targets.metadata), strict=False
                )
            except RuntimeError as error:
                raise MismatchError(f"the module refused its loaded state: {error}") from error

    return restore


def _is_old_norm_layer(targets: ModuleTargets, name: str) -> bool:
    owner = targets.adapter.submodules.get(name.removesuffix(COUNTER))
    return owner is not None and compat.is_norm_layer(owner)


def _offloaded_target(targets: ModuleTargets, name: str, shown: object, stored: object) -> object:
    if (memory := targets.offloaded[name].memory()) is not None:
        return memory
    if stored is not ABSENT:
        targets.context.problems.misfits.append(f"{targets.full_name(name)!r} {offloading.WAY_OUT}")
    return shown
