"""Keeps `Optimizer.load_state_dict` from casting moments to their parameter's dtype.

torch casts a state whose key is a parameter's number, and leaves any other as it is. So a hook,
which runs after the optimizer's own hooks, replaces each number with the parameter itself.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from zshard.handlers.torch import compat
from zshard.tree import trees
from zshard.tree.trees import Path


@contextmanager
def keeping_dtypes(optimizer: Optimizer, state_dict: object) -> Iterator[None]:
    """Within this, the optimizer and any that it wraps keep the dtypes of `state_dict`."""
    leaves = (leaf for _, leaf in trees.leaves(state_dict))
    stored = {leaf.dtype for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim}
    with ExitStack() as hooks:
        for each in filter(compat.takes_hooks, _with_wrapped(optimizer)):
            hooks.enter_context(each.register_load_state_dict_pre_hook(partial(_refile, stored)))
        yield


def step_is_on_device(settings: Mapping[str, object]) -> bool:
    """Whether a group counts its steps on its parameters' device, and not on the CPU."""
    return bool(settings.get("fused") or settings.get("capturable"))


def _with_wrapped(optimizer: Optimizer) -> list[Optimizer]:
    found = [optimizer]
    for outer in found:  # the list grows as it is walked
        for value in vars(outer).values():
            for inner in value if type(value) in (list, tuple) else [value]:
                if isinstance(inner, Optimizer) and inner not in found:
                    found.append(inner)
    return found


def _refile(
    stored: set[torch.dtype], optimizer: Optimizer, state_dict: dict[str, Any]
) -> dict[str, Any]:
    # torch's own steps need the parameter's dtype, and a hook may have narrowed what was saved.
    widens = type(optimizer).step.__module__.startswith("torch.optim.")

    def place(parameter: torch.Tensor, group: dict[str, object], path: Path, leaf: Any) -> object:
        if not isinstance(leaf, torch.Tensor) or parameter.is_meta:
            return leaf
        if path[-1:] == ("step",):
            return leaf.to(parameter.device, torch.float32) if step_is_on_device(group) else leaf
        is_new = leaf.ndim and leaf.dtype not in stored  # a hook made it, and expects the cast
        is_narrow = widens and leaf.is_floating_point() and leaf.itemsize < parameter.itemsize
        casts = parameter.is_floating_point() and (is_new or is_narrow)
        return leaf.to(parameter.device, parameter.dtype if casts else leaf.dtype)

    # If the sizes differ, torch says so next.
    owners = {
        number: (parameter, saved)
        for saved, own in zip(state_dict["param_groups"], optimizer.param_groups, strict=False)
        for number, parameter in zip(saved["params"], own["params"], strict=False)
    }
    state = {}
    for key, value in state_dict["state"].items():
        if key in owners:
            parameter, group = owners[key]
            state[parameter] = trees.map_leaves(partial(place, parameter, group), value)
        else:
            state[key] = value
    return {**state_dict, "state": state}
