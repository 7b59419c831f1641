"""A checkpoint's statistics."""

import io
import math
import statistics
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from matplotlib.figure import Figure

import zshard
from tests.executors import on_both
from tests.support import bytes_read_by, flip_bit, in_shards, noise, on_linux, peak_memory_of
from zshard.browse.layer_order import in_layer_order, layer_and_role
from zshard.engine import reducing
from zshard.spec import dtypes
from zshard.storage import posix

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
NUMERIC = [t.numpy for t in map(dtypes.named, dtypes.TORCH_NAMES) if t.family != "opaque"]
FIELDS = ["min", "max", "mean", "std", "norm", "zeros", "nonfinite"]


@pytest.fixture
def saved(path):
    def saved(state, **options):
        zshard.save_sharded(path, state, overwrite=True, layout="packed", **options)
        return zshard.open(path)

    return saved


def assert_as_numpy(record, values):
    with np.errstate(all="ignore"):
        x = np.asarray(values).astype("c16" if values.dtype.kind == "c" else "f8").ravel()
        expected = [x.min(), x.max(), x.mean(), x.std(), np.linalg.norm(x)]
    found = [getattr(record, field) for field in FIELDS[:5]]
    np.testing.assert_allclose(np.array(found, x.dtype), expected, rtol=1e-10)
    assert (record.zeros, record.nonfinite) == ((x == 0).sum(), (~np.isfinite(x)).sum())


@on_both
@pytest.mark.parametrize("dtype", NUMERIC, ids=str)
def test_every_dtype_equals_numpy_in_float64(saved, dtype, monkeypatch):
    monkeypatch.setattr(reducing, "CACHED_ELEMENTS", 1 << 14)
    bits = noise((300, 250), dtype)
    if dtype.name in ("float64", "complex128"):  # NumPy's own squares would overflow
        bits = noise(bits.shape, "f4" if dtype.kind == "f" else "c8")
    with np.errstate(all="ignore"):
        bits = bits.astype(dtype)
        finite = np.where(np.isfinite(bits), bits, np.ones((), dtype))
    finite[::7] = 0 if "e8m0" not in dtype.name else 1
    tensors = {"bits": bits, "finite": finite, "few": finite[1, :5], "scalar": finite[1, 1, ...]}
    # The larger shard of a narrow type is counted, and the smaller one is not.
    state = {name: in_shards(a, [1]) if a.ndim else a for name, a in tensors.items()}
    found = saved({**state, "whole": finite, "empty": finite[:0]}).stats()
    for name, values in {**tensors, "whole": finite}.items():
        assert_as_numpy(found[name], values)
    np.testing.assert_equal(tuple(found["empty"]), (np.nan, np.nan, np.nan, np.nan, 0, 0, 0))


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.float8_e5m2, ml_dtypes.bfloat16, "f2", "f4", "f8", "c8"]
)
def test_nan_and_infinity_spread_as_in_numpy(saved, dtype):
    tensors = {"all": np.full(70_000, np.nan, dtype), "scalar": np.array(np.nan, dtype)}
    for special in ([np.nan], [np.inf], [-np.inf], [np.inf, -np.inf], [np.inf, np.nan]):
        for at in (0, 5):
            tensors[f"{special}{at}"] = np.insert(np.arange(70_000.0) % 9, at, special).astype(
                dtype
            )
    found = saved({n: in_shards(a, [3]) if a.ndim else a for n, a in tensors.items()}).stats()
    for name, values in tensors.items():
        assert_as_numpy(found[name], values)


@pytest.mark.parametrize(
    "numbers, dtype",
    [
        ([1e15 + step / 8 for step in (7, 0, 3, 2, 5)], "f8"),
        ([2**62 + step for step in (7, 0, 31, 2, 98)], "i8"),
        ([2**64 - step for step in (7, 1, 31, 2, 98)], "u8"),
        ([-(2**63), 2**63 - 1, 5, 0, 9], "i8"),
        ([1e308, 9e307, 1.0, 0.0, -3e307], "f8"),
        ([3e-200, 0.0, 0.0, 0.0, -1e-200], "f8"),
        ([3e-300, 1e-310, 1e-100, 2e-100, 1e200], "f8"),
        ([1e200, 3e200, 1.0, 0.0, 1e-200], "c16"),
    ],
)
def test_extreme_magnitudes_and_small_spreads_are_right(saved, numbers, dtype):
    found = saved({"w": in_shards(np.array(numbers, dtype), [2, 4])}).stats()["w"]
    assert (found.min, found.max) == (min(numbers), max(numbers))
    exact = statistics.mean(numbers), statistics.pstdev(numbers), math.hypot(*numbers)
    assert (found.mean, found.std, found.norm) == pytest.approx(exact, rel=1e-12, abs=0)


def test_threads_and_clusters_give_the_same_bits(saved, client, monkeypatch):
    values = np.random.default_rng(0).normal(3, 1, (400, 700))
    kinds = ["f4", "f8", "c8", "i8", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
    ckpt = saved({str(n): in_shards(values.astype(t), [99, 200]) for n, t in enumerate(kinds)})
    expected = dict(ckpt.stats(client=client))
    assert_as_numpy(expected["4"], values.astype(ml_dtypes.bfloat16))
    monkeypatch.setattr(type(ckpt._contents.store), "task_bytes", 1)
    for cores, waiting in [(1, 1), (8, 1 << 26)]:
        monkeypatch.setattr(posix, "cores_per_rank", lambda cores=cores: cores)
        monkeypatch.setattr(reducing, "_WAITING_BYTES", waiting)
        assert dict(zshard.open(ckpt.path).stats()) == expected


@on_linux
def test_memory_stays_under_256_mib_on_many_cores(saved, monkeypatch):
    monkeypatch.setattr(posix, "cores_per_rank", lambda: 64)
    row = np.arange(1 << 20) % 251
    state = {t: np.broadcast_to(row.astype(t), (8, len(row))) for t in ("f2", "c16")}
    ckpt, found = saved(state), {}
    # Views make tensors that are larger than the limit out of little that is stored.
    tall = {
        "f2": zshard.concatenate([ckpt["f2"]] * 32),
        "c16": zshard.concatenate([ckpt["c16"]] * 3),
    }
    assert min(w.nbytes for w in tall.values()) > 256 << 20
    assert peak_memory_of(lambda: found.update(ckpt.assign(tall).stats())) < 256 << 20
    assert [record.std for record in found.values()] == pytest.approx([row.std()] * 2, rel=1e-12)
    average = zshard.average([ckpt.assign(tall)] * 2)
    assert peak_memory_of(lambda: average.stats("c16")) < 256 << 20


@on_linux
def test_only_selected_tensors_are_read_and_tied_ones_once(saved):
    import torch

    w, calls = torch.ones(1 << 20), []
    ckpt = saved({"embed": w, "head": w, "other": w + 1, "step": 3})
    ckpt.stats("other")
    assert w.nbytes <= bytes_read_by(lambda: ckpt.stats(["embed", "head"])) < 1.2 * w.nbytes
    found = ckpt.stats(progress=lambda *call: calls.append(call))
    assert {name: record.mean for name, record in found.items()} == {
        "embed": 1,
        "head": 1,
        "other": 2,
    }
    assert calls[-1] == (2 * w.nbytes, 2 * w.nbytes)
    assert list(ckpt.stats(lambda name: name == "head")) == ["head"]


def test_a_ranks_own_tensors_are_measured_and_its_optimizer_is_known(saved):
    nan = np.array([np.nan, 1])
    own = zshard.PerRank({"moment": nan, "fine": np.ones(2)})
    found = saved({"optimizer": own, "model": {"w": nan.copy()}}).stats()
    counts = {name: record.nonfinite for name, record in found.items()}
    assert counts == {"optimizer@0/moment": 1, "optimizer@0/fine": 0, "model/w": 1}
    assert dict(found._display().facts)["first tensor"] == "model/w"


def test_other_formats_and_derived_checkpoints(tmp_path):
    import torch

    w = np.random.default_rng(0).normal(size=(30, 20)).astype("f4")
    safetensors.numpy.save_file({"w": w}, tmp_path / "a.safetensors")
    np.savez_compressed(tmp_path / "b.npz", w=np.asfortranarray(w))
    torch.save({"w": torch.from_numpy(w.T.copy()).T}, tmp_path / "c.pt")
    for file in tmp_path.iterdir():
        ckpt = zshard.open(file)
        part = ckpt["w"].T.narrow(0, 2, 9).astype("float16")
        found = ckpt.assign({"part": part, "given": w[0]}).stats()
        for name, values in {"w": w, "part": w[:, 2:11].astype("f2"), "given": w[0]}.items():
            assert_as_numpy(found[name], values)


def test_the_view_says_what_is_quantized_or_not_a_number(saved):
    codes = np.full((4, 4), 448, ml_dtypes.float8_e4m3fn)
    scale = np.array(2.0**-8, "f4")
    ckpt = saved({"a.weight": codes, "a.weight_scale": scale, "words": np.array(["x"])})
    found = ckpt.stats()
    assert (found["a.weight"].max, ckpt.dequantize().stats()["a.weight"].max) == (448, 1.75)
    assert "1 weight, measured as stored" in repr(ckpt.stats("a.weight"))
    assert "'words'" in repr(found) and "words" not in found
    with pytest.raises(KeyError, match="does not hold plain numbers"):
        found["words"]


def test_damage_and_bad_arguments_raise(path):
    zshard.save_sharded(path, {"w": np.ones(1000)})
    ckpt = zshard.open(path)
    with pytest.raises(zshard.MismatchError, match="matches nothing"):
        ckpt.stats("x")
    for options in ({"client": "tcp"}, {"progress": "yes"}, {"select": 3}):
        with pytest.raises(zshard.UnsupportedValueError):
            ckpt.stats(**options)
    with pytest.raises(zshard.UnsupportedValueError, match="'norm'"):
        ckpt.stats().plot("median")
    with pytest.raises(zshard.UnsupportedValueError, match="one matplotlib Axes"):
        ckpt.stats().plot(ax=Figure().subplots(2))
    flip_bit(
        max(filter(lambda f: f.is_file(), (path / "w").rglob("*")), key=lambda f: f.stat().st_size),
        9,
    )
    with pytest.raises(zshard.CorruptCheckpointError):
        ckpt.stats()


def test_layers_keep_their_stored_order_but_numbers_ascend():
    names = ["embed", "h.1.conv1.w", "h.1.bn1.w", "h.1.conv2.w", "h.10.w", "h.2.w", "final"]
    assert in_layer_order(names) == [*names[:4], "h.2.w", "h.10.w", "final"]


def test_a_number_in_a_models_name_is_not_a_layer():
    assert layer_and_role("gpt2.h.3.mlp.7.weight") == ("gpt2.h.3", "mlp.*.weight")
    assert layer_and_role("t5/layers_3/fc1/kernel") == ("t5/layers_3", "fc1/kernel")
    assert layer_and_role("fc2.weight") == ("fc2", "weight")


def test_the_view_names_a_nan_before_a_mask_and_folds_the_rest(saved):
    layers = {f"h.{n}.w": np.arange(4.0) * n for n in range(5)}
    nan = np.array([np.nan, 1])
    model = {"mask": np.array([0, -np.inf]), **layers, "out": nan}
    view = saved({"optimizer": {"m": nan.copy()}, "model": model}).stats()._display()
    assert (view.title, dict(view.facts)["first tensor"]) == (
        "NaN or infinity in 3 of 8 tensors",
        "model/out",
    )
    assert [row[0] for row in view.rows[:3]] == ["model/out", "optimizer/m", "model/mask"]
    x = np.concatenate(list(layers.values()))
    expected = (f"{n:.3g}" for n in (x.min(), x.max(), x.mean(), x.std(), np.linalg.norm(x)))
    assert view.rows[3:] == [["model/h.{0…4}.w", 5, *expected, "8", "0"]]


def test_the_table_has_real_columns_and_names_its_extra(saved, monkeypatch):
    seed = np.array([2**64 - 1], "u8")
    found = saved({"w": np.array([3.0, 4]), "freqs": np.array([2 + 1j]), "seed": seed}).stats()
    table = found.to_pandas()
    assert (table.index.name, list(table)) == ("name", FIELDS)
    assert table.loc["w"].tolist() == [3, 4, 3.5, 0.5, 5, 0, 0]
    assert table["mean"].to_dict() == {"w": 3.5, "freqs": 2, "seed": 2**64}
    assert "".join(dtype.kind for dtype in table.dtypes) == "fffffii"
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(zshard.UnsupportedValueError, match="'pandas' extra"):
        found.to_pandas()


def drawn(found, *statistic):
    ax = Figure(layout="constrained").subplots()
    assert found.plot(*statistic, ax=ax) is ax
    ax.figure.savefig(io.BytesIO(), format="raw", dpi=30)
    return ax


def test_the_plot_has_a_row_for_each_layer_and_marks_nan(saved):
    state = {f"h.{n}.{role}": np.full(4, n + 1.0) for n in range(99, -1, -1) for role in "qk"}
    state["h.7.k"][0] = np.nan
    ax = drawn(saved({**state, "seed": np.arange(3), "step": np.array(1e6)}).stats(), "max")
    q, k, crosses = ax.lines
    assert q.get_xydata().tolist() == [[n + 1, n] for n in range(100)]
    assert np.isnan(k.get_xdata()[7]) and list(crosses.get_ydata()) == [7]
    assert [label.get_text() for label in ax.get_yticklabels()] == [
        f"h.{n}" for n in range(0, 100, 4)
    ]


def test_names_stay_text_and_odd_values_can_be_drawn(saved):
    name = "$\\bad$.0._<b>$\\bad$\x1b"
    state = {name: np.array([np.inf]), "e": np.zeros(0), "c": np.array([1j]), "i": np.array(-5)}
    found = saved({**state, "tiny": np.array(5e-324), "huge": np.array(1.7e308)}).stats()
    assert "<b>" not in found._repr_html_() and "\x1b" not in repr(found)
    for statistic in ("mean", "norm"):
        assert "_<b>$\\bad$\\x1b" in [t.get_text() for t in drawn(found, statistic).legend_.texts]
    for only in ("tiny", "huge", "e"):
        assert (
            len(drawn(saved({"w": state.get(only, np.array(found[only].max))}).stats()).lines) == 1
        )
    nothing = saved({"step": 1}).stats()
    assert not drawn(nothing).lines and nothing.to_pandas().empty and "0 tensors" in repr(nothing)
