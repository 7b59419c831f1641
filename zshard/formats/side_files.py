"""The files that lie beside a checkpoint's tensors, such as a model's config and tokenizer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing

from zshard.errors import (
    CorruptCheckpointError,
    UnknownNameError,
    UnsupportedValueError,
    nearest,
    warn,
)
from zshard.spec import limits
from zshard.spec.files import FileEntry, objections
from zshard.storage.store import Store, read_bytes


class _TooLargeError(UnsupportedValueError):
    pass


def require_fitting(what: str, size: int) -> None:
    if size > limits.FILE_BYTES:
        raise _TooLargeError(
            f"{what} has {size:,} bytes, over the limit of {limits.FILE_BYTES:,} for a file that "
            "goes with a checkpoint; copy it yourself"
        )


def read_file(store: Store, name: str, expected: FileEntry | None = None) -> bytes:
    try:
        with closing(store.open(name)) as blob:
            size = blob.size()
            if expected is None:
                require_fitting(store.where(name), size)
                return read_bytes(blob, 0, size)
            if size == expected.size:
                data = read_bytes(blob, 0, size)
                if FileEntry.of(name, data) == expected:
                    return data
    except FileNotFoundError:
        raise CorruptCheckpointError(f"{store.where(name)} is missing") from None
    except EOFError:
        raise CorruptCheckpointError(f"{store.where(name)} changed while it was read") from None
    raise CorruptCheckpointError(
        f"{store.where(name)} is not what was saved: it is damaged or was edited, or the "
        "checkpoint was replaced since it was opened. To export it as it is, put its path in files="
    )


class SideFiles(Mapping[str, bytes]):
    """Each file's bytes by its name, read only when they are wanted.

    A file that is given by its entry, and not just its name, is checked against that.
    """

    def __init__(self, store: Store, files: Iterable[str | FileEntry]) -> None:
        self._store = store
        self._entries: dict[str, FileEntry | None] = {}
        for file in files:
            self._entries |= {file: None} if isinstance(file, str) else {file.name: file}

    def __getitem__(self, name: str) -> bytes:
        if name not in self._entries:
            raise UnknownNameError(f"no file is named {name!r}{nearest(str(name), self._entries)}")
        return read_file(self._store, name, self._entries[name])

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<files {list(self._entries)}>"


# A job carries its source's files unasked, so one that the output cannot hold must not stop it.


def names_to_carry(names: Sequence[str], arrays: Sequence[str] = ()) -> list[str]:
    refused = objections(names, arrays)
    for name, reason in refused.items():
        warn(f"the source's file {name!r} is left out, since its name {reason}")
    return [name for name in names if name not in refused]


def carry(files: Mapping[str, bytes], names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    """These files, read one at a time."""
    for name in names:
        try:
            yield name, files[name]
        except _TooLargeError as error:
            warn(f"a file of the source is left out: {error}")
