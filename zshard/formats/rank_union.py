"""One value for a rank that saved none, from the values of the ranks that did."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from zshard.engine.array import Array
from zshard.formats.parallel import on_threads
from zshard.spec import values
from zshard.tree import trees
from zshard.tree.trees import Path, Tree

# Every rank of a load does this, so reading all the ranks' values costs the square of their number.
# That is paid only once a sample, of this many first ranks and as many others, differs in its keys.
_SAMPLE = 32
_THREADS = 16


class Union(NamedTuple):
    value: Tree
    borrowed: list[Path]  # where in the value the ranks disagree, and the lowest rank's was taken


def union_of(ranks: Sequence[int], read: Callable[[int], Tree]) -> Union:
    """Dicts that differ in their keys are merged. Of anything else, the lowest rank's is taken."""
    lowest = read(ranks[0])
    if type(lowest) in trees.DICTS:
        first, rest = ranks[1:_SAMPLE], ranks[_SAMPLE:]
        spread = rest[:: -max(math.ceil(len(rest) / _SAMPLE), 1)]
        found = {ranks[0]: lowest} | _read_all([*first, *spread], read)
        if _differ_in_keys(list(found.values())):
            found |= _read_all([rank for rank in ranks if rank not in found], read)
            borrowed: list[Path] = []
            return Union(_merged([found[rank] for rank in ranks], (), borrowed), borrowed)
    return Union(lowest, [()])


def _read_all(ranks: list[int], read: Callable[[int], Tree]) -> dict[int, Tree]:
    return dict(zip(ranks, on_threads(read, ranks, _THREADS), strict=True))


def _by_key(versions: list[Tree]) -> dict[Hashable, list[Tree]] | None:
    """Each key's members in the order of the ranks, or None unless all the versions are dicts."""
    if any(type(version) not in trees.DICTS for version in versions):
        return None
    members = defaultdict(list)
    for version in versions:
        for key, member in version.items():
            members[key].append(member)
    return members


def _differ_in_keys(versions: list[Tree]) -> bool:
    members = (_by_key(versions) or {}).values()
    return any(len(held) < len(versions) or _differ_in_keys(held) for held in members)


def _merged(versions: list[Tree], path: Path, borrowed: list[Path]) -> Tree:
    if len(versions) == 1:
        return versions[0]
    if (members := _by_key(versions)) is not None:
        items = [(key, _merged(held, (*path, key), borrowed)) for key, held in members.items()]
        return trees.rebuild(versions[0], items)
    if not _agree(versions):
        borrowed.append(path)
    return versions[0]


def _agree(versions: list[Tree]) -> bool:
    """Tensors are not read to compare them, and so count as different."""
    if trees.holds(versions, lambda leaf: isinstance(leaf, Array)):
        return False
    texts = (values.canonical(values.encode(version)) for version in versions)
    first = next(texts)
    return all(text == first for text in texts)
