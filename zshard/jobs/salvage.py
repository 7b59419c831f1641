"""salvage: a new checkpoint of all that is sound in a damaged one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from zshard.browse.checkpoint import Checkpoint
from zshard.browse.verify import is_outage, unloadable
from zshard.engine.array import Array
from zshard.engine.progress import Progress
from zshard.errors import CorruptCheckpointError, StorageError, UnsupportedValueError
from zshard.formats.contents import Contents, LargeValue, RankValues
from zshard.formats.detect import open_contents
from zshard.formats.quantized import Quantization
from zshard.jobs.reshard import reshard
from zshard.spec import keys
from zshard.spec.values import Unreadable
from zshard.storage.commit.ownership import already_exists
from zshard.storage.locate import Location, StorageOptions, locate, locate_output, second_options
from zshard.storage.store import Store
from zshard.tree import editing, trees
from zshard.tree.trees import Path, Tree, name_of

if TYPE_CHECKING:
    from distributed import Client


class Salvaged(NamedTuple):
    checkpoint: Checkpoint
    lost: dict[str, str]  # each name that was left out, and why; a rank's value is `name@rank`
    unchecked: list[str]  # kept, but from a format with no checksums
    set_aside: dict[str, str]  # the old and new name of each value whose gaps no load would notice


@dataclass(frozen=True)
class _Lost:
    """Stands for a value or a file that could not be read."""

    reason: str


def salvage(
    path: Location,
    dst: Location,
    *,
    overwrite: bool,
    client: Client | None,
    storage_options: StorageOptions,
    dst_storage_options: StorageOptions,
    progress: Progress,
) -> Salvaged:
    source = locate(path, storage_options)
    options = second_options(dst_storage_options, storage_options)
    contents, target = _open(source), locate_output(dst, options)
    if any(f"{target.url}/".startswith(f"{each.url}/") for each in (source, contents.store)):
        raise UnsupportedValueError(
            f"salvage never changes its source, so choose a path outside {source.where()}"
        )
    if not overwrite and target.has(keys.METADATA):  # say so before everything has been read
        raise already_exists(target)

    tree = trees.map_leaves(_read, contents.tree)
    arrays = {leaf: name_of(at) for at, leaf in _leaves(tree, ()) if isinstance(leaf, Array)}
    damaged = unloadable(list(arrays), contents.store, client, progress)
    losses = _Losses(tree, damaged | _without_scales(tree, damaged))
    tree = editing.edited(tree, losses.changes, may_shorten=False)
    files = {
        name: found.reason
        for name in contents.files
        if type(found := _attempt(partial(contents.files.__getitem__, name))) is _Lost
    }
    if losses.changes and not tree and len(files) == len(contents.files):
        raise CorruptCheckpointError(
            f"nothing in {source.where()} is sound, so nothing was written. For one, "
            f"{next(iter(losses.reasons.values()))}"
        )

    tree, set_aside = _set_aside(tree, losses.incomplete)
    sound = Checkpoint(contents.derived(tree).with_files(dict.fromkeys(files)))
    written = reshard(
        sound,
        dst,
        compression=contents.compression,
        layout=contents.layout or "plain",
        overwrite=overwrite,
        client=client,
        dst_storage_options=options,
        progress=progress,
    )
    lost = [*losses.reasons.items(), *(((name,), reason) for name, reason in files.items())]
    names = trees.unique_names(at for at, _ in lost)
    return Salvaged(
        written,
        {name: reason for name, (_, reason) in zip(names, lost, strict=True)},
        [name for name, lazy in sound.items() if not lazy._array.has_checksums],
        set_aside,
    )


def _open(source: Store) -> Contents:
    try:
        return open_contents(source)
    except CorruptCheckpointError as error:
        raise CorruptCheckpointError(
            f"nothing can be salvaged without the metadata that says what the files hold: {error}"
        ) from None


def _attempt(read: Callable[[], Tree]) -> Tree:
    try:
        return read()
    except (CorruptCheckpointError, StorageError, UnsupportedValueError) as error:
        if is_outage(error):
            raise
        return _Lost(str(error))


def _read(path: Path, leaf: object) -> object:
    """A leaf with its large or per-rank values read, once and for all."""
    if type(leaf) is Unreadable:
        return _Lost(leaf.reason)
    if type(leaf) is LargeValue:
        return trees.map_leaves(_read, _attempt(leaf.read))
    if type(leaf) is RankValues:
        found = {rank: _attempt(partial(leaf.__getitem__, rank)) for rank in leaf}
        return _by_rank({rank: trees.map_leaves(_read, value) for rank, value in found.items()})
    return leaf


def _by_rank(values: dict[int, Tree]) -> RankValues:
    runs: list[range] = []
    for rank in values:
        start = runs.pop().start if runs and runs[-1].stop == rank else rank
        runs.append(range(start, rank + 1))
    return RankValues(runs, values.__getitem__)


def _of_rank(path: Path, rank: int) -> Path:
    return (*path[:-1], f"{name_of(path[-1:])}@{rank}")


def _leaves(tree: Tree, base: Path) -> Iterator[tuple[Path, Tree]]:
    """Every leaf, with those of each rank's values."""
    for path, leaf in trees.leaves(tree, base):
        if type(leaf) is RankValues:
            for rank, value in leaf.items():
                yield from _leaves(value, _of_rank(path, rank))
        else:
            yield path, leaf


def _without_scales(tree: Tree, damaged: Mapping[Array, str]) -> dict[Array, str]:
    """Quantized weights whose scale is lost. They would pass for ordinary numbers."""
    leaves = {name_of(path): leaf for path, leaf in trees.leaves(tree)}
    return {
        array: _depends_on(scale.name)
        for weights in (Quantization(leaves).weights.values() if damaged else ())
        for weight in weights
        if isinstance(array := leaves[weight.name], Array) and array not in damaged
        for scale in weight.scales
        if isinstance(scale.leaf, Array) and scale.leaf in damaged
    }


def _set_aside(tree: Tree, paths: list[Path]) -> tuple[Tree, dict[str, str]]:
    """Move these below a new group, so that a load misses them until `rename=` moves them back."""
    remaining = {path[:end] for path, _ in trees.leaves(tree) for end in range(len(path) + 1)}
    paths = [path for path in paths if path in remaining]
    group, taken = "incomplete", {name_of(path[:1]).partition("/")[0] for path in remaining}
    while group in taken:
        group += "_"
    rest = editing.edited(tree, dict.fromkeys(paths, editing.DROPPED))
    moved = editing.edited(rest, {(group, *path): trees.at(tree, path) for path in paths})
    return moved, {name_of(path): name_of((group, *path)) for path in paths}


def _depends_on(name: str) -> str:
    return f"it is sound, but would load wrong without {name!r}"


class _Losses:
    """The changes that rid a tree of its damage, and of all that is only whole with that."""

    def __init__(self, tree: Tree, damaged: Mapping[Array, str]) -> None:
        self.changes: dict[Path, object] = {}
        self.reasons: dict[Path, str] = {}
        self._damaged = damaged
        incomplete: dict[Path, None] = {}
        for path, leaf in trees.leaves(tree):
            if not (causes := self._damage_in(leaf, path)):
                continue
            self.reasons |= causes
            parts = _inseparable(tree, path)
            is_by_rank = not parts and type(leaf) is RankValues
            # A load would step on without an optimizer's state, and fill a rank's from the others.
            if (optimizer := _optimizer_that_hides(tree, path)) is not None or is_by_rank:
                incomplete[_outside_lists(tree, path if optimizer is None else optimizer)] = None
            if is_by_rank:
                self._keep_sound_ranks(leaf, path)
                continue
            for part in parts or [path]:
                if part not in self.changes:
                    self.changes[part] = editing.DROPPED
                    self._note_rest(trees.at(tree, part), part, next(iter(causes)))
        self.incomplete = [
            path for path in incomplete if not any(path[:n] in incomplete for n in range(len(path)))
        ]

    def _damage_in(self, node: Tree, base: Path) -> dict[Path, str]:
        found = {}
        for path, leaf in _leaves(node, base):
            if type(leaf) is _Lost:
                found[path] = leaf.reason
            elif isinstance(leaf, Array) and leaf in self._damaged:
                found[path] = self._damaged[leaf]
        return found

    def _keep_sound_ranks(self, values: RankValues, path: Path) -> None:
        """A rank's value goes whole, since a load would fill its gaps from other ranks' values."""
        kept = {}
        for rank, value in values.items():
            if causes := self._damage_in(value, own := _of_rank(path, rank)):
                self._note_rest(value, own, next(iter(causes)))
            else:
                kept[rank] = value
        self.changes[path] = _by_rank(kept) if kept else editing.DROPPED

    def _note_rest(self, node: Tree, base: Path, cause: Path) -> None:
        """Name what goes with a damaged leaf. A group that has no tensors is one value."""
        found = list(_leaves(node, base))
        is_plain = not any(isinstance(leaf, Array | _Lost) for _, leaf in found)
        for path in [base] if is_plain else [path for path, _ in found]:
            self.reasons.setdefault(path, _depends_on(name_of(cause)))


def _inseparable(tree: Tree, path: Path) -> list[Path]:
    """If a leaf is part of a tensor subclass or of a parameter's state, all the parts of that."""
    node = tree
    for depth, key in enumerate(path):
        if trees.is_subclass(node):
            return [path[:depth]]
        if type(node) in trees.DICTS and (parts := _of_parameter(node, path[depth:])):
            return [(*path[:depth], *part) for part in parts]
        node = node[key]
    has_shards = type(node) is RankValues and any(map(trees.is_subclass, node.values()))
    return [path] if has_shards else []


def _of_parameter(optimizer: dict[object, Tree], path: Path) -> list[Path]:
    """If the path leads into one parameter's state, that state and the parameter's settings.

    A load takes a parameter with settings and no state for one that has not been stepped yet.
    """
    if path[0] == "state" and path[1:] and "param_groups" in optimizer:
        return [path[:2], ("param_groups", path[1])] if _is_named(optimizer, path) else [path[:2]]
    # DCP's flattened layout has "state.<parameter>.<field>" and "param_groups.<parameter>.<key>".
    section, _, rest = str(path[0]).partition(".")
    if section != "state" or not any(str(key).startswith("param_groups.") for key in optimizer):
        return []
    owners = {f"{each}.{rest.rpartition('.')[0]}" for each in ("state", "param_groups")}
    return [(key,) for key in optimizer if str(key).rpartition(".")[0] in owners]


def _is_named(optimizer: dict[object, Tree], path: Path) -> bool:
    """Whether the path leads into the state of a parameter that has settings under its name."""
    groups = optimizer["param_groups"]
    name = path[1] if path[0] == "state" and path[1:] else None
    return type(groups) in trees.DICTS and isinstance(name, str) and name in groups


def _optimizer_that_hides(tree: Tree, path: Path) -> Path | None:
    """The optimizer around a leaf, if it would load without that leaf and say nothing."""
    for depth in range(len(path)):
        node = trees.at(tree, path[:depth])
        if type(node) in trees.DICTS and {"state", "param_groups"} <= node.keys():
            return None if _is_named(node, path[depth:]) else path[:depth]
    return None


def _outside_lists(tree: Tree, path: Path) -> Path:
    """The outermost list around a path, or else the path. A list that is split stays a dict."""
    above = (path[:depth] for depth in range(len(path)))
    return next((each for each in above if type(trees.at(tree, each)) in trees.SEQUENCES), path)
