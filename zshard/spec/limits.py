"""Bounds on what a checkpoint may declare. Writers and readers enforce the same ones."""

DOCUMENT_BYTES = 256 << 20
DIMS = 32
ARRAY_BYTES = 1 << 60
CHUNKS_PER_ARRAY = 1 << 24
TILES_PER_CHUNK = 1 << 24
UNEVEN_EDGES = 1 << 22  # in all the distinct rectilinear grids of one document
COMPRESSED_TILE_BYTES = 16 << 20
WORLD_SIZE = 1 << 24
FILE_BYTES = 1 << 30  # of one file beside the arrays, which is read whole

INLINE_VALUE_BYTES = 4096  # a larger plain value lives outside the manifest


def is_within(value: object, low: int, high: int) -> bool:
    return type(value) is int and low <= value <= high
