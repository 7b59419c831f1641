"""The raw-I/O floor: bare writes and reads of a tensor's own memory, plus CRC32C."""

import os

import torch

from zshard.format.chunk import crc32c
from zshard.storage.posix import start_writeback, sync_folder

_STEP = 1 << 20
_STRETCH = 4 << 20


def _pieces(tensor):
    memory = memoryview(tensor.view(torch.uint8).reshape(-1).numpy())
    return (memory[at : at + _STEP] for at in range(0, len(memory), _STEP))


def save(folder, rank, tensors):
    """One file for each rank, which is the cheapest way to be durable."""
    os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/{rank}", "wb", buffering=0) as file:
        for tensor in tensors.values():
            for piece in _pieces(tensor):
                crc32c(piece)
                file.write(piece)
                if whole := file.tell() // _STRETCH * _STRETCH:
                    start_writeback(file.fileno(), whole)
        os.fsync(file.fileno())
    sync_folder(folder)


def load(folder, rank, tensors):
    with open(f"{folder}/{rank}", "rb", buffering=0) as file:
        for tensor in tensors.values():
            for piece in _pieces(tensor):
                file.readinto(piece)
                crc32c(piece)


def load_columns(folder, rank, size, rows, columns):
    """Row shards hold no column in one piece, so this reads every file whole."""
    buffer = torch.empty(_STEP, dtype=torch.uint8)
    for source in range(size):
        with open(f"{folder}/{source}", "rb", buffering=0) as file:
            for shard, target in zip(rows.values(), columns.values(), strict=True):
                height = max(_STEP // shard[0].nbytes, 1)
                for at in range(0, len(shard), height):
                    like = shard[at : at + height]
                    (piece,) = _pieces(buffer[: like.nbytes])
                    file.readinto(piece)
                    crc32c(piece)
                    band = buffer[: like.nbytes].view(like.dtype).view(like.shape)
                    if shard.ndim == 2:
                        start = source * len(shard) + at
                        target[start : start + len(band)] = band.chunk(size, 1)[rank]
                    elif source == rank:
                        target[at : at + len(band)] = band
