"""Release 1 opens what uses no new feature, and refuses the rest without harming it."""

import numpy as np
import pytest

import zshard
from tests.support import assert_same, files_in, noise


def tree(step):
    return {"frozen": noise((64, 64)), "hot": np.full(3, step), "step": step}


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_only_a_checkpoint_with_reused_arrays_is_refused(tmp_path, past, layout):
    runs = zshard.CheckpointManager(tmp_path, incremental=True)
    all_new = tree(1) | {"frozen": noise((64, 64), seed=1)}
    for step, state in enumerate([all_new | tree(0), all_new]):
        assert not runs.save(step, state, metrics={"loss": 1.5}, layout=layout).bytes_reused
        assert past.open(runs.path(step)).verify().ok
        assert_same(past.load_sharded(runs.path(step)), state)

    assert runs.save(2, all_new, layout=layout).bytes_reused
    before, old_runs = files_in(runs.path(2)), past.CheckpointManager(tmp_path, keep_last=1)
    for use in (past.open, past.load_sharded, lambda _: old_runs.load()):
        with pytest.raises(past.UnsupportedValueError, match="format version 2.*upgrade zshard"):
            use(runs.path(2))
    with pytest.raises(past.CheckpointExistsError, match="upgrade zshard"):
        past.save_sharded(runs.path(2), tree(2), overwrite=True)
    assert files_in(runs.path(2)) == before


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_its_checkpoints_can_be_bases(tmp_path, past, layout):
    past.save_sharded(tmp_path / "old", tree(0), layout=layout)
    report = zshard.save_sharded(tmp_path / "new", tree(1), base=tmp_path / "old", layout=layout)
    assert report.bytes_reused == tree(1)["frozen"].nbytes
    assert_same(zshard.load_sharded(tmp_path / "new"), tree(1))
