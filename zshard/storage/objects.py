"""A store on S3, Google Cloud Storage or Azure, through obstore."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import obstore
from obstore import exceptions

from zshard.errors import StorageError, UnsupportedValueError, ZshardError
from zshard.storage.clients import Client, client_for, forget_clients
from zshard.storage.commit.in_place import InPlace
from zshard.storage.read_ahead import ReadAhead
from zshard.storage.retries import with_retries
from zshard.storage.store import Blob, Producer, Range, Store, Write, read_bytes

T = TypeVar("T")

_PART_BYTES = 8 << 20
_MOST_PARTS = 9000  # S3 allows 10,000, and a size is only an estimate
# obstore reports these as an object that exists, but they say nothing of that.
_CONFLICT = re.compile("OperationAborted|ConditionalRequestConflict")
_NOT_SECRET = re.compile(
    r"region|endpoint|allow_|skip_|timeout|virtual_|container|bucket|account_name"
)


def _is_panic(error: BaseException) -> bool:
    """obstore panics on a malformed endpoint or header, and its class cannot be imported."""
    return type(error).__name__ == "PanicException"


class ObjectStore(Store):
    # Enough to hide a store's latency, and few enough to bound memory.
    read_threads = 12
    write_threads = 8
    streams = 2
    task_bytes = 2 << 20
    step_bytes = 8 << 20

    def __init__(self, bucket: str, prefix: str, options: Mapping[str, Any]) -> None:
        self._bucket, self._prefix, self._options = bucket, prefix, dict(options)
        self.url = f"{bucket}/{prefix}".rstrip("/")
        try:
            client_for(bucket, self._options)
        except (exceptions.BaseError, ValueError, TypeError) as error:
            reason = self.without_secrets(error)
            raise UnsupportedValueError(
                f"storage_options for {self.where()} are invalid: {reason}"
            ) from None

    @property
    def commits(self) -> InPlace:
        return InPlace(self)

    def child(self, name: str) -> ObjectStore:
        return ObjectStore(self._bucket, self._path(name), self._options)

    def split(self) -> tuple[ObjectStore, str]:
        parent, _, name = self._prefix.rpartition("/")
        return ObjectStore(self._bucket, parent, self._options), name

    def _path(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    def without_secrets(self, error: BaseException) -> str:
        text = str(error).split("\n\nDebug source")[0]
        text = re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", re.sub(r"://[^/\s]*@", "://", text))
        # An error body can echo credentials, so keep only its code and message.
        if (start := text.find("<")) >= 0:
            text = text[:start] + " ".join(re.findall(r"<(?:Code|Message)>([^<]*)", text))
        for name, value in self._options.items():
            if isinstance(value, str) and len(value) > 3 and not _NOT_SECRET.search(name.lower()):
                text = text.replace(value.strip() or value, "***")
        return text

    def retrying(self, work: Callable[[], T]) -> T:
        return with_retries(work, self._options.get("retry_config"))

    def _call(self, doing: str, key: str, request: Callable[[Client, str], T]) -> T:
        try:
            return self.retrying(lambda: request(*self.client_and_path(key)))
        except ZshardError:
            raise
        except BaseException as error:
            if not isinstance(error, exceptions.BaseError | OSError) and not _is_panic(error):
                raise
            failure = self._translated(error, doing, key)
        raise failure  # outside the handler, so that it carries no original with secrets in it

    def _translated(self, error: BaseException, doing: str, key: str) -> Exception:
        reason = self.without_secrets(error)
        absent = isinstance(error, FileNotFoundError | exceptions.NotFoundError)
        if doing == "read" and absent and "NoSuchBucket" not in reason:
            return FileNotFoundError(self.where(key))
        taken = isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError)
        if doing == "create" and taken and not _CONFLICT.search(reason):
            return FileExistsError(self.where(key))
        if "416 Range" in reason or "Wanted range" in reason:
            return EOFError()
        forget_clients()
        return StorageError(f"cannot {doing} {self.where(key)}: {reason}")

    def client_and_path(self, key: str) -> tuple[Client, str]:
        return client_for(self._bucket, self._options), self._path(key)

    def open(self, key: str) -> Blob:
        return _Object(self, key)

    def _fetch(self, key: str, ranges: list[Range]) -> list[memoryview]:
        starts, lengths = map(list, zip(*ranges, strict=True))
        if max(starts) >= 1 << 62:
            raise EOFError

        def fetch(client: Client, path: str) -> list[obstore.Bytes]:
            return obstore.get_ranges(client, path, starts=starts, lengths=lengths, coalesce=0)

        replies = [memoryview(reply) for reply in self._call("read", key, fetch)]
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

        self._call("write", key, upload)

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
        listed = self._call("list", "", lambda at, path: obstore.list(at, path or None).collect())
        keys = (meta["path"][len(self._prefix) :].lstrip("/") for meta in listed)
        return (key for key in keys if key)  # some tools mark a folder with an empty object

    def entries(self) -> tuple[list[str], list[str]]:
        listed = self._call(
            "list", "", lambda at, path: obstore.list_with_delimiter(at, path or None)
        )
        files = [meta["path"] for meta in listed["objects"] if meta["path"] != self._prefix]
        folders = [path.rpartition("/")[2] for path in listed["common_prefixes"]]
        return folders, [path.rpartition("/")[2] for path in files]

    def delete(self, keys: Sequence[str]) -> None:
        def remove(client: Client, paths: list[str]) -> None:
            try:
                obstore.delete(client, paths)
            except FileNotFoundError:  # Google and Azure report objects that are already gone
                for path in paths if len(paths) > 1 else ():
                    remove(client, [path])

        if keys:
            self._call("delete from", "", lambda at, _: remove(at, list(map(self._path, keys))))


class _Object:
    def __init__(self, store: ObjectStore, key: str) -> None:
        self._store, self._key = store, key
        most = store.step_bytes * 9 // 8  # with room for checksums, and a chunk's tail
        self._ahead = ReadAhead(partial(store._fetch, key), most)

    def size(self) -> int:
        try:
            return int(self._store._call("read", self._key, obstore.head)["size"])
        except StorageError:
            self.tail(1)  # a reply to HEAD has no body, so ask again in a way that says why
            raise

    def version(self) -> str:
        meta = self._store._call("read", self._key, obstore.head)
        return f"{meta['size']} {meta['e_tag']}"

    def tail(self, length: int) -> bytes:
        if self._store.url.startswith(("az", "abfs")):  # Azure has no suffix ranges
            size = int(self._store._call("read", self._key, obstore.head)["size"])
            return read_bytes(self, max(size - length, 0), min(length, size))

        def fetch(client: Client, path: str) -> bytes:
            return bytes(obstore.get(client, path, options={"range": {"suffix": length}}).bytes())

        try:
            return self._store._call("read", self._key, fetch)
        except (EOFError, StorageError):
            with suppress(StorageError):  # stores disagree on how to refuse a range of nothing
                if not self._store._call("read", self._key, obstore.head)["size"]:
                    return b""
            raise

    def expect(self, ranges: Iterable[Range]) -> None:
        self._ahead.expect(ranges)

    def read(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        self._ahead.read(ranges)

    def close(self) -> None:
        """There is no handle to release."""
