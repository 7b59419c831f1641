"""Each of torch's optimizers and schedulers loads as its own load_state_dict would load it."""

import copy
import inspect

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

import zshard
from tests.support import assert_same
from zshard.handlers.torch.optimizer_states import MOMENTS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")

COMMON = [{}, {"foreach": True, "maximize": True, "weight_decay": 0.1}]
TENSOR_LR = {"lr": torch.tensor(0.01)}
FUSED = {"fused": True}
OPTIONS = {
    "ASGD": [*COMMON, {"t0": 1}],
    "Adadelta": COMMON,
    "Adafactor": [*COMMON, TENSOR_LR],
    "Adagrad": [*COMMON, FUSED, {"initial_accumulator_value": 0.5, "lr_decay": 0.1}],
    "Adam": [*COMMON, FUSED | TENSOR_LR, {"betas": (torch.tensor(0.8), torch.tensor(0.9))}],
    "AdamW": [*COMMON, FUSED, TENSOR_LR, {"amsgrad": True}],
    "Adamax": COMMON,
    "LBFGS": [
        {"max_iter": 3, "history_size": 2},
        {"max_iter": 2, "line_search_fn": "strong_wolfe"},
    ],
    "Muon": [
        {"ns_steps": 1},
        {"ns_steps": 1, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
    ],
    "NAdam": [*COMMON, {"decoupled_weight_decay": True, "weight_decay": 0.1}],
    "RAdam": COMMON,
    "RMSprop": [*COMMON, {"centered": True, "momentum": 0.9}],
    "Rprop": [{}, {"foreach": True, "maximize": True, "etas": (0.4, 1.3)}],
    "SGD": [*COMMON, {"momentum": 0.9, "nesterov": True}, FUSED | {"momentum": 0.9}],
    "SparseAdam": [{}, {"maximize": True}],
}


def halves(optimizer):
    return [lr_scheduler.ConstantLR(optimizer, 0.5, 2), lr_scheduler.ExponentialLR(optimizer, 0.9)]


class Decay:
    """A scheduler saves the attributes of a callable object, though not a function."""

    def __init__(self, rate):
        self.rate = rate

    def __call__(self, epoch):
        return self.rate**epoch


SCHEDULERS = {
    "ChainedScheduler": lambda o: [halves(o)],
    "ConstantLR": lambda o: [o, 0.5, 4],
    "CosineAnnealingLR": lambda o: [o, 5],
    "CosineAnnealingWarmRestarts": lambda o: [o, 2, 2],
    "CyclicLR": lambda o: [o, 0.001, [0.1, 0.2, 0.3], 2, None, "triangular2"],
    "ExponentialLR": lambda o: [o, 0.5],
    "LambdaLR": lambda o: [o, [Decay(0.9), lambda epoch: 1 / (1 + epoch), Decay(0.5)]],
    "LinearLR": lambda o: [o],
    "MultiStepLR": lambda o: [o, [1, 4, 4]],
    "MultiplicativeLR": lambda o: [o, Decay(0.9)],
    "OneCycleLR": lambda o: [o, [0.1, 0.2, 0.3], 10],
    "PolynomialLR": lambda o: [o, 8, 2.0],
    "ReduceLROnPlateau": lambda o: [o, "max", 0.5, 1],
    "SWALR": lambda o: [o, 0.001],
    "SequentialLR": lambda o: [o, halves(o), [4]],
    "StepLR": lambda o: [o, 2],
}
NOT_COVERED = {
    "Optimizer": "the abstract base",
    "LRScheduler": "the abstract base",
    "_LRScheduler": "an old name of the abstract base",
}


def subclasses(base, *modules):
    classes = (each for module in modules for each in inspect.getmembers(module, inspect.isclass))
    return {name: kind for name, kind in classes if issubclass(kind, base)}


OPTIMIZER_CLASSES = subclasses(optim.Optimizer, optim)
SCHEDULER_CLASSES = subclasses(lr_scheduler.LRScheduler, lr_scheduler, swa_utils)


def test_every_class_is_covered():
    assert OPTIMIZER_CLASSES.keys() <= OPTIONS.keys() | NOT_COVERED.keys()
    assert SCHEDULER_CLASSES.keys() <= SCHEDULERS.keys() | NOT_COVERED.keys()


def build(name, options, seed):
    torch.manual_seed(seed)
    shapes = [(3, 2), (3, 2), (2, 2) if name == "Muon" else (2,)]
    model = nn.ParameterList(torch.randn(shape) for shape in shapes)
    first, *others = model
    groups = [{"params": [first]}, {"params": []}, {"params": others}]
    optimizer = OPTIMIZER_CLASSES[name](
        model if name == "LBFGS" else groups, **copy.deepcopy(options)
    )
    return {"model": model, "optim": optimizer}


def train(state, steps):
    model, optimizer, scheduler = state["model"], state["optim"], state.get("sched")

    def closure():
        model.zero_grad()
        loss = sum((p**4).sum() for p in model)
        loss.backward()
        for p in model if isinstance(optimizer, optim.SparseAdam) else ():
            p.grad = p.grad.to_sparse()
        return loss.detach()

    for _ in range(steps):
        loss = optimizer.step(closure)
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step(loss)
        elif scheduler is not None:
            scheduler.step()


def state_dicts(state):
    found = copy.deepcopy({key: dict(value.state_dict()) for key, value in state.items()})
    groups = found["optim"]["param_groups"]
    groups[:] = [dict(sorted(group.items())) for group in groups]
    return found


def assert_loads_as_in_torch(tmp_path, saved, make):
    torch.save(state_dicts(saved), tmp_path / "state.pt")
    zshard.save_sharded(tmp_path / "checkpoint", saved)
    reference = make()
    for key, value in state_dicts(saved).items():
        reference[key].load_state_dict(value)
    loaded = state_dicts(reference)
    train(reference, 3)
    for source, steps_before in (("checkpoint", 0), ("state.pt", 0), ("checkpoint", 1)):
        train(target := make(), steps_before)
        zshard.load_sharded(tmp_path / source, target)
        assert_same(state_dicts(target), loaded, source)
        train(target, 3)
        assert_same(state_dicts(target), state_dicts(reference), source)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param(name, options, id="-".join([name, *options]))
        for name in sorted(OPTIONS.keys() & OPTIMIZER_CLASSES.keys())
        for options in OPTIONS[name]
    ],
)
def test_an_optimizer_loads_as_in_torch(tmp_path, name, options):
    saved = build(name, options, 0)
    for index, group in enumerate(saved["optim"].param_groups):
        group["lr"] = group["lr"] / (2 + index)
    train(saved, 2)
    assert_loads_as_in_torch(tmp_path, saved, lambda: build(name, options, 1))
    fields = (each for state in saved["optim"].state.values() for each in state.items())
    shaped = {field for field, value in fields if isinstance(value, torch.Tensor) and value.ndim}
    assert name == "LBFGS" or shaped <= MOMENTS


@pytest.mark.parametrize("lr", [{"lr": 0.01}, TENSOR_LR], ids=["float", "tensor"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_loads_as_in_torch(tmp_path, name, lr):
    def make(seed=1):
        state = build("SGD", {"momentum": 0.9, **lr}, seed)
        return state | {"sched": SCHEDULER_CLASSES[name](*SCHEDULERS[name](state["optim"]))}

    train(saved := make(0), 3)
    if callable(saved["sched"].state_dict().get("anneal_func")):
        pytest.skip("this torch's SWALR has a function in its state, which only pickle can save")
    group = saved["optim"].param_groups[0]
    if isinstance(group["lr"], torch.Tensor) and group["lr"] is group.get("initial_lr"):
        # An old SequentialLR makes the two one tensor. load_state_dict parts that from the
        # scheduler's, and so strays from the run that it resumes.
        zshard.save_sharded(tmp_path / "checkpoint", saved)
        train(target := zshard.load_sharded(tmp_path / "checkpoint", make()), 3)
        train(saved, 3)
        assert_same(state_dicts(target), state_dicts(saved))
        return
    assert_loads_as_in_torch(tmp_path, saved, make)
