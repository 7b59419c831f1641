"""What ranks need from the store that they meet through. A `torch.distributed.Store` is one."""

from typing import Protocol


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
