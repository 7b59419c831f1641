"""With default options, an outage is waited out, a mistake is not, and an interrupt ends either."""

import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta

import pytest

import zshard
from tests import services
from tests.proxy import Proxy
from tests.ranks import run_ranks
from tests.support import Place, assert_same, in_shards, noise
from zshard import CheckpointExistsError, StorageError
from zshard.formats.native.ownership import CHECKPOINT
from zshard.spec.builder import ManifestBuilder
from zshard.storage import retries, waiting
from zshard.storage.cancellation import Cancellation, Cancelled
from zshard.storage.commit import lease
from zshard.storage.commit.janitor import Janitor
from zshard.storage.store import read_bytes

LARGE = noise((9, 1 << 18))  # enough for a multipart upload


class Switch:
    """A proxy's rule, which refuses every request until a time."""

    def __init__(self):
        self._until = 0

    def off_for(self, seconds):
        self._until = time.monotonic() + seconds

    def __call__(self, request):
        return "refused" if time.monotonic() < self._until else None


@pytest.fixture
def switch():
    return Switch()


@pytest.fixture
def proxy(s3_port, switch):
    with Proxy(s3_port, 0, switch) as proxy:
        yield proxy


@pytest.fixture
def far(s3, proxy):
    return Place(s3.url, services.s3_options(proxy.port))


def seconds_until(error, function, *args, match=None):
    began = time.monotonic()
    with pytest.raises(error, match=match):
        function(*args)
    return time.monotonic() - began


def cancelled_after(seconds):
    cancellation = Cancellation()
    threading.Timer(seconds, setattr, (cancellation, "requested", True)).start()
    return cancellation.context()


def begin(place):
    draft = ManifestBuilder(world_size=1, packed=False, compression=None, attrs={}).draft()
    return place.store.commits.begin(CHECKPOINT, False, draft.encode())


@pytest.mark.usefixtures("s3_port")  # which skips where there is no MinIO
@pytest.mark.parametrize("seconds", [5, pytest.param(60, marks=pytest.mark.slow)])
def test_a_save_outlasts_a_server_that_is_killed_and_restarted(tmp_path, seconds):
    whole = {"large": LARGE, "small": noise((40, 50))}
    state = {**whole, "small": in_shards(whole["small"], range(0, 40, 4))}
    under_way, killed = threading.Event(), threading.Event()

    def progress(done, total):
        under_way.set()
        assert killed.wait(60)

    with ThreadPoolExecutor() as pool, ExitStack() as server:
        port = server.enter_context(services.minio(tmp_path))
        place = Place(f"s3://{services.BUCKET}/run", services.s3_options(port))
        save = pool.submit(place.save, state, progress=progress)
        assert under_way.wait(60)
        server.close()
        killed.set()
        time.sleep(seconds)
        assert not save.done()
        server.enter_context(services.minio(tmp_path, port))
        save.result()
        assert_same(place.load(), whole)
        assert not [key for key in place.files() if key.startswith("_zshard.")]


@pytest.mark.parametrize("seconds", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_a_store_that_throttles_from_the_first_request_is_waited_for(far, switch, proxy, seconds):
    switch.off_for(seconds)
    seeded = random.getstate()
    assert seconds_until(zshard.CheckpointNotFoundError, far.open) >= seconds
    assert proxy.faults["refused"] < 25
    assert random.getstate() == seeded


def save_halves(rank, places):
    """The timeout is shorter than the outage, which a rank that keeps trying must outlive."""
    places[rank].save({"w": zshard.Sharded((2, 3), {(rank, 0): noise((1, 3))})}, timeout=2)


def test_a_rank_waits_out_an_outage_at_its_first_request(s3, s3_port):
    first = []

    def silent_at_first(request):
        first.append(time.monotonic())
        return "cut in the head" if first[-1] - first[0] < 3 else None

    with Proxy(s3_port, 0, silent_at_first) as proxy:
        run_ranks(2, save_halves, [s3, Place(s3.url, services.s3_options(proxy.port))])
    assert s3.open().verify().ok


def test_a_worker_waits_out_an_outage_at_its_first_request(far, proxy, client):
    far.put("a", b"sound")
    until = time.monotonic() + retries.FIRST_CONTACT_SECONDS + 1
    proxy.spoil = lambda request: "cut in the head" if time.monotonic() < until else None
    assert client.submit(far.store.get, "a", 9).result() == b"sound"


def test_a_wrong_endpoint_is_reported_quickly():
    place = Place("s3://bucket/run", services.s3_options(services.free_port()))
    assert seconds_until(StorageError, place.save, {}, match="never answered.*endpoint") < 4


@pytest.mark.parametrize(
    ("cloud", "wrong"),
    [("s3", {"secret_access_key": "mistaken"}), ("azure", {"account_key": "bWlzdGFrZW4="})],
)
def test_a_wrong_key_is_reported_at_once(request, cloud, wrong):
    place = request.getfixturevalue(cloud)
    place.save({})
    mistaken = Place(place.url, place.options | wrong)
    assert seconds_until(StorageError, mistaken.load, match="403") < 2


CALLS = {
    "head": lambda store: store.has("a"),
    "get": lambda store: store.get("a", 9),
    "tail": lambda store: store.open("a").tail(3),
    "range": lambda store: read_bytes(store.open("a"), 0, 3),
    "upload": lambda store: store.put("a", LARGE.tobytes()),
    "list": lambda store: list(store.files()),
    "delete": lambda store: store.delete(["a", "b"]),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("times", [0, 1, 5, 20])
def test_retries_do_not_multiply(s3, proxy, switch, call, times):
    switch.off_for(60)
    with pytest.raises(StorageError, match="503"):
        CALLS[call](Place(s3.url, services.impatient_s3_options(proxy.port, times)).store)
    assert len(proxy.requests) == times + 1


def test_a_refused_part_does_not_restart_its_upload(far, proxy):
    refusals = iter(["refused"] * 2)
    proxy.spoil = lambda request: next(refusals, None) if "partNumber=2" in request else None
    far.put("a", LARGE.tobytes())
    assert proxy.faults["refused"] == 2
    assert sum("partNumber=1" in request for request in proxy.requests) == 1


def test_the_backoff_that_is_asked_for_is_kept(far, switch):
    wait = timedelta(seconds=0.4)
    config = {"max_retries": 2, "backoff": {"init_backoff": wait, "max_backoff": wait}}
    switch.off_for(60)
    slow = Place(far.url, far.options | {"retry_config": config})
    assert 0.8 <= seconds_until(StorageError, slow.put, "a", b"") < 3


@pytest.mark.parametrize("config", [3, {"retry_timeout": 3}, {"max_retries": -1}, {"tries": 1}])
def test_a_bad_retry_config_is_refused(s3, config):
    with pytest.raises(zshard.UnsupportedValueError, match="retry_config"):
        Place(s3.url, s3.options | {"retry_config": config}).open()


@pytest.mark.parametrize("call", CALLS)
def test_cancellation_ends_the_retries(far, switch, call):
    switch.off_for(60)
    assert seconds_until(Cancelled, cancelled_after(0.2).run, CALLS[call], far.store) < 2


@pytest.mark.parametrize("verb", ["load", "save"])
def test_ctrl_c_ends_the_retries_and_the_clean_up(far, switch, verb):
    def outage_and_then_ctrl_c(*_):
        if not interrupt.ident:
            switch.off_for(60)
            interrupt.start()

    main = threading.main_thread().ident
    interrupt = threading.Timer(0.5, signal.pthread_kill, (main, signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    began = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            if verb == "load":
                outage_and_then_ctrl_c()
                far.load()
            else:
                far.save({"w": LARGE}, progress=outage_and_then_ctrl_c)
    finally:
        signal.signal(signal.SIGINT, before)
    assert time.monotonic() - began < 5


@pytest.mark.parametrize("down", [False, True])
def test_a_cancelled_clean_up_makes_each_request_once(s3, far, switch, proxy, down):
    attempt, cancellation = begin(far), Cancellation()
    cancellation.requested = True
    switch.off_for(60 * down)
    cancellation.context().run(attempt.abort)
    assert proxy.faults["refused"] == down
    assert bool(s3.files()) == down
    assert not attempt._lease._heartbeat.is_alive()


def test_a_listener_hears_of_a_wait_and_can_end_it(far, switch):
    heard = Counter()

    def listener():
        heard["waiting"] += 1
        if heard["waiting"] == 4:
            raise zshard.RankTimeoutError("another rank has failed")

    switch.off_for(60)
    with waiting.reporting_to(listener):
        assert seconds_until(zshard.RankTimeoutError, far.put, "a", b"") < 3


def test_the_wait_for_a_dead_lease_can_be_cancelled(place):
    lease.Lease(place.store).stop()
    assert seconds_until(Cancelled, cancelled_after(0.2).run, lease.Lease, place.store) < 2


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.2)
    monkeypatch.setattr(lease, "DEAD_SECONDS", 1.0)
    monkeypatch.setattr(retries, "OUTAGE_SECONDS", 0.3)


@pytest.fixture
def holder(s3, s3_port, short_leases):
    """A live job's attempt, and a switch for its own way to the store."""
    with Proxy(s3_port, 0, own := Switch()) as proxy:
        attempt = begin(Place(s3.url, services.s3_options(proxy.port)) / "1")
        yield attempt, own
        attempt.abort()


def test_an_outage_does_not_make_a_live_lease_look_dead(far, switch, proxy, holder):
    attempt, own = holder
    own.off_for(60)
    with ThreadPoolExecutor() as pool:
        rival = pool.submit(lease.Lease, (far / "1").store)
        while len(proxy.requests) < 6 and not rival.done():
            time.sleep(0.005)
        switch.off_for(1.5)
        time.sleep(1.5)
        answered = proxy.faults[None]
        while proxy.faults[None] < answered + 6 and not rival.done():  # it is back first
            time.sleep(0.005)
        own.off_for(0)
        with pytest.raises(CheckpointExistsError, match="another job is writing"):
            rival.result()
    assert attempt._lease.is_held()


def test_a_janitor_does_not_count_an_outage_against_a_lease(s3, far, switch, holder, monkeypatch):
    monkeypatch.setattr(lease, "DEAD_SECONDS", 2.0)
    # One long wait, so that the outage ends long after the last request that it refused.
    wait = timedelta(seconds=2.2)
    backoff = {"init_backoff": wait, "max_backoff": wait}
    far = Place(far.url, far.options | {"retry_config": {"max_retries": 1, "backoff": backoff}})
    _, own = holder
    own.off_for(60)
    time.sleep(0.1)  # for a heartbeat that is on its way
    janitor, step = Janitor(CHECKPOINT), (far / "1").store
    janitor.visit(step)
    switch.off_for(2.1)
    janitor.visit(step)
    assert "1/_zshard.claim.0" in s3.files()
    time.sleep(lease.DEAD_SECONDS)
    janitor.visit(step)
    assert s3.files() == []
    own.off_for(0)
