"""Stored tensors that a module's own loading code sees, but that are read only if it uses them.

`load_state_dict` wants every value in memory at once. Here it gets tensors of the right shape and
dtype whose pages are untouched, while a torch function mode watches what is done with them. A
plain `target.copy_(stored)` becomes a read straight into the target, so it needs no second copy
and no other rank. Any other use of a value reads it first.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from zshard.engine.array import Array
from zshard.engine.casting import can_cast
from zshard.geometry.box import Box
from zshard.handlers.context import PendingReads
from zshard.handlers.reads import Reads
from zshard.handlers.torch import allocation, compat
from zshard.handlers.torch.tensors import dtype_of, hold, is_dtensor, is_sharded_tensor

# Values up to this size are read together at the start, and not one by one as they are used.
_SMALL_BYTES = 1 << 16
_ATTRIBUTES = "shape dtype device ndim layout requires_grad is_meta is_cpu is_cuda is_quantized"
_METHODS = "size dim numel nelement element_size is_floating_point is_complex __len__ __hash__"
_NEED_NO_VALUE = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES.split()]
    + [getattr(torch.Tensor, name) for name in _METHODS.split()]
)


@dataclass
class _Unused:
    """A stored value that nothing has looked at or changed."""

    name: str
    source: Array | torch.Tensor
    tensor: torch.Tensor
    nbytes: int  # of its storage
    is_read: bool = False


class _Copy(NamedTuple):
    name: str
    array: Array
    target: torch.Tensor


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return compat.local_tensor(tensor) if is_dtensor(tensor) else tensor


def _storage(tensor: torch.Tensor) -> int | None:
    tensor = _local(tensor)
    if is_sharded_tensor(tensor) or tensor.layout != torch.strided or compat.wraps_tensors(tensor):
        return None
    return compat.storage_id(tensor)


def view_key(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that show the same elements of one storage in the same way."""
    with compat.unobserved():
        if (storage := _storage(tensor)) is None:
            return id(tensor)
        local = _local(tensor)
        return storage, local.storage_offset(), local.shape, local.stride(), local.dtype


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _tensors_in(member)


class DeferredReads(TorchFunctionMode):
    def __init__(self, device: torch.device | None, misfits: list[str]) -> None:
        super().__init__()
        self.written: set[Hashable] = set()  # the `view_key` of each target of a copy
        self.protected: set[Hashable] = set()  # likewise, of targets that must not change
        self.failure: Exception | None = None  # a read's error, which a loader may have caught
        self._device, self._misfits = device, misfits
        self._unused: dict[int | None, _Unused] = {}  # by storage
        self._copies: list[_Copy] = []
        self._awaited: set[int | None] = set()  # the storages that those copies will write to

    def stand_in(self, name: str, source: Array | torch.Tensor, like: object) -> torch.Tensor:
        """A tensor that will have the source's value, placed and sharded `like` its target."""
        dtype = source.dtype if isinstance(source, Array) else dtype_of(source)
        device = self._device
        if isinstance(like, torch.Tensor):
            device = allocation.home_device(like, device)
        if is_dtensor(like) and tuple(like.shape) == tuple(source.shape):
            tensor = allocation.empty_like(like, dtype, device)
        else:
            tensor = allocation.empty(tuple(source.shape), dtype, device)
        local = _local(tensor)
        nbytes = local.untyped_storage().nbytes()
        if not local.is_cpu:
            local.untyped_storage().resize_(0)  # only host memory is free until it is touched
        self._unused[_storage(tensor)] = _Unused(name, source, tensor, nbytes)
        return tensor.detach()

    def read_small(self) -> None:
        self._read([each for each in self._unused.values() if each.nbytes <= _SMALL_BYTES])

    def flush(self) -> None:
        """Make the copies that were put off."""
        with compat.unobserved():
            reads = Reads(device=self._device)
            self._plan_copies(reads)
            self._misfits += reads.conflicts()
            if not self._misfits:
                self._run(reads)

    def hand_over(self, reads: PendingReads) -> None:
        """Leave to `reads` the copies that were put off, and the values that a module has kept."""
        self._plan_copies(reads)
        unread = [each for each in self._unused.values() if not each.is_read]
        self._read([e for e in unread if not compat.release_unless_shared(_local(e.tensor))])
        self._unused.clear()

    def _plan_copies(self, reads: PendingReads) -> None:
        self._misfits += filter(None, (reads.fill(*copy) for copy in self._copies))
        self._copies.clear()
        self._awaited.clear()

    def _read(self, values: list[_Unused]) -> None:
        if not (values := [each for each in values if not each.is_read]):
            return
        reads = Reads()
        for each in values:
            each.is_read = True
            if not (local := _local(each.tensor)).is_cpu:
                local.untyped_storage().resize_(each.nbytes)
            if isinstance(each.source, Array):
                reads.fill(each.name, each.source, each.tensor)
            elif not each.source.is_meta:
                local.copy_(_local(each.source).detach())
        self._run(reads)

    def _run(self, reads: Reads) -> None:
        try:
            reads.run()
        except Exception as error:
            self.failure = error
            raise

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func not in _NEED_NO_VALUE:
            with compat.unobserved():
                tensors = list(_tensors_in((*args, *(kwargs or {}).values())))
                is_copy = func is torch.Tensor.copy_ and len(tensors) == 2 and args[0] is tensors[0]
                if is_copy and self._put_off(*tensors):
                    return args[0]
                used = self._prepare(tensors)
                if is_copy and self._copy_specially(tensors[0], tensors[1], used):
                    return args[0]
        return func(*args, **(kwargs or {}))

    def _prepare(self, tensors: list[torch.Tensor]) -> list[_Unused]:
        """Give the tensors their values. Returns those that were stand-ins until now."""
        storages = list(dict.fromkeys(map(_storage, tensors)))
        if not self._awaited.isdisjoint(storages):
            self.flush()
        used = [self._unused.pop(storage) for storage in storages if storage in self._unused]
        self._read(used)
        return used

    def _put_off(self, target: torch.Tensor, source: torch.Tensor) -> bool:
        """Whether a copy is needless, or has been turned into a read."""
        if (storage := _storage(target)) in self._unused:
            return False
        self.written.add(key := view_key(target))
        if key in self.protected or source is target:
            return True
        value = self._unused.get(_storage(source))
        if value is None or not isinstance(array := value.source, Array) or storage is None:
            return False
        is_plain = view_key(source) == view_key(value.tensor) and not target.is_quantized
        if not (
            is_plain and target.shape == array.shape and can_cast(array.dtype, dtype_of(target))
        ):
            return False
        self._copies.append(_Copy(value.name, array, target))
        self._awaited.add(storage)
        return True

    def _copy_specially(
        self, target: torch.Tensor, source: torch.Tensor, used: list[_Unused]
    ) -> bool:
        """Handle what `copy_` cannot: meta targets, sharded ones, and casts that lose values."""
        name = used[-1].name if used else "a value that a load hook made"
        is_cast = used and not (target.is_quantized or can_cast(dtype_of(source), dtype_of(target)))
        if is_cast and not torch.equal(
            _local(source).to(target.dtype).to(source.dtype), _local(source)
        ):
            self._misfits.append(f"{name!r} has values that do not cast to {target.dtype}")
            return True
        if target.is_meta and not source.is_meta:
            allocation.materialise(name, [target], self._device)
            self.written.add(view_key(target))
        if not is_dtensor(target) or is_dtensor(source):
            return False
        whole, local = source.expand(target.shape), _local(target).detach()
        for piece in hold(name, target).pieces:
            local[Box(piece.start, piece.box.size).slices].copy_(whole[piece.box.slices])
        return True
