"""The tensor reads of one load, gathered first and then run together."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from zshard.engine import planner
from zshard.engine.aliasing import require_intact
from zshard.engine.array import Array
from zshard.engine.buffers import HostBuffer
from zshard.engine.casting import can_cast
from zshard.engine.compare import are_equal
from zshard.engine.pages import prefer_huge_pages
from zshard.engine.planner import Request
from zshard.engine.progress import Progress, reporting
from zshard.engine.results import new_array
from zshard.errors import UnsupportedValueError
from zshard.geometry.box import Box
from zshard.geometry.sharded import Sharded
from zshard.handlers import leaves, optional
from zshard.handlers.shards import LocalShards
from zshard.spec import dtypes
from zshard.spec.values import Unreadable
from zshard.tree import trees


@dataclass
class _Fill:
    name: str
    array: Array
    target: Any
    held: LocalShards
    tied: tuple[_Fill, ...] = ()  # later names for the same memory


def check_framework(framework: str | None, device: Any) -> None:
    if framework not in (None, "numpy", "torch"):
        raise UnsupportedValueError(f"framework= takes 'numpy' or 'torch', not {framework!r}")
    if framework == "numpy" and device is not None and str(device) != "cpu":
        raise UnsupportedValueError("NumPy arrays have no device; drop device= or framework=")


class Reads:
    def __init__(
        self, framework: str | None = None, device: Any = None, dtype: object = None
    ) -> None:
        check_framework(framework, device)
        if framework == "torch" and not optional.is_installed():
            raise UnsupportedValueError("torch is not installed; use framework='numpy'")
        self.device = None
        if device is not None and framework != "numpy":
            if not optional.is_installed():
                raise UnsupportedValueError("device= needs torch, which is not installed")
            from zshard.handlers.torch import allocation

            self.device = allocation.usable_device(device)
        self._framework, self._dtype = framework, dtypes.float_option(dtype)
        self._fills: dict[Hashable, _Fill] = {}
        self._fresh: dict[Array, Any] = {}
        self._new: set[Hashable] = set()

    def fill(
        self, name: str, array: Array, target: Any, held: LocalShards | None = None
    ) -> str | None:
        """Plan to fill a target of the array's shape, or return why it cannot be."""
        held = held or leaves.hold(name, target)
        if held.dtype is not None and not can_cast(array.dtype, held.dtype):
            cast = f"{array.dtype.name}, which does not cast to {held.dtype.name}"
            return f"{name!r} is stored as {cast}"
        for piece in held.pieces:
            if obstacle := piece.buffer.obstacle():
                return f"{name!r} {obstacle}"
        fill = _Fill(name, array, target, held)
        if (first := self._fills.setdefault(held.memory, fill)) is not fill:
            first.tied += (fill,)
        return None

    def note_new(self, held: LocalShards) -> None:
        """Say that this load has allocated a tensor, which nothing has touched yet."""
        self._new.add(held.memory)

    def will_fill(self, held: LocalShards) -> bool:
        return held.memory in self._fills

    def fresh(self, stored: Any) -> Any:
        """A copy of a stored tree with a new tensor for each array, to be filled by `run`."""

        def leaf(_: trees.Path, value: Any) -> Any:
            if type(value) is Unreadable:
                raise value.error()
            if not isinstance(value, Array):
                return value
            if value not in self._fresh:
                self._fresh[value] = self._allocate(value)
            return self._fresh[value]

        return optional.revive(trees.map_leaves(leaf, stored))

    def _allocate(self, array: Array) -> Any:
        dtype = dtypes.after_option(array.dtype, self._dtype)
        framework = self._framework or (array.framework if optional.is_installed() else "numpy")
        if framework == "torch" and dtype.in_torch:
            from zshard.handlers.torch import allocation

            out: Any = allocation.empty(array.shape, dtype, self.device)
        else:
            out = new_array(array.shape, dtype)
        self.note_new(held := leaves.hold(array.name, out))
        held.dtype = dtype  # NumPy shows a torch-only type as integers, but no cast is meant
        self.fill(array.name, array, out, held)
        return out

    def conflicts(self) -> list[str]:
        """A sentence for each two tied targets whose stored tensors differ in this rank's part."""
        return [
            f"{first.name!r} and {other.name!r} are tied here, but are stored with different "
            "values; untie them, or choose one with select="
            for first in self._fills.values()
            for other in first.tied
            if other.array is not first.array
            and not all(are_equal(first.array, other.array, box) for box in _boxes(first.held))
        ]

    def _requests(self, fill: _Fill) -> list[Request]:
        if fill.held.meta:
            from zshard.handlers.torch import allocation

            distinct = {id(alias.target): alias.target for alias in (fill, *fill.tied)}
            allocation.materialise(fill.name, list(distinct.values()), self.device)
            fill.held = leaves.hold(fill.name, fill.target)
            self.note_new(fill.held)
        dtype = fill.held.dtype or fill.array.dtype
        return [Request(fill.array, p.box, p.buffer, p.start, dtype) for p in fill.held.pieces]

    def run(self, progress: Progress = False) -> None:
        requests: list[Request] = []
        new: list[Request] = []
        for fill in self._fills.values():
            own = self._requests(fill)
            requests += own
            if self._new and fill.held.memory in self._new:
                new += own
        prefer_huge_pages({r.sink.bounds for r in new if isinstance(r.sink, HostBuffer)})
        total = sum(request.nbytes for request in requests)
        try:
            with reporting(progress, "load", total) as advance:
                planner.read(requests, advance)
            require_intact(requests)
        finally:
            targets = (fill.target for fill in self._fills.values())
            if changed := [tensor for target in targets for tensor in _torch_tensors(target)]:
                from zshard.handlers.torch import tensors

                tensors.finish_writing(changed)


def _boxes(held: LocalShards) -> list[Box]:
    return [Box.whole(held.shape)] if held.meta else [piece.box for piece in held.pieces]


def _torch_tensors(target: Any) -> list[Any]:
    parts = target.shards.values() if isinstance(target, Sharded) else [target]
    return list(filter(leaves.is_torch_tensor, parts))


def read_now(stored: Any, **options: Any) -> Any:
    reads = Reads(**options)
    value = reads.fresh(stored)
    reads.run()
    return value
