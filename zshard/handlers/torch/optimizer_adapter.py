"""One optimizer's state and settings, read and written directly where that is safe.

`load_state_dict` would copy the groups and cast the moments, so only an optimizer that overrides
torch's methods, or hooks into them, goes through them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from zshard.errors import MismatchError
from zshard.handlers import deepspeed_handler
from zshard.handlers.torch import compat
from zshard.handlers.torch.optimizer_dtypes import keeping_dtypes
from zshard.tree import trees

# Stored with a parameter's hyperparameters, so that the list of groups can be rebuilt.
GROUP_INDEX = "_group"
MEMBERSHIP = ("params", "param_names", GROUP_INDEX)
SECTIONS = ("state", "param_groups")

# As torch types them: an optimizer may keep anything in a group, and in a parameter's state.
ParamGroup = dict[str, Any]
States = dict[Any, Any]
StateDict = dict[str, Any]


class OptimizerAdapter:
    """An optimizer's state by tensor, its settings by group, and the `extra` that is neither."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = compat.unwrapped_optimizer(optimizer)
        deepspeed_handler.refuse_if_wrapper(self.optimizer)
        self.stepper = compat.local_optimizer(optimizer)  # differs under ZeRO, for example
        # Such a loader may take a state that does not fit the optimizer, and adapt it.
        self.adapts = _overrides(self.stepper, "load_state_dict") or compat.has_load_pre_hooks(
            self.stepper
        )
        self.is_custom = (
            self.adapts
            or _overrides(self.stepper, "state_dict")
            or compat.has_state_dict_hooks(self.stepper)
        )
        self.is_torchs = not self.adapts and type(self.stepper).__module__.startswith("torch.optim")
        own = self.stepper.state_dict() if self.is_custom else None
        self.goes_by_parameter = own is None or _has_usual_shape(own, self.stepper)
        if not self.goes_by_parameter:
            return
        self.groups: list[ParamGroup] = self.optimizer.param_groups
        self.local = [t for group in self.stepper.param_groups for t in group["params"]]
        self.settings = list(map(settings_of, self.groups))
        self.states: States = self.stepper.state
        self.extra: dict[str, object] = {}
        if own is not None:
            self._read_state_dict(own)
        shared = {k: v for k, v in self.states.items() if not isinstance(k, torch.Tensor)}
        if shared:
            self.extra["state"] = shared

    def _read_state_dict(self, own: StateDict) -> None:
        self._packed_groups: list[ParamGroup] = own["param_groups"]
        numbers = (number for group in self._packed_groups for number in group["params"])
        self._numbered = dict(zip(numbers, self.local, strict=True))
        self.states = {self._numbered.get(key, key): v for key, v in own["state"].items()}
        self.extra = {key: value for key, value in own.items() if key not in SECTIONS}
        packed = map(settings_of, self._packed_groups)
        if self.optimizer is self.stepper:
            self.settings = list(packed)
        else:  # the outer groups win: a scheduler changes them a step before the inner ones
            self.settings = [a | b for a, b in zip(packed, self.settings, strict=True)]

    def lacking_settings(self, stored: Mapping[str, object]) -> set[str]:
        """The settings that this optimizer needs and `stored` lacks, as when another kind saved it.

        It checks only torch's own optimizers, and only numbers, since flags differ between
        versions.
        """
        defaults = self.stepper.defaults if self.is_torchs else {}
        lacking = {k for k, v in defaults.items() if type(v) in (int, float, tuple)} - stored.keys()
        if lacking:  # __setstate__ supplies those that an older torch did not have
            group: ParamGroup = {**stored, "params": []}
            blank = object.__new__(type(self.stepper))
            blank.__setstate__({"defaults": {**defaults}, "state": {}, "param_groups": [group]})
            lacking -= group.keys()
        return lacking

    def apply(self, settings: list[ParamGroup], extra: StateDict) -> None:
        """Finish a load, once `states` has its new value for each tensor."""
        for key in [key for key in self.states if not isinstance(key, torch.Tensor)]:
            del self.states[key]
        self.states.update(extra.get("state", {}))
        before = list(map(settings_of, self.groups))
        if self.is_custom:
            self._load_own_way(settings, extra)
        else:
            self._load_in_place(settings)
        groups = zip(self.optimizer.param_groups, self.stepper.param_groups, strict=True)
        for index, (outer, inner) in enumerate(groups):
            outer.update(settings_of(inner))
            # Put back the settings that the load dropped, since a scheduler may still need them.
            for key, value in before[index].items() if index < len(before) else ():
                inner.setdefault(key, value)

    def _load_in_place(self, settings: list[ParamGroup]) -> None:
        sources: dict[int, torch.Tensor] = {}  # what each tensor setting was filled from, by its id
        for group, loaded in zip(self.stepper.param_groups, settings, strict=True):
            for key in settings_of(group).keys() - loaded.keys():
                del group[key]
            for key, value in loaded.items():
                old = group.get(key)
                # A tensor is filled in place, since a captured graph may refer to it. If groups
                # share one and now need different values, only the first keeps it.
                if _are_alike(old, value) and sources.setdefault(id(old), value) is value:
                    group[key].detach().copy_(value)
                else:
                    group[key] = value
        # As load_state_dict does, so that the optimizer can upgrade what an old version saved.
        self.stepper.__setstate__({"state": self.states, "param_groups": self.stepper.param_groups})

    def _load_own_way(self, settings: list[ParamGroup], extra: StateDict) -> None:
        numbers = {id(tensor): number for number, tensor in self._numbered.items()}
        state = {numbers.get(id(key), key): value for key, value in self.states.items()}
        groups = [
            {key: own[key] for key in MEMBERSHIP if key in own} | loaded
            for own, loaded in zip(self._packed_groups, settings, strict=True)
        ]
        stored = {**extra, "state": state, "param_groups": groups}
        try:
            # The first try has only what was stored, since a loader may recognise an old version by
            # the keys that it lacks.
            load_state_dict(self.stepper, trees.map_leaves(lambda _, leaf: leaf, stored))
        except MismatchError as error:
            padded = [own | group for own, group in zip(self._packed_groups, groups, strict=True)]
            absent = {key for own in (self.extra, *self._packed_groups) for key in own}
            cause = error.__cause__
            if not isinstance(cause, KeyError) or absent.isdisjoint(cause.args):
                raise
            load_state_dict(self.stepper, {**self.extra, **stored, "param_groups": padded})


def load_state_dict(optimizer: Optimizer, state_dict: StateDict) -> None:
    """The optimizer's own method, except that moments keep their dtype."""
    try:
        with keeping_dtypes(optimizer, state_dict):
            optimizer.load_state_dict(state_dict)
    except (KeyError, ValueError) as error:
        raise MismatchError(f"the optimizer refused its loaded state: {error!r}") from error


def settings_of(group: Mapping[str, object]) -> ParamGroup:
    return {key: value for key, value in group.items() if key not in MEMBERSHIP}


def _overrides(optimizer: Optimizer, method: str) -> bool:
    inherited = getattr(type(optimizer), method) is getattr(Optimizer, method)
    return not inherited or method in vars(optimizer)


def _has_usual_shape(state_dict: object, optimizer: Optimizer) -> bool:
    match state_dict:
        case {"state": {}, "param_groups": [*groups]} if all(
            isinstance(group, dict) and "params" in group for group in groups
        ):
            return _sizes(groups) == _sizes(optimizer.param_groups)
    return False


def _sizes(groups: list[ParamGroup]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _are_alike(first: object, second: object) -> bool:
    return (
        isinstance(first, torch.Tensor)
        and isinstance(second, torch.Tensor)
        and (first.shape, first.dtype) == (second.shape, second.dtype)
    )
