"""Storage back ends for `torch.distributed.checkpoint`, which use ordinary zshard checkpoints.

dcp.save(state, storage_writer=zshard.dcp.Writer("run/100"))
dcp.load(state, storage_reader=zshard.dcp.Reader("run/100"))
"""

from zshard.dcp._reader import Reader
from zshard.dcp._writer import Writer

__all__ = ["Reader", "Writer"]
