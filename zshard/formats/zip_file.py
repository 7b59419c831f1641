"""A stored object as a Python file, and the places of a zip file's members."""

from __future__ import annotations

import io
import struct
import zipfile
from typing import IO, Any

from zshard.storage.store import Blob

MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<26xHH")  # which ends with the lengths of two fields that follow it


class _BlobFile(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob, self._size, self._position = blob, blob.size(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(self._size - self._position, 0)]
        if view:
            self._blob.read([(self._position, view)])
        self._position += len(view)
        return len(view)


def as_file(blob: Blob) -> IO[bytes]:
    return io.BufferedReader(_BlobFile(blob), 4096)


def members(file: IO[bytes]) -> list[zipfile.ZipInfo]:
    try:
        return zipfile.ZipFile(file).infolist()
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(f"it is cut short, or is no zip file ({error})") from None


def first_name(file: IO[bytes]) -> bytes:
    """The name of the first member, which takes no read of the directory."""
    file.seek(0)
    header = file.read(_LOCAL_HEADER.size)
    return file.read(_LOCAL_HEADER.unpack(header.ljust(_LOCAL_HEADER.size))[0])


def offset_of(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Where a member's bytes start."""
    file.seek(member.header_offset)
    if not (header := file.read(_LOCAL_HEADER.size)).startswith(MAGIC):
        raise ValueError(f"its directory puts {member.filename!r} where there is no member")
    return member.header_offset + _LOCAL_HEADER.size + int(sum(_LOCAL_HEADER.unpack(header)))
