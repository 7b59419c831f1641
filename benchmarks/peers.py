"""How each contender saves a rank's tensors durably, and loads them into memory that exists."""

import asyncio
import multiprocessing
import os
import resource
from collections.abc import Callable
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

import ml_dtypes
import tensorstore as ts
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import zarr
import zarr.api.asynchronous
from safetensors import safe_open
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from zarr.core.buffer.cpu import NDBuffer

import zshard
from benchmarks import floor
from benchmarks.files import save_safetensors, sync_all
from benchmarks.workloads import bits
from zshard.geometry.box import Box

_ZARR_CHUNK_BYTES = 1 << 20  # the least that zarr-python's guide advises
_ZARR_ARRAYS_AT_ONCE = 4
LAYOUTS = {"plain": "", "packed": ", packed"}  # and what each adds to a contender's name


class Peer(NamedTuple):
    save: Callable  # of a path and a workload
    load: Callable
    start_save: Callable | None = None  # returns a future


def _as_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return bits(tensor).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def _zarr_chunk(local):
    """Half of a shard's width, which suits both of the loads measured, and about 1 MiB."""
    if local.ndim == 1:
        return tuple(local.shape)
    rows, width = len(local), local.shape[1] // 2
    tall_enough = (n for n in range(1, rows + 1) if n * local[0].nbytes // 2 >= _ZARR_CHUNK_BYTES)
    return next((n for n in tall_enough if rows % n == 0), rows), width


def _tensorstore_spec(path, name):
    return {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}/{name}"}}


def _tensorstore_save(path, workload):
    """TensorStore syncs each file itself."""
    context = ts.Context()

    def create(name, local):
        chunks = {"chunk_shape": _zarr_chunk(local), "codecs": ["bytes", "crc32c"]}
        metadata = {
            "shape": list(workload.state[name].shape),
            "data_type": _as_numpy(local).dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": list(local.shape)}},
            "codecs": [{"name": "sharding_indexed", "configuration": chunks}],
        }
        spec = {**_tensorstore_spec(path, name), "metadata": metadata}
        first = dist.get_rank() == 0
        return ts.open(
            spec, context=context, create=first, open=not first, assume_metadata=not first
        )

    opening = {name: create(name, local) for name, local in workload.locals.items()}
    writes = [
        opening[name]
        .result()[workload.boxes[name].slices]
        .write(_as_numpy(local), can_reference_source_data_indefinitely=True)
        for name, local in workload.locals.items()
    ]
    for write in writes:
        write.result()


def _tensorstore_load(path, workload):
    context = ts.Context()
    opening = {
        name: ts.open(_tensorstore_spec(path, name), context=context, read=True)
        for name in workload.locals
    }
    reads = [
        ts.array(_as_numpy(local), copy=False, write=True).write(
            opening[name].result()[workload.boxes[name].slices].translate_to[0]
        )
        for name, local in workload.locals.items()
    ]
    for read in reads:
        read.result()


def _for_each_array(function, workload):
    async def run():
        turns = asyncio.Semaphore(_ZARR_ARRAYS_AT_ONCE)

        async def one(name):
            async with turns:
                await function(name, _as_numpy(workload.locals[name]), workload.boxes[name].slices)

        await asyncio.gather(*map(one, workload.locals))

    zshard.register_zarr_dtypes()
    asyncio.run(run())


def _zarr_save(path, workload):
    async def create(name, local, _):
        await zarr.api.asynchronous.create_array(
            f"{path}/{name}",
            shape=tuple(workload.state[name].shape),
            dtype=local.dtype,
            shards=local.shape,
            chunks=_zarr_chunk(local),
            compressors=zarr.codecs.Crc32cCodec(),
        )

    async def write(name, local, slices):
        array = await zarr.api.asynchronous.open_array(store=f"{path}/{name}", zarr_format=3)
        await array.with_config({"write_empty_chunks": True}).setitem(slices, local)

    if dist.get_rank() == 0:
        _for_each_array(create, workload)
    dist.barrier()
    _for_each_array(write, workload)
    dist.barrier()
    sync_all(path, dist.get_rank(), dist.get_world_size())


def _zarr_load(path, workload):
    async def read(name, local, slices):
        array = await zarr.api.asynchronous.open_array(
            store=f"{path}/{name}", mode="r", zarr_format=3
        )
        await array.get_orthogonal_selection(slices, out=NDBuffer(local))

    _for_each_array(read, workload)


def _safetensors_save(path, workload):
    save_safetensors(workload.locals, path, dist.get_rank())


def _safetensors_load(path, workload):
    for source in range(size := dist.get_world_size()):
        with safe_open(f"{path}/{source}.safetensors", "pt") as file:
            for name, local in workload.locals.items():
                whole, box = Box.whole(workload.state[name].shape), workload.boxes[name]
                held = whole.along(0, source * whole.size[0] // size, whole.size[0] // size)
                if (overlap := held.intersect(box)).volume:
                    part = file.get_tensor(name)[overlap.relative_to(held.offset).slices]
                    local[overlap.relative_to(box.offset).slices].copy_(part)


def _dcp_save(threads, path, workload):
    dcp.save(workload.state, storage_writer=dcp.FileSystemWriter(path, thread_count=threads))


def _dcp_load(path, workload):
    dcp.load(workload.state, checkpoint_id=path)


def _dcp_start_save(path, workload, **options):
    return dcp.async_save(workload.state, checkpoint_id=path, **options)


def _dcp(threads):
    return Peer(partial(_dcp_save, threads), _dcp_load, _dcp_start_save)


@contextmanager
def dcp_at_its_best():
    """It writes from another process, out of shared memory that is kept between saves."""
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # where the writer processes meet
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # one for each tensor
    staging = StagingOptions(
        use_pinned_memory=False,
        use_shared_memory=True,
        use_async_staging=False,
        use_non_blocking_copy=False,
    )
    with closing(DefaultStager(staging)) as stager:
        mode = {"async_checkpointer_type": AsyncCheckpointerType.PROCESS, "async_stager": stager}
        try:
            yield _dcp(1)._replace(start_save=partial(_dcp_start_save, **mode))
        finally:
            for writer in multiprocessing.active_children():
                writer.terminate()


def zshard_peer(version, layout="plain"):
    package = version.imported()
    return Peer(
        lambda path, workload: package.save_sharded(path, workload.state, layout=layout),
        lambda path, workload: package.load_sharded(path, workload.state),
        lambda path, workload: package.save_sharded_async(path, workload.state, layout=layout),
    )


def zshards(versions):
    """Each layout of each version, with the versions of one layout next to each other."""
    return {
        version.label + suffix: zshard_peer(version, layout)
        for layout, suffix in LAYOUTS.items()
        for version in versions
    }


PEERS = {
    "DCP": _dcp(1),
    "TensorStore": Peer(_tensorstore_save, _tensorstore_load),
    "zarr-python": Peer(_zarr_save, _zarr_load),
    "safetensors": Peer(_safetensors_save, _safetensors_load),
    "floor": Peer(floor.save, floor.load),
}
# Only the fastest of these and the one above is reported.
DCP_SETTINGS = {f"DCP, {threads} threads": _dcp(threads) for threads in (2, 4)}
