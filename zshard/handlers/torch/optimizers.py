"""Optimizers by parameter name, where torch's `state_dict` numbers the parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from zshard.errors import MismatchError, listing
from zshard.geometry.sharded import Sharded
from zshard.handlers.torch import deepspeed, fsdp1, optimizer_subclasses
from zshard.handlers.torch.modules import ModuleAdapter, Parameter
from zshard.handlers.torch.optimizer_adapter import (
    GROUP_INDEX,
    OptimizerAdapter,
    ParamGroup,
    States,
)
from zshard.tree.trees import Group

EMPTY_GROUPS = "empty_groups"  # where the settings of groups with no parameters are stored

Modules = Mapping[str, list[ModuleAdapter]]


class Member(NamedTuple):
    """A parameter of the model, with the tensor, optimizer and group that step it."""

    parameter: Parameter
    tensor: torch.Tensor
    optimizer: OptimizerAdapter
    group: ParamGroup
    group_index: int
    states: States | None  # None where another rank keeps this parameter's state

    def is_whole(self) -> bool:
        """False where the tensor is a flat parameter, or one shard of a ShardedTensor."""
        return tuple(self.tensor.shape) == self.parameter.shape


def members_of(name: str, optimizers: list[OptimizerAdapter], modules: Modules) -> list[Member]:
    known = {
        key: {tensor: found for each in adapters for tensor, found in each.parameters().items()}
        for key, adapters in modules.items()
    }
    groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.groups]
    stepped = {id(tensor): tensor for _, group in groups for tensor in group["params"]}
    parameters = next((found for found in known.values() if stepped.keys() <= found.keys()), None)
    if parameters is None:
        parameters = {
            tensor: [p._replace(names=[f"{key}/{each}" for each in p.names]) for p in found]
            for key in reversed(known)
            for tensor, found in known[key].items()
        }
    strays = [tuple(tensor.shape) for key, tensor in stepped.items() if key not in parameters]
    if strays or not stepped:  # DeepSpeed swaps the parameters for its own, or takes them away
        deepspeed.refuse_if_taken_over([each.optimizer for each in optimizers])
    if strays:
        raise MismatchError(
            f"{name!r} has parameters that are in no module of the state, of shapes "
            f"{listing(strays, 3)}. An optimizer is stored by parameter name: put its modules in "
            "the state too (select= can leave them out), and create it after sharding them"
        )
    local = {id(tensor) for optimizer in optimizers for tensor in optimizer.local}
    return [
        Member(
            p, tensor, optimizer, group, index, optimizer.states if id(tensor) in local else None
        )
        for index, (optimizer, group) in enumerate(groups)
        for tensor in group["params"]
        for p in parameters[id(tensor)]
    ]


def settings_by_group(optimizers: list[OptimizerAdapter]) -> list[ParamGroup]:
    """Each group's settings, at the place that a member's `group_index` gives."""
    return [settings for optimizer in optimizers for settings in optimizer.settings]


def to_tree(name: str, adapters: list[OptimizerAdapter], modules: Modules) -> Group:
    members, flat_states = members_of(name, adapters, modules), _flat_states(adapters, modules)
    if len(adapters) > 1:
        _require_one_optimizer_each(name, members)
    settings = settings_by_group(adapters)
    states, groups = Group(), Group()
    for member in members:
        key = member.parameter.names[0]
        groups[key] = {**settings[member.group_index], GROUP_INDEX: member.group_index}
        if flat_states is not None:
            found = [flat_states[each] for each in member.parameter.names if each in flat_states]
            states.update({key: Group(found[0])} if found else {})
        elif member.states is not None and member.tensor in member.states:
            if isinstance(state := member.states[member.tensor], Mapping):
                _add_fields(states.setdefault(key, Group()), member, state)
            else:
                states[key] = state
    tree = Group(state=states, param_groups=groups)
    filled = {member.group_index for member in members}
    if empty := Group({str(n): each for n, each in enumerate(settings) if n not in filled}):
        tree[EMPTY_GROUPS] = empty
    if extras := {str(index): each.extra for index, each in enumerate(adapters) if each.extra}:
        tree["extra"] = extras
    return tree


def _require_one_optimizer_each(name: str, members: list[Member]) -> None:
    owners: dict[int, OptimizerAdapter] = {}
    for member in members:
        if owners.setdefault(id(member.tensor), member.optimizer) is not member.optimizer:
            raise MismatchError(
                f"two optimizers merged in {name!r} step {member.parameter.names[0]!r}, and only "
                "one state fits under that name; give each optimizer its own key"
            )


def _add_fields(into: Group, member: Member, fields: Mapping[str, object]) -> None:
    for field, value in fields.items():
        if isinstance(value, torch.Tensor) and value.shape == member.tensor.shape:
            value = member.parameter.view(value)
        if isinstance(value, torch.Tensor):
            name = f"{member.parameter.names[0]}/{field}"
            value = optimizer_subclasses.to_save(member.optimizer.stepper, name, value)
        if isinstance(value, Sharded) and field in into:  # another local shard of one parameter
            value = Sharded(value.shape, {**into[field].shards, **value.shards})
        into[field] = value


def _flat_states(
    optimizers: list[OptimizerAdapter], modules: Modules
) -> dict[str, dict[str, object]] | None:
    """Each parameter's state by name if the optimizers step FSDP1 modules, and otherwise None."""
    stepped = {id(tensor) for optimizer in optimizers for tensor in optimizer.local}
    states: dict[str, dict[str, object]] | None = None
    for key, adapters in modules.items():
        for adapter in adapters:
            if adapter.flat and not stepped.isdisjoint(adapter.parameters()):
                if not stepped <= {t for each in adapters for t in each.parameters()}:
                    raise MismatchError(
                        f"an optimizer spans {key!r}, which uses FSDP1, and other modules; "
                        "put them all in one module, or give each its own optimizer"
                    )
                states = states or {}
                for optimizer in optimizers:
                    by_name = fsdp1.optimizer_state(adapter.module, optimizer.optimizer)
                    states.update({adapter.clean(each): fields for each, fields in by_name.items()})
    return states
