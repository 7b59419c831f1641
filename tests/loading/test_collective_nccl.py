"""Collective loads through device buffers. Without GPUs, the same code runs over gloo."""

import pytest
import torch
import torch.distributed as dist

import zshard
from tests.handlers.torch.gpus import KINDS, gpu_of
from tests.loading.test_collective import load, weights, zeros
from tests.ranks import run_ranks
from tests.support import assert_same
from zshard.handlers.torch import links
from zshard.loading import schedule

GPUS = torch.cuda.device_count() if dist.is_nccl_available() else 0
nccl = [pytest.mark.gpu, pytest.mark.skipif(GPUS < 2, reason="needs NCCL and two CUDA GPUs")]


def _through_device_buffers(rank, path, backend):
    schedule.BATCH_BYTES = 600 << 10
    if backend == "gloo":
        device = torch.device("cpu")
        links.link_for = lambda group, seconds: links.DeviceLink(dist.group.WORLD, seconds, device)
    else:
        torch.cuda.set_device(device := torch.device("cuda", rank))
    assert isinstance(links.link_for(None, 1), links.DeviceLink) == (":" not in backend)
    state = weights()

    # The group's first operation, in which one rank has nothing to send or receive.
    own = {} if rank == 2 else {name: tensor.to(device) for name, tensor in zeros(state).items()}
    assert_same(load(path, own), {name: state[name] for name in own})

    loaded = load(path, device=device if rank else "cpu")
    assert_same(loaded, state)
    assert loaded["w0"].device == (device if rank else torch.device("cpu"))

    narrow = torch.zeros(256, 256, dtype=torch.int8 if rank == 1 else torch.int64, device=device)
    with pytest.raises(zshard.MismatchError, match="does not fit int8"):
        load(path, zeros(state) | {"w1": narrow})

    dist.all_reduce(total := torch.ones(1, device=device))
    assert total.item() == dist.get_world_size()
    assert_same(load(path, device=device), state)


@pytest.mark.parametrize(
    "backend",
    ["gloo", pytest.param("nccl", marks=nccl), pytest.param("cpu:gloo,cuda:nccl", marks=nccl)],
)
def test_loads_succeed_and_fail_together_through_device_buffers(path, backend):
    zshard.save_sharded(path, weights())
    size = 3 if backend == "gloo" else min(GPUS, 3)
    run_ranks(size, _through_device_buffers, path, backend, backend=backend)


def _after_the_callers_work(rank, path, kind):
    schedule.BATCH_BYTES = 1 << 10
    state = weights(count=20, shape=(16, 16))  # more than the ring holds
    with gpu_of(kind) as gpu:
        target = {name: gpu.put(tensor) for name, tensor in zeros(state).items()}
        for tensor in target.values():
            gpu.queue(tensor, torch.Tensor.zero_)
        load(path, target)
        assert_same({name: gpu.read(tensor) for name, tensor in target.items()}, state)


@pytest.mark.parametrize("kind", KINDS)
def test_shared_bytes_reach_a_device_after_the_callers_work(path, kind):
    zshard.save_sharded(path, weights(count=20, shape=(16, 16)))
    run_ranks(2, _after_the_callers_work, path, kind)
