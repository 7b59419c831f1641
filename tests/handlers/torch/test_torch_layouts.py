"""Layouts that torch's own offset helpers, or other libraries, get wrong."""

import pytest
import torch
from torch import nn
from torch.distributed._shard import shard_module, sharded_tensor
from torch.distributed._shard.sharded_optim import (
    ShardedOptimizer,
    named_params_with_sharded_tensor,
)
from torch.distributed._shard.sharding_plan import ShardingPlan
from torch.distributed._shard.sharding_spec import (
    ChunkShardingSpec,
    EnumerableShardingSpec,
    ShardMetadata,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import zshard
from tests.ranks import run_ranks
from tests.support import assert_same
from tests.torch_versions import needs_torch, uneven_fsdp2_over_tp


def numbered(rows):
    layer = nn.Linear(2, rows, bias=False)
    layer.weight.data = torch.arange(2.0 * rows).view(rows, 2)
    return layer


def fsdp_over_tp(rank, path, dp, sizes):
    mesh = init_device_mesh("cpu", (dp, 2), mesh_dim_names=("dp", "tp"))
    model = nn.ModuleDict({str(rows): numbered(rows) for rows in sizes})
    for layer in model.values():
        fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
    before = [p.to_local().clone() for p in model.parameters()]
    zshard.save_sharded(path, model)
    for parameter in model.parameters():
        parameter.to_local().detach().zero_()
    zshard.load_sharded(path, model)
    assert_same([p.to_local() for p in model.parameters()], before)
    rules = zshard.Sharding({"dp": dp, "tp": 2}, {"*": [("tp", "dp")]})
    for local, expected in zip(
        zshard.load_sharded(path, sharding=rules).values(), before, strict=True
    ):
        assert local.tolist() == expected.tolist()


def test_even_fsdp2_over_tensor_parallelism(path):
    run_ranks(4, fsdp_over_tp, path, 2, [8])
    assert_same(zshard.load_sharded(path), {"8.weight": numbered(8).weight})


@uneven_fsdp2_over_tp
@pytest.mark.parametrize(("dp", "sizes"), [(4, [50_257]), (3, [7, 13])])
def test_uneven_fsdp2_over_tensor_parallelism(path, dp, sizes):
    run_ranks(2 * dp, fsdp_over_tp, path, dp, sizes)
    assert_same(
        zshard.load_sharded(path), {f"{rows}.weight": numbered(rows).weight for rows in sizes}
    )


def strided_with_its_order(rank, path):
    from torch.distributed.tensor._dtensor_spec import ShardOrderEntry

    mesh, placements = init_device_mesh("cpu", (2, 2)), [_StridedShard(0, split_factor=2), Shard(0)]
    w = DTensor.from_local(torch.zeros(2), mesh, placements, shape=(8,), stride=(1,))
    w._spec.shard_order = (ShardOrderEntry(0, (1, 0)),)  # as torch 2.10 does
    zshard.load_sharded(path, {"w": w})
    return w.to_local().tolist()


@needs_torch("2.10", "an order of shards")
def test_an_order_that_repeats_a_strided_shard_applies_once(path):
    zshard.save_sharded(path, {"w": torch.arange(8.0)})
    assert run_ranks(4, strided_with_its_order, path) == [[0, 1], [4, 5], [2, 3], [6, 7]]


def strided(rank, path):
    placements = [_StridedShard(0, split_factor=2)]
    w = DTensor.from_local(
        torch.zeros(4), init_device_mesh("cpu", (2,)), placements, shape=(8,), stride=(1,)
    )
    zshard.load_sharded(path, {"w": w})
    zshard.save_sharded(f"{path}-again", {"w": w})
    twice = DTensor.from_local(
        torch.zeros(4), init_device_mesh("cpu", (2, 1)), placements * 2, shape=(8,), stride=(1,)
    )
    with pytest.raises(zshard.ShardingError, match="two strided shards.*zshard.Sharded"):
        zshard.load_sharded(path, {"w": twice})
    wrong = DTensor.from_local(torch.zeros(3), w.device_mesh, [Shard(0)], shape=(8,), stride=(1,))
    with pytest.raises(zshard.ShardingError, match=r"should have local shape \(4,\)"):
        zshard.load_sharded(path, {"w": wrong})
    return w.to_local().tolist()


def test_a_strided_shard_is_several_boxes(path):
    zshard.save_sharded(path, {"w": torch.arange(8.0)})
    assert run_ranks(2, strided, path) == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert zshard.diff(path, f"{path}-again").equal


def on(ranks):
    return [f"rank:{rank}/cpu" for rank in ranks]


def locals_of(tensor, whole):
    """Each local tensor, and the part of `whole` that it stands for."""
    for shard in tensor.local_shards():
        (top, left), (height, width) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
        part = whole[top : top + height, left : left + width]
        nested = isinstance(shard.tensor, sharded_tensor.ShardedTensor)
        yield from locals_of(shard.tensor, part) if nested else [(shard.tensor, part)]


WHOLES = {"rows": (5, 3), "pinwheel": (3, 3), "nested": (4, 6)}


def wholes():
    return {name: torch.arange(float(h * w)).view(h, w) for name, (h, w) in WHOLES.items()}


def sharded_tensors(rank, path):
    boxes = [
        ([0, 0], [1, 2]),
        ([0, 2], [2, 1]),
        ([2, 1], [1, 2]),
        ([1, 0], [2, 1]),
        ([1, 1], [1, 1]),
    ]
    pinwheel = [
        ShardMetadata(*box, where) for box, where in zip(boxes, on([0, 1, 2, 3, 0]), strict=True)
    ]
    pairs = [torch.distributed.new_group(pair) for pair in ([0, 1], [2, 3])]
    inner = sharded_tensor.zeros(
        ChunkShardingSpec(1, on([rank & 2, rank | 1])), 2, 6, process_group=pairs[rank // 2]
    )
    nested = sharded_tensor.zeros(ChunkShardingSpec(0, on(range(4))), 4, 6)
    nested._local_shards = [
        sharded_tensor.Shard(inner, ShardMetadata([rank & 2, 0], [2, 6], on([rank])[0]))
    ]
    state = {
        "rows": sharded_tensor.zeros(ChunkShardingSpec(0, on(range(4))), 5, 3),
        "pinwheel": sharded_tensor.zeros(EnumerableShardingSpec(pinwheel), 3, 3),
        "nested": nested,
    }
    parts = [pair for name, whole in wholes().items() for pair in locals_of(state[name], whole)]
    for local, part in parts:
        local.copy_(part)
    zshard.save_sharded(path, state)
    for local, _ in parts:
        local.zero_()
    zshard.load_sharded(path, state)
    assert all(torch.equal(local, part) for local, part in parts)


def test_sharded_tensors(path):
    run_ranks(4, sharded_tensors, path)
    assert_same(zshard.load_sharded(path), wholes())


def planned(dim, ranks):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5))
    if ranks:
        shard_module(model, ShardingPlan({"0.weight": ChunkShardingSpec(dim, on(ranks))}))
    named = dict(named_params_with_sharded_tensor(model))
    return {"model": model, "optim": ShardedOptimizer(named, torch.optim.Adam, lr=0.1)}


def step(state):
    for tensor in state["optim"].param_groups[0]["params"]:
        tensor.grad = tensor.detach() * 3
    state["optim"].step()


def step_and_save(rank, source, path, dim, ranks):
    state = planned(dim, ranks)
    if source:
        zshard.load_sharded(source, state)
    step(state)
    zshard.save_sharded(path, state)


def test_a_sharding_plan_with_a_sharded_optimizer(tmp_path):
    run_ranks(2, step_and_save, None, tmp_path / "1", 0, [0, 1])
    run_ranks(3, step_and_save, tmp_path / "1", tmp_path / "2", 1, [2, 0, 1])
    reference = planned(0, None)
    step(reference)
    step(reference)
    tree, weight = zshard.load_sharded(tmp_path / "2"), reference["model"][0].weight
    torch.testing.assert_close(tree["model"]["0.weight"], weight)
    torch.testing.assert_close(tree["optim"]["state"]["0.weight"], reference["optim"].state[weight])
