"""torchtitan's components with zshard's manager, in both versions that it supports."""

import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from torch.distributed.checkpoint import HuggingFaceStorageReader

import zshard
from tests import services
from tests.integrations.training import (
    HeldCommit,
    assert_close,
    assert_equal,
    credentials_in,
    regroup,
    visible,
    zshard_warnings,
)
from tests.ranks import run_ranks
from tests.support import skip_outside_ci

pytestmark = pytest.mark.xdist_group("torchtitan")

NEXT_VERSION = Path(sys.prefix) / "torchtitan-next"


class Unchanged:
    """An adapter for a model whose names on the hub are its own."""

    fqn_to_index_mapping = None
    to_hf = from_hf = staticmethod(lambda state, **_: dict(state))

    def get_hf_storage_reader(self, path, _):
        return HuggingFaceStorageReader(path)


def outcome(train):
    try:
        return train()
    except (zshard.ZshardError, AssertionError) as error:
        return error


def _on_two_ranks(rank, folder, run):
    found = {"plain": run(folder / "plain").train().values()}

    def resumed(name, first=None, second=None, **options):
        whole = run(folder / name / "whole", **options).train()
        run(folder / name, **options | (first or {})).train(5)
        again = run(folder / name, seed=1, **options | (second or {})).train()
        found[name] = again.first_step, again.values(), whole.values()

    resumed("sync", dropout=0.3)
    resumed("async", dropout=0.3, async_mode="async")
    resumed("pinned", async_mode="async_with_pinned_mem")
    resumed("stages", stages=True, dropout=0.3)
    resumed("from DCP", first={"ours": False})
    resumed("data ranks swapped", second={"data_rank": 1 - rank})

    for fails in (False, True):
        steps, seen = folder / f"fails={fails}", []
        with HeldCommit("step-4", fails) as held:

            def look(step, seen=seen, held=held, steps=steps):
                if step == 5 and rank == 0:
                    seen += held.look(steps)

            one = run(steps, keep_latest_k=1, async_mode="async")
            result = outcome(lambda one=one: one.train(5, before_step=look))
        found["retention", fails] = seen, visible(steps), str(result)

    # Step 2 is torchtitan's own, and 4 to 8 are what crashes leave.
    run(crashed := folder / "crashed", ours=False).train(3)
    if rank == 0:
        for name in (
            "step-4/__0_0.distcp",
            "step-8/__0_0.distcp",
            ".step-6.zshard-0/new/zarr.json",
        ):
            (crashed / name).parent.mkdir(parents=True)
            (crashed / name).touch()
    dist.barrier()
    again = run(crashed, seed=1, keep_latest_k=2).train()
    found["crashed"] = again.first_step, again.values(), visible(crashed)

    run(folder / "back", ours=False).train()
    run(folder / "back", seed=1, keep_latest_k=1).train(5, load_step=2)

    ended = run(folder / "ended", keep_latest_k=1, export_dtype="bfloat16").train(5, ends=True)
    weights = str(folder / "ended/step-5")
    started = run(folder / "new", seed=1, initial_load_path=weights).train(0)
    found["weights"] = started.at_start, ended.values()

    exempting = run(folder / "exempt", keep_latest_k=1)
    exempting.checkpointer.purge_exempt = lambda step: step == 2  # what 0.4 builds from its option
    exempting.train()

    exported = run(folder / "hub", adapter=Unchanged(), last_save_in_hf=True).train(3, ends=True)
    options = {"initial_load_path": str(folder / "hub/step-3"), "initial_load_in_hf": True}
    started = run(folder / "new", seed=1, adapter=Unchanged(), **options).train(0)
    found["hub"] = started.at_start["0.weight"], exported.values()["0.weight"]

    run(folder / "full", last_save_model_only=False, async_mode="async").train(5, ends=True)
    again = run(folder / "full", seed=1).train()
    found["full"] = again.first_step, again.values()
    return found


def _on_an_object_store(url, options, run):
    os.environ.update(credentials_in(options))
    run(url, keep_latest_k=1, async_mode="async").train(5)
    again = run(url, seed=1, keep_latest_k=1).train()
    folders, _ = zshard.storage.locate.locate(url).entries()
    return again.first_step, again.values(), folders


def _all_runs(rank, folder, version, s3):
    if version == "0.4":
        sys.path.insert(0, str(NEXT_VERSION))
    from tests.integrations.titan import Run, torchtitan

    assert torchtitan.__version__.startswith(version)
    found = {}
    if regroup(rank, 2, folder):
        found = _on_two_ranks(rank, folder, Run)
        if s3:
            found["s3"] = _on_an_object_store(*s3, Run)
    regroup(rank, 3, folder)
    with zshard_warnings() as messages:
        options = {"start": 4, "exclude_from_loading": ["dataloader"], "load_only": True}
        three = Run(folder / "plain", seed=1, **options).train(load_step=4)
    found["three"] = three.at_start, three.values(), messages
    found["loader"] = str(outcome(lambda: Run(folder / "plain", load_only=True).train()))
    return found


@pytest.fixture(scope="module", params=["0.3", "0.4"])
def version(request):
    if request.param == "0.4" and not NEXT_VERSION.exists():
        skip_outside_ci("needs torchtitan 0.4, which 'make test' installs")
    return request.param


@pytest.fixture(scope="module")
def folder(version, tmp_path_factory):
    return tmp_path_factory.mktemp("torchtitan")


@pytest.fixture(scope="module")
def ranks(folder, version, request):
    s3 = None
    if services.find_minio():
        options = services.s3_options(request.getfixturevalue("s3_port"))
        s3 = f"s3://{services.BUCKET}/{folder.name}", options
    return run_ranks(3, _all_runs, folder, version, s3)


@pytest.mark.parametrize(
    "run", ["sync", "async", "pinned", "stages", "from DCP", "data ranks swapped"]
)
def test_a_resumed_run_ends_with_the_same_bits(ranks, folder, run):
    for found in ranks[:2]:
        first_step, values, expected = found[run]
        assert first_step == 4
        assert_equal(values, expected)
    assert (folder / run / "step-4/zarr.json").exists() == (run != "from DCP")
    assert zshard.open(folder / run / "step-6").verify().ok


def test_two_ranks_resume_on_three(ranks, folder):
    saved = zshard.load_sharded(folder / "plain/step-4", select=["0.weight", "optimizer"])
    for found in ranks:
        start, end, messages = found["three"]
        assert_equal(start["0.weight"], saved["0.weight"])
        assert_equal(start["2.bias:exp_avg"], saved["optimizer"]["state.2.bias.exp_avg"])
        assert_close(end, ranks[0]["plain"])
        assert ["random_states" in each for each in messages] == [True]


def test_places_in_the_data_do_not_fit_another_number_of_ranks(ranks):
    assert all("dataloader/dp_rank_2" in found["loader"] for found in ranks)


def test_a_step_is_deleted_only_after_the_next_has_committed(ranks):
    assert ranks[0]["retention", False][:2] == (["step-2"], ["step-4"])
    for _, left, error in (found["retention", True] for found in ranks[:2]):
        assert left == ["step-2"]
        assert "the disk is full" in error


def test_half_written_steps_are_neither_loaded_nor_counted(ranks):
    first_step, values, left = ranks[0]["crashed"]
    assert (first_step, left) == (2, ["step-4", "step-6", "step-8"])
    assert_equal(values, ranks[0]["plain"])


def test_a_rollback_replaces_a_step_and_keeps_it(ranks, folder):
    assert sorted(os.listdir(folder / "back")) == ["step-4", "step-6"]
    assert zshard.diff(folder / "back/step-4", folder / "plain/step-4", select="0.*").equal
    assert not (folder / "back/step-4/.metadata").exists()


def test_the_last_steps_weights_start_a_run_and_displace_no_full_step(ranks, folder):
    assert visible(folder / "ended") == ["step-4", "step-5"]
    loaded, saved = ranks[0]["weights"]
    assert_equal(loaded["0.weight"], saved["0.weight"].bfloat16().float())
    assert zshard.open(folder / "ended/step-5")["0.weight"].dtype.name == "bfloat16"


def test_exempt_steps_stay(ranks, folder):
    assert visible(folder / "exempt") == ["step-2", "step-6"]


def test_torchtitan_still_writes_and_reads_safetensors(ranks, folder):
    assert list((folder / "hub/step-3").glob("*.safetensors"))
    assert_equal(*ranks[0]["hub"])


def test_a_full_last_step_resumes(ranks):
    assert_equal(ranks[0]["full"], (5, ranks[0]["plain"]))


def test_a_run_on_an_object_store(s3_port, ranks):
    first_step, values, left = ranks[0]["s3"]
    assert (first_step, left) == (4, ["step-6"])
    assert_equal(values, ranks[0]["plain"])


@pytest.mark.parametrize("number", ["0.2.2", "0.5.0", "0.30.0", "0.0.0+unknown"])
def test_another_version_is_refused(number, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchtitan", SimpleNamespace(__version__=number))
    monkeypatch.delitem(sys.modules, "zshard.integrations.torchtitan", raising=False)
    with pytest.raises(ImportError, match="works with torchtitan 0.3 and 0.4"):
        importlib.import_module("zshard.integrations.torchtitan")
