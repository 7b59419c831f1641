"""Where each parameter lies in the flat partitions of DeepSpeed's ZeRO."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from zshard.engine.array import Array
from zshard.engine.views import concatenated, named, narrowed, reshaped
from zshard.engine.views.base import Input, Shifting
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid


class FlatGroup(NamedTuple):
    """Parameters that share a flat tensor, of which each rank has one partition."""

    shapes: dict[str, Shape]
    stage_3: bool
    paddings: Sequence[int] = ()  # in stages 1 and 2, the elements that follow each parameter

    def split(self, partitions: list[Array], name: str) -> dict[str, Array] | None:
        """Each parameter's part, with its name in place of `{}`. None if the sizes do not fit."""
        if any(len(each.shape) != 1 or each.dtype != partitions[0].dtype for each in partitions):
            return None
        flats = self._interleaved(partitions) if self.stage_3 else self._end_to_end(partitions)
        if flats is None:
            return None
        return {
            key: named(reshaped(flat, shape), name.replace("{}", key, 1))
            for (key, shape), flat in zip(self.shapes.items(), flats, strict=True)
        }

    def _interleaved(self, partitions: list[Array]) -> list[Array] | None:
        """Each parameter is padded to divide by the ranks, and each rank has a part of each."""
        sizes = list(map(math.prod, self.shapes.values()))
        steps = [-(-size // len(partitions)) for size in sizes]
        if any(each.shape != (sum(steps),) for each in partitions):
            return None
        flats: list[Array] = []
        start = 0
        for size, step in zip(sizes, steps, strict=True):
            flats.append(_Interleaved(partitions, start, step, size))
            start += step
        return flats

    def _end_to_end(self, partitions: list[Array]) -> list[Array] | None:
        """The parameters are joined, and that is cut. Its padding may have been saved or not."""
        spans, end = [], 0
        paddings = self.paddings or [0] * len(self.shapes)
        for shape, padding in zip(self.shapes.values(), paddings, strict=True):
            spans.append((end, math.prod(shape)))
            end += math.prod(shape) + padding
        ranks, lengths = len(partitions), [each.shape[0] for each in partitions]
        # The whole is padded to divide by twice the ranks.
        step = 2 * -(-end // (2 * ranks))
        if not all(min(end - rank * step, step) <= n <= step for rank, n in enumerate(lengths)):
            return None
        whole = concatenated([each for each in partitions if each.nbytes] or partitions, 0)
        return [narrowed(whole, 0, start, size) for start, size in spans]


class _Interleaved(Shifting):
    """The same range of every rank's partition, end to end.

    Made of narrowed views, it would take an object for each parameter on each rank.
    """

    def __init__(self, partitions: list[Array], start: int, step: int, size: int) -> None:
        super().__init__(partitions, Grid.regular((size,), (step,)), (start, step, size))
        self._start, self._step = start, step

    def input_of(self, box: Box) -> Input:
        rank, at = divmod(box.offset[0], self._step)
        return Input(self.inputs[rank], Box((self._start + at,), box.size))
