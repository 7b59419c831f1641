"""The tensor reads of one load, gathered first and then run together."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from zshard.engine import planner
from zshard.engine.aliasing import require_intact
from zshard.engine.array import Array
from zshard.engine.buffers import HostBuffer
from zshard.engine.casting import can_cast
from zshard.engine.compare import are_equal
from zshard.engine.pages import prefer_huge_pages
from zshard.engine.planner import Request
from zshard.engine.progress import Progress, reporting
from zshard.engine.scheduler import Advance
from zshard.errors import UnsupportedValueError
from zshard.formats.casts import NO_CASTS, Casts
from zshard.formats.roles import HOW_TO_DEQUANTIZE, Roles, without_scale
from zshard.geometry.box import Box
from zshard.handlers import optional, table
from zshard.handlers.base import Handler, TensorHandler
from zshard.handlers.shards import LocalShards
from zshard.spec.dtypes import DType
from zshard.spec.values import Unreadable
from zshard.tree import trees

if TYPE_CHECKING:
    import torch

# A string, so that torch is not imported.
Device: TypeAlias = "torch.device | str | int | None"
Reader = Callable[[list[Request], Advance], None]

_sizes: ContextVar[list[int]] = ContextVar("zshard_sizes_read")


@contextmanager
def counting_reads() -> Iterator[list[int]]:
    """Collect the size of each `Reads.run` in the block, including those by hooks and handlers."""
    sizes: list[int] = []
    token = _sizes.set(sizes)
    try:
        yield sizes
    finally:
        _sizes.reset(token)


@dataclass
class _Fill:
    name: str
    array: Array
    target: object
    shards: LocalShards
    tied: tuple[_Fill, ...] = ()  # later names for the same memory

    def targets(self) -> list[object]:
        """The distinct objects that share this memory."""
        if not self.tied:
            return [self.target]
        return list({id(fill.target): fill.target for fill in (self, *self.tied)}.values())


def check_framework(framework: str | None, device: Device) -> None:
    if framework not in (None, "numpy", "torch"):
        raise UnsupportedValueError(f"framework= takes 'numpy' or 'torch', not {framework!r}")
    if framework == "numpy" and device is not None and str(device) != "cpu":
        raise UnsupportedValueError("NumPy arrays have no device; drop device= or framework=")


class Reads:
    """Nothing is read, and no target changes, until `run`."""

    def __init__(self, framework: str | None = None, device: Device = None) -> None:
        check_framework(framework, device)
        if framework == "torch" and not optional.is_installed():
            raise UnsupportedValueError("torch is not installed; use framework='numpy'")
        self.device: torch.device | None = None
        if device is not None and framework != "numpy":
            if not optional.is_installed():
                raise UnsupportedValueError("device= needs torch, which is not installed")
            from zshard.handlers.torch import allocation

            self.device = allocation.usable_device(device)
        self._framework = framework
        self._fills: dict[Hashable, _Fill] = {}
        self._fresh: dict[tuple[Array, DType], object] = {}
        self._cast_fills: list[tuple[str, Array, DType]] = []
        self._new: set[Hashable] = set()
        self._filled: dict[Hashable, _Fill] = {}  # the parameters that are loaded already
        self._read_early: set[str] = set()  # the names of stored arrays

    def branch(self) -> Reads:
        """New reads that run separately. Their tied targets are still checked against these."""
        other = Reads()
        other.device, other._filled = self.device, self._filled
        return other

    def fill(
        self, name: str, array: Array, target: object, shards: LocalShards | None = None
    ) -> str | None:
        """Plan to fill what a target has in common with the array, or return why it cannot be."""
        shards = shards or table.local_shards(name, target)
        if shards.dtype is not None and shards.dtype != array.dtype:
            if not can_cast(array.dtype, shards.dtype):
                cast = f"{array.dtype.name}, which does not cast to {shards.dtype.name}"
                return f"{name!r} is stored as {cast}"
            if shards.dtype.family == "float":
                self._cast_fills.append((name, array, shards.dtype))
        for piece in shards.pieces:
            if obstacle := piece.buffer.obstacle():
                return f"{name!r} {obstacle}"
        fill = _Fill(name, array, target, shards)
        if (first := self._fills.setdefault(shards.memory, fill)) is not fill:
            first.tied += (fill,)
        return None

    def note_new(self, shards: LocalShards) -> None:
        """Say that this load has allocated a tensor, which nothing has touched yet."""
        self._new.add(shards.memory)

    def will_fill(self, shards: LocalShards) -> bool:
        return shards.memory in self._fills

    def targets(self) -> list[object]:
        """What is still to be filled."""
        return [fill.target for fill in self._fills.values()]

    def note_filled(self, name: str, array: Array, target: object) -> list[str]:
        """Note that a hook fills a parameter from the array. Returns conflicts with tied names."""
        fill = _Fill(name, array, target, table.local_shards(name, target))
        conflicts = self._conflicts([fill])
        self._filled[fill.shards.memory] = fill
        return conflicts

    def fresh(self, stored: object, casts: Casts = NO_CASTS) -> object:
        """A copy of a stored tree with a new tensor for each array, to be filled by `run`."""

        def leaf(path: trees.Path, value: object) -> object:
            if type(value) is Unreadable:
                raise value.error()
            if not isinstance(value, Array):
                return value
            # Tied names stay tied if they get the same dtype.
            if (key := (value, casts.dtype_of(path, value))) not in self._fresh:
                self._fresh[key] = self._allocate(*key)
            return self._fresh[key]

        return optional.revive(trees.map_leaves(leaf, stored))

    def _allocate(self, array: Array, dtype: DType) -> object:
        framework = self._framework or (array.framework if optional.is_installed() else "numpy")
        handler = table.allocator_for(
            "torch" if framework == "torch" and dtype.in_torch else "numpy"
        )
        out: object = handler.allocate(array.shape, dtype, self.device)
        self.note_new(shards := handler.local_shards(array.name, out))
        shards.dtype = dtype  # NumPy shows a torch-only type as integers, but that is no cast
        self.fill(array.name, array, out, shards)
        return out

    def conflicts(self) -> list[str]:
        """A sentence for each pair of tied targets whose stored values differ on this rank."""
        return self._conflicts(self._fills.values())

    def _conflicts(self, fills: Collection[_Fill]) -> list[str]:
        pairs = [(first, other) for first in fills for other in first.tied]
        if filled := self._filled:
            pairs += [(filled[f.shards.memory], f) for f in fills if f.shards.memory in filled]
        return [
            f"{first.name!r} and {other.name!r} are tied here, but are stored with different "
            "values; untie them, or choose one with select="
            for first, other in pairs
            if other.array is not first.array and _differ(first.array, other.array, first.shards)
        ]

    def lost_scales(self, roles: Roles) -> list[str]:
        """A sentence for each quantized weight that would be cast while its scale is not read."""
        if not self._cast_fills:
            return []
        read = self._array_names() | self._read_early
        lost = [
            without_scale(name, array, dtype, scales)
            for name, array, dtype in self._cast_fills
            if (scales := roles.lacking_scales(array, read))
        ]
        return [f"{lost[0]}, which is not loaded. {HOW_TO_DEQUANTIZE}", *lost[1:]] if lost else []

    def _array_names(self) -> set[str]:
        return {fill.array.name for first in self._fills.values() for fill in (first, *first.tied)}

    def _requests(self, fill: _Fill) -> list[Request]:
        if fill.shards.meta:
            handler = table.tensor_handler_for(fill.name, fill.target)
            handler.materialise(fill.name, fill.targets(), self.device)
            fill.shards = handler.local_shards(fill.name, fill.target)
            self.note_new(fill.shards)
        dtype = fill.shards.dtype or fill.array.dtype
        pieces = fill.shards.pieces
        if fill.array.shape != fill.shards.shape:
            corners = (p._replace(box=p.box.intersect(Box.whole(fill.array.shape))) for p in pieces)
            pieces = [piece for piece in corners if piece.box.volume]
        return [Request(fill.array, p.box, p.buffer, p.start, dtype) for p in pieces]

    def run_early(self) -> list[str]:
        """Run and forget the reads planned so far. If tied targets conflict, only report that."""
        if conflicts := self.conflicts():
            return conflicts
        self.run()
        self._read_early |= self._array_names()
        for fill in self._fills.values():
            if table.handler_for(fill.target).is_learned(fill.target):
                self._filled[fill.shards.memory] = fill
        self._fills.clear()
        return []

    def run(self, progress: Progress = False, read: Reader | None = None) -> None:
        requests: list[Request] = []
        new: list[Request] = []
        for fill in self._fills.values():
            own = self._requests(fill)
            requests += own
            if self._new and fill.shards.memory in self._new:
                new += own
        prefer_huge_pages({r.sink.bounds for r in new if isinstance(r.sink, HostBuffer)})
        total = sum(request.nbytes for request in requests)
        _sizes.get([]).append(total)
        try:
            with reporting(progress, "load", total) as advance:
                (read or planner.read)(requests, advance)
            require_intact(requests)
        finally:
            finish_all(target for fill in self._fills.values() for target in fill.targets())


def _differ(first: Array, second: Array, shards: LocalShards) -> bool:
    boxes = [Box.whole(shards.shape)] if shards.meta else [piece.box for piece in shards.pieces]
    return first.shape != second.shape or not all(are_equal(first, second, box) for box in boxes)


def finish_all(tensors: Iterable[object]) -> None:
    """Tell each handler, in one call, which of its tensors were written to."""
    by_handler: dict[Handler[Any], list[object]] = {}
    for tensor in tensors:
        by_handler.setdefault(table.handler_for(tensor), []).append(tensor)
    for handler, own in by_handler.items():
        assert isinstance(handler, TensorHandler)
        handler.finish(own)


def read_now(
    stored: object, *, framework: str | None = None, device: Device = None, casts: Casts = NO_CASTS
) -> Any:
    """A copy of a stored tree, with its arrays read into new tensors."""
    reads = Reads(framework, device)
    value = reads.fresh(stored, casts)
    reads.run()
    return value
