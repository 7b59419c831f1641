"""The order in which people read a model's tensors: layer by layer."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from dask.utils import natural_sort_key

_LEVEL = re.compile("[/.]")
_NUMBER = re.compile("[0-9]+")
# A number that stands apart goes before one that ends a word, which may be `gpt2` as well as `fc2`.
_LAYERS = re.compile(r"(.*?(?<![^/._])[0-9]+)[/.](.+)"), re.compile(r"(.*?[0-9]+)[/.](.+)")


def in_layer_order(names: Iterable[str]) -> list[str]:
    """As stored, which is a module's own order, but with layer 2 before layer 10 in any format."""
    paths = {name: tuple(_LEVEL.split(name)) for name in names}
    places: dict[tuple[str, ...], int] = {}
    for path in paths.values():
        for depth in range(1, len(path) + 1):
            places.setdefault(path[:depth], len(places))
    # Siblings that differ only in their numbers trade places.
    alike = defaultdict(list)
    for path in places:
        alike[path[:-1], _NUMBER.sub("0", path[-1])].append(path)
    for siblings in alike.values():
        ordered = sorted(siblings, key=lambda path: natural_sort_key(path[-1]))
        places.update(zip(ordered, [places[path] for path in siblings], strict=True))

    def key(name: str) -> list[int]:
        path = paths[name]
        return [places[path[: depth + 1]] for depth in range(len(path))]

    return sorted(paths, key=key)


def layer_and_role(name: str) -> tuple[str, str]:
    """`layers.3.mlp.7.weight` is in `layers.3`, and its role there is `mlp.*.weight`."""
    for pattern in _LAYERS:
        if match := pattern.fullmatch(name):
            return match[1], re.sub(r"\b[0-9]+\b", "*", match[2])
    return name, ""
