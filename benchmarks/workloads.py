"""Tensors with the shapes of real models, and contents that any rank can make and check."""

import math
import zlib

import torch
from torch.distributed.tensor import DTensor, Shard

from zshard.geometry.box import Box


def llama(layers, hidden, ffn, kv, vocabulary):
    shapes = {"embed_tokens.weight": (vocabulary, hidden), "norm.weight": (hidden,)}
    block = {
        "q_proj": (hidden, hidden),
        "k_proj": (kv, hidden),
        "v_proj": (kv, hidden),
        "o_proj": (hidden, hidden),
        "gate_proj": (ffn, hidden),
        "up_proj": (ffn, hidden),
        "down_proj": (hidden, ffn),
        "input_norm": (hidden,),
        "post_norm": (hidden,),
    }
    for layer in range(layers):
        shapes |= {f"layers.{layer}.{name}.weight": shape for name, shape in block.items()}
    return shapes


_SMOL = llama(30, 576, 1536, 192, 49152)
WORKLOADS = {
    # SmolLM2-135M with AdamW's two moments
    "many": (torch.float32, {f"{n}.{part}": s for n, s in _SMOL.items() for part in "wmv"}),
    # Llama-3.2-1B
    "wide": (torch.bfloat16, llama(16, 2048, 8192, 512, 128256)),
    # ten times the largest tensor of either
    "huge": (torch.bfloat16, {"embed_tokens.weight": (1282560, 2048)}),
}


def bits(tensor):
    return tensor.view({2: torch.int16, 4: torch.int32}[tensor.element_size()])


def _pattern(name, box):
    """Integers that depend on the name and on each element's global position."""
    values = torch.tensor(zlib.crc32(name.encode()) >> 1, dtype=torch.int32)
    for start, stop, factor in zip(box.offset, box.stop, (40503, 769), strict=False):
        values = values[..., None] + torch.arange(start, stop, dtype=torch.int32) * factor
    return values ^ (values >> 13)


def _windows(name, local, offset):
    for box in Box.whole(local.shape).split(1 << 19):
        view = bits(local)[box.slices]
        yield view, _pattern(name, box.shift(offset)).to(view.dtype)


def holds_pattern(name, local, offset):
    return all(torch.equal(view, expected) for view, expected in _windows(name, local, offset))


class Workload:
    """One rank's DTensors, split on `dim` where they have it."""

    def __init__(self, name, mesh, dim, *, filled):
        dtype, shapes = WORKLOADS[name]
        self.state, self.locals, self._offsets = {}, {}, {}
        for key, shape in shapes.items():
            split = min(dim, len(shape) - 1)
            length = shape[split] // mesh.size()
            box = Box.whole(shape).along(split, mesh.get_local_rank() * length, length)
            self.locals[key], self._offsets[key] = torch.zeros(box.size, dtype=dtype), box.offset
            self.state[key] = DTensor.from_local(self.locals[key], mesh, [Shard(split)])
            for view, values in _windows(key, self.locals[key], box.offset) if filled else ():
                view.copy_(values)

    def clear(self):
        for local in self.locals.values():
            local.zero_()

    def check(self):
        for key, local in self.locals.items():
            assert holds_pattern(key, local, self._offsets[key]), f"{key} is wrong"


def nbytes(name):
    dtype, shapes = WORKLOADS[name]
    return sum(map(math.prod, shapes.values())) * dtype.itemsize
