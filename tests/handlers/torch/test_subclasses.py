"""Tensor subclasses that name their inner tensors in `__tensor_flatten__`."""

import json
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import zshard
import zshard.dcp
from tests.handlers.torch.subclasses import (
    Blocked,
    Halved,
    Interleaved,
    Nested,
    Opaque,
    Packed,
    Scaled,
    Shuffled,
    Thin,
    Tiled,
    Transposed,
)
from tests.ranks import run_ranks
from tests.support import assert_same
from zshard import MismatchError, UnsupportedValueError

KINDS = [Thin, Halved, Tiled, Packed, Nested]


def numbers(seed, shape=(8, 16)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def layer(kind, seed, device="cpu"):
    made = nn.Module()
    made.weight = nn.Parameter(kind.of(numbers(seed).to(device)), requires_grad=False)
    made.tied = made.weight
    made.register_buffer("table", kind.of(numbers(seed + 10).to(device)))
    made.bias = nn.Parameter(numbers(seed, (8,)).to(device))
    return made


def shown(module):
    return {name: tensor.mul(1).detach() for name, tensor in module.state_dict().items()}


def with_a_hook(module):
    module.register_load_state_dict_pre_hook(lambda *_: None)
    return module


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
@pytest.mark.parametrize("prepare", [lambda module: module, with_a_hook])
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("kind", KINDS)
def test_parameters_and_buffers_keep_their_class_and_ties(path, kind, device, prepare):
    zshard.save_sharded(path, saved := layer(kind, 0))
    weight = (model := prepare(layer(kind, 1, device))).weight
    zshard.load_sharded(path, model)
    assert model.weight is model.tied is weight
    assert type(weight) is type(model.table) is kind and isinstance(weight, nn.Parameter)
    assert_same(shown(model), shown(saved))


def test_an_async_save_has_the_values_of_its_call(path):
    expected = (tensor := Packed.of(numbers(0))).value()
    saving = zshard.save_sharded_async(path, {"w": tensor})
    tensor.copy_(numbers(1))
    saving.result()
    assert_same(zshard.load_sharded(path, {"w": tensor})["w"].value(), expected)


def test_only_a_wrapper_that_shows_its_tensor_is_stored_as_a_plain_one(path):
    values = numbers(0)
    zshard.save_sharded(path, {"thin": Thin.of(values), "halved": Halved.of(values), "w": values})
    assert_same(zshard.load_sharded(path, {"thin": torch.zeros(8, 16)})["thin"], values)
    assert_same(zshard.load_sharded(path, {"w": Thin.of(numbers(1))})["w"].value(), values)
    with pytest.raises(MismatchError, match="'halved' is stored as a tensor subclass"):
        zshard.load_sharded(path, {"halved": torch.zeros(8, 16)})
    with pytest.raises(MismatchError, match="'w' is stored as a plain tensor, not as a Halved"):
        zshard.load_sharded(path, {"w": Halved.of(values)})


def test_a_wrapper_that_rearranges_its_tensor_is_not_stored_as_a_plain_one(path):
    zshard.save_sharded(path, {"w": Shuffled.of(numbers(0))})
    assert_same(zshard.load_sharded(path, {"w": Shuffled.of(numbers(1))})["w"].value(), numbers(0))
    with pytest.raises(MismatchError, match="'w' is stored as a tensor subclass"):
        zshard.load_sharded(path, {"w": torch.zeros(8, 16)})


def test_a_pickled_subclass_is_refused_as_a_pickle(tmp_path):
    torch.save({"w": Tiled.of(numbers(0))}, tmp_path / "a.pt")
    with pytest.raises(MismatchError, match="'w' cannot be loaded.*pickle"):
        zshard.load_sharded(tmp_path / "a.pt", {"w": Tiled.of(numbers(1))})


def test_with_no_target_the_inner_tensors_come_back(path):
    zshard.save_sharded(path, saved := layer(Tiled, 0))
    loaded = zshard.load_sharded(path)
    assert json.loads(loaded["weight"].pop("__subclass__"))["settings"] == {"signed": True}
    assert_same(loaded["weight"], {"codes": saved.weight.codes, "scale": saved.weight.scale})
    assert loaded["tied"]["codes"] is loaded["weight"]["codes"]


def with_dtype(tensor, name, dtype):
    setattr(tensor, name, getattr(tensor, name).to(dtype))
    return tensor


@pytest.mark.parametrize(
    ("saved", "target", "message"),
    [
        (Tiled.of, partial(Tiled.of, signed=False), "signed is stored as True, and is False"),
        (Nested.of, partial(Nested.of, signed=False), "signed is stored as True, and is False"),
        (Tiled.of, partial(Tiled.of, tile=(2, 4)), "'scale' has shape.*blocks differ"),
        (Blocked.of, partial(Blocked.of, block=8), "block_size is stored as 4, and is 8"),
        (Packed.of, Blocked.of, "stored as a Packed, not as a Blocked"),
        (Packed.of, lambda x: Packed.of(x.T), r"stored with shape \(8, 16\), not \(16, 8\)"),
        (Tiled.of, lambda x: with_dtype(Tiled.of(x), "scale", torch.half), "float32, not as fl"),
        (Tiled.of, lambda x: Tiled(x.shape, {"codes": x.char()}, {"signed": True}), "'scale' are"),
    ],
)
def test_a_target_of_another_kind_is_refused_and_unchanged(path, saved, target, message):
    zshard.save_sharded(path, {"w": saved(numbers(0)), "other": torch.ones(2)})
    state = {"other": torch.zeros(2), "w": target(numbers(1))}
    with pytest.raises(MismatchError, match=message):
        zshard.load_sharded(path, state)
    assert not state["other"].any()


def test_a_meta_tensor_stays_there_if_the_load_is_refused(path):
    zshard.save_sharded(path, layer(Tiled, 0))
    (model := layer(Tiled, 1, "meta")).extra = nn.Parameter(torch.ones(1))
    with pytest.raises(MismatchError, match="'extra' is not in"):
        zshard.load_sharded(path, model)
    assert model.weight.is_meta
    with pytest.raises(UnsupportedValueError, match="meta device"):
        zshard.save_sharded(f"{path}-new", model)


@pytest.mark.parametrize("prepare", [lambda module: module, with_a_hook])
@pytest.mark.parametrize("select", ["weight", lambda name: name.endswith("weight")])
def test_select_takes_a_subclass_by_its_own_name(tmp_path, select, prepare):
    saved = layer(Tiled, 0)
    expected = shown(layer(Tiled, 1)) | dict.fromkeys(["weight", "tied"], saved.weight.value())
    zshard.save_sharded(tmp_path / "all", saved)
    zshard.save_sharded(tmp_path / "some", saved, select=select)
    for folder in ("all", "some"):
        model = zshard.load_sharded(tmp_path / folder, prepare(layer(Tiled, 1)), select=select)
        assert_same(shown(model), expected)


@pytest.mark.parametrize("select", ["w/codes", ["w/codes", "w/__subclass__"]])
def test_codes_do_not_load_without_their_scale(path, select):
    zshard.save_sharded(path, {"w": Tiled.of(numbers(0))})
    with pytest.raises(MismatchError, match="select"):
        zshard.load_sharded(path, {"w": Tiled.of(numbers(1))}, select=select)


@pytest.mark.parametrize("rename", [{"old": "new"}, {"old": "new"}.get])
def test_rename_moves_a_subclass_whole(path, rename):
    zshard.save_sharded(path, {"old": (saved := Nested.of(numbers(0)))})
    loaded = zshard.load_sharded(path, {"new": Nested.of(numbers(1))}, rename=rename)
    assert_same(loaded["new"].value(), saved.value())


def test_one_of_two_tied_names_is_enough(path):
    zshard.save_sharded(path, saved := layer(Tiled, 0), select=lambda name: name != "tied")
    assert_same(shown(zshard.load_sharded(path, layer(Tiled, 1))), shown(saved))


def test_tied_targets_refuse_different_values(path):
    (saved := layer(Tiled, 0)).tied = layer(Tiled, 2).weight
    zshard.save_sharded(path, saved)
    with pytest.raises(MismatchError, match="are tied here"):
        zshard.load_sharded(path, layer(Tiled, 1))


@pytest.mark.parametrize("prepare", [lambda module: module, with_a_hook])
@pytest.mark.parametrize("kind", [Thin, Tiled])
def test_a_frozen_subclass_is_left_by_trainable(path, kind, prepare):
    zshard.save_sharded(path, saved := layer(kind, 0))
    zshard.load_sharded(path, zshard.Trainable(model := prepare(layer(kind, 1))))
    frozen = dict.fromkeys(["weight", "tied"], kind.of(numbers(1)).value())
    assert_same(shown(model), shown(saved) | frozen)


def test_dtype_leaves_the_inner_tensors_and_diff_names_them(tmp_path):
    state = {"w": Halved.of(numbers(0)), "plain": numbers(1)}
    zshard.save_sharded(tmp_path / "a", state)
    zshard.reshard(tmp_path / "a", tmp_path / "b", dtype="bfloat16")
    loaded = zshard.load_sharded(tmp_path / "b", {"w": Halved.of(numbers(2))})
    assert_same(loaded["w"].value(), numbers(0))
    assert zshard.load_sharded(tmp_path / "a", dtype="float16")["w"]["held"].dtype == torch.float32
    zshard.save_sharded(tmp_path / "c", state | {"w": Halved.of(numbers(3))})
    assert "w/held" in str(zshard.diff(tmp_path / "a", tmp_path / "c"))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_dcp_writer_takes_only_thin_wrappers(tmp_path):
    dcp.save({"w": Thin.of(numbers(0))}, storage_writer=zshard.dcp.Writer(tmp_path / "a"))
    assert_same(zshard.load_sharded(tmp_path / "a"), {"w": numbers(0)})
    with pytest.raises(dcp.CheckpointException, match="several tensors. Give it to save_sharded"):
        dcp.save({"w": Tiled.of(numbers(0))}, storage_writer=zshard.dcp.Writer(tmp_path / "b"))


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters, needs_closure=False):
        super().__init__(parameters, {"lr": 0.1})
        self.needs_closure, self.calls = needs_closure, []

    @torch.no_grad()
    def step(self, closure=None):
        self.calls.append(closure() if self.needs_closure else None)
        for p in self.param_groups[0]["params"]:
            trace = self.state[p].setdefault("trace", Tiled.of(torch.ones_like(p)))
            p -= 0.1 * trace.copy_(trace * 0.9 + p.grad)


def training(seed, **options):
    torch.manual_seed(seed)
    model = nn.Linear(4, 4, bias=False)
    return {"model": model, "optim": Momentum(model.parameters(), **options)}


def step(state):
    state["model"].weight.grad = state["model"].weight.detach().cos()
    state["optim"].step(lambda: None)


def test_a_new_optimizer_shows_its_class_in_a_step_of_a_copy(path):
    step(old := training(0))
    zshard.save_sharded(path, old)
    (new := training(1))["optim"].register_step_post_hook(lambda *_: hooks.append(None))
    hooks = []
    zshard.load_sharded(path, new)
    assert new["optim"].calls == hooks == [] and new["model"].weight.grad is None
    step(old), step(new)
    assert_same(new["model"].weight, old["model"].weight)


def test_an_optimizer_that_cannot_step_alone_must_step_first(path):
    step(old := training(0))
    zshard.save_sharded(path, old)
    with pytest.raises(MismatchError, match="take a step before the load"):
        zshard.load_sharded(path, new := training(1, needs_closure=True))
    step(new)
    zshard.load_sharded(path, new)
    step(old), step(new)
    assert_same(new["model"].weight, old["model"].weight)


class Hiding:
    """Its state dict is not by parameter."""

    def __init__(self, optimizer):
        self.inner = optimizer

    def state_dict(self):
        return [self.inner.state_dict()]

    def load_state_dict(self, state):
        self.inner.load_state_dict(*state)


class HidingOptimizer(Hiding, torch.optim.Optimizer):
    pass


@pytest.mark.parametrize("hide", [Hiding, HidingOptimizer])
def test_an_object_is_not_given_a_dict_in_place_of_a_subclass(path, hide):
    step(old := training(0))
    zshard.save_sharded(path, old | {"optim": hide(old["optim"])})
    new = training(1)
    with pytest.raises(MismatchError, match="'optim/0/state/0/trace' is stored as a tensor sub"):
        zshard.load_sharded(path, new | {"optim": hide(new["optim"])})
    assert not new["optim"].state


# On four ranks

LAYOUTS = {
    "whole": None,
    "rows": ((4,), [Shard(0)]),
    "columns": ((4,), [Shard(1)]),
    "halves": ((2, 2), [Replicate(), Shard(0)]),
    "quarters": ((2, 2), [Shard(0), Shard(1)]),
}


def on_layout(make, values, layout, meshes):
    """Each rank makes its own part, as an optimizer does. Also gives the box of that part."""
    index = [slice(None)] * 2
    if LAYOUTS[layout] is None:
        return make(values), tuple(index)
    sizes, placements = LAYOUTS[layout]
    for size, at, each in zip(sizes, meshes[sizes].get_coordinate(), placements, strict=True):
        if isinstance(each, Shard):
            length = -(-values.shape[each.dim] // size)
            index[each.dim] = slice(at * length, (at + 1) * length)
    like = torch.distributed.tensor.empty(
        values.shape, device_mesh=meshes[sizes], placements=placements
    )
    local = make(values[tuple(index)].contiguous())
    return DTensor(local, like._spec, requires_grad=False), tuple(index)


def with_settings(make, **settings):
    def made(values):
        (tensor := make(values)).settings = settings
        return tensor

    return made


MAKERS = {
    "thin": (Thin.of, (8, 16)),
    "by row": (Tiled.of, (8, 16)),
    "by tile": (partial(Tiled.of, tile=(2, 4)), (8, 16)),
    "by shard": (partial(Tiled.of, tile=(None, None)), (8, 16)),
    "transposed": (Transposed.of, (16, 16)),
    "swizzled": (with_settings(Tiled.of, is_swizzled=True), (8, 16)),
    "interleaved": (Interleaved.of, (16, 16)),
    "shuffled": (Shuffled.of, (16, 16)),
    "packed": (Packed.of, (8, 16)),  # on halves, its scales and its table have one length
    "blocked": (Blocked.of, (8, 16)),
    "scaled": (Scaled.of, (8, 16)),
    "nested": (Nested.of, (8, 16)),
    "uneven rows": (Tiled.of, (5, 16)),  # 2, 2, 1 and none
    "uneven blocks": (Blocked.of, (7, 16)),
}


def reshard_each_way(rank, folder):
    meshes = {sizes: init_device_mesh("cpu", sizes) for sizes in [(4,), (2, 2)]}
    refused = set()
    for source in LAYOUTS:
        state, expected = {}, {}
        for name, (make, shape) in MAKERS.items():
            state[name], index = on_layout(make, numbers(0, shape), source, meshes)
            parts = [None] * 4
            local = getattr(state[name], "_local_tensor", state[name])
            torch.distributed.all_gather_object(parts, (index, local.value()))
            expected[name] = torch.zeros(shape)
            for box, values in parts:
                expected[name][box] = values
        zshard.save_sharded(folder / source, state)
        for target in LAYOUTS:
            for name, (make, shape) in MAKERS.items():
                tensor, index = on_layout(make, numbers(1, shape), target, meshes)
                try:
                    zshard.load_sharded(folder / source, {name: tensor})
                except MismatchError as error:
                    assert "the sharding that it was saved with" in str(error)
                    refused.add((name, source, target))
                else:
                    local = getattr(tensor, "_local_tensor", tensor)
                    assert_same(local.value(), expected[name][index])

    def tensor_on(layout, make, seed=1):
        return on_layout(make, numbers(seed), layout, meshes)[0]

    def assert_refused(where, name, tensor, message):
        with pytest.raises(MismatchError, match=message):
            zshard.load_sharded(folder / where, {name: tensor})

    def assert_loads(where, name, tensor, expected, **options):
        zshard.load_sharded(folder / where, {name: tensor}, **options)
        assert_same(tensor._local_tensor.value(), expected._local_tensor.value())

    # Half the elements in blocks of half the size have as many scales, like a table.
    assert_refused("whole", "packed", tensor_on("halves", partial(Packed.of, block=2)), "differ")
    zshard.save_sharded(folder / "opaque", {"w": tensor_on("rows", Opaque.of, 0)})
    assert_loads("opaque", "w", tensor_on("rows", Opaque.of), tensor_on("rows", Opaque.of, 0))
    assert_refused("opaque", "w", tensor_on("halves", Opaque.of), "could not show its values")
    blocked = partial(tensor_on, "halves", Blocked.of)
    assert_loads("rows", "blocked", blocked(), blocked(0), collective=True)

    warnings.filterwarnings("ignore", ".* differ between ranks")
    own = with_settings(Tiled.of, rank=rank)
    zshard.save_sharded(folder / "own", {"w": tensor_on("rows", own, 0)})
    assert_loads("own", "w", tensor_on("rows", own), tensor_on("rows", own, 0))
    assert_refused("own", "w", tensor_on("halves", own), "settings that differed between")

    mixed = tensor_on("rows", Tiled.of if rank else torch.clone)
    with pytest.raises(MismatchError, match="ranks disagree about what 'w' is"):
        zshard.save_sharded(folder / "mixed", {"w": mixed})
    return refused


def test_a_resharded_subclass_has_the_same_values_or_is_refused(tmp_path):
    refused = set().union(*run_ranks(4, reshard_each_way, tmp_path))
    widths = {"whole": 16, "rows": 16, "halves": 16, "quarters": 8, "columns": 4}
    heights = {"whole": 8, "rows": 2, "halves": 4, "quarters": 4, "columns": 8}
    expected = set()
    for source in LAYOUTS:
        for target in LAYOUTS:
            names = []
            if widths[target] > widths[source]:  # several scales would have to become one
                names += ["by row", "uneven rows", "nested", "by shard"]
            if heights[target] > heights[source]:
                names += ["by shard"]
            if heights[target] != heights[source]:  # their rows are in another order
                names += ["interleaved", "shuffled"]
            if widths[target] != widths[source]:  # nothing says what their flat tensors hold
                names += ["packed", "scaled"]
            if (heights[target], widths[target]) != (heights[source], widths[source]):
                names += ["swizzled", "transposed"]
            if {source, target} == {"whole", "quarters"}:  # its scales could be transposed ones
                names += ["by tile"]
            expected |= {(name, source, target) for name in names}
    assert refused == expected
    assert zshard.open(tmp_path / "rows")["blocked/qmap"].shape == (16,)
    whole = zshard.load_sharded(tmp_path / "rows", select="by row")["by row"]
    assert_same(whole["codes"], Tiled.of(numbers(0)).codes)


def test_a_numpy_setting_is_compared_in_full(path):
    def with_table(table):
        made = Tiled.of(numbers(0))
        made.settings = {"table": table}
        return {"w": made}

    zshard.save_sharded(path, with_table(np.array([0.5])))
    zshard.load_sharded(path, with_table(np.array([0.5])))
    with pytest.raises(MismatchError, match="table"):
        zshard.load_sharded(path, with_table(np.array([0.5 + 1e-12])))  # it prints the same
