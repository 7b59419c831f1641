"""Loading what an optimizer keeps for each parameter, such as its moments."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch

from zshard.engine.array import Array
from zshard.engine.casting import can_cast
from zshard.engine.pages import prefer_huge_pages
from zshard.formats.contents import RankValues
from zshard.geometry.box import Shape
from zshard.handlers import retyping, table
from zshard.handlers.context import LoadContext
from zshard.handlers.finish import Constant, Finish
from zshard.handlers.stored import ABSENT, is_dict, lookup, stored_at
from zshard.handlers.torch import (
    allocation,
    compat,
    optimizer_subclasses,
    subclass_storage,
    tensors,
)
from zshard.handlers.torch.optimizer_adapter import ParamGroup
from zshard.handlers.torch.optimizer_dtypes import step_is_on_device
from zshard.handlers.torch.optimizer_resizing import following
from zshard.handlers.torch.optimizers import Member
from zshard.tree import trees
from zshard.tree.structs import is_struct
from zshard.tree.trees import Group, Path, name_of

# The fields of torch's optimizers that have their parameter's shape, or broadcast to it.
MOMENTS = frozenset(
    {"acc_delta", "ax", "col_var", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq"}
    | {"momentum_buffer", "prev", "row_var", "square_avg", "step_size", "sum", "variance"}
)


class _TensorState(NamedTuple):
    """The state of a tensor that the optimizer steps. FSDP1 steps one for many parameters."""

    first: Member
    fields: dict[Hashable, Finish]


class StateBinding:
    def __init__(
        self, context: LoadContext, path: Path, settings: list[ParamGroup], modules: list[str]
    ) -> None:
        self._modules = modules  # the names of the modules in the state
        self._context, self._path, self._settings = context, (*path, "state"), settings
        self._dicts: dict[int, _TensorState] = {}  # by the stepped tensor's id
        self._others: list[tuple[Member, Finish]] = []  # states that are not dicts
        self._absent: list[Member] = []
        # The tensors to fill, by the stepped tensor's id and then by field or by stored array.
        self._targets: dict[tuple[int, Path | Array], torch.Tensor] = {}
        self._sources: dict[int, Array] = {}  # the array that fills each existing tensor, by its id
        self._first_states: dict[int, object] = {}  # from trial steps, by the stepped tensor's id

    def add(self, member: Member, stored: object) -> None:
        if member.states is None:
            return
        context, where = self._context, (*self._path, member.parameter.names[0])
        if type(stored) is RankValues:
            stored = context.for_this_rank(stored, where, learned=True)
        current = member.states.get(member.tensor, {})
        has_fields = is_dict(stored) and not (trees.is_subclass(stored) or is_struct(current))
        if stored is not ABSENT and not has_fields:
            if member.optimizer.is_torchs or not member.is_whole():
                context.misfit(where, stored, "a dict")
            else:
                self._others.append((member, self._bind(member, current, stored, where, ())))
            return
        if not isinstance(current, Mapping):
            if stored is ABSENT and not context.selection.covers(name_of(where)):
                return
            current = {}
        bound: dict[Hashable, Finish] = {}
        if stored is ABSENT or type(stored) is Group:  # keep the fields that select= left out
            covers = context.selection.covers
            bound = {f: Constant(v) for f, v in current.items() if not covers(name_of((*where, f)))}
        for field, value in stored.items() if is_dict(stored) else ():
            bound[field] = self._bind(member, current.get(field), value, (*where, field), (field,))
        if stored is ABSENT and not bound:
            self._absent.append(member)
        else:
            self._dicts.setdefault(id(member.tensor), _TensorState(member, {})).fields.update(bound)

    def _bind(
        self, member: Member, current: object, stored: object, where: Path, field: Path
    ) -> Finish:
        """`field` is the path within the parameter's state, which may hold lists and dicts."""
        if subclass_storage.find(stored, name_of(where), self._context.saved_rank):
            return self._bind_composite(member, current, stored, where, field)
        if type(stored) is RankValues:
            stored = self._context.for_this_rank(stored, where, learned=True)
        # A stored plain tensor replaces a composite target, just as a new moment has the stored
        # dtype.
        if current is ABSENT or (tensors.is_composite(current) and isinstance(stored, Array)):
            current = None
        elif _is_object_with_state(current) or retyping.is_typed(current):
            return self._context.bind(current, stored, where, loose=True)
        if isinstance(stored, Array) and (len(field) == 1 or stored.framework == "torch"):
            return Constant(self._bind_tensor(member, current, stored, where, field))
        members = trees.children(stored)
        if not members or type(stored) is Group or not member.is_whole():
            # Unless select= has pruned it, a stored value replaces any tensors that were here.
            keeps = type(stored) is Group or not trees.holds(current, table.is_tensor)
            return self._context.bind(current if keeps else None, stored, where, loose=True)
        bound = [
            (k, self._bind(member, lookup(current, k), m, trees.descend(where, k), (*field, k)))
            for k, m in members
        ]
        return partial(_rebuilt, stored, bound)

    def _bind_composite(
        self, member: Member, current: object, stored: object, where: Path, field: Path
    ) -> Finish:
        context = self._context
        if not member.is_whole():
            context.misfit(where, stored, "a plain tensor, as a flat parameter's state must be")
            return Constant(current)
        if (low_bit := compat.low_bit(member.optimizer.stepper)) and len(field) == 1:
            return optimizer_subclasses.bind_low_bit(
                low_bit, member.tensor, current, stored, where, context
            )
        if not isinstance(current, torch.Tensor):
            current = stored_at(self._first_state(member), field)
        if not isinstance(current, torch.Tensor):
            context.problems.misfits.append(
                f"{name_of(where)!r} is stored as a tensor subclass, and this optimizer has no "
                "such state to load it into. If it is the kind that was saved, have it take a "
                "step before the load"
            )
            return Constant(None)
        return context.bind(current, stored, where)

    def _first_state(self, member: Member) -> object:
        if (key := id(member.tensor)) not in self._first_states:
            device = allocation.home_device(member.tensor, self._context.reads.device)
            self._first_states[key] = None
            with suppress(Exception):  # a step may need a closure, or the other parameters
                self._first_states[key] = optimizer_subclasses.first_state(
                    member.optimizer.stepper, member.group, member.tensor, device
                )
        return self._first_states[key]

    def _bind_tensor(
        self, member: Member, current: object, stored: Array, where: Path, field: Path
    ) -> object:
        context, owner = self._context, id(member.tensor)
        if context.resizing.is_on:
            is_moment = len(field) == 1 and field[0] in MOMENTS
            stored = following(member.parameter, self._modules, stored, where, is_moment, context)
        mirrors = stored.shape == member.parameter.shape and field[-1:] != ("step",)
        if not mirrors and not _may_have(member, field, stored.shape):
            wanted = f"state for a parameter of shape {member.parameter.shape}"
            context.misfit(where, stored, wanted)
            return current
        # The tensor may exist already: for an earlier parameter of the same flat tensor, or for a
        # field that is tied to this one.
        tensor = self._targets.get((owner, field))
        if tensor is not None and not mirrors:
            return tensor
        if tensor is None:
            tensor = self._targets.get((owner, stored))
        if tensor is None:
            shape = member.tensor.shape if mirrors else stored.shape
            if isinstance(current, torch.Tensor) and self._can_fill(current, shape, stored):
                tensor = current
            else:
                tensor = self._new_tensor(member, stored, field, mirrors)
                context.reads.note_new(table.local_shards(name_of(where), tensor))
        self._targets[owner, field] = self._targets[owner, stored] = tensor
        context.bind(member.parameter.view(tensor) if mirrors else tensor, stored, where)
        return tensor

    def _can_fill(self, current: torch.Tensor, shape: Shape, stored: Array) -> bool:
        return (
            current.shape == shape
            and not current.is_meta
            and can_cast(stored.dtype, tensors.dtype_of(current))
            and self._sources.setdefault(id(current), stored) is stored
        )

    def _new_tensor(
        self, member: Member, stored: Array, field: Path, mirrors: bool
    ) -> torch.Tensor:
        """An empty tensor, sharded and placed as the optimizer would make it."""
        like = member.tensor
        device = allocation.home_device(like, self._context.reads.device)
        if mirrors:
            fresh = allocation.empty_like(like, stored.dtype, device)
            if tuple(like.shape) == stored.shape:
                return fresh
            if fresh.is_cpu:
                prefer_huge_pages([(fresh.data_ptr(), fresh.data_ptr() + fresh.nbytes)])
            return fresh.zero_()  # a flat parameter has padding that no load fills
        if field[-1:] == ("step",) and not step_is_on_device(self._settings[member.group_index]):
            device = torch.device("cpu")
        fresh = allocation.empty(stored.shape, stored.dtype, device)
        if stored.shape and len(field) == 1 and tensors.is_dtensor(like):
            from torch.distributed.tensor import DTensor

            return DTensor.from_local(fresh, like.device_mesh, run_check=False)
        return fresh

    def restore(self) -> None:
        for member in self._absent:
            assert member.states is not None
            member.states.pop(member.tensor, None)
        dicts = [
            (member, partial(_rebuilt, {}, list(fields.items())))
            for member, fields in self._dicts.values()
        ]
        for member, finish in dicts + self._others:
            assert member.states is not None
            member.states[member.tensor] = finish()


def _rebuilt(like: object, bound: list[tuple[Hashable, Finish]]) -> object:
    return trees.rebuild(like, [(key, finish()) for key, finish in bound])


def _is_object_with_state(value: object) -> bool:
    """Whether it is something like a generator, which has to be restored and not replaced."""
    return value is not None and not table.is_tensor(value) and table.is_loaded_in_place(value)


def _may_have(member: Member, field: Path, shape: Shape) -> bool:
    """Whether a field of this shape can belong to the parameter. Only torch's own are known."""
    if not shape or not member.optimizer.is_torchs or len(field) != 1 or field[0] not in MOMENTS:
        return True
    whole = member.parameter.shape
    return len(shape) == len(whole) and all(n in (1, m) for n, m in zip(shape, whole, strict=True))
