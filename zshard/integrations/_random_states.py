"""The random generators that a rank's training draws from unless it is told otherwise."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

KEY = "random_states"


def collect() -> dict[str, Any]:
    states = {"python": random.getstate(), "numpy": np.random.get_state()}
    return states | {kind: module.get_rng_state() for kind, module in _devices().items()}


def restore(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    for kind, module in _devices().items():
        if kind in states:
            module.set_rng_state(states[kind])


def _devices() -> dict[str, Any]:
    """The host, and this rank's own accelerator if it has used one."""
    devices: dict[str, Any] = {"cpu": torch}
    if torch.accelerator.is_available() and (device := torch.accelerator.current_accelerator()):
        module = torch.get_device_module(device)
        if not hasattr(module, "is_initialized") or module.is_initialized():
            devices[device.type] = module
    return devices
