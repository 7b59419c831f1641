"""Optimizers, schedulers and other objects with state."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer

import zshard
from tests.models import Model, parallelise, train, training_state
from tests.ranks import run_ranks
from tests.support import assert_same
from tests.torch_versions import needs_torch
from zshard import Merged, MismatchError, PerRank


def step(model, *optimizers):
    def loss():
        model.zero_grad()
        value = sum(p.square().sum() for p in model.parameters())
        value.backward()
        return value

    for optimizer in optimizers:
        optimizer.step(loss)


def states(*optimizers):
    return [
        dict(o.state.get(p, {})) for o in optimizers for g in o.param_groups for p in g["params"]
    ]


def with_optimizer(make, seed=0):
    model = Model(seed)
    return {"model": model, "optim": make(model.parameters())}


OPTIMIZERS = {
    "AdamW": lambda p: torch.optim.AdamW(p, amsgrad=True),
    "fused": lambda p: torch.optim.Adam(p, lr=torch.tensor(0.01), fused=True),
    "SGD": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    "stateless": lambda p: torch.optim.SGD(p, 0.1),
    "Adafactor": torch.optim.Adafactor,
    "Adagrad": torch.optim.Adagrad,
    "NAdam": torch.optim.NAdam,
    "LBFGS": lambda p: torch.optim.LBFGS(p, 0.01, max_iter=3),
}


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_fresh_optimizer_resumes_exactly(path, make):
    saved = with_optimizer(make)
    step(*saved.values())
    saved["optim"].param_groups[0]["lr"] *= 0.5
    zshard.save_sharded(path, saved)
    resumed = zshard.load_sharded(path, with_optimizer(make, 1))
    assert_same(states(resumed["optim"]), states(saved["optim"]))
    for state in (saved, resumed):
        step(*state.values())
    assert_same(resumed["model"].state_dict(), saved["model"].state_dict())


def test_saving_a_fresh_optimizer_leaves_it_fresh_and_loading_it_makes_one_fresh(path):
    fresh, used = with_optimizer(torch.optim.AdamW), with_optimizer(torch.optim.AdamW)
    zshard.save_sharded(path, fresh)
    assert not fresh["optim"].state
    step(*used.values())
    assert not zshard.load_sharded(path, used)["optim"].state


def test_moments_keep_their_stored_dtype_and_are_named_by_parameter(path):
    saved = with_optimizer(torch.optim.AdamW)
    step(*saved.values())
    zshard.save_sharded(path, saved)
    assert zshard.open(path)["optim/state/layers.1.up.weight/exp_avg"].shape == (14, 10)
    model = Model().bfloat16()
    optimizer = torch.optim.AdamW(reversed(list(model.parameters())))
    zshard.load_sharded(path, {"model": model, "optim": optimizer})
    assert_same(states(optimizer)[::-1], states(saved["optim"]))


def test_an_optimizer_may_span_modules_but_not_stray_from_them(path):
    def build():
        pair = {"a": nn.Linear(2, 2), "b": nn.Linear(2, 3)}
        return {**pair, "optim": torch.optim.Adam(nn.ModuleDict(pair).parameters())}

    saved = build()
    step(nn.ModuleList([saved["a"], saved["b"]]), saved["optim"])
    zshard.save_sharded(path, saved)
    assert "optim/state/b/weight/exp_avg" in zshard.open(path)
    assert_same(states(zshard.load_sharded(path, build())["optim"]), states(saved["optim"]))
    del saved["b"]
    with pytest.raises(MismatchError, match="in no module of the state"):
        zshard.save_sharded(f"{path}-2", saved)


def test_parameters_saved_with_different_settings_cannot_share_a_group(path):
    zshard.save_sharded(path, training_state(Model()))
    with pytest.raises(MismatchError, match="saved with different 'weight_decay'"):
        zshard.load_sharded(path, with_optimizer(torch.optim.AdamW))


def stage_state(stage):
    model = Model().as_stage(stage)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), lr=0.1 * (stage + 1))}


def save_stages(rank, path):
    state = stage_state(rank)
    step(*state.values())
    zshard.save_sharded(path, state)
    fresh = stage_state(rank)
    fresh["optim"].param_groups[0]["lr"] = 0
    zshard.load_sharded(path, fresh)
    assert fresh["optim"].param_groups[0]["lr"] == 0.1 * (rank + 1)
    assert_same(states(fresh["optim"]), states(state["optim"]))
    return states(state["optim"])


def test_stages_with_different_first_groups_restore_also_onto_one_rank(path):
    expected = run_ranks(2, save_stages, path)
    stages = [stage_state(0), stage_state(1)]
    for stage in stages:
        stage["optim"].param_groups[0]["lr"] = 0
    merged = {key: Merged([stage[key] for stage in stages]) for key in ("model", "optim")}
    zshard.load_sharded(path, merged)
    assert [stage["optim"].param_groups[0]["lr"] for stage in stages] == [0.1, 0.2]
    assert_same([states(stage["optim"]) for stage in stages], expected)

    zshard.save_sharded(f"{path}-merged", merged)
    model = Model(1)
    groups = [
        {"params": [*first.parameters(), *second.parameters()]}
        for first, second in ((model.embed, model.layers["0"]), (model.layers["1"], model.head))
    ]
    whole = zshard.load_sharded(
        f"{path}-merged", {"model": model, "optim": torch.optim.AdamW(groups)}
    )
    assert_same(states(whole["optim"]), expected[0] + expected[1])


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_merged_optimizers_of_different_kinds(path):
    def build(seed):
        model = Model(seed)
        muon = torch.optim.Muon([p for p in model.parameters() if p.ndim == 2])
        return model, muon, torch.optim.AdamW([p for p in model.parameters() if p.ndim != 2])

    (model, *saved), (other, *fresh) = build(0), build(1)
    step(model, *saved)
    zshard.save_sharded(path, {"model": model, "optim": Merged(saved)})
    zshard.load_sharded(path, {"model": other, "optim": Merged(fresh)})
    assert_same(states(*fresh), states(*saved))


def test_merged_refuses_clashes_and_mixtures(path):
    with pytest.raises(MismatchError, match="different values for 'weight'"):
        zshard.save_sharded(path, Merged([nn.Linear(2, 2), nn.Linear(2, 2)]))
    with pytest.raises(zshard.UnsupportedValueError, match="list of modules"):
        Merged([nn.Linear(2, 2), 3])


@pytest.mark.parametrize("layout", ["listed", "flattened", "numbered"])
def test_other_layouts_of_an_optimizers_state(path, layout):
    saved = training_state(Model())
    train(saved, 2)
    options = StateDictOptions(flatten_optimizer_state_dict=layout == "flattened")
    weights, moments = get_state_dict(saved["model"], saved["optim"], options=options)
    moments = saved["optim"].state_dict() if layout == "numbered" else moments
    zshard.save_sharded(path, {"model": weights, "optim": moments})
    fresh = training_state(Model(1))
    zshard.load_sharded(path, {"model": fresh["model"], "optim": fresh["optim"]})
    assert_same(
        fresh["optim"].state_dict()["state"],
        dict(sorted(saved["optim"].state_dict()["state"].items())),
    )
    assert (
        fresh["optim"].state_dict()["param_groups"] == saved["optim"].state_dict()["param_groups"]
    )


class Counting(torch.optim.SGD):
    calls = 0

    def state_dict(self):
        return {**super().state_dict(), "calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
        super().load_state_dict(state)


def test_a_custom_optimizers_own_state(path):
    saved = with_optimizer(Counting)
    saved["optim"].calls, saved["optim"].state["warmup"] = 3, 4
    zshard.save_sharded(path, saved)
    optimizer = zshard.load_sharded(path, with_optimizer(Counting))["optim"]
    assert (optimizer.calls, optimizer.state["warmup"]) == (3, 4)


def resume_sharded_optimizer(rank, path, kind):
    def build(seed):
        model = parallelise(Model(seed), "ddp", rank, 2)
        if kind == "zero":
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
        else:
            optimizer = torch.optim.Adafactor(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        rng = PerRank(torch.default_generator)
        return {"model": model, "optim": optimizer, "sched": schedule, "step": 0, "rng": rng}

    train(state := build(0), 2)
    zshard.save_sharded(path, state)
    assert train(state, 3) == train(zshard.load_sharded(path, build(1)), 3)


@pytest.mark.parametrize("kind", ["zero", "adafactor"])
def test_state_under_ddp_that_is_not_laid_out_like_its_parameter(path, kind):
    run_ranks(2, resume_sharded_optimizer, path, kind)


def test_scalers_schedulers_and_generators(path):
    def build(seed):
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
        schedules = torch.optim.lr_scheduler
        return {
            "scaler": torch.amp.GradScaler("cpu", init_scale=2.0**seed),
            "plateau": schedules.ReduceLROnPlateau(optimizer, patience=seed),
            "chain": schedules.SequentialLR(
                optimizer,
                [schedules.LinearLR(optimizer), schedules.MultiStepLR(optimizer, [seed])],
                [seed],
            ),
            "torch": torch.Generator().manual_seed(seed),
            "numpy": np.random.default_rng(seed),
            "legacy": np.random.RandomState(seed),
            "python": PerRank(random.Random(seed)),
        }

    def summary(state):
        draws = [state["numpy"].random(), state["legacy"].rand(), state["python"].value.random()]
        objects = [state[name].state_dict() for name in ("scaler", "plateau", "chain")]
        return [*draws, torch.rand(1, generator=state["torch"]), *copy.deepcopy(objects)]

    zshard.save_sharded(path, build(3))
    assert_same(summary(zshard.load_sharded(path, build(4))), summary(build(3)))
    with pytest.raises(MismatchError, match="kind of generator"):
        zshard.load_sharded(path, {"numpy": torch.Generator()})


class Delegating(torch.optim.Optimizer):
    """As SAM does, it keeps its state in another optimizer."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.optimizer = torch.optim.Adam(self.param_groups)
        self.step = self.optimizer.step

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)
        self.param_groups = self.optimizer.param_groups


class Nesting(Delegating):
    """As Lookahead does, it has a state dict of its own shape."""

    def state_dict(self):
        return {"fast": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["fast"])


@pytest.mark.parametrize("kind", [Delegating, Nesting])
def test_optimizers_that_wrap_another(path, kind):
    saved = with_optimizer(kind)
    step(*saved.values())
    zshard.save_sharded(path, saved)
    assert_same(
        states(zshard.load_sharded(path, with_optimizer(kind))["optim"].optimizer),
        states(saved["optim"].optimizer),
    )


def test_another_kind_of_optimizer(path):
    zshard.save_sharded(path, with_optimizer(torch.optim.SGD))
    with pytest.raises(MismatchError, match="another kind of optimizer, which has no 'betas'"):
        zshard.load_sharded(path, with_optimizer(torch.optim.AdamW))


@needs_torch("2.7", "AdamW as a flag of Adam")
def test_adamw_stays_adamw_with_the_settings_of_adam(path):
    zshard.save_sharded(path, with_optimizer(torch.optim.Adam))
    adamw = zshard.load_sharded(path, with_optimizer(torch.optim.AdamW))["optim"]
    assert adamw.param_groups[0]["decoupled_weight_decay"]


def test_groups_in_another_order_would_confuse_a_scheduler(path):
    zshard.save_sharded(path, training_state(Model()))
    state = training_state(Model())
    state["optim"].param_groups.reverse()
    with pytest.warns(zshard.ZshardWarning, match="another order"):
        zshard.load_sharded(path, state)


def resume_after_evaluating(rank, path):
    state = training_state(parallelise(Model(), "fsdp2", rank, 2))
    train(state, 1)
    state = {"optim": state["optim"], **state}
    for verb in (zshard.save_sharded, zshard.load_sharded):
        with torch.no_grad():
            state["model"](torch.zeros(1, 1, dtype=torch.long))
        verb(path, state)
    with pytest.warns(zshard.ZshardWarning, match="lacks their modules"):
        zshard.load_sharded(path, {"model": parallelise(Model().as_stage(0), "fsdp2", rank, 2)})


def test_fsdp2_after_a_forward_with_no_backward(path):
    run_ranks(2, resume_after_evaluating, path)
    assert zshard.open(path)["model/head.weight"].chunks[0] == (12, 11)
