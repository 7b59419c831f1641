"""A store on S3, Google Cloud Storage or Azure, through obstore."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import obstore
from obstore import exceptions

from zshard.storage.bucket import Bucket
from zshard.storage.clients import Client
from zshard.storage.commit.in_place import InPlace
from zshard.storage.faults import fault_of, is_absence
from zshard.storage.read_ahead import ReadAhead
from zshard.storage.store import Blob, FileStatus, Link, Producer, Range, Store, Write, read_bytes

if TYPE_CHECKING:
    from obstore import ObjectMeta

T = TypeVar("T")

_PART_BYTES = 8 << 20
_MOST_PARTS = 9000  # S3 allows 10,000, and a size is only an estimate
_KEYS_IN_ONE_DELETE = 256  # Azure's limit. S3's is higher, and Google takes one at a time.


class ObjectStore(Store):
    # Enough to hide a store's latency, and few enough to bound memory.
    read_threads = 12
    write_threads = 8
    streams = 2
    task_bytes = 2 << 20
    step_bytes = 8 << 20

    def __init__(self, bucket: Bucket, prefix: str) -> None:
        self._bucket, self._prefix = bucket, prefix
        self.url = f"{bucket.url}/{prefix}".rstrip("/")
        self._is_azure = self.url.startswith(("az", "abfs"))
        bucket.connect()

    @property
    def commits(self) -> InPlace:
        return InPlace(self)

    def child(self, name: str) -> ObjectStore:
        return ObjectStore(self._bucket, self._path(name))

    def split(self) -> tuple[ObjectStore, str]:
        parent, _, name = self._prefix.rpartition("/")
        return ObjectStore(self._bucket, parent), name

    def _path(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    def without_secrets(self, error: BaseException) -> str:
        return self._bucket.without_secrets(error)

    def assume_reachable(self) -> None:
        self._bucket.history.answered = True

    def last_outage(self) -> float:
        return self._bucket.history.last_outage

    def retrying(self, work: Callable[[], T]) -> T:
        return self._bucket.retrying(lambda _: work(), self._prefix, several=True)

    def client_and_path(self, key: str) -> tuple[Client, str]:
        """For a library that makes its own requests, inside `retrying`."""
        return self._bucket.connect().client(quick_retries=True), self._path(key)

    def _call(
        self, doing: str, key: str, request: Callable[[Client, str], T], *, several: bool = False
    ) -> T:
        return self._bucket.call(doing, self._path(key), request, several=several)

    def open(self, key: str) -> Blob:
        return _Object(self, key)

    def _fetch(self, key: str, ranges: list[Range]) -> list[memoryview]:
        starts, lengths = map(list, zip(*ranges, strict=True))
        if max(starts) >= 1 << 62:
            raise EOFError

        def fetch(client: Client, path: str) -> list[obstore.Bytes]:
            return obstore.get_ranges(client, path, starts=starts, lengths=lengths, coalesce=0)

        fetched = self._call("read", key, fetch, several=len(ranges) > 1)
        replies = [memoryview(reply) for reply in fetched]
        if list(map(len, replies)) != lengths:
            raise EOFError
        return replies

    @contextmanager
    def batch(self, *, may_repeat: bool = False) -> Iterator[Write]:
        yield self._write

    def _write(self, key: str, produce: Producer, size: int) -> None:
        part = max(_PART_BYTES, size // _MOST_PARTS)

        def upload(client: Client, path: str) -> None:
            if size <= part:
                obstore.put(client, path, b"".join(map(bytes, produce())), use_multipart=False)
                return
            # Not `put` with an iterator, inside which a read from a store would panic. And not a
            # `with` block, since closing after a failure would publish part of the object.
            file = obstore.open_writer(client, path, buffer_size=part, max_concurrency=2)
            for piece in produce():
                file.write(bytes(piece))  # it keeps what it is given, and our buffer is reused
            file.close()

        self._call("write", key, upload, several=size > part)

    def create(self, key: str, data: bytes) -> None:
        try:
            self._call("create", key, lambda to, at: obstore.put(to, at, data, mode="create"))
        except FileExistsError:
            # A retried request can collide with its own success.
            with suppress(FileNotFoundError):
                if self._call("read", key, lambda at, path: obstore.get(at, path).bytes()) == data:
                    return
            raise

    def files(self) -> Iterator[str]:
        return (status.key for status in self.statuses())

    def statuses(self) -> Iterator[FileStatus]:
        listed = self._call(
            "list", "", lambda at, path: obstore.list(at, path or None).collect(), several=True
        )
        return (
            # The time may be in whole seconds, so only the ETag is sure to show a change.
            FileStatus(
                key,
                meta["size"],
                meta["last_modified"].timestamp(),
                (self.where(key), meta["e_tag"]),
            )
            for meta in listed
            # Some tools mark a folder with an empty object.
            if (key := meta["path"][len(self._prefix) :].lstrip("/"))
        )

    def can_link(self, source: Store) -> bool:
        return isinstance(source, ObjectStore) and source._bucket.is_same(self._bucket)

    def link(self, source: Store, links: Iterable[Link], *, synced: bool = False) -> list[bool]:
        assert isinstance(source, ObjectStore)
        return [
            self._call("copy to", new, partial(self._copy, source._path(old))) for old, new in links
        ]

    def _copy(self, old: str, client: Client, new: str) -> bool:
        try:
            obstore.copy(client, old, new)
            # Azure may answer before it has finished, and the new object is empty until then.
            return not self._is_azure or _head(client, new)["size"] == _head(client, old)["size"]
        except (exceptions.BaseError, FileNotFoundError) as error:
            if fault_of(error).passing:
                raise
            return False

    def entries(self) -> tuple[list[str], list[str]]:
        listed = self._call(
            "list", "", lambda at, path: obstore.list_with_delimiter(at, path or None)
        )
        files = [meta["path"] for meta in listed["objects"] if meta["path"] != self._prefix]
        folders = [path.rpartition("/")[2] for path in listed["common_prefixes"]]
        return folders, [path.rpartition("/")[2] for path in files]

    def delete(self, keys: Sequence[str]) -> None:
        def remove(paths: list[str], client: Client, _: str) -> None:
            try:
                obstore.delete(client, paths)
            except FileNotFoundError:  # Google and Azure report objects that are already gone
                for path in paths if len(paths) > 1 else ():
                    remove([path], client, path)

        for start in range(0, len(keys), _KEYS_IN_ONE_DELETE):
            paths = list(map(self._path, keys[start : start + _KEYS_IN_ONE_DELETE]))
            several = len(paths) > 1 and not self.url.startswith("s3")
            self._call("delete from", "", partial(remove, paths), several=several)


def _head(client: Client, path: str) -> ObjectMeta:
    try:
        return obstore.head(client, path)
    except exceptions.BaseError as error:
        fault = fault_of(error)
        if fault.answered and not fault.passing and not is_absence(error):
            obstore.get(client, path)  # a reply to HEAD has no body, so this one says why
        raise


def _suffix(length: int, client: Client, path: str) -> bytes:
    try:
        return bytes(obstore.get(client, path, options={"range": {"suffix": length}}).bytes())
    except exceptions.GenericError as error:
        # Stores disagree on how to refuse a range of an empty object.
        if not fault_of(error).passing and not obstore.head(client, path)["size"]:
            return b""
        raise


class _Object:
    def __init__(self, store: ObjectStore, key: str) -> None:
        self._store, self._key = store, key
        most = store.step_bytes * 9 // 8  # with room for checksums, and a chunk's tail
        self._ahead = ReadAhead(partial(store._fetch, key), most)

    def size(self) -> int:
        return self._store._call("read", self._key, _head)["size"]

    def version(self) -> str:
        meta = self._store._call("read", self._key, _head)
        return f"{meta['size']} {meta['e_tag']}"

    def tail(self, length: int) -> bytes:
        if self._store._is_azure:  # Azure has no suffix ranges
            size = self.size()
            return read_bytes(self, max(size - length, 0), min(length, size))
        return self._store._call("read", self._key, partial(_suffix, length))

    def expect(self, ranges: Iterable[Range]) -> None:
        self._ahead.expect(ranges)

    def read(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        self._ahead.read(ranges)

    def close(self) -> None:
        """There is no handle to release."""
