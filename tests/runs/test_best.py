"""Keeping and finding the best steps, and pruning by the same policy."""

import math

import numpy as np
import pytest
import torch

import zshard
from tests import services
from tests.proxy import Proxy
from tests.runs.test_retention import SPOILERS, fill, state
from tests.support import Place
from zshard import CheckpointManager, ZshardWarning
from zshard.runs.folder import RunFolder
from zshard.runs.policy import Policy
from zshard.runs.prune import prune
from zshard.storage.locate import locate

NAN, INF = math.nan, math.inf
BEST = {"keep_best": 1, "metric": "loss"}


def train(runs, losses, start=0, **options):
    for step, loss in enumerate(losses, start):
        runs.save(step, state(step), metrics=None if loss is None else {"loss": loss}, **options)
    return runs


@pytest.mark.parametrize(
    ("losses", "keep", "kept", "best"),
    [
        ([3, 1, 2, 4, 5], {}, [1, 4], 1),
        ([3, 1, 2, 4, 5, 6], {"keep_best": 2, "keep_last": 2}, [1, 2, 4, 5], 1),
        ([3, 9, 2, 4], {"mode": "max"}, [1, 3], 1),
        ([5, 4, 3], {}, [2], 2),
        ([1, 5, 2, 6, 7, 8], {"keep_best": 2, "keep_every": 4}, [0, 2, 4, 5], 0),
        ([2, 1, 1, 1], {}, [1, 3], 1),
        ([NAN, 2, NAN, NAN], {"keep_best": 2}, [1, 3], 1),
        ([NAN, 2, NAN, NAN], {"mode": "max"}, [1, 3], 1),
        ([NAN, NAN], {}, [1], None),
        ([INF, NAN, 7, INF], {}, [2, 3], 2),
        ([1, INF, 2], {"mode": "max"}, [1, 2], 1),
        ([None, None, 2, None, 3, None], {}, [2, 5], 2),
        ([2, 1, 3], {"keep_best": None}, [0, 1, 2], 1),
        ([torch.tensor([2.0]), np.float16(1), torch.ones((), requires_grad=True)], {}, [1, 2], 1),
    ],
)
def test_the_same_steps_stay_in_one_job_in_many_and_after_a_prune(
    tmp_path, losses, keep, kept, best
):
    keep = BEST | keep
    one = train(CheckpointManager(tmp_path / "one", **keep), losses)
    for step, loss in enumerate(losses):
        many = train(CheckpointManager(tmp_path / "many", **keep), [loss], step)
    pruned = train(CheckpointManager(tmp_path / "all", metric="loss"), losses)
    run, gone = RunFolder(locate(tmp_path / "all", None)), sorted({*range(len(losses))} - {*kept})
    for dry_run in (True, False):
        assert len(pruned.steps()) == len(losses)
        assert prune(run, Policy(**keep), dry_run=dry_run) == (gone, kept, [], [])
    assert one.steps() == many.steps() == pruned.steps() == kept
    assert one.best() == many.best() == best


@pytest.mark.filterwarnings("ignore:.*later steps")
@pytest.mark.parametrize(
    ("change", "kept"),
    [
        (lambda other: other.delete(0), [1, 3]),
        (lambda other: train(other, [9], 0, overwrite=True), [1, 3]),
        (lambda other: train(other, [0], 1, overwrite=True), [1, 3]),
        (lambda other: None, [0, 3]),
    ],
)
def test_what_another_process_changes_is_seen_before_anything_goes(path, change, kept):
    runs = train(CheckpointManager(path, **BEST), [1, 2])
    change(CheckpointManager(path))
    assert train(runs, [5], 3).steps() == kept


@pytest.mark.parametrize("how", ["forbidden", "I/O error", "newer", "oversized"])
def test_a_step_that_cannot_be_read_may_be_the_best_so_it_stays(path, monkeypatch, how):
    runs = train(CheckpointManager(path, **BEST), [1, 3])
    root = (path / "0/zarr.json").read_bytes()
    with monkeypatch.context() as patch:
        SPOILERS[how](path / "0", patch)
        with pytest.warns(ZshardWarning, match="step 0"):
            train(runs, [4], 2)
    (path / "0/zarr.json").write_bytes(root)
    assert (runs.steps(), runs.best()) == ([0, 1, 2], 0)
    assert train(runs, [5], 3).steps() == [0, 3]


def test_best_raises_for_an_outage_and_warns_of_a_damaged_manifest(path, monkeypatch):
    runs = train(CheckpointManager(path, metric="loss"), [1, 3])
    with monkeypatch.context() as patch, pytest.raises(zshard.StorageError):
        SPOILERS["forbidden"](path / "0", patch)
        runs.best()
    (path / "0/zarr.json").write_text("{")
    with pytest.warns(ZshardWarning, match="step 0 is passed over"):
        assert runs.best() == 1


def test_a_misspelt_metric_costs_no_step(path):
    runs = CheckpointManager(path, keep_best=1, metric="los")
    with pytest.warns(ZshardWarning, match="'los' is not among 'loss'"):
        train(runs, [1])
    assert train(runs, [2, None, 3], 1).steps() == [0, 1, 3]
    with pytest.warns(ZshardWarning, match="no step is best"):
        assert runs.best() is None
    with pytest.raises(zshard.MismatchError, match="nothing .* is pruned.*nearest: 'loss'"):
        prune(RunFolder(locate(path, None)), Policy(keep_best=1, metric="los"), dry_run=False)
    runs.save(4, {}, metrics={"los": 1})
    assert runs.steps() == [4]


def test_the_steps_of_an_abandoned_future_take_no_place(path):
    runs = train(CheckpointManager(path, **BEST), [0], 10)
    with pytest.warns(ZshardWarning, match="later steps"):
        train(runs, [1, 2, 3])
    runs.delete(10)
    assert (runs.steps(), runs.best()) == ([0, 2], 0)


def test_a_prune_keeps_the_newest_step_that_opens(path):
    train(CheckpointManager(path), [1, 2, 3])
    (path / "2/zarr.json").write_text("{")
    pruned = prune(RunFolder(locate(path, None)), Policy(keep_last=1), dry_run=False)
    assert pruned[:2] == ([0], [1, 2])
    assert "step 2 does not count" in pruned.warnings[0]


def test_a_prune_lists_its_failures_apart(path, monkeypatch):
    train(CheckpointManager(path), [1, 2, 3])
    SPOILERS["unlistable"](path / "1", monkeypatch)
    pruned = prune(RunFolder(locate(path, None)), Policy(keep_last=1), dry_run=False)
    assert pruned[:3] == ([0], [1, 2], [])
    assert [text.partition(":")[0] for text in pruned.failed] == ["could not delete step 1"]


def test_ranking_takes_no_more_requests_in_a_long_run(s3, s3_port, tmp_path):
    CheckpointManager(tmp_path).save(1, {}, metrics={"loss": 5})

    def requests(place, size):
        fill(place, range(0, 2 * size, 2), {"zarr.json": (tmp_path / "1/zarr.json").read_bytes()})
        with Proxy(s3_port, latency=0) as proxy:
            runs = Place(place.url, services.s3_options(proxy.port)).manager(keep_every=2, **BEST)
            train(runs, [1, 9, 9], 2 * size + 1)
            train(runs, [9], 2 * size + 5)
        assert place.manager().steps()[size:] == [2 * size + n for n in (1, 2, 5)]
        return len(proxy.requests)

    assert requests(s3 / "long", 120) <= requests(s3 / "short", 40) + 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_best": 1}, "needs metric="),
        ({"keep_best": 0, "metric": "loss"}, "whole number"),
        ({"metric": len}, "takes a name"),
        ({"metric": "loss", "mode": "lowest"}, "'min' or 'max'"),
        ({}, r"best\(\) needs"),
    ],
)
def test_bad_options(path, options, message):
    with pytest.raises(zshard.UnsupportedValueError, match=message):
        CheckpointManager(path, **options).best()


def test_the_repr_shows_the_policy(path):
    assert repr(CheckpointManager(path, **BEST)).endswith("keep_best=1, metric='loss', mode='min')")
