"""What loading code sees of the rest of the state, and the errors that it must not switch off."""

import pytest
import torch
from torch import nn

import zshard
from tests.handlers.torch.oracle import assert_loads_as_torch_does, seeded, snapshot
from tests.support import assert_same
from zshard import MismatchError

pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
WIDE = 160  # a square weight of this size is read only when it is used


def layer():
    return nn.Linear(WIDE, WIDE)


def pre_hooked(module, hook):
    module.register_load_state_dict_pre_hook(lambda _, entries, *__: hook(entries))
    return module


def post_hooked(module, hook):
    module.register_load_state_dict_post_hook(lambda *_: hook(module))
    return module


def look(entries):
    for value in entries.values():
        value.sum()


def double(module):
    module.weight.data.mul_(2)


def watcher(kind, watch, model=None):
    """Something whose loading calls `watch`."""

    class Overriding(nn.Linear):
        def load_state_dict(self, entries, strict=True):
            watch()
            return super().load_state_dict(entries, strict)

    class Stateful:
        def state_dict(self):
            return {"step": 1}

        def load_state_dict(self, _):
            watch()

    def rename(entries):
        watch()
        entries["bias"] = entries.pop("old")

    if kind == "optimizer":
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.register_load_state_dict_pre_hook(lambda *_: watch())
        return optimizer
    return {
        "pre-hook": lambda: pre_hooked(nn.Linear(1, 1), lambda _: watch()),
        "post-hook": lambda: post_hooked(nn.Linear(1, 1), lambda _: watch()),
        "override": lambda: Overriding(1, 1),
        "renaming": lambda: pre_hooked(nn.Linear(1, 1), rename),
        "object": Stateful,
    }[kind]()


def save_with_watcher(path, state, kind):
    new = watcher(kind, None, state["model"])
    old = {"weight": torch.ones(1, 1), "old": torch.ones(1)}
    zshard.save_sharded(path, state | {"ema": old if kind == "renaming" else new})


MODELS = {
    "plain": layer,
    "pre-hook": lambda: pre_hooked(layer(), lambda _: None),
    "post-hook": lambda: post_hooked(layer(), double),
    "meta": lambda: layer().to("meta"),
}
KINDS = ["pre-hook", "post-hook", "override", "renaming", "optimizer", "object"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model_kind", MODELS)
@pytest.mark.parametrize("after_object", [False, True])
def test_loading_code_sees_an_earlier_modules_loaded_weights(path, kind, model_kind, after_object):
    first = {"first": watcher("object", lambda: None)} if after_object else {}
    save_with_watcher(path, first | {"model": (saved := layer())}, kind)
    model, seen = MODELS[model_kind](), []
    ema = watcher(kind, lambda: seen.append(model.weight.detach().clone()), model)
    zshard.load_sharded(path, first | {"model": model, "ema": ema})
    expected = saved.weight.detach() * (2 if model_kind == "post-hook" else 1)
    assert_same([*seen, model.weight.detach()], [expected, expected])


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_hook_sees_the_loaded_weights_of_a_later_module_with_no_loading_code(path, kind):
    save_with_watcher(path, {"model": (saved := layer())}, kind)
    model, seen = layer(), []
    ema = watcher(kind, lambda: seen.append(model.weight.detach().clone()))
    zshard.load_sharded(path, {"ema": ema, "model": model})
    assert_same(seen, [saved.weight.detach()])


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_hook_sees_an_earlier_optimizer_restored(path, kind):
    model, seen = nn.Linear(1, 1), []
    saved = torch.optim.SGD(model.parameters(), lr=0.5)
    save_with_watcher(path, {"model": model, "optim": saved}, kind)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ema = watcher(kind, lambda: seen.append(optimizer.param_groups[0]["lr"]))
    zshard.load_sharded(path, {"model": model, "optim": optimizer, "ema": ema})
    assert seen == [0.5]


def test_a_post_hook_may_change_a_weight_that_is_tied_to_an_earlier_modules(path):
    def make():
        a, b = layer(), post_hooked(layer(), double)
        b.weight = a.weight
        return {"a": a, "b": b}

    zshard.save_sharded(path, saved := make())
    assert torch.equal(zshard.load_sharded(path, make())["a"].weight, saved["a"].weight * 2)


@pytest.mark.parametrize(
    "hook",
    [look, lambda e: e.update(weight=e["weight"].t()), lambda e: e.update(weight=e["weight"] + 1)],
)
def test_an_overflow_is_an_error_whatever_a_hook_does_with_the_value(path, hook):
    zshard.save_sharded(path, {"weight": torch.full((WIDE, WIDE), 1e6), "bias": torch.ones(WIDE)})
    with pytest.raises(MismatchError, match="do not cast to torch.float16"):
        zshard.load_sharded(path, model := pre_hooked(layer().half(), hook))
    assert model.weight.isfinite().all()
    assert_loads_as_torch_does(
        layer(), lambda: pre_hooked(layer().half(), hook), path.with_name("fits"), "zshard"
    )


@pytest.mark.parametrize("value", [0.5, 300])
def test_an_integer_stays_exact_though_a_hook_has_looked_at_it(path, value):
    zshard.save_sharded(path, {"count": torch.tensor(value)})
    (module := nn.Module()).register_buffer("count", torch.tensor(0, dtype=torch.int8))
    with pytest.raises(MismatchError, match="'count' has values that do not cast"):
        zshard.load_sharded(path, pre_hooked(module, look))


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("container", [nn.ModuleDict, dict])
@pytest.mark.parametrize("hooked", ["a", "b"])
@pytest.mark.parametrize(
    "hook", [lambda m: post_hooked(m, lambda _: None), lambda m: pre_hooked(m, look)]
)
def test_tied_weights_must_be_stored_alike_under_a_hook(path, device, container, hooked, hook):
    def make():
        with torch.device(device):
            layers = container({"a": layer(), "b": layer()})
        layers["b"].weight = layers["a"].weight
        hook(layers[hooked])
        return layers

    zshard.save_sharded(path, container({"a": layer(), "b": layer()}))
    with pytest.raises(MismatchError, match="are tied here"):
        zshard.load_sharded(path, make())
    saved = container({"a": seeded(layer, 1), "b": seeded(layer, 1)})
    zshard.save_sharded(path, saved, overwrite=True)
    assert_same(snapshot(zshard.load_sharded(path, make())["b"]), snapshot(saved["b"]))


def test_a_hook_may_use_vmap(path):
    def convert(entries):
        entries["weight"] = torch.vmap(lambda row: row * 2)(entries["weight"])

    assert_loads_as_torch_does(layer(), lambda: pre_hooked(layer(), convert), path, "zshard")
