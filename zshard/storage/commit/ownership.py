"""Which files in a folder zshard wrote. It deletes no others."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from zshard.errors import CheckpointExistsError, listing
from zshard.storage.commit.protocol import Kind, Owns
from zshard.storage.store import TEMPORARY, Store

ROOT_BYTES = 256 << 20
# At the top of a folder, these record a write or deletion in place. An inventory is a copy or
# draft of a root, which says what an output consists of while it has no root.
LEASE, HEARTBEAT, INVENTORY = "_zshard.claim.", "_zshard.pulse", "_zshard.inventory."
_BOOKKEEPING = re.compile(r"_zshard\.(claim\.\d+|pulse|inventory\.[0-9a-f]{32})")
# Starts an inventory that names each file, for an output whose root is damaged or missing.
_NAMES = b"files "


def is_bookkeeping(key: str) -> bool:
    return _BOOKKEEPING.fullmatch(TEMPORARY.sub("", key)) is not None


def owner_of(store: Store, kind: Kind) -> Owns | None:
    """What the committed output in this store consists of, or None if there is none."""
    for root in (kind.root, *kind.other_roots):
        data = store.get(root, ROOT_BYTES)
        if data is None:
            continue
        try:
            owns = kind.owner(data, store.where(root))
        except CheckpointExistsError:
            if (names := _recognised(store, kind, data)) is None:
                _refuse_if_enclosed(store, kind)
                raise
            owns = read_inventory(kind, names, store.where(root))
        if owns:
            return owns
    return None


def inventory_for(store: Store, kind: Kind) -> bytes | None:
    """An inventory of the output in this store, even one that has lost its root."""
    if (root := store.get(kind.root, ROOT_BYTES)) is None:
        return _recognised(store, kind, None)
    try:
        return root if kind.owner(root, store.where(kind.root)) else None
    except CheckpointExistsError:
        if (names := _recognised(store, kind, root)) is None:
            raise
        return names


def _recognised(store: Store, kind: Kind, root: bytes | None) -> bytes | None:
    keys = kind.recognise(store, root) if kind.recognise else []
    return _NAMES + json.dumps(keys).encode() if keys else None


def read_inventory(kind: Kind, inventory: bytes, where: str) -> Owns | None:
    if inventory.startswith(_NAMES):
        with suppress(ValueError, TypeError):
            return set(json.loads(inventory.removeprefix(_NAMES))).__contains__
    return kind.owner(inventory, where)


def has_bookkeeping(store: Store) -> bool:
    return any(map(is_bookkeeping, store.entries()[1]))


def holds_unfinished(store: Store, kind: Kind) -> bool:
    """Whether a write or deletion in place has begun here, other than of another kind of output."""
    if not has_bookkeeping(store):
        return False
    names = inventories(store)
    return not names or bool(_owners(store, kind, names)) or all(map(is_bookkeeping, store.files()))


def inventories(store: Store) -> list[str]:
    names = store.entries()[1]
    return [name for name in names if name.startswith(INVENTORY) and _BOOKKEEPING.fullmatch(name)]


def _owners(store: Store, kind: Kind, names: list[str]) -> list[Owns]:
    owners = []
    for name in names:
        with suppress(CheckpointExistsError):  # a crash cut it short, so no file came after it
            if owns := read_inventory(kind, store.get(name, ROOT_BYTES) or b"", store.where(name)):
                owners.append(owns)
    return owners


def listed_in(store: Store, kind: Kind, names: list[str]) -> Owns:
    """What these inventories account for. That is never the root, which only a commit makes."""
    owners = _owners(store, kind, names)

    def owns(key: str) -> bool:
        return key != kind.root and any(each(TEMPORARY.sub("", key)) for each in owners)

    return owns


def foreign_files(store: Store, kind: Kind, committed: Owns | None) -> Iterator[str]:
    unfinished = listed_in(store, kind, inventories(store))
    for key in store.files():
        ours = is_bookkeeping(key) or (committed and committed(TEMPORARY.sub("", key)))
        if not ours and not unfinished(key):
            yield key


def refuse_foreign_files(store: Store, kind: Kind, committed: Owns | None) -> None:
    if found := list(islice(foreign_files(store, kind, committed), 3)):
        _refuse_if_enclosed(store, kind)
        raise CheckpointExistsError(
            f"{store.where()} holds files that zshard did not write, such as {listing(found)}, "
            "and it never deletes those; move them away, or choose another path"
        )


def _refuse_if_enclosed(store: Store, kind: Kind) -> None:
    """Here, advice to move the files away could damage a checkpoint."""
    if kind.enclosing and (outer := kind.enclosing(store)) is not None:
        raise CheckpointExistsError(
            f"{store.where()} lies inside the checkpoint {outer.where()}, which can only be "
            "replaced whole; choose another path"
        ) from None


def in_the_way(store: Store, names: list[str]) -> CheckpointExistsError:
    return CheckpointExistsError(
        f"{store.where()} holds {listing(names)}, which zshard did not write and never deletes, "
        "in the way of the new files; move that away, or choose another path"
    )


def busy(store: Store) -> CheckpointExistsError:
    return CheckpointExistsError(
        f"another job is writing to {store.where()}; wait for it, or choose another path"
    )


def already_exists(store: Store) -> CheckpointExistsError:
    return CheckpointExistsError(
        f"{store.where()} already holds a checkpoint; choose another path, or pass overwrite=True"
    )


def cannot_overwrite(store: Store) -> CheckpointExistsError:
    return CheckpointExistsError(
        f"{store.where()} already holds a checkpoint, which cannot be replaced atomically on an "
        "object store, a mount point or a folder that cannot be renamed; save to a new path "
        "and then delete the old one, as CheckpointManager does"
    )
