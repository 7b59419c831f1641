"""A stored value is another stage's only if its module is absent."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import zshard
from tests.handlers.torch.oracle import snapshot
from tests.models import Model
from tests.ranks import run_ranks
from tests.support import assert_same
from zshard import MismatchError


def with_positions(model, value):
    model.register_parameter("positions", value)
    return model


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: nn.MultiheadAttention(4, 2), "bias_k"),
        (lambda: nn.MultiheadAttention(4, 2), "adapter.weight"),
        (lambda: nn.Linear(2, 2), "adapter.weight"),
        (lambda: nn.Linear(2, 2, bias=False), "bias"),
        (lambda: nn.Sequential(nn.Linear(2, 2, bias=False)), "0.bias.absmax"),
        (lambda: with_positions(Model(), None), "positions"),
        (lambda: with_positions(Model(), nn.Parameter(torch.ones(1))), "positions.absmax"),
        (Model, "parametrizations.positions.original"),
        (lambda: parametrizations.orthogonal(nn.Linear(2, 2)), "parametrizations.bias.original"),
        (lambda: parametrizations.orthogonal(nn.Linear(2, 2)), "parametrizations.weight.1.gain"),
        (lambda: parametrizations.weight_norm(nn.Linear(2, 2)), "parametrizations.bias.original"),
    ],
)
def test_a_value_of_a_module_that_is_present_is_an_error(path, make, name):
    zshard.save_sharded(path, {**make().state_dict(), name: torch.ones(1)})
    with pytest.raises(MismatchError, match=f"'{name}' is stored, but the module lacks it"):
        zshard.load_sharded(path, make())


def test_a_placeholder_in_one_merged_stage_does_not_hide_the_layer_in_another(path):
    zshard.save_sharded(path, nn.Sequential(nn.Linear(2, 2)))
    stages = [nn.Sequential(nn.Linear(2, 2, bias=False)), nn.Sequential(nn.Identity())]
    with pytest.raises(MismatchError, match="'0.bias' is stored"):
        zshard.load_sharded(path, zshard.Merged(stages))


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_stored_buffer_is_loaded_even_if_the_module_would_not_save_it(path, is_hooked):
    def make(size):
        (layer := nn.Linear(2, 2)).register_buffer("table", torch.zeros(size), persistent=False)
        if is_hooked:
            layer.register_load_state_dict_pre_hook(lambda *_: None)
        return layer

    zshard.save_sharded(path, {**make(3).state_dict(), "table": torch.ones(3)})
    assert zshard.load_sharded(path, make(3)).table.tolist() == [1, 1, 1]
    with pytest.raises(MismatchError, match="'table' is stored"):
        zshard.load_sharded(path, make(4))


def load_stage(rank, path):
    def stage(seed):
        positions = None if rank else nn.Parameter(torch.full([2], float(seed)))
        return with_positions(Model(seed), positions).as_stage(rank)

    zshard.save_sharded(path, stage(0))
    assert_same(snapshot(zshard.load_sharded(path, stage(1))), snapshot(stage(0)))
    with pytest.raises(MismatchError, match="'positions' is stored"):
        zshard.load_sharded(path, with_positions(Model(), None))


def test_only_a_stage_may_set_a_tensor_of_the_root_to_none(path):
    run_ranks(2, load_stage, path)
