"""zshard.average: its arithmetic, what it leaves alone, what it refuses, and every verb on it."""

import json
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch
import zarr
from dask.tokenize import tokenize
from safetensors.numpy import save_file

import zshard
from tests.formats import test_deepspeed_folders as deepspeed
from tests.handlers.torch.subclasses import Scaled
from tests.ranks import run_ranks
from tests.support import (
    assert_same,
    bytes_read_by,
    files_in,
    flip_bit,
    in_shards,
    noise,
    on_linux,
    peak_memory_of,
)
from zshard.spec.dtypes import EXTENSION_FLOATS

NARROW = ["float16", *EXTENSION_FLOATS]
FLOATS = [*NARROW, "float32", "float64", "complex64", "complex128"]


@pytest.fixture
def saved(tmp_path):
    """Saves each state, and gives the paths."""

    def save(*states):
        paths = []
        for state in states:
            paths.append(tmp_path / str(len(list(tmp_path.iterdir()))))
            zshard.save_sharded(paths[-1], state)
        return paths

    return save


@pytest.fixture
def mean_of(saved):
    def mean(arrays, weights=None):
        return zshard.average(saved(*({"w": array} for array in arrays)), weights)["w"][...]

    return mean


def normal(shape, seed, dtype="float32"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def finite_values(dtype):
    """Every finite value of a narrow float, in order, with one zero."""
    size = np.dtype(dtype).itemsize
    with np.errstate(invalid="ignore"):
        every = np.arange(256**size, dtype=f"u{size}").view(dtype).astype("float64")
    return np.unique(every[np.isfinite(every)])


@pytest.mark.parametrize("dtype", [name for name in NARROW if name != "float8_e8m0fnu"])
@pytest.mark.parametrize("weights", [[1, 1, 1], [0.2, 7, 0.01]])
def test_a_mean_is_the_nearest_value_to_the_exact_one(mean_of, dtype, weights):
    values = finite_values(dtype)
    terms = np.random.default_rng(0).choice(values, (3, 200))
    found = mean_of(terms.astype(dtype), weights)
    assert found.dtype == dtype
    shares = [Fraction(weight) for weight in weights]
    for column, mean in zip(terms.T, found.astype("float64"), strict=True):
        exact = sum(s * Fraction(x) for s, x in zip(shares, column, strict=True)) / sum(shares)
        at = np.searchsorted(values, mean)
        best = min(abs(Fraction(x) - exact) for x in values[max(at - 1, 0) : at + 2])
        assert abs(Fraction(mean) - exact) <= best * (1 + 1e-12)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_mean_just_past_a_tie_is_not_rounded_twice(mean_of, dtype, sign):
    values = finite_values(dtype)
    values = values[values * sign >= 2.0**-120]
    below, above = values[:-1].astype(dtype), values[1:].astype(dtype)
    assert_same(mean_of([below, above], [1, 1 + 2.0**-30]), above)
    assert_same(mean_of([below, above], [1 + 2.0**-30, 1]), below)


@pytest.mark.parametrize("dtype", FLOATS)
def test_identical_sources_give_their_bits_back(mean_of, dtype):
    bits = noise((50, 41), dtype)
    assert_same(mean_of([bits] * 3, [0.1, 0.7, 0.3]), bits)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_no_sum_overflows(mean_of, dtype):
    most = float(ml_dtypes.finfo(dtype).max)
    terms = np.array([[most, -most], [most, -most], [most, 0], [-most, 0]], dtype)
    found = mean_of(terms, [1e308] * 4).astype("float64")
    np.testing.assert_allclose(found, [most / 2, -most / 2], 1e-15)


def test_infinities_and_nans_average_as_in_numpy(mean_of):
    first = np.array([-np.inf, -np.inf, np.inf, np.nan, 0], "bfloat16")
    second = np.array([-np.inf, 1, -np.inf, 1, 1], "bfloat16")
    found = mean_of([first, second]).astype("float32")
    np.testing.assert_array_equal(found, [-np.inf, -np.inf, np.nan, np.nan, 0.5])


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_the_parts_of_a_complex_number_are_averaged_apart(mean_of, dtype):
    terms = np.array([[1 + 2j, complex(np.inf, 1)], [2 - 1j, 3j]], dtype)
    assert_same(mean_of(terms), np.array([1.5 + 0.5j, complex(np.inf, 2)], dtype))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,)])
def test_scalars_and_empty_tensors(mean_of, shape):
    assert_same(mean_of([np.full(shape, 1.0), np.full(shape, 2.0)]), np.full(shape, 1.5))


@pytest.mark.parametrize(
    "weights",
    [[1, 3], (0.25, 0.75), np.array([2, 6]), torch.tensor([1.0, 3.0]), [5e-324, 1.5e-323]],
)
def test_weights_are_divided_by_their_sum(mean_of, weights):
    assert mean_of([np.array(4.0), np.array(8.0)], weights) == 7


def test_paths_and_weights_may_be_generators(saved):
    paths = saved({"w": np.array(4.0)}, {"w": np.array(8.0)})
    assert zshard.average(iter(paths), (n for n in (1, 3)))["w"][...] == 7


def test_a_source_with_no_weight_gives_no_nan_but_may_give_the_rest(saved):
    states = [{"w": np.array([x]), "n": np.array(n)} for n, x in enumerate([1.0, 2.0, np.nan])]
    found = zshard.load_sharded(zshard.average(saved(*states), [1, 1, 0]))
    assert_same(found, {"w": np.array([1.5]), "n": np.array(2)})


@pytest.mark.parametrize(
    "weights",
    [
        *([0, 0], [1, -1], [2, -1], [1, np.nan], [1, np.inf], [1, 10**400], ["1", "2"], [1, None]),
        *("12", 0.5, {1, 2}, np.array(1.0), np.ones((2, 2)), torch.ones(2, 2)),
    ],
    ids=lambda weights: str(weights)[:20],
)
def test_bad_weights_are_refused(weights):
    with pytest.raises(zshard.UnsupportedValueError, match="weights"):
        zshard.average(["a", "b"], weights)


@pytest.mark.parametrize("weights", [[], [1], [1, 1, 1]])
def test_there_is_a_weight_for_each_path(weights):
    with pytest.raises(
        zshard.MismatchError, match=f"length {len(weights)}, but paths has length 2"
    ):
        zshard.average(["a", "b"], weights)


def test_paths_are_several_and_in_order(saved):
    (path,) = saved({"w": np.ones(2)})
    runs = zshard.CheckpointManager(path.parent)
    for paths in (path, f"{path.parent}/*", zshard.open(path), {path}, runs, runs.steps()):
        with pytest.raises(zshard.UnsupportedValueError, match=r"paths is a list.*runs\.path"):
            zshard.average(paths)
    with pytest.raises(zshard.UnsupportedValueError, match="at least one"):
        zshard.average([])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"v": np.ones(4)}, r"has '[vw]', and checkpoint \d .* does not"),
        ({"w": np.ones(4), "extra": np.ones(1)}, "has 'extra'"),
        ({"w": 1.0}, "has 'w'"),
        ({"w": np.ones(5)}, r"'w'.*float64 \(5,\)"),
        ({"w": np.ones((4, 1))}, r"'w'.*float64 \(4, 1\)"),
        ({"w": np.ones(4, "float32")}, "'w'.*float32.*astype"),
        ({"w": np.ones(4, "int64")}, "'w'.*int64"),
    ],
)
def test_floats_that_differ_in_name_shape_or_dtype_are_refused(saved, other, message):
    paths = saved({"w": np.ones(4)}, other)
    for order in (paths, paths[::-1]):
        with pytest.raises(zshard.MismatchError, match=message):
            zshard.average(order)


def test_everything_but_floats_comes_from_the_last(tmp_path):
    def state(n):
        rest = {"ids": np.arange(n), "seen": np.array(n > 1), "loss": n / 2, "log": [n] * 99_999}
        return {"w": np.full(2, float(n)), **rest, f"only {n}": np.array(n)}

    for n in (1, 2):
        zshard.save_sharded(tmp_path / str(n), state(n), attrs={"n": n}, files={"f": bytes([n])})
    mean = zshard.average([tmp_path / "1", tmp_path / "2"])
    assert_same(zshard.load_sharded(mean), {**state(2), "w": np.full(2, 1.5)})
    assert (mean.attrs, dict(mean.files)) == ({"n": 2}, {"f": b"\2"})


def test_an_averages_view_says_what_it_is_and_leaves_out_the_last_steps_loss(tmp_path):
    runs = zshard.CheckpointManager(tmp_path)
    runs.save(1, {"w": np.ones(2)}, metrics={"loss": 1.875})
    assert "1.875" in repr(zshard.open(tmp_path / "1"))
    view = repr(zshard.average([runs.path(1)] * 3))
    assert "an average of 3 checkpoints" in view and "1.875" not in view


def test_an_optimizers_moments_are_averaged_but_not_its_counters_or_settings(saved):
    model = torch.nn.Linear(3, 2)
    optim = torch.optim.NAdam(model.parameters(), lr=torch.tensor(0.1))
    paths, moments = [], []
    for n in (1, 2):
        model(torch.full((3,), float(n))).sum().backward()
        optim.step()
        optim.param_groups[0]["lr"] /= 2
        rest = {"scaler": {"scale": torch.tensor(2.0**n)}, "rng": torch.get_rng_state()}
        paths += saved({"model": model, "optim": optim, "global_step": torch.tensor(n / 1), **rest})
        moments.append(optim.state[model.bias]["exp_avg"].double())
    mean = zshard.average(paths)
    last = zshard.open(paths[-1])
    changed = {name for name in last if not np.array_equal(last[name], mean[name])}
    fields = {name.rpartition("/")[2] for name in changed}
    assert fields == {"weight", "bias", "exp_avg", "exp_avg_sq"}
    zshard.load_sharded(mean, {"model": model, "optim": optim})
    assert_same(optim.state[model.bias]["exp_avg"], (sum(moments) / 2).float())
    assert optim.state[model.bias]["step"] == 2


@pytest.mark.parametrize(
    ("learned", "kept"),
    [
        (["fc.weight", "time_decay", "block.log_step", "logit_scaler.scale"], []),
        (["ema/fc.weight", "ema/inner_lr", "model/time_decay"], ["global_step", "scaler/scale"]),
        (["params/block/time_decay"], ["ema_decay"]),
        (["model/net/weight"], ["model/optim/state/weight/step", "model/optim/param_groups/0/lr"]),
        (
            ["model.fc.weight", "model.time_decay"],
            ["global_step", "optim.state.fc.weight.step", "optim.param_groups.0.lr"],
        ),
    ],
)
def test_a_models_own_scalars_are_averaged_whatever_their_names(tmp_path, learned, kept):
    paths = [tmp_path / f"{n}.safetensors" for n in (1, 3)]
    for path in paths:
        save_file({name: np.full(1, float(path.stem)) for name in learned + kept}, path)
    found = {name: mean[0] for name, mean in zshard.average(paths).items()}
    assert found == dict.fromkeys(learned, 2) | dict.fromkeys(kept, 3)


def test_names_stay_tied_only_if_every_source_ties_them(saved):
    one, three = np.full(2, 1.0), np.full(2, 3.0)
    tied, also_tied, apart = saved(
        {"a": one, "b": one}, {"a": three, "b": three}, {"a": one, "b": three}
    )
    found = zshard.load_sharded(zshard.average([tied, also_tied]))
    assert found["a"] is found["b"]
    for paths in ([tied, apart], [apart, tied]):
        assert_same(zshard.load_sharded(zshard.average(paths)), {"a": one, "b": np.full(2, 2.0)})


def test_a_source_may_have_only_one_of_a_tied_tensors_names(saved):
    one = np.full(2, 1.0)
    paths = saved({"embed": np.full(2, 3.0)}, {"head": one, "embed": one})
    found = zshard.load_sharded(zshard.average(paths))
    assert found["head"] is found["embed"]
    assert_same(zshard.load_sharded(zshard.average(paths[::-1])), {"embed": np.full(2, 2.0)})
    assert_same(found["head"], np.full(2, 2.0))


def test_names_that_are_spelled_alike_are_not_mixed_up(saved):
    paths = saved(*({7: np.array(1.0 + n), "7": np.array(10.0 + n)} for n in (0, 2)))
    found = zshard.load_sharded(zshard.average(paths))
    assert_same(found, {7: np.array(2.0), "7": np.array(11.0)})


def test_a_ranks_own_floats_are_averaged_with_the_same_ranks(saved):
    paths = saved(
        *({"own": zshard.PerRank({"w": np.full(2, n / 1), "at": n})} for n in (1, 2)), {"n": 0}
    )
    found = zshard.average(paths[:2]).tree["own"][0]
    assert_same({**found, "w": found["w"][...]}, {"w": np.full(2, 1.5), "at": 2})
    with pytest.raises(zshard.MismatchError, match="rank 0 of checkpoint 2 .* has 'own/w'"):
        zshard.load_sharded(zshard.average([paths[2], paths[0]]))


def fp8(scale):
    codes = np.full((2, 2), 4 / scale, "float8_e4m3fn")
    return {"weight": codes, "weight_scale_inv": np.array(scale, "float32")}


@pytest.mark.parametrize(
    "state",
    [
        fp8(2),
        {"weight": np.ones(4, "float8_e4m3fn"), "weight_scale": 0.5},
        {"weight": zshard.PerRank(np.ones(4, "int8")), "weight_scale": np.ones(1)},
        {"p_blocks": np.ones((2, 1, 16), "uint8"), "p_scales": np.ones((2, 1), "uint8")},
        {"m.qweight": np.ones((2, 2), "int32"), "m.scales": np.ones(2, "float16")},
        {"w": Scaled.of(torch.ones(4, 4))},
        {"w": torch.zeros(4, dtype=torch.int32).view(torch.complex32)},
        {"w": torch.zeros(4, dtype=torch.uint8).view(torch.bits8)},
    ],
)
def test_tensors_whose_bits_are_not_their_values_are_refused(saved, state):
    paths = saved(*[{"q": state, "bias": np.ones(2)}] * 2)
    with pytest.raises(zshard.UnsupportedValueError, match=r"cannot average 'q/"):
        zshard.average(paths)
    assert list(zshard.average(zshard.open(p).assign({"q": None}) for p in paths)) == ["bias"]


def test_dequantized_weights_are_averaged_by_their_values(saved):
    mean = zshard.average(zshard.open(path).dequantize() for path in saved(fp8(1), fp8(4)))
    assert_same(zshard.load_sharded(mean), {"weight": np.full((2, 2), 4, "bfloat16")})


@pytest.fixture
def mixed(tmp_path):
    """Sources in several formats and shardings, and their mean."""
    terms = [normal((70, 90), seed) for seed in range(6)]
    zshard.save_sharded(tmp_path / "rows", {"w": in_shards(terms[0], [20, 33])}, compression="lz4")
    save_file({"w": terms[1]}, tmp_path / "a.safetensors")
    torch.save({"w": torch.from_numpy(terms[2].T.copy()).T}, tmp_path / "a.pt")
    np.savez_compressed(tmp_path / "a.npz", w=terms[3])
    zarr.open_group(tmp_path / "zarr").create_array("w", data=terms[5], chunks=(32, 40))
    zshard.save_sharded(tmp_path / "grid", {"w": in_shards(terms[4], [50], [7, 64])})
    names = ("rows", "a.safetensors", "a.pt", "a.npz", "zarr", "grid")
    return [tmp_path / name for name in names], np.mean(terms, 0, "float64").astype("float32")


def test_an_average_of_any_formats_is_read_like_any_checkpoint(mixed, executor):
    paths, expected = mixed
    mean = zshard.average([zshard.open(paths[0]), *paths[1:]])
    assert_same(mean["w"][5:60:3, 60:], expected[5:60:3, 60:])
    assert_same(mean["w"].T.reshape(-1)[...], expected.T.reshape(-1))
    assert_same(mean["w"].to_dask(chunks=32).compute(), expected)
    assert_same(zshard.average([mean, mean, mean])["w"][...], expected)
    columns = zshard.Sharding({"tp": 2}, {"w": [None, "tp"]})
    assert_same(zshard.load_sharded(mean, sharding=columns, rank=1)["w"].numpy(), expected[:, 45:])
    assert_same(mean.plan(columns).compute()[0]["w"].numpy(), expected[:, :45])
    assert mean.plan(columns).bytes_read > 4 * expected.nbytes


def test_jobs_take_an_average(mixed, tmp_path, where):
    paths, expected = mixed
    mean = zshard.average(paths)
    zshard.save_sharded(tmp_path / "expected", {"w": expected})
    zshard.reshard(mean, tmp_path / "resharded", **where)
    zshard.export(mean, tmp_path / "exported", **where)
    for found in (mean, tmp_path / "resharded", tmp_path / "exported"):
        assert zshard.diff(found, tmp_path / "expected", **where).equal
    assert not zshard.diff(mean, paths[-1], **where).equal


def test_an_average_is_scattered(mixed, client):
    paths, expected = mixed
    rows = zshard.Sharding({"dp": 2}, {"w": ["dp"]})
    futures = zshard.scatter(zshard.average(paths), rows, client=client, framework="numpy")
    assert_same([part["w"] for part in client.gather(futures)], [expected[:35], expected[35:]])


def _load_together(rank, paths, expected):
    state = {"w": torch.zeros(expected.shape)}
    zshard.load_sharded(zshard.average(paths), state, collective=True)
    assert_same(state["w"].numpy(), expected)
    for other in (zshard.average(paths[rank:]), zshard.average(paths[:2], [1, 1 + rank])):
        with pytest.raises(zshard.MismatchError):
            zshard.load_sharded(other, state, collective=True)


def test_ranks_load_an_average_together_only_if_it_is_the_same(mixed):
    run_ranks(2, _load_together, *mixed)


def test_deepspeed_runs_of_different_stages_are_averaged():
    runs = ["zero1-bf16", "zero3-bf16"]
    mean = zshard.average(deepspeed.FOLDER / run for run in runs)
    for kind, pattern in (("master", "model/{}"), ("exp_avg", "optim/state/{}/exp_avg")):
        one, other = (deepspeed.expected(run, kind) for run in runs)
        for name in one:
            assert_same(mean[pattern.format(name)].to_torch(), (one[name] + other[name]) / 2)


def test_an_average_as_a_base_does_not_pass_for_its_last_source(saved, tmp_path):
    mean = zshard.average(saved({"w": np.full(3, 1.0)}, {"w": np.full(3, 2.0)}))
    zshard.save_sharded(tmp_path / "next", state := {"w": np.full(3, 1.5)}, base=mean)
    assert_same(zshard.load_sharded(tmp_path / "next"), state)


def test_sources_may_be_in_an_object_store(saved, s3):
    s3.save({"w": np.full(3, 1.0)})
    mean = zshard.average([*saved({"w": np.full(3, 2.0)}), s3.url], storage_options=s3.options)
    assert_same(mean["w"][...], np.full(3, 1.5))


def test_an_average_may_replace_one_of_its_sources(saved):
    paths = saved({"w": np.full(3, 1.0)}, {"w": np.full(3, 2.0)})
    mean = zshard.average(paths)
    zshard.reshard(mean, paths[0], overwrite=True)
    assert_same(zshard.load_sharded(paths[0]), {"w": np.full(3, 1.5)})
    with pytest.raises(zshard.CorruptCheckpointError):
        mean["w"][...]


def test_damage_in_any_source_is_an_error(saved):
    paths = saved({"w": normal(9999, 0)}, {"w": normal(9999, 1)})
    flip_bit(paths[0] / max(files := files_in(paths[0]), key=lambda name: len(files[name])), 9)
    mean = zshard.average(paths)
    with pytest.raises(zshard.CorruptCheckpointError, match=f"{paths[0]}/"):
        zshard.load_sharded(mean)
    assert not mean.verify().ok


def test_the_dask_token_depends_only_on_the_sources_and_weights(saved):
    a, b, c = saved(*({"w": np.full(2, n / 1)} for n in range(3)))

    def token(*arguments):
        return tokenize(zshard.average(*arguments)["w"].to_dask())

    assert token([a, b]) == token([a, b])
    assert len({token([a, b]), token([a, c]), token([a, b], [1, 2]), token([a, b], [2, 1])}) == 4


@on_linux
def test_a_slice_reads_little_and_memory_does_not_grow_with_the_sources(saved):
    terms = [normal((2048, 2048), seed, "float16") for seed in (0, 1)]
    paths = saved(*({"w": term} for term in terms))
    two, many = zshard.average(paths)["w"], zshard.average(paths * 12)["w"]
    assert_same(two[...], np.mean(terms, 0, "float64").astype("float16"))
    assert bytes_read_by(lambda: two[:8]) < terms[0].nbytes / 8
    peaks = [peak_memory_of(w.narrow(0, 0, 512).max) for w in (two, many)]
    assert peaks[1] < peaks[0] + (8 << 20)


def test_five_bfloat16_steps_with_batch_norm_load_and_export_with_nothing_between(tmp_path):
    from transformers import AutoModelForImageClassification, ResNetConfig

    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    model = AutoModelForImageClassification.from_config(config).bfloat16().train()
    optim, images = torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 3, 16, 16).bfloat16()
    paths, states = [tmp_path / "run" / str(step) for step in range(5)], []
    for path in paths:
        model(images).logits.square().mean().backward()
        optim.step()
        zshard.save_sharded(path, model, files={"config.json": config.to_json_string().encode()})
        states.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
    expected = {
        name: (sum(state[name].double() for state in states) / 5).bfloat16()
        if last.is_floating_point()
        else last
        for name, last in states[-1].items()
    }
    norm = "resnet.embedder.embedder.normalization"
    assert expected[f"{norm}.num_batches_tracked"] == 5
    assert not expected[f"{norm}.running_var"].equal(states[-1][f"{norm}.running_var"])

    before = files_in(tmp_path)
    mean = zshard.average(paths)
    zshard.load_sharded(mean, model)
    assert files_in(tmp_path) == before
    assert_same(dict(model.state_dict()), expected)

    zshard.export(mean, tmp_path / "hub")
    assert {name.split("/")[0] for name in files_in(tmp_path).keys() - before} == {"hub"}
    assert json.loads((tmp_path / "hub/config.json").read_text())["dtype"] == "bfloat16"
    loaded, problems = AutoModelForImageClassification.from_pretrained(
        tmp_path / "hub", output_loading_info=True
    )
    assert not any(problems.values())
    assert_same(dict(loaded.state_dict()), expected)
    assert_same(loaded(images).logits, model.eval()(images).logits)
