"""Shardings written as rules on names, with no torch and no process group."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Integral
from typing import TypeAlias

from zshard.errors import ShardingError, listing, warn
from zshard.geometry.box import Shape, unflatten
from zshard.geometry.layout import Cut, Layout, Shard


def is_count(value: object, least: int = 0) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


@dataclass(frozen=True)
class Fused:
    """In a rule: a dim made of parts laid end to end, each split separately over `axes`.

    A rank's pieces come concatenated in order, as a fused QKV or gate-up weight needs.

    Attributes:
        axes: A mesh axis, or several.
        sizes: The length of each part. They add up to the dim's.
    """

    axes: str | Sequence[str]
    sizes: Sequence[int]

    def __post_init__(self) -> None:
        sizes = tuple(self.sizes) if isinstance(self.sizes, Iterable) else ()
        if not sizes or not all(is_count(size) for size in sizes):
            raise ShardingError(
                f"Fused needs the size of each part, as in Fused('tp', [4096, 1024, 1024]), "
                f"not {self.sizes!r}"
            )
        object.__setattr__(self, "sizes", tuple(map(int, sizes)))
        if isinstance(self.axes, list):
            object.__setattr__(self, "axes", tuple(self.axes))


Split: TypeAlias = str | Fused | Sequence[str | Fused] | None


class Sharding:
    """A mesh, and rules that say how it splits each tensor.

    Ranks run row-major over `mesh`. A rule maps a pattern for whole names to a list that gives,
    dim by dim, `None` or the mesh axes that split the dim, outermost first, each by
    `torch.chunk`'s rule. The first rule that matches, and has no more dims than the tensor, wins.
    A tensor that no rule fits is replicated.

    For example, `Sharding({"dp": 4, "tp": 2}, {"*o_proj.weight": ["dp", "tp"], "*": ["dp"]})`.
    """

    def __init__(self, mesh: Mapping[str, int], rules: Mapping[str, Sequence[Split]]) -> None:
        if not isinstance(mesh, Mapping) or not all(
            isinstance(axis, str) and is_count(size, 1) for axis, size in mesh.items()
        ):
            raise ShardingError(
                f"a mesh maps axis names to sizes of 1 or more, as in {{'dp': 4}}, not {mesh!r}"
            )
        if not isinstance(rules, Mapping):
            raise ShardingError(
                f"rules map patterns to lists, as in {{'*': ['dp']}}, not {rules!r}"
            )
        self._mesh = {axis: int(size) for axis, size in mesh.items()}
        self._cuts = {pattern: self._parse(pattern, rule) for pattern, rule in rules.items()}
        self._rules = {pattern: list(rule) for pattern, rule in rules.items()}

    @property
    def mesh(self) -> dict[str, int]:
        """The size of each axis."""
        return dict(self._mesh)

    @property
    def rules(self) -> dict[str, list[Split]]:
        """The rules, in order."""
        return {pattern: list(rule) for pattern, rule in self._rules.items()}

    @property
    def world_size(self) -> int:
        """The number of ranks in the mesh."""
        return math.prod(self._mesh.values())

    def _in_order(self) -> tuple[object, ...]:
        return tuple(self._mesh.items()), tuple(self._cuts.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sharding) and self._in_order() == other._in_order()

    def __hash__(self) -> int:
        return hash(self._in_order())

    def __repr__(self) -> str:
        return f"Sharding({self._mesh!r}, {self._rules!r})"

    def _parse(self, pattern: object, rule: object) -> tuple[tuple[Cut, ...], ...]:
        if not isinstance(pattern, str) or not isinstance(rule, list | tuple):
            raise ShardingError(
                f"rule {pattern!r} must map a pattern to a list with one entry for each dim, "
                f"as in ['dp', None], not {rule!r}"
            )
        dims = []
        for split in rule:
            steps = split if isinstance(split, list | tuple) else [] if split is None else [split]
            if any(isinstance(step, Fused) for step in steps[1:]):
                raise ShardingError(f"in rule {pattern!r}, Fused must come first in its dim")
            dims.append(tuple(self._cut(pattern, step) for step in steps))
        used = [axis for cuts in dims for cut in cuts for axis in cut.axes]
        if len(set(used)) < len(used):
            twice = list(self._mesh)[max(used, key=used.count)]
            raise ShardingError(f"rule {pattern!r} uses axis {twice!r} twice; an axis splits once")
        return tuple(dims)

    def _cut(self, pattern: str, step: str | Fused) -> Cut:
        given = step.axes if isinstance(step, Fused) else step
        names = given if isinstance(step, Fused) and isinstance(given, tuple) else (given,)
        axes = list(self._mesh)
        for name in names:
            if name not in axes:
                raise ShardingError(
                    f"rule {pattern!r} names axis {name!r}, but the mesh has {listing(axes)}"
                )
        parts = tuple(step.sizes) if isinstance(step, Fused) else 1
        return Cut(tuple(map(axes.index, names)), parts)


class Assignment:
    """A sharding applied to named shapes: the rule that each got, and its layout."""

    def __init__(self, sharding: Sharding, shapes: Mapping[str, Shape]) -> None:
        if not isinstance(sharding, Sharding):
            raise ShardingError(f"expected a zshard.Sharding, not {sharding!r}")
        self.sharding = sharding
        self.shapes = shapes
        self.rules = {name: self._winner(name, shape) for name, shape in shapes.items()}
        self.layouts = {name: self._layout(name, shape) for name, shape in shapes.items()}
        winners = set(self.rules.values())
        if idle := [pattern for pattern in sharding._cuts if pattern not in winners]:
            warn(
                f"rules that apply to no tensor: {listing(idle)}. A pattern must match a whole "
                f"name, such as {listing(list(shapes)[:2] or ['model/w'])}, and the first rule "
                "that fits wins"
            )

    def coordinate(self, rank: int) -> Shape:
        if not is_count(rank) or rank >= self.sharding.world_size:
            raise ShardingError(
                f"rank must be from 0 to {self.sharding.world_size - 1} on the mesh "
                f"{self.sharding.mesh}, not {rank!r}"
            )
        return unflatten(int(rank), list(self.sharding._mesh.values()))

    def shard(self, name: str, coordinate: Shape) -> Shard:
        return self.layouts[name].shard(self.shapes[name], coordinate)

    def _winner(self, name: str, shape: Shape) -> str | None:
        for pattern, cuts in self.sharding._cuts.items():
            if len(cuts) <= len(shape) and fnmatchcase(name, pattern):
                return pattern
        return None

    def _layout(self, name: str, shape: Shape) -> Layout:
        pattern = self.rules[name]
        dims = () if pattern is None else self.sharding._cuts[pattern]
        for dim, cuts in enumerate(dims):
            if cuts and isinstance(parts := cuts[0].parts, tuple) and sum(parts) != shape[dim]:
                raise ShardingError(
                    f"rule {pattern!r} fuses parts {list(parts)}, which add up to {sum(parts)}, "
                    f"but dim {dim} of {name!r} has length {shape[dim]}"
                )
        return Layout(tuple(self.sharding._mesh.values()), dims + ((),) * (len(shape) - len(dims)))
