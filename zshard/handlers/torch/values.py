"""Sizes, devices and dtypes, from the plain data that stands for them."""

import torch

from zshard.errors import UnsupportedValueError
from zshard.spec.values import TorchValue


def from_torch_value(stored: TorchValue) -> torch.Size | torch.device | torch.dtype:
    if isinstance(stored.value, tuple):
        return torch.Size(stored.value)
    if stored.kind == "device":
        return parse_device(stored.value)
    if not isinstance(dtype := vars(torch).get(stored.value), torch.dtype):
        raise UnsupportedValueError(f"this torch has no dtype {stored.value!r}")
    return dtype


def parse_device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise UnsupportedValueError(f"{device!r} is not a torch device: {error}") from None
