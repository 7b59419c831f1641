"""Taking other people's files along when a folder is replaced.

They are linked into the new folder before it moves in, so a crash at any moment loses none.
"""

from __future__ import annotations

import errno
import os
import shutil
from contextlib import suppress

from zshard.storage import posix
from zshard.storage.commit.ownership import in_the_way
from zshard.storage.store import Store, folders_of


def keep(old: Store, new: Store, keys: list[str]) -> None:
    """Put these files of `old` in `new` too, and its empty folders, which git depends on."""
    empty = (root for root, folders, files in os.walk(old.url) if not folders and not files)
    folders = {f for key in keys for f in folders_of(key)}
    folders.update(f for root in empty for f in folders_of(os.path.relpath(root, old.url) + "/"))
    clashes = [key for key in keys if os.path.lexists(f"{new.url}/{key}")]
    if clashes := clashes + [folder for folder in folders if new.has(folder)]:
        raise in_the_way(old, clashes)
    for folder in sorted(folders):
        os.makedirs(f"{new.url}/{folder}", exist_ok=True)
    for key in keys:
        try:
            _link_or_copy(f"{old.url}/{key}", f"{new.url}/{key}")
        except OSError as error:
            if error.errno == errno.EXDEV:  # it is mounted here, and would go with the old folder
                raise in_the_way(old, [key]) from None
            raise
    for folder in (*folders, ""):
        with suppress(OSError):
            shutil.copymode(f"{old.url}/{folder}", f"{new.url}/{folder}")
        posix.sync_folder(f"{new.url}/{folder}")


def _link_or_copy(old: str, new: str) -> None:
    try:
        os.link(old, new, follow_symlinks=False)
    except OSError as error:
        if error.errno not in posix.UNSUPPORTED - {errno.EXDEV}:
            raise
        shutil.copy2(old, new, follow_symlinks=False)
        if not os.path.islink(new):
            with open(new, "rb") as file:
                os.fsync(file.fileno())


def is_kept(old: Store, new: Store, key: str) -> bool:
    """Whether both folders have the very same file."""
    try:
        return os.path.samestat(os.lstat(f"{old.url}/{key}"), os.lstat(f"{new.url}/{key}"))
    except OSError:
        return False
