"""In a bucket, an incremental save has the server copy what has not changed."""

import numpy as np
import pytest

import zshard
from tests import services
from tests.proxy import Proxy, at_first
from tests.support import Place, assert_same, in_shards, noise

FROZEN = noise((2048, 1024))
both_layouts = pytest.mark.parametrize("layout", ["plain", "packed"])


def tree(step):
    return {"frozen": FROZEN, "hot": np.full(8, step)}


def save(runs, step, layout):
    return runs.save(step, tree(step) | {"frozen": in_shards(FROZEN, [1024])}, layout=layout)


def assert_holds(place, step):
    assert (place / step).open().verify().ok
    assert_same((place / step).load(), tree(step))


@both_layouts
def test_no_unchanged_byte_is_uploaded(s3, s3_port, layout):
    with Proxy(s3_port, latency=0) as proxy:
        runs = Place(s3.url, services.s3_options(proxy.port)).manager(incremental=True, keep_last=1)
        uploaded = []
        for step in range(3):
            proxy.sent.clear()
            save(runs, step, layout)
            uploaded.append(sum(proxy.sent))
            assert_holds(s3, step)
    assert uploaded[0] > FROZEN.nbytes
    assert max(uploaded[1:]) < 64 << 10  # the requests' own heads, and the metadata


@both_layouts
def test_on_azure(azure, layout):
    runs = azure.manager(incremental=True, keep_last=1)
    assert [save(runs, step, layout).bytes_reused for step in (0, 1)] == [0, FROZEN.nbytes]
    assert_holds(azure, 1)


@both_layouts
@pytest.mark.parametrize("spoil", ["delete", "overwrite"])
def test_a_damaged_object_is_written_again(s3, layout, spoil):
    save(runs := s3.manager(incremental=True), 0, layout)
    store = (s3 / 0).store
    key = max(store.statuses(), key=lambda status: status.size).key
    if spoil == "delete":
        store.delete([key])
    else:
        store.put(key, bytes(100) + store.get(key, 1 << 30)[100:])
    assert not save(runs, 1, layout).bytes_reused
    assert_holds(s3, 1)


@pytest.mark.parametrize(
    ("faults", "reused"), [(["refused", "lost"], FROZEN.nbytes), (["AccessDenied"], 0)]
)
def test_a_copy_is_tried_again_or_replaced_by_a_write(s3, s3_port, faults, reused):
    spoil = at_first(*faults)
    with Proxy(s3_port, latency=0) as proxy:
        runs = Place(s3.url, services.s3_options(proxy.port)).manager(incremental=True)
        save(runs, 0, "plain")
        proxy.spoil = lambda request: spoil(request) if "/1/frozen/c.0" in request else None
        assert save(runs, 1, "plain").bytes_reused == reused
    assert all(proxy.faults[fault] for fault in faults)
    assert_holds(s3, 1)


def test_a_base_on_another_store_only_means_that_all_is_written(s3, tmp_path):
    zshard.save_sharded(tmp_path / "0", tree(0))
    (s3 / 1).save(tree(1), base=tmp_path / "0")
    assert_holds(s3, 1)
    assert not zshard.save_sharded(tmp_path / "2", tree(2), base=(s3 / 1).open()).bytes_reused
