import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import zshard
from tests.support import assert_same, in_shards, noise
from zshard import Fused, Sharded, Sharding, ShardingError
from zshard.geometry.box import Box, boxes_of_flat_range
from zshard.geometry.grid import Grid, grid_of_shards

shapes = st.lists(st.integers(1, 6), max_size=4).map(tuple)


def flat_elements(shape, boxes):
    numbers = np.arange(math.prod(shape)).reshape(shape)
    return [number for box in boxes for number in numbers[box.slices].ravel()]


@given(shapes, st.integers(0, 40))
def test_a_split_box_is_consecutive_runs(shape, most):
    pieces = list(Box.whole(shape).split(most))
    assert flat_elements(shape, pieces) == list(range(math.prod(shape)))
    assert max(piece.volume for piece in pieces) <= max(most, 1)


@given(shapes, st.data())
def test_boxes_of_a_flat_range(shape, data):
    start, stop = sorted(data.draw(st.integers(0, math.prod(shape))) for _ in range(2))
    assert flat_elements(shape, boxes_of_flat_range(shape, start, stop)) == list(range(start, stop))


@pytest.mark.parametrize(
    ("cuts", "steps"), [([3, 6, 9], (3,)), ([6], (6,)), ([], (10,)), ([3, 6, 8], None), ([4], None)]
)
def test_a_grid_is_regular_whenever_it_can_be(cuts, steps):
    assert Grid.from_cuts((10,), [cuts]).steps == steps


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([((0,), (3,)), ((3,), (3,))], r"hole at \[6:8\]"),
        ([((0,), (5,)), ((3,), (5,))], r"overlap in \[3:5\]"),
        ([((0,), (4,)), ((4,), (5,))], "leaves the bounds"),
    ],
)
def test_shards_must_cover_a_tensor_exactly(boxes, message):
    with pytest.raises(ShardingError, match=message):
        grid_of_shards("w", (8,), [Box(*box) for box in boxes])


def test_shards_that_need_absurdly_many_chunks_are_refused():
    stairs = [Box((n, 0), (1, n)) for n in range(400)] + [
        Box((n, n), (1, 400 - n)) for n in range(400)
    ]
    with pytest.raises(ShardingError, match="160,000 chunks"):
        grid_of_shards("w", (400, 400), stairs)


def chunk(tensor, count, index, dim):
    pieces = tensor.chunk(count, dim)
    return pieces[index] if index < len(pieces) else tensor.narrow(dim, 0, 0)


def test_rules_split_as_torch_chunk_does(path):
    w = torch.arange(22 * 9.0).view(22, 9)
    zshard.save_sharded(
        path, {"nested": w, "grid": w + 1, "fused": w + 2, "bias": w[0], "scalar": w[0, 1]}
    )
    rules = {
        "nested": [("tp", "dp")],
        "fused": [(Fused("tp", [12, 5, 5]), "dp")],
        "[gb]*": ["dp", "tp"],
        "*": ["tp"],
    }
    for rank in range(6):
        dp, tp = divmod(rank, 2)
        fused = torch.cat([chunk(part, 2, tp, 0) for part in (w + 2).split([12, 5, 5])])
        expected = {
            "nested": chunk(chunk(w, 2, tp, 0), 3, dp, 0),
            "grid": chunk(chunk(w + 1, 3, dp, 0), 2, tp, 1),
            "fused": chunk(fused, 3, dp, 0),
            "bias": chunk(w[0], 2, tp, 0),
            "scalar": w[0, 1],
        }
        sharding = Sharding({"dp": 3, "tp": 2}, rules)
        assert_same(zshard.load_sharded(path, sharding=sharding, rank=rank), expected)


@pytest.mark.parametrize(
    ("mesh", "rules", "message"),
    [
        ({"dp": 0}, {}, "sizes of 1 or more"),
        ({"dp": True}, {}, "sizes of 1 or more"),
        ([2], {}, "maps axis names"),
        ({"dp": 2}, {"*": "dp"}, "one entry for each dim"),
        ({"dp": 2}, {"*": ["tp"]}, "names axis 'tp', but the mesh has 'dp'"),
        ({"dp": 2}, {"*": [0]}, "names axis 0"),
        ({"dp": 2}, {"*": ["dp", "dp"]}, "twice"),
        ({"a": 2, "b": 2}, {"*": [("a", Fused("b", [1]))]}, "must come first"),
    ],
)
def test_bad_rules(mesh, rules, message):
    with pytest.raises(ShardingError, match=message):
        Sharding(mesh, rules)


def test_rules_that_do_not_fit_the_checkpoint(path):
    zshard.save_sharded(path, {"w": noise((8, 2))})
    with pytest.raises(ShardingError, match="add up to 6, but dim 0 of 'w' has length 8"):
        zshard.load_sharded(path, sharding=Sharding({"x": 2}, {"w": [Fused("x", [3, 3])]}), rank=0)
    with pytest.raises(ShardingError, match="from 0 to 1"):
        zshard.load_sharded(path, sharding=Sharding({"x": 2}, {}), rank=2)
    with pytest.raises(ShardingError, match="needs rank="):
        zshard.load_sharded(path, sharding=Sharding({"x": 2}, {}))
    with pytest.warns(zshard.ZshardWarning, match="apply to no tensor: 'v'"):
        plan = zshard.open(path).plan(Sharding({"x": 2}, {"v": ["x"]}))
    assert plan.rules == {"w": None}


@pytest.mark.parametrize(
    "shards", [{(7,): np.ones(2)}, {(0, 0): np.ones(2)}, {(-1,): np.ones(2)}, {0: [1]}, [1]]
)
def test_bad_sharded(shards):
    with pytest.raises(ShardingError):
        Sharded((8,), shards)


@pytest.mark.parametrize(
    "lengths",
    [(3, 3, 2, 2), (100_003, 99_991, 100_019), (100_003, 50_021), (1_000_003, 7), (100_003,) * 2],
)
def test_awkward_lengths_are_exact_and_hardly_larger_on_disk(path, lengths):
    data = noise((sum(lengths),))
    zshard.save_sharded(path, {"w": in_shards(data, np.cumsum(lengths).tolist())})
    assert_same(zshard.load_sharded(path), {"w": data})
    assert zshard.open(path)["w"].chunks == (lengths,)
    assert sum(file.stat().st_size for file in path.glob("w/c*")) < data.nbytes * 1.01 + 300


def test_shardings_are_equal_if_their_axes_and_rules_agree_in_order():
    mesh, rules = {"a": 2, "b": 3}, {"w": ["a"], "*": ["b"]}
    sharding = zshard.Sharding(mesh, rules)
    assert {sharding} == {zshard.Sharding(mesh, {"w": [("a",)], "*": ("b",)})}
    assert sharding != zshard.Sharding({"b": 3, "a": 2}, rules)
    assert sharding != zshard.Sharding(mesh, {"*": ["b"], "w": ["a"]})
