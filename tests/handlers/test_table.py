"""The handler table: which handler a value gets, and what it takes to add a type."""

import random
import shutil
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

import zshard
from tests.ranks import run_ranks
from tests.support import ROOT, assert_same, noise
from zshard.engine.buffers import HostBuffer
from zshard.geometry.box import Box
from zshard.handlers import table
from zshard.handlers.base import TensorHandler
from zshard.handlers.shards import BufferPiece, LocalShards
from zshard.spec import dtypes

WHOLE = noise((6, 10))


class Tile:
    """A made-up tensor type: one box of a global matrix, kept transposed."""

    def __init__(self, offset, values, shape=WHOLE.shape):
        self.shape, self.offset, self.transposed = shape, offset, np.array(values.T, order="C")
        self.finished_with = []

    @staticmethod
    def of(rows=slice(0, 6), columns=slice(0, 10), source=WHOLE):
        return Tile((rows.start, columns.start), source[rows, columns])

    @staticmethod
    def blank(rows=slice(0, 6), columns=slice(0, 10)):
        return Tile.of(rows, columns, np.zeros_like(WHOLE))


class TileHandler(TensorHandler):
    def describe(self, name, tile):
        values = tile.transposed.T
        dtype = dtypes.of_numpy(values.dtype)
        piece = BufferPiece(Box(tile.offset, values.shape), HostBuffer(values, dtype), (0, 0))
        return LocalShards(tile.shape, dtype, "numpy", [piece], id(tile.transposed))

    def finish(self, tiles):
        for tile in tiles:
            tile.finished_with.append(tile.transposed.T.tobytes())


table.register(TileHandler(), Tile)


def test_a_new_type_saves_inside_containers(tmp_path):
    zshard.save_sharded(tmp_path / "c", {"a": [{"w": Tile.of()}, 7], "b": (Tile.of(),)})
    assert_same(zshard.load_sharded(tmp_path / "c"), {"a": [{"w": WHOLE}, 7], "b": (WHOLE,)})


def test_an_async_save_takes_a_snapshot_of_a_new_type(tmp_path):
    tile = Tile.of()
    future = zshard.save_sharded_async(tmp_path / "c", {"w": tile})
    tile.transposed[...] = 0
    future.result()
    assert_same(zshard.load_sharded(tmp_path / "c"), {"w": WHOLE})


def test_a_new_type_is_stored_once_when_tied(tmp_path):
    tile = Tile.of()
    zshard.save_sharded(tmp_path / "c", {"embed": tile, "head": tile, "other": Tile.of()})
    loaded = zshard.load_sharded(tmp_path / "c")
    assert loaded["embed"] is loaded["head"] is not loaded["other"]
    assert_same(loaded["head"], WHOLE)


def test_each_tied_target_is_finished_once_after_it_is_filled(tmp_path):
    zshard.save_sharded(tmp_path / "c", {"a": WHOLE, "b": WHOLE, "c": WHOLE})
    tile, alias = Tile.blank(), Tile.blank()
    alias.transposed = tile.transposed
    zshard.load_sharded(tmp_path / "c", {"a": tile, "b": tile, "c": alias})
    assert tile.finished_with == alias.finished_with == [WHOLE.tobytes()]


def save_by_rows_and_load_by_columns(rank, path):
    zshard.save_sharded(path, {"layers": [Tile.of(rows=slice(3 * rank, 3 * rank + 3))]})
    tile = Tile.blank(columns=[slice(0, 3), slice(3, 10)][rank])
    state = zshard.load_sharded(path, {"layers": [tile]})
    assert state["layers"][0] is tile
    return tile.finished_with


def test_a_new_type_loads_in_place_on_another_sharding(tmp_path):
    found = run_ranks(2, save_by_rows_and_load_by_columns, tmp_path / "c")
    assert found == [[WHOLE[:, :3].tobytes()], [WHOLE[:, 3:].tobytes()]]


def test_a_new_type_of_the_wrong_shape_is_refused_and_unchanged(tmp_path):
    zshard.save_sharded(tmp_path / "c", {"w": WHOLE[:5]})
    tile = Tile.blank()
    with pytest.raises(zshard.MismatchError, match=r"not as a tensor of shape \(6, 10\)"):
        zshard.load_sharded(tmp_path / "c", {"w": tile})
    assert not tile.transposed.any()
    assert tile.finished_with == []


def test_a_mixin_met_earlier_does_not_hide_that_a_class_is_a_module(tmp_path):
    class Mixin:
        pass

    class Model(Mixin, torch.nn.Linear):
        pass

    with pytest.raises(zshard.UnsupportedValueError, match="cannot store 'x'"):
        zshard.save_sharded(tmp_path / "c", {"x": Mixin()})
    model = Model(2, 3)
    # An optimizer can be saved only if its parameters are found in a module.
    zshard.save_sharded(tmp_path / "c", {"m": model, "o": torch.optim.SGD(model.parameters())})
    assert table.handler_for(model) is table.handler_for(torch.nn.Linear(2, 3))
    assert list(zshard.load_sharded(tmp_path / "c")["o"]["param_groups"]) == ["weight", "bias"]


def test_a_proxy_is_treated_as_what_it_stands_for(tmp_path):
    array = WHOLE.copy()
    zshard.save_sharded(tmp_path / "c", {"w": weakref.proxy(array)})
    assert_same(zshard.load_sharded(tmp_path / "c"), {"w": WHOLE})


@pytest.mark.parametrize("base", [dict, list, tuple, random.Random])
def test_a_subclass_that_may_hold_more_than_its_base_is_refused(tmp_path, base):
    with pytest.raises(zshard.UnsupportedValueError, match="cannot store 'x'"):
        zshard.save_sharded(tmp_path / "c", {"x": type("Derived", (base,), {})()})


def test_a_dict_subclass_with_a_state_dict_goes_by_that(tmp_path):
    class Tracker(dict):
        def state_dict(self):
            return {"count": len(self)}

        def load_state_dict(self, state):
            self["restored"] = state["count"]

    zshard.save_sharded(tmp_path / "c", {"t": Tracker(a=1, b=2)})
    assert zshard.load_sharded(tmp_path / "c", {"t": Tracker()}) == {"t": {"restored": 2}}


def test_numpy_states_import_neither_torch_nor_dask_array(tmp_path):
    program = (
        "import sys, numpy, zshard\n"
        "zshard.save_sharded(sys.argv[1], {'w': numpy.ones(3), 'step': 1})\n"
        "zshard.load_sharded(sys.argv[1], {'w': numpy.zeros(3), 'step': 0})\n"
        "zshard.load_sharded(sys.argv[1])\n"
        "print(sorted({'torch', 'dask.array'} & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path / "c"], text=True)
    assert output.strip() == "[]"


ARRAY_HANDLER = """
import weakref

import numpy as np

from zshard.handlers import table
from zshard.handlers.base import TensorHandler


class ArrayHandler(TensorHandler):
    def describe(self, name, tensor):
        return table.local_shards(name, np.asarray(memoryview(tensor)))


table.register(ArrayHandler(), table.TypeName("array", "array"))
"""


def test_a_file_added_to_the_folder_is_found_with_no_other_edit(tmp_path):
    shutil.copytree(ROOT / "zshard", tmp_path / "zshard")
    (tmp_path / "zshard/handlers/array_handler.py").write_text(ARRAY_HANDLER)
    program = (
        "import array, zshard\n"
        "zshard.save_sharded('c', {'w': array.array('f', [1, 2])})\n"
        "zshard.load_sharded('c', {'w': (target := array.array('d', [0, 0]))})\n"
        "print(target.tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output.strip() == "[1.0, 2.0]"


def test_a_module_behind_a_proxy_loads(path):
    zshard.save_sharded(path, saved := torch.nn.Linear(2, 2))
    zshard.load_sharded(path, weakref.proxy(target := torch.nn.Linear(2, 2)))
    assert torch.equal(target.weight, saved.weight)
