"""Checking that a composite's inner elements are in the order of its values.

Shapes cannot show this. So parts of an inner tensor are changed in a copy of the composite, and
only the same parts of its values may change.
"""

from __future__ import annotations

import math
from functools import cached_property

import torch

from zshard.handlers.torch import allocation, compat, wrappers
from zshard.handlers.torch.subclass_resharding import CannotReshard

_FEW = 256  # with more parts than this, one random trial is enough to show a shuffle


class OrderCheck:
    """One load's trials. Each kind and shape of shard is tried once."""

    def __init__(self) -> None:
        self._passed: set[tuple[str, str, int]] = set()

    def require(self, tensor: torch.Tensor, kind: str, name: str, dims: list[int]) -> None:
        """Raise unless an inner tensor can be cut along these dims. `kind` describes the shard."""
        if compat.is_low_bit_moment(tensor):  # these are large, and known to be in order
            return
        trial = _Trial(tensor)
        for dim in dims:
            if (kind, name, dim) in self._passed:
                continue
            try:
                follows = trial.follows(name, dim)
            except Exception as error:  # the class's own code may raise anything
                raise CannotReshard(
                    "may be in a kernel's own order, and its class could not show its values "
                    f"({error!s:.200})"
                ) from None
            if not follows:
                raise CannotReshard("is not in the order of the tensor's values")
            self._passed.add((kind, name, dim))


class _Trial:
    def __init__(self, like: torch.Tensor) -> None:
        self._like = like
        self._random = torch.Generator().manual_seed(0)

    @cached_property
    def _copy(self) -> torch.Tensor:
        """A tensor like it, full of small numbers that are valid as scales, codes or indices."""
        copy = allocation.unfilled("the tensor", self._like, self._like.device)
        for inner in wrappers.inner_tensors(copy).values():
            numbers = torch.empty(inner.shape, dtype=torch.uint8, device="cpu")
            if inner.is_floating_point() and inner.numel() <= _FEW:  # a table's entries must differ
                numbers = torch.linspace(1, 2, inner.numel(), device="cpu").view(inner.shape)
            else:
                numbers.random_(1, 3, generator=self._random)
            inner.copy_(numbers)
        return copy

    @torch.no_grad()
    def follows(self, name: str, dim: int) -> bool:
        """Whether equal parts of the inner tensor along a dim give those parts of the values."""
        shape, held = self._like.shape, wrappers.inner_tensors(self._like)[name].shape
        # A flat inner tensor is compared with all the dims up to this one, flattened.
        first = dim if len(held) == len(shape) else 0
        count = math.gcd(math.prod(shape[first : dim + 1]), held[first])
        if count == 1:
            return True
        inner = wrappers.inner_tensors(self._copy)[name]
        original, before = inner.clone(), wrappers.values_of(self._copy).clone()
        other = original.float().add(1).to(inner.dtype)
        ranks = torch.randperm(count, generator=self._random, device="cpu").to(inner.device)
        for bit in range((count - 1).bit_length() if count <= _FEW else 1):
            chosen = (ranks >> bit & 1).bool()
            inner_parts = (math.prod(held[:first]), count, -1)
            mixed = torch.where(
                chosen[:, None], other.reshape(inner_parts), original.reshape(inner_parts)
            )
            inner.copy_(mixed.reshape(held))
            differs = wrappers.values_of(self._copy) != before
            changed = differs.reshape(math.prod(shape[:first]), count, -1).any(2).any(0)
            if not changed.any() or changed[~chosen].any():
                return False
        inner.copy_(original)
        return True
