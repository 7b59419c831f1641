"""Refusing tensors whose real values DeepSpeed keeps elsewhere, without importing DeepSpeed.

A state dict's tensors have lost DeepSpeed's marks, and its float16 optimizers leave none. So where
DeepSpeed is imported, the garbage collector is asked for the instances of its classes.
"""

from __future__ import annotations

import gc
import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from zshard.errors import UnsupportedValueError
from zshard.handlers.context import LoadContext
from zshard.handlers.deepspeed_handler import WRAPPER, refusal
from zshard.handlers.optional import imported_class
from zshard.handlers.table import TypeName
from zshard.handlers.torch import compat
from zshard.tree.trees import Path, name_of

# What a ZeRO-3 engine puts in place of each module's dict of parameters.
_ZERO3_PARAMETERS = TypeName("deepspeed.runtime.zero.parameter_offload", "ZeROOrderedDict")
_PARTITIONER = "deepspeed.runtime.zero.partition_parameters"
# Where each of DeepSpeed's optimizers lists the parameters that it has master weights for.
_PARAMETER_GROUPS = ("bit16_groups", "bf16_groups", "fp16_groups")


def is_imported() -> bool:
    return WRAPPER.module in sys.modules


def _instances(kind: TypeName) -> list[Any]:
    found = imported_class(*kind)
    classes: list[type] = [] if found is None else [found]
    for base in classes:  # the list grows as it is walked
        classes += base.__subclasses__()
    # gc.get_objects could return a tuple that another thread is still building, which is unsafe.
    return [each for each in gc.get_referrers(*classes) if type(each) in classes] if classes else []


def refuse_if_taken_over(optimizers: list[torch.optim.Optimizer]) -> None:
    """Refuse an optimizer that was given to `deepspeed.initialize`, and is now inside its own."""
    for wrapper in _instances(WRAPPER):
        if (inner := getattr(wrapper, "optimizer", None)) in optimizers:
            raise refusal(inner)


def _partitioned(name: str) -> UnsupportedValueError:
    return UnsupportedValueError(
        f"{name!r} is a parameter that DeepSpeed's ZeRO-3 has partitioned, so its values are "
        "elsewhere. To save it, have every rank call save_sharded(path, engine.module) inside "
        "`with deepspeed.zero.GatheredParameters(list(engine.parameters()))`, or use "
        "engine.save_checkpoint. To load it, load the model before deepspeed.initialize, and "
        "build it outside deepspeed.zero.Init"
    )


def refuse_if_partitioned(name: str, tensor: torch.Tensor) -> None:
    """Refuse a ZeRO-3 parameter that is not gathered, and the empty tensor detached from one."""
    if (status := getattr(tensor, "ds_status", None)) is not None:
        if status.name != "AVAILABLE":
            raise _partitioned(name)
    elif _is_empty_vector(tensor) and (partitioner := sys.modules.get(_PARTITIONER)):
        known = _zero3_parameters(partitioner.Init.param_id)
        # Each forward gives a parameter a new empty storage, so the name is checked as well.
        if re.split("[./]", name)[-1] in known.names or any(
            compat.storage_id(each) == compat.storage_id(tensor) for each in known.by_id.values()
        ):
            raise _partitioned(name)


def _is_empty_vector(tensor: torch.Tensor) -> bool:
    return compat.has_storage(tensor) and not tensor.is_nested and tensor.shape == (0,)


class _Zero3Parameters(NamedTuple):
    names: set[str]  # within their own modules, such as "weight"
    by_id: WeakValueDictionary[int, torch.Tensor]


@lru_cache(maxsize=1)
def _zero3_parameters(count: int) -> _Zero3Parameters:
    """Find ZeRO-3's parameters. `count` is how many it has made, and is the key of the cache."""
    # A model that zero.Init has partitioned may have no engine yet, so the search would miss it. It
    # still has the names of torch's own layers.
    found = _Zero3Parameters({"weight", "bias"} if count else set(), WeakValueDictionary())
    for parameters in _instances(_ZERO3_PARAMETERS) if count else ():
        for name, tensor in parameters.items():
            if hasattr(tensor, "ds_status"):
                found.names.add(name)
                found.by_id[id(tensor)] = tensor
    return found


class MasterWeights:
    """The storages that DeepSpeed's optimizers overwrite at each step, found for each load."""

    def __init__(self) -> None:
        self._storages = {
            compat.storage_id(parameter)
            for wrapper in _instances(WRAPPER)
            for attribute in _PARAMETER_GROUPS
            for group in getattr(wrapper, attribute, ())
            for parameter in group
        }

    def refuse_targets(self, targets: Iterable[tuple[str, object]]) -> None:
        for name, tensor in targets:
            if not isinstance(tensor, torch.Tensor) or not compat.has_storage(tensor):
                continue
            if hasattr(tensor, "ds_status"):  # even when it is gathered, that is only a copy
                raise _partitioned(name)
            refuse_if_partitioned(name, tensor)
            if self._storages and compat.storage_id(tensor) in self._storages:
                raise UnsupportedValueError(
                    f"DeepSpeed has a master copy of {name!r}, which would undo a load at the next "
                    "step. Load the model before deepspeed.initialize, or resume with "
                    "engine.load_checkpoint"
                )


def refuse_targets(context: LoadContext, targets: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Refuse to load into these tensors if DeepSpeed would undo it."""
    context.index.once(MasterWeights).refuse_targets(targets)


def refuse_module(
    context: LoadContext, path: Path, tensors: Iterable[tuple[str, torch.Tensor]]
) -> None:
    """As `refuse_targets`, for a module, whose hooks may write to tensors that are not bound."""
    if is_imported():
        named = ((name_of((*path, name)), tensor) for name, tensor in tensors)
        refuse_targets(context, (each for each in named if context.selection.covers(each[0])))
