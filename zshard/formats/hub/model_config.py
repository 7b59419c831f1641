"""What a model's config files say about its weights: their files' stem, and their dtype."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable

from zshard.engine.planner import ArraySource
from zshard.errors import warn
from zshard.formats.roles import Roles
from zshard.spec.values import Json

CONFIG = "config.json"
TRANSFORMERS, PEFT, DIFFUSERS, MISTRAL = STEMS = (
    "model",
    "adapter_model",
    "diffusion_pytorch_model",
    "consolidated",
)
_DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 4.56 renamed it
_MODEL_DTYPES = ("float64", "float32", "bfloat16", "float16")  # that a model can be built in


def parse(data: bytes | None) -> dict[str, Json] | None:
    """None for what is not a JSON object."""
    try:
        document = json.loads(data or b"")
    except (ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


def encode(config: Json) -> bytes:
    return f"{json.dumps(config, indent=2)}\n".encode()


def stem_for(read: Callable[[str], bytes | None]) -> str:
    """The name under which the library that wrote a folder's config looks for a whole model."""
    if (config := read(CONFIG)) is not None:
        return DIFFUSERS if "_diffusers_version" in (parse(config) or ()) else TRANSFORMERS
    params = parse(read("params.json")) or {}
    return MISTRAL if {"dim", "n_layers"} <= params.keys() else TRANSFORMERS


def main_dtype(tensors: Iterable[ArraySource], roles: Roles) -> str | None:
    """The type that most weights have, since transformers loads them all as one type."""
    scales = roles.quantization.companions
    counts = Counter(dict.fromkeys(_MODEL_DTYPES, 0))
    for tensor in tensors:
        if tensor.dtype.name in counts and tensor.array.name not in scales:
            counts[tensor.dtype.name] += tensor.nbytes // tensor.dtype.itemsize
    ((dtype, count),) = counts.most_common(1)
    return dtype if count else None


def contradicts(data: bytes | None, dtype: str) -> bool:
    """Whether a config states another dtype than 16-bit weights have.

    Wider ones may be the masters of a model that is meant to run in the stated type.
    """
    config = parse(data) or {}
    stated = {str(config.get(key)).removeprefix("torch.") for key in _DTYPE_KEYS}
    return dtype.endswith("16") and not stated.isdisjoint(set(_MODEL_DTYPES) - {dtype})


def with_dtype(data: bytes, dtype: str) -> bytes:
    """A config that states this dtype. It is the same bytes if it does already, or has none."""
    if (config := parse(data)) is None:
        warn(f"{CONFIG!r} is not a JSON object, so it is copied without the new dtype")
        return data
    restated = _restated(config, dtype)
    if "model_type" in config:
        restated |= dict.fromkeys([key for key in _DTYPE_KEYS if key in config] or ["dtype"], dtype)
    if json.dumps(restated) == json.dumps(config):  # as text, in which NaN equals itself
        return data
    return encode(restated)


def _restated(node: Json, dtype: str) -> Json:
    if isinstance(node, list):
        return [_restated(member, dtype) for member in node]
    if not isinstance(node, dict):
        return node
    restated = dict(node)
    for key, value in node.items():
        if key in _DTYPE_KEYS and str(value).removeprefix("torch.") in _MODEL_DTYPES:
            restated[key] = dtype
        elif "quantization" not in key:  # its types are those of weights that are not cast
            restated[key] = _restated(value, dtype)
    return restated
