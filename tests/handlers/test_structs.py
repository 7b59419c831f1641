"""Dataclasses, namespaces and enums are stored as plain data, and a target gives the type back."""

import enum
from argparse import Namespace
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import zshard
from tests.support import assert_same
from zshard import MismatchError, UnsupportedValueError, ZshardWarning


class Phase(enum.Enum):
    WARM = "warm"
    STEADY = (1, 2.5)
    CODE = nn.ReLU  # this value cannot be stored, so the name is


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Mode(enum.StrEnum):
    MIN = "min"
    MAX = "max"


class Parts(enum.Flag):
    MODEL = 1
    OPTIM = 2


@dataclass(frozen=True, slots=True)
class Schedule:
    steps: int = 0
    mode: Mode = Mode.MIN


@dataclass
class Stage:
    width: int

    def __post_init__(self):
        self.half = self.width // 2


@dataclass(slots=True)
class Config:
    lr: float = 0.0
    schedule: Schedule = Schedule()
    best: "Schedule | None" = None
    stages: list[Stage] = field(default_factory=list)
    levels: dict[Mode, tuple[Level, ...]] = field(default_factory=dict)
    late: "Unresolvable" = field(init=False)  # noqa: F821


def full_config():
    config = Config(0.1, Schedule(5, Mode.MAX), Schedule(3), [Stage(4), Stage(8)])
    config.levels, config.late = {Mode.MAX: (Level.HIGH, Level.LOW)}, 7
    return config


def assert_typed(loaded, expected):
    assert repr(loaded) == repr(expected)  # an IntEnum is equal to its number


@pytest.mark.parametrize(
    ("value", "plain", "target"),
    [
        (Phase.WARM, "warm", Phase.CODE),
        (Phase.STEADY, (1, 2.5), Phase.WARM),
        (Phase.CODE, "CODE", Phase.WARM),
        (Level.HIGH, 2, Level.LOW),
        (Mode.MAX, "max", Mode.MIN),
        (Parts.MODEL | Parts.OPTIM, 3, Parts(0)),
        (None, None, Mode.MIN),
        (None, None, Schedule()),
        ([Level.HIGH, Level.LOW], [2, 1], [Level.LOW]),
        ((Mode.MAX, 1, Level.LOW), ("max", 1, 1), (Mode.MIN, 0, Level.HIGH)),
        ({Level.HIGH}, {2}, {Level.LOW}),
        ({Phase.WARM: Level.LOW}, {"warm": 1}, {Phase.CODE: Level.HIGH}),
        (Schedule(5, Mode.MAX), {"steps": 5, "mode": "max"}, Schedule()),
        ([Stage(2), Stage(4)], [{"width": 2}, {"width": 4}], [Stage(0)]),
        ([Stage(2)], [{"width": 2}], [Stage(0), Stage(1)]),
        (Namespace(a=1, b=Mode.MAX), {"a": 1, "b": "max"}, Namespace(a=0, b=Mode.MIN)),
        ({"a": Level.HIGH, "n": 1}, {"a": 2, "n": 1}, {"a": Level.LOW}),
        ({(Level.HIGH, 1): 1}, {(2, 1): 1}, {(Level.LOW, 0): 0}),
        ({"a": Stage(2), "n": 1}, {"a": {"width": 2}, "n": 1}, {"a": Stage(0)}),
        ({"a": Stage(2), "b": Stage(4)}, {"a": {"width": 2}, "b": {"width": 4}}, {"a": Stage(0)}),
        ([Stage(2), Stage(4)], [{"width": 2}, {"width": 4}], [Stage(0)] * 2),
        (SimpleNamespace(a=1), {"a": 1}, SimpleNamespace()),
    ],
    ids=lambda value: type(value).__name__,
)
def test_plain_data_is_stored_and_the_target_gives_the_type(path, value, plain, target):
    zshard.save_sharded(path, {"x": value}, attrs={"x": value})
    assert_same(zshard.load_sharded(path), {"x": plain})
    assert_same(zshard.open(path).attrs, {"x": plain})
    assert_typed(zshard.load_sharded(path, {"x": target})["x"], value)


def test_annotations_give_the_types_that_a_new_target_lacks(path):
    zshard.save_sharded(path, full_config())
    zshard.load_sharded(path, config := Config())
    assert_typed(config, full_config())
    assert [stage.half for stage in config.stages] == [2, 4]
    assert Config().schedule == Schedule()


@dataclass
class Scores:
    values: torch.Tensor

    def __post_init__(self):
        self.total = self.values.sum().item()


@dataclass
class History:
    best: Scores | None = None
    by_step: dict[int, Scores] = field(default_factory=dict)


def test_a_new_dataclass_is_constructed_from_the_loaded_tensors(path):
    first, second, third = (Scores(torch.full((50,), number)) for number in (1.0, 2.0, 3.0))
    zshard.save_sharded(path, {"h": History(first, {7: second}), "all": [first, third]})
    loaded = zshard.load_sharded(path, {"h": History(), "all": [Scores(torch.zeros(50))]})
    found = loaded["h"].best, loaded["h"].by_step[7], loaded["all"][1]
    assert [scores.total for scores in found] == [50, 100, 150]


@pytest.mark.parametrize("select", [None, "b"])
def test_a_dataclass_under_two_names_stays_one_if_its_values_agree(path, select):
    zshard.save_sharded(path, {"a": Stage(2), "b": Stage(2)})
    loaded = zshard.load_sharded(path, dict.fromkeys("ab", stage := Stage(0)), select=select)
    assert loaded["a"] is loaded["b"] is stage and stage.width == 2


class Lenient(enum.Enum):
    DEFAULT = 0

    @classmethod
    def _missing_(cls, value):
        return cls.DEFAULT


@dataclass
class Either:
    choice: Level | Parts | None = None


@pytest.mark.parametrize(
    ("saved", "target", "message"),
    [
        (7, Lenient.DEFAULT, "7, which is no Lenient"),
        (Either(Parts.OPTIM), Either(), "could be a Level or a Parts"),
    ],
)
def test_no_member_is_guessed(path, saved, target, message):
    zshard.save_sharded(path, {"x": saved})
    with pytest.raises(MismatchError, match=message):
        zshard.load_sharded(path, {"x": target})


def test_a_name_that_is_another_members_value_is_not_stored(path):
    kind = enum.Enum("Activation", {"RELU": nn.ReLU, "NAMED": "RELU"})
    with pytest.raises(UnsupportedValueError, match="the value of another member"):
        zshard.save_sharded(path, {"x": kind.RELU})


def test_a_module_that_is_not_a_field_is_not_left_out_silently(path):
    (stage := Stage(2)).model = nn.Linear(2, 2)
    with pytest.warns(ZshardWarning, match="not fields of Stage: 'model'"):
        zshard.save_sharded(path, {"stage": stage})


@dataclass(frozen=True)
class Run:
    optim: torch.optim.Optimizer
    model: nn.Module
    counts: dict
    step: int = 0


def run(seed, step):
    torch.manual_seed(seed)
    model = nn.Linear(2, 2)
    counts = {Phase.WARM: np.full(2, seed), Level.LOW: Namespace(seen=torch.rand(2))}
    return Run(torch.optim.Adam(model.parameters()), model, counts, step)


@pytest.mark.parametrize("wrap", [lambda run: run, lambda run: {"optim": run.optim, "run": run}])
def test_what_a_frozen_dataclass_holds_is_loaded_in_place(path, wrap):
    old, new = run(0, 5), run(1, 0)
    old.model(torch.ones(2)).sum().backward()
    old.optim.step()
    zshard.save_sharded_async(path, wrap(old)).result()
    seen = new.counts[Level.LOW].seen
    loaded = zshard.load_sharded(path, wrap(new))
    loaded = loaded if isinstance(loaded, Run) else loaded["run"]
    assert (loaded.step, new.step) == (5, 0) and loaded.model is new.model
    assert_same(new.model.state_dict(), old.model.state_dict())
    assert_same(new.optim.state_dict(), old.optim.state_dict())
    assert_same(seen, old.counts[Level.LOW].seen)
    assert_same(new.counts[Phase.WARM], old.counts[Phase.WARM])


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"steps": 1, "mode": "mean"}, "'x/mode' is stored as 'mean', which is no Mode"),
        ({"steps": 1}, "'x/mode' is not in the checkpoint"),
        ({"steps": 1, "mode": "max", "more": 0}, "'x/more' is stored, but Schedule has no such"),
        (3, "'x' is stored as a int, not as a Schedule"),
    ],
)
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x]])
def test_data_that_does_not_fit_the_type_changes_nothing(path, stored, message, wrap):
    zshard.save_sharded(path, {"args": {"lr": 1}, "x": wrap(stored)})
    with pytest.raises(MismatchError, match=message.replace("'x", "'x(/0)?")):
        zshard.load_sharded(path, {"args": (args := Namespace(lr=0)), "x": wrap(Schedule())})
    assert args.lr == 0


def test_without_strict_the_fields_in_common_are_loaded(path):
    zshard.save_sharded(path, {"x": {"steps": 1, "more": 0}})
    with pytest.warns(ZshardWarning, match="lacks 'x/mode'.*lacks 'x/more'"):
        loaded = zshard.load_sharded(path, {"x": Schedule(0, Mode.MAX)}, strict=False)
    assert loaded == {"x": Schedule(1, Mode.MAX)}


def test_select_reaches_fields(path):
    args = Namespace(lr=0.1, seed=3, log=print)
    with pytest.raises(UnsupportedValueError, match="'args/log'"):
        zshard.save_sharded(path, {"args": args})
    zshard.save_sharded(path, {"args": args}, select=["args/lr", "args/seed"])
    zshard.load_sharded(path, {"args": (own := Namespace(lr=0, seed=0, log=len))}, select="*lr")
    assert own == Namespace(lr=0.1, seed=0, log=len)


@pytest.mark.parametrize("select", ["w", "*w"])
def test_a_namespace_that_contains_itself_can_be_left_out(path, select):
    args = Namespace()
    args.parent = Namespace(child=args)
    with pytest.raises(UnsupportedValueError, match="contains itself"):
        zshard.save_sharded(path, {"args": args})
    zshard.save_sharded(path, {"w": 1, "args": args}, select=select)
    assert zshard.load_sharded(path, {"w": 0, "args": args}, select=select)["w"] == 1


@pytest.mark.parametrize(
    "value",
    [{Schedule(): 1}, {Schedule(): np.ones(1)}, {Schedule()}, {Phase.WARM: 1, "warm": np.ones(1)}],
)
def test_keys_that_could_not_be_read_back_are_refused(path, value):
    with pytest.raises(UnsupportedValueError, match="'x'.*hashable and distinct"):
        zshard.save_sharded(path, {"x": value})


@dataclass
class Counter:
    count: int
    lock: object = print

    def state_dict(self):
        return {"n": self.count}

    def load_state_dict(self, state):
        self.count = state["n"]


def test_a_dataclass_with_a_state_dict_goes_by_that(path):
    zshard.save_sharded(path, {"x": Counter(3)})
    assert zshard.load_sharded(path) == {"x": {"n": 3}}
    assert zshard.load_sharded(path, {"x": Counter(0)}) == {"x": Counter(3)}


class Keeper:
    """It is given its new state beside the old."""

    def __init__(self, width, mode):
        self.state = {"stage": Stage(width), "mode": mode}

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.before, self.state = repr(self.state), state


class Layer(Keeper, nn.Module):
    state_dict, load_state_dict = nn.Module.state_dict, nn.Module.load_state_dict
    get_extra_state, set_extra_state = Keeper.state_dict, Keeper.load_state_dict

    def __init__(self, width, mode):
        nn.Module.__init__(self)
        Keeper.__init__(self, width, mode)


def hooked(*args):
    (layer := Layer(*args)).register_load_state_dict_pre_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize("make", [Keeper, Layer, hooked])
def test_state_dicts_and_extra_state_get_their_types(path, make):
    zshard.save_sharded(path, {"x": (saved := make(4, Mode.MAX))})
    zshard.load_sharded(path, {"x": (target := make(0, Mode.MIN))})
    assert_typed(target.state, saved.state)
    assert target.before == repr(make(0, Mode.MIN).state)


class Custom(torch.optim.Optimizer):
    pass


@pytest.mark.parametrize("whole", [False, True])
def test_an_optimizers_settings_and_state_get_their_types(path, whole):
    def make(number, mode):
        model, shared = nn.Linear(2, 2), Stage(0)
        groups = [
            {"params": [model.weight], "mode": mode, "stage": Stage(number) if number else shared},
            {"params": [model.bias], "plan": Schedule(number, mode), "stage": shared},
        ]
        optim = Custom(groups, {})
        state = SimpleNamespace(mode=mode, plan=Schedule(number), trace=torch.full((2,), number))
        optim.state[model.bias] = state if whole else vars(state)
        return {"model": model, "optim": optim}

    zshard.save_sharded(path, old := make(3, Mode.MAX))
    new = zshard.load_sharded(path, make(0, Mode.MIN))
    assert_typed(new["optim"].state_dict(), old["optim"].state_dict())
