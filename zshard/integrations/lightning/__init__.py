"""Checkpoints for Lightning.

Trainer(plugins=[CheckpointIO()])           # one device, or DDP
Trainer(strategy=ModelParallelStrategy())   # FSDP2 and tensor parallelism
"""

from zshard.integrations.lightning._checkpoint_io import CheckpointIO
from zshard.integrations.lightning._strategy import ModelParallelStrategy

__all__ = ["CheckpointIO", "ModelParallelStrategy"]
