"""What a save tells its caller."""

from __future__ import annotations

from dataclasses import dataclass

from dask.utils import format_bytes


@dataclass(frozen=True)
class SaveReport:
    """What a save did. The bytes are those of all ranks' tensors, and the times are this rank's.

    Attributes:
        bytes_written: The size in memory of the tensors that were written.
        bytes_reused: The size in memory of those that were taken over from the base.
        seconds: From the call until the commit.
        seconds_blocked: How long the call took to return.
    """

    bytes_written: int
    bytes_reused: int
    seconds: float
    seconds_blocked: float

    def __str__(self) -> str:
        return (
            f"{format_bytes(self.bytes_written)} written and {format_bytes(self.bytes_reused)} "
            f"reused in {self.seconds:.2f} s, blocking for {self.seconds_blocked:.2f} s"
        )
