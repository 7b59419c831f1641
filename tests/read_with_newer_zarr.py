"""Run by test_zarr_readers.py, in an environment with zarr 3.4 or later."""

import sys
from pathlib import Path

import zarr

folder = Path(sys.argv[1])
zarr.config.set({"array.rectilinear_chunks": True})


def check(group):
    for name, rows in (("bare", (6, 5, 6, 5)), ("tiled", (256, 512, 512))):
        assert group[name][...].tobytes() == (folder / name).read_bytes(), name
        assert group[name].write_chunk_sizes[0] == rows, name


assert "zshard" not in sys.modules  # so bfloat16 must come through the entry point
check(zarr.open_group(folder / "plain", mode="r"))

import zshard  # noqa: E402

check(zshard.open(folder / "packed").to_zarr())
