"""What an export holds beside its tensors, and what it keeps of the folder that it replaces."""

import errno
import json
import os

import ml_dtypes
import numpy as np
import pytest

import zshard
from tests import faults
from tests.saving.test_files import write
from tests.support import files_in
from zshard.storage import posix

STATE = {"w": np.arange(64, dtype="float32"), "norm": np.ones(4, "float32"), "ids": np.arange(500)}
INDEX = "model.safetensors.index.json"
WANTED = {
    "config.json": b'{"model_type": "x",  "dtype": "float32"}',
    "tokenizer.model": b"pieces",
    "modeling_x.py": b"code",
    "chat_template.jinja": b"chat",
    "additional_chat_templates/tools.jinja": b"tools",
    "modules.json": b"[]",
    "2_Dense/model.safetensors": b"a module's own",
}
STALE = dict.fromkeys(
    [
        "pytorch_model-00001-of-00002.bin",
        "pytorch_model.bin.index.json",
        "model.fp16.safetensors",
        "model.safetensors.index.fp16.json",
        "model.onnx_data",
        "optimizer.pt",
        "rng_state_3.pth",
        "training_args.bin",
        "trainer_state.json",
        "checkpoint-5/config.json",
        "runs/a/events.out.tfevents.1",
        "onnx/model.onnx",
        ".cache/download.json",
    ],
    b"stale",
)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def hub(tmp_path):
    zshard.save_sharded(tmp_path / "bare", STATE)
    zshard.export(tmp_path / "bare", tmp_path / "hub")
    (tmp_path / "hub" / INDEX).unlink()
    (tmp_path / "hub/broken link").symlink_to("nowhere")
    return write(tmp_path / "hub", WANTED | STALE)


def beside(folder, stem="model"):
    own = (f"{stem}.safetensors", f"{stem}.safetensors.index.json")
    return {name: data for name, data in files_in(folder).items() if name not in own}


def test_the_sources_files_come_along_but_not_old_weights_or_training_state(hub, path, out):
    zshard.save_sharded(path, STATE, files=WANTED | {"rng_0.pth": b"", "trainer_state.json": b""})
    for source in (hub, path, zshard.open(path), zshard.reshard(hub, f"{path}2")):
        zshard.export(source, out, overwrite=True)
        assert beside(out) == WANTED
    assert dict(zshard.open(out).files) == WANTED


def test_other_tensors_that_the_model_may_need_are_not_left_out_in_silence(hub, path, out):
    write(hub, extra := {"spk_dict.pt": b"voices"})
    with pytest.warns(zshard.ZshardWarning, match="leaves out the source's 'spk_dict.pt', which"):
        zshard.reshard(hub, f"{path}2")
    zshard.save_sharded(path, STATE, files=WANTED | extra)
    for source in (hub, path):
        with pytest.warns(zshard.ZshardWarning, match="leaves out the source's 'spk_dict.pt';"):
            zshard.export(source, out, overwrite=True)
        zshard.export(source, out, files={"spk_dict.pt": None}, overwrite=True)
        zshard.export(source, out, files="spk_dict.pt", overwrite=True)
        assert beside(out) == WANTED | extra


@pytest.mark.parametrize("text", ["out/confg.json", "s3://bucket/config.json"])
def test_a_path_that_is_given_as_text_is_not_stored_as_the_file(hub, out, text):
    with pytest.raises(zshard.UnsupportedValueError, match="looks like a path"):
        zshard.export(hub, out, files={"config.json": text})


def test_folders_and_globs_are_filtered_alike_and_a_named_file_is_not(tmp_path, hub, out):
    (hub / "broken link").unlink()
    for files, expected in [
        (hub, WANTED),
        (f"{hub}/*.json", {name: WANTED[name] for name in ("config.json", "modules.json")}),
        ([hub / "optimizer.pt"], {"optimizer.pt": b"stale"}),
    ]:
        zshard.export(tmp_path / "bare", out, files=files, overwrite=True)
        assert beside(out) == expected


def test_given_files_replace_or_leave_out_the_sources(hub, out):
    zshard.export(hub, out, files={"config.json": "{}", "modeling_x.py": None, "new": b"n"})
    expected = WANTED | {"config.json": b"{}", "new": b"n"}
    assert beside(out) == {name: expected[name] for name in expected if name != "modeling_x.py"}


def test_a_folder_that_holds_the_export_does_not_copy_it_into_itself(tmp_path, hub):
    folder = write(tmp_path / "work", {"config.json": b"{}"})
    for _ in range(2):
        zshard.export(tmp_path / "bare", folder / "out", files=folder, overwrite=True)
    assert beside(folder / "out") == {"config.json": b"{}"}


def test_files_travel_between_stores(place, hub):
    options = {"storage_options": place.options}
    zshard.reshard(hub, (place / "a").url, **options)
    (place / "more").put("vocab.txt", b"words")
    zshard.export((place / "a").url, (place / "b").url, files=(place / "more").url, **options)
    assert dict((place / "b").open().files) == WANTED | {"vocab.txt": b"words"}


@pytest.mark.parametrize("name", ["model.safetensors", "model-00001-of-00002.safetensors"])
def test_a_given_file_cannot_pass_for_the_weights(hub, out, name):
    with pytest.raises(zshard.MismatchError, match="would put a second"):
        zshard.export(hub, out, files={name: b""})


def config_after(path, config, dtype, encoding="utf-8"):
    zshard.save_sharded(path, STATE, files={"config.json": json.dumps(config).encode(encoding)})
    zshard.export(path, f"{path}2", dtype=dtype)
    return json.loads(zshard.open(f"{path}2").files["config.json"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_config_states_the_new_dtype_at_every_level(path, encoding):
    def config(dtype):
        return {
            "model_type": "é",
            "torch_dtype": dtype,
            "text_config": {"dtype": dtype, "limit": float("inf")},
            "towers": [{"torch_dtype": dtype}, {"dtype": None}, {"dtype": "int8"}],
            "quantization_config": {"dtype": "float32"},
            "mamba_ssm_dtype": "float32",
        }

    assert config_after(path, config("float32"), "bfloat16", encoding) == config("bfloat16")


@pytest.mark.parametrize(
    ("before", "dtype", "after"),
    [
        ({"dtype": "float32"}, {"norm": None, "*": "float16"}, {"dtype": "float16"}),
        ({"dtype": "float32"}, {"norm": "float16"}, {"dtype": "float32"}),
        ({"dtype": "float32"}, "float8_e4m3fn", {"dtype": "float32"}),
        ({"dtype": "bfloat16"}, None, {"dtype": "bfloat16"}),
        ({"dtype": "bfloat16"}, "float32", {"dtype": "float32"}),
        ({"torch_dtype": None}, "float16", {"torch_dtype": "float16"}),
        ({}, "float16", {"dtype": "float16"}),
    ],
)
def test_it_is_the_dtype_of_most_weights(path, before, dtype, after):
    assert config_after(path, {"model_type": "x"} | before, dtype) == {"model_type": "x"} | after


def test_a_cast_by_an_earlier_reshard_changes_the_config_too(hub, path, out):
    zshard.export(zshard.reshard(hub, path, dtype="bfloat16"), out)
    assert json.loads(beside(out)["config.json"])["dtype"] == "bfloat16"
    zshard.export(path, out, files=hub / "config.json", overwrite=True)
    assert beside(out) == WANTED


def test_a_view_that_casts_changes_the_config_too(hub, out):
    checkpoint = zshard.open(hub)
    zshard.export(checkpoint.assign({"w": checkpoint["w"].astype("float16")}), out)
    found = beside(out)
    assert json.loads(found["config.json"]) == {"model_type": "x", "dtype": "float16"}
    assert found | {"config.json": WANTED["config.json"]} == WANTED


def test_the_scales_of_quantized_weights_do_not_count(path, out):
    weight, scale = np.ones((64, 4), ml_dtypes.float8_e4m3fn), np.ones((64, 1), "float32")
    state = {"a.weight": weight, "a.weight_scale": scale, "norm": STATE["norm"]}
    zshard.save_sharded(path, state, files=WANTED)
    with pytest.warns(zshard.ZshardWarning, match="leaves quantized weights"):
        zshard.export(path, out, dtype="bfloat16")
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"


def test_a_given_config_states_it_too_and_a_broken_one_is_warned_of(hub, out):
    zshard.export(hub, out, dtype="float16", files={"config.json": '{"dtype": "float32"}'})
    assert json.loads((out / "config.json").read_text()) == {"dtype": "float16"}
    with pytest.warns(zshard.ZshardWarning, match="not a JSON object"):
        zshard.export(hub, out, dtype="float16", files={"config.json": "{,"}, overwrite=True)
    assert (out / "config.json").read_text() == "{,"


def test_names_that_transformers_would_not_find_are_warned_of(path, out):
    zshard.save_sharded(path, {"net": STATE}, files=WANTED)
    with pytest.warns(zshard.ZshardWarning, match=r"select='net' and rename=\{'net/': ''\}"):
        zshard.export(path, out)


@pytest.mark.parametrize(
    ("files", "stem"),
    [
        ({"config.json": b'{"_diffusers_version": "0.30"}'}, "diffusion_pytorch_model"),
        ({"params.json": b'{"dim": 8, "n_layers": 1}'}, "consolidated"),
        ({"params.json": b'{"dim": 8, "n_layers": 1}', "config.json": b"{}"}, "model"),
        ({"params.json": b'{"lr": 0.1}'}, "model"),
    ],
)
def test_the_weights_get_the_stem_that_the_configs_library_looks_for(hub, path, out, files, stem):
    zshard.save_sharded(path, STATE, files=files)
    zshard.export(hub, out)
    zshard.export(path, out, overwrite=True)  # whatever the stem was before
    assert beside(out, stem) == files and zshard.diff(path, out).equal
    zshard.export(path, out, overwrite=True, max_shard_size=300)
    shards = [f"{stem}-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert sorted(os.listdir(out)) == sorted([*files, *shards, f"{stem}.safetensors.index.json"])
    assert zshard.diff(path, out).equal


ADDED = {"notes.txt": b"mine", "model.gguf": b"mine", ".git/HEAD": b"mine", "eval/a/b": b"mine"}


def without_links(patch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, "no hard links")

    patch(os, "link", refuse)


@pytest.mark.parametrize("limit", [lambda patch: None, faults.without_exchange, without_links])
def test_files_added_later_are_kept(hub, out, limit, monkeypatch):
    zshard.export(hub, out, max_shard_size=300)
    write(out, ADDED)
    (out / ".git/refs/tags").mkdir(parents=True)
    (out / "eval").chmod(0o700)
    (out / "link").symlink_to(hub)
    limit(monkeypatch.setattr)
    zshard.export(hub, out, dtype="float16", files={"config.json": None}, overwrite=True)
    assert os.readlink(out / "link") == str(hub) and (out / ".git/refs/tags").is_dir()
    assert (out / "eval").stat().st_mode & 0o777 == 0o700
    (out / "link").unlink()
    assert beside(out) | {"config.json": WANTED["config.json"]} == WANTED | ADDED
    assert zshard.open(out)["w"].dtype == np.float16 and not (out / "config.json").exists()
    assert sorted(os.listdir(out.parent)) == ["bare", "hub", "out"]


def test_they_are_in_the_new_folder_before_it_moves_in(hub, out, monkeypatch):
    zshard.export(hub, out)
    write(out, ADDED)
    exchange = posix.exchange

    def then_fail(new, old):
        if not exchange(new, old):
            pytest.skip("this file system cannot exchange folders")
        raise KeyboardInterrupt

    monkeypatch.setattr(posix, "exchange", then_fail)
    with pytest.raises(KeyboardInterrupt):
        zshard.export(hub, out, dtype={"norm": "float16"}, overwrite=True)
    assert zshard.open(out)["norm"].dtype == np.float16 and beside(out) == WANTED | ADDED


def test_an_edited_file_is_kept_unless_it_is_given_again(hub, out):
    zshard.export(hub, out, files={"card.md": b"given"})
    edited = {"tokenizer.model": b"edited", "card.md": b"edited"}
    write(out, edited)
    with pytest.warns(zshard.ZshardWarning, match="keeps your 'tokenizer.model' in place of"):
        zshard.export(hub, out, files={"card.md": b"again"}, overwrite=True)
    assert beside(out) == WANTED | edited | {"card.md": b"again"}


def test_a_kept_config_that_states_another_dtype_is_warned_of(tmp_path, hub, out):
    zshard.export(tmp_path / "bare", out)
    write(out, {"config.json": WANTED["config.json"]})
    with pytest.warns(zshard.ZshardWarning, match="does not say that the weights are now float16"):
        zshard.export(hub, out, dtype="float16", overwrite=True)
    assert beside(out) == WANTED


@pytest.mark.parametrize(
    ("added", "files"),
    [
        ("model.safetensors", ()),  # transformers would load it, and not the shards
        ("card.md", {"card.md": b"given"}),
        ("card.md/a", {"card.md": b"given"}),
        ("cards", {"cards/a": b"given"}),
    ],
)
def test_an_added_file_that_is_in_the_way_stops_an_overwrite(hub, out, added, files):
    zshard.export(hub, out, max_shard_size=300)
    before = files_in(write(out, {added: b"mine"}))
    with pytest.raises(zshard.CheckpointExistsError, match="in the way of the new files"):
        zshard.export(hub, out, files=files, max_shard_size=300, overwrite=True)
    assert files_in(out) == before


def test_so_does_one_that_is_added_while_the_export_runs(tmp_path, hub, out):
    zshard.export(tmp_path / "bare", out)
    with pytest.raises(zshard.CheckpointExistsError, match="'config.json', which zshard did not"):
        zshard.export(
            hub, out, overwrite=True, progress=lambda *_: write(out, {"config.json": b""})
        )
    assert beside(out) == {"config.json": b""}


def test_a_folder_that_is_not_an_export_is_never_replaced(tmp_path, hub):
    before = files_in(hub)
    with pytest.raises(zshard.CheckpointExistsError, match="did not write"):
        zshard.export(tmp_path / "bare", hub, overwrite=True)
    assert files_in(hub) == before
