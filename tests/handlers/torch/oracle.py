"""Compares a load with torch's own strict `load_state_dict`."""

import copy

import torch
from safetensors.torch import save_file

import zshard
from tests.support import assert_same

FORMATS = ["zshard", "torch.save", "safetensors"]


def store(module, path, form):
    """Save a module or a state dict. Returns the state dict that torch would get back."""
    state_dict = module.state_dict() if isinstance(module, torch.nn.Module) else module
    if form == "zshard":
        zshard.save_sharded(path, module)
    elif form == "torch.save":
        torch.save(state_dict, path)
    else:
        state_dict = {name: value.contiguous().clone() for name, value in state_dict.items()}
        save_file(state_dict, path)
    return copy.deepcopy(state_dict)


def comparable(value):
    """A copy in which quantized tensors and packed sequences are plain tensors."""
    if isinstance(value, torch.Tensor):
        value = value.detach().clone()
        return (value.int_repr(), value.dequantize()) if value.is_quantized else value
    if isinstance(value, dict):
        return {name: comparable(member) for name, member in value.items()}
    return list(map(comparable, value)) if isinstance(value, tuple | list) else value


def snapshot(module):
    return comparable(module.state_dict())


def seeded(make, seed):
    torch.manual_seed(seed)
    return make()


def assert_loads_as_torch_does(saved, make, path, form, inputs=None):
    """Load into one new module with each of the two. Returns zshard's."""
    state_dict, ours, theirs = store(saved, path, form), seeded(make, 1), seeded(make, 1)
    theirs.load_state_dict(state_dict)
    assert zshard.load_sharded(path, ours) is ours
    assert_same(snapshot(ours), snapshot(theirs))
    if inputs is not None:
        found, expected = (seeded(lambda m=m: m(*copy.deepcopy(inputs)), 2) for m in (ours, theirs))
        assert_same(comparable(found), comparable(expected))
    return ours
