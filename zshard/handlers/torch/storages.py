"""Telling which tensors share memory, even before they have any."""

from collections.abc import Hashable

import torch

from zshard.handlers.torch import compat, wrappers
from zshard.handlers.torch.tensors import is_dtensor, is_sharded_tensor


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor inside a DTensor, a thin wrapper, or the argument of a transform like `vmap`."""
    tensor = compat.without_transforms(tensor)
    return wrappers.unwrapped(compat.local_tensor(tensor) if is_dtensor(tensor) else tensor)


def storage_of(tensor: torch.Tensor) -> int | None:
    """Equal for tensors that share a storage. None for one that has no single storage."""
    with compat.unobserved():
        local = local_of(tensor)
        if is_sharded_tensor(local) or local.layout != torch.strided or compat.wraps_tensors(local):
            return None
        return compat.storage_id(local)


def view_key(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that show the same elements of one storage in the same way."""
    with compat.unobserved():
        if (storage := storage_of(tensor)) is None:
            return id(tensor)
        local = local_of(tensor)
        return storage, local.storage_offset(), local.shape, local.stride(), local.dtype
