"""Telling the layers of another pipeline stage from stored names that are simply unknown."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from enum import IntEnum

from torch import nn
from torch.nn.utils import parametrize

from zshard.handlers.torch import compat
from zshard.handlers.torch.modules import ModuleAdapter

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class _Absence(IntEnum):
    """What a model lacks of a stored name."""

    VALUE = 0  # only the value: its module is here
    ROOT_TENSOR = 1  # a tensor that the root has set to None, such as a table of positions
    MODULE = 2


def of_other_stages(adapters: list[ModuleAdapter], names: Iterable[str], alone: bool) -> set[str]:
    """The names, among these with no target, whose module is in none of this rank's stages.

    `alone` says that no other rank can hold another stage.
    """
    found = {name: min(_absence(name, each.submodules) for each in adapters) for name in names}
    # Every stage has the root, so its tensors are another stage's only if whole layers are too.
    is_stage = not alone and _Absence.MODULE in found.values()
    least = _Absence.ROOT_TENSOR if is_stage else _Absence.MODULE
    return {name for name, absence in found.items() if absence >= least}


def _absence(name: str, modules: Mapping[str, nn.Module]) -> _Absence:
    """What the model lacks of this name.

    A pipeline stage deletes a child of the root or of a container, or replaces a child with None or
    Identity.
    """
    levels = name.split(".")
    prefixes = ["".join(f"{level}." for level in levels[:n]) for n in range(len(levels))]
    depth = max(n for n, prefix in enumerate(prefixes) if prefix in modules)
    owner = modules[prefixes[depth]]
    if isinstance(owner, nn.Identity) and not compat.direct_tensors(owner):
        return _Absence.MODULE
    if any(parametrize.is_parametrized(modules[p]) for p in prefixes[:depth]) and (
        "parametrizations" in levels[:depth]
    ):
        return _Absence.VALUE  # these containers are part of the layer that they parametrize
    is_model = depth == 0 and bool(compat.children(owner)) and not _is_layer(owner)
    attribute = getattr(owner, levels[depth], _Absence.MODULE)
    if depth == len(levels) - 1:
        return _Absence.ROOT_TENSOR if is_model and attribute is None else _Absence.VALUE
    if attribute is None:
        is_tensor = levels[depth] in dict(compat.direct_tensors(owner))
        return _Absence.VALUE if is_tensor else _Absence.MODULE
    was_deleted = attribute is _Absence.MODULE and levels[depth] != "parametrizations"
    may_delete = is_model or isinstance(owner, _CONTAINERS)
    return _Absence.MODULE if was_deleted and may_delete else _Absence.VALUE


def _is_layer(module: nn.Module) -> bool:
    """Whether it is one of torch's layers with tensors of its own, which no pipeline splits."""
    kind = parametrize.type_before_parametrizations(module)
    is_torchs = kind is not nn.Module and kind.__module__.startswith(("torch.nn.", "torch.ao."))
    return is_torchs and bool(compat.direct_tensors(module))
