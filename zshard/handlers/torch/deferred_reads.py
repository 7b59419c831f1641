"""Stored tensors that a module's own loading code sees, but that are read only if it uses them.

`load_state_dict` wants every value in memory at once. Here it gets tensors of the right shape and
dtype whose pages are untouched, while a torch function mode watches what is done with them. A
plain `target.copy_(stored)` becomes a read straight into the target, so it needs no second copy
and no other rank. Any other use of a value reads it first.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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
from zshard.handlers.torch.protection import Protection, written_by
from zshard.handlers.torch.storages import local_of, storage_of, view_key
from zshard.handlers.torch.tensors import describe, dtype_of, is_dtensor

# Values up to this size are read together at the start, and not one by one as they are used.
_SMALL_BYTES = 1 << 16
_ATTRIBUTES = "shape dtype device ndim layout requires_grad is_meta is_cpu is_cuda is_quantized"
_METHODS = "size dim numel nelement element_size is_floating_point is_complex __len__ __hash__"
_NEED_NO_VALUE = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES.split()]
    + [getattr(torch.Tensor, name) for name in _METHODS.split()]
)


@dataclass
class _StandIn:
    """A stored value, and the tensor that has it once it is read."""

    name: str
    source: Array | torch.Tensor
    tensor: torch.Tensor
    nbytes: int  # of its storage
    is_read: bool = False


class _Copy(NamedTuple):
    name: str
    array: Array
    target: torch.Tensor


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _tensors_in(member)


def _loses_values(source: torch.Tensor, dtype: torch.dtype, is_stored: bool) -> bool:
    """Whether a cast loses values. Floats may round, but not overflow.

    Any other type must stay exact, but is checked only if the value is a stored one.
    """
    if source.is_floating_point() and dtype.is_floating_point:
        if torch.finfo(dtype).max >= torch.finfo(source.dtype).max:
            return False
        wide = source if source.element_size() > 1 else source.float()  # float8 has few operators
        return not torch.equal(wide.to(dtype).to(wide.dtype).isfinite(), wide.isfinite())
    if not is_stored or (source.is_complex() and dtype.is_complex):
        return False
    return not torch.equal(source.to(dtype).to(source.dtype), source)


def _is_swapping_load(
    func: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> bool:
    """Whether this is the copy that torch makes when it is set to swap parameters."""
    if func is not torch.Tensor.module_load or len(args) != 2 or kwargs.get("assign"):
        return False
    return all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in args)


class DeferredReads(TorchFunctionMode):
    """`reads` are the rest of the load's. They run early if a loader uses one of their targets."""

    def __init__(self, reads: PendingReads, protection: Protection, misfits: list[str]) -> None:
        super().__init__()
        self.written: set[Hashable] = set()  # the `view_key` of each target of a copy
        self.failure: Exception | None = None  # a read's error, which a loader may have caught
        self._reads, self._device = reads, reads.device
        self._protection, self._misfits = protection, misfits
        self._unused: dict[int | None, _StandIn] = {}  # by storage
        self._used: dict[int | None, _StandIn] = {}  # those that were looked at, or changed
        self._copies: list[_Copy] = []
        self._awaited: set[int | None] = set()  # the storages that those copies will write to
        self._awaited_elsewhere = set(map(storage_of, _tensors_in(reads.targets()))) - {None}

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
        local = local_of(tensor)
        nbytes = local.untyped_storage().nbytes()
        if not local.is_cpu:
            local.untyped_storage().resize_(0)  # untouched pages cost nothing only on the host
        self._unused[storage_of(tensor)] = _StandIn(name, source, tensor, nbytes)
        return tensor.detach()

    def read_small(self) -> None:
        self._read([each for each in self._unused.values() if each.nbytes <= _SMALL_BYTES])

    def flush(self) -> None:
        """Make the copies that were put off."""
        with compat.unobserved():
            self._wait_for_others(self._awaited)
            reads = self._reads.branch()
            self._plan_copies(reads)
            self._run_early(reads)

    def hand_over(self) -> None:
        """Add the postponed copies to the load's reads, and read stand-ins that a module kept."""
        self._plan_copies(self._reads)
        unread = [each for each in self._unused.values() if not each.is_read]
        self._read([e for e in unread if not compat.release_unless_shared(local_of(e.tensor))])
        self._unused.clear()
        self._used.clear()

    def _wait_for_others(self, storages: Iterable[int | None]) -> None:
        if not self._awaited_elsewhere.isdisjoint(storages):
            self._awaited_elsewhere.clear()
            self._run_early(self._reads)

    def _run_early(self, reads: PendingReads) -> None:
        if not self._misfits:
            with self._noting_failure():
                self._misfits += reads.run_early()

    def _plan_copies(self, reads: PendingReads) -> None:
        self._misfits += filter(None, (reads.fill(*copy) for copy in self._copies))
        self._copies.clear()
        self._awaited.clear()

    def _read(self, values: list[_StandIn]) -> None:
        if not (values := [each for each in values if not each.is_read]):
            return
        reads = Reads()
        for each in values:
            each.is_read = True
            if not (local := local_of(each.tensor)).is_cpu:
                local.untyped_storage().resize_(each.nbytes)
            if isinstance(each.source, Array):
                reads.fill(each.name, each.source, each.tensor)
            elif not each.source.is_meta:
                local.copy_(local_of(each.source).detach())
        with self._noting_failure():
            reads.run()

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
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
        kwargs = kwargs or {}
        if _is_swapping_load(func, args, kwargs):
            target = self.__torch_function__(torch.Tensor.copy_, types, args)
            assert isinstance(target, torch.Tensor)
            return target.detach()
        if func not in _NEED_NO_VALUE:
            with compat.unobserved():
                tensors = list(_tensors_in((*args, *kwargs.values())))
                is_copy = func is torch.Tensor.copy_ and len(tensors) == 2 and args[0] is tensors[0]
                if is_copy and self._put_off(*tensors):
                    return args[0]
                self._prepare(tensors)
                self._protection.back_up(_tensors_in(written_by(func, args, kwargs)))
                if is_copy and self._copy_specially(*tensors):
                    return args[0]
        return func(*args, **kwargs)

    def _prepare(self, tensors: list[torch.Tensor]) -> None:
        """Give the tensors their values."""
        storages = list(dict.fromkeys(map(storage_of, tensors)))
        self._wait_for_others(storages)
        if not self._awaited.isdisjoint(storages):
            self.flush()
        used = {each: self._unused.pop(each) for each in storages if each in self._unused}
        self._used |= used
        self._read(list(used.values()))

    def _put_off(self, target: torch.Tensor, source: torch.Tensor) -> bool:
        """Whether a copy is needless, or has been turned into a read."""
        if (storage := storage_of(target)) in self._unused:
            return False
        self.written.add(key := view_key(target))
        if key in self._protection.keys or source is target:
            return True
        if self._protection.covers(storage):
            return False
        value = self._unused.get(storage_of(source))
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

    def _copy_specially(self, target: torch.Tensor, source: torch.Tensor) -> bool:
        """Handle what `copy_` cannot: meta targets, sharded ones, and copies that lose values."""
        value = self._used.get(storage_of(source))
        name = value.name if value else "a value that a load hook made"
        is_parameter = isinstance(target, torch.nn.Parameter)
        is_cast = source.dtype != target.dtype and not (target.is_quantized or source.is_meta)
        is_checked = is_cast and (value is not None or is_parameter)
        if is_checked and _loses_values(
            local_of(source), target.dtype, is_stored=value is not None
        ):
            self._misfits.append(f"{name!r} has values that do not cast to {target.dtype}")
            return True
        if target.is_meta and not source.is_meta:
            allocation.materialise(name, [target], self._device)
            self.written.add(view_key(target))
        if is_parameter and value and isinstance(array := value.source, Array):
            is_whole = view_key(source) == view_key(value.tensor) and target.shape == array.shape
            if is_whole and storage_of(target) is not None:
                self._misfits += self._reads.note_filled(name, array, target)
        if not is_dtensor(target) or is_dtensor(source):
            return False
        whole, local = source.expand(target.shape), local_of(target).detach()
        for piece in describe(name, target).pieces:
            local[Box(piece.start, piece.box.size).slices].copy_(whole[piece.box.slices])
        return True
