"""Lazy layers, which take their shapes from the checkpoint."""

from __future__ import annotations

from collections.abc import Container
from contextlib import ExitStack
from typing import TypeGuard

import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from zshard.engine.array import Array
from zshard.formats.contents import for_rank
from zshard.handlers.stored import lookup
from zshard.handlers.torch import compat
from zshard.handlers.torch.modules import ModuleAdapter


def is_lazy(value: object) -> TypeGuard[UninitializedParameter | UninitializedBuffer]:
    return type(value) in (UninitializedParameter, UninitializedBuffer)


def give_shapes(
    adapter: ModuleAdapter, stored: object, undo: ExitStack, frozen: Container[str]
) -> None:
    """Materialise each uninitialised tensor that is stored, and tell `undo` how to reverse that.

    This cannot wait for the checks, since an optimizer's state is checked against these shapes.
    """
    for prefix, module in adapter.submodules.items():
        if not isinstance(module, LazyModuleMixin):
            continue
        for name, tensor in compat.direct_tensors(module):
            if is_lazy(tensor) and prefix + name not in frozen:
                array = for_rank(lookup(stored, prefix + name), None)
                if isinstance(array, Array):
                    undo.callback(_forget_shape, tensor, type(tensor), tensor.data)
                    tensor.materialize(array.shape)


def _forget_shape(tensor: torch.Tensor, kind: type[torch.Tensor], data: torch.Tensor) -> None:
    tensor.data = data
    tensor.__class__ = kind
