"""Decompressing a zstd stream whose size is not known, but has a limit."""

from __future__ import annotations

from collections.abc import Iterator

_MAGIC = b"\x28\xb5\x2f\xfd"
_BLOCK_BYTES = 128 << 10  # the most that one block can expand to
_RUN, _COMPRESSED = 1, 2  # kinds of block


def decompress(data: bytes, limit: int) -> bytes:
    """Raises ValueError, before it takes any memory, if the result could exceed `limit` bytes."""
    from numcodecs import zstd  # slow to import

    frames = list(_frames(memoryview(data)))
    if sum(most for _, most in frames) > limit:
        raise ValueError("a compressed item expands to far more than it should hold")
    try:
        return b"".join(zstd.decompress(frame) for frame, most in frames if most)
    except RuntimeError as error:
        raise ValueError(f"a compressed item does not decompress ({error})") from None


def _frames(data: memoryview) -> Iterator[tuple[memoryview, int]]:
    """Each frame and the most that it can expand to, from the headers that RFC 8878 defines."""
    at = 0
    while (start := at) < len(data):
        if data[at : at + 4] != _MAGIC:
            raise ValueError("a compressed item is not zstd")
        flags = data[at + 4]
        is_single_segment = flags >> 5 & 1
        at += 6 - is_single_segment + (0, 1, 2, 4)[flags & 3]
        size_bytes = (is_single_segment, 2, 4, 8)[flags >> 6]
        stated = int.from_bytes(data[at : at + size_bytes], "little")
        at, most, is_last = at + size_bytes, 0, 0
        while not is_last:
            header = int.from_bytes(data[at : at + 3], "little")
            is_last, kind, size = header & 1, header >> 1 & 3, header >> 3
            most += _BLOCK_BYTES if kind == _COMPRESSED else size
            at += 3 + (1 if kind == _RUN else size)
            if at > len(data):
                raise ValueError("a compressed item is cut short")
        at += flags & 4  # a checksum
        yield data[start:at], max(most, stated)
