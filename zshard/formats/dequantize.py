"""Quantized weights as views of their values: FP8 with its scales, and MXFP4."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from zshard.engine import views
from zshard.engine.array import Array, MemoryArray
from zshard.engine.views.scaling import EXPONENT, FLOAT4, Scaled
from zshard.errors import MismatchError, UnsupportedValueError, listing, warn
from zshard.formats.contents import Contents
from zshard.formats.hub.quantization_config import QuantizationConfig
from zshard.formats.quantized import CACHE_SCALES, Quantization, QuantizedWeight
from zshard.spec import dtypes
from zshard.spec.dtypes import DType
from zshard.tree import editing, trees

# The scales that are known to multiply their codes. Some others, such as `_scale` alone, divide.
_FACTOR = re.compile(r"(?<![./]_)(?<!inv_)(?<!global_)(scales?|scale_inv|scale_weight)$")
# Each of these beside a weight changes what its codes mean.
_MODIFIERS = ("weight_zero_point", "zero_point", "weight_offset", "weight_g_idx", trees.SUBCLASS)
# These lie beside a weight, and serve only a quantized model's activations.
_ACTIVATION_SCALE = re.compile(
    r"(\w*_)?((in|out)put|activation)_scale(_ub)?|scale_input|qscale_act"
)
_PACKED_ENDING = re.compile(r"(_blocks|[./]blocks|_packed)$")
_MX_BLOCK = 32
_KNOWN = "dequantize knows FP8 with a scale for each tensor, row or block, and MXFP4"


class _Weight(NamedTuple):
    name: str
    codes: Array
    scale_name: str
    scales: Array


def dequantize(contents: Contents, dtype: DType) -> Contents:
    leaves = {trees.name_of(path): leaf for path, leaf in trees.leaves(contents.tree)}
    quantization = Quantization(leaves)
    weights = [_known(w, leaves) for tied in quantization.weights.values() for w in tied]
    config = QuantizationConfig(contents.files)
    _require_scales(leaves, weights, quantization, config)
    if not weights:
        warn(f"{contents.store.where()} has no quantized weights, so dequantize changes nothing")
        return contents
    blocks = _Blocks(config, weights)
    changes = dict.fromkeys(_spare_scales(leaves, weights), editing.DROPPED)
    changes |= {name: editing.DROPPED for w in weights for name in (w.name, w.scale_name)}
    made: dict[tuple[Array, Array], Array] = {}  # tied weights stay tied
    renamed: dict[str, object] = {}
    for weight in weights:
        if (key := (weight.codes, weight.scales)) not in made:
            is_float8 = weight.codes.dtype.is_float8
            made[key] = _float8(weight, blocks, dtype) if is_float8 else _mxfp4(weight, dtype)
        name = _PACKED_ENDING.sub("", weight.name)
        if name in leaves and name != weight.name:
            raise MismatchError(f"{weight.name!r} would become {name!r}, which exists already")
        (changes if name == weight.name else renamed)[name] = made[key]
    tree = contents.tree
    for step in (changes, renamed):
        tree = editing.edited(tree, editing.paths_of(tree, step))
    return contents.derived(tree).with_files(config.removal())


def _module_of(name: str) -> str:
    return name[: max(name.rfind("."), name.rfind("/")) + 1]


def _spare_scales(leaves: Mapping[str, object], weights: list[_Weight]) -> Iterator[str]:
    """Those of activations and of the attention cache, which a plain model has no place for."""
    modules = {_module_of(weight.name) for weight in weights}
    for name, leaf in leaves.items():
        field = name.removeprefix(module := _module_of(name))
        is_scalar = isinstance(leaf, Array) and math.prod(leaf.shape) == 1
        if (module in modules and _ACTIVATION_SCALE.fullmatch(field)) or (
            is_scalar and field in CACHE_SCALES
        ):
            yield name


def _known(weight: QuantizedWeight, leaves: Mapping[str, object]) -> _Weight:
    name, (scale, *others) = weight
    codes, scales = leaves[name], scale.leaf
    assert isinstance(codes, Array)
    if isinstance(scales, float):
        wide, token = dtypes.named("float64"), scales.hex()
        scales = MemoryArray(scale.name, codes.store, np.array(scales), wide, codes.framework)
        scales.token = token
    module = _module_of(name)
    extras = [other.name for other in others] + [
        module + n for n in _MODIFIERS if module + n in leaves
    ]
    if isinstance(scales, Array) and _FACTOR.search(scale.name) and not extras:
        exponents = scales.dtype == EXPONENT or scales.dtype.name == "uint8"
        if codes.dtype.is_float8 and (exponents or scales.dtype.family == "float"):
            return _Weight(name, codes, scale.name, scales)
        if exponents and (codes.dtype == FLOAT4 or codes.dtype.name == "uint8"):
            return _Weight(name, codes, scale.name, scales)
    raise UnsupportedValueError(
        f"cannot dequantize {name!r}, which is {codes.dtype.name} with "
        f"{listing([scale.name, *extras])}: {_KNOWN}"
    )


def _require_scales(
    leaves: Mapping[str, object],
    weights: list[_Weight],
    quantization: Quantization,
    config: QuantizationConfig,
) -> None:
    """An FP8 tensor with no scale may have it in a file that was not opened."""
    scaled = {weight.name for weight in weights}
    bare = [
        name
        for name, leaf in leaves.items()
        if isinstance(leaf, Array) and (leaf.dtype.is_float8 or leaf.dtype == FLOAT4)
        if name not in scaled and leaf.name not in quantization.companions
    ]
    if bare:
        raise MismatchError(
            f"dequantize finds no scale for {listing(bare, 3)}. If the model has more files, open "
            "its whole folder. If a tensor has no scale, assign it astype() of itself first"
        )
    if config and not weights:
        raise UnsupportedValueError(
            f"the config says that the model is quantized, but no weight has a scale: {_KNOWN}"
        )


def _float8(weight: _Weight, blocks: _Blocks, dtype: DType) -> Array:
    shape, counts = weight.codes.shape, weight.scales.shape
    if math.prod(counts) == 1:
        counts = ()
    if len(counts) < len(shape) and counts == shape[: len(counts)]:  # for each expert or row
        counts = (*counts, *[1] * (len(shape) - len(counts)))
    if len(counts) != len(shape):
        raise _misfit(weight)
    block = tuple(blocks.edge(weight, dim, count) for dim, count in enumerate(counts))
    return Scaled(weight.codes, views.reshaped(weight.scales, counts), block, dtype)


def _mxfp4(weight: _Weight, dtype: DType) -> Array:
    codes, scales = weight.codes, weight.scales
    if not scales.shape:
        raise _misfit(weight)
    *rows, count = scales.shape
    packed = (*rows, count * _MX_BLOCK // 2)
    if codes.shape not in (packed, (*scales.shape, _MX_BLOCK // 2)):
        raise _misfit(weight)
    values = Scaled(views.reshaped(codes, packed), scales, (*[1] * len(rows), _MX_BLOCK), dtype)
    # transformers packs each expert's matrix transposed, and keeps it as (inputs, outputs).
    is_transposed = weight.name.endswith("_blocks") and len(values.shape) == 3
    return views.transposed(values, (0, 2, 1)) if is_transposed else values


def _misfit(weight: _Weight, more: str = "") -> MismatchError:
    return MismatchError(
        f"the scale {weight.scale_name!r}, of shape {weight.scales.shape}, does not say how it "
        f"divides {weight.name!r}, of shape {weight.codes.shape}{more}"
    )


class _Blocks:
    """The size of a block along a dim, which shapes alone may leave open: the last can be short."""

    def __init__(self, config: QuantizationConfig, weights: list[_Weight]) -> None:
        self._stated = config.block_shapes()
        each_dim = (
            _likely_edges(length, count)
            for _, codes, _, scales in weights
            if len(codes.shape) == len(scales.shape)
            for length, count in zip(codes.shape, scales.shape, strict=True)
            if 1 < count < length
        )
        self._seen = {edges.pop() for edges in each_dim if len(edges) == 1}

    def edge(self, weight: _Weight, dim: int, count: int) -> int:
        length, from_end = weight.codes.shape[dim], dim - len(weight.codes.shape)
        if count in (1, length):
            return max(length, 1) if count == 1 else 1
        if self._stated:
            stated = (block[from_end] for block in self._stated if len(block) >= -from_end)
            edges = {edge for edge in stated if -(-length // edge) == count}
        elif len(edges := _likely_edges(length, count)) > 1:
            edges &= self._seen
        if len(edges) != 1:
            raise _misfit(weight, "; see weight_block_size in config.json's quantization_config")
        return edges.pop()


def _likely_edges(length: int, count: int) -> set[int]:
    """Blocks divide a dim evenly, or else their size is a power of two."""
    least = max(-(-length // max(count, 1)), 1)
    edges = {1 << (least - 1).bit_length(), *([least] if least * count == length else [])}
    return {edge for edge in edges if -(-length // edge) == count}
