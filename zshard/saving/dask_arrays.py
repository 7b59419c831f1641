"""Writing Dask arrays: each block becomes a chunk, in the task that follows its own."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from dask.base import optimize

from zshard.engine.buffers import HostBuffer
from zshard.engine.dask_source import checked_block, is_on_cluster, on_grid
from zshard.engine.scheduler import Advance, Work, run
from zshard.errors import UnsupportedValueError
from zshard.formats.native.writer import ChunkWrite, Destination, Packed
from zshard.geometry.box import Shape
from zshard.handlers.shards import BufferPiece
from zshard.spec import keys
from zshard.spec.manifest import ArrayEntry

if TYPE_CHECKING:
    import dask.array
    from distributed import Client


def write_dask_arrays(
    arrays: list[tuple[ArrayEntry, dask.array.Array]],
    destination: Destination,
    advance: Advance,
    client: Client | None,
) -> list[list[Packed]]:
    gridded = [on_grid(array, entry.spec.grid) for entry, array in arrays]
    if client is None and is_on_cluster(gridded):
        raise UnsupportedValueError("a Dask array was persisted on a cluster; pass client=")
    destination = destination._replace(may_repeat=client is not None)
    # Optimised together, so that work which several arrays share is done once.
    optimized = optimize(*gridded)
    graphs = {id(graph): graph for graph in (array.__dask_graph__() for array in optimized)}
    inputs = {key: task for graph in graphs.values() for key, task in graph.items()}
    jobs = [
        Work(
            partial(_write_block, destination, entry, position),
            entry.spec.grid.box(position).volume * entry.spec.dtype.itemsize,
            ((array.name, *position),),
        )
        for (entry, _), array in zip(arrays, optimized, strict=True)
        for position in entry.spec.grid.positions()
    ]
    threads = destination.store.write_threads
    return run("write", jobs, threads=threads, client=client, advance=advance, inputs=inputs)


def _write_block(
    destination: Destination, entry: ArrayEntry, position: Shape, advance: Advance, block: object
) -> list[Packed]:
    box, dtype = entry.spec.grid.box(position), entry.spec.dtype
    data = checked_block(keys.display_name(entry.folder), block, box.size, dtype)
    source = BufferPiece(box, HostBuffer(data, dtype), (0,) * data.ndim).source
    return destination.write([ChunkWrite(entry, position, source)], advance)
