"""Saving and loading only what training changes."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import zshard
from tests.handlers.torch.oracle import seeded, snapshot
from tests.models import Model, parallelise, train, training_state
from tests.ranks import run_ranks
from tests.support import assert_same
from zshard import Merged, MismatchError, Trainable

TRAINED = ["count", "layers.0.up.weight", "layers.0.up.bias", "head.weight"]


def tuned(seed):
    """The frozen weights are the same for every seed."""
    model = Model().requires_grad_(False)
    torch.manual_seed(seed)
    model.register_buffer("count", torch.tensor(seed))
    for layer in (model.layers["0"].up, model.head):
        layer.requires_grad_().reset_parameters()
    return model


def test_only_trainable_parameters_and_buffers_are_stored_under_their_usual_names(path):
    zshard.save_sharded(path, Trainable(tuned(1)))
    assert list(zshard.open(path)) == TRAINED
    target = Trainable(torch.compile(model := tuned(2), backend="eager"))
    assert zshard.load_sharded(path, target) is target
    assert_same(snapshot(model), snapshot(tuned(1)))


def test_a_trainable_parameter_that_is_not_stored_is_an_error(path):
    zshard.save_sharded(path, Trainable(tuned(1)))
    (model := tuned(2)).embed.requires_grad_()
    for target in (Trainable(model), tuned(2)):
        with pytest.raises(MismatchError, match="'embed.weight' is not in"):
            zshard.load_sharded(path, target)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_whole_checkpoint_leaves_frozen_parameters_alone(path, is_hooked):
    (saved := Model(5)).register_buffer("count", torch.tensor(5))
    zshard.save_sharded(path, saved)
    model = tuned(1)
    if is_hooked:
        model.register_load_state_dict_pre_hook(
            lambda _, e, *__: e.update({"embed.weight": e["embed.weight"] * 2})
        )
    expected = snapshot(model) | {name: snapshot(saved)[name] for name in TRAINED}
    zshard.load_sharded(path, Trainable(model))
    assert_same(snapshot(model), expected)
    model.layers["1"].up.bias = None
    with pytest.raises(MismatchError, match="'layers.1.up.bias' is stored"):
        zshard.load_sharded(path, Trainable(model))


def test_an_old_name_does_not_reach_a_frozen_parameter(path):
    zshard.save_sharded(
        path, {"bias": torch.ones(2), "weight_g": torch.ones(2, 1), "weight_v": torch.ones(2, 2)}
    )
    layer = parametrizations.weight_norm(nn.Linear(2, 2))
    layer.parametrizations.requires_grad_(False)
    expected = snapshot(layer) | {"bias": torch.ones(2)}
    zshard.load_sharded(path, Trainable(layer))
    assert_same(snapshot(layer), expected)


@pytest.mark.parametrize(
    "wrap", [lambda parts: Merged(map(Trainable, parts)), lambda parts: Trainable(Merged(parts))]
)
def test_with_merged_stages(path, wrap):
    zshard.save_sharded(path, wrap([tuned(1).as_stage(n) for n in range(2)]))
    assert list(zshard.open(path)) == TRAINED
    zshard.load_sharded(path, wrap(stages := [tuned(2).as_stage(n) for n in range(2)]))
    assert_same(list(map(snapshot, stages)), [snapshot(tuned(1).as_stage(n)) for n in range(2)])


@pytest.mark.parametrize("value", [{}, torch.ones(1), torch.optim.SGD([torch.ones(1)])])
def test_it_takes_only_modules(value):
    with pytest.raises(zshard.UnsupportedValueError, match="Trainable takes a module"):
        Trainable(value)


def resume(rank, path, layout):
    first, second = (training_state(parallelise(tuned(n), layout, rank, 2)) for n in (1, 2))
    train(first, 2)
    zshard.save_sharded(path, {**first, "model": Trainable(first["model"])})
    expected = train(first, 2)
    loaded = zshard.load_sharded(path, {**second, "model": Trainable(second["model"])})
    assert train({**loaded, "model": second["model"]}, 2) == expected


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp1-orig"])
def test_a_parallel_run_resumes_with_its_optimizer(path, layout):
    run_ranks(2, resume, path, layout)
    tree = zshard.open(path).tree
    assert sorted(tree["model"]) == sorted(TRAINED)
    assert sorted(tree["optim"]["state"]) == sorted(TRAINED[1:])


def test_peft_resumes_with_its_trained_head(path):
    peft = pytest.importorskip("peft")

    def state(seed):
        config = peft.LoraConfig(r=2, target_modules=["up"], modules_to_save=["head"])
        base = Model()
        return training_state(seeded(lambda: peft.get_peft_model(base, config), seed))

    train(first := state(1), 3)
    zshard.save_sharded(path, {**first, "model": Trainable(first["model"])})
    names = list(zshard.open(path).tree["model"])
    assert len(names) == 5
    assert [name for name in names if "lora_" not in name] == [
        "base_model.model.head.modules_to_save.default.weight"
    ]
    expected, second = train(first, 2), state(2)
    loaded = zshard.load_sharded(path, {**second, "model": Trainable(second["model"])})
    assert train({**loaded, "model": second["model"]}, 2) == expected
