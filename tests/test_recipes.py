"""Each recipe runs as it is printed, and its result is compared with what other libraries give."""

import copy
import re
import shutil
from pathlib import Path

import boto3
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import zshard
from tests import services
from tests.fixtures.make_megatron import FOLDER as MEGATRON
from tests.formats.test_deepspeed_folders import FOLDER as DEEPSPEED
from tests.formats.test_deepspeed_folders import expected
from tests.manual import BLOCK, RECIPES, Prompt, runnable

SECTIONS = dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", RECIPES.read_text()))
VOCABULARY = 50
BATCHES = list(torch.randint(VOCABULARY, (14, 2, 6), generator=torch.Generator().manual_seed(0)))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def follow(title, **names):
    """Run a recipe at a new prompt, and give the names that it leaves."""
    prompt = Prompt(names)
    for block in runnable(SECTIONS[title]):
        prompt.run(*block)
    return prompt.locals


def assert_equal(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def pretrained(folder):
    model, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    return model


def llama(dtype=torch.float32, **options):
    """Save a tiny model as `llama`, with no two weights alike."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 6}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes | heads | options)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained("llama")
    Path("llama/tokenizer.json").write_text("{}")
    return pretrained("llama")


def train(model, optimizer, batches):
    for batch in batches:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def contents(model, optimizer):
    moments = {name: optimizer.state.get(p, {}) for name, p in model.named_parameters()}
    return copy.deepcopy({"weights": model.state_dict(), "moments": moments})


def llama_run(**options):
    """Save steps 10 and 20 in `llama-run`, and give what each held."""
    optimizer, saved = torch.optim.AdamW((model := llama(**options)).parameters()), {}
    for step in (10, 20):
        train(model, optimizer, BATCHES[:2])
        zshard.save_sharded(f"llama-run/{step}", {"model": model, "optim": optimizer, "step": step})
        saved[step] = contents(model, optimizer)
    return saved


def loaded(names):
    return contents(names["state"]["model"], names["state"]["optim"])


def test_every_recipe_is_followed_here():
    followed = re.findall(r'(?:follow\(|SECTIONS\[)"(.*?)"', Path(__file__).read_text())
    assert set(followed) == SECTIONS.keys()
    assert not any(template for _, template, _ in BLOCK.findall(RECIPES.read_text()))


def test_a_fine_tune_that_resumes_ends_as_one_that_never_stopped():
    base = llama()
    torch.manual_seed(1)
    follow("Fine-tune a model", batches=BATCHES[:11])
    names = follow("Fine-tune a model", batches=BATCHES)  # its adapter starts from other values
    assert names["runs"].steps() == [11, 14]
    assert all("lora_" in name for name in zshard.open("lora-run/14"))

    torch.manual_seed(1)
    wanted = peft.get_peft_model(base, names["lora"])
    train(wanted, torch.optim.AdamW(wanted.parameters(), lr=1e-3), BATCHES)
    found = peft.PeftModel.from_pretrained(pretrained("llama"), "adapter")
    assert_equal(found.state_dict(), wanted.state_dict())


def adapter(base, **options):
    """Save an adapter whose two matrices are both random."""
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False}
    model = peft.get_peft_model(base, peft.LoraConfig(**settings | options))
    model.save_pretrained("adapter")
    return model


def test_a_merged_lora_is_what_peft_merges():
    wanted = adapter(llama(intermediate_size=1100)).merge_and_unload()  # two blocks of rows
    follow("Merge a LoRA")
    torch.testing.assert_close(pretrained("llama-merged").state_dict(), wanted.state_dict())
    assert {each.dtype for each in load_weights("llama-merged").values()} == {torch.float32}
    assert Path("llama-merged/tokenizer.json").exists()


def test_a_lora_is_merged_with_an_fp8_weights_values_and_not_its_codes():
    name, model = "model.layers.0.mlp.up_proj.weight", llama(torch.bfloat16)
    weights = load_weights("llama")
    weights[name] = (weights[name] * 4).to(torch.float8_e4m3fn)
    save_file({**weights, f"{name}_scale": torch.tensor(0.25)}, "llama/model.safetensors")
    model.load_state_dict({name: weights[name].bfloat16() / 4}, strict=False)
    wanted = adapter(model).merge_and_unload()
    follow("Merge a LoRA")
    torch.testing.assert_close(load_weights("llama-merged"), dict(wanted.state_dict()))


@pytest.mark.parametrize(
    "variant",
    [
        {"use_dora": True},
        {"use_rslora": True},
        {"modules_to_save": ["norm"]},
        {"init_lora_weights": "olora"},
        {"alora_invocation_tokens": [1], "task_type": "CAUSAL_LM"},
    ],
    ids=str,
)
def test_an_adapter_that_needs_another_formula_is_not_merged(variant):
    adapter(llama(), **variant)
    with pytest.raises(AssertionError):
        follow("Merge a LoRA")
    assert not Path("llama-merged").exists()


@pytest.mark.parametrize("tied", [False, True])
def test_a_grown_vocabulary_keeps_what_was_trained(tied):
    wanted = llama_run(tie_word_embeddings=tied)[20]
    names = follow("Grow a vocabulary")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old = wanted["weights"][name]
        wanted["weights"][name] = torch.cat([old, old.mean(0).expand(8, -1)])
        if moments := wanted["moments"].get(name):
            for field in ("exp_avg", "exp_avg_sq"):
                moments[field] = torch.cat([moments[field], torch.zeros(8, 16)])
    assert_equal(loaded(names), wanted)
    assert names["state"]["step"] == 20
    train(names["model"], names["state"]["optim"], [BATCHES[0] + 8])


def load_weights(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def test_a_deepspeed_run_converts_to_what_deepspeed_consolidates():
    shutil.copytree(DEEPSPEED / (run := "zero3-bf16"), "deepspeed-run")
    Path("config.json").write_text("{}")
    follow("Convert from DeepSpeed")
    found = load_weights("weights")  # zero_to_fp32.py also casts integer buffers
    torch.testing.assert_close(
        found, expected(run, "zero_to_fp32"), rtol=0, atol=0, check_dtype=False
    )
    assert_equal({name: found[name] for name in expected(run, "master")}, expected(run, "master"))
    assert Path("weights/config.json").exists()
    states = zshard.load_sharded("converted", select="optim")["optim"]["state"]
    assert_equal({name: each["exp_avg"] for name, each in states.items()}, expected(run, "exp_avg"))


def megatron_layer(layer, groups):
    attention, mlp = layer.self_attn, layer.mlp
    q, k, v = (getattr(attention, f"{each}_proj").weight.chunk(groups) for each in "qkv")
    return {
        "self_attention.linear_qkv.layer_norm_weight": layer.input_layernorm.weight,
        "self_attention.linear_qkv.weight": torch.cat(sum(zip(q, k, v, strict=True), ())),
        "self_attention.linear_proj.weight": attention.o_proj.weight,
        "mlp.linear_fc1.layer_norm_weight": layer.post_attention_layernorm.weight,
        "mlp.linear_fc1.weight": torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]),
        "mlp.linear_fc2.weight": mlp.down_proj.weight,
    }


@torch.no_grad()
def save_as_megatron(model):
    """A folder that Megatron wrote, with this model's tensors in place of its own."""
    layers = [megatron_layer(each, model.config.num_key_value_heads) for each in model.model.layers]
    state = {f"decoder.layers.{n}": torch.stack([each[n] for each in layers]) for n in layers[0]}
    state["decoder.final_layernorm.weight"] = model.model.norm.weight
    padding = torch.ones(128 - VOCABULARY, 16, dtype=model.dtype)
    embedding = model.model.embed_tokens.weight
    state["embedding.word_embeddings.weight"] = torch.cat([embedding, padding])
    if model.lm_head.weight is not embedding:
        state["output_layer.weight"] = torch.cat([model.lm_head.weight, padding])
    shutil.copytree(MEGATRON / "0.16", "megatron-run", ignore=shutil.ignore_patterns("*.distcp"))
    dcp.save(state, checkpoint_id="megatron-run/iter_0000020", no_dist=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing checkpoint")
@pytest.mark.parametrize("tied", [False, True])
def test_a_megatron_run_converts_to_the_model_that_it_holds(tied):
    save_as_megatron(wanted := llama(torch.bfloat16, tie_word_embeddings=tied))
    llama(torch.bfloat16, tie_word_embeddings=tied)  # other weights, which must not come along
    follow("Convert from Megatron")
    assert_equal(pretrained("from-megatron").state_dict(), wanted.state_dict())
    assert Path("from-megatron/tokenizer.json").exists()


def test_a_damaged_run_falls_back_and_is_salvaged():
    saved, weight, moment = llama_run(), "model.norm.weight", "lm_head.weight"
    Path(f"llama-run/20/model/{weight}/c.0").unlink()
    chunk = Path(f"llama-run/20/optim/state/{moment}/exp_avg/c.0.0")
    chunk.write_bytes(bytes([chunk.read_bytes()[0] ^ 1]) + chunk.read_bytes()[1:])
    verify, fall_back, salvage, load = runnable(SECTIONS["Recover from damage"])

    (prompt := Prompt()).run(*verify)
    assert all(name in Path("shell.log").read_text() for name in (weight, moment))
    with pytest.warns(zshard.ZshardWarning, match="20"):
        prompt.run(*fall_back)
    assert_equal(loaded(prompt.locals), saved[10])

    prompt.run(*salvage)
    with pytest.warns(zshard.ZshardWarning) as warned:
        prompt.run(*load)
    assert all(name in "".join(str(each.message) for each in warned) for name in (weight, moment))
    saved[20]["weights"][weight] = saved[10]["weights"][weight]
    saved[20]["moments"][moment] = {}
    assert_equal(loaded(prompt.locals), saved[20])
    assert prompt.locals["state"]["step"] == 20


def test_a_run_moves_to_s3_and_goes_on_there(s3_port, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{s3_port}")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", services.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", services.SECRET)
    saved = llama_run()
    names = follow("Move a run to S3")
    assert_equal(loaded(names), saved[20])

    bucket = boto3.Session().resource("s3").Bucket(services.BUCKET)
    files = [file for file in Path("llama-run").rglob("*") if file.is_file()]
    objects = {each.key: each for each in bucket.objects.filter(Prefix="llama-run/")}
    assert all(objects.pop(str(file)).get()["Body"].read() == file.read_bytes() for file in files)
    assert "llama-run/30/zarr.json" in objects and len(objects) <= 5
    assert_equal(dict(names["runs"].load(select="model")["model"]), saved[20]["weights"])
