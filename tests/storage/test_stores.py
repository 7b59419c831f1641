"""One conformance suite, run on local files and on real S3 and Azure servers."""

import logging
import multiprocessing
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint as dcp
import zarr

import zshard
import zshard.dcp
from tests import services
from tests.proxy import FAULTS, Proxy, at_random
from tests.ranks import run_ranks
from tests.support import Place, assert_same, files_in, in_shards, noise
from zshard import CheckpointExistsError, CorruptCheckpointError, StorageError
from zshard.spec import chunk
from zshard.storage.read_ahead import ReadAhead
from zshard.storage.store import read_bytes

layouts = pytest.mark.parametrize("layout", ["plain", "packed"])


def sample():
    """A state, and the tree that it loads as. One chunk is large enough for a multipart upload."""
    big, odd = noise((3000, 2048)), noise((22, 5))
    rest = {"é ?#%/~+": np.array(3), "none": np.ones((0, 2)), "log": list(range(2000))}
    state = {
        "big": in_shards(big, [2500]),
        "odd": in_shards(odd, [6, 11]),
        "own": zshard.PerRank(odd),
        **rest,
    }
    return state, {"big": big, "odd": odd, "own": odd, **rest}


def test_objects_ranges_and_listings(place):
    store = place.store
    for key, data in {"a/b/c": b"0123456789", "a/empty": b"", "ab": b"x"}.items():
        store.put(key, data)
    assert (place.files(), store.entries()) == (["a/b/c", "a/empty", "ab"], (["a"], ["ab"]))
    assert sorted(store.child("a").files()) == ["b/c", "empty"]
    assert [store.get(key, 99) for key in ("ab", "a/empty", "nothing")] == [b"x", b"", None]
    with closing(store.open("a/b/c")) as blob:
        assert (blob.size(), blob.tail(3), blob.tail(99), read_bytes(blob, 2, 3)) == (
            10,
            b"789",
            b"0123456789",
            b"234",
        )
        for start in (8, 10, 2**63):
            with pytest.raises(EOFError):
                read_bytes(blob, start, 3)
    store.delete(["a/b/c", "nothing"])
    assert place.files() == ["a/empty", "ab"]


def test_a_listing_shows_a_rewritten_object_without_its_time(s3):
    def listed_after(data):
        s3.store.put("chunk", data)
        return [status._replace(modified=0) for status in s3.store.statuses()]

    assert listed_after(b"old") != listed_after(b"new")


@pytest.mark.parametrize("hint", [[(6, 4), (0, 3)], [(2, 2)], [(0, 3), (8, 9)], [(0, 1 << 30)]])
def test_what_is_expected_never_changes_what_is_read(place, hint):
    place.store.put("digits", b"0123456789")
    with closing(place.store.open("digits")) as blob:
        blob.expect(hint)
        found = [read_bytes(blob, *each) for each in ((7, 1), (2, 3), (1, 2), (6, 4))]
    assert found == [b"7", b"234", b"12", b"6789"]


@pytest.mark.parametrize(
    ("most", "fetched"), [(9, [[(0, 3), (6, 4)], [(0, 3)]]), (6, [[(6, 4)], [(0, 3)], [(0, 3)]])]
)
def test_reading_ahead_holds_little_and_only_until_it_is_read(most, fetched):
    calls = []
    ahead = ReadAhead(lambda r: calls.append(r) or [memoryview(bytes(n)) for _, n in r], most)
    ahead.expect([(6, 4), (0, 3)])
    for each in ((6, 4), (0, 3), (0, 3)):
        read_bytes(ahead, *each)
    assert calls == fetched


@pytest.mark.parametrize("gap", [0, 100])
def test_tiles_are_found_by_the_index_in_any_order_and_after_gaps(place, gap):
    place.save({"w": (array := noise((64, 1024)))})
    stored = place.store.get("w/c.0.0", 1 << 20)
    tiling = chunk.tiling_of(place.open()["w"]._array.entry.spec, (0, 0))
    size, numbers = tiling.tile_bytes + 4, range(tiling.tiles)
    assert tiling.tiles > 1
    tiles = b"".join(stored[n * size :][:size] + bytes(gap) for n in reversed(numbers))
    index = np.array([(n * (size + gap), size) for n in reversed(numbers)], "<u8").tobytes()
    footer = stored[-tiling.tail_bytes :][: tiling.footer_bytes]
    place.put("w/c.0.0", tiles + footer + chunk.seal(index))
    assert_same(place.load(), {"w": array})
    assert place.open().verify().ok


def test_exactly_one_of_many_creates_wins(place):
    def create(number):
        try:
            place.store.create("claim", bytes([number]))
        except FileExistsError:
            return []
        return [number]

    with ThreadPoolExecutor(8) as pool:
        (winner,) = (number for won in pool.map(create, range(8)) for number in won)
    assert (place.files(), place.store.get("claim", 9)) == (["claim"], bytes([winner]))


@layouts
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_save_load_and_look(place, layout, compression):
    (state, expected), place = sample(), place / "run 1/100"
    place.save(state, layout=layout, compression=compression)
    assert_same(place.load(), expected)
    assert_same(place.open()["big"][2400:2600, 700:900], expected["big"][2400:2600, 700:900])
    assert place.open().to_zarr(select="é*")["%C3%A9%20%3F%23%25%2F%7E%2B"][...] == 3
    assert place.open().verify().ok
    assert not [key for key in place.files() if key.startswith("_zshard.")]
    with pytest.raises(CheckpointExistsError):
        place.save({})
    with pytest.raises(zshard.CheckpointNotFoundError, match="nearest: '100'"):
        Place(place.url[:-1], place.options).open()


def test_every_job(place, where):
    state, expected = sample()
    (place / "a").save(state)
    options = {"storage_options": place.options, "dst_storage_options": place.options, **where}
    columns = zshard.Sharding({"x": 2}, {"*": [None, "x"]})
    zshard.reshard((place / "a").url, (place / "b").url, columns, layout="packed", **options)
    assert (place / "b").open().verify(**where).ok
    assert zshard.diff((place / "a").url, (place / "b").url, **options).equal
    zshard.export((place / "b").url, (place / "hf").url, select=["big", "odd"], **options)
    assert_same(
        (place / "hf").load(framework="numpy"), {name: expected[name] for name in ("big", "odd")}
    )
    if where:
        futures = zshard.scatter(
            (place / "a").url, columns, select="odd", storage_options=place.options, **where
        )
        assert_same(futures[1].result(), {"odd": expected["odd"][:, 3:]})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_foreign_sources_and_the_dcp_back_ends(tmp_path_factory, place):
    folder, w = tmp_path_factory.mktemp("sources"), torch.arange(6.0)
    safetensors.numpy.save_file({"w": w.numpy()}, folder / "safe")
    torch.save({"w": w}, folder / "pickled")
    dcp.save({"w": w}, checkpoint_id=folder / "dcp")
    zarr.open_group(folder / "zarr", mode="w").create_array("w", data=w.numpy())
    for key, data in files_in(folder).items():
        place.put(key, data)
    dcp.save(
        {"w": w},
        storage_writer=zshard.dcp.Writer((place / "ours").url, storage_options=place.options),
    )
    for name in ("safe", "pickled", "dcp", "zarr", "ours"):
        assert_same((place / name).load(framework="torch"), {"w": w})
    dcp.load(
        target := {"w": w * 0},
        storage_reader=zshard.dcp.Reader((place / "ours").url, storage_options=place.options),
    )
    assert_same(target, {"w": w})


def save_steps(rank, place, layout):
    runs = place.manager(keep_last=2)
    for step in (9, 10, 11):
        runs.save_async(
            step,
            {"w": zshard.Sharded((2,), {rank: np.full(1, step)}), "me": zshard.PerRank(rank)},
            layout=layout,
        )
    assert_same(runs.load(), {"w": np.full(2, 11), "me": rank})
    with pytest.raises(zshard.MismatchError, match="one path"):
        (place / f"rank{rank}").save({"w": np.ones(1)})


@layouts
def test_a_manager_on_two_ranks(place, layout):
    run_ranks(2, save_steps, place, layout)
    assert place.manager().steps() == [10, 11]
    assert {key.partition("/")[0] for key in place.files()} == {"10", "11"}


@layouts
@pytest.mark.parametrize("damage", ["delete", "empty", "cut"])
def test_damage_is_an_error_that_names_the_file(place, layout, damage):
    (place := place / "c").save({"w": noise((300, 300))}, layout=layout)
    for key in (key for key in place.files() if not key.endswith("zarr.json")):
        sound = place.store.get(key, 1 << 20)
        if damage == "delete":
            place.store.delete([key])
        else:
            place.put(key, sound[: len(sound) // 2 * (damage == "cut")])
        with pytest.raises(CorruptCheckpointError, match=f"'w' from .*{key}"):
            place.load()
        assert list(place.open().verify().damaged) == ["w"]
        place.put(key, sound)


def test_other_peoples_files_are_never_deleted(place):
    (place / "mine").put("w/zarr.json", b"{}")
    with pytest.raises(CheckpointExistsError, match="did not write.*'w/zarr.json'"):
        (place / "mine").save({"w": np.ones(1)}, overwrite=True)
    runs = place.manager(keep_last=1)
    runs.save(1, {"w": np.ones(1)})
    (place / "1").put("stats/c.0", b"mine")
    with pytest.raises(CheckpointExistsError):
        runs.save(1, {}, overwrite=True)
    with pytest.warns(zshard.ZshardWarning, match="left files"):
        runs.save(2, {})
    assert place.files() == ["1/stats/c.0", "2/zarr.json", "mine/w/zarr.json"]


@pytest.mark.parametrize("cloud", ["s3", "azure"])
def test_an_overwrite_is_refused_on_an_object_store(request, cloud):
    (place := request.getfixturevalue(cloud)).save({"step": 1})
    with pytest.raises(CheckpointExistsError, match="cannot be replaced atomically.*new path"):
        place.save({"step": 2}, overwrite=True)
    assert place.load() == {"step": 1}


def test_many_objects_are_deleted_in_one_call(place):
    keys = [f"k{number}" for number in range(600)]
    for key in keys[::150]:
        place.put(key, b"x")
    place.store.delete(keys[1:])
    assert place.files() == ["k0"]


@layouts
def test_saves_and_loads_stay_right_on_a_slow_and_faulty_network(s3, s3_port, layout):
    state, expected = sample()
    with Proxy(s3_port, latency=0.03, spoil=at_random(0.2)) as proxy:
        far = Place(s3.url, services.s3_options(proxy.port))
        runs = far.manager(keep_last=1)
        for step in range(3):
            runs.save(step, state, layout=layout)
            assert_same(runs.load(), expected)
        assert (far / "2").open().verify().ok
    assert all(proxy.faults[fault] for fault in FAULTS)
    assert any("partNumber=2" in request for request in proxy.requests)
    assert {key.partition("/")[0] for key in s3.files()} == {"2"}


@layouts
def test_a_small_chunk_comes_with_its_footer_in_one_request(s3, s3_port, layout):
    # The last chunk of "short" has tiles that lie wholly outside the array, and are not stored.
    arrays = {"even": noise((64, 1024)), "short": noise((64, 1280))}
    state = {
        "even": in_shards(arrays["even"], [32]),
        "short": in_shards(arrays["short"], [], [1024]),
    }
    s3.save(state, layout=layout)
    with Proxy(s3_port, latency=0) as proxy:
        assert_same(Place(s3.url, services.s3_options(proxy.port)).load(), arrays)
    assert sum("/c." in request or "/pack." in request for request in proxy.requests) == 4


def test_secrets_appear_nowhere(s3, s3_port, caplog):
    caplog.set_level(logging.DEBUG)
    runs = s3.manager()
    runs.save(1, {"w": np.ones(2)})
    checkpoint = (s3 / "1").open()
    shown = [
        repr(runs),
        repr(checkpoint),
        checkpoint._repr_html_(),
        repr(vars(checkpoint["w"]._array)),
    ]
    shown += [repr(checkpoint.to_zarr()), *(str(s3.store.get(key, 1 << 20)) for key in s3.files())]
    with Proxy(s3_port, latency=0, spoil=at_random(1)) as broken:
        for place, message in (
            (
                Place(s3.url, {**s3.options, "secret_access_key": services.SECRET + "x"}),
                "Signature",
            ),
            (Place(s3.url, {**s3.options, "access_key_id": services.KEY + "x"}), "403|Access"),
            (Place(s3.url, {**s3.options, "access_key_id": "a\nb"}), "cannot"),
            (Place("s3://no-such-bucket/x", s3.options), "bucket"),
            (Place(s3.url, services.impatient_s3_options(broken.port, times=1)), "cannot"),
            (Place(s3.url, {**s3.options, "secrett": services.SECRET}), "secrett"),
            (
                Place(f"s3://{services.KEY}:{services.SECRET}@bucket/x", s3.options),
                "storage_options=",
            ),
        ):
            for attempt in (
                lambda place=place: (place / "2").save({"w": np.ones(1)}),
                (place / "1").load,
            ):
                with pytest.raises(zshard.ZshardError, match=message) as caught:
                    attempt()
                shown += traceback.format_exception(caught.value)
    text = "\n".join([*shown, caplog.text])
    assert services.SECRET not in text
    assert services.KEY not in text


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_does_not_hang(s3):
    s3.save({})

    def child():
        with pytest.raises(StorageError, match="forked"):
            s3.load()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("ftp://host/x", "cannot use ftp://"),
        ("s3:/bucket/x", "pathlib"),
        ("s3://bucket/../x", "plain prefix"),
        ("", "expected a path"),
    ],
)
def test_bad_urls(url, message):
    with pytest.raises(zshard.UnsupportedValueError, match=message):
        zshard.open(url)


def test_local_paths_as_people_write_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    zshard.save_sharded("~/a b/", {"step": 1})
    (tmp_path / "latest").symlink_to("a b")
    zshard.save_sharded("latest", {"step": 2}, overwrite=True)
    assert (tmp_path / "latest").is_symlink()
    for spelling in ("./a b", (tmp_path / "a b").as_uri(), tmp_path / "latest"):
        assert zshard.load_sharded(spelling) == {"step": 2}
    zshard.save_sharded("n" * 255, {})
    with pytest.raises(CheckpointExistsError, match="is a file"):
        zshard.save_sharded("a b/zarr.json", {})
    with pytest.raises(StorageError, match="cannot save to"):
        zshard.save_sharded("a b/zarr.json/below", {})


def test_a_second_path_takes_the_firsts_options(s3):
    (s3 / "a").save({"w": np.arange(3)})
    for job, name in ((zshard.reshard, "b"), (zshard.export, "c")):
        job((s3 / "a").url, (s3 / name).url, storage_options=s3.options)
        assert zshard.diff((s3 / "a").url, (s3 / name).url, storage_options=s3.options).equal


def test_an_option_that_makes_obstore_panic_is_a_typed_error(s3):
    with pytest.raises(zshard.UnsupportedValueError, match="storage_options for .* are invalid"):
        zshard.open(s3.url, storage_options=s3.options | {"timeout": "100s"})
