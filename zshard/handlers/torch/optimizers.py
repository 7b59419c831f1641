"""Optimizers by parameter name, read and written directly.

torch's own methods will not do: `state_dict` numbers the parameters, and `load_state_dict` casts
moments to the parameter's dtype. Only an optimizer that overrides them goes through them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from zshard.engine.pages import prefer_huge_pages
from zshard.errors import MismatchError, listing
from zshard.geometry.box import Shape
from zshard.geometry.sharded import Sharded
from zshard.handlers.torch import allocation, compat, fsdp1, tensors
from zshard.handlers.torch.modules import ModuleAdapter, Parameter
from zshard.spec.dtypes import DType
from zshard.tree.trees import Group

# Stored with a parameter's hyperparameters, so that DCP's list of groups can be rebuilt.
GROUP_INDEX = "_group"
MEMBERSHIP = ("params", "param_names", GROUP_INDEX)

Modules = Mapping[str, list[ModuleAdapter]]
# As torch types them: an optimizer may keep anything in a group, and in a parameter's state.
ParamGroup = dict[str, Any]
States = dict[Any, Any]


def _is_custom(stepper: Optimizer) -> bool:
    """Whether its state dict may hold more than its `state` and `param_groups` do."""
    methods = ("state_dict", "load_state_dict")
    overridden = any(getattr(type(stepper), m) is not getattr(Optimizer, m) for m in methods)
    return overridden or compat.has_state_dict_hooks(stepper)


def goes_by_parameter(optimizer: Optimizer) -> bool:
    """Whether an optimizer's state dict has torch's usual shape."""
    stepper = compat.local_optimizer(optimizer)
    if not _is_custom(stepper):
        return True
    own, sizes = stepper.state_dict(), [len(group["params"]) for group in stepper.param_groups]
    return "state" in own and [len(g["params"]) for g in own.get("param_groups", ())] == sizes


class OptimizerAdapter:
    """An optimizer's state by tensor, and the `extra` that belongs to no parameter."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = compat.unwrapped_optimizer(optimizer)
        self.stepper = compat.local_optimizer(optimizer)  # differs under ZeRO, for example
        self.groups: list[ParamGroup] = self.optimizer.param_groups
        self.local = [t for group in self.stepper.param_groups for t in group["params"]]
        self.states: States = self.stepper.state
        self.extra: dict[str, object] = {}
        self._state_dict = self.stepper.state_dict() if _is_custom(self.stepper) else None
        if self._state_dict is not None:
            numbers = (
                number for group in self._state_dict["param_groups"] for number in group["params"]
            )
            self._numbered = dict(zip(numbers, self.local, strict=True))
            self.states = {
                self._numbered.get(k, k): v for k, v in self._state_dict["state"].items()
            }
            self.extra = {
                k: v for k, v in self._state_dict.items() if k not in ("state", "param_groups")
            }
        if shared := {key: value for key, value in self.states.items() if isinstance(key, str)}:
            self.extra["state"] = shared
        self.is_torchs = type(self.stepper).__module__.startswith("torch.optim")
        defaults = self.stepper.defaults.items() if self.is_torchs else ()
        # Numeric settings tell kinds of optimizer apart. Flags differ between versions of torch.
        self.essential_settings = {k for k, v in defaults if type(v) in (int, float, tuple)}

    def apply(self, extra: dict[str, Any]) -> None:
        """Finish a load, once `states` and `groups` have their new values."""
        self.states.update(extra.get("state", {}))
        if self._state_dict is None:
            # As load_state_dict does, so that the optimizer can upgrade what an old torch saved.
            self.stepper.__setstate__(
                {"state": self.states, "param_groups": self.stepper.param_groups}
            )
            return
        numbers = {id(tensor): number for number, tensor in self._numbered.items()}
        state = {numbers.get(id(key), key): value for key, value in self.states.items()}
        pairs = zip(self._state_dict["param_groups"], self.stepper.param_groups, strict=True)
        groups = [{**own, **group, "params": own["params"]} for own, group in pairs]
        self.stepper.load_state_dict({**extra, "state": state, "param_groups": groups})


class Member(NamedTuple):
    """A parameter of the model, with the tensor, optimizer and group that step it."""

    parameter: Parameter
    tensor: torch.Tensor
    optimizer: OptimizerAdapter
    group: ParamGroup
    group_index: int
    states: States | None  # None where another rank keeps this parameter's state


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
    if strays := [tuple(tensor.shape) for key, tensor in stepped.items() if key not in parameters]:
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


def to_tree(name: str, optimizers: list[Optimizer], modules: Modules) -> Group:
    adapters = list(map(OptimizerAdapter, optimizers))
    members, flat_states = members_of(name, adapters, modules), _flat_states(adapters, modules)
    states, groups = Group(), Group()
    for member in members:
        key = member.parameter.names[0]
        settings = {
            field: value for field, value in member.group.items() if field not in MEMBERSHIP
        }
        groups[key] = {**settings, GROUP_INDEX: member.group_index}
        if flat_states is not None:
            found = [flat_states[each] for each in member.parameter.names if each in flat_states]
            states.update({key: Group(found[0])} if found else {})
        elif fields := (member.states or {}).get(member.tensor):
            _add_fields(states.setdefault(key, Group()), member, fields)
    tree = Group(state=states, param_groups=groups)
    if extras := {str(index): each.extra for index, each in enumerate(adapters) if each.extra}:
        tree["extra"] = extras
    return tree


def _add_fields(into: Group, member: Member, fields: Mapping[str, object]) -> None:
    for field, value in fields.items():
        if isinstance(value, torch.Tensor) and value.shape == member.tensor.shape:
            value = member.parameter.view(value)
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


def mirrors(member: Member, field: str, shape: Shape) -> bool:
    """Whether a stored field has an element for each of its parameter's."""
    return shape == member.parameter.shape and field != "step"


def may_have(member: Member, shape: Shape) -> bool:
    """Whether state of this shape can belong to the parameter. Only torch's own are known."""
    adapter = member.optimizer
    if not shape or not adapter.is_torchs or type(adapter.stepper) is torch.optim.LBFGS:
        return True
    whole = member.parameter.shape
    return len(shape) == len(whole) and all(n in (1, m) for n, m in zip(shape, whole, strict=True))


def new_field(
    member: Member,
    field: str,
    shape: Shape,
    dtype: DType,
    settings: Mapping[str, object],
    device: torch.device | None,
) -> torch.Tensor:
    """An empty tensor for a stored field, sharded and placed as the optimizer would make it."""
    like = member.tensor
    device = allocation.home_device(like, device)
    if mirrors(member, field, shape):
        fresh = allocation.empty_like(like, dtype, device)
        if tuple(like.shape) == shape:
            return fresh
        if fresh.is_cpu:
            prefer_huge_pages([(fresh.data_ptr(), fresh.data_ptr() + fresh.nbytes)])
        return fresh.zero_()  # a flat parameter has padding that no load fills
    if field == "step" and not (settings.get("fused") or settings.get("capturable")):
        device = torch.device("cpu")
    fresh = allocation.empty(shape, dtype, device)
    if shape and tensors.is_dtensor(like):
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(fresh, like.device_mesh, run_check=False)
    return fresh
