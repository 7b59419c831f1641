"""Models whose weights Accelerate keeps aside."""

import pytest
import torch
from torch import nn

import zshard
from tests.handlers.torch.oracle import seeded, snapshot
from tests.support import assert_same

accelerate = pytest.importorskip("accelerate")
CPU, X = torch.device("cpu"), torch.ones(2, 4)


def net(seed):
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)), seed)
    model(torch.randn(3, 4))
    return model.eval()


IN_MEMORY = {
    "cpu": lambda model, _: accelerate.cpu_offload(model, CPU),
    "buffers too": lambda model, _: accelerate.cpu_offload(model, CPU, offload_buffers=True),
    "preloaded": lambda model, _: accelerate.cpu_offload(
        model, CPU, preload_module_classes=["Sequential"]
    ),
}
ON_DISK = {
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, CPU),
    "dispatched": lambda model, folder: accelerate.dispatch_model(
        model, {"0": "cpu", "1": "cpu", "2": "disk"}, offload_dir=folder
    ),
}


@pytest.mark.parametrize("how", IN_MEMORY | ON_DISK)
def test_a_save_has_the_real_weights(tmp_path, path, how):
    zshard.save_sharded(path, (IN_MEMORY | ON_DISK)[how](net(0), tmp_path / "aside"))
    assert_same(zshard.load_sharded(path), snapshot(net(0)))


@pytest.mark.parametrize("how", IN_MEMORY)
def test_every_forward_uses_the_loaded_weights(path, how):
    zshard.save_sharded(path, net(0))
    model = zshard.load_sharded(path, IN_MEMORY[how](net(1), None))
    assert_same([model(X), model(X)], [net(0)(X)] * 2)


@pytest.mark.parametrize("how", [*ON_DISK, "hooked"])
def test_weights_that_cannot_be_reached_are_refused(tmp_path, path, how):
    zshard.save_sharded(path, net(0))
    model = ON_DISK.get(how, IN_MEMORY["cpu"])(net(1), tmp_path / "aside")
    if how == "hooked":
        model.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(zshard.MismatchError, match="'2.weight' is offloaded.*Load the model first"):
        zshard.load_sharded(path, model)
    assert_same(model(X), net(1)(X))
