"""Lightning's Trainer, with zshard's plugin or strategy."""

import os
import pickle
import random
import threading
import time
from argparse import Namespace
from enum import Enum
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import zshard
from tests.faults import as_gcsfuse
from tests.integrations.training import (
    HeldCommit,
    assert_close,
    assert_equal,
    credentials_in,
    regroup,
    visible,
    weights_and_moments,
    zshard_warnings,
)
from tests.ranks import run_ranks
from zshard.integrations._paths import hidden_beside
from zshard.integrations.lightning import CheckpointIO, ModelParallelStrategy, _first_rank
from zshard.storage.locate import locate

pytestmark = [
    pytest.mark.xdist_group("lightning"),
    pytest.mark.filterwarnings("ignore:::lightning"),
]

SAMPLES = torch.randn(24, 6, generator=torch.Generator().manual_seed(0))
BATCH = 6  # of all ranks, so an epoch has four steps


class Model(pl.LightningModule):
    def __init__(self, width=10, noisy=False, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 6))

    def configure_model(self):
        if (mesh := self.device_mesh) is None or isinstance(self.net[0].weight, DTensor):
            return
        if mesh["tensor_parallel"].size() > 1:
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(self.net, mesh["tensor_parallel"], plan)
        else:
            fully_shard(self.net, mesh=mesh["data_parallel"])

    def training_step(self, batch):
        noise = 0
        if self.hparams.noisy:
            noise = torch.randn_like(batch) * random.random() * np.random.rand()
        self.log("score", float(abs(self.global_step - 3)))  # best at the end of the first epoch
        return (self.net(batch + noise) - batch).square().mean()

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 7, 10], 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def train_dataloader(self):
        replicas = (self.trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        return DataLoader(SAMPLES, batch_size=BATCH // replicas)

    def on_train_start(self):
        self.at_start = weights_and_moments(self, *self.trainer.optimizers)

    def on_train_end(self):
        self.at_end = weights_and_moments(self, *self.trainer.optimizers)


class Reseeded(Model):
    """As the manual advises for DDP."""

    def on_train_batch_start(self, *_):
        seed = self.global_step * self.trainer.world_size + self.global_rank
        for generator in (torch.manual_seed, random.seed, np.random.seed):
            generator(seed)


class Validated(Model):
    def validation_step(self, batch):
        self.net(batch + torch.randn_like(batch))

    def val_dataloader(self):
        return DataLoader(SAMPLES[:2])


class Stream(IterableDataset):
    def __init__(self, stride):
        self.stride, self.place = stride, 0

    def __len__(self):  # or Lightning would fetch a batch ahead, and lose it on resuming
        return 100

    def __iter__(self):
        while True:
            self.place += self.stride
            yield SAMPLES[self.place % len(SAMPLES)]

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Streamed(Model):
    def train_dataloader(self):
        return StatefulDataLoader(Stream(1 + 4 * self.global_rank), batch_size=3)


class Reordered(Model):
    def parameters(self, recurse=True):
        return reversed(list(super().parameters(recurse)))


class Places(pl.LightningDataModule):
    place = None

    def state_dict(self):
        return {"place": self.trainer.global_rank}

    def load_state_dict(self, state):
        self.place = state["place"]

    def train_dataloader(self):
        return DataLoader(SAMPLES, batch_size=3)


class WithExtras(Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["average"] = self.net[0].weight.detach()
        checkpoint["own"], checkpoint["first"] = zshard.PerRank(self.global_rank), self.global_rank

    def on_load_checkpoint(self, checkpoint):
        self.extras = [checkpoint[key] for key in ("average", "own", "first")]


class Launched(LightningEnvironment):
    """The ranks and their group are already there, and outlive each trainer."""

    creates_processes_externally = True


def make_trainer(*callbacks, plugins=(), steps=12, **options):
    # Under max_steps, Lightning resumes even its own files wrongly from the end of an epoch.
    length = {"max_steps": steps} if steps % 4 else {"max_epochs": steps // 4}
    return pl.Trainer(
        accelerator="cpu",
        **length,
        callbacks=list(callbacks),
        plugins=list(plugins),
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit(*callbacks, model=Model, resume=None, seed=0, data=None, **options):
    torch.manual_seed(seed)
    module = model()
    for generator in (torch.manual_seed, random.seed, np.random.seed):
        generator(seed + int(os.environ.get("RANK", 0)))
    make_trainer(*callbacks, **options).fit(module, datamodule=data, ckpt_path=resume)
    return module


def every_epoch(folder):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1)


def on_ranks(kind, *callbacks, ours=True, async_save=True, **options):
    size, plugins = torch.distributed.get_world_size(), [Launched()]
    if kind == "ddp":
        strategy = "ddp"
        plugins += [CheckpointIO(async_save=async_save)] * ours
    else:
        mesh = (size, 1) if kind == "fsdp" else (1, size)
        own = partial(pl.strategies.ModelParallelStrategy, save_distributed_checkpoint=ours is None)
        strategy = ModelParallelStrategy(*mesh, async_save=async_save) if ours else own(*mesh)
    return fit(*callbacks, plugins=plugins, strategy=strategy, devices=size, **options)


def _on_two_ranks(rank, folder):
    found = {}

    def resumed(name, kind, model, callback=every_epoch, at=4, steps=12, **options):
        run = partial(on_ranks, kind, model=model, steps=steps)
        whole = run(callback(folder / name), **options)
        again = run(resume=folder / name / f"step={at}.ckpt", seed=1)
        found[name] = again.at_end, whole.at_end

    def every_step(folder):
        return ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=2)

    resumed("ddp", "ddp", partial(Reseeded, noisy=True))
    resumed("fsdp", "fsdp", partial(Validated, noisy=True))
    resumed("fsdp at an epoch's last batch", "fsdp", partial(Model, noisy=True), every_step)
    resumed("fsdp within an epoch", "fsdp", partial(Streamed, noisy=True), every_step, 6, steps=11)
    resumed("tp", "tp", Model, async_save=False)
    resumed("ddp from Lightning's file", "ddp", Model, ours=False)
    resumed("fsdp from Lightning's file", "fsdp", Model, ours=False)
    resumed("fsdp from Lightning's folder", "fsdp", Model, ours=None)
    for kind in ("ddp", "fsdp"):
        found[f"plain {kind}"] = on_ranks(kind, every_epoch(folder / f"plain {kind}")).at_end

    resume = folder / "plain fsdp/step=4.ckpt"
    found["reordered"] = on_ranks("fsdp", model=Reordered, resume=resume, seed=1).at_end

    run = partial(on_ranks, "fsdp", model=WithExtras)
    module = run(every_epoch(folder / "extras"), data=Places(), steps=4)
    again = run(data=(data := Places()), resume=folder / "extras/step=4.ckpt", steps=8, seed=1)
    found["extras"] = [*again.extras, data.place], [module.at_end["net.0.weight"], rank, 0, rank]

    plugins, strategy = [Launched()], ModelParallelStrategy(2, 1, async_save=True)
    best = ModelCheckpoint(folder / "best", monitor="score")
    module = fit(best, plugins=plugins, strategy=strategy, devices=2)
    module.trainer.test(module, DataLoader(SAMPLES[:2]), ckpt_path="best", verbose=False)
    found["best"] = weights_and_moments(module)["net.0.weight"]

    last = partial(ModelCheckpoint, folder / "last", save_top_k=0, save_last=True)
    on_ranks("fsdp", last(every_n_train_steps=4), ours=None, steps=4)
    on_ranks("fsdp", last(every_n_train_steps=4), resume="last", seed=1)

    for fails in (False, True):
        run, seen, error = folder / f"fails={fails}", [], None
        with HeldCommit("step=8", fails) as held:
            try:
                callbacks = ModelCheckpoint(run, "{step}"), look_at_step(9, held, run, seen)
                on_ranks("fsdp", *callbacks, steps=12)
            except zshard.ZshardError as raised:
                error = str(raised)
        found["retention", fails] = seen, visible(run), error

    found["after fit"] = _checkpoints_when_fit_returns(folder / "after fit")
    if rank == 1:  # the other rank takes no part
        path = folder / "plain ddp/step=4.ckpt"
        found["alone"] = CheckpointIO(async_save=True).load_checkpoint(path)["global_step"]
    return found


def _checkpoints_when_fit_returns(folder):
    """The first rank's last save is held until the other either waits for it, or has looked."""
    go_on = folder.with_suffix(".go")

    def waiting(seconds):
        go_on.touch()
        time.sleep(seconds)

    def release():
        while not go_on.exists():
            time.sleep(0.01)
        held.release()

    clock = SimpleNamespace(monotonic=time.monotonic, sleep=waiting)
    with HeldCommit("step=4") as held, mock.patch.object(_first_rank, "time", clock):
        (releasing := threading.Thread(target=release)).start()
        on_ranks("ddp", every_epoch(folder), steps=4)
        found = sorted(path.name for path in folder.glob("step*"))
        go_on.touch()
        releasing.join()
    return found


def _resume_on_other_ranks(rank, folder):
    found = _on_two_ranks(rank, folder) if regroup(rank, 2, folder) else {}
    regroup(rank, 3, folder)
    for source, kind in (("ddp", "ddp"), ("fsdp", "fsdp"), ("ddp", "fsdp"), ("fsdp", "ddp")):
        with zshard_warnings() as messages:
            module = on_ranks(kind, resume=folder / f"plain {source}/step=4.ckpt", seed=1)
        found[source, kind] = module.at_start, module.at_end, messages
    return found


def look_at_step(step, held, folder, seen):
    def look(trainer, *_):
        if trainer.global_step == step and trainer.is_global_zero:
            seen.extend(held.look(folder))

    return LambdaCallback(on_train_batch_start=look)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lightning")


@pytest.fixture(scope="module")
def ranks(folder):
    return run_ranks(3, _resume_on_other_ranks, folder)


@pytest.mark.parametrize(
    "run",
    [
        "ddp",
        "fsdp",
        "fsdp at an epoch's last batch",
        "fsdp within an epoch",
        "tp",
        "ddp from Lightning's file",
        "fsdp from Lightning's file",
        "fsdp from Lightning's folder",
    ],
)
def test_a_resumed_run_ends_with_the_same_bits(ranks, folder, run):
    for found in ranks[:2]:
        assert_equal(*found[run])
    assert (folder / run / "step=4.ckpt/zarr.json").exists() == ("Lightning" not in run)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
@pytest.mark.parametrize("source", ["ddp", "fsdp"])
def test_two_ranks_resume_on_three_under_either_strategy(ranks, folder, source, kind):
    saved = zshard.load_sharded(folder / f"plain {source}/step=4.ckpt", select="*state*/*[0-9]*")
    for found in ranks:
        start, end, messages = found[source, kind]
        assert_equal(start["net.0.weight"], saved["state_dict"]["net.0.weight"])
        assert_equal(
            start["net.2.bias:exp_avg"], saved["optimizer_states"][0]["state"][3]["exp_avg"]
        )
        assert_close(end, ranks[0][f"plain {source}"])
        assert ["random_states" in each for each in messages] == [True] * (source == kind == "fsdp")


def test_the_strategy_matches_moments_by_name(ranks):
    assert_equal(ranks[0]["reordered"], ranks[0]["plain fsdp"])


def test_each_rank_gets_back_what_is_its_own(ranks):
    for found in ranks[:2]:
        assert_equal(*found["extras"])


def test_the_strategy_tests_the_best_model(ranks, folder):
    best = zshard.open(folder / "plain fsdp/step=4.ckpt")["state_dict/net.0.weight"]
    assert_equal(ranks[1]["best"], torch.tensor(best[...]))


def test_the_strategy_replaces_lightnings_own_last_checkpoint(ranks, folder):
    assert os.listdir(folder / "last") == ["last.ckpt"]
    assert zshard.open(folder / "last/last.ckpt").tree["global_step"] == 12


def test_the_strategy_deletes_a_step_only_after_the_next_has_committed(ranks):
    assert ranks[0]["retention", False] == (["step=4.ckpt"], ["step=12.ckpt"], None)
    for _, left, error in (found["retention", True] for found in ranks[:2]):
        assert left == ["step=4.ckpt"]
        assert "the disk is full" in error


def test_fit_returns_on_no_rank_before_the_last_save_has_committed(ranks):
    assert [found["after fit"] for found in ranks[:2]] == [["step=4.ckpt"]] * 2


def test_one_rank_loads_without_the_others(ranks):
    assert ranks[1]["alone"] == 4


def test_gathering_is_refused():
    with pytest.raises(zshard.UnsupportedValueError, match="save_distributed_checkpoint"):
        ModelParallelStrategy(save_distributed_checkpoint=False)


def alone(*callbacks, async_save=True, plugins=(), **options):
    return fit(*callbacks, plugins=[CheckpointIO(async_save=async_save), *plugins], **options)


def step_in(path):
    return zshard.open(path).tree["global_step"]


def test_the_plugin_deletes_a_step_only_after_the_next_has_committed(tmp_path):
    seen = []
    with HeldCommit("step=8") as held:
        alone(ModelCheckpoint(tmp_path), look_at_step(9, held, tmp_path, seen), steps=11)
    assert seen == ["epoch=0-step=4.ckpt"]
    assert os.listdir(tmp_path) == ["epoch=2-step=11.ckpt"]


@pytest.mark.parametrize("steps", [8, 12], ids=["at the end", "at the next save"])
@pytest.mark.parametrize("save_last", [None, True, "link"])
def test_a_failed_save_is_raised_and_the_last_step_stays(tmp_path, steps, save_last):
    callback = partial(ModelCheckpoint, tmp_path, save_last=save_last)
    with HeldCommit("step=8", fails=True) as held, pytest.raises(zshard.StorageError, match="full"):
        held.release()
        alone(callback(), steps=steps)
    assert visible(tmp_path) == ["epoch=0-step=4.ckpt", *["last.ckpt"] * bool(save_last)]
    resume = "last" if save_last else tmp_path / "epoch=0-step=4.ckpt"
    assert_equal(alone(callback(), resume=resume, seed=1).at_end, fit().at_end)


def test_a_link_to_a_checkpoint_in_a_subfolder_never_leads_nowhere(tmp_path):
    callback = partial(ModelCheckpoint, tmp_path, "steps/{step}", save_last="link")
    with HeldCommit("step=8", fails=True) as held, pytest.raises(zshard.StorageError, match="full"):
        held.release()
        alone(callback())
    assert step_in(tmp_path / "last.ckpt") == 4


@pytest.mark.parametrize("save_last", [True, "link"])
def test_lightnings_own_last_file_or_link_is_resumed_and_replaced(tmp_path, save_last):
    fit(ModelCheckpoint(tmp_path, save_top_k=-1, save_last=save_last), steps=8)
    older = (tmp_path / "epoch=1-step=8.ckpt").read_bytes()
    module = alone(ModelCheckpoint(tmp_path, save_top_k=-1, save_last=True), resume="last", seed=1)
    assert_equal(module.at_end, fit().at_end)
    assert step_in(tmp_path / "last.ckpt") == 12
    assert (tmp_path / "epoch=1-step=8.ckpt").read_bytes() == older
    assert len(os.listdir(tmp_path)) == 4


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_file_is_replaced_only_by_a_whole_checkpoint(path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr("zshard.storage.posix.exchange", lambda *_: False)
    torch.save({"global_step": 1}, path)
    with HeldCommit("", fails=True) as held, pytest.raises(zshard.StorageError):
        held.release()
        CheckpointIO().save_checkpoint({"global_step": 2}, path)
    assert CheckpointIO().load_checkpoint(path) == {"global_step": 1}
    CheckpointIO().save_checkpoint({"global_step": 3}, path)
    assert step_in(path) == 3
    assert os.listdir(path.parent) == [path.name]


def test_a_mounted_bucket_takes_a_requeued_jobs_checkpoint_but_replaces_none(path, monkeypatch):
    as_gcsfuse(monkeypatch.setattr)
    torch.save({"global_step": 1}, path)
    with pytest.raises(zshard.CheckpointExistsError, match="cannot be replaced"):
        CheckpointIO().save_checkpoint({"global_step": 2}, path)
    CheckpointIO().save_checkpoint({"global_step": 3}, path.with_name("hpc_ckpt_1.ckpt"))
    assert CheckpointIO().load_checkpoint(path) == {"global_step": 1}
    assert step_in(path.with_name("hpc_ckpt_1.ckpt")) == 3
    assert len(os.listdir(path.parent)) == 2


def test_a_link_that_a_crashed_replacement_left_is_not_followed(path):
    CheckpointIO().save_checkpoint({"global_step": 1}, path)
    for link in (last := path.with_name("last.ckpt"), hidden_beside(str(last))):
        os.symlink(path, link)
    CheckpointIO().save_checkpoint({"global_step": 2}, last)
    assert (step_in(path), step_in(last)) == (1, 2)


def test_a_folder_of_other_files_is_not_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(zshard.CheckpointExistsError):
        CheckpointIO().save_checkpoint({"global_step": 1}, tmp_path)
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_a_damaged_checkpoint_is_removed(path):
    CheckpointIO().save_checkpoint({"w": torch.ones(2)}, path)
    (path / "zarr.json").write_text("{")
    CheckpointIO().remove_checkpoint(path)
    assert os.listdir(path.parent) == []


def test_a_run_on_an_object_store(s3, monkeypatch):
    url, options = s3
    for name, value in credentials_in(options).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("s3fs.S3FileSystem.cachable", False)
    fit(ModelCheckpoint(url, "{step}"), steps=4)
    alone(ModelCheckpoint(url, "{step}"), resume=f"{url}/step=4.ckpt", steps=8, seed=1)
    module = alone(ModelCheckpoint(url, "{step}"), resume=f"{url}/step=8.ckpt", seed=2)
    assert_equal(module.at_end, fit().at_end)
    assert locate(url).entries() == (["step=12.ckpt"], [])


def test_removing_a_link_leaves_its_checkpoint(path):
    CheckpointIO().save_checkpoint({"global_step": 1}, path)
    (link := path.with_name("last.ckpt")).symlink_to(path)
    CheckpointIO().remove_checkpoint(link)
    assert os.listdir(path.parent) == [path.name]
    assert step_in(path) == 1


@pytest.fixture
def backgrounds(monkeypatch):
    """The names of the checkpoints that are saved in the background."""
    names, save_async = [], zshard.saving.saver.saver.save_async

    def noting(request):
        names.append(Path(request.path).name)
        return save_async(request)

    monkeypatch.setattr(zshard.saving.saver.saver, "save_async", noting)
    return names


def test_a_name_that_could_be_chosen_again_is_taken_at_once(tmp_path, backgrounds):
    alone(ModelCheckpoint(tmp_path / "one", "top", monitor="score", save_top_k=2))
    assert [step_in(tmp_path / "one" / name) for name in ("top.ckpt", "top-v1.ckpt")] == [4, 8]
    best = ModelCheckpoint(tmp_path / "two", monitor="score")
    alone(best, ModelCheckpoint(tmp_path / "two"))
    assert step_in(best.best_model_path) == 4
    assert backgrounds == []


def test_callbacks_with_names_of_their_own_save_in_the_background(tmp_path, backgrounds):
    alone(ModelCheckpoint(tmp_path, "best", monitor="score"), ModelCheckpoint(tmp_path, "{step}"))
    assert backgrounds == ["step=4.ckpt", "step=8.ckpt", "step=12.ckpt"]
    assert visible(tmp_path) == ["best.ckpt", "step=12.ckpt"]


def test_other_saves_have_committed_when_they_return(tmp_path, backgrounds):
    trainer = alone(ModelCheckpoint(tmp_path, "{step}"), steps=4).trainer
    trainer.save_checkpoint(tmp_path / "final-step=4.ckpt")
    assert backgrounds == ["step=4.ckpt"]
    assert step_in(tmp_path / "final-step=4.ckpt") == 4


def test_a_requeued_job_cannot_find_a_save_in_flight(tmp_path, monkeypatch):
    trainer = alone(steps=4, default_root_dir=tmp_path).trainer
    trainer.save_checkpoint(tmp_path / "hpc_ckpt_1.ckpt")
    found, commit = [], zshard.formats.native.output.Output.commit

    def looking(*args):
        found.append(trainer._checkpoint_connector._hpc_resume_path)
        return commit(*args)

    monkeypatch.setattr(zshard.formats.native.output.Output, "commit", looking)
    trainer.save_checkpoint(tmp_path / "hpc_ckpt_2.ckpt")
    assert found == [str(tmp_path / "hpc_ckpt_1.ckpt")]
    assert step_in(tmp_path / "hpc_ckpt_2.ckpt") == 4


def test_the_best_model_is_tested(tmp_path):
    module = alone(ModelCheckpoint(tmp_path, monitor="score"))
    module.trainer.test(module, DataLoader(SAMPLES[:1]), ckpt_path="best", verbose=False)
    assert_equal(module.state_dict(), fit(steps=4).state_dict())


def test_callbacks_and_the_scaler_resume_as_from_lightnings_own_file(tmp_path):
    def run(train, folder, **options):
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)
        stopping = EarlyStopping("score", patience=9)
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)]
        module = train(stopping, every_epoch(folder), plugins=plugins, **options)
        return scaler.get_scale(), stopping.best_score, stopping.wait_count, module.at_end

    def resumed(train, folder):
        run(train, folder, steps=8)
        return run(train, folder, resume=folder / "step=8.ckpt", seed=1)

    found = resumed(alone, tmp_path / "zshard")
    assert found[:2] == (64.0, 0.0)
    assert_equal(found, resumed(fit, tmp_path / "own"))


@pytest.mark.parametrize(
    "extra", [nn.Linear(1, 1), torch.optim.SGD, {"inner": [partial(max, 1)]}], ids=type
)
def test_hyperparameters_that_are_not_data_are_left_out_with_a_warning(tmp_path, extra):
    with pytest.warns(zshard.ZshardWarning, match="hyperparameters 'extra' are not plain data"):
        alone(every_epoch(tmp_path), model=partial(Model, 7, extra=extra), steps=4)
    saved = zshard.load_sharded(tmp_path / "step=4.ckpt")
    assert saved["hyper_parameters"] == {"width": 7, "noisy": False}


@pytest.mark.parametrize(
    "value",
    [
        Enum("Phase", "WARM").WARM,
        Namespace(a=1),
        nn.Linear(1, 1),
        TwoTensor(torch.ones(1), torch.zeros(1)),
    ],
    ids=type,
)
def test_an_object_that_would_come_back_as_plain_data_is_refused(path, value):
    with pytest.raises(zshard.UnsupportedValueError, match="'callbacks/Mine/x' is a"):
        CheckpointIO().save_checkpoint({"callbacks": {"Mine": {"x": value}}}, path)
    assert not path.exists()


def save_a_subclass_inside_a_dtensor(_, path):
    local = TwoTensor(torch.ones(2), torch.zeros(2))
    value = DTensor.from_local(local, init_device_mesh("cpu", (1,)))
    with pytest.raises(zshard.UnsupportedValueError, match="'callbacks/Mine/x' is a"):
        CheckpointIO().save_checkpoint({"callbacks": {"Mine": {"x": value}}}, path)


def test_a_subclass_is_refused_inside_a_dtensor_too(path):
    run_ranks(1, save_a_subclass_inside_a_dtensor, path)
    assert not path.exists()


def test_hyperparameters_that_are_structs_come_back_as_dicts(path):
    CheckpointIO().save_checkpoint({"hyper_parameters": {"config": Namespace(a=1)}}, path)
    assert CheckpointIO().load_checkpoint(path) == {"hyper_parameters": {"config": {"a": 1}}}


def test_load_from_checkpoint_takes_a_converted_file(tmp_path):
    extra = AttributeDict(sizes=[1, (2, AttributeDict(a=3))], home=Path("data"))
    module = alone(every_epoch(tmp_path), model=partial(Model, 7, extra=extra), steps=4)
    torch.save(CheckpointIO().load_checkpoint(tmp_path / "step=4.ckpt"), tmp_path / "file.ckpt")
    rebuilt = Model.load_from_checkpoint(tmp_path / "file.ckpt", weights_only=False)
    assert rebuilt.hparams == module.hparams
    assert_equal(rebuilt.state_dict(), module.state_dict())


def test_the_plugin_goes_to_a_spawned_process_and_carries_its_weights_back(path):
    """Those are the calls that `ddp_spawn` makes."""
    plugin, weights = CheckpointIO(async_save=True), Model().state_dict()
    plugin.save_checkpoint(weights, path)
    spawned = pickle.loads(pickle.dumps(plugin))
    assert_equal(spawned.load_checkpoint(path), weights)
    spawned.remove_checkpoint(path)
    assert os.listdir(path.parent) == []
