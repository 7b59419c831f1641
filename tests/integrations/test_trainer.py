"""transformers' Trainer, with zshard's checkpoints."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from tokenizers import Tokenizer, models
from torch.distributed.fsdp import FSDPModule
from transformers.integrations.integration_utils import WandbCallback

import zshard
from tests.faults import as_gcsfuse
from tests.integrations.training import (
    HeldCommit,
    assert_close,
    assert_equal,
    regroup,
    visible,
    weights_and_moments,
)
from tests.ranks import run_ranks
from zshard.integrations.transformers import Trainer
from zshard.integrations.transformers._callbacks import folder_users

pytestmark = pytest.mark.xdist_group("trainer")

TOKENS = torch.randint(32, (16, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]
BATCH = 4  # of all ranks, so an epoch has four steps
SIZES = {
    "vocab_size": 32,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def llama(seed, dropout=0.0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True, attention_dropout=dropout)
    return transformers.LlamaForCausalLM(config)


def mixtral(seed):
    torch.manual_seed(seed)
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, num_local_experts=2))


def lora(seed, dropout=0.0, base=None):
    model = llama(0) if base is None else base
    torch.manual_seed(seed)
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj"], modules_to_save=["norm"], lora_dropout=dropout
    )
    return peft.get_peft_model(model, config)


class Watch(transformers.TrainerCallback):
    def __init__(self, before_step=None):
        self.before_step, self.draws = before_step, []

    def on_train_begin(self, args, state, control, model, optimizer, **_):
        self.first_step, self.at_start = state.global_step, weights_and_moments(model, optimizer)
        rank = args.process_index  # Trainer gives all ranks one seed, which would hide a mix-up
        for generator in (torch.manual_seed, random.seed, np.random.seed):
            generator(args.seed + rank + state.global_step)

    def on_step_begin(self, args, state, control, **_):
        self.draws.append((random.random(), np.random.rand()))
        if self.before_step:
            self.before_step(state.global_step + 1)

    def on_step_end(self, args, state, control, model, optimizer, **_):
        self.at_end = weights_and_moments(model, optimizer)


def make_trainer(folder, model, *callbacks, ours=True, async_save=True, parts=None, **arguments):
    defaults = {
        "per_device_train_batch_size": BATCH // int(os.environ.get("WORLD_SIZE", 1)),
        "max_steps": 9,
        "save_steps": 2,
        "learning_rate": 0.01,
        "warmup_steps": 3,
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
        "logging_strategy": "no",
    }
    args = transformers.TrainingArguments(str(folder), **defaults | arguments)
    if args.fsdp:  # accelerate applies FSDP only where it believes that it has GPUs
        PartialState().distributed_type = DistributedType.MULTI_GPU
    kind = partial(Trainer, async_save=async_save) if ours else transformers.Trainer
    data = {"train_dataset": DATA, "eval_dataset": DATA[:2]}
    return kind(model, args, callbacks=list(callbacks), **data, **parts or {})


def train(folder, model, *callbacks, resume=None, before_step=None, **options):
    watch = Watch(before_step)
    watch.trainer = make_trainer(folder, model, watch, *callbacks, **options)
    watch.trainer.train(resume)
    return watch


@pytest.fixture(autouse=True)
def fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def sharded(seed, folder):
    config = transformers.distributed.DistributedConfig(fsdp_size=2)
    return transformers.LlamaForCausalLM.from_pretrained(
        folder / f"base-{seed}", distributed_config=config
    )


def _on_two_ranks(rank, folder):
    regroup(rank, 2, folder)
    found = {}

    def resumed(name, model, at, ours=True, **options):
        whole = train(folder / name, model(0), ours=ours, **options)
        torch.distributed.barrier()
        resume = str(folder / name / f"checkpoint-{at}")
        again = train(folder / name / "again", model(1), resume=resume, **options)
        found[name] = (again.at_end, again.draws), (whole.at_end, whole.draws[at:])
        return again.trainer

    resumed("full", partial(llama, dropout=0.3), 6)
    resumed("full, between epochs", partial(llama, dropout=0.3), 4, async_save=False)
    resumed("LoRA", partial(lora, dropout=0.3), 6)
    resumed("sharded", partial(sharded, folder=folder), 6).save_model(folder / "sharded model")
    resumed("full, from its own", partial(llama, dropout=0.3), 6, ours=False)
    resumed("LoRA, from its own", partial(lora, dropout=0.3), 6, ours=False)
    for name, model in (("llama", llama), ("lora", lora)):
        found[name] = train(folder / name, model(0)).at_end

    with HeldCommit("checkpoint-4", fails=True) as held, pytest.raises(zshard.ZshardError) as error:
        train(
            folder / "fails",
            llama(0),
            before_step=lambda n: n == 5 and held.release(),
            save_total_limit=1,
        )
    found["error"] = str(error.value)
    with pytest.raises(zshard.UnsupportedValueError, match="enable_jit_checkpoint"):
        make_trainer(folder, llama(0), enable_jit_checkpoint=True)

    # These come last, since accelerate keeps its FSDP settings for the process.
    fsdp = {"fsdp": True, "eval_strategy": "steps", "eval_steps": 2}
    fsdp["fsdp_config"] = {
        "version": 2,
        "state_dict_type": "SHARDED_STATE_DICT",
        "cpu_ram_efficient_loading": False,
    }
    trainer = resumed("FSDP2", partial(llama, dropout=0.3), 6, **fsdp)
    assert isinstance(trainer.model, FSDPModule)
    trainer.save_model(folder / "FSDP2 model")
    resumed("FSDP2 LoRA", partial(lora, dropout=0.3), 6, **fsdp)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer")


@pytest.fixture(scope="module")
def ranks(folder):
    for seed in (0, 1):
        llama(seed).save_pretrained(folder / f"base-{seed}")
    return run_ranks(2, _on_two_ranks, folder)


@pytest.mark.parametrize(
    "run",
    [
        "full",
        "full, between epochs",
        "LoRA",
        "sharded",
        "FSDP2",
        "FSDP2 LoRA",
        "full, from its own",
        "LoRA, from its own",
    ],
)
def test_a_resumed_run_ends_with_the_same_bits(ranks, folder, run):
    for found in ranks:
        assert_equal(*found[run])
    assert (folder / run / "checkpoint-6/zarr.json").exists() == ("its own" not in run)


@pytest.mark.parametrize(("saved", "model"), [("llama", llama), ("lora", lora), ("sharded", llama)])
def test_two_ranks_resume_on_one(ranks, folder, tmp_path, saved, model):
    with pytest.warns(zshard.ZshardWarning, match="random_states"):
        watch = train(tmp_path, model(1), resume=str(folder / saved / "checkpoint-6"))
    stored = zshard.load_sharded(folder / saved / "checkpoint-6", select=["model", "optimizer"])
    moments = {f"{n}:exp_avg": each["exp_avg"] for n, each in stored["optimizer"]["state"].items()}
    expected = dict(stored["model"]) | moments
    assert_equal({name: watch.at_start[name] for name in expected}, expected)
    assert_close(watch.at_end, ranks[0][model.__name__])


def test_every_rank_raises_a_failed_save_and_the_last_step_stays(ranks, folder):
    assert all("the disk is full" in found["error"] for found in ranks)
    assert os.listdir(folder / "fails") == ["checkpoint-2"]


@pytest.mark.parametrize("run", ["sharded", "FSDP2"])
def test_a_sharded_model_is_saved_for_from_pretrained(ranks, folder, run):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / f"{run} model").state_dict()
    (trained, _), _ = ranks[0][run]
    assert_equal(loaded, {name: trained[name] for name in loaded})


def test_a_step_is_deleted_only_after_the_next_has_committed(tmp_path):
    seen = []
    with HeldCommit("checkpoint-4") as held:

        def look(step):
            if step == 5:
                seen.extend(held.look(tmp_path))

        train(tmp_path, llama(0), before_step=look, save_total_limit=1)
    assert seen == ["checkpoint-2"]
    assert os.listdir(tmp_path) == ["checkpoint-9"]


def test_an_error_in_training_waits_for_the_save_in_flight(tmp_path):
    def crash(step):
        if step == 3:
            held.release()
            raise ZeroDivisionError

    with (
        HeldCommit("checkpoint-2", fails=True) as held,
        pytest.raises(zshard.StorageError) as error,
    ):
        train(tmp_path, llama(0), before_step=crash)
    assert isinstance(error.value.__context__, ZeroDivisionError)


def test_half_written_steps_are_neither_loaded_nor_counted(tmp_path):
    whole = train(tmp_path, llama(0), ours=False)
    shutil.rmtree(tmp_path / "checkpoint-9")
    (tmp_path / "checkpoint-8/checkpoint-is-incomplete.txt").touch()
    (tmp_path / "checkpoint-6/trainer_state.json").unlink()
    (tmp_path / "checkpoint-20").mkdir()
    again = train(tmp_path, llama(1), resume=True, save_total_limit=2)
    assert again.first_step == 4
    assert_equal(again.at_end, whole.at_end)
    assert set(visible(tmp_path)) - {"checkpoint-20"} == {"checkpoint-8", "checkpoint-9"}


def test_resuming_from_nothing_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="No valid checkpoint"):
        train(tmp_path, llama(0), resume=True)
    (tmp_path / "checkpoint-2").mkdir()
    with pytest.raises(zshard.CheckpointNotFoundError, match="written to its end"):
        train(tmp_path, llama(0), resume=True)


def test_a_new_run_displaces_an_abandoned_runs_later_steps(tmp_path):
    train(tmp_path, llama(0), ours=False, save_total_limit=2)
    for age, name in enumerate(["checkpoint-9", "checkpoint-8"]):
        os.utime(tmp_path / name, (1000 - age, 1000 - age))
    train(tmp_path, llama(1), max_steps=4, save_total_limit=2)
    assert visible(tmp_path) == ["checkpoint-2", "checkpoint-4"]


@pytest.mark.parametrize("model", [llama, lora])
def test_the_best_model_is_kept_and_loaded_and_the_last_step_stays(tmp_path, model):
    def run(folder, seed, **options):
        def score(_):
            return {"distance": abs(trainer.state.global_step - 4)}

        stopping = transformers.EarlyStoppingCallback(2)
        trainer = make_trainer(
            folder,
            model(seed),
            stopping,
            watch := Watch(),
            parts={"compute_metrics": score},
            max_steps=20,
            eval_strategy="steps",
            eval_steps=2,
            metric_for_best_model="distance",
            greater_is_better=False,
            load_best_model_at_end=True,
            restore_callback_states_from_checkpoint=True,
            **options,
        )
        return trainer, watch

    trainer, watch = run(tmp_path, 0, save_total_limit=1)
    best = {}

    def crash(step):
        if step == 5:
            best.update(watch.at_end)
        if step == 7:
            raise ZeroDivisionError

    watch.before_step = crash
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    trainer, _ = run(tmp_path, 1, save_total_limit=1)
    trainer.train(True)
    assert visible(tmp_path) == ["checkpoint-4", "checkpoint-8"]  # the patience went on from 1
    weights = trainer.model.state_dict()
    assert_equal(weights, {name: best[name] for name in weights})
    assert trainer.args.save_total_limit == 1


def test_the_scaler_resumes(tmp_path):
    def scale_after(**options):
        trainer = make_trainer(tmp_path, llama(0))
        scaler = trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=3)
        trainer.train(**options)
        return scaler.get_scale()

    assert scale_after() == 32
    assert scale_after(resume_from_checkpoint=str(tmp_path / "checkpoint-4")) == 32


def test_a_checkpoint_of_only_the_model_resumes_with_a_warning(tmp_path):
    first = train(tmp_path, llama(0), max_steps=2, save_only_model=True)
    assert list(zshard.open(tmp_path / "checkpoint-2").tree) == ["model"]
    with pytest.warns(zshard.ZshardWarning, match="start afresh"):
        again = train(tmp_path, llama(1), max_steps=3, resume=True)
    assert_equal(again.at_start["lm_head.weight"], first.at_end["lm_head.weight"])


@pytest.mark.parametrize("ours", [True, False])
def test_experts_resume_though_their_files_name_them_otherwise(tmp_path, ours):
    whole = train(tmp_path, mixtral(0), ours=ours, max_steps=4)
    again = train(tmp_path, mixtral(1), resume=str(tmp_path / "checkpoint-2"), max_steps=4)
    assert_equal(again.at_end, whole.at_end)


def test_transformers_own_checkpoint_of_a_compiled_model_resumes(tmp_path):
    def run(seed, **options):
        model = torch.compile(mixtral(seed), backend="eager")
        return train(tmp_path, model, max_steps=3, remove_unused_columns=False, **options).at_end

    with torch.compiler.set_stance("force_eager"):
        whole = run(0, ours=False)
        assert_equal(run(1, resume=str(tmp_path / "checkpoint-2")), whole)


@pytest.mark.parametrize("resized", [False, True])
def test_an_adapters_checkpoint_leaves_out_only_what_the_base_model_has(tmp_path, resized):
    def model(seed):
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(seed)
        if resized:
            base.resize_token_embeddings(40, mean_resizing=False)
        adapted = lora(seed, base=base)
        adapted.get_submodule("model.model.layers.0.self_attn.q_proj.lora_A").requires_grad_(False)
        return adapted

    llama(0).save_pretrained(tmp_path / "base")
    whole = train(tmp_path, model(0), max_steps=4)
    stored = zshard.open(tmp_path / "checkpoint-2")
    others = {n.split(".")[-2] for n in stored if n.startswith("model/") and "default" not in n}
    assert others == ({"embed_tokens", "lm_head"} if resized else set())
    assert json.loads(stored.files["adapter_config.json"])["r"] == 2
    again = train(tmp_path, model(1), resume=str(tmp_path / "checkpoint-2"), max_steps=4)
    assert_equal(again.at_end, whole.at_end)


def test_a_frozen_weights_scales_are_left_out_with_it(tmp_path):
    def model(seed):
        def add_scales(_, state, prefix, __):  # as bitsandbytes does
            state[f"{prefix}weight.absmax"] = torch.ones(1)

        base = llama(0)
        base.model.layers[0].mlp.up_proj.register_state_dict_post_hook(add_scales)
        return lora(seed, base=base)

    first = train(tmp_path, model(0), max_steps=1)
    assert [name for name in zshard.open(tmp_path / "checkpoint-1") if "up_proj" in name] == []
    again = train(tmp_path, model(1), resume=True, max_steps=2, save_strategy="no")
    assert_equal(again.at_start | {"lr": 0}, first.at_end | {"lr": 0})


def test_a_checkpoint_has_its_side_files_and_the_final_model_loads(tmp_path):
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    parts = {"processing_class": tokenizer, "data_collator": transformers.default_data_collator}
    trainer = train(tmp_path, llama(0), max_steps=2, parts=parts).trainer
    trainer.save_model()
    own = train(tmp_path / "own", llama(0), ours=False, max_steps=2, parts=parts)
    theirs = set(os.listdir(tmp_path / "own/checkpoint-2"))
    tensors = {"model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth"}
    assert set(zshard.open(tmp_path / "checkpoint-2").files) == theirs - tensors
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_equal(loaded.state_dict(), own.trainer.model.state_dict())
    for folder in (tmp_path, tmp_path / "checkpoint-2"):
        assert transformers.AutoTokenizer.from_pretrained(folder).encode("b") == [1]


def test_the_final_adapter_loads(tmp_path):
    trainer = train(tmp_path, lora(0), max_steps=2).trainer
    trainer.save_model()
    loaded = peft.PeftModel.from_pretrained(llama(0), tmp_path)
    assert_equal(loaded.state_dict(), trainer.model.state_dict())


def test_a_callback_finds_the_folder_and_may_add_to_it(tmp_path):
    class Notes(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            folder = tmp_path / f"checkpoint-{state.global_step}"
            (folder / "notes.txt").write_text(str(zshard.open(folder).verify().ok))

    for _ in range(2):  # the second run replaces the first one's steps
        with pytest.warns(zshard.ZshardWarning, match="not async, since 'Notes'"):
            train(tmp_path, llama(0), Notes(), max_steps=6, save_total_limit=2)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-4", "checkpoint-6"]
    assert (tmp_path / "checkpoint-4/notes.txt").read_text() == "True"


@pytest.mark.parametrize(("upload", "users"), [("false", []), ("checkpoint", ["WandbCallback"])])
def test_a_logger_holds_a_save_up_only_if_it_uploads_it(monkeypatch, upload, users):
    monkeypatch.setenv("WANDB_LOG_MODEL", upload)
    assert folder_users([object.__new__(WandbCallback), Watch()]) == users


def signalled(folder, model, at, resume=None, **options):
    """The signal comes in the middle of a step, whose dropout has already drawn its numbers."""

    def request(step):
        if step == at:
            [jit] = [c for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager")]
            jit.jit_manager.is_checkpoint_requested = True

    handler = signal.getsignal(signal.SIGTERM)
    try:
        trainer = make_trainer(folder, model, Watch(request), enable_jit_checkpoint=True, **options)
        trainer.train(resume)
    finally:
        signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize("mount", [None, as_gcsfuse])
@pytest.mark.parametrize(("strategy", "dropout"), [("no", 0.0), ("steps", 0.3)])
def test_a_signals_checkpoint_resumes(tmp_path, monkeypatch, mount, strategy, dropout):
    if mount:
        mount(monkeypatch.setattr)
    model, options = partial(llama, dropout=dropout), {"max_steps": 4, "save_strategy": "no"}
    signalled(tmp_path, model(0), at=3, max_steps=4, save_strategy=strategy)
    again = train(tmp_path, model(1), resume=True, **options)
    assert again.first_step == 2
    assert_equal(again.at_end, train(tmp_path, model(0), **options).at_end)


def test_a_signals_failed_save_leaves_the_step_that_was_resumed(tmp_path):
    train(tmp_path, llama(0), ours=False, max_steps=2)
    with HeldCommit("", fails=True) as held, pytest.raises(zshard.StorageError, match="full"):
        held.release()
        signalled(tmp_path, llama(1), at=3, resume=True)
    assert train(tmp_path, llama(1), resume=True, max_steps=3).first_step == 2


def test_a_save_that_was_killed_on_a_mounted_bucket_is_passed_over(tmp_path, monkeypatch):
    def kill(step):
        if step == 5:
            held.look(tmp_path, lambda _: shutil.copytree(tmp_path / "run", tmp_path / "killed"))

    as_gcsfuse(monkeypatch.setattr)
    with HeldCommit("checkpoint-4") as held:
        train(tmp_path / "run", llama(0), before_step=kill, max_steps=5, save_total_limit=1)
    assert (tmp_path / "killed/checkpoint-4/trainer_state.json").exists()
    again = train(tmp_path / "killed", llama(1), resume=True, max_steps=3, save_strategy="no")
    assert again.first_step == 2


def test_it_goes_ahead_of_another_subclass(tmp_path):
    class Both(Trainer, transformers.Seq2SeqTrainer):
        pass

    options = {"max_steps": 1, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    args = transformers.Seq2SeqTrainingArguments(tmp_path, **options)
    Both(llama(0), args, train_dataset=DATA, async_save=True).train()
    assert "optimizer" in zshard.open(tmp_path / "checkpoint-1").tree


@pytest.mark.parametrize("option", ["save_on_each_node", "push_to_hub"])
def test_options_that_cannot_work_are_refused(tmp_path, monkeypatch, option):
    monkeypatch.setattr(Trainer, "init_hf_repo", lambda *_: None)
    with pytest.raises(zshard.UnsupportedValueError, match="save_on_each_node|hub_strategy"):
        make_trainer(tmp_path, llama(0), **{option: True})


def test_no_framework_is_imported_unless_it_is_asked_for():
    names = {"lightning", "torch", "torchtitan", "transformers"}
    script = f"import sys, zshard.integrations; assert not {names} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)
