"""https:// sources, over plain HTTP on a loopback port."""

import json
import math
import os
import re
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.numpy import save_file

import zshard
from tests.services import free_port
from tests.support import assert_same, files_in, flip_bit, noise
from tests.web import Site, everything_shown, write_model
from zshard.cli.main import main
from zshard.storage.clients import history_of

TENSORS = {f"layers.{n}.weight": noise((64, 32), seed=n) for n in range(4)}
OTHERS = {name: value[::-1].copy() for name, value in TENSORS.items()}
QUERY = "X-Amz-Signature=s3cr%2Fet+1&empty"
ONE_RETRY = {"retry_config": {"max_retries": 1, "backoff": {"init_backoff": timedelta(0)}}}


def load(url, **keywords):
    return zshard.load_sharded(url, framework="numpy", **keywords)


@pytest.fixture
def url(site):
    write_model(site.root / "model", TENSORS)
    return f"{site.url}/model/model.safetensors"


def _as_torch(tensors):
    return {name: torch.from_numpy(value) for name, value in tensors.items()}


WRITERS = {
    "one.safetensors": lambda path: save_file(TENSORS, path),
    "no-suffix": lambda path: save_file(TENSORS, path),
    "one.pt": lambda path: torch.save(_as_torch(TENSORS), path),
    "one.npz": lambda path: np.savez(path, **TENSORS),
    "small.npz": lambda path: np.savez_compressed(path, **TENSORS),
    "single": lambda path: write_model(path, TENSORS),
    "shards/": lambda path: write_model(path, TENSORS, 2),
    "shards/model.safetensors.index.json": lambda path: write_model(path.parent, TENSORS, 2),
    "plain.ckpt": lambda path: zshard.save_sharded(path, TENSORS),
    "packed": lambda path: zshard.save_sharded(path, TENSORS, layout="packed", compression="zstd"),
    "dcp": lambda path: dcp.save(_as_torch(TENSORS), checkpoint_id=path, no_dist=True),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_of_source_loads_with_its_signature_and_no_listing(site, name):
    WRITERS[name](site.root / name)
    signed = f"{site.url}/{name}?{QUERY}"
    # As S3 does, it refuses HEAD, and does not admit that a file is missing.
    site.interfere = lambda r: (403, {}, b"") if site.answer(r)[0] == 404 else None
    assert_same(dict(sorted(load(signed).items())), TENSORS)
    checkpoint = zshard.open(signed)
    assert checkpoint.verify().ok
    assert checkpoint.stored_bytes == zshard.open(site.root / name).stored_bytes
    assert {(r.method, r.query, "range" in r.headers) for r in site.requests} == {
        ("GET", QUERY, True)
    }
    lazy = checkpoint["layers.0.weight"]
    shown = [checkpoint, checkpoint.path, checkpoint._repr_html_(), lazy, dict(lazy.to_dask().dask)]
    assert "s3cr" not in repr(shown)


def test_a_signed_path_is_sent_as_it_was_spelled(site):
    write_model(site.root / "a=b" / "c d", TENSORS, 2)
    assert_same(dict(sorted(load(f"{site.url}/a%3db%2Fc%20d?{QUERY}").items())), TENSORS)
    assert all(request.path.startswith("/a%3db%2Fc%20d") for request in site.requests)


def test_odd_names_survive_the_trip(site):
    state = {name: noise((3,)) for name in ["a b", "50%", "%41", "why?", "#1", "é", "..", "a\nb"]}
    zshard.save_sharded(site.root / "odd", state, files={"my notes.txt": b"x", "empty": b""})
    assert_same(load(f"{site.url}/odd"), state)
    assert dict(zshard.open(f"{site.url}/odd").files) == {"my notes.txt": b"x", "empty": b""}


def test_a_folder_brings_the_usual_files_along(site, url, path):
    zshard.export(f"{site.url}/model", path)
    assert json.loads((path / "config.json").read_text())["model_type"] == "toy"


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_a_copy_finds_every_file_from_the_manifest(site, path, layout):
    zshard.save_sharded(site.root / "c", {"model": TENSORS}, layout=layout, files={"a/b.txt": b"b"})
    assert zshard.copy(f"{site.url}/c", path).verify().ok
    assert files_in(path) == files_in(site.root / "c")


def test_damage_and_missing_shards_are_named(site):
    zshard.save_sharded(site.root / "c", {"w": noise((64,))})
    flip_bit(max((site.root / "c" / "w").rglob("c*"), key=lambda file: file.is_file()), 3)
    assert list(zshard.open(f"{site.url}/c").verify().damaged) == ["w"]
    (write_model(site.root / "m", TENSORS, 2) / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(zshard.CorruptCheckpointError, match="00002.safetensors': it is missing"):
        zshard.open(f"{site.url}/m")


def test_jobs_read_a_signed_url(site, url, path, where):
    site.interfere = lambda request: None if request.query == QUERY else (403, {}, b"")
    zshard.reshard(f"{url}?{QUERY}", path, **where)
    assert_same(load(path), TENSORS)


def test_a_manager_loads_a_step_with_the_signature_and_hides_it(site):
    zshard.save_sharded(site.root / "run" / "1", TENSORS)
    site.interfere = lambda request: None if request.query == QUERY else (403, {}, b"")
    manager = zshard.CheckpointManager(f"{site.url}/run?{QUERY}")
    for collective in (False, True):
        assert_same(manager.load(step=1, framework="numpy", collective=collective), TENSORS)
    assert "s3cr" not in repr([manager, manager.path(1)])


def test_files_takes_a_signed_url_of_a_file_and_nothing_that_needs_a_listing(site, url, path):
    (site.root / "my notes.txt").write_bytes(b"notes")
    site.interfere = lambda request: None if request.query == QUERY else (403, {}, b"")
    zshard.save_sharded(path, {}, files=(notes := f"{site.url}/my%20notes.txt?{QUERY}"))
    assert dict(zshard.open(path).files) == {"my notes.txt": b"notes"}
    lacking = [f"{site.url}/{name}?{QUERY}" for name in ("", "model", "model/*.json", "gone.txt")]
    for files in [*lacking, {"notes.txt": notes}]:
        with pytest.raises(zshard.ZshardError, match="each file's URL|like a path") as raised:
            zshard.save_sharded(path, {}, files=files, overwrite=True)
        assert "s3cr" not in everything_shown(raised.value)


def test_the_command_reads_a_url_and_hides_its_query(site, capsys):
    zshard.save_sharded(site.root / "c", TENSORS)
    for verb in ["inspect", "verify", "ls", "du"]:
        assert main([verb, f"{site.url}/c?{QUERY}"]) == 0
        assert not re.search("s3cr|1970-01|1969-12", "".join(capsys.readouterr()))


@pytest.mark.parametrize("when", ["opening", "reading"])
@pytest.mark.parametrize(
    ("way", "cause"),
    [
        ("ignoring_ranges", "ignores range requests"),
        ("compressing", "compresses"),
        ("compressing_whole", "compresses"),
        ("streaming", "no stated length"),
        ("truncating", "cut short"),
        ("hanging_up", "cut short"),
        ("sending_another_range", r"Requested \d+\.\.\d+, got 1\.\.33"),
        ("sending_a_page", "web page"),
    ],
)
def test_a_server_that_misbehaves_is_named_as_the_cause(site, url, way, cause, when):
    source = f"{url}?{QUERY}"
    options = {"storage_options": ONE_RETRY}
    if when == "reading":
        source, options = zshard.open(source, **options), {}
    site.interfere = getattr(site, way)
    with pytest.raises(zshard.StorageError, match=cause) as raised:
        load(source, **options)
    assert "s3cr" not in everything_shown(raised.value)


def test_a_page_that_is_served_by_range_is_no_file(site, url):
    site.interfere = site.sending_a_page_by_range
    with pytest.raises(zshard.StorageError, match="model.safetensors': the server sent a web page"):
        zshard.open(url)


def test_a_server_that_ignores_ranges_is_not_downloaded_from(site):
    write_model(site.root / "big", {"w": np.zeros(64 << 20, np.uint8)})
    site.interfere = site.ignoring_ranges
    with pytest.raises(zshard.StorageError, match="model.safetensors': the server ignores range"):
        zshard.open(f"{site.url}/big")
    assert site.sent < 32 << 20  # what the sockets' buffers take


@pytest.mark.parametrize(
    ("tensors", "etags"),
    [(OTHERS, True), ({"w": noise((2,))}, True), (OTHERS | {"w": noise((2,))}, False)],
)
def test_a_file_that_changes_is_an_error(site, url, path, where, tensors, etags):
    site.sends_etags = etags
    opened = zshard.open(url)
    write_model(site.root / "model", tensors)
    with pytest.raises(zshard.CorruptCheckpointError, match="changed|cut short"):
        zshard.reshard(opened, path, **where)
    with pytest.raises(zshard.CorruptCheckpointError, match="has changed on the server"):
        opened["layers.3.weight"][...]


@pytest.mark.filterwarnings("ignore")
def test_a_dcp_folder_that_is_replaced_before_its_first_read_is_an_error(site):
    dcp.save(_as_torch(TENSORS), checkpoint_id=site.root / "dcp", no_dist=True)
    opened = zshard.open(f"{site.url}/dcp")
    dcp.save(_as_torch(OTHERS), checkpoint_id=site.root / "dcp", no_dist=True)
    with pytest.raises(zshard.CorruptCheckpointError, match="changed"):
        load(opened)


def test_statuses_and_dask_tokens_show_a_change_or_never_repeat(site, url):
    def marks():
        opened = zshard.open(f"{site.url}/model")
        return {*opened._contents.store.statuses(), opened["layers.0.weight"].to_dask().name}

    before = marks()
    assert marks() == before
    write_model(site.root / "model", OTHERS)
    assert not marks() & before
    site.sends_etags = False
    assert not marks() & marks()


def test_urls_that_differ_only_in_their_query_are_different_sources(site):
    write_model(site.root / "1", TENSORS)
    write_model(site.root / "2", OTHERS)
    for file in site.root.rglob("*.safetensors"):
        os.utime(file, (1, 1))  # so their ETags are the same
    site.interfere = lambda r: site.file(site.root / r.query / "model.safetensors", r)
    one, two = (zshard.open(f"{site.url}/get?{n}")["layers.0.weight"].to_dask() for n in "12")
    assert one.name != two.name
    assert_same(two.compute(), OTHERS["layers.0.weight"])


def test_passing_faults_are_retried_and_a_long_wait_is_told_once(site, url, caplog, monkeypatch):
    monkeypatch.setattr("zshard.storage.web.server._SILENT_SECONDS", 0)
    monkeypatch.setattr(history_of(site.url, None), "last_warning", -math.inf)
    faults = iter([lambda _: (429, {}, b""), None, site.hanging_up, lambda _: (503, {}, b"")])
    site.interfere = lambda request: (fault := next(faults, None)) and fault(request)
    assert_same(load(url), TENSORS)
    assert next(faults, "spent") == "spent"
    (message,) = caplog.messages
    assert re.fullmatch("still trying after .* rate limit was reached", message)


@pytest.mark.parametrize(
    ("status", "error", "words"),
    [
        (
            403,
            zshard.StorageError,
            "model.safetensors': the server answered 403 Forbidden.*expired",
        ),
        (404, zshard.CheckpointNotFoundError, "no checkpoint at .* lists no folder"),
        (302, zshard.StorageError, "redirects in a circle"),
        (429, zshard.StorageError, "rate limit"),
        (500, zshard.StorageError, "500 Internal Server Error"),
    ],
)
def test_a_refusal_is_plain_and_quotes_no_secret(site, url, status, error, words):
    site.interfere = lambda request: (status, {"Location": request.path}, request.query.encode())
    with pytest.raises(error, match=words) as raised:
        zshard.open(f"{url}?{QUERY}", storage_options=ONE_RETRY)
    assert "s3cr" not in everything_shown(raised.value)


def test_a_signature_that_expires_is_not_taken_for_damage(site):
    zshard.save_sharded(site.root / "c", TENSORS)
    opened = zshard.open(f"{site.url}/c?{QUERY}")
    site.interfere = lambda request: (403, {}, b"")
    for verb in (load, zshard.Checkpoint.verify):
        with pytest.raises(zshard.StorageError, match="403"):
            verb(opened)


def test_a_server_that_is_not_there_is_reported(site):
    with pytest.raises(zshard.StorageError, match="refused.*never answered") as raised:
        zshard.open(f"http://127.0.0.1:{free_port()}/m?{QUERY}", storage_options=ONE_RETRY)
    assert "s3cr" not in everything_shown(raised.value)


def test_a_run_is_not_taken_for_empty_because_it_cannot_be_listed(site):
    zshard.save_sharded(site.root / "run" / "1", TENSORS)
    with pytest.raises(zshard.CheckpointNotFoundError, match="lists no folder"):
        zshard.CheckpointManager(f"{site.url}/run").latest()


def test_headers_go_only_to_the_host_that_they_are_for(site, url, tmp_path):
    with Site(tmp_path / "front") as front:
        front.interfere = lambda request: (302, {"Location": site.url + request.path}, b"")
        options = {"headers": {"Authorization": "Bearer mine"}, "token": "hf_other"}
        assert_same(load(url.replace(site.url, front.url), storage_options=options), TENSORS)
    assert {request.headers["authorization"] for request in front.requests} == {"Bearer mine"}
    assert not any("authorization" in request.headers for request in site.requests)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("http://user:s3cret@{host}/m", None),
        ("http://{host}/a/../m?s3cret", None),
        ("http://{host}/m\n?s3cret", None),
        ("http:///m?s3cret", None),
        ("http://127.0.0.1:port/m?s3cret", None),
        ("http:/{host}/m?s3cret", None),
        ("http://{host}/m", {"secret": "s3cret"}),
        ("http://{host}/m", {"headers": "s3cret"}),
        ("http://{host}/m", {"headers": {"Authorization": "s3cret\n\n"}}),
        ("http://{host}/m", {"client_options": {"nonsense": "s3cret"}}),
        ("http://{host}/m", {"retry_config": {"nonsense": 1}}),
    ],
)
def test_bad_input_is_refused_before_any_request(site, text, options):
    with pytest.raises(zshard.UnsupportedValueError) as raised:
        zshard.open(text.format(host=site.url.removeprefix("http://")), storage_options=options)
    assert "s3cret" not in everything_shown(raised.value)
    assert not site.requests
