"""load_sharded."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple, cast

from zshard.browse.checkpoint import Source, contents_of
from zshard.engine.progress import Progress, check_progress
from zshard.engine.views import ShardedTree
from zshard.errors import ShardingError, UnsupportedValueError, listing, warn
from zshard.formats.casts import CastRules
from zshard.formats.contents import for_rank, warn_of_borrowing
from zshard.formats.roles import Roles
from zshard.geometry.sharding import Sharding
from zshard.handlers.process_group import process_place
from zshard.handlers.reads import Reads
from zshard.handlers.resizing import Resizing
from zshard.handlers.state import as_state
from zshard.loading.binding import Binder
from zshard.loading.peers import Peers, peers_in
from zshard.storage.locate import StorageOptions
from zshard.tree.selection import Rename, Select, Selection


def load_sharded(
    path: Source,
    state: object = None,
    *,
    strict: bool = True,
    select: Select = None,
    rename: Rename = None,
    resize: Select = None,
    device: Any = None,
    group: object = None,
    sharding: Sharding | None = None,
    rank: int | None = None,
    dtype: object = None,
    framework: str | None = None,
    storage_options: StorageOptions = None,
    progress: Progress = None,
    collective: bool = False,
) -> Any:
    """Load a checkpoint onto any sharding. By default each rank reads its own part, alone.

    With a `state`, fill its tensors in place, restore its modules, optimizers and other objects,
    replace its plain values, and return it. Names, shapes and dtypes are checked before anything
    changes. Without one, return the saved tree.

    A load from a zshard checkpoint returns the saved bits or raises. After a
    `CorruptCheckpointError`, or a cast that overflows, the targets may be partly filled.

    Args:
        path: A checkpoint in any format that zshard reads, or an opened or derived `Checkpoint`.
            A path is local, or an `s3://`, `gs://`, `az://`, `hf://` or `https://` URL.
        state: What to load into, of the kinds that `save_sharded` takes.
        strict: False to skip missing and unknown names, with a warning.
        select: The stored names to load: one or more patterns, or a function of the name.
            Other targets stay untouched.
        rename: A function from stored names to new ones, or a dict of prefixes.
        resize: The state's names whose shapes may differ from the stored ones, given as for
            `select`. The common corner is loaded and the rest is kept; moments get zeros there.
        device: Where new tensors, and those on the meta device, go.
        group: The process group whose ranks per-rank values belong to, and which a collective load
            spans, if not the default one.
        sharding: Give each tensor as the local part that `rank` holds under these rules.
        rank: This process's rank in `sharding`; by default, its rank in the process group.
        dtype: Without a state, the type to cast floating-point weights to, or a dict from patterns
            to types. Step counts, settings, and quantized weights with their scales stay as they
            are.
        framework: `"numpy"` or `"torch"` for new tensors; by default, each is as it was saved.
        storage_options: Settings and credentials for a URL.
        progress: True for a bar, or a function of bytes done and bytes in all.
        collective: True if all ranks of `group` make this call. They then load the same save, read
            once what several of them need, and succeed or raise together.
    """
    keywords = Keywords(
        strict,
        select,
        rename,
        resize,
        device,
        group,
        sharding,
        rank,
        dtype,
        framework,
        storage_options,
        progress,
    )
    peers = peers_in(group, collective)
    return peers.run(partial(load_among, peers, path, state, keywords))


class Keywords(NamedTuple):
    """Those of `load_sharded`'s options that each rank chooses for itself."""

    strict: bool
    select: Select
    rename: Rename
    resize: Select
    device: Any
    group: object
    sharding: Sharding | None
    rank: int | None
    dtype: object
    framework: str | None
    storage_options: StorageOptions
    progress: Progress


def load_among(peers: Peers, path: Source, state: object, given: Keywords) -> object:
    """One rank's load, inside `peers.run`."""
    strict, sharding, progress = given.strict, given.sharding, given.progress
    check_progress(progress)
    if state is not None and given.dtype is not None:
        raise UnsupportedValueError(
            "a state's tensors keep their dtypes; cast them, and drop dtype="
        )
    if given.resize is not None and (state is None or sharding is not None):
        raise UnsupportedValueError(
            "resize= needs a state whose tensors have their global shapes, and so no sharding="
        )
    resizing = Resizing(given.resize)
    selection, reads = Selection(given.select, given.rename), Reads(given.framework, given.device)
    rules = CastRules(given.dtype)
    size, rank = _place(given.group, sharding, given.rank)
    contents = peers.open(partial(contents_of, path, given.storage_options))
    read = partial(peers.read, contents)
    stored = contents.view(selection)
    roles = Roles(contents.tree, stored, [rank] if size == contents.world_size else [])
    if sharding is not None:
        stored = ShardedTree(stored, sharding).tree_of(rank)
    if state is None:
        borrowed: list[str] = []
        tree = reads.fresh(
            for_rank(stored, rank if size == contents.world_size else None, borrowed),
            rules.apply(roles),
        )
        warn_of_borrowing(borrowed)
        # Other ranks may have a state, so this path must agree as often as the one below.
        peers.agree()
        peers.agree()
        reads.run(progress, read)
        peers.agree()
        return tree

    target = as_state(state)
    binder = Binder(target, stored, selection, reads, contents, size, rank, strict, roles, resizing)
    with binder.index.undo as undo:
        finish = binder.bind(target, stored, ())
        binder.conclude(before_hooks=peers.agree)
        binder.problems.misfits += reads.lost_scales(roles)
        binder.problems.settle(contents.store.where(), stored, strict, alone=size == 1)
        peers.agree()
        undo.pop_all()
    reads.run(progress, read)
    peers.agree()
    loaded = finish()
    _warn_of_meta_tensors(binder)
    if target is not state and isinstance(state, MutableMapping):
        state.update(cast(Mapping[object, object], loaded))
        return state
    return loaded


def _place(group: object, sharding: Sharding | None, rank: int | None) -> tuple[int, int]:
    """The number of ranks that are loading, and which of them this is."""
    members, own = process_place(group)
    if sharding is None:
        if rank is not None:
            raise ShardingError("rank= needs sharding=, which says what each rank holds")
        return len(members), own
    if not isinstance(sharding, Sharding):
        raise ShardingError(f"sharding= takes a zshard.Sharding, not {sharding!r}")
    if rank is None and len(members) != sharding.world_size:
        raise ShardingError(f"sharding= needs rank=, from 0 to {sharding.world_size - 1}")
    return sharding.world_size, own if rank is None else rank


def _warn_of_meta_tensors(binder: Binder) -> None:
    if on_meta := binder.left_on_meta():
        warn(
            f"still on the meta device, since the checkpoint has no values for them: "
            f"{listing(on_meta)}. Initialise them before running the model"
        )
