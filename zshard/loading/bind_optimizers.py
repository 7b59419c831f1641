"""Binding optimizers, whose state is stored by parameter name."""

from __future__ import annotations

from typing import Any

import torch

from zshard.engine.array import Array
from zshard.errors import listing
from zshard.formats.contents import RankValues
from zshard.handlers import leaves
from zshard.handlers.reads import read_now
from zshard.handlers.torch import optimizers as torch_optimizers
from zshard.handlers.torch.optimizers import GROUP_INDEX, MEMBERSHIP, Member, OptimizerAdapter
from zshard.loading.binding import ABSENT, Binder, Finish, constant, lookup
from zshard.tree import trees
from zshard.tree.trees import Group, Path, name_of


def _by_parameter(stored: Any, members: list[Member]) -> tuple[Any, Any]:
    """Each parameter's state and hyperparameters by name, from any layout that we accept."""
    if "param_groups" not in stored and "state" not in stored:
        # DCP's flatten_optimizer_state_dict: "state.<parameter>.<field>"
        flat: dict[str, dict[str, Any]] = {"state": type(stored)(), "param_groups": type(stored)()}
        for key, value in stored.items():
            section, _, rest = str(key).partition(".")
            name, _, field = rest.rpartition(".")
            flat.get(section, {}).setdefault(name, type(stored)())[field] = value
        return flat["state"], flat["param_groups"]
    states, groups = stored.get("state", type(stored)()), stored.get("param_groups", Group())
    if type(groups) is not list:
        return states, groups
    listed = [
        (key, group)
        for group in groups
        if isinstance(group, dict)
        for key in group.get("params", ())
    ]
    if all(isinstance(key, str) for key, _ in listed):
        return states, dict(listed)
    # Optimizer.state_dict() numbers the parameters, so they can only be taken in order.
    names = [member.parameter.names[0] for member in members]
    pairs = list(zip(names, listed, strict=True)) if len(names) == len(listed) else []
    states = {name: lookup(states, key) for name, (key, _) in pairs}
    return states, {name: group for name, (_, group) in pairs}


def _find(stored: Any, member: Member) -> Any:
    found = (lookup(stored, name) for name in member.parameter.names)
    return next((value for value in found if value is not ABSENT), ABSENT)


def bind_optimizers(binder: Binder, optimizers: list[Any], stored: Any, path: Path) -> Finish:
    views = list(map(OptimizerAdapter, optimizers))
    members = torch_optimizers.members_of(name_of(path), views, binder.modules.by_name())
    binding = _OptimizerBinding(binder, path)
    states, groups = _by_parameter(stored, members)
    if type(groups) is RankValues:
        groups = binder.own(groups, (*path, "param_groups"), False)
    for member in members:
        binding.add(member, _find(states, member), _find(groups, member))
    if len(views) == 1 and binding.is_regrouped():
        binder.problems.regrouped.append(name_of(path))
    extras = [
        constant(view.extra)
        if (extra := lookup(lookup(stored, "extra"), index)) is ABSENT
        else binder.bind(view.extra, extra, (*path, "extra", index), loose=True)
        for index, view in enumerate(views)
    ]

    def finish() -> None:
        binding.finish()
        for view, extra in zip(views, extras, strict=True):
            view.apply(extra())

    return finish


class _OptimizerBinding:
    def __init__(self, binder: Binder, path: Path) -> None:
        self._binder, self._path = binder, path
        self._settings: dict[int, tuple[Member, dict[str, Any]]] = {}
        self._fields: dict[int, tuple[Member, dict[Any, Finish]]] = {}
        self._tensors: dict[tuple[int, Any], torch.Tensor] = {}
        self._disagreeing: set[int] = set()
        self._saved_order: dict[int, Any] = {}

    def is_regrouped(self) -> bool:
        order = list(self._saved_order.values())
        return None not in order and order != sorted(order)

    def add(self, member: Member, fields: Any, settings: Any) -> None:
        binder, name = self._binder, member.parameter.names[0]
        where = (*self._path, "param_groups", name)
        if settings is not ABSENT:
            self._add_settings(member, binder.resolved(settings, where), where)
        elif binder.selection.covers(name_of(where)):
            binder.problems.missing.append(name_of(where))
            return
        where = (*self._path, "state", name)
        if member.states is None or (
            fields is ABSENT and not binder.selection.covers(name_of(where))
        ):
            return
        if type(fields) is RankValues:
            fields = binder.own(fields, where, True)
        if fields is not ABSENT and type(fields) not in trees.DICTS:
            binder.misfit(where, fields, "a dict")
            return
        current = member.states.get(member.tensor, {})
        _, bound = self._fields.setdefault(id(member.tensor), (member, {}))
        if type(fields) is Group:  # select= chose only some fields
            bound.update({field: constant(value) for field, value in current.items()})
        for field, stored in () if fields is ABSENT else fields.items():
            bound[field] = self._bind_field(
                member, field, current.get(field), stored, (*where, field)
            )

    def _add_settings(self, member: Member, stored: Any, where: Path) -> None:
        if type(stored) not in trees.DICTS:
            self._binder.misfit(where, stored, "a dict")
            return
        settings = read_now({key: value for key, value in stored.items() if key not in MEMBERSHIP})
        if "initial_lr" in settings:  # so there is a scheduler
            self._saved_order.setdefault(member.group_index, stored.get(GROUP_INDEX))
        lacking = member.optimizer.essential_settings - settings.keys()
        is_first = id(member.group) not in self._settings
        if lacking and is_first and self._binder.selection.covers(name_of(where)):
            self._binder.problems.misfits.append(
                f"{name_of(self._path)!r} was saved by another kind of optimizer, which has no "
                f"{listing(sorted(lacking))}; leave it out with select="
            )
        first, known = self._settings.setdefault(id(member.group), (member, settings))
        differing = [
            key
            for key in settings
            if not _equal(settings[key], known.setdefault(key, settings[key]))
        ]
        if differing and id(member.group) not in self._disagreeing:
            self._disagreeing.add(id(member.group))
            self._binder.problems.misfits.append(
                f"{first.parameter.names[0]!r} and {member.parameter.names[0]!r} share a group of "
                f"{name_of(self._path)!r} here, but were saved with different {differing[0]!r}; "
                "group them as they were saved"
            )

    def _bind_field(
        self, member: Member, field: Any, current: Any, stored: Any, where: Path
    ) -> Finish:
        binder = self._binder
        if type(stored) is RankValues:
            stored = binder.own(stored, where, True)
        if not isinstance(stored, Array):
            return binder.bind(current, stored, where, loose=True)
        if not torch_optimizers.may_have(member, stored.shape):
            binder.misfit(where, stored, f"state for a parameter of shape {member.parameter.shape}")
            return constant(current)
        mirrors = torch_optimizers.mirrors(member, field, stored.shape)
        # The parameters in one flat parameter share its fields.
        tensor = self._tensors.get((id(member.tensor), field))
        if tensor is not None and not mirrors:
            return constant(tensor)
        if tensor is None:
            tensor, shape = current, member.tensor.shape if mirrors else stored.shape
            if not _is_tensor_of(shape, tensor) or tensor.is_meta:
                settings = self._settings.get(id(member.group), (member, member.group))[1]
                tensor = torch_optimizers.new_field(
                    member, field, stored.shape, stored.dtype, settings, binder.reads.device
                )
                binder.reads.note_new(leaves.hold(name_of(where), tensor))
            self._tensors[id(member.tensor), field] = tensor
        binder.bind(member.parameter.view(tensor) if mirrors else tensor, stored, where)
        return constant(tensor)

    def finish(self) -> None:
        for member, settings in self._settings.values():
            for key, value in settings.items():
                old = member.group.get(key)
                if isinstance(old, torch.Tensor) and _is_tensor_of(old.shape, value):
                    old.detach().copy_(value)  # a captured graph or a scheduler may refer to it
                else:
                    member.group[key] = value
        for member, bound in self._fields.values():
            assert member.states is not None
            member.states.pop(member.tensor, None)
            if bound:
                member.states[member.tensor] = {field: value() for field, value in bound.items()}


def _is_tensor_of(shape: tuple[int, ...], value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == shape


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        return torch.equal(torch.as_tensor(first), torch.as_tensor(second))
    return repr(first) == repr(second)
