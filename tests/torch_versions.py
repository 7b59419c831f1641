"""What the older versions of torch that zshard supports lack."""

import pytest
import torch


def needs_torch(version, feature):
    return pytest.mark.skipif(
        torch.__version__ < version, reason=f"torch has {feature} only from {version}"
    )


hsdp_on_cpu = needs_torch("2.8", "gloo's AVG, which HSDP trains with,")
uneven_fsdp2_over_tp = needs_torch("2.8", "uneven FSDP2 over tensor parallelism")
gathers_fsdp2_over_tp = needs_torch("2.10", "a correct full_tensor for uneven FSDP2 over TP")

# On the CPU, torch 2.6 takes gathering a parameter again in the backward pass for a change to it.
FSDP2_OPTIONS = {"reshard_after_forward": False} if torch.__version__ < "2.7" else {}


def let_fsdp2_train_on_cpu():
    """FSDP2 calls two methods of a stream that do nothing on the CPU, and that torch 2.6 lacks."""
    if torch.__version__ < "2.7":
        torch.cpu.Stream.record_event = lambda self: None
        torch.cpu.Stream.wait_event = lambda self, event: None
