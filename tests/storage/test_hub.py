"""hf:// sources, against an imitation of the hub and against a real model."""

import json
import logging
import pickle
import sys
from datetime import timedelta

import numpy as np
import pytest
import torch
import zarr

import zshard
from tests import web
from tests.services import free_port
from tests.support import assert_same, files_in, noise
from tests.web import everything_shown, write_model
from zshard.cli.main import main
from zshard.formats.given_files import FileReader
from zshard.storage.locate import locate

URL = "hf://org/model"
TOKEN = "hf_s3cretToken"
TENSORS = {f"layers.{n}.weight": np.arange(2048, dtype="f4").reshape(64, 32) + n for n in range(4)}
OTHERS = {name: value + 1 for name, value in TENSORS.items()}
FIRST = "layers.0.weight"
HALVES = zshard.Sharding({"x": 2}, {"*": ["x"]})
ONE_RETRY = {"retry_config": {"max_retries": 1, "backoff": {"init_backoff": timedelta(0)}}}


def load(url, **keywords):
    return dict(sorted(zshard.load_sharded(url, framework="numpy", **keywords).items()))


@pytest.fixture
def model(hub, tmp_path):
    """The folder that is the hub's main branch."""
    hub.commit(folder := write_model(tmp_path / "model", TENSORS, shards=2))
    return folder


def test_inspect_reads_under_a_hundredth_and_a_slice_only_its_rows(hub, tmp_path, capsys):
    tensors = {f"w{n}": noise((1024, 256), seed=n) for n in range(4)}
    hub.commit(write_model(tmp_path / "large", tensors, shards=2))
    assert main(["inspect", URL, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bytes"] == 4 << 20
    assert hub.sent + hub.cdn.sent < (4 << 20) / 100

    lazy = zshard.open(URL)["w1"]
    hub.forget(), hub.cdn.forget()
    assert_same(lazy[100:110], tensors["w1"][100:110])
    assert (len(hub.requests), len(hub.cdn.requests), hub.cdn.sent) == (0, 1, 10 * 256 * 4)


def test_a_load_asks_the_hub_once_for_a_file_and_reads_large_ranges(hub, tmp_path):
    tensors = {"w": noise((24, 1 << 20), "uint8")}
    hub.commit(write_model(tmp_path / "large", tensors))
    assert_same(load(URL), tensors)
    assert [request.method for request in hub.requests] == ["GET", "GET", "HEAD"]
    assert hub.cdn.sent < (24 << 20) + 1000
    assert sum(length > 1000 for length in map(_length, hub.cdn.requests)) == 3


def _length(request):
    first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
    return last + 1 - first


def test_every_verb_reads_the_hub(model, tmp_path):
    opened, first = zshard.open(URL), TENSORS[FIRST]
    assert (opened.path, list(opened.files)) == (URL, ["config.json"])
    assert opened.stored_bytes == zshard.open(model).stored_bytes
    assert opened.verify().ok
    assert_same(load(URL, sharding=HALVES, rank=1)[FIRST], first[32:])
    assert_same(np.asarray(opened.plan(HALVES).compute()[0][FIRST]), first[:32])
    assert_same(opened[FIRST].to_dask().compute(), first)
    assert opened.stats()[FIRST].max == first.max()
    assert zshard.diff(zshard.average([URL, model]), URL).equal
    zshard.export(URL, tmp_path / "exported")
    assert_same(load(tmp_path / "exported"), TENSORS)
    assert (tmp_path / "exported/config.json").read_bytes() == (model / "config.json").read_bytes()


def test_workers_find_their_own_token_and_stay_at_the_commit(hub, model, client, tmp_path, request):
    settings = web.hub_settings(f"{hub.url}/not-the-clients-endpoint")
    for worker, undo in client.run(web.set_up_hub_client, settings, TOKEN).items():
        request.addfinalizer(
            lambda worker=worker, undo=undo: client.run(
                web.set_up_hub_client, *undo, workers=[worker]
            )
        )
    opened = zshard.open(URL)
    hub.commit(write_model(tmp_path / "later", OTHERS, shards=2))
    hub.forget()
    zshard.reshard(opened, tmp_path / "resharded", client=client)
    assert_same(load(tmp_path / "resharded"), TENSORS)
    asked = [each for each in hub.requests if each.path.endswith(".safetensors")]
    assert {each.headers["authorization"] for each in asked} == {f"Bearer {TOKEN}"}
    zshard.export(opened, tmp_path / "exported", client=client)
    assert zshard.diff(opened, tmp_path / "exported", client=client).equal
    assert opened.verify(client=client).ok
    assert opened.stats(client=client)[FIRST].min == TENSORS[FIRST].min()
    assert_same(client.compute(opened[FIRST].to_dask()).result(), TENSORS[FIRST])
    ranks = zshard.scatter(opened, HALVES, client=client, framework="numpy")
    assert_same(ranks[1].result()[FIRST], TENSORS[FIRST][32:])


def test_the_command_reads_a_run_on_the_hub(hub, tmp_path, capsys):
    def report(*words):
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    run, url = tmp_path / "repo" / "run", f"{URL}/run"
    zshard.save_sharded(run / "1", OTHERS, layout="packed")
    zshard.save_sharded(run / "2", {"a b%41": TENSORS[FIRST]}, files={"empty": b""})
    hub.commit(run.parent)
    assert report("inspect", url)["step"] == zshard.CheckpointManager(url).latest() == 2
    assert report("verify", url)["steps"] == [1, 2]
    assert report("ls", url)["checkpoints"][0]["saved"] == "2025-03-04T05:06:07+00:00"
    assert report("du", url)["bytes"] == report("du", run)["bytes"]
    assert report("cp", url, tmp_path / "copy")["steps"] == [1, 2]
    assert files_in(tmp_path / "copy") == files_in(run)
    assert zshard.copy(f"{url}/1", tmp_path / "one").verify().ok
    assert_same(zshard.open(f"{url}/1").to_zarr()[FIRST][...], OTHERS[FIRST])


@pytest.mark.parametrize(
    ("revision", "spelled"),
    [("v1.0", "v1.0"), ("refs/pr/1", "refs/pr/1"), ("a/b", "a%2Fb"), ("old", "{sha}")],
)
def test_a_path_names_a_revision_and_a_folder_or_a_file(hub, model, tmp_path, revision, spelled):
    write_model(tmp_path / "repo" / "text encoder", OTHERS)
    write_model(tmp_path / "repo" / "a" / "b", OTHERS, shards=2)
    root = f"{URL}@{spelled.format(sha=hub.commit(tmp_path / 'repo', revision))}"
    for below in [
        "text encoder/",
        "text encoder/model.safetensors",
        "a/b/model.safetensors.index.json",
    ]:
        assert_same(load(f"{root}/{below}"), OTHERS)


def test_a_model_that_changes_does_not_mix(hub, model, tmp_path):
    opened, before = zshard.open(URL), list(locate(URL).statuses())
    assert list(locate(URL).statuses()) == before
    hub.commit(write_model(tmp_path / "later", OTHERS, shards=2))
    assert_same(load(opened), TENSORS)
    assert_same(load(URL), OTHERS)
    assert opened[FIRST].to_dask().name != zshard.open(URL)[FIRST].to_dask().name
    assert not set(locate(URL).statuses()) & set(before)


def test_a_repo_of_several_formats_opens_as_its_folder_does(hub, tmp_path):
    folder = write_model(tmp_path / "repo", TENSORS)
    torch.save({"stale": torch.ones(3)}, folder / "pytorch_model.bin")
    for name in ["onnx/model.onnx", "modules.json", "1_Pooling/config.json", ".gitattributes"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    hub.commit(folder)
    assert_same(load(URL), TENSORS)
    assert dict(zshard.open(URL).files) == dict(zshard.open(folder).files)
    assert list(zshard.open(f"{URL}/pytorch_model.bin")) == ["stale"]


def test_files_come_from_a_repo_without_the_options_of_a_bucket_of_its_name(model):
    options = {"key": "k", "secret": "s", "region": "r"}
    known = [(locate("s3://org/output", options), options)]
    reader = FileReader(known, lambda name: name.startswith("config"))
    for files in (URL, f"{URL}/conf*", f"{URL}/config.json"):
        assert reader.read(files) == {"config.json": (model / "config.json").read_bytes()}


def test_foreign_zarr_is_refused(hub, tmp_path):
    zarr.create_array(tmp_path / "repo", name="w", data=np.ones(3))
    hub.commit(tmp_path / "repo")
    with pytest.raises(zshard.UnsupportedValueError, match="download it first"):
        zshard.open(URL)


def test_an_address_that_expires_is_asked_for_again(hub, model):
    opened, hub.signature = zshard.open(URL), "signed-2"
    assert_same(load(opened), TENSORS)
    hub.cdn.interfere = lambda request: (403, {}, request.query.encode())
    with pytest.raises(zshard.StorageError, match="403") as raised:
        load(opened)
    assert "signed-2" not in everything_shown(raised.value)


def test_another_file_than_the_hub_described_is_refused(hub, model):
    opened = zshard.open(URL)
    for file in hub.cdn.root.rglob("*.safetensors"):
        file.write_bytes(b"x" + file.read_bytes())
    with pytest.raises(zshard.StorageError, match="the hub says that it has"):
        load(opened)


@pytest.mark.parametrize("given_in", ["options", "environment"])
def test_a_token_goes_only_to_the_hub_and_is_never_shown(hub, model, given_in, monkeypatch, caplog):
    hub.token, options = TOKEN, {"token": f"{TOKEN}\n"} if given_in == "options" else None
    if not options:
        monkeypatch.setenv("HF_TOKEN", TOKEN)
    caplog.set_level(logging.DEBUG)
    opened = zshard.open(URL, storage_options=options)
    assert_same(load(opened), TENSORS)
    assert hub.cdn.requests
    assert TOKEN not in repr(hub.cdn.requests)
    lazy = opened[FIRST].to_dask()
    assert TOKEN not in repr([opened, opened._repr_html_(), dict(lazy.dask), caplog.text])
    assert (TOKEN.encode() in pickle.dumps(lazy)) == (given_in == "options")

    # A small file comes from the hub itself, until the hub sends a request for it on.
    moved = {"Location": f"{hub.cdn.url}/{hub.revisions['main']}/config.json?{hub.signature}"}
    assert opened.files["config.json"]
    hub.interfere = lambda request: (302, moved, b"")
    assert opened.files["config.json"]
    assert "config.json" in hub.cdn.requests[-1].path
    assert TOKEN not in repr(hub.cdn.requests)


def test_a_token_is_not_passed_on_to_the_destination(hub, model, site):
    site.interfere = lambda request: (403, {}, b"")
    options = {"token": TOKEN, "key": "k", "secret": "s", "endpoint": site.url, "region": "r"}
    with pytest.raises(zshard.StorageError):
        zshard.reshard(model, "s3://bucket/model", storage_options=options)
    assert site.requests
    assert TOKEN not in repr(site.requests)
    with pytest.raises(zshard.UnsupportedValueError, match="not 'key', 'secret'"):
        zshard.open(URL, storage_options=options)
    assert not hub.requests


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("hf://org/other", "the hub has no model 'org/other'. If it is private"),
        ("hf://datasets/org/model", "the hub has no dataset 'org/model'"),
        (f"{URL}@v9", "has no branch, tag or commit 'v9'"),
        (f"{URL}/a/b", "no checkpoint at 'hf://org/model/a/b'"),
        (f"{URL}/confg.json", "nearest: 'config.json'"),
    ],
)
def test_what_is_missing_is_named(model, url, words):
    with pytest.raises(zshard.CheckpointNotFoundError, match=words):
        zshard.open(url)


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ("gated", "'org/model' is gated. Ask for access"),
        ("offline", "offline mode is on"),
        ("absent", "no reply came .* never answered"),
        (429, "rate limit"),
        (403, "403 Forbidden; check that your token"),
        (200, "did not answer as the hub does"),
    ],
)
def test_trouble_with_the_hub_is_plain(hub, model, monkeypatch, trouble, words):
    hub.token, hub.is_gated = "hf_another", True
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", trouble == "offline")
    if trouble == "absent":
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{free_port()}")
    if isinstance(trouble, int):
        hub.interfere = lambda request: (trouble, {}, repr(request.headers).encode())
    with pytest.raises(zshard.StorageError, match=words) as raised:
        zshard.open(URL, storage_options={"token": TOKEN, **ONE_RETRY})
    assert TOKEN not in everything_shown(raised.value)


def test_each_request_to_the_hub_is_retried(hub, model):
    def refuse_the_first_of_each(request):
        return (429, {}, b"") if sum(r.path == request.path for r in hub.requests) == 1 else None

    hub.interfere = refuse_the_first_of_each
    assert_same(load(URL, storage_options=ONE_RETRY), TENSORS)


@pytest.mark.parametrize(
    ("url", "token"),
    [
        ("hf://", None),
        ("hf://user:s3cret@org/model", None),
        (f"{URL}?token=s3cret", None),
        (f"{URL}@", None),
        (f"{URL}/../other", None),
        ("hf://org/a--b", None),
        ("hf:/org/model", None),
        (URL, "s3cret\nmore"),
        (URL, b"s3cret"),
    ],
)
def test_bad_input_is_refused_before_any_request(hub, url, token):
    with pytest.raises(zshard.UnsupportedValueError) as raised:
        zshard.open(url, storage_options={"token": token})
    assert "s3cret" not in everything_shown(raised.value)
    assert not hub.requests


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    monkeypatch.delitem(sys.modules, "zshard.storage.web.hub_repo", raising=False)
    with pytest.raises(zshard.UnsupportedValueError, match="zshard's 'hub' extra"):
        zshard.open(URL)


def test_a_bare_id_gets_a_hint_and_no_request(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(zshard.CheckpointNotFoundError, match="give 'hf://org/model@v1'"):
        zshard.open("org/model@v1")
    write_model(tmp_path / "mine" / "base", TENSORS)
    for path in ["run/100", "mine/tuned", "./org/model", tmp_path / "org/model"]:
        with pytest.raises(zshard.CheckpointNotFoundError) as raised:
            zshard.open(path)
        assert "hf://" not in str(raised.value)
    assert not hub.requests


WRITES = {
    "save": lambda source, url: zshard.save_sharded(url, TENSORS),
    "reshard": zshard.reshard,
    "export": zshard.export,
    "copy": zshard.copy,
    "delete": lambda source, url: zshard.delete(url),
    "async save": lambda source, url: zshard.save_sharded_async(url, TENSORS),
    "manager's save": lambda source, url: zshard.CheckpointManager(url).save(1, TENSORS),
    "manager's delete": lambda source, url: zshard.CheckpointManager(url).delete(1),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_refused_before_any_request(hub, path, write):
    zshard.save_sharded(path, TENSORS)
    for url in (URL, f"{hub.url}/model"):
        with pytest.raises(zshard.UnsupportedValueError, match="is read-only"):
            WRITES[write](path, url)
    assert not hub.requests


@pytest.mark.parametrize("line", ["rm {url}", "prune {url} --keep-last 1", "cp {path} {url}"])
def test_the_command_refuses_a_write_before_any_request(hub, path, line, capsys):
    zshard.save_sharded(path, TENSORS)
    for url in (URL, f"{hub.url}/model"):
        assert main(line.format(url=url, path=path).split()) != 0
        assert "is read-only" in capsys.readouterr().err
    assert not hub.requests


@pytest.mark.slow
def test_a_real_model_is_read_by_range(monkeypatch, capsys):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    from zshard.storage.web.server import Server

    name, fetched, get = "sentence-transformers/all-MiniLM-L6-v2", [], Server.get

    def counting(*args):
        fetched.append(len((reply := get(*args)).data))
        return reply

    monkeypatch.setattr(Server, "get", counting)
    assert main(["inspect", f"hf://{name}", "--json"]) == 0
    assert 0 < sum(fetched) < json.loads(capsys.readouterr().out)["bytes"] / 100

    expected = dict(sorted(load_file(hf_hub_download(name, "model.safetensors")).items()))
    lazy = zshard.open(f"hf://{name}")[embeddings := "embeddings.word_embeddings.weight"]
    fetched.clear()
    assert_same(lazy[1000:1010], expected[embeddings][1000:1010])
    assert fetched == [10 * 384 * 4]
    assert_same(load(f"hf://{name}"), expected)
