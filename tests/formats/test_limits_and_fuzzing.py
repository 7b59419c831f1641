"""Parsers, given input whose checksums hold but whose content is wrong, under a memory cap."""

import copy
import json
import os
import random
import resource
from collections import Counter

import numpy as np
import pytest
import safetensors.numpy
import torch

import zshard
from tests.executors import in_a_child, on_both
from tests.ranks import context
from tests.support import changed_words, in_shards, noise, on_linux, process_field
from zshard import CorruptCheckpointError, UnsupportedValueError
from zshard.spec import limits
from zshard.spec.builder import encode_metrics
from zshard.spec.chunk import seal
from zshard.spec.manifest import encode_document
from zshard.tree.trees import NESTING

ODD = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**20,
    2**31,
    2**40,
    2**63,
    10**30,
    0.5,
    "",
    "..",
    "/etc",
    "lz4",
    'numpy:"O"',
    [],
    [0],
    [[1, 2**40]],
    {},
    {"array": 9},
    {"range": [0, 2**60]},
]


def body_of(file):
    body = json.loads(file.read_text())["attributes"]["zshard"]
    del body["checksum"]
    return body


def sample(path, **options):
    state = {
        "w": in_shards(noise((60, 512)), [30]),
        "odd": in_shards(noise((9,)), [2, 5]),
        "own": zshard.PerRank(np.ones(2)),
    }
    zshard.save_sharded(
        path,
        {**state, "values": (1.5, b"a", {2}, np.int8(1), torch.int8), "log": [0] * 3000},
        **options,
    )


def changed_json(rng, document):
    def places(node):
        for key in (
            range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ()
        ):
            yield node, key
            yield from places(node[key])

    document = copy.deepcopy(document)
    everywhere = list(places(document))
    (parent, key), (other, other_key) = rng.choice(everywhere), rng.choice(everywhere)
    if rng.random() < 0.15:
        del parent[key]
    else:
        parent[key] = copy.deepcopy(rng.choice(ODD) if rng.random() < 0.8 else other[other_key])
    return document


def documents(path, rng):
    sample(path, layout=rng.choice(["plain", "packed"]))
    files = [path / "zarr.json"] * 3 + list(path.glob("_zshard-*/rank.0/zarr.json"))
    while True:
        file = rng.choice(files)
        yield file, encode_document(changed_json(rng, body_of(file)))


def incremental_fields(path, rng):
    sample(base := path.parent / "base", layout=(layout := rng.choice(["plain", "packed"])))
    sample(path, layout=layout, base=base)
    body = body_of(file := path / "zarr.json") | {"metrics": encode_metrics({"loss": 1.5})}
    fields = {name: body.pop(name) for name in ("reused", "hashes", "metrics")}
    while True:
        yield file, encode_document(body | changed_json(rng, fields))


def tails(path, rng, compression=None):
    sample(path, compression=compression)
    file, form = path / "w/c.0.0", body_of(path / "zarr.json")["forms"][0]
    tiles, data = 512 // form["tile"][1], file.read_bytes()
    index = len(data) - 16 * tiles - 4
    footer = index - 36 - 4 * tiles * -(-30 * form["tile"][1] * 4 // form["block"])
    while True:
        start, stop = rng.choice([(footer, index), (index, len(data))])
        assert seal(data[start : stop - 4]) == data[start:stop]
        yield file, data[:start] + seal(changed_words(rng, data[start : stop - 4])) + data[stop:]


def compressed_tails(path, rng):
    return tails(path, rng, "lz4")


def tables(path, rng):
    sample(path, layout="packed")
    data = (file := next(path.glob("*/table"))).read_bytes()
    while True:
        at = rng.randrange(0, len(data), 28)
        yield file, data[:at] + seal(changed_words(rng, data[at : at + 24])) + data[at + 28 :]


def safetensors_headers(path, rng):
    safetensors.numpy.save_file(
        {"a": noise((4, 6)), "b": noise((), "int8")}, path, {"format": "pt"}
    )
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    while True:
        header = json.dumps(changed_json(rng, json.loads(data[8:end]))).encode()
        yield path, len(header).to_bytes(8, "little") + header + data[end:]
        yield path, changed_words(rng, data[:end]) + data[end:]


def torch_files(path, rng):
    torch.save({"a": torch.ones(2, 3).T, "n": [1, np.ones(2)]}, path)
    data = path.read_bytes()
    while True:
        yield path, changed_words(rng, data)


def fuzz(cases, path):
    cap = (process_field("status", "VmSize") << 10) + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    outcomes = Counter()
    for _, (file, data) in zip(range(600), cases(path, random.Random(0)), strict=False):
        sound = file.read_bytes()
        file.write_bytes(data)
        try:
            checkpoint = zshard.open(path)
            repr(checkpoint), checkpoint.attrs, checkpoint.tree
            for w in checkpoint.values():
                w[(slice(100),) * w.ndim]
            if checkpoint.nbytes < 1 << 20:
                checkpoint.verify()
            outcomes["read"] += 1
        except zshard.ZshardError:
            outcomes["refused"] += 1
        file.write_bytes(sound)
    assert outcomes["refused"] > 100
    assert outcomes["read"]


@on_linux
@on_both
@pytest.mark.parametrize(
    "cases",
    [
        documents,
        tails,
        safetensors_headers,
        *(
            pytest.param(cases, marks=pytest.mark.slow)
            for cases in (incremental_fields, compressed_tails, tables, torch_files)
        ),
    ],
)
def test_fuzzed_input_is_read_or_refused(path, cases):
    with context.Pool(1) as pool:
        pool.apply(in_a_child(fuzz), (cases, path))


@pytest.mark.parametrize(
    "opcode",
    [b"r\0\0\0\4", b"p67108864\n", b"\x96" + (1 << 40).to_bytes(8, "little"), b"X\xff\xff\xff\x7f"],
)
def test_a_pickle_cannot_ask_for_more_memory_than_its_size_explains(path, opcode):
    torch.save({}, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"\x80\2}q\0.", b"\x80\2}" + opcode + b"."))
    with pytest.raises(zshard.CorruptCheckpointError, match="memo index|past the end"):
        zshard.open(path)


@pytest.mark.parametrize("protocol", range(1, 6))
def test_a_long_pickle_with_every_size_of_argument_is_read(path, protocol):
    state = {"texts": [f"r{n}.\n" for n in range(70_000)], "long": "p.\n" * 9999, "n": 1 << 4000}
    torch.save(state, path, pickle_protocol=protocol)
    assert zshard.load_sharded(path) == state


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def form(**fields):
    base = {
        "dtype": "int8",
        "shape": [1],
        "chunks": [1],
        "tile": [1],
        "block": 4096,
        "compression": None,
    }
    return {
        "forms": [base | fields],
        "arrays": [["w", 0, "numpy"]],
        "tree": {"dict": ["w", {"array": 0}]},
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (form(shape=[1] * 33, chunks=[1] * 33, tile=None), "more dims than the limit of 32"),
        (form(shape=[2**40], chunks=[1]), "more chunks than the limit"),
        (form(shape=[2**40], chunks=[2**40]), "more tiles in a chunk than the limit"),
        (form(shape=[2**40], chunks=[[[1, 2**40]]]), "more edges than the limit"),
        (form(shape=[2**40] * 2, chunks=[2**40] * 2, tile=None), "more bytes than the limit"),
        (
            form(shape=[2**30], chunks=[2**30], tile=[2**30], compression="lz4"),
            "compressed tiles over the limit",
        ),
        ({"tree": nested(200)}, "deeper than the limit of 64"),
        ({"world_size": 2**30}, "world size"),
        *(
            ({**form(), "arrays": [[key, 0, "numpy"]]}, "not a safe key")
            for key in ("../w", "/w", "a//b", "a\\b")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_manifest_beyond_a_limit_is_refused(path, fields, message):
    zshard.save_sharded(path, {})
    (path / "zarr.json").write_bytes(encode_document(body_of(path / "zarr.json") | fields))
    with pytest.raises(CorruptCheckpointError, match=message):
        zshard.open(path)


def test_a_huge_or_bottomless_manifest_is_refused(path):
    zshard.save_sharded(path, {})
    (path / "zarr.json").write_text("[" * 100_000)
    with pytest.raises(CorruptCheckpointError):
        zshard.open(path)
    os.truncate(path / "zarr.json", limits.DOCUMENT_BYTES + 1)
    with pytest.raises(CorruptCheckpointError, match="over the limit"):
        zshard.open(path)


def test_what_can_be_saved_can_be_opened_and_nothing_more_can_be_saved(tmp_path):
    for wrap in (lambda v: [v], lambda v: {"k": v}):
        state = {"w": np.ones((1,) * limits.DIMS), "n": 1.5}
        for _ in range(NESTING - 2):
            state = wrap(state)
        zshard.save_sharded(tmp_path / "ok", {"k": state}, overwrite=True)
        assert zshard.open(tmp_path / "ok").verify().bytes_checked == 8
    for state, message in (
        ({"w": np.ones((1,) * 33)}, "dims"),
        ({"v": nested(NESTING + 1)}, "nested"),
    ):
        with pytest.raises(UnsupportedValueError, match=message):
            zshard.save_sharded(tmp_path / "no", state)


def test_a_newer_format_version_is_refused_by_name(path):
    zshard.save_sharded(path, {})
    (path / "zarr.json").write_bytes(encode_document({"version": 3, "anything": 1}))
    with pytest.raises(UnsupportedValueError, match="format version 3.*upgrade zshard"):
        zshard.load_sharded(path)
    with pytest.raises(zshard.CheckpointExistsError, match="format version 3"):
        zshard.save_sharded(path, {}, overwrite=True)


@pytest.mark.slow
def test_very_many_files_are_warned_of(path):
    state = {"w": in_shards(np.ones((150, 150)), range(150), range(150))}
    with pytest.raises(zshard.ZshardWarning, match="22,500 files.*layout='packed'"):
        zshard.save_sharded(path, state)
