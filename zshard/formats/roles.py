"""Which of a checkpoint's tensors are not ordinary weights, and so must not simply be cast."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterator
from functools import cached_property

from zshard.engine.array import Array
from zshard.errors import listing
from zshard.formats.contents import RankValues
from zshard.formats.counters import counters_in
from zshard.formats.quantized import Quantization, Scale
from zshard.spec.dtypes import DType
from zshard.tree import trees
from zshard.tree.trees import Path, Tree

HOW_TO_DEQUANTIZE = (
    "To apply the scales of FP8 or MXFP4 weights, give zshard.open(path).dequantize(dtype) in "
    "place of the path. To keep a weight quantized, take it and its scale in their stored dtypes"
)


class Roles:
    """Roles go by the stored names, which `select=` and `rename=` cannot hide.

    `whole` is the stored tree, and `chosen` is what those two made of it. `ranks` are those whose
    per-rank values will be read, or None for all. Nothing is looked at until it is asked for.
    """

    def __init__(self, whole: Tree, chosen: Tree, ranks: Collection[int] | None) -> None:
        self.whole, self._chosen, self._ranks = whole, chosen, ranks

    @cached_property
    def arrays(self) -> list[tuple[str, Array]]:
        """The chosen arrays with their new names. A per-rank name comes once for each rank."""
        return [
            (trees.name_of(below), member)
            for path, leaf in trees.leaves(self._chosen)
            for below, member in self._inside(path, leaf)
            if isinstance(member, Array)
        ]

    @cached_property
    def counters(self) -> set[str]:
        return counters_in(self._leaves)

    @cached_property
    def quantization(self) -> Quantization:
        return Quantization(self._leaves)

    def lacking_scales(self, array: Array, wanted: Container[str]) -> list[Scale]:
        """The array's scales that are not wanted. Those of any one of its tied names will do."""
        weights = self.quantization.weights.get(array.name, ())
        return min((weight.lacking(wanted) for weight in weights), key=len, default=[])

    @cached_property
    def _leaves(self) -> dict[str, object]:
        chosen = {id(leaf) for _, leaf in trees.leaves(self._chosen)}
        found: dict[str, object] = {}
        for path, leaf in trees.leaves(self.whole):
            members = self._inside(path, leaf) if id(leaf) in chosen else [(path, leaf)]
            found.update((trees.name_of(below), member) for below, member in members)
        # An array inside a large value shows only in the chosen tree, where that value is read.
        known = {leaf.name for leaf in found.values() if isinstance(leaf, Array)}
        return {array.name: array for _, array in self.arrays if array.name not in known} | found

    def _inside(self, path: Path, leaf: object) -> Iterator[tuple[Path, object]]:
        if type(leaf) is not RankValues:
            yield path, leaf
            return
        lowest = next(iter(leaf))
        ranks = leaf if self._ranks is None else self._ranks or [lowest]
        for rank in dict.fromkeys(rank if rank in leaf else lowest for rank in ranks):
            yield from trees.leaves(leaf[rank], path)


def without_scale(name: str, array: Array, dtype: DType, scales: list[Scale]) -> str:
    """Why a cast of a quantized weight is refused."""
    return (
        f"{name!r} is quantized to {array.dtype.name}, and as {dtype.name} it would be wrong "
        f"without its scale, {listing(scale.name for scale in scales)}"
    )
