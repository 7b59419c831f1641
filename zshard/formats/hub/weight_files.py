"""How the Hugging Face libraries name a model's weight files, whatever their stem.

A model is `model.safetensors`, or `model-00001-of-00002.safetensors` and so on, with
`model.safetensors.index.json`. Its variant "fp16" is `model.fp16.safetensors`, or
`model.fp16-00001-of-00002.safetensors` with `model.safetensors.index.fp16.json`. Some versions put
the variant after a shard's number, or before an index's `.safetensors`.
"""

from __future__ import annotations

import re
from typing import NamedTuple

_VARIANT = r"\.[A-Za-z][\w-]*?"  # a number after a dot is a version, or a rank
_NAME = re.compile(
    rf"(?P<stem>[^.].*?)(?P<v1>{_VARIANT})?(?:-(?P<number>\d+)-of-(?P<count>\d{{1,6}}))?"
    rf"(?P<v2>{_VARIANT})?\.(?P<extension>safetensors|bin)"
    rf"(?P<index>\.index(?P<v3>{_VARIANT})?\.json)?"
)
_ANY_FORMAT = re.compile(
    r"\.(safetensors|bin|pth?|ckpt|distcp|h5|keras|msgpack|npz|onnx|onnx[._]data|ot|gguf|tflite"
    r"|mlmodel|nemo)(\.index\b[^/]*)?\Z"
)

_PYTHONS_FORMATS = (".safetensors", ".bin", ".pt", ".pth", ".npz")
_MODEL_OR_TRAINING = re.compile(
    r"model|consolidated|optim|scheduler|scaler|sampler|rng|random_state|training_args"
)


class Model(NamedTuple):
    """What the files of one set of weights have in common."""

    stem: str
    variant: str  # with its dot, or empty
    extension: str

    @property
    def single_file(self) -> str:
        return f"{self.stem}{self.variant}.{self.extension}"

    @property
    def index_file(self) -> str:
        return f"{self.stem}.{self.extension}.index{self.variant}.json"

    def shard(self, number: int, count: int) -> str:
        return f"{self.stem}{self.variant}-{number:05}-of-{count:05}.{self.extension}"


class WeightFile(NamedTuple):
    name: str
    model: Model
    is_index: bool
    number: slice | None  # where a shard's number is in its name
    shards: int

    @staticmethod
    def parse(name: str) -> WeightFile | None:
        if not (match := _NAME.fullmatch(name)):
            return None
        variant = "".join(filter(None, match.group("v1", "v2", "v3")))
        model = Model(match["stem"], variant, match["extension"])
        number = slice(*match.span("number")) if match["number"] else None
        return WeightFile(name, model, bool(match["index"]), number, int(match["count"] or 1))


def holds_weights(name: str) -> bool:
    """Whether a file is weights in any format, or their index."""
    return _ANY_FORMAT.search(name) is not None


def may_be_needed(name: str) -> bool:
    """Whether it holds tensors that are neither a copy of the model nor a trainer's state.

    Some models load such a file by themselves, such as `spk_dict.pt` or `sparse_linear.pt`.
    """
    return name.endswith(_PYTHONS_FORMATS) and not _MODEL_OR_TRAINING.search(name)
