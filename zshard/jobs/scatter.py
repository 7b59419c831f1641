"""scatter: each rank's tensors, loaded onto a Dask worker and its device."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from dask.utils import natural_sort_key

from zshard.browse.checkpoint import Source, contents_of
from zshard.engine.scheduler import check_client, wait_for_a_worker
from zshard.engine.views import ShardedTree
from zshard.errors import ShardingError, UnsupportedValueError
from zshard.formats.casts import CastRules
from zshard.formats.contents import trees_for_ranks
from zshard.formats.roles import Roles
from zshard.geometry.placement import Placement, parse_placement
from zshard.geometry.sharding import Sharding
from zshard.handlers.reads import check_framework, read_now
from zshard.storage.locate import StorageOptions
from zshard.tree.selection import Rename, Select, Selection

if TYPE_CHECKING:
    from distributed import Client, Future


def scatter(
    path: Source,
    sharding: Sharding,
    *,
    client: Client,
    placements: Sequence[str] | None = None,
    select: Select = None,
    rename: Rename = None,
    dtype: object = None,
    framework: str | None = None,
    storage_options: StorageOptions = None,
) -> list[Future[Any]]:
    """Start loading each rank's part on a cluster, and return one future for each rank.

    A future holds what `load_sharded(path, sharding=sharding, rank=rank)` returns. Its worker reads
    that from storage, so no tensor passes through the client. If the cluster has no workers, the
    call waits for the first.

    Args:
        path: The source, as for `load_sharded`.
        sharding: What each rank holds.
        client: The cluster.
        placements: For each rank, `"trainer0"` or `"trainer0/cuda:0"`, which name a worker, or
            `"rank:0/cuda:0"`, which counts workers in name order. By default, ranks go round the
            workers, on the CPU. On a cluster that had none, the scheduler places them.
        select: The stored names to load: one or more patterns, or a function of the name.
        rename: A function from stored names to new ones, or a dict of prefixes.
        dtype: The type to cast floating-point weights to, or a dict from patterns to types.
            Step counts, settings, and quantized weights with their scales stay as they are.
        framework: `"numpy"` or `"torch"`. By default, as saved, or NumPy on a worker with no torch.
        storage_options: Settings and credentials for a URL.
    """
    if client is None:
        raise UnsupportedValueError("scatter needs client=; for one process, use load_sharded")
    check_client(client)
    rules = CastRules(dtype)
    contents = contents_of(path, storage_options)
    stored = contents.view(Selection(select, rename))
    sharded = ShardedTree(stored, sharding)
    saved_ranks = None if sharding.world_size == contents.world_size else ()
    casts = rules.apply(Roles(contents.tree, stored, saved_ranks))
    _check_placements(placements, sharding.world_size)
    if is_growing := not _workers(client):
        wait_for_a_worker(client)
    places = _places(placements, sharding.world_size, workers := _workers(client), is_growing)
    loads = []
    for rank, tree in trees_for_ranks(sharded, range(len(places)), contents.world_size).items():
        device = None if places[rank].device == "cpu" else places[rank].device
        check_framework(framework, device)
        loads.append(partial(read_now, tree, framework=framework, device=device, casts=casts))
    name = f"zshard-scatter-{secrets.token_hex(8)}"
    return [
        client.submit(load, key=(name, rank), workers=[workers[worker]] if worker else None)
        for rank, (load, (worker, _)) in enumerate(zip(loads, places, strict=True))
    ]


def _workers(client: Client) -> dict[str, object]:
    """Tasks are pinned by name, which a restarted worker keeps, and which may be a number."""
    cluster = client.scheduler_info(n_workers=-1)["workers"].values()
    return {str(worker["name"]): worker["name"] for worker in cluster}


def _check_placements(placements: object, size: int) -> None:
    if placements is None:
        return
    if (
        not isinstance(placements, Sequence)
        or isinstance(placements, str)
        or len(placements) != size
    ):
        raise ShardingError(f"placements= takes a list with one entry for each of the {size} ranks")


def _places(
    placements: Sequence[str] | None, size: int, workers: Iterable[str], is_growing: bool
) -> list[Placement]:
    names = sorted(workers, key=natural_sort_key)
    if placements is None:
        # On a cluster that had none, more workers are to come, so the scheduler chooses.
        choices = [""] if is_growing else names
        return [Placement(choices[rank % len(choices)], None) for rank in range(size)]
    try:
        return [parse_placement(str(placement), names) for placement in placements]
    except ShardingError as error:
        if is_growing:
            error.add_note(
                "The cluster is still starting. For placements=, first call "
                "client.wait_for_workers(n), and on an adaptive cluster adapt(minimum=n)."
            )
        raise
