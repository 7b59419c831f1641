"""What `files=` names, for a save or an export: contents, files, folders and globs."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TypeAlias

from zshard.errors import CheckpointNotFoundError, MismatchError, UnsupportedValueError
from zshard.formats.side_files import read_file, require_fitting
from zshard.spec import keys
from zshard.spec.files import objections
from zshard.storage.locate import Location, StorageOptions, locate
from zshard.storage.store import Store

Content: TypeAlias = bytes | bytearray | memoryview | io.BytesIO | str | os.PathLike[str]
Files: TypeAlias = Mapping[str, Content] | Location | Iterable[Location] | None

_WILDCARD = re.compile(r"[*?[]")
_ON_A_WEB_SERVER = re.compile("https?://", re.IGNORECASE)
_Found = Iterator[tuple[str, bytes]]


class FileReader:
    """Reads all that a `files=` names, at once.

    Args:
        known: The output's store, then any others, with their options. A URL in one of their
            buckets is read with those.
        wanted: Which names to take from a folder or a glob. A subfolder's name ends with `/`.
        elsewhere: The content that a bare name has outside the working folder, if any.
    """

    def __init__(
        self,
        known: Sequence[tuple[Store, StorageOptions]],
        wanted: Callable[[str], bool] = lambda _: True,
        elsewhere: Callable[[str], bytes | None] = lambda _: None,
    ) -> None:
        self._options = {_bucket(store.url): options for store, options in reversed(known)}
        self._output, self._wanted, self._elsewhere = known[0][0].url, wanted, elsewhere

    def read(self, files: object) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        for name, data in self._each(files):
            if found.setdefault(name, data) != data:
                raise MismatchError(f"files= gives a second {name!r}, with other bytes")
        require_allowed(found)
        return found

    def _each(self, files: object) -> _Found:
        if isinstance(files, Mapping):
            for name, content in files.items():
                if not isinstance(name, str):
                    raise UnsupportedValueError(f"files= takes text for names, not {name!r}")
                yield from self._named(name, content)
        elif isinstance(files, Iterable) and not isinstance(files, str | bytes | bytearray):
            for path in files:
                yield from self._at(_text_of(path))
        elif files is not None:
            yield from self._at(_text_of(files))

    def _named(self, name: str, content: object) -> _Found:
        if not isinstance(content, os.PathLike):
            yield name, _bytes_of(name, content)
        elif (data := self._file(path := _text_of(content))) is not None:
            yield name, data
        else:
            yield from ((f"{name}/{below}", data) for below, data in self._several(path))

    def _at(self, path: str) -> _Found:
        if _ON_A_WEB_SERVER.match(path):
            yield self._download(path)
            return
        folder, name = os.path.split(path)
        copies = {self._file(path), None if folder else self._elsewhere(name)}
        if len(found := [data for data in copies if data is not None]) > 1:
            raise MismatchError(
                f"files= names {name!r}, which differs between the working folder and the source; "
                f"write './{name}', or the source's path to it"
            )
        yield from [(name, found[0])] if found else self._several(path)

    def _download(self, url: str) -> tuple[str, bytes]:
        """Its `?` starts a query, which is no glob and may be a secret."""
        store, name = (file := self._locate(url)).split()
        if not name or not store.has(name):
            raise CheckpointNotFoundError(
                f"files= names {file.where()}, which is not a file. A web server lists no folder, "
                "so give each file's URL"
            )
        return name, read_file(store, name)

    def _locate(self, folder: str) -> Store:
        return locate(folder or ".", self._options.get(_bucket(folder)))

    def _file(self, path: str) -> bytes | None:
        folder, name = os.path.split(path)
        if not name or folder.endswith(":") or ("://" in folder and _WILDCARD.search(path)):
            return None
        # The last level of a URL may be a part of a repo's name.
        store, name = self._locate(path).split() if "://" in path else (self._locate(folder), name)
        return read_file(store, name) if name and store.has(name) else None

    def _several(self, path: str) -> _Found:
        """The files in a folder, or those that a glob matches, named from where it starts."""
        levels = path.split("/")
        fixed = len(levels)
        # A folder's own name may have brackets in it.
        while _WILDCARD.search(start := "/".join(levels[:fixed])) and not os.path.isdir(start):
            fixed -= 1
        store = self._locate(start or "/" * path.startswith("/"))
        names = list(self._matches(store, levels[fixed:], "", ()))
        if not names:
            raise CheckpointNotFoundError(
                f"files= names {path!r}, which is not a file, nor a folder or glob with any to copy"
            )
        for name in dict.fromkeys(names):
            if store.is_folder and not store.has(name):
                raise CheckpointNotFoundError(
                    f"files= takes in {store.where(name)}, which is a broken link or not a file"
                )
            yield name, read_file(store, name)

    def _matches(
        self, store: Store, patterns: list[str], prefix: str, above: tuple[str, ...]
    ) -> Iterator[str]:
        """The files that these levels of a glob match, and all in the folders that they match.

        As in a shell, `**` is any number of levels, and only a leading dot matches a hidden name.
        """
        if store.url in above or (prefix and store.url == self._output):
            return  # a link that leads in a circle, or what is about to be replaced
        pattern, *rest = [level for level in patterns if level] or ["**"]
        if pattern == "**" and rest:
            yield from self._matches(store, rest, prefix, above)
        folders, files = map(set, store.entries())
        if pattern == "**" and not rest and keys.METADATA in files:
            raise UnsupportedValueError(
                f"files= would copy {store.where()}, which is a checkpoint or Zarr group; for a "
                "checkpoint's own files, pass zshard.open(path).files"
            )
        deeper = [pattern, *rest] if pattern == "**" else rest
        for name in sorted(folders | files):
            if not fnmatchcase(name, pattern) or (name[0] == "." and pattern[0] != "."):
                continue
            if name in files and not rest and self._wanted(prefix + name):
                yield prefix + name
            if name in folders and self._wanted(below := f"{prefix}{name}/"):
                yield from self._matches(store.child(name), deeper, below, (*above, store.url))


def require_allowed(names: Iterable[str], arrays: Sequence[str] = ()) -> None:
    for name, reason in objections(names, arrays).items():
        raise UnsupportedValueError(
            f"files= gives the name {name!r}, which {reason}; rename that file or leave it out"
        )


def _bucket(url: str) -> str | None:
    """Whatever an object store's scheme. An organisation on the hub may have a bucket's name."""
    found = re.match(r"(?:(hf://|https?://)|\w+://)([^/?#]*)", url, re.IGNORECASE)
    return found and f"{found[1] or ''}{found[2]}".lower()


def _text_of(path: object) -> str:
    if not isinstance(path, str | os.PathLike) or not (text := os.fsdecode(path)):
        raise UnsupportedValueError(
            "files= takes paths, folders and globs, or a dict from names to bytes, text or "
            f"paths, and not {path!r:.80}"
        )
    return os.path.expanduser(text)


def _is_like_a_path(text: str, extension: str) -> bool:
    """A mistyped path or a URL counts too, since it would be stored in place of the file."""
    if os.path.splitext(text)[1] != extension:
        return False
    return bool(extension and not re.search(r"\s", text)) or os.path.isfile(text)


def _bytes_of(name: str, content: object) -> bytes:
    if isinstance(content, str):
        is_url = _ON_A_WEB_SERVER.match(content) and not re.search(r"\s", content)
        text = content.partition("?")[0] if is_url else content
        if _is_like_a_path(text, os.path.splitext(name)[1]):
            raise UnsupportedValueError(
                f"files= gives {name!r} the text {text!r}, which looks like a path; pass a "
                "pathlib.Path to copy a file, a URL in a list, or bytes to store this text"
            )
        try:
            content = content.encode()
        except UnicodeEncodeError:
            raise UnsupportedValueError(
                f"files= gives {name!r} text that UTF-8 cannot hold; pass bytes"
            ) from None
    elif isinstance(content, io.BytesIO):
        content = content.getvalue()
    if not isinstance(content, bytes | bytearray | memoryview):
        raise UnsupportedValueError(
            f"files= takes bytes, text or a pathlib.Path for {name!r}, "
            f"not a {type(content).__name__}"
        )
    require_fitting(repr(name), memoryview(content).nbytes)
    return bytes(content)
