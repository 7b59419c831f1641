"""A file or a folder on a web server, which lists nothing."""

from __future__ import annotations

import hashlib
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

from zshard.errors import CheckpointNotFoundError, CorruptCheckpointError, UnsupportedValueError
from zshard.spec import keys
from zshard.storage.store import Blob, FileStatus, Range
from zshard.storage.web import usual_names
from zshard.storage.web.read_only import ReadOnlyStore
from zshard.storage.web.server import Address, RefusedError, Server, Stamp

Path = tuple[str, ...]  # its levels, as a URL spells them

_URL = re.compile(r"(\w+://[^/?#@\s]+)(/[^?#]*)?(\?[^#]*)?(#.*)?")
# A file's size comes with its first bytes. HEAD would do, but a URL is signed for one method.
_FIRST_BYTES = (0, 32)
_FILES_AT_ONCE = 100


def site_store(url: str, options: Mapping[str, Any]) -> SiteStore:
    parts = _URL.fullmatch(url) if url.isprintable() else None
    path = tuple(filter(None, (parts[2] or "").split("/"))) if parts else ()
    if parts is None or {".", ".."} & set(map(unquote, path)):  # not echoed: it may hold a secret
        raise UnsupportedValueError(
            "expected a URL with a host and a plain path, and no user or password; pass "
            "credentials as storage_options={'headers': {'Authorization': ...}}"
        )
    is_folder = not path or parts[2].endswith("/")
    return SiteStore(_Site(parts[1].lower(), path, parts[3] or "", is_folder, options), path)


class _Site:
    """One opened URL, and what its server has said of each file since."""

    def __init__(
        self, origin: str, path: Path, query: str, is_folder: bool, options: Mapping[str, Any]
    ) -> None:
        self.server, self.path, self.query = Server(origin, options, "headers"), path, query
        if not isinstance(headers := options.get("headers") or {}, Mapping):
            raise UnsupportedValueError("the option 'headers' takes a dict")
        self._headers, self._opening = dict(headers), uuid.uuid4().hex
        self.is_file: bool | None = False if is_folder else None  # None until the server says
        self.stamps: dict[Path, Stamp] = {}
        self.absent: dict[Path, str | None] = {}  # with the server's refusal, if it made one
        self.listings: dict[Path, Callable[[], Iterable[str]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A worker's reads are checked by the versions and checksums in its records."""
        return {**vars(self), "stamps": {}, "absent": {}, "listings": {}}

    def url(self, path: Path) -> str:
        return "/".join([self.server.origin, *path])

    def _address(self, path: Path) -> Address:
        """A signature covers the path as it was spelled, so that part is not encoded again."""
        shared = max(n for n in range(len(path) + 1) if path[:n] == self.path[:n])
        base = f"{self.server.origin}/{'/'.join(path[:shared])}{self.query}"
        return Address(base, "/".join(map(unquote, path[shared:])), self._headers)

    def get(self, path: Path, span: Range) -> memoryview:
        where = repr(self.url(path))
        try:
            stamp, data = self.server.get(self._address(path), span, where)
        except EOFError:
            self.get(path, _FIRST_BYTES)  # it may have been replaced by a shorter one
            raise
        if self.stamps.setdefault(path, stamp) != stamp:
            raise CorruptCheckpointError(
                f"{where} has changed on the server since it was opened; open it again"
            )
        return data

    def stamp(self, path: Path, *, afresh: bool = False) -> Stamp:
        if afresh or path not in self.stamps:
            self.server.retrying([partial(self.get, path, _FIRST_BYTES)])
        return self.stamps[path]

    def version(self, stamp: Stamp) -> str:
        """The query counts, since it may choose the file.

        With no ETag and no time, a change need not show, so no two openings agree on a version.
        """
        doubt = "" if stamp.etag or stamp.modified else self._opening
        return hashlib.sha256(repr((stamp, self.query, doubt)).encode()).hexdigest()

    def look_for(self, paths: Iterable[Path]) -> None:
        def ask(path: Path) -> None:
            try:
                self.get(path, _FIRST_BYTES)
            except FileNotFoundError:
                self.absent[path] = None
            except RefusedError as refusal:
                self.absent[path] = str(refusal)

        unknown = (path for path in paths if path not in self.stamps and path not in self.absent)
        self.server.retrying([partial(ask, path) for path in unknown])


class SiteStore(ReadOnlyStore):
    def __init__(self, site: _Site, path: Path) -> None:
        self._site, self._path = site, path
        self.url, self.query = site.url(path), site.query

    def _at(self, key: str) -> Path:
        path, given = (*self._path, *map(quote, key.split("/"))), self._site.path
        return given if list(map(unquote, path)) == list(map(unquote, given)) else path

    def child(self, name: str) -> SiteStore:
        return SiteStore(self._site, self._at(name))

    def split(self) -> tuple[SiteStore, str]:
        return SiteStore(self._site, self._path[:-1]), unquote("".join(self._path[-1:]))

    def assume_reachable(self) -> None:
        self._site.server.history.answered = True

    def _is_file(self) -> bool:
        site = self._site
        if self._path != site.path:
            return False
        if site.is_file is None:
            site.look_for([site.path])
            site.is_file = site.path in site.stamps
        return site.is_file

    def _found(self, names: Sequence[str]) -> list[str]:
        self._site.look_for(map(self._at, names))
        return [name for name in names if self._at(name) in self._site.stamps]

    def open(self, key: str) -> Blob:
        # Every path is asked for a manifest first, so a refusal of that only means there is none.
        if self._is_file() or (key == keys.METADATA and not self._found([key])):
            raise FileNotFoundError(self.where(key))
        return super().open(key)

    def size(self, key: str) -> int:
        return self._site.stamp(self._at(key)).size

    def version(self, key: str, *, just_read: bool) -> str:
        return self._site.version(self._site.stamp(self._at(key), afresh=not just_read))

    def fetch(self, key: str, ranges: list[Range]) -> list[memoryview]:
        get = partial(self._site.get, self._at(key))
        return self._site.server.retrying([partial(get, span) for span in ranges])

    def _seen(self) -> list[str]:
        paths = list(self._site.stamps)  # at once, since other threads add to it
        return sorted(unquote(path[-1]) for path in paths if path[:-1] == self._path)

    def entries(self) -> tuple[list[str], list[str]]:
        """The files with usual names, and those that were read. With none, it cannot be known."""
        if self._is_file():
            return [], []
        if not self._found([keys.METADATA]):
            if not self._found(usual_names.WEIGHTS) and not self._seen():
                raise self._nothing_found()
            self._found(usual_names.BESIDE_WEIGHTS)
        return [], self._seen()

    def _nothing_found(self) -> Exception:
        advice = (
            "A web server lists no folder, so give the URL of a file, of an index.json, or of a "
            f"folder that holds {keys.METADATA} or a usual name such as {usual_names.WEIGHTS[0]}"
        )
        # A folder's own URL often gives a page or a refusal, which says less than its files do.
        asked = [self._at(name) for name in (*usual_names.WEIGHTS, keys.METADATA)]
        asked.insert(0 if "." in self.split()[1] else len(asked), self._path)
        if refusal := next(filter(None, map(self._site.absent.get, asked)), None):
            return RefusedError(f"{refusal}. {advice}")
        return CheckpointNotFoundError(f"there is no checkpoint at {self.where()}. {advice}")

    def name_files(self, names: Callable[[], Iterable[str]]) -> None:
        self._site.listings[self._path] = names

    def statuses(self) -> Iterator[FileStatus]:
        """Of the entries, and of the files that the opened checkpoint names."""
        if self._is_file():
            return
        yield from self._statuses(entries := self.entries()[1])
        if (named := self._site.listings.get(self._path)) is None:
            raise UnsupportedValueError(f"cannot list {self.where()}: a web server lists no folder")
        yield from self._statuses(sorted(set(named()).difference(entries)))

    def _statuses(self, names: list[str]) -> Iterator[FileStatus]:
        for first in range(0, len(names), _FILES_AT_ONCE):
            self._found(some := names[first : first + _FILES_AT_ONCE])
            for name in some:
                with suppress(FileNotFoundError):  # but a refusal is raised
                    stamp = self._site.stamp(self._at(name))
                    inode = self.where(name), self._site.version(stamp)
                    yield FileStatus(name, stamp.size, stamp.modified, inode)
