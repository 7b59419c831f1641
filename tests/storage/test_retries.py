"""A passing fault of an object store is outlasted, and a lasting one is a StorageError."""

from contextlib import closing

import pytest
import zarr

from tests.proxy import FAULTS, Proxy, at_first
from tests.services import impatient_s3_options
from tests.support import Place, assert_same, files_in, noise
from zshard import StorageError
from zshard.storage.store import read_bytes


def through(proxy, place, **limits):
    return Place(place.url, impatient_s3_options(proxy.port, **limits))


@pytest.mark.parametrize("second", FAULTS)
@pytest.mark.parametrize("first", FAULTS)
def test_every_request_outlasts_two_faults_in_a_row(s3, s3_port, first, second):
    large = noise((9, 1 << 18)).tobytes()
    with Proxy(s3_port, latency=0, spoil=at_first(first, second)) as proxy:
        store = through(proxy, s3).store
        store.create("created", b"once")
        store.put("small", b"0123456789")
        store.put("large", large)
        with closing(store.open("small")) as blob:
            assert (blob.size(), read_bytes(blob, 2, 3)) == (10, b"234")
        assert store.get("created", 99) == b"once"
        assert sorted(store.files()) == store.entries()[1] == ["created", "large", "small"]
        store.delete(["created", "small"])
    assert any("partNumber" in request for request in proxy.requests)
    assert (s3.files(), s3.store.get("large", len(large)) == large) == (["large"], True)


@pytest.mark.parametrize(
    "code", ["RequestTimeout", "InvalidPart", "OperationAborted", "ConditionalRequestConflict"]
)
def test_a_save_outlasts_replies_that_ask_for_another_try(s3, s3_port, code):
    state, once = {"w": noise((9, 1 << 18))}, at_first(code)
    with Proxy(s3_port, 0, lambda line: once(line) if line.startswith("P") else None) as proxy:
        through(proxy, s3).save(state)
    assert proxy.faults[code]
    assert_same(s3.load(), state)


@pytest.mark.parametrize("faults", [["cut in the body"], ["refused", "cut in the body"]])
def test_a_foreign_zarr_group_outlasts_cut_off_replies(s3, s3_port, tmp_path, faults):
    w = noise((22, 5))
    zarr.open_group(tmp_path, mode="w").create_array("w", data=w, chunks=(11, 5))
    for key, data in files_in(tmp_path).items():
        s3.put(key, data)
    with Proxy(s3_port, 0, at_first(*faults)) as proxy:
        assert_same(through(proxy, s3).load(), {"w": w})


@pytest.mark.parametrize("write", ["put", "create"])
@pytest.mark.parametrize(
    ("fault", "times", "requests"),
    [
        ("refused", 0, 1),
        ("refused", 2, 3),
        ("OperationAborted", 0, 1),
        ("OperationAborted", 2, 3),
        ("AccessDenied", 2, 1),
    ],
)
def test_a_lasting_fault_is_retried_as_often_as_asked(s3, s3_port, write, fault, times, requests):
    with Proxy(s3_port, 0, lambda line: fault) as proxy, pytest.raises(StorageError):
        getattr(through(proxy, s3, times=times).store, write)("a", b"")
    assert len(proxy.requests) == requests


@pytest.mark.parametrize("fault", ["refused", "cut in the head", "OperationAborted"])
@pytest.mark.parametrize(("seconds", "most"), [(0.1, 1), (0.5, 4)])
def test_a_lasting_fault_is_retried_no_longer_than_asked(s3, s3_port, fault, seconds, most):
    with Proxy(s3_port, 0.2, lambda line: fault) as proxy, pytest.raises(StorageError):
        through(proxy, s3, times=20, seconds=seconds).put("a", b"")
    assert len(proxy.requests) <= most
