"""Reads and writes as plain data, which an executor runs without knowing the format.

A record has two halves. Its pattern depends only on shapes, so all the tensors of one shape share
it. The rest says which object it is about.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from zshard.engine.buffers import Source
from zshard.geometry.box import Box, Shape
from zshard.spec.chunk import Identity, Tiling
from zshard.storage.store import Range, Store


class Extent(NamedTuple):
    """Where a chunk's bytes are: a whole object, or `size` bytes of one from `offset`."""

    store: Store
    key: str
    offset: int = 0
    size: int | None = None
    # For bytes with no checksums: the object's version when its header was read.
    version: str | None = None


class Footer(NamedTuple):
    """The checksums that cover a chunk, and whose they must say they are."""

    tiling: Tiling
    identity: Identity
    key: str | None = None  # an object of its own; by default it ends the chunk


class Fetch(NamedTuple):
    """`length` bytes from `offset` in a chunk, to `at` in the working buffer."""

    offset: int
    at: int
    length: int


class Segment(NamedTuple):
    """Bytes `start` to `stop` of each of some neighbouring tiles, and where their elements go.

    The tiles' bytes are fetched to `at` in the working buffer, `spacing` bytes apart. There the
    elements form one strided array, so one copy moves them all and writes the target in order.
    That is 1.6 times as fast as a copy for each tile. A chunk without tiles counts as one tile.
    """

    tiles: range
    start: int
    stop: int
    at: int
    spacing: int
    skip: int  # bytes from `at` to the first element
    shape: Shape  # the target's, with the last dim split in two if there are several tiles
    strides: Shape
    target: Box  # within the box that is read


class Step(NamedTuple):
    """As much of a read as is fetched, checked and copied while it stays in the CPU's cache."""

    segments: list[Segment]
    size: int  # in the working buffer
    # These hold if each of `tiles` is at its one of `offsets`, where zshard's writer puts it.
    fetches: list[Fetch]
    tiles: list[int]
    offsets: list[int]


class ReadPattern(NamedTuple):
    """How to read a box from any chunk of one shape and tiling."""

    shape: Shape
    itemsize: int
    steps: list[Step]
    ranges: list[Range]  # of all the steps' fetches
    # Where zshard's writer puts the footer of an uncompressed chunk, so it can come with the data.
    footer_offset: int | None = None
    ranges_with_footer: list[Range] | None = None


class Read(NamedTuple):
    """A box of one chunk, of at most one window."""

    name: str  # of the tensor, for messages
    extent: Extent
    pattern: ReadPattern
    footer: Footer | None = None
    compressed: bool = False

    @property
    def shape(self) -> Shape:
        return self.pattern.shape

    @property
    def itemsize(self) -> int:
        return self.pattern.itemsize


class Compute(NamedTuple):
    """A box that takes arithmetic, or another library. `function(*inputs, out)` fills it."""

    function: Callable[..., None]
    inputs: tuple[Record, ...]
    shape: Shape
    itemsize: int


class Part(NamedTuple):
    """A record that fills a box, with the box's dims put in the order of `axes`, and reshaped."""

    record: Record
    box: Box
    axes: Shape | None = None


class Gather(NamedTuple):
    """A box of a view, whose parts are each read straight into place."""

    parts: tuple[Part, ...]
    shape: Shape
    itemsize: int


Record: TypeAlias = Read | Compute | Gather


class Window(NamedTuple):
    """As much of a band as is taken from its source at once."""

    shape: Shape
    box: Box  # within the chunk; smaller than `shape` where the rest is padding


class Band(NamedTuple):
    """Consecutive tiles, which a row-major source delivers together."""

    counts: Shape
    tiles: list[int]
    windows: list[Window]  # several only where one tile is larger than a window


class WritePattern(NamedTuple):
    """How to write any chunk of one shape and tiling."""

    tiling: Tiling
    shape: Shape  # of the elements that it holds
    bands: list[Band]
    compression: str | None


class Write(NamedTuple):
    """One chunk, tiled and checksummed. It starts at `origin` in its source."""

    source: Source
    origin: Shape
    pattern: WritePattern
    footer: Footer


class ObjectWrite(NamedTuple):
    """One object, made of these parts end to end."""

    key: str
    parts: list[Write | bytes]
    nbytes: int  # an estimate, by which a store chooses how to upload it
