"""Which files in a folder zshard wrote. It deletes no others."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from zshard.errors import CheckpointExistsError, listing
from zshard.storage.local import TEMPORARY
from zshard.storage.store import Store

Owns = Callable[[str], bool]

# Files with this prefix, at the top of a folder, record a write or deletion in progress.
BOOKKEEPING = "_zshard."
ROOT_BYTES = 256 << 20


class Kind(NamedTuple):
    """A kind of output: a checkpoint, or an exported folder."""

    root: str  # the file whose presence commits it
    owner: Callable[[bytes, str], Owns | None]  # from the root and its location; None if not ours
    might_write: Owns  # for what a crash left, which has no root to ask


def owner_of(store: Store, kind: Kind, root: str | None = None) -> Owns | None:
    """What the committed output in this store consists of, or None if there is none."""
    data = store.get(root or kind.root, ROOT_BYTES)
    return None if data is None else kind.owner(data, store.where(root or kind.root))


def is_ours(key: str, owns: Owns) -> bool:
    return key.startswith(BOOKKEEPING) or owns(TEMPORARY.sub("", key))


def foreign_files(store: Store, owns: Owns) -> Iterator[str]:
    return (key for key in store.files() if not is_ours(key, owns))


def refuse_foreign_files(store: Store, owns: Owns) -> None:
    if found := [key for key, _ in zip(foreign_files(store, owns), range(3), strict=False)]:
        raise CheckpointExistsError(
            f"{store.where()} holds files that zshard did not write, such as {listing(found)}, "
            "and it never deletes those; move them away, or choose another path"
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
