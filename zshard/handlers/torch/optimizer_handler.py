"""Optimizers, whose state is stored by parameter name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch
from torch.optim import Optimizer

from zshard.engine.array import Array
from zshard.errors import UnsupportedValueError, listing
from zshard.formats.contents import RankValues
from zshard.handlers import table
from zshard.handlers.base import MergeableHandler
from zshard.handlers.context import LoadContext, SaveContext
from zshard.handlers.finish import Constant, Finish
from zshard.handlers.markers import Merged
from zshard.handlers.reads import read_now
from zshard.handlers.state_dict_handler import STATE_DICTS
from zshard.handlers.stored import ABSENT, Dict, is_dict, lookup
from zshard.handlers.torch import optimizers
from zshard.handlers.torch.module_handler import modules_by_name, wait_before_collectives
from zshard.handlers.torch.optimizer_layouts import by_parameter, find
from zshard.handlers.torch.optimizers import GROUP_INDEX, MEMBERSHIP, Member, OptimizerAdapter
from zshard.tree.trees import Group, Path, name_of


class OptimizerHandler(MergeableHandler[Optimizer]):
    """An optimizer whose state is not by parameter is treated as any object with a state dict."""

    def expand(self, value: Optimizer, path: Path, context: SaveContext) -> object:
        if not optimizers.goes_by_parameter(value):
            return STATE_DICTS.expand(value, path, context)
        return super().expand(value, path, context)

    def bind(
        self, target: Optimizer, stored: object, path: Path, context: LoadContext, loose: bool
    ) -> Finish:
        if not optimizers.goes_by_parameter(target):
            return STATE_DICTS.bind(target, stored, path, context, loose)
        return super().bind(target, stored, path, context, loose)

    def is_learned(self, value: Optimizer) -> bool:
        return optimizers.goes_by_parameter(value)

    def has_members(self, value: Optimizer) -> bool:
        return optimizers.goes_by_parameter(value)

    def check_merged(self, merged: Merged) -> None:
        if not all(map(optimizers.goes_by_parameter, merged.parts)):
            raise UnsupportedValueError(
                f"{merged} has an optimizer whose state is not by parameter"
            )

    def expand_parts(self, parts: list[Optimizer], path: Path, context: SaveContext) -> object:
        modules = modules_by_name(context.index)
        wait_before_collectives([each for found in modules.values() for each in found], context)
        return context.expand(optimizers.to_tree(name_of(path), parts, modules), path)

    def bind_parts(
        self, parts: list[Optimizer], stored: Dict, path: Path, context: LoadContext
    ) -> Callable[[], None]:
        adapters = list(map(OptimizerAdapter, parts))
        members = optimizers.members_of(name_of(path), adapters, modules_by_name(context.index))
        binding = _OptimizerBinding(context, path)
        states, settings = by_parameter(stored, members)
        if type(settings) is RankValues:
            settings = context.for_this_rank(settings, (*path, "param_groups"))
        for member in members:
            binding.add(member, find(states, member), find(settings, member))
        if len(adapters) == 1 and binding.is_regrouped():
            context.problems.regrouped.append(name_of(path))
        extras: list[Callable[[], Any]] = [
            Constant(adapter.extra)
            if (extra := lookup(lookup(stored, "extra"), index)) is ABSENT
            else context.bind(adapter.extra, extra, (*path, "extra", index), loose=True)
            for index, adapter in enumerate(adapters)
        ]

        def restore() -> None:
            binding.restore()
            for adapter, extra in zip(adapters, extras, strict=True):
                adapter.apply(extra())

        return restore


class _GroupSettings(NamedTuple):
    """The loaded hyperparameters of a parameter group."""

    first: Member
    settings: dict[str, object]


class _TensorState(NamedTuple):
    """The state of a tensor that the optimizer steps, such as its moments."""

    first: Member
    fields: dict[str, Finish]


class _OptimizerBinding:
    def __init__(self, context: LoadContext, path: Path) -> None:
        self._context, self._path = context, path
        self._settings: dict[int, _GroupSettings] = {}  # by the group's id
        self._fields: dict[int, _TensorState] = {}  # by the tensor's id
        self._tensors: dict[tuple[int, str], torch.Tensor] = {}  # by tensor's id and field
        self._disagreeing: set[int] = set()  # the groups already reported
        self._saved_order: dict[int, Any] = {}  # each group's index, to its index in the save

    def is_regrouped(self) -> bool:
        order = list(self._saved_order.values())
        return None not in order and order != sorted(order)

    def add(self, member: Member, fields: object, settings: object) -> None:
        context, name = self._context, member.parameter.names[0]
        where = (*self._path, "param_groups", name)
        if settings is not ABSENT:
            self._add_settings(member, context.take(settings, where), where)
        elif any(self._covers(where, key) for key in member.group if key not in MEMBERSHIP):
            context.problems.missing.append(name_of(where))
            return
        where = (*self._path, "state", name)
        if member.states is None:
            return
        if type(fields) is RankValues:
            fields = context.for_this_rank(fields, where, learned=True)
        if fields is not ABSENT and not is_dict(fields):
            context.misfit(where, fields, "a dict")
            return
        current = member.states.get(member.tensor, {})
        bound = self._fields.setdefault(id(member.tensor), _TensorState(member, {})).fields
        if fields is ABSENT or type(fields) is Group:  # keep the fields that select= left out
            bound.update({f: Constant(v) for f, v in current.items() if not self._covers(where, f)})
        for field, stored in fields.items() if isinstance(fields, dict) else ():
            bound[field] = self._bind_field(
                member, field, current.get(field), stored, (*where, field)
            )

    def _covers(self, where: Path, key: object) -> bool:
        return self._context.selection.covers(name_of((*where, key)))

    def _add_settings(self, member: Member, stored: object, where: Path) -> None:
        if not is_dict(stored):
            self._context.misfit(where, stored, "a dict")
            return
        settings = read_now({key: value for key, value in stored.items() if key not in MEMBERSHIP})
        if "initial_lr" in settings:  # a scheduler sets it, and only a scheduler minds the order
            self._saved_order.setdefault(member.group_index, stored.get(GROUP_INDEX))
        lacking = member.optimizer.essential_settings - settings.keys()
        is_first = id(member.group) not in self._settings
        if is_first and any(self._covers(where, key) for key in lacking):
            self._context.problems.misfits.append(
                f"{name_of(self._path)!r} was saved by another kind of optimizer, which has no "
                f"{listing(sorted(lacking))}; leave it out with select="
            )
        first, known = self._settings.setdefault(id(member.group), _GroupSettings(member, settings))
        differing = [
            key
            for key in settings
            if not _equal(settings[key], known.setdefault(key, settings[key]))
        ]
        if differing and id(member.group) not in self._disagreeing:
            self._disagreeing.add(id(member.group))
            self._context.problems.misfits.append(
                f"{first.parameter.names[0]!r} and {member.parameter.names[0]!r} share a group of "
                f"{name_of(self._path)!r} here, but were saved with different {differing[0]!r}; "
                "group them as they were saved"
            )

    def _bind_field(
        self, member: Member, field: str, current: object, stored: object, where: Path
    ) -> Finish:
        context = self._context
        if type(stored) is RankValues:
            stored = context.for_this_rank(stored, where, learned=True)
        if not isinstance(stored, Array):
            return context.bind(current, stored, where, loose=True)
        if not optimizers.may_have(member, stored.shape):
            context.misfit(
                where, stored, f"state for a parameter of shape {member.parameter.shape}"
            )
            return Constant(current)
        mirrors = optimizers.mirrors(member, field, stored.shape)
        # FSDP1 steps one flat tensor for many parameters, so an earlier one may have made this.
        tensor = self._tensors.get((id(member.tensor), field))
        if tensor is not None and not mirrors:
            return Constant(tensor)
        if tensor is None:
            shape = member.tensor.shape if mirrors else stored.shape
            if _is_tensor_of_shape(current, shape) and not current.is_meta:
                tensor = current
            else:
                loaded = self._settings.get(id(member.group))
                settings = member.group if loaded is None else loaded.settings
                tensor = optimizers.new_field(
                    member, field, stored.shape, stored.dtype, settings, context.reads.device
                )
                context.reads.note_new(table.local_shards(name_of(where), tensor))
            self._tensors[id(member.tensor), field] = tensor
        context.bind(member.parameter.view(tensor) if mirrors else tensor, stored, where)
        return Constant(tensor)

    def restore(self) -> None:
        for member, settings in self._settings.values():
            for key, value in settings.items():
                old = member.group.get(key)
                if isinstance(old, torch.Tensor) and _is_tensor_of_shape(value, old.shape):
                    old.detach().copy_(value)  # a captured graph or a scheduler may refer to it
                else:
                    member.group[key] = value
        for member, bound in self._fields.values():
            assert member.states is not None
            member.states.pop(member.tensor, None)
            if bound:
                member.states[member.tensor] = {field: value() for field, value in bound.items()}


def _is_tensor_of_shape(value: object, shape: tuple[int, ...]) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.shape == shape


def _equal(first: object, second: object) -> bool:
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return torch.equal(torch.as_tensor(first), torch.as_tensor(second))
    return repr(first) == repr(second)


table.register(OptimizerHandler(), Optimizer)
