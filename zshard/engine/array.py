"""What the planner reads from: an array, in any format, divided into chunks."""

from __future__ import annotations

import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple

from zshard.engine.scratch import WINDOW, NDArray, scratch_array
from zshard.errors import CorruptCheckpointError
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid
from zshard.spec.chunk import Damage
from zshard.spec.dtypes import DType
from zshard.spec.manifest import Framework
from zshard.storage.store import Store
from zshard.tree import trees
from zshard.tree.trees import Path

# Fills an array of the carrier dtype, of any strides.
Read = Callable[[NDArray], None]


class Cost(NamedTuple):
    nbytes: int
    requests: int


class Part(NamedTuple):
    """A box of at most one window, inside one chunk."""

    position: Shape
    in_chunk: Box
    in_request: Box


class Array(ABC):
    """A stored array. It holds no data or handle, so it can be sent to a worker."""

    has_checksums = False

    def __init__(
        self, name: str, store: Store, dtype: DType, grid: Grid, framework: Framework
    ) -> None:
        self.name = name
        self.store = store
        self.dtype = dtype
        self.grid = grid
        self.framework = framework

    @cached_property
    def token(self) -> str:
        """Equal only for equal data. A path is not enough, since it may be overwritten."""
        return secrets.token_hex(16)

    @property
    def read_signature(self) -> Hashable:
        """Equal for arrays that divide into the same parts, at the same cost."""
        return self

    @property
    def shape(self) -> Shape:
        return self.grid.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def tile(self) -> Shape | None:
        """The unit that reads should not be cut inside, if there is one."""
        return None

    @abstractmethod
    def open(self, position: Shape, box: Box, held: ExitStack) -> Read:
        """Get ready to read a box of one chunk. What stays open until then goes on `held`."""

    def cost(self, position: Shape, boxes: list[Box]) -> Cost:
        """What reading these boxes of one chunk asks of the store."""
        return Cost(sum(box.volume for box in boxes) * self.dtype.itemsize, len(boxes))

    def verify(self, position: Shape) -> None:
        """Read one whole chunk, and check all that the format lets us check."""
        for part in self.parts(self.grid.box(position)):
            with ExitStack() as held:
                out = scratch_array("verify", part.in_chunk.size, self.dtype.carrier)
                self.open(position, part.in_chunk, held)(out)

    def parts(self, box: Box) -> Iterator[Part]:
        """The overlap reads for a box."""
        if not box.volume:
            return
        most = WINDOW // self.dtype.itemsize
        for position in self.grid.touched(box).points():
            chunk = self.grid.box(position)
            overlap = box.intersect(chunk).relative_to(chunk.offset)
            origin = box.relative_to(chunk.offset).offset
            for piece in overlap.split_on_tiles(self.tile or chunk.size, most):
                yield Part(position, piece, piece.relative_to(origin))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


class blaming:
    """Reports missing or damaged bytes as an error that names the tensor and the file."""

    def __init__(self, what: str, store: Store, key: str) -> None:
        self._what, self._store, self._key = what, store, key

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or not isinstance(error, FileNotFoundError | EOFError | Damage):
            return
        reason = "it is missing" if isinstance(error, FileNotFoundError) else "it is cut short"
        raise CorruptCheckpointError(
            f"cannot read {self._what!r} from {self._store.where(self._key)}: "
            f"{error if isinstance(error, Damage) else reason}. If the checkpoint was being "
            "replaced, open it again; otherwise restore the file, or load the rest with select="
        ) from None


def arrays_in(tree: Any) -> dict[str, Array]:
    """A tree's arrays by name. Tied names give the same object."""
    return {name: array for name, (_, array) in located_arrays(tree).items()}


def located_arrays(tree: Any) -> dict[str, tuple[Path, Array]]:
    found = [(path, leaf) for path, leaf in trees.leaves(tree) if isinstance(leaf, Array)]
    return dict(zip(trees.unique_names(path for path, _ in found), found, strict=True))


class ArrayHandle:
    """An object that users hold in place of a stored array. A save streams from its `_array`."""

    _array: Array
