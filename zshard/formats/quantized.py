"""Finding quantized weights, and the tensors that give them their meaning, by their usual names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from zshard.engine.array import Array
from zshard.formats.contents import RankValues

# A scale is named after its weight: `weight_scale_inv` (FP8), `proj_scales` beside `proj_blocks`
# (MXFP4), `weight_scale` beside `weight_packed` (compressed-tensors), `weight.absmax`
# (bitsandbytes), or `absmax1` beside `state1` (its optimizers).
_SCALE_ENDINGS = (
    *("_scale", "_scales", "_scale_inv", "_inv_scale", "_scale_2", "_global_scale"),
    *(".scale", ".scales", ".scale_inv", ".absmax", ".nested_absmax"),
)
_WEIGHT_ENDING = re.compile(r"_(blocks|packed|qdata|data)$")
_OPTIMIZER_STATE = re.compile(r"state(\d)$")
# Or it lies in the weight's module: `scales` beside `qweight` (GPTQ, AWQ), or `SCB` (bitsandbytes).
_MODULE_SCALES = (
    *("scale", "scales", "scale_inv", "_scale", "_scale_inv"),
    *("scale_weight", "qscale_weight", "SCB"),
)
_WEIGHT_FIELD = re.compile(r"_?q?(weight|data)|blocks|codes|W_q")
# All that a quantized weight needs beside it, scales included.
_COMPANION_FIELD = re.compile(
    r"(.*_)?(q?scales?(_\w+)?|zero_points?|q?zeros?|shift|absmax\d?)"
    r"|(nested_)?quant_map|qmap\d?|biases|SCB|weight_offset"
)
# These belong to an attention layer, which has no weight of its own.
CACHE_SCALES = frozenset({"q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"})


class Scale(NamedTuple):
    name: str
    leaf: object  # an array, a float, or per-rank values that were not read


class QuantizedWeight(NamedTuple):
    name: str
    scales: list[Scale]

    def lacking(self, arrays: Container[str]) -> list[Scale]:
        """Its scales that are not among these arrays, which are given by `Array.name`."""
        return [s for s in self.scales if not (isinstance(s.leaf, Array) and s.leaf.name in arrays)]


class Quantization:
    """What is quantized among some leaves. Its answers go by `Array.name`, which views keep."""

    def __init__(self, leaves: Mapping[str, object]) -> None:
        self.weights: dict[str, list[QuantizedWeight]] = {}  # one for each of an array's names
        self.companions: set[str] = set()
        # A level of a module's state is a dot, and a level of nested dicts is a slash.
        self._numbers = {
            name.replace("/", "."): Scale(name, leaf)
            for name, leaf in leaves.items()
            if isinstance(leaf, Array | RankValues | float)
        }
        fields: dict[str, dict[str, Array]] = defaultdict(dict)
        for dotted, (_, leaf) in self._numbers.items():
            if isinstance(leaf, Array):
                module, _, field = dotted.rpartition(".")
                fields[module][field] = leaf
        for dotted, (name, leaf) in self._numbers.items():
            if scales := self._scales_of(dotted, leaf):
                if isinstance(leaf, Array):
                    self.weights.setdefault(leaf.name, []).append(QuantizedWeight(name, scales))
                self.companions.update(s.leaf.name for s in scales if isinstance(s.leaf, Array))
                for module in (dotted.rpartition(".")[0], dotted):
                    self.companions.update(_companions(fields.get(module, {})))
        if self.companions:
            for members in fields.values():
                self.companions.update(members[f].name for f in CACHE_SCALES.intersection(members))

    def _scales_of(self, dotted: str, leaf: object) -> list[Scale]:
        field = dotted.rpartition(".")[2]
        is_float8 = isinstance(leaf, Array) and leaf.dtype.is_float8
        # bitsandbytes may keep its packed bits in a bfloat16 tensor, so the dtype says nothing.
        if not (_may_hold_codes(leaf) or f"{dotted}.absmax" in self._numbers):
            return []
        stem = _WEIGHT_ENDING.sub("", dotted)
        names = [start + ending for start in (dotted, stem) for ending in _SCALE_ENDINGS]
        if _OPTIMIZER_STATE.fullmatch(field):
            names.append(_OPTIMIZER_STATE.sub(r"absmax\1", dotted))
        if _WEIGHT_FIELD.fullmatch(field) or (is_float8 and not _COMPANION_FIELD.fullmatch(field)):
            names += [dotted.removesuffix(field) + scale for scale in _MODULE_SCALES]
        return [self._numbers[name] for name in dict.fromkeys(names) if name in self._numbers]


def _may_hold_codes(leaf: object) -> bool:
    if not isinstance(leaf, Array):
        return isinstance(leaf, RankValues)
    if leaf.dtype.family == "int":
        return leaf.dtype.itemsize <= 4
    return leaf.dtype.itemsize == 1 and leaf.dtype.family != "bool"


def _companions(fields: Mapping[str, Array]) -> Iterator[str]:
    return (array.name for field, array in fields.items() if _COMPANION_FIELD.fullmatch(field))
