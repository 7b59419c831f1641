"""A module's own loading code does not change what is frozen, or what select= leaves out."""

import pytest
import torch
from torch import nn

import zshard
from tests.handlers.torch.oracle import comparable
from tests.models import Model, parallelise, whole
from tests.ranks import run_ranks
from tests.support import assert_same
from zshard import Trainable

WIDE = 160  # a square weight of this size is read only when it is used


def rescale(layer, _):
    layer.weight.data.mul_(2)


def to_bfloat16(_, entries, *__):
    entries.update({name: value.bfloat16() for name, value in entries.items()})


def loader(assign):
    def hook(layer, entries, prefix, *_):
        with torch.no_grad():
            assign(layer, entries[prefix + "weight"] + 1)

    return lambda layer: layer.register_load_state_dict_pre_hook(hook)


def as_kernel(convert):
    def on_save(_, entries, prefix, __):
        entries[prefix + "kernel"] = convert(entries.pop(prefix + "weight"))

    def on_load(_, entries, prefix, *__):
        entries[prefix + "weight"] = entries.pop(prefix + "kernel").t()

    def install(layer):
        layer._register_state_dict_hook(on_save)
        layer.register_load_state_dict_pre_hook(on_load)

    return install


CODE = {
    "only looks": loader(lambda *_: None),
    "casts as it saves": lambda layer: layer._register_state_dict_hook(to_bfloat16),
    "rescales afterwards": lambda layer: layer.register_load_state_dict_post_hook(rescale),
    "sets data": loader(lambda layer, value: setattr(layer.weight, "data", value)),
    "sets a slice": loader(lambda layer, value: layer.weight.__setitem__(slice(None), value)),
    "copies a row": loader(lambda layer, value: layer.weight[0].copy_(value[0])),
    "uses out=": loader(lambda layer, value: torch.neg(value, out=layer.weight.data)),
    "uses NumPy": loader(lambda layer, _: layer.weight.detach().numpy().fill(0)),
    "replaces it": loader(lambda layer, value: setattr(layer, "weight", nn.Parameter(value))),
    "transposes": as_kernel(torch.t),
    "transposes and casts": as_kernel(lambda weight: weight.t().half()),
}


def make(code):
    model = nn.Sequential(nn.Linear(WIDE, WIDE), nn.Linear(WIDE, WIDE))
    CODE[code](model[0])
    model[0].requires_grad_(False)
    return model


@pytest.fixture(params=[False, True], ids=["copying", "swapping"])
def _either_way_of_loading(request):
    torch.__future__.set_swap_module_params_on_conversion(request.param)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.usefixtures("_either_way_of_loading")
@pytest.mark.parametrize("how", ["trainable", "whole into trainable", "select"])
@pytest.mark.parametrize("code", CODE)
def test_what_is_not_to_be_loaded_stays_as_it_was(path, code, how):
    saved, model = make(code), make(code)
    zshard.save_sharded(path, Trainable(saved) if how == "trainable" else saved)
    weight, before = model[0].weight, comparable(list(model[0].parameters()))
    if how == "select":
        zshard.load_sharded(path, model, select="1.*")
    else:
        zshard.load_sharded(path, Trainable(model))
    assert model[0].weight is weight
    assert_same(comparable(list(model[0].parameters())), before)
    assert torch.equal(model[1].weight, saved[1].weight)


def test_a_renamed_view_of_a_frozen_parameter_is_not_saved(path):
    zshard.save_sharded(path, Trainable(make("transposes")))
    assert list(zshard.open(path)) == ["1.weight", "1.bias"]


def test_a_post_hook_may_renew_a_buffer_that_is_never_saved(path):
    zshard.save_sharded(path, saved := nn.Linear(2, 2))
    (layer := nn.Linear(2, 2)).register_buffer("cache", torch.zeros(2), persistent=False)
    layer.register_load_state_dict_post_hook(lambda m, _: setattr(m, "cache", m.bias.detach() * 2))
    zshard.load_sharded(path, layer, select="bias")
    assert torch.equal(layer.cache, saved.bias * 2)


def load_into_fsdp2(rank, path):
    model = Model(1)
    model.embed.requires_grad_(False).register_load_state_dict_post_hook(rescale)
    zshard.load_sharded(path, Trainable(model := parallelise(model, "fsdp2", rank, 2)))
    assert torch.equal(whole(model.embed.weight), Model(1).embed.weight)
    assert torch.equal(whole(model.head.weight), Model().head.weight)


def test_a_frozen_shard_stays_as_it_was(path):
    zshard.save_sharded(path, Model())
    run_ranks(2, load_into_fsdp2, path)
