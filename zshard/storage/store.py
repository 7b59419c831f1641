"""What zshard needs from a place that holds bytes."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from itertools import accumulate
from typing import NamedTuple, Protocol, TypeVar

from zshard.errors import CorruptCheckpointError, UnsupportedValueError
from zshard.storage.commit.protocol import CommitProtocol

T = TypeVar("T")

# The suffix of a file that is being written, and will be renamed once it is whole.
TEMPORARY = re.compile(r"\.tmp-[0-9a-f]{12}\Z")

# Makes an object's bytes piece by piece. A piece is valid until the next is asked for, and a
# store that retries calls it again from the start.
Producer = Callable[[], Iterable[bytes | memoryview]]
Range = tuple[int, int]  # an offset and a length


class FileStatus(NamedTuple):
    key: str
    size: int
    modified: float  # in seconds, by the store's own clock; 0 if it does not say
    # Equal only for two names of one file. Where the time cannot be relied on to show a change,
    # this shows it, or else differs each time that the path is opened.
    inode: Hashable


class Link(NamedTuple):
    old: str  # a key of the source
    new: str


class Blob(Protocol):
    """An open object. Any call may raise FileNotFoundError."""

    def size(self) -> int: ...

    def version(self) -> str:
        """Something that changes when the object is replaced."""

    def tail(self, length: int) -> bytes:
        """The last `length` bytes, or fewer if the object is shorter."""

    def expect(self, ranges: Iterable[Range]) -> None:
        """Say what will soon be read, so that it can be on its way. Only a hint."""

    def read(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        """Fill each buffer from its offset. Raises EOFError if the object ends first."""

    def close(self) -> None: ...


class Write(Protocol):
    def __call__(self, key: str, produce: Producer, size: int) -> None:
        """Write one object of about `size` bytes."""


class Store(ABC):
    """A folder or a prefix. Keys are relative to it and use `/`.

    A missing object raises FileNotFoundError, and every other failure StorageError.
    """

    url: str
    is_folder = False  # if so, `url` is its path, and the kernel may use its files directly
    is_writable = True
    query = ""  # what follows `url` in a request, with its `?`. It may be a secret
    hub_id: str | None = None  # its path as it was given, if that could name a model on the hub
    read_threads: int
    write_threads: int
    streams: int  # how many packs one rank writes at once
    task_bytes: int  # how much work makes one task
    step_bytes: int  # how much to read, check and copy at a time

    @property
    @abstractmethod
    def commits(self) -> CommitProtocol[Store]:
        """The protocol by which an output appears here whole."""

    @abstractmethod
    def child(self, name: str) -> Store: ...

    @abstractmethod
    def split(self) -> tuple[Store, str]:
        """The store that holds this one, and its name there."""

    @abstractmethod
    def open(self, key: str) -> Blob: ...

    @abstractmethod
    def batch(self, *, may_repeat: bool = False) -> AbstractContextManager[Write]:
        """Write objects, which are all durable once the block ends.

        With `may_repeat`, another process may be writing the same keys.
        """

    @abstractmethod
    def create(self, key: str, data: bytes) -> None:
        """Make an object appear whole and durably, or raise FileExistsError.

        `data` must be unique to the caller, who may otherwise take another's object for its own.
        """

    @abstractmethod
    def files(self) -> Iterator[str]:
        """Every key below this store."""

    @abstractmethod
    def statuses(self) -> Iterator[FileStatus]:
        """Like `files`, with what a listing says of each."""

    @abstractmethod
    def can_link(self, source: Store) -> bool:
        """Whether `link` is worth trying: both are on one file system, or in one bucket."""

    @abstractmethod
    def link(self, source: Store, links: Iterable[Link], *, synced: bool = False) -> list[bool]:
        """Durably give objects a key here too, by hard links or server-side copies.

        No bytes pass through this process. It says of each whether the store would do it.
        With `synced`, the objects are known to be durable already.
        """

    @abstractmethod
    def entries(self) -> tuple[list[str], list[str]]:
        """The names of the folders, and of the files, directly in this store."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Durably delete whichever of these exist."""

    def put(self, key: str, data: bytes) -> None:
        with self.batch() as write:
            write(key, lambda: [data], len(data))

    def get(self, key: str, limit: int) -> bytes | None:
        """A whole object, or None if there is none."""
        try:
            with closing(self.open(key)) as blob:
                if (size := blob.size()) > limit:
                    raise CorruptCheckpointError(
                        f"{self.where(key)} has {size:,} bytes, over the limit of {limit:,}"
                    )
                return blob.tail(size) if size else b""
        except FileNotFoundError:
            return None

    def has(self, key: str) -> bool:
        try:
            with closing(self.open(key)) as blob:
                blob.size()
        except FileNotFoundError:
            return False
        return True

    def require_writable(self) -> None:
        """Refuse a store that is only ever read. It makes no request."""
        if not self.is_writable:
            raise self.read_only_error()

    def read_only_error(self) -> UnsupportedValueError:
        return UnsupportedValueError(
            f"{self.where()} is read-only; zshard writes and deletes only on local paths, "
            "s3://, gs:// and az://"
        )

    def name_files(self, names: Callable[[], Iterable[str]]) -> None:
        """Say how to find a checkpoint's files, for a store that cannot list them."""
        return

    def retrying(self, work: Callable[[], T]) -> T:
        """The result of `work`, which starts again after a passing fault of this store."""
        return work()

    def assume_reachable(self) -> None:
        """Another process has reached this store, so silence is an outage and not a mistake."""
        return

    def last_outage(self) -> float:
        """When this process last found the store down for long, by `time.monotonic`."""
        return -math.inf

    def without_secrets(self, error: BaseException) -> str:
        """The text of an error from a library that used this store."""
        return str(error)

    def where(self, key: str = "") -> str:
        """A location, quoted for a message."""
        return repr(f"{self.url}/{key}" if key else self.url)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.where()}>"


class Section:
    """A run of bytes in an object, read as an object of its own."""

    def __init__(self, blob: Blob, offset: int, size: int) -> None:
        self._blob, self._offset, self._size = blob, offset, size

    def size(self) -> int:
        return self._size

    def version(self) -> str:
        return self._blob.version()

    def tail(self, length: int) -> bytes:
        length = min(length, self._size)
        return read_bytes(self, self._size - length, length)

    def expect(self, ranges: Iterable[Range]) -> None:
        self._blob.expect((self._offset + start, length) for start, length in ranges)

    def read(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        if any(start + len(buffer) > self._size for start, buffer in ranges):
            raise EOFError
        self._blob.read([(self._offset + start, buffer) for start, buffer in ranges])

    def close(self) -> None:
        self._blob.close()


def read_bytes(blob: Blob, start: int, length: int) -> bytes:
    buffer = bytearray(length)
    if length:
        blob.read([(start, memoryview(buffer))])
    return bytes(buffer)


def folders_of(key: str) -> list[str]:
    """The keys of the folders that lead to an object, outermost first."""
    return list(accumulate(key.split("/")[:-1], "{}/{}".format))
