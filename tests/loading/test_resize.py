"""resize=: the common corner is loaded, the rest is kept, and moments get zeros."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import zshard
from tests.ranks import run_ranks
from tests.support import assert_same, in_shards, noise
from zshard import MismatchError, UnsupportedValueError


class Language(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.embed, self.body = nn.Embedding(words, 4), nn.Linear(4, 4)
        self.head = nn.Linear(4, words, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))


def training(words, kind=torch.optim.AdamW, steps=0, wrap=lambda model: model):
    torch.manual_seed(words)
    model = wrap(Language(words))
    state = {"optim": kind(model.parameters()), "model": model}
    for _ in range(steps):
        model(torch.arange(5)).square().sum().backward()
        state["optim"].step()
    return state


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def assert_resizes(path, old, new, **options):
    before = whole(new["model"].embed.weight)
    zshard.load_sharded(path, new, **options)
    first, second = (state["model"].embed.weight for state in (old, new))
    common = min(len(first), len(second))
    assert_same(whole(second), torch.cat([first[:common], before[common:]]))
    assert_same(whole(new["model"].body.weight), whole(old["model"].body.weight))
    assert new["optim"].state[second].keys() == old["optim"].state[first].keys()
    for field, saved in old["optim"].state[first].items():
        if saved.shape[:1] == first.shape[:1]:
            saved = torch.cat(
                [saved[:common], saved.new_zeros(len(second) - common, saved.shape[1])]
            )
        assert_same(whole(new["optim"].state[second][field]), saved)
    new["model"](torch.arange(5)).sum().backward()
    new["optim"].step()


class Trace(torch.optim.Optimizer):
    """It keeps a field whose name zshard does not know."""

    def __init__(self, parameters, make=torch.clone):
        super().__init__(parameters, {})
        self.make = make

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("trace", self.make(parameter.grad))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor, Trace])
@pytest.mark.parametrize("words", [7, 13])
@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("resize", ["*embed*", ["model/head.weight"], lambda name: "emb" in name])
def test_a_tied_vocabulary_grows_and_shrinks(path, kind, words, steps, resize):
    zshard.save_sharded(path, old := training(10, kind, steps=2))
    assert_resizes(path, old, training(words, kind, steps), resize=resize)


def resize_sharded(rank, path):
    for words, collective in [(7, False), (40, False), (13, True)]:
        new = training(words, wrap=lambda model: (fully_shard(model), model)[1])
        assert_resizes(path, training(10, steps=2), new, resize="*embed*", collective=collective)


def test_each_rank_resizes_its_own_shard(path):
    zshard.save_sharded(path, training(10, steps=2))
    run_ranks(3, resize_sharded, path)


def test_a_model_with_a_load_hook_elsewhere_is_resized(path):
    zshard.save_sharded(path, old := training(10, steps=1))
    new = training(12)
    new["model"].body.register_load_state_dict_pre_hook(lambda *_: None)
    assert_resizes(path, old, new, resize="*embed*")


def test_one_dim_may_grow_while_another_shrinks(tmp_path):
    runs, stored = zshard.CheckpointManager(tmp_path), noise((4, 6))
    runs.save(1, {"w": in_shards(stored, [1], [2])})
    target = np.ones((7, 3), "float32")
    runs.load({"w": in_shards(target, [3, 5])}, resize="w")
    assert_same(target, np.concatenate([stored[:, :3], np.ones((3, 3), "float32")]))


def test_only_what_is_named_may_differ(path):
    zshard.save_sharded(path, training(10, steps=1))
    before = copy.deepcopy((new := training(12))["model"].state_dict())
    with pytest.raises(MismatchError, match=r"\(10, 4\), not \(12, 4\), and resize= does not name"):
        zshard.load_sharded(path, new, resize="*body*")
    assert_same(new["model"].state_dict(), before)
    with pytest.raises(MismatchError, match="shape"):
        zshard.load_sharded(path, {"model": {"body.bias": np.zeros((4, 1))}}, resize="*")


def test_state_that_cannot_follow_is_refused(path):
    def kind(parameters):
        return Trace(parameters, lambda grad: grad.outer(grad) if grad.ndim == 1 else grad @ grad.T)

    zshard.save_sharded(path, training(10, kind, steps=1))
    with pytest.raises(MismatchError, match="embed.weight/trace.*cannot follow"):
        zshard.load_sharded(path, training(12, kind), resize="*")
    zshard.load_sharded(
        path, training(12, kind), resize="*", select=lambda n: "embed.weight/" not in n
    )


def test_a_meta_tensor_may_shrink_but_has_nothing_to_keep(path):
    zshard.save_sharded(path, old := Language(10))
    with torch.device("meta"):
        smaller, larger = Language(8), Language(12)
    assert_same(
        zshard.load_sharded(path, smaller, resize="*embed*").head.weight, old.embed.weight[:8]
    )
    with pytest.raises(MismatchError, match="meta device"):
        zshard.load_sharded(path, larger, resize="*embed*")


@pytest.mark.parametrize(
    ("state", "options"),
    [
        (None, {"resize": "w"}),
        ({}, {"resize": True}),
        ({}, {"resize": "w", "sharding": zshard.Sharding({"a": 2}, {"w": ["a"]}), "rank": 0}),
    ],
)
def test_a_resize_that_could_not_work_is_refused(path, state, options):
    zshard.save_sharded(path, {"w": noise((4,))})
    with pytest.raises(UnsupportedValueError, match="resize="):
        zshard.load_sharded(path, state, **options)
