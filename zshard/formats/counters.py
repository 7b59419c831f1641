"""Finding the float tensors that a narrower type would change: counters, settings and scales."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from zshard.engine.array import Array
from zshard.tree.trees import SUBCLASS

_Levels = tuple[str, ...]

_COUNTER_FIELD = re.compile(
    r"(.*_)?(steps?|counts?|counter|epochs?|iters?|iterations?|updates|tokens|seen"
    r"|lrs?|learning_rate|decay|loss|loss_scale|cur_scale|grad_scale)"
    r"|num_.*|n_averaged|mu_product|beta\d_pow(er)?"
)
_ASGD_FIELDS = frozenset({"eta", "mu"})
# A scheduler's or a gradient scaler's state is known by one of these.
_SETTINGS_FIELDS = frozenset({"base_lrs", "_last_lr", "growth_factor", "_growth_tracker"})
_BELOW_A_MODELS_KEY = re.compile(r"(.*/)?(model|params)/|model\.")
_OPTIMIZER_SECTIONS = frozenset({"state", "param_groups"})


def counters_in(leaves: Mapping[str, object]) -> set[str]:
    """The `Array.name` of each counter and setting, in any of the layouts of an optimizer.

    The inner tensors of a tensor subclass count too, since only its class knows what they mean.
    """
    named = [(_levels(name), leaf) for name, leaf in leaves.items()]
    dicts: dict[_Levels, dict[str, object]] = defaultdict(dict)
    for levels, leaf in named:
        dicts[levels[:-1]][levels[-1]] = leaf
    optimizers = {
        levels[: levels.index("param_groups")] for levels, _ in named if "param_groups" in levels
    }

    def is_counter(levels: _Levels, array: Array) -> bool:
        field, siblings = levels[-1], dicts[levels[:-1]]
        sections = {level for at, level in enumerate(levels) if levels[:at] in optimizers}
        if ("param_groups" in sections and field != "params") or (
            "state" in sections and field == "step"
        ):
            return True
        if math.prod(array.shape) != 1:
            return False
        if _COUNTER_FIELD.fullmatch(field) or "extra" in sections:
            return True
        if field in _ASGD_FIELDS and "step" in siblings and not _is_larger(siblings["step"], array):
            return True
        if field in ("scale", "_scale") and any(n.endswith("scaler") for n in levels[-2:-1]):
            return True
        # A moment has its parameter's shape, so a scalar beside a larger tensor is not one.
        if "state" in sections and any(_is_larger(other, array) for other in siblings.values()):
            return True
        return not _SETTINGS_FIELDS.isdisjoint(siblings)

    counters = {
        leaf.name for levels, leaf in named if isinstance(leaf, Array) and is_counter(levels, leaf)
    }
    return counters | _inner_tensors(leaves)


def names_in_models(names: Iterable[str]) -> set[str]:
    """The names that are in a dict with a `weight`, or below a key such as `model`.

    A model may learn a scalar of any name, so there a counter's name proves nothing.
    """
    named = [(name, name.rpartition("/")[0], _levels(name)) for name in names]
    models = {owner for _, owner, levels in named if levels[-1] == "weight"}
    # A dict that also holds an optimizer is a whole training state, flattened.
    models -= {owner for _, owner, levels in named if "param_groups" in levels}
    return {
        name
        for name, owner, levels in named
        if owner in models
        or (
            (key := _BELOW_A_MODELS_KEY.match(name))
            and _OPTIMIZER_SECTIONS.isdisjoint(_levels(name[key.end() :]))
        )
    }


def _inner_tensors(leaves: Mapping[str, object]) -> set[str]:
    owners = {name.removesuffix(SUBCLASS) for name in leaves if name.endswith(f"/{SUBCLASS}")}
    return {
        leaf.name
        for name, leaf in (leaves.items() if owners else ())
        if isinstance(leaf, Array) and name[: name.rfind("/") + 1] in owners
    }


def _levels(name: str) -> _Levels:
    """DCP joins an optimizer's levels with dots. The members of a list go by the list's name."""
    levels = re.split("[/.]", name)
    while len(levels) > 1 and levels[-1].isdecimal():
        levels.pop()
    return tuple(levels)


def _is_larger(other: object, scalar: Array) -> bool:
    return isinstance(other, Array) and (
        math.prod(other.shape) > 1 or len(other.shape) > len(scalar.shape)
    )
