"""The step and the learning rate, found where training programs keep them."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from zshard.browse.indexing import read_index
from zshard.engine.array import Array
from zshard.formats.contents import Contents, LargeValue
from zshard.storage.waiting import best_effort
from zshard.tree import trees

# Other keys, such as a data loader's or a scheduler's, count steps of their own.
_OWNER = r"((app|meta|metadata|state|client_state|train(ing|er)?(_state)?)[/.])?"
_STEP = re.compile(_OWNER + r"(global_steps?|step|iteration|iter_num)")
_OPTIMIZER_STEP = re.compile(r"(.*[/.])?state[/.].+[/.]step")
_GROUP_RATE = re.compile(r"(.*[/.])?param_groups[/.].+[/.]lr")
# The schedulers inside a sequence or a chain keep rates that are not in use.
_SCHEDULER_RATE = re.compile(r"(?!.*\b_schedulers\b)(.*[/.])?_last_lr")
_RATE = re.compile(_OWNER + r"(lr|learning_rate)")
_TRAINER_STATE = "trainer_state.json"  # transformers keeps its step and its logs there
# An optimizer with no tensors is itself one value.
_SETTINGS = re.compile(r"(.*/)?(opt|optim\w*|param_groups|lr|_last_lr)")
_MOST_READS = 16


def with_settings(values: dict[str, object]) -> dict[str, object]:
    """Plain values, with those unread ones read that may hold the step or a learning rate."""
    large = ((name, leaf) for name, leaf in values.items() if type(leaf) is LargeValue)
    wanted = (pair for pair in large if _SETTINGS.fullmatch(pair[0]) or _STEP.fullmatch(pair[0]))
    found = dict(values)
    for name, leaf in islice(wanted, _MOST_READS):
        with best_effort():
            inside = list(trees.leaves(leaf.read(), (name,)))
            del found[name]
            found.update((trees.name_of(path), member) for path, member in inside)
    return found


class Training:
    """With `may_read`, it reads the few small tensors, or the file, that hold its answers."""

    def __init__(self, contents: Contents, leaves: Mapping[str, object], may_read: bool) -> None:
        self._contents, self._leaves, self._may_read = contents, leaves, may_read

    def step(self) -> str | None:
        """It says where a step came from, unless that is simply `step`."""
        for source, value in self._steps():
            if len(numbers := self._numbers([value])) == 1 and numbers[0].is_integer():
                return f"{int(numbers[0]):,}" + (f" ({source})" if source != "step" else "")
        return None

    def _steps(self) -> Iterator[tuple[str, object]]:
        yield from self._named(_STEP)
        yield _TRAINER_STATE, self._trainer_state.get("global_step")
        counters = (name for name in self._leaves if name.endswith("step"))
        if first := next(filter(_OPTIMIZER_STEP.fullmatch, counters), None):
            yield "the optimizer's count for its first parameter", self._leaves[first]

    def learning_rate(self) -> str | None:
        """The distinct rates of the parameter groups, or else one that the state names."""
        named = [(name, leaf) for name, leaf in self._leaves.items() if name.endswith("lr")]
        for pattern in (_GROUP_RATE, _SCHEDULER_RATE):
            if rates := self._numbers(leaf for name, leaf in named if pattern.fullmatch(name)):
                return _format_rates(rates)
        for source, value in self._named(_RATE):
            if rates := self._numbers([value]):
                return f"{_format_rates(rates)} ({source})"
        with suppress(LookupError, TypeError):
            logs = [log for log in self._trainer_state["log_history"] if "learning_rate" in log]
            rates, steps = (self._numbers([logs[-1][key]]) for key in ("learning_rate", "step"))
            return f"{rates[0]:.6g} (logged at step {steps[0]:,.0f})"
        return None

    @cached_property
    def _trainer_state(self) -> dict[str, Any]:
        if self._may_read and _TRAINER_STATE in self._contents.files:
            with best_effort(), suppress(ValueError, TypeError, RecursionError):
                return dict(json.loads(self._contents.files[_TRAINER_STATE]))
        return {}

    def _named(self, pattern: re.Pattern[str]) -> Iterator[tuple[str, object]]:
        """The state's own values, and then the attributes.

        Beside a `global_step`, a `step` may count within the epoch.
        """
        names = [name for name in self._leaves if pattern.fullmatch(name)]
        names.sort(key=lambda name: ("global_" not in name, name.count("/")))
        yield from ((name, self._leaves[name]) for name in names)
        for key, value in self._contents.attrs.items():
            if isinstance(key, str) and pattern.fullmatch(key):
                yield f"attrs[{key!r}]", value

    def _numbers(self, values: Iterable[object]) -> list[float]:
        """The distinct numbers among some values, or none unless all of them can be had."""
        members = [m for v in values for m in (v if isinstance(v, list | tuple) else [v])]
        arrays = {member for member in members if isinstance(member, Array)}
        if len(arrays) > _MOST_READS * self._may_read:
            return []
        read = {array: _scalar(array) for array in arrays}
        found = [read[m] if isinstance(m, Array) else m for m in members if m is not None]
        numbers = [number for number in map(_as_float, found) if number is not None]
        return sorted(set(numbers)) if len(numbers) == len(found) else []


def _as_float(value: object) -> float | None:
    """None unless it is a number that a float holds exactly."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return float(value) if abs(int(value)) <= 2**53 else None
    return float(value) if isinstance(value, float | np.floating) else None


def _scalar(array: Array) -> object:
    if math.prod(array.shape) == 1 and array.dtype.family in ("int", "float"):
        with best_effort():
            return read_index(array, ..., array.dtype, in_task=True).item()
    return None


def _format_rates(rates: list[float]) -> str:
    if len(rates) > 4:
        return f"{rates[0]:.6g} to {rates[-1]:.6g}, {len(rates):,} different rates"
    return ", ".join(f"{rate:.6g}" for rate in rates)
