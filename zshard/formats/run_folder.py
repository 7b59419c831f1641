"""The file by which a DeepSpeed or Megatron run names its newest checkpoint."""

from __future__ import annotations

from zshard.errors import CheckpointNotFoundError, listing
from zshard.formats.strided import checked_key
from zshard.spec import limits
from zshard.spec.manifest import parsing
from zshard.storage.store import Store

_MEGATRON = "latest_checkpointed_iteration.txt"
_DEEPSPEED = "latest"


def newest_in(store: Store) -> Store | None:
    """The folder that such a file names, or None if there is no such file."""
    folders, files = store.entries()
    file = next((name for name in (_MEGATRON, _DEEPSPEED) if name in files), None)
    if file is None:
        return None
    with parsing(store.where(file)):
        name = (store.get(file, limits.INLINE_VALUE_BYTES) or b"").decode("utf-8-sig").strip()
        if file == _MEGATRON and name.isdecimal():
            name = f"iter_{int(name):07}"
        name = name and checked_key(name.removeprefix("./").rstrip("/"))
    if name.partition("/")[0] not in folders:
        raise CheckpointNotFoundError(
            f"{store.where(file)} names the checkpoint {name!r}, which is not there; "
            f"give the path of one that is{_examples(folders)}"
        )
    return store.child(name)


def _examples(folders: list[str]) -> str:
    return f", such as {listing(sorted(folders)[-3:])}" if folders else ""
