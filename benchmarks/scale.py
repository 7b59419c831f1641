"""1,000 tensors on 1,024 simulated ranks.

Rank 0, which plans for all and so is the slowest, runs for real on torch's fake process group. What
the other ranks would send it is made beforehand, off the clock.
"""

import dataclasses
import pickle
import random
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import zshard
from benchmarks.measure import Result, medians, seconds, speeds
from tests.ranks import context
from zshard.coordination.calls import Call
from zshard.coordination.epoch import Turn
from zshard.coordination.store_coordinator import StoreCoordinator
from zshard.engine.scheduler import ignore
from zshard.formats.native.output import Output
from zshard.saving.capture import capture
from zshard.saving.global_plan import global_plan
from zshard.saving.local_plan import LocalPlanner
from zshard.saving.messages import Fingerprints, GlobalPlan
from zshard.saving.protocol import agree
from zshard.saving.rank_writer import RankWriter
from zshard.spec.builder import ManifestBuilder, encode_attrs
from zshard.storage.locate import locate
from zshard.tree.selection import Selection

RANKS, TENSORS = 1024, 1000
MEMBERS = list(range(RANKS))


def _generators(rank):
    states = torch.Generator().manual_seed(rank), np.random.RandomState(rank), random.Random(rank)
    return dict(zip(("torch", "numpy", "python"), map(zshard.PerRank, states), strict=True))


def _coordinator(store, rank):
    return StoreCoordinator(store, MEMBERS, rank, 600, Call(), Turn("epoch", 1))


def _plan_with_zshard(state, path):
    """Returns what a save needs in order to start writing, and the time that it took."""
    store, planned = dist.HashStore(), {}
    # On one mesh, every rank sends the same local plan.
    local_plan = LocalPlanner(capture(state, Selection(), RANKS), MEMBERS).plan([])
    for coordinator in (_coordinator(store, rank) for rank in MEMBERS[1:]):
        coordinator.gather(local_plan)
        coordinator.gather(Fingerprints([]))

    def plan():
        coordinator = _coordinator(store, 0)
        tree = capture(state, Selection(), RANKS)
        local = LocalPlanner(tree, MEMBERS)
        manifest = ManifestBuilder(
            world_size=RANKS, packed=True, compression=None, attrs=encode_attrs(None)
        )
        assignments = agree(coordinator, local, []).plan(manifest)
        output = Output(locate(path), manifest, overwrite=False, on_cluster=False)
        plan = coordinator.broadcast(GlobalPlan, global_plan(output, assignments))
        RankWriter(plan, local.find, 0, 0)
        planned.update(output=output, plan=plan, local=local, tree=tree)

    return planned, seconds(plan)


def _write_as_every_rank(output, plan, local, tree):
    packs = []
    for rank in MEMBERS:
        for shards in tree["model"].values():
            (piece,) = shards.pieces
            shards.pieces = [piece._replace(box=piece.box.along(0, rank, 1))]
        own = LocalPlanner(capture({"rng": _generators(rank)}, Selection(), RANKS), MEMBERS)
        writer = RankWriter(
            plan, lambda node, own=own: own.find(node) or local.find(node), rank, rank
        )
        packs += writer.write(output.destination, ignore).packs
    output.commit(packs)


def _plan_with_dcp(state, folder):
    def local_plan():
        planner = dcp.DefaultSavePlanner()
        planner.set_up_planner(state, is_coordinator=True)
        return planner, planner.create_local_plan()

    def moved(item, rank):
        data, at = item.tensor_data, torch.Size([rank, 0])
        chunk = TensorWriteData(
            ChunkStorageMetadata(at, data.chunk.sizes), data.properties, data.size
        )
        return WriteItem(MetadataIndex(item.index.fqn, at), item.type, tensor_data=chunk)

    first, planned = local_plan()[1], []
    others = [
        dataclasses.replace(first, items=[moved(item, rank) for item in first.items])
        for rank in MEMBERS[1:]
    ]

    def plan():
        planner, mine = local_plan()
        planned.extend(planner.create_global_plan([mine, *others]))

    elapsed = seconds(plan)
    plans, metadata = planned
    metadata.storage_data = {
        item.index: _StorageInfo(file, 2000 * number, 2000)
        for rank, each in enumerate(plans)
        for file in [f"__{rank}_0.distcp"]
        for number, item in enumerate(each.items)
    }
    Path(folder).mkdir()
    Path(folder, ".metadata").write_bytes(pickle.dumps(metadata))
    return elapsed


def _plan_load_with_dcp(state, folder):
    planner = dcp.DefaultLoadPlanner()
    planner.set_up_planner(state, dcp.FileSystemReader(folder).read_metadata())
    assert len(planner.create_local_plan().items) == TENSORS


def _as_rank(rank, function, *args):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    model = {
        f"layers.{n // 10}.part{n % 10}.weight": DTensor.from_local(
            torch.full((1, 16 + n % 10), float(n)), mesh, [Shard(0)]
        )
        for n in range(TENSORS)
    }
    return function({"model": model}, *args)


def _save(state, folder):
    planned, ours = _plan_with_zshard({**state, "rng": _generators(0)}, f"{folder}/zshard")
    _write_as_every_rank(**planned)
    return {"zshard": ours, "DCP": _plan_with_dcp(state, f"{folder}/dcp")}


def _load(state, folder):
    for tensor in state["model"].values():
        tensor.to_local().zero_()
    rng = _generators(0)
    ours = seconds(lambda: zshard.load_sharded(f"{folder}/zshard", {**state, "rng": rng}))
    assert [tensor.to_local()[0, -1] for tensor in state["model"].values()] == list(range(TENSORS))
    assert rng["python"].value.random() == random.Random(dist.get_rank()).random()
    return {"zshard": ours, "DCP": seconds(lambda: _plan_load_with_dcp(state, f"{folder}/dcp"))}


def run(folder):
    for what, rank, function, target in (
        ("1,024 ranks: planning a save", 0, _save, 20),
        ("1,024 ranks: opening and planning a load (zshard also reads)", 700, _load, 30),
    ):
        with context.Pool(1) as pool:
            once = pool.apply(_as_rank, (rank, function, folder))
        yield medians(what, times := {name: [elapsed] for name, elapsed in once.items()})
        yield from speeds(what, times, {"DCP": target})
    ours, theirs = (
        Path(folder, file).stat().st_size / 1e6 for file in ("zshard/zarr.json", "dcp/.metadata")
    )
    yield Result(
        "1,024 ranks: manifest", f"{ours:.3f} MB, DCP's {theirs:.0f} MB", "under 1 MB", ours < 1
    )
    objects = sum(path.is_file() for path in Path(folder, "zshard").rglob("*"))
    yield Result(
        "1,024 ranks: objects, packed", f"{objects:,}", "at most 4 a rank", objects <= 4 * RANKS
    )
