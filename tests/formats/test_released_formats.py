"""Checkpoints that a release wrote must open, whole, in every later one."""

import datetime
import io
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import zshard
from tests.ranks import run_ranks
from tests.reference_reader import Reader
from tests.support import ROOT, assert_same, in_shards

FORMS = [(layout, codec) for layout in ("plain", "packed") for codec in (None, "lz4", "zstd")]


def counting(shape, dtype):
    return (np.arange(np.prod(shape, dtype=int)) % 251).astype(dtype).reshape(shape)


ARRAYS = {
    "regular": counting((65, 1024), "uint8"),  # strips, blocks and a padded last chunk
    "rectilinear": counting((96, 256), ml_dtypes.bfloat16),
    "bare": counting((22, 5), "float32"),
    "scalar": np.array(7),
    "empty": counting((0, 16), "int16"),
    "zarr.json é/": np.array([True, False]),
}
CUTS = {"regular": [33], "rectilinear": [32], "bare": [6, 11, 17]}
VALUES = {
    "numbers": [
        None,
        True,
        2**100,
        0.1,
        float("nan"),
        1j,
        Decimal("1.10"),
        Fraction(1, 3),
        range(3),
    ],
    "text": ["é", "\ud800", b"\xff", bytearray(b"a"), Path("a/b")],
    "containers": [
        (1,),
        {2},
        frozenset([3]),
        deque([4], 5),
        Counter("a"),
        OrderedDict(a=1),
        defaultdict(int),
        {7: 1},
    ],
    "time": [
        datetime.datetime(2026, 1, 2),
        datetime.date(2026, 1, 2),
        datetime.time(3),
        datetime.timedelta(4),
    ],
    "libraries": [
        np.float16(2),
        np.dtype("int8"),
        torch.bfloat16,
        torch.device("cpu"),
        torch.Size([2]),
    ],
    "large": list(range(1500)),
}


def training(steps):
    model = torch.nn.Linear(2, 1)
    model.weight.data, model.bias.data = torch.ones(1, 2), torch.ones(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25 * steps, momentum=0.5)
    for _ in range(steps):
        model(torch.ones(2)).backward()
        optimizer.step()
    return {"model": model, "optim": optimizer}


def state_of(rank, **others):
    arrays = ARRAYS | others
    for name, cuts in CUTS.items():
        shards = list(in_shards(arrays[name], cuts).shards.items())
        arrays[name] = zshard.Sharded(ARRAYS[name].shape, dict(shards[rank::2]))
    own = zshard.PerRank({"rank": rank, "state": np.full(3, rank)})
    state = {
        "arrays": arrays,
        "tied": arrays["bare"],
        "values": VALUES,
        "own": own,
        "stream": io.BytesIO(b"ab"),
    }
    return state | training(1)


def save(rank, folder, layout, codec):
    """How the fixtures were made: `v1` as the folder `1`, and `v2` as `run/2`."""
    options = {"layout": layout, "compression": codec, "attrs": {"made by": "0.1.0"}}
    zshard.save_sharded(folder / "1", state_of(rank), **options)
    # It gets arrays from two saves, in one of which they have other numbers.
    runs, scalar = zshard.CheckpointManager(folder / "run", incremental=True), np.array(0)
    runs.save(0, {"first": scalar} | state_of(rank, bare=ARRAYS["bare"] + 1), **options)
    runs.save(1, state_of(rank, scalar=scalar), **options)
    runs.save(2, state_of(rank), metrics={"loss": 0.5}, **options)


@pytest.fixture(params=["v1", "v2", "today"])
def checkpoints(request, tmp_path, layout, codec):
    """By their format versions."""
    if request.param == "today":
        run_ranks(2, save, tmp_path, layout, codec)
        return {1: tmp_path / "1", 2: tmp_path / "run/2"}
    name = f"{layout}-{codec or 'uncompressed'}"
    return {int(request.param[1:]): ROOT / "tests/fixtures" / request.param / name}


@pytest.mark.parametrize(("layout", "codec"), FORMS)
def test_zshard_and_a_reader_written_from_the_docs_open_it(checkpoints):
    for version, saved in checkpoints.items():
        assert Reader(saved).manifest["version"] == version
        assert_whole(saved)


def assert_whole(saved):
    checkpoint = zshard.open(saved)
    assert (checkpoint.verify().ok, checkpoint.world_size, checkpoint.attrs) == (
        True,
        2,
        {"made by": "0.1.0"},
    )
    assert [form["tile"] for form in Reader(saved).manifest["forms"][:3]] == [
        [33, 256],
        [32, 256],
        None,
    ]
    assert checkpoint["arrays/rectilinear"].chunks == ((32, 64), (256,))
    tree = zshard.load_sharded(saved, select=["arrays", "tied", "values", "stream"])
    assert tree.pop("stream").read() == b"ab"
    assert_same(tree, {"arrays": ARRAYS, "tied": ARRAYS["bare"], "values": VALUES})
    resumed = zshard.load_sharded(saved, training(0))
    for name, expected in training(1).items():
        assert_same(resumed[name].state_dict(), expected.state_dict())

    independent = Reader(saved).tree()
    for name, expected in ARRAYS.items():
        found = independent["arrays"][name]
        assert (found.shape, found.tobytes()) == (expected.shape, expected.tobytes())
    assert independent["values"]["large"] == VALUES["large"]
    for rank in (0, 1):
        assert checkpoint.tree["own"][rank]["rank"] == independent["own"][rank]["rank"] == rank
        assert (
            checkpoint.tree["own"][rank]["state"][:].tobytes()
            == independent["own"][rank]["state"].tobytes()
        )
