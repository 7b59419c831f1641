"""Files and arguments that are wrong in any way. `make test-sanitized` also watches memory."""

import random
from collections import Counter

import numpy as np
import pytest

import zshard
from tests import executors
from tests.support import changed_words, noise
from zshard.engine.executor import batches, compiled
from zshard.spec.chunk import seal
from zshard.spec.table import ENTRY_BYTES, PackEntry
from zshard.storage.local import LocalStore


@pytest.fixture(autouse=True)
def kernel(monkeypatch):
    executors.require_kernel()
    # From malloc and with no byte to spare, so that AddressSanitizer sees any overrun.
    monkeypatch.setattr(batches, "scratch", lambda _, size: np.empty(size, np.uint8))
    return compiled.kernel


def outcome_of(read):
    try:
        return read().tobytes()
    except zshard.CorruptCheckpointError as error:
        return str(error)


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_a_sealed_but_wrong_footer_or_index_ends_alike_on_both(path, monkeypatch, layout):
    whole, rng, outcomes = noise((200, 512)), random.Random(0), Counter()
    zshard.save_sharded(path, {"w": whole}, layout=layout)
    w, file = zshard.open(path)["w"], max(path.rglob("*"), key=lambda file: file.stat().st_size)
    tiling, data = w._array.locate((0, 0))[1].tiling, file.read_bytes()
    footer = len(data) - tiling.tail_bytes
    index = footer + tiling.footer_bytes
    for _ in range(600):
        start, stop = rng.choice([(footer, index), (index, len(data))])
        changed = seal(changed_words(rng, data[start : stop - 4]))
        file.write_bytes(data[:start] + changed + data[stop:])
        box = rng.choice([np.s_[:], np.s_[30:150, 100:400], np.s_[199]])
        found = []
        for executor in executors.EXECUTORS:
            executors.use(monkeypatch.setattr, executor)
            found.append(outcome_of(lambda box=box: zshard.open(path)["w"][box]))
        is_right = [each == whole[box].tobytes() for each in found]
        assert all(right or type(each) is str for right, each in zip(is_right, found, strict=True))
        assert found[0] == found[1]
        outcomes[is_right[0]] += 1
    assert min(outcomes[True], outcomes[False]) > 100


@pytest.mark.parametrize("offset", [2**61 - 10, 2**62 - 10, 2**63 - 10, 2**64 - 10])
def test_a_chunk_that_the_table_puts_beyond_any_file_is_damage(path, offset):
    zshard.save_sharded(path, {"w": noise((200, 512))}, layout="packed")
    (table,) = (file for file in path.rglob("*") if file.stat().st_size == ENTRY_BYTES)
    table.write_bytes(PackEntry.decode(table.read_bytes())._replace(offset=offset, size=5).encode())
    with pytest.raises(zshard.CorruptCheckpointError, match="cannot read 'w'"):
        zshard.load_sharded(path)


def recorded(monkeypatch, name, action):
    calls, real = [], getattr(compiled.kernel, name)
    with monkeypatch.context() as patch:
        patch.setattr(compiled.kernel, name, lambda *args: calls.append(args) or real(*args))
        action()
    return calls


def changed(rng, value):
    """The same arguments, with one of them wrong. Paths stay, so that no other file is touched."""
    if isinstance(value, tuple) and value:
        at = rng.randrange(len(value))
        return (*value[:at], changed(rng, value[at]), *value[at + 1 :])
    if isinstance(value, bytes) and not value.startswith(b"/") and len(value) >= 8:
        words = np.frombuffer(value, np.int64, len(value) // 8).copy()
        at = rng.randrange(len(words))
        near = int(words[at]) + rng.choice([-4, -1, 1, 4, 64])
        words[at] = rng.choice([0, 1, -1, 2**31, 2**62, 2**63 - 1, -(2**63), near % 2**63])
        return rng.choice([words.tobytes()] * 8 + [value[:-8], value + value[-8:]])
    if isinstance(value, int):
        return rng.choice([0, -1, value + 1, 2**62, 2**63 - 1])
    if isinstance(value, np.ndarray | memoryview) and np.ndim(value) and len(value) > 1:
        array = np.asarray(value)
        return rng.choice([array[:-1].copy(), array[:1].copy(), array.T, array[None], array[::-1]])
    return value


@pytest.mark.parametrize("name", ["read_files", "write_files", "untile_step", "tile_band"])
def test_wrong_arguments_are_refused_or_harmless(path, monkeypatch, kernel, name):
    def save_and_load():
        state = {"w": noise((100, 512)), "b": noise((7, 3, 2), "int8")}
        zshard.save_sharded(path, state)
        zshard.open(path)["w"][5:90, 3:500], zshard.load_sharded(path)

    monkeypatch.setattr(LocalStore, "is_folder", name.endswith("files"))
    rng, outcomes = random.Random(name), Counter()
    calls = recorded(monkeypatch, name, save_and_load)
    if name == "write_files":  # the save has since moved its folder
        calls = [((), tuple(moved(path, parts)), buffer, int) for _, parts, buffer, _ in calls]
    with executors.system_call("fsync", lambda fd: None):
        for _ in range(600 if name == "write_files" else 6000):
            call = rng.choice(calls)
            try:
                getattr(kernel, name)(*changed(rng, call[:2]), *call[2:])
                getattr(kernel, name)(*changed(rng, call))
                outcomes["ran"] += 1
            except (ValueError, TypeError, BufferError):
                outcomes["refused"] += 1
    assert min(outcomes["ran"], outcomes["refused"]) > 20


def moved(folder, parts):
    for number, (path, source, tiling, identity, footer) in enumerate(parts):
        own = bytes(folder / str(number))
        yield path and own, source, tiling, identity, footer and own + b".sum"
