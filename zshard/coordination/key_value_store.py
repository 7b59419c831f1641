"""What ranks need from the store that they meet through. A `torch.distributed.Store` is one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from zshard.errors import RankTimeoutError


class KeyValueStore(Protocol):
    """Any call raises RuntimeError once the process that hosts the store is gone."""

    def set(self, key: str, value: bytes, /) -> None: ...

    def get(self, key: str, /) -> bytes: ...

    def multi_get(self, keys: list[str], /) -> list[bytes]: ...

    def add(self, key: str, amount: int, /) -> int:
        """Add to a counter that starts at 0, and return its new value."""

    def check(self, keys: list[str], /) -> bool:
        """Whether all of these keys exist."""

    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes:
        """Set a key only if it holds `expected`, where "" stands for no value."""

    def delete_key(self, key: str, /) -> bool: ...


class Prefixed:
    """The keys of a store that start with a prefix, as a store of their own."""

    def __init__(self, store: KeyValueStore, prefix: str) -> None:
        self._store, self._prefix = store, prefix

    def set(self, key: str, value: bytes, /) -> None:
        self._store.set(self._prefix + key, value)

    def get(self, key: str, /) -> bytes:
        return self._store.get(self._prefix + key)

    def multi_get(self, keys: list[str], /) -> list[bytes]:
        return self._store.multi_get([self._prefix + key for key in keys])

    def add(self, key: str, amount: int, /) -> int:
        return self._store.add(self._prefix + key, amount)

    def check(self, keys: list[str], /) -> bool:
        return self._store.check([self._prefix + key for key in keys])

    def compare_set(self, key: str, expected: str, desired: str, /) -> bytes:
        return self._store.compare_set(self._prefix + key, expected, desired)

    def delete_key(self, key: str, /) -> bool:
        return self._store.delete_key(self._prefix + key)


class StoreLost(RankTimeoutError):
    """The process that hosts the store is gone."""


@contextmanager
def in_contact() -> Iterator[None]:
    """Report the loss of the key-value store as the loss of a rank."""
    try:
        yield
    except RuntimeError as error:
        raise StoreLost(
            f"lost the process group's store, so the rank that hosts it has died: {error}"
        ) from error
