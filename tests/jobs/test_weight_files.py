"""Which of a folder's files are the model, whatever their stem."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import zshard

stems = pytest.mark.parametrize(
    "stem", ["model", "diffusion_pytorch_model", "adapter_model", "consolidated", "qwen2.5-7b"]
)
SINGLE = ["@.safetensors"]
SHARDS = ["@-00001-of-00002.safetensors", "@-00002-of-00002.safetensors"]
INDEXED = [*SHARDS, "@.safetensors.index.json"]
VARIANTS = [
    ["@.fp16.safetensors"],
    [f"@.fp16-0000{n}-of-00002.safetensors" for n in (1, 2)] + ["@.safetensors.index.fp16.json"],
    [f"@-0000{n}-of-00002.fp16.safetensors" for n in (1, 2)] + ["@.fp16.safetensors.index.json"],
    [f"@-0000{n}-of-00002.fp16.safetensors" for n in (1, 2)],
]


def save(folder, stem, names, value):
    """A model of two tensors that are full of `value`, in these files."""
    folder.mkdir(exist_ok=True)
    paths = [folder / name.replace("@", stem) for name in names]
    files = [path for path in paths if path.suffix != ".json"]
    places = {"a": files[0], "b": files[-1]}
    for file in files:
        tensors = {name: torch.full((1,), value) for name in places if places[name] == file}
        (torch.save if file.suffix == ".bin" else save_file)(tensors, file)
    for index in set(paths) - set(files):
        index.write_text(json.dumps({"weight_map": {k: v.name for k, v in places.items()}}))


def values(folder):
    checkpoint = zshard.open(folder)
    assert list(checkpoint.files) == []
    return {name: np.asarray(w).item() for name, w in checkpoint.items()}


@stems
@pytest.mark.parametrize("names", [SINGLE, SHARDS, INDEXED, *VARIANTS])
def test_a_model_alone_in_its_folder(path, stem, names):
    save(path, stem, names, 1)
    (path / "training_args.bin").write_bytes(b"no weights")
    assert values(path) == {"a": 1, "b": 1}


@stems
@pytest.mark.parametrize("plain", [SINGLE, SHARDS, INDEXED])
def test_a_model_comes_before_its_variants(tmp_path, stem, plain):
    for number, variant in enumerate(VARIANTS):
        save(folder := tmp_path / str(number), stem, variant, 2)
        save(folder, stem, plain, 1)
        assert values(folder) == {"a": 1, "b": 1}


def test_safetensors_come_before_a_pickle_and_that_before_a_variant(path):
    for value, name in enumerate(["@.fp16.safetensors", "@.bin", "@.safetensors"]):
        save(path, "diffusion_pytorch_model", [name], value)
        assert values(path) == {"a": value, "b": value}


@stems
def test_an_index_that_an_earlier_save_left_is_passed_over(path, stem):
    save(path, stem, INDEXED, 2)
    save(path, stem, SINGLE, 1)
    (path / SHARDS[0].replace("@", stem)).unlink()
    assert values(path) == {"a": 1, "b": 1}
    stale = {"weight_map": {"a": f"{stem}.safetensors"}}
    (path / f"{stem}.safetensors.index.json").write_text(json.dumps(stale))
    assert values(path) == {"a": 1, "b": 1}


@pytest.mark.parametrize("names", [SHARDS, INDEXED, *VARIANTS[1:]])
def test_a_missing_shard_is_named(path, names):
    save(path, "unet", names, 1)
    (path / (missing := names[1].replace("@", "unet"))).unlink()
    with pytest.raises(zshard.CorruptCheckpointError, match=f"{missing}': it is missing"):
        zshard.open(path)


@pytest.mark.parametrize(
    ("first", "second", "advice"),
    [
        (VARIANTS[0], ["@.bf16.safetensors"], "give the path of one file"),
        (SINGLE, ["other.safetensors"], "give the path of one file"),
        (["@-3.safetensors"], ["@-3.1.safetensors"], "give the path of one file"),
        (VARIANTS[1], ["@.bf16.safetensors"], "to a folder of their own"),
        (SHARDS, ["other.safetensors"], "to a folder of their own"),
        (SHARDS, ["@-00001-of-00001.safetensors"], "from different saves"),
    ],
)
def test_two_models_are_never_chosen_between(path, first, second, advice):
    save(path, "unet", first, 1)
    save(path, "unet", second, 2)
    with pytest.raises(zshard.CheckpointNotFoundError, match=advice):
        zshard.open(path)
