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
from zshard.handlers.optional import is_a
from zshard.handlers.torch import allocation, fsdp1, tensors
from zshard.handlers.torch.modules import ModuleAdapter, Parameter
from zshard.spec.dtypes import DType
from zshard.tree.trees import Group

# Stored with a parameter's hyperparameters, so that DCP's list of groups can be rebuilt.
GROUP_INDEX = "_group"
MEMBERSHIP = ("params", "param_names", GROUP_INDEX)
_WRAPPERS = (
    ("accelerate.optimizer", "AcceleratedOptimizer", "optimizer"),
    ("lightning.fabric.wrappers", "_FabricOptimizer", "_optimizer"),
    ("lightning_fabric.wrappers", "_FabricOptimizer", "_optimizer"),
    ("lightning.pytorch.core.optimizer", "LightningOptimizer", "_optimizer"),
    ("pytorch_lightning.core.optimizer", "LightningOptimizer", "_optimizer"),
)

Modules = Mapping[str, list[ModuleAdapter]]


def _unwrapped(optimizer: Any) -> Any:
    for module, name, attribute in _WRAPPERS:
        if is_a(optimizer, module, name):
            return _unwrapped(getattr(optimizer, attribute))
    return optimizer


def _stepper(optimizer: Any) -> Any:
    """The optimizer that holds this rank's state."""
    optimizer = _unwrapped(optimizer)
    if is_a(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        return optimizer.optim
    if is_a(optimizer, "torch.distributed._shard.sharded_optim", "ShardedOptimizer"):
        return optimizer._optim
    return optimizer


def _is_custom(stepper: Any) -> bool:
    """Whether its own methods know something that its attributes do not."""
    methods = ("state_dict", "load_state_dict")
    hooks = (f"_optimizer_{method}_{when}_hooks" for method in methods for when in ("pre", "post"))
    overridden = any(getattr(type(stepper), m) is not getattr(Optimizer, m) for m in methods)
    return overridden or any(getattr(stepper, name, None) for name in hooks)


def goes_by_parameter(optimizer: Any) -> bool:
    """Whether an optimizer's state dict has torch's usual shape."""
    stepper = _stepper(optimizer)
    if not _is_custom(stepper):
        return True
    own, sizes = stepper.state_dict(), [len(group["params"]) for group in stepper.param_groups]
    return "state" in own and [len(g["params"]) for g in own.get("param_groups", ())] == sizes


class OptimizerAdapter:
    """An optimizer's state by tensor, and the `extra` that belongs to no parameter."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.stepper = _unwrapped(optimizer), _stepper(optimizer)
        self.groups: list[dict[str, Any]] = self.optimizer.param_groups
        self.local = [t for group in self.stepper.param_groups for t in group["params"]]
        self.states: dict[Any, Any] = self.stepper.state
        self.extra: dict[str, Any] = {}
        self._own = self.stepper.state_dict() if _is_custom(self.stepper) else None
        if self._own is not None:
            numbers = (number for group in self._own["param_groups"] for number in group["params"])
            self._numbered = dict(zip(numbers, self.local, strict=True))
            self.states = {self._numbered.get(k, k): v for k, v in self._own["state"].items()}
            self.extra = {k: v for k, v in self._own.items() if k not in ("state", "param_groups")}
        if shared := {key: value for key, value in self.states.items() if isinstance(key, str)}:
            self.extra["state"] = shared
        self.is_torchs = type(self.stepper).__module__.startswith("torch.optim")
        defaults = self.stepper.defaults.items() if self.is_torchs else ()
        # Flags come and go between versions of torch, but numbers make an optimizer what it is.
        self.essential_settings = {k for k, v in defaults if type(v) in (int, float, tuple)}

    def apply(self, extra: dict[str, Any]) -> None:
        """Finish a load, once `states` and `groups` have their new values."""
        self.states.update(extra.get("state", {}))
        if self._own is None:
            # As load_state_dict does, so that the optimizer can upgrade what an old torch saved.
            self.stepper.__setstate__(
                {"state": self.states, "param_groups": self.stepper.param_groups}
            )
            return
        numbers = {id(tensor): number for number, tensor in self._numbered.items()}
        state = {numbers.get(id(key), key): value for key, value in self.states.items()}
        pairs = zip(self._own["param_groups"], self.stepper.param_groups, strict=True)
        groups = [{**own, **group, "params": own["params"]} for own, group in pairs]
        self.stepper.load_state_dict({**extra, "state": state, "param_groups": groups})


class Member(NamedTuple):
    parameter: Parameter
    tensor: torch.Tensor
    optimizer: OptimizerAdapter
    group: dict[str, Any]
    group_index: int
    states: dict[Any, Any] | None  # None where another rank keeps this parameter's state


def members_of(name: str, optimizers: list[OptimizerAdapter], modules: Modules) -> list[Member]:
    known = {
        key: {tensor: found for view in views for tensor, found in view.parameters().items()}
        for key, views in modules.items()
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
    views = list(map(OptimizerAdapter, optimizers))
    members, flat_states = members_of(name, views, modules), _flat_states(views, modules)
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
    if extras := {str(index): view.extra for index, view in enumerate(views) if view.extra}:
        tree["extra"] = extras
    return tree


def _add_fields(into: Group, member: Member, fields: dict[str, Any]) -> None:
    for field, value in fields.items():
        if isinstance(value, torch.Tensor) and value.shape == member.tensor.shape:
            value = member.parameter.view(value)
        if isinstance(value, Sharded) and field in into:  # another local shard of one parameter
            value = Sharded(value.shape, {**into[field].shards, **value.shards})
        into[field] = value


def _flat_states(optimizers: list[OptimizerAdapter], modules: Modules) -> dict[str, Any] | None:
    stepped = {id(tensor) for optimizer in optimizers for tensor in optimizer.local}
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
                for optimizer in optimizers:
                    by_name = fsdp1.optimizer_state(view.module, optimizer.optimizer)
                    states.update({view.clean(each): fields for each, fields in by_name.items()})
    return states


def mirrors(member: Member, field: str, shape: Shape) -> bool:
    """Whether a stored field has an element for each of its parameter's."""
    return shape == member.parameter.shape and field != "step"


def may_have(member: Member, shape: Shape) -> bool:
    """Whether state of this shape can belong to the parameter. Only torch's own are known."""
    view = member.optimizer
    if not shape or not view.is_torchs or type(view.stepper) is torch.optim.LBFGS:
        return True
    whole = member.parameter.shape
    return len(shape) == len(whole) and all(n in (1, m) for n, m in zip(shape, whole, strict=True))


def new_field(
    member: Member, field: str, shape: Shape, dtype: DType, settings: Mapping[str, Any], device: Any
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

        return DTensor.from_local(fresh, like.device_mesh, run_check=False)  # type: ignore[attr-defined]
    return fresh
