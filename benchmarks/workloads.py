"""Tensors with the shapes of real models, and contents that any rank can make and check."""

import zlib
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from zshard.geometry.box import Box
from zshard.spec.chunk import crc32c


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


def _repeated(shapes, times):
    return {f"{name}.{copy}": shape for name, shape in shapes.items() for copy in range(times)}


def _taller(shapes, times):
    return {name: (int(shape[0] * times), *shape[1:]) for name, shape in shapes.items()}


# SmolLM2-135M with AdamW's two moments, and Llama-3.2-1B.
MODELS = {
    "many": (torch.float32, _repeated(llama(30, 576, 1536, 192, 49152), 3)),
    "wide": (torch.bfloat16, llama(16, 2048, 8192, 512, 128256)),
    "tiny": (torch.bfloat16, llama(1, 64, 128, 32, 256)),  # tries the code, and measures nothing
}
DEFAULT_MODELS = ["many", "wide"]
# Growth starts from a quarter of the rows, so that ten times as much fits in memory, and cached.
SMALL, GROWN = "a quarter of {}", "a quarter of {}, with ten times the {}"
TENFOLD = {"tensors": _repeated, "bytes": _taller}
WORKLOADS = {
    **MODELS,
    **{SMALL.format(name): (dtype, _taller(s, 0.25)) for name, (dtype, s) in MODELS.items()},
    **{
        GROWN.format(name, more): (dtype, grow(_taller(shapes, 0.25), 10))
        for name, (dtype, shapes) in MODELS.items()
        for more, grow in TENFOLD.items()
    },
    "wide's largest tensor, ten times as tall": (torch.bfloat16, {"embed": (1282560, 2048)}),
}


def bits(tensor):
    return tensor.view({2: torch.int16, 4: torch.int32}[tensor.element_size()])


def _pattern(name, box):
    """Integers that depend on the name and on each element's global position."""
    values = torch.tensor(zlib.crc32(name.encode()) >> 1, dtype=torch.int32)
    for start, stop, factor in zip(box.offset, box.stop, (40503, 769), strict=False):
        values = values[..., None] + torch.arange(start, stop, dtype=torch.int32) * factor
    return values ^ (values >> 13)


def _windows(name, box, dtype):
    for window in box.split(1 << 17):
        yield window.relative_to(box.offset), _pattern(name, window).to(dtype)


def memory_of(tensor):
    return memoryview(tensor.view(torch.uint8).reshape(-1).numpy())


@cache
def _checksum(name, box, dtype):
    checksum = 0
    for _, values in _windows(name, box, dtype):
        checksum = crc32c(memory_of(values), checksum)
    return checksum


class Workload:
    """One rank's DTensors, split on `dim` where they have it."""

    def __init__(self, name, dim, *, filled=False):
        dtype, shapes = WORKLOADS[name]
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        self.name, self.dim, self.state, self.locals, self.boxes = name, dim, {}, {}, {}
        for key, shape in shapes.items():
            split = min(dim, len(shape) - 1)
            length = shape[split] // mesh.size()
            box = Box.whole(shape).along(split, mesh.get_local_rank() * length, length)
            local = self.locals[key] = torch.zeros(box.size, dtype=dtype)
            self.state[key], self.boxes[key] = DTensor.from_local(local, mesh, [Shard(split)]), box
            for window, values in _windows(key, box, bits(local).dtype) if filled else ():
                bits(local)[window.slices] = values

    @property
    def nbytes(self):
        return sum(local.nbytes for local in self.locals.values())

    def clear(self):
        for local in self.locals.values():
            local.zero_()

    def check(self):
        for key, local in self.locals.items():
            box = self.boxes[key]
            found = local.shape, crc32c(memory_of(local))
            assert found == (box.size, _checksum(key, box, bits(local).dtype)), f"{key} is wrong"
