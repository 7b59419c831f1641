"""Optimizers with hooks, old or foreign states, empty groups, and state of unusual kinds."""

import copy
import itertools
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict

import zshard
import zshard.dcp
from tests.models import Model, parallelise
from tests.ranks import run_ranks
from tests.support import assert_same
from zshard import Merged, MismatchError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def build(make=optim.Adam, seed=0, dtype=torch.float32):
    """The layers have one shape, so that a mix-up of their states raises nothing."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).to(dtype)
    return {"model": model, "optim": make(list(model.named_parameters()))}


def unnamed(kind, **options):
    return lambda named: kind([p for _, p in named], **options)


def train(state, steps=2):
    for _ in range(steps):
        state["model"].zero_grad()
        sum(p.square().sum() for p in state["model"].parameters()).backward()
        state["optim"].step()
        if "sched" in state:
            state["sched"].step()
    return state


def by_name(state, optimizer=None):
    kept = (optimizer or state["optim"]).state
    return {name: kept.get(p) for name, p in state["model"].named_parameters()}


def settings(state):
    groups = state["optim"].param_groups
    return [{k: g[k] for k in sorted(g) if k not in ("params", "param_names")} for g in groups]


def to_file(path, state, edit=lambda state_dict: None):
    dicts = copy.deepcopy({key: value.state_dict() for key, value in state.items()})
    edit(dicts["optim"])
    torch.save(dicts, f"{path}.pt")
    return f"{path}.pt"


@pytest.fixture(params=["zshard", "torch.save"])
def save(request, path):
    def to_checkpoint(path, state):
        zshard.save_sharded(path, state)
        return path

    return lambda state: (to_checkpoint if request.param == "zshard" else to_file)(path, state)


# Files by number and by name


@pytest.mark.parametrize("prefix", ["", "module._orig_mod."])
@pytest.mark.parametrize("named", [True, False])
def test_param_names_say_whose_state_is_whose(path, prefix, named):
    saved = train(build(lambda named: optim.Adam([(prefix + n, p) for n, p in named])))
    make = optim.Adam if named else unnamed(optim.Adam)
    target = build(lambda named: make(named[2:] + named[:2]), 1)
    zshard.load_sharded(to_file(path, saved), target)
    assert_same(by_name(target), by_name(saved))
    names = target["optim"].param_groups[0].get("param_names")
    assert names == (["1.weight", "1.bias", "0.weight", "0.bias"] if named else None)


def test_param_names_of_the_optimizers_own_making(path):
    def make(named):
        return optim.Adam([(name.upper(), p) for name, p in named])

    target = build(lambda named: make(named[::-1]), 1)
    zshard.load_sharded(to_file(path, saved := train(build(make))), target)
    assert_same(by_name(target), by_name(saved))


def test_param_names_that_are_unknown_here_go_by_order_as_in_torch(path):
    saved = train(build(lambda named: optim.Adam([(f"old.{n}", p) for n, p in named])))
    target = zshard.load_sharded(to_file(path, saved), build(seed=1))
    assert_same(target["optim"].state_dict(), saved["optim"].state_dict())


def test_param_names_let_the_parameters_differ(path):
    file = to_file(path, saved := train(build()))
    fewer = zshard.load_sharded(file, build(lambda named: optim.Adam(named[2:])))
    assert_same(by_name(fewer), by_name(saved) | {"0.weight": None, "0.bias": None})
    with pytest.raises(MismatchError, match="'optim/param_groups/0.weight' is not in"):
        zshard.load_sharded(to_file(path, fewer), build())


def test_param_names_that_repeat_go_only_in_their_order(path):
    def make(named):
        return optim.Adam([(name[2:], p) for name, p in named])

    file = to_file(path, saved := train(build(make)))
    assert_same(by_name(zshard.load_sharded(file, build(make, 1))), by_name(saved))
    with pytest.raises(MismatchError, match="param_names that repeat"):
        zshard.load_sharded(file, build(lambda named: make(named[::-1])))


@pytest.mark.parametrize("groups", [[[0, 1, 2]], [[0, 2], [1, 3]]], ids=["fewer", "regrouped"])
def test_numbers_alone_need_groups_of_the_same_sizes(path, groups):
    file = to_file(path, train(build(unnamed(optim.Adam))))
    target = build(lambda n: optim.Adam([{"params": [n[i][1] for i in g]} for g in groups]), 1)
    with pytest.raises(MismatchError, match=r"in groups of \[4\], but the groups here have"):
        zshard.load_sharded(file, target, strict=False)
    zshard.load_sharded(file, target, select="model")
    assert not target["optim"].state


def test_numbered_state_is_not_passed_over_when_its_groups_are_not_selected(path):
    file = to_file(path, saved := train(build()))
    with pytest.raises(MismatchError, match="select all its 'param_groups'"):
        zshard.load_sharded(file, build(), select="optim/state")
    target = zshard.load_sharded(file, build(), select=["optim/state", "optim/param_groups"])
    assert_same(by_name(target), by_name(saved))


def test_state_loads_even_where_its_settings_are_missing(path):
    zshard.save_sharded(path, saved := train(build()), select=["model", "optim/state"])
    with pytest.warns(zshard.ZshardWarning, match="lacks 'optim/param_groups/0.weight'"):
        target = zshard.load_sharded(path, build(), strict=False)
    assert_same(by_name(target), by_name(saved))


# Old versions


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    ("kind", "newer"),
    [(optim.Adam, {"amsgrad": True}), (optim.RMSprop, {"momentum": 0.9, "centered": True})],
)
def test_an_old_versions_state_is_upgraded_as_in_torch(path, kind, newer, steps_before):
    def make_old(state_dict):
        for key in ("maximize", "foreach", "capturable", "differentiable", *newer):
            del state_dict["param_groups"][0][key]
        for fields in state_dict["state"].values():
            fields["step"] = int(fields["step"])

    file = to_file(path, train(build(unnamed(kind))), make_old)
    ours, theirs = (build(unnamed(kind, maximize=True, **newer), 1) for _ in range(2))
    zshard.load_sharded(file, train(ours, steps_before))
    for key, value in torch.load(file).items():
        theirs[key].load_state_dict(value)
    assert_same(settings(ours), settings(theirs))
    assert_same(by_name(train(ours)), by_name(train(theirs)))


def test_a_setting_that_nothing_supplies_stays(save):
    target = build()
    target["optim"].param_groups[0]["initial_lr"] = 0.5
    assert settings(zshard.load_sharded(save(build()), target))[0]["initial_lr"] == 0.5


# Hooks and subclasses


class Momentum(optim.Optimizer):
    """Its velocity is float32, whatever the parameters are."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.03})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            velocity = self.state[p].setdefault("velocity", torch.zeros(p.shape))
            p.sub_(velocity.lerp_(p.grad.float(), 0.3), alpha=self.param_groups[0]["lr"])


class Overriding(Momentum):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)


class Wrapping(optim.Optimizer):
    def __init__(self, parameters):
        self.inner = Momentum(parameters)
        self.step, self.state_dict = self.inner.step, self.inner.state_dict

    state = property(lambda self: self.inner.state)
    param_groups = property(lambda self: self.inner.param_groups)

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict)


class Reshaping(Momentum):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict["inner"])


def hooked(make, **hooks):
    def with_hooks(named):
        optimizer = make(named)
        for when, hook in hooks.items():
            getattr(optimizer, f"register_{when}_hook")(hook)
        return optimizer

    return with_hooks


HOOKS = ["state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post"]
CUSTOM = {when: hooked(Momentum, **{when: lambda *_: None}) for when in HOOKS}
CUSTOM |= {kind.__name__: kind for kind in (Momentum, Overriding, Wrapping, Reshaping)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("make", CUSTOM.values(), ids=CUSTOM)
def test_moments_keep_their_dtype_through_any_loader(save, make, dtype):
    saved = train(build(make, 0, dtype))
    target = zshard.load_sharded(save(saved), build(make, 1, dtype))
    assert_same(by_name(target), by_name(saved))
    assert_same(train(target)["model"].state_dict(), train(saved)["model"].state_dict())


def test_hooks_change_the_unrounded_state_once_each(save):
    def before(optimizer, state_dict):
        for fields in state_dict["state"].values():
            fields.update(velocity=fields["velocity"] * 3, added=torch.ones(3, dtype=torch.float64))

    def after(optimizer):
        for fields in optimizer.state.values():
            fields["velocity"] += 1

    source = save(saved := train(build(Momentum, 0, torch.bfloat16)))
    make = hooked(Momentum, load_state_dict_pre=before, load_state_dict_post=after)
    target = zshard.load_sharded(source, build(make, 1, torch.bfloat16))
    expected = {
        name: {"velocity": fields["velocity"] * 3 + 1, "added": torch.ones(3).bfloat16()}
        for name, fields in by_name(saved).items()
    }
    assert_same(by_name(target), expected)
    zshard.load_sharded(source, target, select="model")
    assert_same(by_name(target), expected)
    target["optim"].load_state_dict(saved["optim"].state_dict())  # torch's own way casts again
    assert by_name(target)["0.bias"]["velocity"].dtype == torch.bfloat16


def test_hooks_that_pack_the_state_and_the_settings(save):
    def pack(optimizer, state_dict):
        state_dict["state"] = {
            number: {**f, "exp_avg": f["exp_avg"].half(), "exp_avg_sq": f["exp_avg_sq"].flatten()}
            for number, f in state_dict["state"].items()
        }
        state_dict["param_groups"][0]["rate"] = state_dict["param_groups"][0].pop("lr")

    def unpack(optimizer, state_dict):
        for fields in state_dict["state"].values():
            fields["exp_avg_sq"] = fields["exp_avg_sq"].view_as(fields["exp_avg"])
        state_dict["param_groups"][0]["lr"] = state_dict["param_groups"][0].pop("rate")

    make = hooked(optim.Adam, state_dict_post=pack, load_state_dict_pre=unpack)
    saved, theirs = train(build(make)), build(make, 1)
    saved["optim"].param_groups[0]["lr"] = 0.25
    ours = zshard.load_sharded(save(saved), build(make, 1))
    theirs["optim"].load_state_dict(copy.deepcopy(saved["optim"].state_dict()))
    assert_same(settings(ours), settings(theirs))
    assert_same(by_name(ours), by_name(theirs))


class Versioned(Momentum):
    """Its first version saved no number, and a velocity of the other sign."""

    def state_dict(self):
        return {**super().state_dict(), "version": 2}

    def load_state_dict(self, state_dict):
        for fields in state_dict["state"].values() if "version" not in state_dict else ():
            fields["velocity"] = -fields["velocity"]
        super().load_state_dict(state_dict)


@pytest.mark.parametrize(("kind", "sign"), [(Momentum, -1), (Versioned, 1)])
def test_a_loader_sees_what_was_saved_and_no_more(save, kind, sign):
    target = zshard.load_sharded(save(saved := train(build(kind))), build(Versioned))
    assert_same(by_name(target)["1.bias"]["velocity"], sign * by_name(saved)["1.bias"]["velocity"])


def test_a_loader_that_needs_a_key_which_was_not_saved_keeps_its_own(save):
    class Demanding(Versioned):
        def load_state_dict(self, state_dict):
            self.version = state_dict.pop("version")
            Momentum.load_state_dict(self, state_dict)

    target = zshard.load_sharded(save(saved := train(build(Momentum))), build(Demanding))
    assert target["optim"].version == 2
    assert_same(by_name(target), by_name(saved))


def test_a_hook_may_fit_a_file_with_other_groups(path):
    def add_group(optimizer, state_dict):
        (group,) = state_dict["param_groups"]
        state_dict["param_groups"] = [group, {**group, "params": [2, 3]}]

    def in_two_groups(named):
        return optim.Adam([{"params": [p for _, p in half]} for half in (named[:2], named[2:])])

    file = to_file(path, saved := train(build(lambda named: unnamed(optim.Adam)(named[:2]))))
    target = zshard.load_sharded(file, build(hooked(in_two_groups, load_state_dict_pre=add_group)))
    assert_same(by_name(target), by_name(saved))
    with pytest.raises(MismatchError, match="different number of parameter groups"):
        zshard.load_sharded(file, build(hooked(in_two_groups, load_state_dict_pre=lambda *_: None)))


def test_a_hook_may_take_a_state_dict_of_another_shape(save):
    make = hooked(Momentum, load_state_dict_pre=lambda _, state_dict: state_dict["inner"])
    target = zshard.load_sharded(save(saved := train(build(Reshaping))), build(make))
    assert_same(by_name(target), by_name(saved))


def test_a_state_dict_of_its_own_shape_loads_whole_into_a_partly_used_optimizer(save):
    target = train(build(Reshaping, 1))
    del target["optim"].state[target["model"][0].bias]
    zshard.load_sharded(save(saved := train(build(Reshaping))), target)
    assert_same(by_name(target), by_name(saved))


# Unusual state


@pytest.mark.parametrize("kind", [optim.Adam, Overriding])
def test_state_under_keys_that_are_not_parameters(save, kind):
    shared = {"count": 3, 99: {"scale": torch.rand(2)}, ("layer", 0): [1.5]}
    saved, target = train(build(kind)), build(kind, 1)
    saved["optim"].state.update(shared)
    target["optim"].state["stale"] = 1
    zshard.load_sharded(save(saved), target)
    found = {k: v for k, v in target["optim"].state.items() if not isinstance(k, torch.Tensor)}
    assert_same(found, shared)
    assert_same(by_name(target), by_name(saved))


@pytest.mark.parametrize("kind", [Momentum, Overriding])
def test_state_of_any_structure(save, kind):
    saved, tied = build(kind), torch.rand(3)
    nested = {"past": [tied, None, (torch.arange(2), "two")], "by": {1: tied}, "mode": "slow"}
    values = [nested, torch.rand(3), [torch.rand(3, 3), 2], {}]
    saved["optim"].state.update(zip(saved["model"].parameters(), values, strict=True))
    source = save(saved)
    for target in (build(kind, 1), train(build(kind, 1))):
        assert_same(found := by_name(zshard.load_sharded(source, target)), by_name(saved))
        assert found["0.weight"]["past"][0] is found["0.weight"]["by"][1]


def test_a_field_of_the_users_own_may_have_any_shape_but_a_moment_may_not(path):
    saved = train(build())
    fields = by_name(saved)["0.weight"]
    fields["norms"] = torch.rand(7)
    assert_same(by_name(zshard.load_sharded(to_file(path, saved), build())), by_name(saved))
    fields["exp_avg"] = torch.rand(7)
    with pytest.raises(MismatchError, match=r"state for a parameter of shape \(3, 3\)"):
        zshard.load_sharded(to_file(path, saved), build())


def test_nested_state_in_the_flattened_layout(path):
    saved = train(build(optim.SGD))
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    _, flat = get_state_dict(saved["model"], saved["optim"], options=options)
    zshard.save_sharded(path, {"optim": flat | {"state.0.bias.slow.mean": torch.ones(3)}})
    target = zshard.load_sharded(path, build(optim.SGD), select="optim")
    assert_same(by_name(target)["0.bias"], {"slow": {"mean": torch.ones(3)}})


def resume_nested_state(rank, path):
    def make():
        model = parallelise(Model(), "fsdp2", rank, 2)
        return {"model": model, "optim": Momentum(model.parameters())}

    saved, target = make(), make()
    weight = saved["model"].head.weight.detach()
    saved["optim"].state.update({saved["model"].head.weight: {"past": [weight * 2]}, "rank": rank})
    with pytest.warns(zshard.ZshardWarning) if rank == 0 else warnings.catch_warnings():
        warnings.simplefilter("always")
        zshard.save_sharded(path, saved)
    (found,) = by_name(zshard.load_sharded(path, target))["head.weight"]["past"]
    assert_same(found.to_local(), weight.to_local() * 2)
    assert target["optim"].state["rank"] == rank


def test_nested_state_is_sharded_and_each_rank_gets_its_own_shared_state(path):
    run_ranks(2, resume_nested_state, path)


def test_merged_optimizers_cannot_share_a_parameter(path):
    state = build(lambda named: Merged([optim.Adam(named), optim.SGD(named[:1])]))
    with pytest.raises(MismatchError, match="give each optimizer its own key"):
        zshard.save_sharded(path, state)


# Groups


def grouped(sizes, lr=lambda index: 1.0):
    def make(named):
        parameters = (p for _, p in named)
        groups = [{"params": list(itertools.islice(parameters, size))} for size in sizes]
        return optim.SGD([group | {"lr": lr(index)} for index, group in enumerate(groups)])

    return make


def scheduled(state):
    return state | {"sched": optim.lr_scheduler.ExponentialLR(state["optim"], 0.75)}


def rates(state):
    return [float(group["lr"]) for group in state["optim"].param_groups]


def through_dcp(path, state):
    """The rates that dcp.load gives the groups."""
    names = {p: name for name, p in state["model"].named_parameters()}
    groups = [g | {"params": [names[p] for p in g["params"]]} for g in state["optim"].param_groups]
    dcp.load(target := {"optim": {"param_groups": groups}}, storage_reader=zshard.dcp.Reader(path))
    for loaded, own in zip(
        target["optim"]["param_groups"], state["optim"].param_groups, strict=True
    ):
        assert loaded["params"] == [names[p] for p in own["params"]]
    return [float(group["lr"]) for group in target["optim"]["param_groups"]]


EMPTIES = [(0, 4), (4, 0), (2, 0, 2), (0, 0, 1, 0, 3), (0,)]


@pytest.mark.parametrize("sizes", EMPTIES, ids=str)
def test_an_empty_group_keeps_its_settings_and_its_schedule(save, sizes):
    saved = train(scheduled(build(grouped(sizes, lambda index: 0.1 / (index + 1)))))
    target = zshard.load_sharded(save(saved), scheduled(build(grouped(sizes))))
    assert_same(settings(train(target)), settings(train(saved)))


@pytest.mark.parametrize("sizes", EMPTIES, ids=str)
def test_dcp_reads_an_empty_groups_settings(path, sizes):
    zshard.save_sharded(path, saved := build(grouped(sizes, lambda index: 0.1 / (index + 1))))
    assert through_dcp(path, build(grouped(sizes))) == rates(saved)


@pytest.mark.parametrize(
    ("saved", "target", "expected"),
    [((0, 2, 2), (2, 2, 0), [2, 3, 1]), ((2, 2), (2, 0), [1, 2])],
    ids=["moved", "emptied"],
)
@pytest.mark.parametrize("number", [float, torch.tensor])
def test_a_group_that_is_empty_in_another_place(path, saved, target, expected, number):
    zshard.save_sharded(path, build(grouped(saved, lambda index: number(index + 1.0))))
    make = grouped(target, lambda index: number(0.0))
    assert rates(zshard.load_sharded(path, build(make))) == expected
    assert through_dcp(path, build(make)) == expected


def test_an_empty_group_that_moved_would_confuse_a_scheduler(path):
    zshard.save_sharded(path, scheduled(build(grouped((0, 4)))))
    with pytest.warns(zshard.ZshardWarning, match="another order"):
        zshard.load_sharded(path, scheduled(build(grouped((4, 0)))))


def test_a_checkpoint_without_its_empty_groups_leaves_them_as_they_are(path):
    saved = build(grouped((0, 4), lambda index: 0.5))
    zshard.save_sharded(path, saved, select=["model", "optim/state", "optim/param_groups"])
    assert rates(zshard.load_sharded(path, build(grouped((0, 4))))) == [1.0, 0.5]


def test_a_tensor_rate_is_filled_in_place_unless_groups_that_share_it_differ(save):
    saved = build(grouped((2, 2), lambda index: torch.tensor(index + 1.0)))
    shared = torch.tensor(0.0)
    target = zshard.load_sharded(save(saved), build(grouped((2, 2), lambda index: shared)))
    assert rates(target) == [1.0, 2.0]
    assert target["optim"].param_groups[0]["lr"] is shared


@pytest.mark.parametrize(
    "betas",
    [
        (torch.tensor(0.9), torch.tensor(0.900001)),
        (np.array([0.9]), np.array([0.9 + 1e-12])),  # NumPy prints these alike
        (np.zeros(2001), np.eye(1, 2001, 1000)[0]),  # and these
    ],
)
def test_settings_that_differ_only_in_a_tensors_last_digit_cannot_share_a_group(path, betas):
    saved = build(grouped((2, 2)))
    for group, beta in zip(saved["optim"].param_groups, betas, strict=True):
        group["betas"] = (beta,)
    zshard.save_sharded(path, saved)
    with pytest.raises(MismatchError, match="saved with different 'betas'"):
        zshard.load_sharded(path, build(grouped((4,))))
