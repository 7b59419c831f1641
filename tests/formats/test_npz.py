"""NumPy's own files, with `np.load` as the oracle."""

import io
import random
import zipfile

import numpy as np
import pytest

import zshard
from tests.support import assert_same, bytes_read_by, changed_words, noise, on_linux, peak_memory_of
from zshard import CorruptCheckpointError, UnsupportedValueError

both = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "arrays.npz"


@both
@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_every_kind_of_array(file, save, where, path):
    arrays = {
        "rows": noise((9, 5, 4)),
        "fortran": np.asfortranarray(noise((9, 5, 4), ">i2")),
        "complex": noise((4, 3), ">c8"),
        "scalar": noise((), ">f8"),
        "empty": noise((0, 3), "bool"),
        "text": np.array(["a", "βγδ"], ">U3"),
        "records": noise((3,), [("a", ">i4"), ("β", "<f8", (2,))]),
        "times": noise((3,), "M8[s]"),
    }
    save(file, **{f"params/{name}": array for name, array in arrays.items()})
    native = {
        name: a.byteswap().view(a.dtype.newbyteorder()) if a.dtype.str[:2] in ">i>c>f" else a
        for name, a in arrays.items()
    }
    assert_same(zshard.load_sharded(file), {"params": native})
    for name in ("rows", "fortran"):
        assert_same(zshard.open(file)[f"params/{name}"][2:7:2, 1:, 3], native[name][2:7:2, 1:, 3])
    zshard.reshard(file, path, zshard.Sharding({"x": 2}, {"*fortran": [None, "x"]}), **where)
    assert_same(zshard.load_sharded(path), {"params": native})


def test_a_single_array_and_none(tmp_path, file):
    np.save(tmp_path / "w.npy", w := noise((3, 2)))
    assert_same(zshard.load_sharded(tmp_path / "w.npy"), {"value": w})
    np.savez(file)
    assert zshard.load_sharded(file) == {}


class MakesAFile:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@both
def test_what_is_no_plain_array_is_refused_by_name(tmp_path, file, save):
    save(file, objects=np.array([MakesAFile(tmp_path / "ran")]), w=np.ones(2))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("notes.txt", "hello")
        archive.writestr("odd.npy", archive.read("w.npy"), zipfile.ZIP_BZIP2)
    assert_same(zshard.load_sharded(file, select="w"), {"w": np.ones(2)})
    for name in ("objects", "notes.txt", "odd"):
        with pytest.raises(UnsupportedValueError, match=f"'{name}'.*select="):
            zshard.load_sharded(file, select=["w", name])
    assert not (tmp_path / "ran").exists()


@on_linux
def test_a_stored_member_is_read_by_range(file):
    np.savez(file, other=noise((512, 1024)), w=(w := noise((2048, 1024), seed=1)))
    options = {"sharding": zshard.Sharding({"x": 4}, {"*": ["x"]}), "rank": 2, "select": "w"}
    assert_same(zshard.load_sharded(file, **options)["w"], w[1024:1536])
    assert bytes_read_by(lambda: zshard.load_sharded(file, **options)) < 1.05 * (2 << 20)


@on_linux
def test_a_compressed_member_streams(file):
    w = np.repeat(np.arange(192 << 10, dtype="int32"), 256).reshape(-1, 4096)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        np.save(member := archive.open("w.npy", "w"), w)
        member.close()
    checkpoint = zshard.open(file)
    assert peak_memory_of(checkpoint.verify) < w.nbytes // 2
    assert bytes_read_by(checkpoint.verify) < 2 * file.stat().st_size
    for rows in (slice(9000, 9003), slice(5, 4000, 700), slice(-2, None)):
        assert_same(checkpoint["w"][rows, 100:600], w[rows, 100:600])


def test_a_compressed_member_is_checked(file):
    np.savez_compressed(file, w=noise((4096,)))  # deflate keeps noise as it is
    data = bytearray(file.read_bytes())
    data[8000] ^= 1
    file.write_bytes(data)
    with pytest.raises(CorruptCheckpointError, match="'w'.*fails its checksum"):
        zshard.load_sharded(file)


@both
def test_a_file_that_is_replaced_after_opening(file, save):
    save(file, w=np.ones(4))
    checkpoint = zshard.open(file)
    save(file, a=np.zeros(4), w=np.ones(4))
    with pytest.raises(CorruptCheckpointError, match="changed since it was opened"):
        checkpoint["w"][:]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_header_that_claims_more_than_is_there(file, method):
    header = {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(member := io.BytesIO(), header)
    with zipfile.ZipFile(file, "w", method) as archive:
        archive.writestr("w.npy", member.getvalue())
    with pytest.raises(CorruptCheckpointError, match="does not fit its shape"):
        zshard.open(file)


@both
def test_a_damaged_file_is_read_or_refused(file, save):
    save(file, a=np.ones((2, 3), ">f4", order="F"), b=np.arange(3))
    sound, rng, refused = file.read_bytes(), random.Random(0), 0
    for data in [sound[:-30], sound[:100], *(changed_words(rng, sound) for _ in range(150))]:
        file.write_bytes(data)
        try:
            zshard.load_sharded(file)
        except zshard.ZshardError:
            refused += 1
    assert refused > 40
