"""Which of a checkpoint's tensors are a model's or an optimizer's, going by their usual names."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from zshard.engine.array import Array
from zshard.formats.contents import LargeValue, RankValues
from zshard.formats.quantized import Quantization
from zshard.spec.values import Unreadable
from zshard.tree.trees import SUBCLASS

Role = Literal["model", "optimizer"] | None

_OPTIMIZER_KEY = r"(?:\w+_)?(?:optim|optimi[sz]er)s?(?:_states?|_state_dict)?|opt_state"
_OPTIMIZER = re.compile(rf"((?:[^/]*/){{0,2}}?(?:{_OPTIMIZER_KEY}))(?:/|\.state|\.param_groups)")
_FLAT_OPTIMIZER = re.compile(r"(optimizer)\.")  # Megatron's
_SECTION = re.compile(r"(|.*?[/.])(?:state|param_groups|extra)(?:[/.]|$)")
_MODEL = re.compile(
    r"((?:[^/]*/)??(?:model|module|net|network|params|state_dict|model_state(?:_dict)?))/"
)
_MOST_PARTS = 8
_UNREAD = (RankValues, LargeValue, Unreadable)

_PARAMETER = re.compile(
    r"(\w+_proj_)?(weight|bias|kernel)(_[ih]h(_l\d+)?(_reverse)?)?|\w+_proj|(cls|mask)_token"
)
_BUFFER = re.compile(r"running_(mean|var)|inv_freq|masked_bias|_extra_state|\w*rng_state")
# Embeddings and output layers are the weights that models tie.
_TIEABLE = re.compile(r"(emb\w*|wte|shared|head|output\w*|decoder|proj_out)\.weight$")
_MOST_SAMPLES = 8


@dataclass(frozen=True)
class Part:
    """What is below one key of a state."""

    key: str  # empty for what is at the top, or below any of many keys
    role: Role
    leaves: dict[str, object]

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return {name: leaf for name, leaf in self.leaves.items() if isinstance(leaf, Array)}

    @cached_property
    def nbytes(self) -> int:
        """Tied tensors count once."""
        return sum(array.nbytes for array in set(self.arrays.values()))

    @cached_property
    def is_whole(self) -> bool:
        """False if it has values that were not read, which may hold more tensors."""
        unread = (n for n, leaf in self.leaves.items() if type(leaf) in _UNREAD)
        # At the top of a state, only a dotted name is a module's.
        inside = (name for name in unread if self.key or "." in name or name == "state")
        return all("param_groups" in name or name.endswith("_extra_state") for name in inside)


def parts_of(leaves: Mapping[str, object]) -> list[Part]:
    """Every leaf is in one part."""
    optimizers = {name.partition("param_groups")[0] for name in leaves if "param_groups" in name}
    found: dict[tuple[str, Role], dict[str, object]] = defaultdict(dict)
    for name, leaf in leaves.items():
        found[_place(name, optimizers)][name] = leaf
    parts = [Part(key, role, members) for (key, role), members in found.items()]
    if sum(bool(part.arrays) for part in parts) > _MOST_PARTS:
        return _fewer(parts)
    if any(part.role == "model" and part.arrays for part in parts):
        return parts  # so other keys with the same names, such as gradients, are not models
    return [replace(part, role="model") if _is_state_dict(part) else part for part in parts]


def _place(name: str, optimizers: set[str]) -> tuple[str, Role]:
    if match := "opt" in name and (_OPTIMIZER.match(name) or _FLAT_OPTIMIZER.match(name)):
        return match[1], "optimizer"
    if optimizers and (match := _SECTION.match(name)) and match[1] in optimizers:
        return match[1][:-1], "optimizer"
    if match := _MODEL.match(name):
        return match[1], "model"
    return name.partition("/")[0] if "/" in name else "", None


def _fewer(parts: list[Part]) -> list[Part]:
    """Keys that are this many are likely layers or experts, and their rows should fold together."""
    known = [part for part in parts if part.role]
    kept = known if len(known) < _MOST_PARTS else []
    rest = (part for part in parts if not (kept and part.role))
    return [*kept, Part("", None, {k: leaf for part in rest for k, leaf in part.leaves.items()})]


def _is_state_dict(part: Part) -> bool:
    return part.role is None and any(name.endswith(".weight") for name in part.arrays)


class ParameterCount(NamedTuple):
    number: int
    is_exact: bool  # or else it is a bound, which may include buffers or a tied weight's copy


def trained_names(optimizers: Iterable[Part]) -> set[str]:
    """The parameters that optimizers know by name, as `<section>/<name>/<field>` or with dots."""
    entry = re.compile(r"(?:^|[/.])(?:state|param_groups)[/.](.+)[/.]")
    matches = (entry.search(name) for part in optimizers for name in part.leaves)
    return {match[1] for match in matches if match}


def count_parameters(
    model: Part, trained: set[str], sample: Callable[[Array], Hashable]
) -> ParameterCount | None:
    """None where the stored elements are not the parameters, as when several share a byte.

    `sample` gives a few of a tensor's values, or None if they cannot be had.
    """
    arrays = model.arrays
    # The search for scales is slow among 100,000 tensors, and most models have only wide floats.
    has_codes = any(a.dtype.family != "float" or a.dtype.is_float8 for a in arrays.values())
    scales = Quantization(model.leaves).companions if has_codes else set()
    if not model.is_whole or any(name.endswith(SUBCLASS) for name in model.leaves):
        return None
    certain: set[Array] = set()
    possible: set[Array] = set()
    tieable: set[Array] = set()
    for name, array in arrays.items():
        field, dtype = name.replace("/", ".").rpartition(".")[2], array.dtype
        is_trained = name in trained or name.removeprefix(f"{model.key}/") in trained
        if dtype.family == "bool" or dtype.name == "int64":  # masks, indices and counters
            continue
        if dtype.family == "int" and (not array.shape or _is_mask(field, array)):
            continue
        if not is_trained and (array.name in scales or _BUFFER.fullmatch(field)):
            continue
        # bitsandbytes may pack its bits into a float tensor, which only its `absmax` gives away.
        if dtype.family in ("int", "opaque") or f"{name}.absmax" in arrays:
            return None
        is_certain = is_trained or _is_named_as_parameter(name, field, array)
        (certain if is_certain else possible).add(array)
        if len(array.shape) == 2 and all(array.shape) and _TIEABLE.search(name):
            tieable.add(array)
    number = sum(math.prod(array.shape) for array in certain | possible)
    return ParameterCount(number, possible <= certain and not _may_hold_a_copy(tieable, sample))


def _is_mask(field: str, array: Array) -> bool:
    return field == "bias" and len(array.shape) > 1  # as GPT-2 has


def _is_named_as_parameter(name: str, field: str, array: Array) -> bool:
    is_loss = "loss" in name or "criterion" in name  # a loss's weights are a buffer
    return bool(_PARAMETER.fullmatch(field)) and not _is_mask(field, array) and not is_loss


def _may_hold_a_copy(arrays: set[Array], sample: Callable[[Array], Hashable]) -> bool:
    """DCP and `export` store a copy of a tied weight under each of its names."""
    shapes = Counter(array.shape for array in arrays)
    alike = [array for array in arrays if shapes[array.shape] > 1]
    if len(alike) > _MOST_SAMPLES:
        return True
    samples = {sample(array) for array in alike}
    return None in samples or len(samples) < len(alike)
