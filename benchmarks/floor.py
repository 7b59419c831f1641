"""The raw-I/O floor: bare writes and reads of a tensor's own memory, plus CRC32C."""

import os

import torch
import torch.distributed as dist

from benchmarks.workloads import memory_of
from zshard.spec.chunk import crc32c
from zshard.storage.posix import start_writeback, sync_folder

_STEP = 1 << 20
_STRETCH = 4 << 20


def _pieces(tensor):
    memory = memory_of(tensor)
    return (memory[at : at + _STEP] for at in range(0, len(memory), _STEP))


def save(folder, workload):
    """One file for each rank, which is the cheapest way to be durable."""
    os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/{dist.get_rank()}", "wb", buffering=0) as file:
        sent = 0
        for tensor in workload.locals.values():
            for piece in _pieces(tensor):
                crc32c(piece)
                file.write(piece)
                if (whole := file.tell() // _STRETCH * _STRETCH) > sent:
                    start_writeback(file.fileno(), sent := whole)
        os.fsync(file.fileno())
    sync_folder(folder)


def load(folder, workload):
    if workload.dim:
        _load_columns(folder, workload)
        return
    with open(f"{folder}/{dist.get_rank()}", "rb", buffering=0) as file:
        for tensor in workload.locals.values():
            for piece in _pieces(tensor):
                file.readinto(piece)
                crc32c(piece)


def _load_columns(folder, workload):
    """Row shards hold no column in one piece, so this reads every file whole."""
    buffer = torch.empty(_STEP, dtype=torch.uint8)
    for source in range(size := dist.get_world_size()):
        with open(f"{folder}/{source}", "rb", buffering=0) as file:
            for name, target in workload.locals.items():
                length, *row = workload.state[name].shape
                rows, box = length // size, workload.boxes[name]
                height = _STEP // (row_bytes := torch.Size(row).numel() * target.itemsize)
                for at in range(0, rows, height):
                    band = buffer[: min(height, rows - at) * row_bytes]
                    file.readinto(piece := memory_of(band))
                    crc32c(piece)
                    band = band.view(target.dtype).view(-1, *row)
                    if row:
                        target[source * rows + at :][: len(band)] = band[:, box.slices[1]]
                    elif source * rows == box.offset[0]:
                        target[at : at + len(band)] = band
