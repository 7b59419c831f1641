"""Modules with hooks, loaders, old names or lazy layers."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrizations

import zshard
from tests.handlers.torch.oracle import FORMATS, assert_loads_as_torch_does, seeded, snapshot, store
from tests.models import Model, parallelise, whole
from tests.ranks import run_ranks
from tests.support import assert_same, flip_bit, on_linux, peak_memory_of
from zshard import MismatchError, ZshardWarning

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
each_format = pytest.mark.parametrize("form", FORMATS)
WIDE = 160  # a square weight of this size is read only when it is used


def pair(width=4):
    return nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))


def hooked(hook, make=pair):
    """`hook(module, state_dict)` becomes a load pre-hook of the root."""
    module = make()
    module.register_load_state_dict_pre_hook(lambda m, state_dict, *_: hook(m, state_dict))
    return module


@each_format
@pytest.mark.parametrize("wrap", [nn.Sequential, lambda layer: layer])
def test_old_weight_norm_loads_into_the_parametrization(path, form, wrap):
    old = wrap(nn.utils.weight_norm(nn.Conv1d(2, 3, 2)))
    x = torch.randn(1, 2, 4)
    new = assert_loads_as_torch_does(
        old, lambda: wrap(parametrizations.weight_norm(nn.Conv1d(2, 3, 2))), path, form, [x]
    )
    assert torch.equal(new(x), old(x))


@each_format
def test_the_first_spectral_norm_has_its_second_vector_solved_for(path, form):
    def make():
        return nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 3)))

    (old := make())(x := torch.randn(2, 3))
    entries = dict(old.state_dict(), **{"0.weight": old[0].weight.detach()})
    del entries["0.weight_v"]
    assert_loads_as_torch_does(entries, make, path, form, [x])


@each_format
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
@pytest.mark.parametrize("counter", [None, torch.tensor([7]), torch.tensor(7.0)])
def test_a_norm_layers_counter_may_be_absent_a_vector_or_a_float(path, form, kind, counter):
    def make():
        return nn.Sequential(kind(3, affine=True, track_running_stats=True))

    entries = {name: torch.rand(3) for name in make().state_dict() if "num" not in name}
    entries |= {} if counter is None else {"0.num_batches_tracked": counter}
    assert_loads_as_torch_does(entries, make, path, form, [torch.randn(2, 3, 5)])


def test_a_counter_is_needed_where_the_version_promises_one_and_must_be_whole(tmp_path):
    entries = nn.BatchNorm1d(3).state_dict()
    torch.save({**entries, "num_batches_tracked": torch.tensor(0.5)}, tmp_path / "half")
    del entries["num_batches_tracked"]
    torch.save(entries, tmp_path / "none")
    for name, message in (("half", "do not cast"), ("none", "tracked' is not in the checkpoint")):
        with pytest.raises(MismatchError, match=message):
            zshard.load_sharded(tmp_path / name, nn.BatchNorm1d(3))


def test_running_statistics_that_an_instance_norm_does_not_keep_are_an_error(path):
    zshard.save_sharded(path, nn.InstanceNorm1d(3, track_running_stats=True))
    with pytest.raises(MismatchError, match="'running_mean' is stored"):
        zshard.load_sharded(path, nn.InstanceNorm1d(3))


def swap(_, entries):
    entries["0.weight"], entries["1.weight"] = entries["1.weight"], entries["0.weight"]


def keep(module, entries):
    module.register_buffer("kept", entries["0.weight"])
    entries["kept"] = module.kept


def replace_parameter(module, entries):
    module[0].weight = nn.Parameter(entries["1.weight"])
    entries["0.weight"] = module[0].weight


def replace_data(module, entries):
    module[0].weight.data = entries["1.weight"]
    entries["0.weight"] = module[0].weight


HOOKS = {
    "swaps": swap,
    "transposes": lambda _, e: e.update({"0.weight": e["0.weight"].t()}),
    "scales in place": lambda _, e: e["0.weight"].mul_(2),
    "blends": lambda m, e: e.update({"0.weight": (e["0.weight"] + m[0].weight) / 2}),
    "uses one twice": lambda _, e: e.update({"1.weight": e["0.weight"]}),
    "goes through NumPy": lambda _, e: e.update({"0.weight": torch.tensor(-e["0.weight"].numpy())}),
    "keeps a value": keep,
    "replaces a parameter": replace_parameter,
    "replaces its data": replace_data,
}


@pytest.mark.parametrize("width", [4, WIDE])
@pytest.mark.parametrize("name", HOOKS)
def test_a_pre_hook_sees_the_stored_values_and_the_old_module(tmp_path, name, width):
    for form in FORMATS:
        assert_loads_as_torch_does(
            pair(width), lambda: hooked(HOOKS[name], lambda: pair(width)), tmp_path / form, form
        )


@each_format
def test_a_pre_hook_may_fuse_resize_supply_and_drop(path, form):
    def convert(_, entries):
        entries["weight"] = torch.cat([entries.pop("q.weight"), entries.pop("k.weight")])[:5]
        entries["bias"] = torch.ones(5)
        del entries["obsolete"]

    entries = {
        "q.weight": torch.randn(3, 2),
        "k.weight": torch.randn(3, 2),
        "obsolete": torch.ones(1),
    }
    assert_loads_as_torch_does(
        entries, lambda: hooked(convert, lambda: nn.Linear(2, 5)), path, form
    )


def test_hooks_run_once_and_a_post_hook_sees_the_loaded_weights(path):
    zshard.save_sharded(path, saved := pair(WIDE))
    calls, model = [], hooked(lambda *_: calls.append("pre"), lambda: pair(WIDE))
    view = model[1].weight.detach().numpy()
    model[1].register_load_state_dict_post_hook(lambda *_: calls.append(view.sum()))
    zshard.load_sharded(path, model)
    assert calls == ["pre", saved[1].weight.detach().numpy().sum()]
    assert len(model._load_state_dict_post_hooks) + len(model[1]._load_state_dict_post_hooks) == 1


@each_format
def test_a_post_hook_may_forgive_names(path, form):
    def make():
        def forgive(_, keys):
            keys.missing_keys.clear()
            keys.unexpected_keys.clear()

        (model := pair()).register_load_state_dict_post_hook(forgive)
        return model

    assert_loads_as_torch_does(
        {"0.weight": torch.randn(4, 4), "x": torch.ones(1)}, make, path, form
    )


@each_format
def test_state_dict_hooks_and_their_inverse(path, form):
    def make():
        def on_save(_, entries, *__):
            entries["packed"] = entries.pop("0.weight").t().half()

        model = hooked(lambda _, e: e.update({"0.weight": e.pop("packed").t()}))
        model._register_state_dict_hook(on_save)
        return model

    assert_loads_as_torch_does(make(), make, path, form, [torch.ones(4)])


def test_what_a_module_saves_without_code_to_load_it_is_placed_or_refused(tmp_path):
    def make(convert):
        def on_save(_, entries, *__):
            entries["w"] = convert(entries.pop("0.weight"))

        (model := pair())._register_state_dict_hook(on_save)
        return model

    zshard.save_sharded(path := tmp_path / "renamed", saved := make(torch.detach))
    assert torch.equal(zshard.load_sharded(path, make(torch.detach))[0].weight, saved[0].weight)
    with pytest.raises(MismatchError, match="'w' is stored"):
        zshard.load_sharded(path, make(torch.clone))


class Renaming(nn.Sequential):
    def load_state_dict(self, state_dict, strict=True):
        return super().load_state_dict(
            {k.removeprefix("old."): v for k, v in state_dict.items()}, strict
        )


@each_format
def test_an_override_of_load_state_dict(path, form):
    entries = {f"old.{name}": value for name, value in pair().state_dict().items()}
    assert_loads_as_torch_does(entries, lambda: Renaming(*pair()), path, form)


def versioned(version):
    """From version 3 on, it holds the logarithm of what it used to hold."""

    class Scale(nn.Module):
        _version = version

        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.rand(3))

        def _load_from_state_dict(self, entries, prefix, metadata, *rest):
            if metadata.get("version", 1) < 3 <= version:
                entries[prefix + "scale"] = entries[prefix + "scale"].log()
            super()._load_from_state_dict(entries, prefix, metadata, *rest)

    return nn.Sequential(Scale())


@pytest.mark.parametrize("form", FORMATS[:2])
@pytest.mark.parametrize("version", [2, 3])
def test_a_loader_is_told_the_saved_version(path, form, version):
    assert_loads_as_torch_does(versioned(version), lambda: versioned(3), path, form)


def test_a_version_that_is_not_stored_is_taken_to_be_current_with_a_warning(path):
    store(saved := versioned(3), path, "safetensors")
    with pytest.warns(ZshardWarning, match="which version of '0'"):
        assert_same(snapshot(zshard.load_sharded(path, versioned(3))), snapshot(saved))


class Best(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.best = value

    def get_extra_state(self):
        return {"best": self.best}

    def set_extra_state(self, state):
        self.best = self.best + state["best"]


@pytest.mark.parametrize("form", FORMATS[:2])
@pytest.mark.parametrize("wrap", [lambda make: make(), lambda make: hooked(lambda *_: None, make)])
def test_extra_state_arrives_in_its_own_dtype_beside_the_old(path, form, wrap):
    saved = Best(torch.rand(2, dtype=torch.float64))
    assert_loads_as_torch_does(saved, lambda: wrap(lambda: Best(torch.rand(2))), path, form)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"0.gain": torch.ones(1)}, "'model/0.gain' is stored, but"),
        ({"1.gain": torch.ones(1)}, "'model/1.gain' is stored, but"),
        ({"0.bias": torch.ones(1)}, "size mismatch for 0.bias"),
        ({"1.bias": torch.ones(1)}, "'model/1.bias' is stored as a tensor of shape"),
        ({"0.bias": None}, "'model/0.bias' is not in"),
        ({"1.bias": None}, "'model/1.bias' is not in"),
    ],
)
def test_a_hooked_model_that_does_not_fit_is_left_as_it_was(path, change, message):
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)), nn.Linear(4, 4))
    entries = {k: v for k, v in {**old.state_dict(), **change}.items() if v is not None}
    zshard.save_sharded(path, {"model": entries, "other": torch.ones(2)})
    model = nn.Sequential(parametrizations.weight_norm(nn.Linear(4, 4)), nn.Linear(4, 4))
    before, other = snapshot(model), torch.zeros(2)
    with pytest.raises(MismatchError, match=message):
        zshard.load_sharded(path, {"other": other, "model": model})
    assert_same(snapshot(model), before)
    assert not other.any()


def test_select_and_strict_apply_under_a_hook(path):
    def make():
        return hooked(HOOKS["scales in place"])

    zshard.save_sharded(path, saved := pair())
    expected = {**snapshot(model := make()), "1.bias": saved[1].bias}
    assert_same(snapshot(zshard.load_sharded(path, model, select="1.bias")), expected)
    model[1].bias = None
    with pytest.warns(ZshardWarning, match="state lacks '1.bias'"):
        zshard.load_sharded(path, model, strict=False)
    assert torch.equal(model[0].weight, saved[0].weight * 2)


def test_a_post_hook_does_not_let_a_weight_in_without_its_scale(path):
    weight = torch.full((2, 2), 448.0).to(torch.float8_e4m3fn)
    zshard.save_sharded(path, {"weight": weight, "weight_scale": torch.tensor(0.001)})
    (layer := nn.Linear(2, 2, bias=False)).register_load_state_dict_post_hook(lambda *_: None)
    with pytest.raises(MismatchError, match="weight_scale.*dequantize"):
        zshard.load_sharded(path, layer, select="weight")
    assert layer.weight.max() < 1


def test_damage_is_reported_as_such_under_a_hook(path):
    zshard.save_sharded(path, pair(WIDE))
    flip_bit(next((path / "0.weight").glob("c*")), 10)
    with pytest.raises(zshard.CorruptCheckpointError):
        zshard.load_sharded(path, hooked(HOOKS["transposes"], lambda: pair(WIDE)))


def test_old_names_load_through_wrappers_and_onto_the_meta_device(path):
    old = nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 4)), nn.Linear(4, 4))
    zshard.save_sharded(path, old)
    with torch.device("meta"):
        inner = checkpoint_wrapper(parametrizations.weight_norm(nn.Linear(4, 4)))
        model = nn.Sequential(inner, nn.Linear(4, 4))
    zshard.load_sharded(path, torch.compile(model, backend="eager"))
    assert torch.equal(model(x := torch.ones(4)), old(x))


def test_a_recurrent_layer_leaves_the_meta_device(path):
    zshard.save_sharded(path, saved := nn.LSTM(2, 2))
    loaded = zshard.load_sharded(path, nn.LSTM(2, 2, device="meta"))
    assert_same(loaded(x := torch.ones(3, 2))[0], saved(x)[0])


@on_linux
def test_values_that_a_hook_only_renames_are_streamed(path):
    zshard.save_sharded(path, {"w": torch.ones(8192, 4096)})
    model = hooked(lambda _, e: e.update(weight=e.pop("w")), lambda: nn.Linear(4096, 8192, False))
    assert peak_memory_of(lambda: zshard.load_sharded(path, model)) < 64 << 20
    assert model.weight.min() == 1


def convert_head(_, entries):
    entries["head.weight"] = entries.pop("out").t()
    entries["embed.weight"] = entries.pop("table")


def load_into_fsdp2(rank, path, device):
    with torch.device(device):
        model = parallelise(hooked(convert_head, lambda: Model(1)), "fsdp2", rank, 2)
    for turn in range(2):  # a collective in the load would meet this barrier
        if turn == rank:
            zshard.load_sharded(path, model)
        torch.distributed.barrier()
    assert_same({k: whole(v) for k, v in model.state_dict().items()}, snapshot(Model()))
    tokens = torch.arange(4)
    assert torch.equal(model.eval()(tokens), Model().eval()(tokens))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_sharded_model_runs_its_hooks_with_no_other_rank(path, device):
    entries = snapshot(Model())
    entries |= {"out": entries.pop("head.weight").t(), "table": entries.pop("embed.weight")}
    zshard.save_sharded(path, entries)
    run_ranks(2, load_into_fsdp2, path, device)


def load_stage(rank, path):
    model = hooked(lambda *_: None, lambda: Model(1).as_stage(rank))
    assert_same(snapshot(zshard.load_sharded(path, model)), snapshot(Model().as_stage(rank)))
    flat = parallelise(hooked(lambda *_: None, Model), "fsdp1")
    with pytest.warns(ZshardWarning, match="without the load hooks or loaders of 'Model'"):
        zshard.load_sharded(path, flat)


def test_hooked_stages_load_their_own_layers_and_fsdp1_says_that_it_runs_no_hooks(path):
    zshard.save_sharded(path, Model())
    run_ranks(2, load_stage, path)


def lazy_state():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    return {"optim": torch.optim.Adam(model.parameters()), "model": model}


def step(state):
    state["optim"].zero_grad()
    state["model"](torch.arange(10.0).view(2, 5)).pow(3).sum().backward()
    state["optim"].step()
    return snapshot(state["model"])


def test_lazy_layers_resume_with_an_optimizer_that_was_built_first(path):
    step(saved := seeded(lazy_state, 0))
    zshard.save_sharded(path, saved)
    assert_same(step(zshard.load_sharded(path, lazy_state())), step(saved))


def test_lazy_layers_stay_lazy_if_the_state_does_not_fit(path):
    step(saved := lazy_state())
    zshard.save_sharded(path, saved)
    state = {**lazy_state(), "absent": 0}
    with pytest.raises(MismatchError, match="'absent'.* is not in"):
        zshard.load_sharded(path, state)
    assert all(map(is_lazy, state["model"].parameters()))
    assert state["model"](torch.ones(2, 9)).shape == (2, 3)
    with pytest.raises(MismatchError, match="'model/2.weight' is not in"):
        zshard.load_sharded(path, {"model": lazy_state()["model"].append(nn.LazyLinear(1))})
