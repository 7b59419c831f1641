"""An opened checkpoint: a tree whose leaves are arrays, plain values and values read on demand."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property

from zshard.engine.views import ShardedTree
from zshard.errors import CheckpointNotFoundError, UnknownNameError, listing, warn
from zshard.formats.rank_union import Union, union_of
from zshard.storage.commit.protocol import Owns
from zshard.storage.store import Store
from zshard.tree import trees
from zshard.tree.selection import Selection
from zshard.tree.trees import Indivisible, Path, Tree

# DCP's and Zarr 2's. Other hidden files, such as git's, are no part of a checkpoint.
_HIDDEN_METADATA = (".metadata", ".zarray", ".zattrs", ".zgroup", ".zmetadata")


@dataclass(frozen=True, eq=False, repr=False)
class LargeValue:
    """A plain value that is read only when it is wanted."""

    read: Callable[[], Tree]

    def __repr__(self) -> str:
        return "<a large value>"


class RankValues(Mapping[int, Tree], Indivisible):
    """A value for each of some ranks, each read only when it is wanted."""

    def __init__(self, runs: Sequence[range], read: Callable[[int], Tree]) -> None:
        self._runs, self._read = runs, read

    def __getitem__(self, rank: int) -> Tree:
        if rank not in self:
            raise KeyError(rank)
        return self._read(int(rank))

    def __contains__(self, rank: object) -> bool:
        return any(rank in run for run in self._runs)

    def __iter__(self) -> Iterator[int]:
        return (rank for run in self._runs for rank in run)

    def __len__(self) -> int:
        return sum(map(len, self._runs))

    def outline(self) -> Tree:
        return self[next(iter(self))]

    @property
    def lowest(self) -> Tree:
        return self[next(iter(self))]

    def stand_in(self, path: Path, borrowed: list[str]) -> Tree:
        """What a rank with no value gets. The names that only the lowest rank gave are noted."""
        borrowed += (trees.name_of((*path, *below)) for below in self._union.borrowed)
        return self._union.value

    @cached_property
    def _union(self) -> Union:
        return union_of(list(self), self._read)

    def map(self, function: Callable[[Tree], Tree]) -> RankValues:
        return RankValues(self._runs, lambda rank: function(self._read(rank)))

    def __repr__(self) -> str:
        return f"<a value for each rank: {len(self):,}>"


def named_leaves(
    tree: Tree, wanted: Callable[[str], bool] = lambda _: True
) -> Iterator[tuple[str, Tree]]:
    """The leaves whose names are wanted. What a rank saved for itself is below `name@rank`."""
    found = [(path, leaf) for path, leaf in trees.leaves(tree) if path or leaf]
    for name, (_, leaf) in zip(trees.unique_names(path for path, _ in found), found, strict=True):
        if not wanted(name):
            continue
        if type(leaf) is RankValues:
            yield from named_leaves({f"{name}@{rank}": value for rank, value in leaf.items()})
        else:
            yield name, leaf


class _ChangedFiles(Mapping[str, bytes]):
    """The files that did not change are still read only when they are asked for."""

    def __init__(self, files: Mapping[str, bytes], changes: Mapping[str, bytes | None]) -> None:
        self._files, self._changes = files, changes
        self._names = [name for name in dict.fromkeys([*files, *changes]) if name in self]

    def __getitem__(self, name: str) -> bytes:
        if name not in self._changes:
            return self._files[name]
        if (data := self._changes[name]) is None:
            raise UnknownNameError(f"no file is named {name!r}")
        return data

    def __contains__(self, name: object) -> bool:
        if isinstance(name, str) and name in self._changes:
            return self._changes[name] is not None
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<files {self._names}>"


def _all_but_hidden() -> Owns:
    return lambda key: "/." not in f"/{key}" or key.endswith(_HIDDEN_METADATA)


@dataclass(frozen=True)
class Contents:
    store: Store
    format: str
    tree: Tree
    attrs: dict[Tree, Tree] = field(default_factory=dict)
    world_size: int = 1
    text_keys: bool = False  # it went through DCP, which turns dict keys into strings
    metadata: Callable[[], dict[str, bytes]] = dict  # what each file for other readers should hold
    # Forgets what was read since opening, and says whether the manifest is still the same.
    refresh: Callable[[], bool] | None = None
    save_id: str | None = None  # only zshard's own format has one
    files: Mapping[str, bytes] = field(default_factory=dict)
    is_derived: bool = False  # its tree is not the one that is stored
    metrics: dict[str, float] = field(default_factory=dict)
    own_files: Callable[[], Owns] = _all_but_hidden
    # Like `save_id`, these are known only in zshard's own format.
    layout: str | None = None
    compression: str | None = None

    def stored_bytes(self) -> int:
        owns = self.own_files()
        if sizes := [status.size for status in self.store.statuses() if owns(status.key)]:
            return sum(sizes)
        folder, name = self.store.split()
        if not name or not folder.has(name):
            raise CheckpointNotFoundError(f"{self.store.where()} was deleted after it was opened")
        with closing(folder.open(name)) as blob:
            return blob.size()

    def derived(self, tree: Tree) -> Contents:
        return replace(self, tree=tree, metadata=dict, is_derived=True)

    def with_files(self, changes: Mapping[str, bytes | None]) -> Contents:
        """With these files added or replaced, or dropped where they are None."""
        return replace(self, files=_ChangedFiles(self.files, changes))

    def view(self, selection: Selection) -> Tree:
        """The selected and renamed tree, with its large values read."""
        return selection.apply(self.with_values(selection))

    def with_values(self, selection: Selection) -> Tree:
        """The whole tree, with those large values read that the selection may want."""

        def read_large(path: Path, leaf: object) -> object:
            if isinstance(leaf, LargeValue) and selection.may_reach(trees.name_of(path)):
                return leaf.read()
            return leaf

        return trees.map_leaves(read_large, self.tree)


def for_rank(tree: Tree, rank: int | None, borrowed: list[str] | None = None) -> Tree:
    """The tree as one rank saved it. Where it saved nothing, it gets a stand-in."""

    def choose(path: Path, leaf: object) -> object:
        if type(leaf) is not RankValues:
            return leaf
        if rank is not None and rank in leaf:
            return leaf[rank]
        return leaf.stand_in(path, [] if borrowed is None else borrowed)

    return trees.map_leaves(choose, tree)


def warn_of_borrowing(names: list[str]) -> None:
    if names:
        warn(
            f"{listing(dict.fromkeys(names))} had a value for each rank of the save; using the "
            "lowest rank's. zshard.open(path).tree has them all"
        )


def trees_for_ranks(sharded: ShardedTree, ranks: Iterable[int], saved_by: int) -> dict[int, Tree]:
    """What each rank of a sharding would load, warning once of values taken from another rank."""
    same_size = sharded.assignment.sharding.world_size == saved_by
    borrowed: list[str] = []
    found = {r: for_rank(sharded.tree_of(r), r if same_size else None, borrowed) for r in ranks}
    warn_of_borrowing(borrowed)
    return found
