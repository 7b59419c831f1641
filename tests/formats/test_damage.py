"""Damaged files give the right bits or a typed error, and never anything else."""

import random
import shutil

import numpy as np
import pytest
import zarr

import zshard
from tests.executors import on_both
from tests.support import assert_same, files_in, flip_bit, in_shards, noise
from zshard import CorruptCheckpointError
from zshard.spec.chunk import seal

pytestmark = on_both


def save(path, seed, **options):
    """Tiled, padded, bare, tied, per-rank and large values. Returns the tree that it loads as."""
    rng = np.random.default_rng(seed)
    tiled, bare = rng.integers(0, 9, (101, 512), "int32"), noise((22, 5), seed=seed)
    rest = {"scalar": np.array(seed), "log": [seed, *range(1500)], "step": seed}
    w = in_shards(tiled, [51])
    state = {
        "model": {"w": w, "tied": w, "bare": in_shards(bare, [6, 11])},
        "own": zshard.PerRank(bare),
        **rest,
    }
    zshard.save_sharded(path, state, **options)
    return {"model": {"w": tiled, "tied": tiled, "bare": bare}, "own": bare, **rest}


def splice(start, stop):
    return lambda ours, theirs: ours[:start] + theirs[start:stop] + ours[stop:]


DAMAGE = {
    "one bit": lambda ours, _: bytes([ours[0] ^ 1]) + ours[1:],
    "deleted": lambda *_: None,
    "emptied": lambda *_: b"",
    "cut short": lambda ours, _: ours[:-1],
    "zeroed": lambda ours, _: bytes(len(ours)),
    "from another save": lambda _, theirs: theirs,
    "its first tile from another save": splice(0, 51 * 256 + 4),
    "its end from another save": splice(20_000, 10**9),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_chunk_is_an_error_that_names_the_tensor_and_the_file(tmp_path, path, damage):
    expected = save(path, 1)
    save(tmp_path / "other", 2)
    file = path / "model/w/c.1.0"
    changed = damage(file.read_bytes(), (tmp_path / "other/model/w/c.1.0").read_bytes())
    file.unlink() if changed is None else file.write_bytes(changed)
    with pytest.raises(CorruptCheckpointError, match="'model/w' from .*model/w/c.1.0"):
        zshard.load_sharded(path)
    assert_same(zshard.open(path)["model/w"][:51], expected["model"]["w"][:51])


def test_a_sound_chunk_in_the_wrong_place_is_caught(path):
    zshard.save_sharded(path, {"a": in_shards(np.arange(4), [2]), "b": np.arange(2)})
    for source in ("a/c.1", "b/c.0"):
        shutil.copy(path / source, path / "a/c.0")
        with pytest.raises(CorruptCheckpointError, match="another array or position"):
            zshard.load_sharded(path, select="a")


@pytest.mark.parametrize("damage", ["flipped", "swapped", "swapped under their seals", "foreign"])
def test_tiles_that_are_checked_together_are_each_tied_to_their_place(tmp_path, path, damage):
    for seed, where in enumerate((path, tmp_path / "other")):
        zshard.save_sharded(where, {"w": noise((64, 1024), seed=seed)})
    size = 64 * 128 * 4 + 4  # a sealed tile, of 8 side by side
    data, other = ((where / "w/c.0.0").read_bytes() for where in (path, tmp_path / "other"))
    first, second = data[:size], data[size : 2 * size]
    assert zarr.open_array(path / "w", mode="r").chunks == (64, 128)
    start = {
        "flipped": first + bytes([second[0] ^ 1]),
        "swapped": second + first,
        "swapped under their seals": second[:-4] + first[-4:] + first[:-4],
        "foreign": first + other[size : 2 * size],
    }[damage]
    (path / "w/c.0.0").write_bytes(start + data[len(start) :])
    with pytest.raises(CorruptCheckpointError, match="tile [01] fails its checksum"):
        zshard.load_sharded(path)


def test_verify_lists_every_damaged_name_and_the_rest_still_loads(path):
    expected = save(path, 1)
    flip_bit(path / "model/w/c.0.0", 3000)
    (path / "model/bare/c.2.0.sum").unlink()
    (path / "scalar/zarr.json").write_text("{}")
    next(path.glob("_zshard-*/rank.0/own/c.0.0")).write_bytes(b"")
    report = zshard.open(path).verify()
    assert (report.ok, report.unchecked) == (False, [])
    assert set(report.damaged) == {"model/w", "model/tied", "model/bare", "scalar", "own"}
    rest = ["scalar", "log", "step"]
    assert_same(zshard.load_sharded(path, select=rest), {name: expected[name] for name in rest})


def mutate(rng, data, donors):
    at = rng.choice([rng.randrange(len(data)), max(len(data) - rng.randrange(1, 300), 0)])
    length, donor = rng.choice([1, 4, 64, 5000]), rng.choice(donors)
    return rng.choice(
        [
            data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :],
            data[:at] + rng.randbytes(length) + data[at + length :],
            data[:at] + bytes(length) + data[at + length :],
            data[:at] + data[at + length :],
            data[:at] + rng.randbytes(length) + data[at:],
            data[:at] + donor[at:],
            data[:at],
            donor,
            None,
        ]
    )


NAMES = ["model/w", "model/tied", "model/bare", "own", "scalar", "log", "step"]


@pytest.mark.parametrize("layout", ["plain", "packed"])
@pytest.mark.parametrize("compression", [None, pytest.param("zstd", marks=pytest.mark.slow)])
def test_seeded_changes(tmp_path, path, layout, compression):
    """250 for each of four forms."""
    expected = save(path, 1, layout=layout, compression=compression)
    save(tmp_path / "other", 2, layout=layout, compression=compression)
    sound, others = (list(files_in(folder).items()) for folder in (path, tmp_path / "other"))
    rng, outcomes = random.Random(f"{layout} {compression}"), set()
    for _ in range(250):
        number = rng.randrange(len(sound))
        key, data = sound[number]
        changed = mutate(rng, data, [others[number][1], rng.choice(sound)[1]])
        (path / key).unlink() if changed is None else (path / key).write_bytes(changed)
        # Another save's sound manifest is no damage: its own small values rightly load.
        if not (key == "zarr.json" and changed == others[number][1]):
            outcomes.add(check(path, expected))
        (path / key).write_bytes(data)
    assert outcomes >= {"no manifest", "some damage"}


def check(path, expected):
    try:
        damaged = zshard.open(path).verify().damaged
    except zshard.ZshardError:
        return "no manifest"
    for name in NAMES:
        try:
            found = zshard.load_sharded(path, select=name)
        except CorruptCheckpointError:
            assert name in damaged
            continue
        first, _, second = name.partition("/")
        assert_same(
            found, {first: {second: expected[first][second]} if second else expected[first]}
        )
    return "some damage" if damaged else "harmless"


def test_to_zarr_checks_tiles_against_the_footer_too(path):
    save(path, 1)
    data, size = (file := path / "model/w/c.0.0").read_bytes(), 51 * 256 + 4
    file.write_bytes(data[size : 2 * size] + data[:size] + data[2 * size :])
    with pytest.raises(CorruptCheckpointError, match="c.0.0.*tile 0 fails"):
        zshard.open(path).to_zarr(select="model/w")["model/w"][:]


@pytest.mark.parametrize(
    "name", ["lost+found/x", "_zshard.notes.txt", "model/w/c.7.7", "own/zarr.json"]
)
def test_files_that_only_look_like_ours_stop_an_overwrite(path, name):
    save(path, 1)
    (path / name).parent.mkdir(exist_ok=True)
    (path / name).write_text("mine")
    with pytest.raises(zshard.CheckpointExistsError, match="did not write"):
        save(path, 2, overwrite=True)


@pytest.mark.parametrize("file", ["zarr.json", "_zshard-*/table", "_zshard-*/rank.0/zarr.json"])
def test_verify_trusts_nothing_that_it_read_before(path, file):
    save(path, 1, layout="packed")
    checkpoint, victim = zshard.open(path), next(path.glob(file))
    sound = victim.read_bytes()
    for data in (sound, bytes(len(sound)), sound):
        victim.write_bytes(data)
        assert checkpoint.verify().ok == (data == sound)


def test_a_restored_table_is_read_again(path):
    zshard.save_sharded(path, {"w": np.arange(3)}, layout="packed")
    w, table = zshard.open(path)["w"], next(path.glob("_zshard-*/table"))
    flip_bit(table, 0)
    with pytest.raises(CorruptCheckpointError):
        w[:]
    flip_bit(table, 0)
    assert_same(w[:], np.arange(3))


def test_bytes_after_a_chunk_spoil_no_load_but_verify_reports_them(path):
    expected = save(path, 1)
    with open(path / "model/w/c.1.0", "ab") as file:
        file.write(b"\n")
    assert_same(zshard.load_sharded(path), expected)
    assert "model/w" in zshard.open(path).verify().damaged


def test_verify_reports_a_tile_size_that_would_mislead_other_readers(path):
    zshard.save_sharded(path, {"w": noise((64, 1024))})
    data, index_bytes = (file := path / "w/c.0.0").read_bytes(), 8 * 16 + 4
    index = np.frombuffer(data[-index_bytes:-4], "<u8").copy()
    index[1] -= 4
    file.write_bytes(data[:-index_bytes] + seal(index.tobytes()))
    assert "wrong size" in zshard.open(path).verify().damaged["w"]
