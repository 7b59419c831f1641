"""Moving files to the disk, and out of the page cache."""

import os
from pathlib import Path

from zshard.storage.posix import sync_folder


def _each_open(paths):
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        yield fd
        os.close(fd)


def sync_all(path, rank=0, ranks=1):
    """fsync a file, or this rank's share of a folder and all that is in it."""
    for fd in _each_open(sorted([Path(path), *Path(path).rglob("*")])[rank::ranks]):
        os.fsync(fd)


def save_safetensors(tensors, folder, rank):
    """A durable file for each rank. It has no checksums, and no notion of shards."""
    from safetensors.torch import save_file  # torch would count in the jobs' peak memory

    os.makedirs(folder, exist_ok=True)
    save_file(tensors, file := f"{folder}/{rank}.safetensors")
    sync_all(file)
    sync_folder(folder)


def evict(folder):
    """Drop synced files from the page cache, which needs no privileges."""
    for fd in _each_open(filter(Path.is_file, Path(folder).rglob("*"))):
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder):
    """Bring files into the page cache."""
    buffer = bytearray(1 << 20)
    for fd in _each_open(filter(Path.is_file, Path(folder).rglob("*"))):
        while os.readv(fd, [buffer]):
            pass
