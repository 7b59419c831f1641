"""Small helpers that many tests share. They import torch only when they are given tensors."""

import ctypes
import gc
import itertools
import math
import os
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import zshard
from zshard.storage.locate import locate

ROOT = Path(__file__).parent.parent


def noise(shape, dtype="float32", seed=0):
    """Random bits, so NaNs with payloads and negative zeros are among them."""
    dtype = np.dtype(dtype)
    high = 2 if dtype.kind == "b" else 256
    data = np.random.default_rng(seed).integers(0, high, math.prod(shape) * dtype.itemsize, "u1")
    return data.view(dtype).reshape(shape)


def raw(value):
    if type(value).__module__.startswith("torch"):
        import torch

        flat = value.detach().cpu().resolve_conj().reshape(-1)
        return (
            torch.empty_like(flat, memory_format=torch.contiguous_format)
            .copy_(flat)
            .view(torch.uint8)
            .numpy()
            .tobytes()
            if flat.numel()
            else b""
        )
    return np.asarray(value).tobytes()


def assert_same(found, expected, where="the tree"):
    """Equal in type, order and bits, all the way down."""
    if hasattr(expected, "shape") and hasattr(expected, "dtype"):
        assert (tuple(found.shape), found.dtype) == (tuple(expected.shape), expected.dtype), where
        assert raw(found) == raw(expected), where
        return
    assert type(found) is type(expected), where
    if isinstance(expected, dict):
        assert [(type(key), key) for key in found] == [(type(key), key) for key in expected], where
        for key in expected:
            assert_same(found[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), where
        for index, member in enumerate(expected):
            assert_same(found[index], member, f"{where}/{index}")
    else:
        assert found == expected or repr(found) == repr(expected), where


def in_shards(array, *cuts):
    """An array as a `Sharded` that holds all of it, cut at these places along each dim."""
    cuts = [*cuts, *[()] * (array.ndim - len(cuts))]
    bounds = [sorted({0, *at, length}) for at, length in zip(cuts, array.shape, strict=True)]
    spans = [list(itertools.pairwise(along)) or [(0, 0)] for along in bounds]
    shards = {
        tuple(start for start, _ in box): array[(*(slice(*span) for span in box), ...)]
        for box in itertools.product(*spans)
    }
    return zshard.Sharded(array.shape, shards)


def files_in(folder):
    """Each file's bytes by relative path."""
    found = (file for file in sorted(Path(folder).rglob("*")) if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in found}


def flip_bit(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


def changed_words(rng, data):
    """The bytes, with one word set to a value that parsers often trip on."""
    data = bytearray(data)
    width = rng.choice([1, 4, 8])
    at = rng.randrange(len(data) // width) * width
    value = rng.choice([0, 1, 5000, 2**31, 2**62, 2**64 - 1, rng.getrandbits(16)])
    data[at : at + width] = (value % 256**width).to_bytes(width, "little")
    return bytes(data)


def process_field(file, field):
    text = Path(f"/proc/self/{file}").read_text()
    return int(text.split(f"{field}:")[1].split()[0])


def bytes_read_by(function):
    """The kernel's count of the bytes that this process reads during a call."""
    before = process_field("io", "rchar")
    function()
    return process_field("io", "rchar") - before


def release_unused_memory():
    """So that what is measured next cannot live off memory that was freed earlier."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def restart_peak_memory():
    """Count the peak from now on. Returns the resident memory, in KiB."""
    release_unused_memory()
    Path("/proc/self/clear_refs").write_text("5")
    return process_field("status", "VmRSS")


def peak_memory_of(function):
    """How many bytes resident memory rises during a call."""
    before = restart_peak_memory()
    function()
    return (process_field("status", "VmHWM") - before) << 10


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def skip_outside_ci(reason):
    """What CI sets up is optional elsewhere, but in CI its tests must run."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


class Place(NamedTuple):
    """A folder on some store, and the options that reach it."""

    url: str
    options: dict | None

    def __truediv__(self, name):
        return Place(f"{self.url}/{name}", self.options)

    @property
    def store(self):
        return locate(self.url, self.options)

    def files(self):
        return sorted(self.store.files())

    def put(self, key, data):
        if self.options is None:
            os.makedirs(self.url, exist_ok=True)
        self.store.put(key, data)

    def save(self, state, **options):
        zshard.save_sharded(self.url, state, storage_options=self.options, **options)

    def load(self, *state, **options):
        return zshard.load_sharded(self.url, *state, storage_options=self.options, **options)

    def open(self):
        return zshard.open(self.url, storage_options=self.options)

    def manager(self, **options):
        return zshard.CheckpointManager(self.url, storage_options=self.options, **options)
