"""Copies to and from a device wait for all that they must, and each wait is needed."""

import itertools
import re
from pathlib import Path

import pytest
import torch

import zshard
from tests.handlers.torch.gpus import DEVICE_FILES, KINDS, gpu_of
from tests.support import assert_same
from zshard.handlers.torch.devices import SLOTS

VALUES = {f"w{number}": torch.arange(5.0) + number for number in range(2 * SLOTS)}


def still_being_computed(gpu):
    """Tensors that will hold `VALUES` once the caller's stream has caught up."""
    state = {name: gpu.put(value - 100) for name, value in VALUES.items()}
    for tensor in state.values():
        gpu.queue(tensor, lambda tensor: tensor.add_(100))
    return state


def a_save(gpu, path):
    zshard.save_sharded(path, still_being_computed(gpu))
    assert_same(zshard.load_sharded(path), VALUES)


def a_snapshot(gpu, path):
    future = zshard.save_sharded_async(path, state := still_being_computed(gpu))
    for tensor in state.values():
        gpu.read(tensor)
        tensor.zero_()
    future.result()
    assert_same(zshard.load_sharded(path), VALUES)


def a_load(gpu, path):
    zshard.save_sharded(path, {name: -value for name, value in VALUES.items()})
    state = zshard.load_sharded(path, still_being_computed(gpu))
    assert_same({name: -gpu.read(tensor) for name, tensor in state.items()}, VALUES)


USES = [a_save, a_snapshot, a_load]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("stream", ["default", "own"])
def test_copies_follow_the_callers_work_and_end_before_the_call_does(path, kind, use, stream):
    with gpu_of(kind) as gpu:
        default = gpu.cuda.current_stream(device := torch.device("cuda:0"))
        with gpu.cuda.stream(gpu.cuda.Stream(device) if stream == "own" else default):
            use(gpu, path)


def test_removing_any_one_wait_gives_wrong_values(tmp_path):
    paths, reached = (tmp_path / str(number) for number in itertools.count()), set()
    for use in USES:
        with gpu_of("fake") as gpu:
            use(gpu, next(paths))
        reached |= gpu.waits
    for wait in reached:
        with pytest.raises(AssertionError, match="the tree/w"):
            for use in USES:
                with gpu_of("fake", ignored_wait=wait) as gpu:
                    use(gpu, next(paths))
    in_the_source = {
        (file, number)
        for file in DEVICE_FILES
        for number, line in enumerate(Path(file).read_text().splitlines(), 1)
        if re.search(r"\.(synchronize|wait\w*|_follow_caller)\(", line)
    }
    assert in_the_source
    assert in_the_source <= {line for wait in reached for line in wait}


VIEWS = {
    "plain": lambda z: z,
    "conjugated": lambda z: z.conj(),
    "conjugated and transposed": lambda z: z.mH,
    "negated": lambda z: z.conj().imag,
    "a scalar": lambda z: z[0, 1].conj(),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_a_lazy_tensor_is_resolved_on_its_device(path, kind, view, background):
    z = torch.randn(5, 3, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    expected = VIEWS[view](z).resolve_conj().resolve_neg()
    with gpu_of(kind) as gpu:
        source, target = (VIEWS[view](gpu.put(each)) for each in (z, torch.zeros_like(z)))
        if background:
            zshard.save_sharded_async(path, {"w": source}).result()
        else:
            zshard.save_sharded(path, {"w": source})
        assert_same(zshard.load_sharded(path, framework="numpy")["w"], expected.numpy())
        zshard.load_sharded(path, {"w": target})
        assert torch.equal(gpu.read(target), expected)
