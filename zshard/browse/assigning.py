"""Checkpoint.assign."""

from __future__ import annotations

from collections.abc import Mapping

from zshard.browse.operands import as_array
from zshard.engine import views
from zshard.engine.array import Array, located_arrays
from zshard.errors import UnsupportedValueError
from zshard.formats.contents import Contents
from zshard.handlers import table
from zshard.spec import values
from zshard.tree import editing, trees
from zshard.tree.trees import Path


def assign(contents: Contents, changes: Mapping[str, object]) -> Contents:
    if not isinstance(changes, Mapping) or not all(isinstance(n, str) and n for n in changes):
        raise UnsupportedValueError("assign takes a dict from names to tensors, values or None")
    wanted = {name: editing.DROPPED if new is None else new for name, new in changes.items()}
    paths = editing.paths_of(contents.tree, wanted)
    # One tensor under several names stays tied, also with a name that it keeps.
    arrays: dict[int, Array] = {
        id(array): array
        for path, array in located_arrays(contents.tree).values()
        if not any(path[: end + 1] in paths for end in range(len(path)))
    }

    def stored(path: Path, leaf: object) -> object:
        if not table.is_tensor(leaf):
            return values.decode(values.encode(leaf, path))
        name = trees.name_of(path)
        if (key := id(getattr(leaf, "_array", leaf))) not in arrays:
            array = as_array(name, leaf, contents.store)
            arrays[key] = array if array.name == name else views.named(array, name)
        return arrays[key]

    def converted(path: Path, change: object) -> object:
        if change is editing.DROPPED:
            return change
        return trees.map_leaves(lambda below, leaf: stored((*path, *below), leaf), change)

    tree = editing.edited(contents.tree, {p: converted(p, new) for p, new in paths.items()})
    return contents.derived(tree)
