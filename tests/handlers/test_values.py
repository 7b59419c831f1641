"""What a state may hold, and that it comes back exactly."""

import datetime
import io
import os
import struct
import subprocess
import sys
import tempfile
import warnings
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

import zshard
from tests.support import assert_same, files_in, noise
from zshard import UnsupportedValueError


def round_trip(path, state, **options):
    zshard.save_sharded(path, state, **options)
    return zshard.load_sharded(path)


def test_keys_keep_their_type_and_order(path):
    state = {"a.b": 1, "a": {"b": 2}, "x/y": 3, 7: {}, "7": ()}
    assert_same(round_trip(path, state), state)
    assert_same(zshard.load_sharded(path, dict.fromkeys(state)), state)


def test_plain_values(path):
    state = {
        "numbers": [2**128 + 1, -(10**4000), -0.0, float("inf"), 1e-320, 1 - 2j, True, None],
        "exact": [Decimal("1.10"), Fraction(1, 3), range(1, 9, 2)],
        "text": ["", "\ud800", "\ud83d\ude00", "😀\0", b"\xff", bytearray(b"ab"), Path("a/b")],
        "containers": [
            Counter("aab"),
            deque([1], 3),
            {1, "a"},
            frozenset([(1, 2)]),
            defaultdict(list, a=[1]),
        ],
        "keys": {None: 1, (1, "a"): 2, 1.5: 3, b"k": 4, torch.float16: 5},
        "numpy": [
            np.float32(0.1),
            np.int64(3),
            np.bool_(True),
            np.str_("a"),
            np.dtype("int8"),
            np.dtype(">f4"),
            np.str_(""),
            np.datetime64("2020"),
        ],
        "torch": [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])],
        "time": [
            datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC),
            datetime.date.min,
            datetime.timedelta(1.5),
        ],
        "rng": np.random.default_rng(1).bit_generator.state,
    }
    loaded = round_trip(path, state, attrs=state)
    assert_same(loaded, state)
    assert_same(zshard.open(path).attrs, state)
    assert loaded["containers"][1].maxlen == 3
    assert loaded["containers"][4].default_factory is list


def test_nan_payloads_streams_and_state_dict_metadata(path):
    (nan,) = struct.unpack(">d", bytes.fromhex("fff8000000000123"))
    weights = torch.nn.BatchNorm1d(2).state_dict()
    loaded = round_trip(path, {"nan": nan, "stream": io.BytesIO(b"abc"), "weights": weights})
    assert struct.pack(">d", loaded["nan"]).hex() == "fff8000000000123"
    assert loaded["stream"].read() == b"abc"
    assert type(loaded["weights"]) is OrderedDict
    assert loaded["weights"]._metadata == weights._metadata


keys = (
    st.text(st.characters(), max_size=4)
    | st.integers()
    | st.none()
    | st.sampled_from(["a", "A", "0"])
)
leaves = keys | st.floats() | st.binary() | st.integers(0, 9).map(lambda n: np.arange(n))
trees = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@given(st.dictionaries(keys, trees, max_size=4))
def test_any_tree(state):
    with tempfile.TemporaryDirectory() as folder:
        assert_same(round_trip(f"{folder}/c", state), state)
        assert_same(zshard.load_sharded(f"{folder}/c", dict.fromkeys(state)), state)


def test_awkward_names_stay_inside_the_checkpoint_and_apart(path):
    names = [
        "",
        ".",
        "..",
        "../up",
        "/abs",
        "zarr.json",
        "ZARR.JSON",
        "__x",
        "a\\b",
        "#",
        "a\nb",
        "é" * 300,
    ]
    names += ["é" * 301, "W", "w", "w~2", "%57", "c.0", "_zshard.claim.0", "x/y", 7, "7", "\ud800"]
    state = {name: np.full(2, index) for index, name in enumerate(names)}
    state["x"] = {
        "y": np.full(2, -1),
        "deep" * 60: {"er" * 120: {"est" * 80: {"!" * 99: np.ones(1)}}},
    }
    assert_same(round_trip(path, state), state)
    assert os.listdir(path.parent) == [path.name]
    files = list(files_in(path))
    assert len({file.lower() for file in files}) == len(files)
    checkpoint = zshard.open(path)
    assert len(checkpoint) == len(names) + 2
    assert checkpoint["7"][0] != checkpoint["7~2"][0]
    zshard.save_sharded(path, state, overwrite=True)


def test_large_values_stay_out_of_the_manifest(path):
    state = {"history": list(range(50_000)), "blob": {"data": b"x" * 100_000, "n": 1}}
    assert_same(round_trip(path, state), state)
    assert (path / "zarr.json").stat().st_size < 1000
    assert zshard.load_sharded(path, select="blob/n") == {"blob": {"n": 1}}


def dcp_stores(tensor, folder):
    try:
        with warnings.catch_warnings(action="ignore"):
            dcp.save({"w": tensor}, checkpoint_id=folder)
            dcp.load({"w": torch.empty_like(tensor)}, checkpoint_id=folder)
    except BaseException:
        return False
    return True


@pytest.mark.parametrize(
    "dtype",
    sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str),
    ids=str,
)
def test_every_torch_dtype(tmp_path, path, dtype):
    bits = torch.from_numpy(
        noise((6, 4 * dtype.itemsize), "bool" if dtype == torch.bool else "u1").view("u1")
    )
    if "qint" in str(dtype) or "quint" in str(dtype):
        quantized = torch.quantize_per_tensor(torch.rand(6, 4), 0.1, 3, dtype)
        if dcp_stores(quantized, tmp_path / "dcp"):
            assert torch.equal(round_trip(path, {"w": quantized})["w"], quantized)
            zshard.load_sharded(
                path, {"w": (target := torch.quantize_per_tensor(torch.zeros(6, 4), 1.0, 0, dtype))}
            )
            assert torch.equal(target, quantized)
        else:
            with pytest.raises(UnsupportedValueError, match="below a byte"):
                zshard.save_sharded(path, {"w": quantized})
        return
    loaded = round_trip(path, {"w": bits.view(dtype), "t": bits.view(dtype).T})
    assert loaded["w"].dtype == loaded["t"].dtype == dtype
    assert torch.equal(loaded["w"].view(torch.uint8), bits)
    assert zshard.open(path)["t"][...].T.tobytes() == bits.numpy().tobytes()
    assert zshard.load_sharded(path, framework="numpy")["w"].tobytes() == bits.numpy().tobytes()


@pytest.mark.parametrize(
    "dtype", ["<U3", "S5", "M8[ms]", "longdouble", [("a", "<i2"), ("b", "<f4", (2,))]], ids=str
)
def test_other_numpy_dtypes(path, dtype):
    state = {"w": noise((3, 2), np.dtype(dtype))}
    assert_same(round_trip(path, state), state)


def test_views_of_every_kind(path):
    z = torch.randn(4, 6, dtype=torch.complex64)
    state = {
        "conj": z.conj(),
        "neg": z.conj().imag,
        "expanded": torch.arange(3.0).expand(4, 3),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "grad": torch.ones(2, requires_grad=True) * 2,
        "reversed": np.arange(12).reshape(3, 4)[::-1, ::-2],
        "big_endian": np.arange(4, dtype=">f4"),
    }
    loaded = round_trip(path, state)
    assert all((loaded[name] == value).all() for name, value in state.items())
    target = {"conj": torch.zeros_like(z).conj(), "big_endian": np.zeros(4, ">f4")}
    zshard.load_sharded(path, target)
    assert all((target[name] == state[name]).all() for name in target)


Point = namedtuple("Point", "x")
loop = []
loop.append(loop)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (object(), "'a/0', a object"),
        (print, "no pickles"),
        (Point(1), "Point"),
        (defaultdict(lambda: 0), "default factory"),
        ({object(): 1}, "a object"),
        (np.array([None]), "'a/0'.*dtype object"),
        (np.ma.array([1]), "MaskedArray"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.empty(2, device="meta"), "meta device"),
        (torch.nn.LazyLinear(2), "lazy module"),
        (loop, "contains itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_value_is_refused_by_name_before_anything_is_written(path, value, message):
    with pytest.raises(UnsupportedValueError, match=message):
        zshard.save_sharded(path, {"w": np.ones(3), "a": [value]})
    assert not os.listdir(path.parent)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "gzip"},
        {"layout": "zip"},
        {"overwrite": "false"},
        {"attrs": 3},
        {"select": 3},
        {"timeout": 0},
        {"client": "host"},
        {"progress": 1},
        {"group": 1},
    ],
    ids=str,
)
def test_bad_options(path, options):
    with pytest.raises(UnsupportedValueError, match=f"{next(iter(options))}="):
        zshard.save_sharded(path, {"w": np.ones(3)}, **options)


def test_zshard_works_without_importing_the_heavy_libraries(path):
    zshard.save_sharded(path, {"w": torch.ones(3, dtype=torch.bfloat16), "dtype": torch.float16})
    program = """
import sys, zshard
assert zshard.reshard(sys.argv[1], sys.argv[1] + "-copy")["w"][0] == 1
assert not {"torch", "distributed", "matplotlib"} & set(sys.modules)
sys.modules["torch"] = None
assert zshard.load_sharded(sys.argv[1])["w"].dtype.name == "bfloat16"
"""
    subprocess.run([sys.executable, "-c", program, path], check=True)
    assert zshard.load_sharded(f"{path}-copy")["dtype"] is torch.float16
