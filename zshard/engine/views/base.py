"""What every view does: map a box of itself to boxes of its inputs."""

from __future__ import annotations

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from zshard.engine.array import Array, Cost, Overlap
from zshard.engine.planner import cost_of
from zshard.engine.records import Compute, Gather, Part, Record
from zshard.errors import UnsupportedValueError
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid
from zshard.spec.dtypes import DType

_DEEPEST = 64  # reading and pickling a view take several stack frames for each level


class Input(NamedTuple):
    array: Array
    box: Box


class Rule(NamedTuple):
    """How one box of a view is made: by `function`, or else as the elements of its one input."""

    box: Box
    inputs: tuple[Input, ...]
    function: Callable[..., None] | None = None
    axes: Shape | None = None  # the view's dims, in the input's order


class View(Array):
    """It takes its first input's name, by which quantized weights and counters are known."""

    def __init__(
        self, inputs: Sequence[Array], grid: Grid, settings: object, dtype: DType | None = None
    ) -> None:
        """`settings` are plain values that tell this view from others of the same inputs."""
        first = inputs[0]
        self._depth: int = 1 + max(e._depth if isinstance(e, View) else 0 for e in inputs)
        if self._depth > _DEEPEST:
            raise UnsupportedValueError(
                f"this view of {first.name!r} would be a chain of over {_DEEPEST} views; write "
                "part of the chain with reshard, and go on from that"
            )
        # The store decides how much is read at once, which matters most to an object store.
        store = next((each.store for each in inputs if not each.store.is_folder), first.store)
        framework = next((e.framework for e in inputs if e.framework == "torch"), first.framework)
        super().__init__(first.name, store, dtype or first.dtype, grid, framework)
        self.inputs, self._settings = inputs, settings
        self.has_checksums = all(each.has_checksums for each in inputs)

    @abstractmethod
    def cut(self, box: Box, itemsize: int) -> Iterable[Box]:
        """Divide a box into windows, along the lines that suit the inputs."""

    @abstractmethod
    def rules(self, window: Box) -> Iterable[Rule]:
        """Rules whose boxes make up a window."""

    @cached_property
    def token(self) -> str:
        return self._digest([each.token for each in self.inputs])

    @cached_property
    def identity(self) -> str:
        return self._digest([each.identity for each in self.inputs])

    def _digest(self, inputs: list[str]) -> str:
        text = ascii((type(self).__name__, self._settings, self.dtype.name, inputs))
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

    def windows(self, box: Box, itemsize: int | None = None) -> Iterator[Overlap]:
        itemsize = max(itemsize or 0, self.dtype.itemsize)
        for position, _, target in self.overlaps(box):
            origin = self.grid.box(position).offset
            for part in self.cut(target.shift(box.offset), itemsize):
                yield Overlap(position, part.relative_to(origin), part.relative_to(box.offset))

    def resolve(self, position: Shape, box: Box) -> Record:
        window = box.shift(self.grid.box(position).offset)
        parts = []
        for target, inputs, function, axes in self.rules(window):
            records = tuple(_record_of(*each) for each in inputs)
            if function is not None:
                records = (Compute(function, records, target.size, self.dtype.itemsize),)
            parts.append(Part(records[0], target.relative_to(window.offset), axes))
        return _gathered(parts, window.size, self.dtype.itemsize)

    def cost(self, position: Shape, boxes: list[Box]) -> Cost:
        origin = self.grid.box(position).offset
        wanted: dict[Array, list[Box]] = {}
        for box in boxes:
            for rule in self.rules(box.shift(origin)):
                for array, part in rule.inputs:
                    wanted.setdefault(array, []).append(part)
        return Cost.total(cost_of(array, parts) for array, parts in wanted.items())


class Shifting(View):
    """Each of its chunks is a box of one input."""

    @abstractmethod
    def input_of(self, box: Box) -> Input:
        """For a box within one chunk."""

    def cut(self, box: Box, itemsize: int) -> Iterator[Box]:
        array, within = self.input_of(box)
        for window in windows_in(array, within, itemsize):
            yield window.relative_to(within.offset).shift(box.offset)

    def rules(self, window: Box) -> Iterator[Rule]:
        yield Rule(window, (self.input_of(window),))


def windows_in(array: Array, box: Box, itemsize: int) -> Iterator[Box]:
    """An input's windows within a box, in that input's own coordinates."""
    for window in array.windows(box, max(itemsize, array.dtype.itemsize)):
        yield window.target.shift(box.offset)


def _record_of(array: Array, box: Box) -> Record:
    parts = [Part(array.resolve(at, source), target) for at, source, target in array.windows(box)]
    return _gathered(parts, box.size, array.dtype.itemsize)


def _gathered(parts: list[Part], shape: Shape, itemsize: int) -> Record:
    if len(parts) == 1 and parts[0].axes is None and parts[0].record.shape == shape:
        return parts[0].record
    return Gather(tuple(parts), shape, itemsize)
