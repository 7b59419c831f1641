"""A plan is a Dask collection, with a task for each overlap."""

import itertools
import pickle
import shutil
import tempfile

import dask
import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import zarr
from dask.core import get_deps
from dask.utils import key_split
from hypothesis import given, settings
from hypothesis import strategies as st

import zshard
from tests.engine.test_any_to_any import cuts
from tests.ranks import run_ranks
from tests.support import assert_same, bytes_read_by, flip_bit, in_shards, noise, on_linux
from zshard import Fused, Sharding

COLUMNS = Sharding({"x": 2}, {"*": [None, "x"]})
TORCH_DTYPES = [torch.bfloat16, torch.float8_e5m2, torch.float32, torch.uint16, torch.int64]
NUMPY_DTYPES = ["bool", "int16", "complex128", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, "S3"]
shapes = st.lists(st.integers(0, 7), max_size=3).map(tuple) | st.sampled_from(
    [(70_001,), (683, 512), (3, 130, 640)]
)


def torch_noise(shape, dtype):
    return torch.from_numpy(noise(shape, f"i{dtype.itemsize}").copy()).view(dtype)


@st.composite
def shardings(draw, shape):
    mesh = {"a": draw(st.integers(1, 3)), "b": draw(st.integers(1, 2))}
    dims = {axis: draw(st.sampled_from([None, *range(len(shape))])) for axis in mesh}
    rule = [[axis for axis in mesh if dims[axis] == dim] for dim in range(len(shape))]
    if shape and rule[0] and draw(st.booleans()):
        first = draw(st.integers(0, shape[0]))
        rule[0][0] = Fused(rule[0][0], [first, shape[0] - first])
    return Sharding(mesh, {"w": rule})


def save_in_any_format(path, shape, data):
    kind = data.draw(st.sampled_from(["zshard", "zshard", "safetensors", "torch", "dcp", "zarr"]))
    tensor = torch_noise(shape, data.draw(st.sampled_from(TORCH_DTYPES)))
    if kind == "zshard":
        array = noise(shape, data.draw(st.sampled_from(NUMPY_DTYPES)))
        w = in_shards(data.draw(st.sampled_from([array, tensor])), *data.draw(cuts(shape)))
        zshard.save_sharded(
            path,
            {"w": w, "step": [7]},
            layout=data.draw(st.sampled_from(["plain", "packed"])),
            compression=data.draw(st.sampled_from([None, "lz4"])),
        )
    elif kind == "safetensors":
        safetensors.torch.save_file({"w": tensor}, path)
    elif kind == "torch":
        torch.save({"w": tensor.permute(*reversed(range(len(shape)))) if shape else tensor}, path)
    elif kind == "dcp":
        dcp.save({"w": tensor, "step": 7}, checkpoint_id=path, no_dist=True)
    else:
        chunks = tuple(max(length // data.draw(st.integers(1, 3)), 1) for length in shape)
        zarr.open_group(path, mode="w").create_array("w", data=noise(shape), chunks=chunks)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@settings(max_examples=60)
@given(shapes, st.booleans(), st.data())
def test_a_plan_computes_what_each_rank_would_load(where, shape, optimize, data):
    with tempfile.TemporaryDirectory() as folder:
        save_in_any_format(path := f"{folder}/c", shape, data)
        checkpoint = zshard.open(path)
        sharding = data.draw(shardings(checkpoint["w"].shape))
        found = checkpoint.plan(sharding).compute(
            scheduler=where.get("client"), optimize_graph=optimize
        )
        ranks = range(sharding.world_size)
        assert_same(found, {r: zshard.load_sharded(path, sharding=sharding, rank=r) for r in ranks})


def shard_as_indices(sharding, shape, rank):
    """Along each dim, the indices of the whole that a rank holds, in its own order."""
    at = dict(zip(sharding.mesh, np.unravel_index(rank, [*sharding.mesh.values()]), strict=True))

    def take(indices, axis):
        step = -(-len(indices) // sharding.mesh[axis])
        return indices[at[axis] * step :][:step]

    dims = []
    for length, splits in zip(shape, sharding.rules["w"], strict=True):
        indices = np.arange(length)
        for split in splits:
            parts = np.split(indices, split.sizes[:1]) if type(split) is Fused else [indices]
            indices = np.concatenate([take(p, getattr(split, "axes", split)) for p in parts])
        dims.append(indices.tolist())
    return dims


def runs_of(indices):
    """Each run of consecutive indices: where it starts in the list, its first, and its end."""
    groups = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    return [(run[0][0], run[0][1], run[-1][1] + 1) for run in (list(g) for _, g in groups)]


def all_pairs(w, sharding):
    """Every chunk against every box of every rank."""
    edges = [list(itertools.pairwise(np.cumsum([0, *sizes]).tolist())) for sizes in w.chunks]
    for rank in range(sharding.world_size):
        boxes = itertools.product(*map(runs_of, shard_as_indices(sharding, w.shape, rank)))
        chunks = itertools.product(*(range(len(along)) for along in edges))
        for box, chunk in itertools.product(boxes, chunks):
            source, target = [], []
            for (local, start, stop), along, index in zip(box, edges, chunk, strict=True):
                low, high = max(start, along[index][0]), min(stop, along[index][1])
                source.append(slice(low, high))
                target.append(slice(local + low - start, local + high - start))
            if all(part.start < part.stop for part in source):
                size = np.prod([part.stop - part.start for part in source], dtype=int)
                yield rank, chunk, tuple(source), tuple(target), int(size) * w.dtype.itemsize


@settings(max_examples=150)
@given(st.lists(st.integers(0, 9), max_size=3).map(tuple), st.data())
def test_the_overlaps_are_those_of_all_pairs_of_boxes_and_each_is_an_edge(shape, data):
    whole, sharding = noise(shape), data.draw(shardings(shape))
    with tempfile.TemporaryDirectory() as folder:
        zshard.save_sharded(f"{folder}/c", {"w": in_shards(whole, *data.draw(cuts(shape)))})
        checkpoint = zshard.open(f"{folder}/c")
        plan = checkpoint.plan(sharding)
        rows, shards = plan.overlaps("w"), plan.compute()
    expected = all_pairs(checkpoint["w"], sharding)
    assert sorted(repr(tuple(row)) for row in rows) == sorted(map(repr, expected))
    assert sum(row.nbytes for row in rows) == plan.bytes_needed
    for row in rows:
        assert_same(shards[row.rank]["w"][row.target], whole[row.source])
    needs, _ = get_deps(plan.__dask_graph__())
    assert len(needs) == len(rows) + sharding.world_size
    for rank, key in enumerate(plan.__dask_keys__()):
        assert [key_split(each) for each in needs[key]] == [
            "overlap" for row in rows if row.rank == rank
        ]


@pytest.fixture
def whole(path):
    zshard.save_sharded(path, {"w": in_shards(whole := noise((512, 1024)), [256])})
    return whole


def halves(whole):
    return {rank: {"w": half} for rank, half in enumerate(np.hsplit(whole, 2))}


def test_optimising_leaves_one_task_for_each_shard(path, whole):
    (plan,) = dask.optimize(zshard.open(path).plan(COLUMNS))
    assert set(plan.__dask_graph__()) == set(plan.__dask_keys__())
    assert_same(plan.compute(), halves(whole))


@on_linux
def test_making_and_listing_a_plan_reads_no_data_and_computing_reads_what_it_says(path, whole):
    plan = zshard.open(path).plan(COLUMNS)
    plan.compute()
    assert bytes_read_by(lambda: (plan.overlaps("w"), plan.__dask_graph__())) < 1000
    assert plan.bytes_read <= bytes_read_by(plan.compute) < plan.bytes_read + 1000


def test_a_plan_goes_wherever_a_collection_does(path, whole, client):
    plan, expected = zshard.open(path).plan(COLUMNS), halves(whole)
    assert_same(client.compute(plan).result(), expected)
    assert_same(pickle.loads(pickle.dumps(plan)).compute(), expected)
    assert_same(dask.compute(plan, zshard.open(path)["w"].to_dask()), (expected, whole))
    assert client.compute(dask.delayed(sorted)(plan)).result() == [0, 1]
    here, there = plan.persist(), client.persist(plan)
    assert_same(client.compute(there).result(), expected)
    shutil.rmtree(path)
    assert_same(here.compute(), expected)
    assert_same(client.compute(there).result(), expected)


def test_a_plan_made_after_an_overwrite_gets_the_new_data(path, whole, client):
    old = client.persist(zshard.open(path).plan(COLUMNS))
    client.compute(old).result()
    zshard.save_sharded(
        path, {"w": in_shards(new := noise(whole.shape, seed=1), [256])}, overwrite=True
    )
    assert_same(client.compute(zshard.open(path).plan(COLUMNS)).result(), halves(new))


def test_damage_is_the_same_error_as_in_a_load(path, whole, where):
    flip_bit(path / "w/c.1.0", 9)
    with pytest.raises(zshard.CorruptCheckpointError, match="'w'.*c.1.0"):
        zshard.open(path).plan(COLUMNS).compute(scheduler=where.get("client"))


def save_a_whole_state(rank, path):
    w = torch.arange(8.0).view(2, 4)
    own = zshard.PerRank({"seed": rank, "state": torch.full((3, 3), rank)})
    zshard.save_sharded(path, {"w": w, "tied": w, "own": own, "log": [1], "kind": torch.bfloat16})


def test_ties_plain_values_and_per_rank_values_come_as_in_a_load(path, where):
    run_ranks(2, save_a_whole_state, path)
    found = zshard.open(path).plan(COLUMNS).compute(scheduler=where.get("client"))
    assert_same(found, {r: zshard.load_sharded(path, sharding=COLUMNS, rank=r) for r in (0, 1)})
    assert found[1]["own"]["seed"] == 1
    assert found[0]["tied"] is found[0]["w"]
    assert found[0]["log"] is not found[1]["log"]
    plan = zshard.open(path).plan(Sharding({"x": 3}, {}), rank=2, select="own", rename={"o": "O"})
    with pytest.warns(zshard.ZshardWarning, match="lowest rank's"):
        assert plan.compute()[2]["Own"]["seed"] == 0


def test_a_name_that_the_plan_lacks(path, whole):
    with pytest.raises(KeyError, match="no tensor 'ww'.*'w'"):
        zshard.open(path).plan(COLUMNS).overlaps("ww")


@pytest.mark.usefixtures("graphviz")
def test_a_plan_is_drawn_with_its_overlaps(path, whole, tmp_path):
    zshard.open(path).plan(COLUMNS).visualize(f"{tmp_path}/plan.svg")
    drawn = (tmp_path / "plan.svg").read_text()
    assert (drawn.count(">overlap<"), drawn.count(">shard<")) == (4, 2)


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ((200, -1), ((200, 200, 112), (1024,))),
        (-1, ((512,), (1024,))),
        ({1: 1000}, ((512,), (1000, 24))),
        (((1, 511), 512), ((1, 511), (512, 512))),
        ("1MiB", ((256, 256), (1024,))),
    ],
)
def test_to_dask_reads_each_block_of_any_chunks_in_a_task_of_its_own(path, whole, chunks, expected):
    lazy = zshard.open(path)["w"].to_dask(chunks=chunks)
    assert lazy.chunks == expected
    assert len(dict(lazy.__dask_graph__())) <= lazy.npartitions + 1  # and one for the array
    assert_same(lazy.compute(), whole)


@on_linux
def test_a_block_reads_only_its_own_overlaps(path, whole):
    block = zshard.open(path)["w"].to_dask(chunks=(-1, 128)).blocks[0, 3]
    assert_same(block.compute(), whole[:, 384:512])
    assert bytes_read_by(block.compute) < 1.05 * block.nbytes


@pytest.mark.parametrize("chunks", [(1, 2, 3), ((5, 5), -1), 0, -2, 1.5, "many", object()])
def test_chunks_that_do_not_fit(path, whole, chunks):
    with pytest.raises(zshard.UnsupportedValueError, match="chunks="):
        zshard.open(path)["w"].to_dask(chunks=chunks)


def plain_arrays_serializer():
    from distributed.protocol.serialize import dask_serialize

    return dask_serialize.dispatch(np.ndarray).__module__


def test_distributeds_serializers_are_left_alone(path, client):
    zshard.save_sharded(path, {"w": in_shards(w := noise((6, 2), ml_dtypes.float8_e5m2), [3])})
    lazy = zshard.open(path)["w"].to_dask(dtype=w.dtype)
    assert_same(client.compute(lazy.T[:, 1:]).result(), w.T[:, 1:])
    assert type(client.compute(lazy.astype("f4").blocks[0]).result()) is np.ndarray
    assert type(zshard.load_sharded(path)["w"]) is np.ndarray
    found = {plain_arrays_serializer(), *client.run(plain_arrays_serializer).values()}
    assert found == {"distributed.protocol.numpy"}
