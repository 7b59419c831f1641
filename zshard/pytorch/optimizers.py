"""Optimizers by parameter name, read and written directly.

Their own methods will not do: `state_dict` numbers the parameters, and `load_state_dict` casts
moments to the parameter's dtype.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from zshard.errors import MismatchError, listing
from zshard.format.dtypes import DType
from zshard.format.tree import Group
from zshard.geometry.box import Shape
from zshard.geometry.sharded import Sharded
from zshard.pytorch import fsdp1, tensors
from zshard.pytorch.modules import ModuleView, Parameter
from zshard.pytorch.optional import is_a

# Stored with a parameter's hyperparameters, so that DCP's list of groups can be rebuilt.
GROUP_INDEX = "_group"
MEMBERSHIP = ("params", "param_names", GROUP_INDEX)

Modules = Mapping[str, list[ModuleView]]


class Member(NamedTuple):
    parameter: Parameter
    tensor: torch.Tensor
    optimizer: Optimizer
    group: dict[str, Any]
    index: int
    states: dict[Any, Any] | None  # None where another rank keeps this parameter's state


def _unwrapped(optimizer: Any) -> Any:
    while isinstance(
        inner := vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer"), Optimizer
    ):
        optimizer = inner  # Accelerate's and Lightning Fabric's wrappers
    return optimizer


def _stepper(optimizer: Any) -> Any:
    """The optimizer that holds this rank's state."""
    if is_a(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        return optimizer.optim
    if is_a(optimizer, "torch.distributed._shard.sharded_optim", "ShardedOptimizer"):
        return optimizer._optim
    return _unwrapped(optimizer)


def members_of(name: str, optimizers: list[Optimizer], modules: Modules) -> list[Member]:
    known = {
        key: {tensor: found for view in views for tensor, found in view.parameters().items()}
        for key, views in modules.items()
    }
    groups = [(optimizer, group) for optimizer in optimizers for group in optimizer.param_groups]
    stepped = {id(tensor): tensor for _, group in groups for tensor in group["params"]}
    parameters = next((found for found in known.values() if stepped.keys() <= found.keys()), None)
    if parameters is None:
        parameters = {
            tensor: [p._replace(names=[f"{key}/{each}" for each in p.names]) for p in found]
            for key in reversed(known)
            for tensor, found in known[key].items()
        }
    if strays := [tuple(tensor.shape) for key, tensor in stepped.items() if key not in parameters]:
        raise MismatchError(
            f"{name!r} has parameters that are in no module of the state, of shapes "
            f"{listing(strays, 3)}. An optimizer is stored by parameter name: put its modules in "
            "the state too (select= can leave them out), and create it after sharding them"
        )
    local = {id(t) for each in optimizers for g in _stepper(each).param_groups for t in g["params"]}
    return [
        Member(
            p,
            tensor,
            optimizer,
            group,
            index,
            _stepper(optimizer).state if id(tensor) in local else None,
        )
        for index, (optimizer, group) in enumerate(groups)
        for tensor in group["params"]
        for p in parameters[id(tensor)]
    ]


def to_tree(name: str, optimizers: list[Optimizer], modules: Modules) -> Group:
    members = members_of(name, optimizers, modules)
    flat_states = _flat_states(optimizers, modules)
    states, groups = Group(), Group()
    for member in members:
        key = member.parameter.names[0]
        settings = {
            field: value for field, value in member.group.items() if field not in MEMBERSHIP
        }
        groups[key] = {**settings, GROUP_INDEX: member.index}
        if flat_states is not None:
            found = [flat_states[each] for each in member.parameter.names if each in flat_states]
            states.update({key: Group(found[0])} if found else {})
        elif fields := (member.states or {}).get(member.tensor):
            _add_fields(states.setdefault(key, Group()), member, fields)
    tree = Group(state=states, param_groups=groups)
    if extras := {
        str(i): extra for i, each in enumerate(optimizers) if (extra := extra_state(each))
    }:
        tree["extra"] = extras
    return tree


def _add_fields(into: Group, member: Member, fields: dict[str, Any]) -> None:
    for field, value in fields.items():
        if isinstance(value, torch.Tensor) and value.shape == member.tensor.shape:
            value = member.parameter.view(value)
        if isinstance(value, Sharded) and field in into:  # another local shard of one parameter
            value = Sharded(value.shape, {**into[field].shards, **value.shards})
        into[field] = value


def _flat_states(optimizers: list[Optimizer], modules: Modules) -> dict[str, Any] | None:
    stepped = {id(t) for each in optimizers for group in each.param_groups for t in group["params"]}
    states: dict[str, Any] | None = None
    for key, views in modules.items():
        for view in views:
            if view.flat and not stepped.isdisjoint(view.parameters()):
                if not stepped <= {t for each in views for t in each.parameters()}:
                    raise MismatchError(
                        f"an optimizer spans {key!r}, which uses FSDP1, and other modules; "
                        "put them all in one module, or give each its own optimizer"
                    )
                states = states or {}
                for optimizer in map(_unwrapped, optimizers):
                    by_name = fsdp1.optimizer_state(view.module, optimizer)
                    states.update({view.clean(each): fields for each, fields in by_name.items()})
    return states


def extra_state(optimizer: Optimizer) -> dict[str, Any]:
    """What a custom optimizer keeps that belongs to no parameter."""
    stepper = _stepper(optimizer)
    extra: dict[str, Any] = {}
    if shared := {key: value for key, value in stepper.state.items() if isinstance(key, str)}:
        extra["state"] = shared
    if type(stepper).state_dict is not Optimizer.state_dict:
        own = stepper.state_dict()
        extra.update({key: own[key] for key in own if key not in ("state", "param_groups")})
    return extra


def load_extra_state(optimizer: Optimizer, extra: dict[str, Any]) -> None:
    stepper = _stepper(optimizer)
    if own := {key: value for key, value in extra.items() if key != "state"}:
        stepper.load_state_dict({**stepper.state_dict(), **own})
    stepper.state.update(extra.get("state", {}))


def mirrors(member: Member, field: str, shape: Shape) -> bool:
    """Whether a stored field has an element for each of its parameter's."""
    return shape == member.parameter.shape and field != "step"


def may_have(member: Member, shape: Shape) -> bool:
    """Whether state of this shape can belong to the parameter. Only torch's own are known."""
    kind = type(_stepper(member.optimizer))
    if not shape or kind is torch.optim.LBFGS or not kind.__module__.startswith("torch.optim"):
        return True
    whole = member.parameter.shape
    return len(shape) == len(whole) and all(n in (1, m) for n, m in zip(shape, whole, strict=True))


def new_field(
    member: Member, field: str, shape: Shape, dtype: DType, settings: Mapping[str, Any], device: Any
) -> torch.Tensor:
    """An empty tensor for a stored field, sharded and placed as the optimizer would make it."""
    like = member.tensor
    device = tensors.home_device(like, device)
    if mirrors(member, field, shape):
        fresh = tensors.empty_like(like, dtype, device)
        # A flat parameter has padding that no load fills.
        return fresh if tuple(like.shape) == shape else fresh.zero_()
    if field == "step" and not (settings.get("fused") or settings.get("capturable")):
        device = torch.device("cpu")
    fresh = tensors.empty(shape, dtype, device)
    if shape and tensors.is_dtensor(like):
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(fresh, like.device_mesh, run_check=False)  # type: ignore[attr-defined]
    return fresh
