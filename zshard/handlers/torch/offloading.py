"""Models that Accelerate has offloaded. They show meta tensors, and keep the real ones aside."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from zshard.handlers.torch import compat
from zshard.handlers.torch.modules import ModuleAdapter

WAY_OUT = (
    "is offloaded by Accelerate, which would overwrite what is loaded at the next forward. "
    "Load the model first, and then offload or dispatch it"
)


class Offloaded(NamedTuple):
    """Where each forward takes a tensor's value from."""

    weights: Mapping[str, torch.Tensor]
    key: str

    def value(self) -> torch.Tensor:
        return self.weights[self.key]

    def memory(self) -> torch.Tensor | None:
        """The tensor to load into. None for one on disk, which is read anew each time."""
        value = self.value()
        return value if value is self.value() and not value.is_meta else None


def offloaded(adapter: ModuleAdapter) -> dict[str, Offloaded]:
    """The offloaded tensors by name."""
    found = {}
    for prefix, module in adapter.submodules.items():
        for hook in compat.accelerate_hooks(module):
            weights = getattr(hook, "weights_map", None)
            if getattr(hook, "offload", False) and weights is not None:
                deep = bool(getattr(hook, "place_submodules", False))
                for named in (module.named_parameters, module.named_buffers):
                    for key, tensor in named(recurse=deep, remove_duplicate=False):
                        if tensor.is_meta:
                            found[prefix + key] = Offloaded(weights, key)
    return found
