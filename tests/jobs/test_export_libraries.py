"""Checkpoints and exports, as transformers and PEFT themselves load them."""

import copy
import json
import os
import warnings

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import zshard
from tests.support import assert_same

TOKENS = torch.tensor([[1, 2, 3, 4]])
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TEXT = {"vocab_size": 16, "num_attention_heads": 2, "attention_bias": True, **SIZES}
ADAPTER_FILES = [
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.safetensors.index.json",
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A hub folder, with a tokenizer."""
    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT)).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "hello": 7}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = {"default": "plain", "tools": "with tools"}
    tokenizer.save_pretrained(folder)
    return folder


def pretrained(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def in_order(tensors, dtype=None):
    return {name: tensors[name].to(dtype or tensors[name].dtype) for name in sorted(tensors)}


@pytest.mark.parametrize("through", [None, "plain", "packed"])
def test_an_export_loads_with_its_tokenizer_as_the_new_dtype(base, path, tmp_path, through):
    source, names = base, {}
    if through:
        state = {"model": pretrained(base), "step": 1}
        zshard.save_sharded(source := path, state, files=zshard.open(base).files, layout=through)
        assert transformers.AutoConfig.from_pretrained(path).vocab_size == 16
        names = {"select": "model", "rename": {"model/": ""}}
    zshard.export(source, out := tmp_path / "out", dtype="bfloat16", max_shard_size="9kB", **names)
    expected = in_order(pretrained(base).state_dict(), torch.bfloat16)
    assert_same(in_order(pretrained(out).state_dict()), expected)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer("hello")["input_ids"] == [7]
    assert tokenizer.chat_template == {"default": "plain", "tools": "with tools"}


def test_each_part_of_a_multimodal_model_loads_as_the_new_dtype(path, tmp_path):
    vision = transformers.CLIPVisionConfig(num_attention_heads=2, image_size=32, **SIZES)
    text = transformers.LlamaConfig(**TEXT)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=1)
    text.dtype = vision.dtype = torch.float32
    transformers.LlavaForConditionalGeneration(config).save_pretrained(path)
    zshard.export(path, out := tmp_path / "out", dtype={"*norm*": None, "*": "float16"})
    stated = transformers.AutoConfig.from_pretrained(out)
    assert {c.dtype for c in (stated, stated.text_config, stated.vision_config)} == {torch.float16}
    model = transformers.AutoModelForImageTextToText.from_pretrained(out)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}


def test_the_variants_that_transformers_writes_are_read(base, path):
    model = pretrained(base)
    copy.deepcopy(model).half().save_pretrained(path, variant="fp16", max_shard_size="9kB")
    assert_same(
        in_order(zshard.load_sharded(path, framework="torch")),
        in_order(model.state_dict(), torch.float16),
    )


QUERY = {"target_modules": ["q_proj"]}
METHODS = {
    "LoRA": peft.LoraConfig(**QUERY),
    "DoRA": peft.LoraConfig(use_dora=True, **QUERY),
    "all biases": peft.LoraConfig(bias="all", **QUERY),
    "own biases": peft.LoraConfig(bias="lora_only", lora_bias=True, **QUERY),
    "a head": peft.LoraConfig(modules_to_save=["lm_head"], **QUERY),
    "embeddings": peft.LoraConfig(target_modules=["embed_tokens", "q_proj"]),
    "tokens": peft.LoraConfig(trainable_token_indices=[1, 2], **QUERY),
    "IA3": peft.IA3Config(feedforward_modules=[], **QUERY),
    "LoHa": peft.LoHaConfig(**QUERY),
    "LoKr": peft.LoKrConfig(**QUERY),
    "OFT": peft.OFTConfig(oft_block_size=4, **QUERY),
    "BOFT": peft.BOFTConfig(**QUERY),
    "HRA": peft.HRAConfig(**QUERY),
    "FourierFT": peft.FourierFTConfig(n_frequency=10, **QUERY),
    "layer norms": peft.LNTuningConfig(target_modules=["input_layernorm"]),
}


@pytest.fixture(autouse=True)
def only_zshards_warnings():
    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", zshard.ZshardWarning)
        yield


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += torch.randn_like(parameter) / 4
    return model.eval()


def adapted(base, config, name="default"):
    return trained(peft.get_peft_model(pretrained(base), copy.deepcopy(config), adapter_name=name))


def config_of(model, folder, name="default"):
    model.peft_config[name].save_pretrained(folder)
    return folder / "adapter_config.json"


def assert_loads_as(model, base, folder):
    loaded = peft.PeftModel.from_pretrained(pretrained(base), folder)
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    assert not torch.equal(loaded(TOKENS).logits, pretrained(base)(TOKENS).logits)


@pytest.mark.parametrize("method", METHODS)
def test_an_adapter_gets_pefts_names(base, tmp_path, method):
    model = adapted(base, METHODS[method], "mine")
    files, out = config_of(model, tmp_path, "mine"), tmp_path / "out"
    zshard.save_sharded(tmp_path / "small", {"model": zshard.Trainable(model)}, files=files)
    zshard.export(tmp_path / "small", out, max_shard_size=1)
    assert sorted(os.listdir(out)) == ADAPTER_FILES
    assert_loads_as(model, base, out)

    zshard.save_sharded(tmp_path / "whole", model)
    with pytest.warns(zshard.ZshardWarning, match="leaves out the base model"):
        zshard.export(tmp_path / "whole", out, files=files, overwrite=True)
    expected = peft.get_peft_model_state_dict(model, adapter_name="mine")
    assert_same(in_order(load_file(out / "adapter_model.safetensors")), in_order(expected))


def test_an_adapter_inside_another_module_loses_that_modules_prefix(base, path, tmp_path):
    model = adapted(base, METHODS["LoRA"])
    outer = torch.nn.ModuleDict({"model": model, "value_head": torch.nn.Linear(2, 2)})
    zshard.save_sharded(path, zshard.Trainable(outer), files=config_of(model, tmp_path))
    with pytest.raises(zshard.MismatchError, match="not all under 'model.'"):
        zshard.export(path, tmp_path / "out")
    zshard.export(path, tmp_path / "out", select="model.*")
    assert_loads_as(model, base, tmp_path / "out")


def test_an_adapter_that_was_added_in_place_and_a_layer_that_was_unfrozen(base, path, tmp_path):
    model = pretrained(base)
    model.add_adapter(copy.deepcopy(METHODS["LoRA"]))
    model.model.norm.requires_grad_()
    files = [config_of(trained(model), tmp_path), base / "config.json"]
    zshard.save_sharded(path, zshard.Trainable(model), files=files)
    zshard.export(path, out := tmp_path / "out")
    assert sorted(os.listdir(out)) == ADAPTER_FILES
    assert_loads_as(model, base, out)


def test_transformers_loads_an_adapter_onto_its_base(base, path, tmp_path):
    model = adapted(base, METHODS["LoRA"])
    files = [config_of(model, tmp_path), base / "config.json"]
    zshard.save_sharded(path, zshard.Trainable(model), files=files)
    zshard.export(path, tmp_path / "out")
    assert torch.equal(pretrained(tmp_path / "out")(TOKENS).logits, model(TOKENS).logits)


COMPUTED = [
    peft.VeraConfig(r=4, **QUERY),
    peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=4),
]


SHADOW = peft.ShadowConfig(task_type="CAUSAL_LM", **QUERY)  # its file keeps the adapter's name


@pytest.mark.parametrize("config", [METHODS["DoRA"], METHODS["embeddings"], SHADOW, *COMPUTED])
def test_pefts_own_folder_keeps_its_names(base, path, tmp_path, config):
    adapted(base, config).save_pretrained(path)
    zshard.export(path, tmp_path / "out", dtype="bfloat16")
    found, saved = (load_file(f / "adapter_model.safetensors") for f in (tmp_path / "out", path))
    assert_same(in_order(found), in_order(saved, torch.bfloat16))


@pytest.mark.parametrize("config", COMPUTED)
@pytest.mark.parametrize("name", ["default", "mine"])
def test_a_method_whose_file_is_more_than_a_renaming_is_refused(base, path, tmp_path, config, name):
    model = adapted(base, config, name)
    zshard.save_sharded(path, zshard.Trainable(model), files=config_of(model, tmp_path, name))
    with pytest.raises(zshard.UnsupportedValueError, match="call its save_pretrained"):
        zshard.export(path, tmp_path / "out")


def test_the_optimizer_and_other_adapters_must_be_left_out(base, path, tmp_path):
    model = adapted(base, METHODS["LoRA"])
    model.add_adapter("second", copy.deepcopy(METHODS["LoRA"]))
    tensors = {name: w for name, w in model.state_dict().items() if "lora_" in name}
    state = {"model": tensors, "rng": torch.get_rng_state()}
    zshard.save_sharded(path, state, files=config_of(model, tmp_path))
    with pytest.raises(zshard.MismatchError, match="from 'model', 'rng'; choose the model"):
        zshard.export(path, out := tmp_path / "out")
    with pytest.raises(zshard.MismatchError, match="adapters 'default', 'second'"):
        zshard.export(path, out, select="model")
    zshard.export(path, out, select="model/*.default.*")
    assert_loads_as(model, base, out)


def test_a_merged_model_is_no_adapter(base, path, tmp_path):
    model = adapted(base, METHODS["LoRA"])
    files = [config_of(model, tmp_path), base / "config.json"]
    zshard.save_sharded(path, merged := model.merge_and_unload(), files=files)
    with pytest.warns(zshard.ZshardWarning, match="no tensor is an adapter's"):
        zshard.export(path, out := tmp_path / "out")
    assert torch.equal(pretrained(out)(TOKENS).logits, merged(TOKENS).logits)


def test_another_librarys_adapter_config_is_an_ordinary_file(base, tmp_path):
    zshard.export(base, tmp_path / "out", files={"adapter_config.json": json.dumps({"rank": 8})})
    assert {"adapter_config.json", "model.safetensors"} < set(os.listdir(tmp_path / "out"))
