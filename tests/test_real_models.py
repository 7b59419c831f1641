"""Models from the Hugging Face hub give identical logits however they are stored and split."""

import shutil
from itertools import pairwise

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from torch.distributed.fsdp import fully_shard

import zshard
from benchmarks.incremental import space, train, with_lora
from tests.ranks import run_ranks
from tests.support import bytes_read_by, on_linux

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def hub_folder(name):
    return snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])


def logits(model):
    tokens = torch.arange(5, 13)[None]
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as on the ranks, since the order of a sum depends on it
    with torch.no_grad():
        found = model.eval()(input_ids=tokens, **decoder).logits
    torch.set_num_threads(threads)
    return found


def pretrained(folder, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32)


def sharded(model):
    for module in (*model.model.layers, model):
        fully_shard(module)
    return model


def on_meta(folder, kind=transformers.AutoModelForCausalLM):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return kind.from_config(config, dtype=torch.float32)


def save(rank, folder, path):
    zshard.save_sharded(path, sharded(pretrained(folder)))


def load(folder, path):
    model = sharded(on_meta(folder))
    read = bytes_read_by(lambda: zshard.load_sharded(path, model))
    return logits(model), read


def load_both(rank, folder, path):
    return load(folder, path), load(folder, folder)


@on_linux
def test_three_ranks_load_their_parts_of_a_save_by_two_and_of_a_hub_folder(path):
    expected = logits(pretrained(folder := hub_folder(SMOL)))
    run_ranks(2, save, folder, path)
    for (from_save, _), (from_hub, read) in run_ranks(3, load_both, folder, path):
        assert torch.equal(from_save, expected)
        assert torch.equal(from_hub, expected)
        assert read == pytest.approx(zshard.open(folder).nbytes / 3, rel=0.02)
    assert torch.equal(logits(zshard.load_sharded(path, on_meta(folder))), expected)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (SMOL, transformers.AutoModelForCausalLM),
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
    ],
)
def test_hub_to_zshard_to_three_ways_to_export(tmp_path, name, kind):
    folder = hub_folder(name)
    zshard.reshard(folder, tmp_path / "imported")
    three = zshard.reshard(
        tmp_path / "imported", tmp_path / "three", zshard.Sharding({"x": 3}, {"*": ["x"]})
    )
    assert len(max(three.values(), key=lambda w: w.size).chunks[0]) == 3
    zshard.export(
        three.path, tmp_path / "hf", files=[f"{folder}/config.json"], max_shard_size="200MB"
    )
    assert torch.equal(logits(pretrained(tmp_path / "hf", kind)), logits(pretrained(folder, kind)))
    assert zshard.diff(folder, tmp_path / "hf").equal


def test_a_folder_with_obsolete_buffers_loads():
    folder = hub_folder("distilbert/distilgpt2")
    assert "transformer.h.0.attn.bias" in zshard.open(folder)
    model = zshard.load_sharded(folder, on_meta(folder))
    assert torch.equal(logits(model), logits(pretrained(folder)))


def test_a_folder_whose_config_wrongly_ties_its_head_loads():
    folder, kind = hub_folder("google/flan-t5-small"), transformers.AutoModelForSeq2SeqLM
    with pytest.warns(zshard.ZshardWarning, match="tied by the config"):
        model = zshard.load_sharded(folder, on_meta(folder, kind))
    assert torch.equal(logits(model), logits(pretrained(folder, kind)))


@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_ten_steps_of_lora_take_little_more_space_than_one(tmp_path, layout):
    state = with_lora(pretrained(folder := hub_folder(SMOL)))
    runs, spaces = zshard.CheckpointManager(tmp_path, incremental=True), []
    for step in range(10):
        train(state)
        report = runs.save(step, state, layout=layout)
        spaces.append(space(tmp_path))
        assert report.bytes_written <= (0.05 if step else 1) * spaces[0][0]
    for sizes in zip(*spaces, strict=True):  # of files, and of disk blocks
        assert max(b - a for a, b in pairwise(sizes)) <= 0.05 * sizes[0]
        assert sizes[-1] <= 1.2 * sizes[0]
    for step in range(9):
        shutil.rmtree(runs.path(step))
    resumed = runs.load(with_lora(pretrained(folder)))
    for each in (state, resumed):
        train(each)
    assert torch.equal(logits(resumed["model"]), logits(state["model"]))
