"""A layout given by hand."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zshard.errors import ShardingError
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import check_bounds
from zshard.geometry.sharding import is_count


class Sharded:
    """This rank's boxes of a global tensor, to save from or to load into.

    `shards` maps each box's offset to the torch tensor or NumPy array that holds it. It may be
    empty. In a save, the boxes of all ranks must cover `shape` exactly, apart from exact copies.
    Both are kept as attributes.
    """

    def __init__(self, shape: Sequence[int], shards: Mapping[Any, Any]) -> None:
        self.shape = _indices(shape, "the shape")
        if not isinstance(shards, Mapping):
            raise ShardingError(
                f"Sharded takes a dict from offsets to tensors, not a {type(shards).__name__}"
            )
        self.shards = {_indices(offset, "an offset"): data for offset, data in shards.items()}
        for offset, data in self.shards.items():
            if not hasattr(data, "shape"):
                raise ShardingError(
                    f"the shard at {offset} must be a tensor or array, not a {type(data).__name__}"
                )
            check_bounds("Sharded", self.shape, Box(offset, tuple(data.shape)))

    def __repr__(self) -> str:
        boxes = ", ".join(str(Box(at, tuple(data.shape))) for at, data in self.shards.items())
        return f"<Sharded {self.shape} holding {boxes or 'nothing'}>"


def _indices(value: Any, what: str) -> Shape:
    indices = value if isinstance(value, Sequence) or np.ndim(value) else (value,)
    if not all(is_count(index) for index in indices):
        raise ShardingError(f"{what} of a Sharded must be whole numbers from 0, not {value!r}")
    return tuple(map(int, indices))
