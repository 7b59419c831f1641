"""A run's statistics."""

import io
import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure

import zshard
from tests.support import bytes_read_by, flip_bit, on_linux

NAN, INF = np.nan, np.inf


def run_of(path, *states, **options):
    runs = zshard.CheckpointManager(path, **options)
    for step, state in enumerate(states):
        runs.save(step, {name: np.array(values, "f4") for name, values in state.items()})
    return runs


def test_it_finds_where_real_training_went_wrong(place, where):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    model.register_buffer("mask", torch.tensor([0, -INF]))
    optimizer = torch.optim.Adam(model.parameters())
    runs, norms = place.manager(), {}
    for step in (10, 20, 30):
        model(torch.ones(4)).sum().backward()
        if step == 30:
            model[2].weight.grad[0, 0] = model[1].bias.grad[0] = NAN
        optimizer.step()
        model[1].weight.data *= 3
        norms[step] = model[1].weight.double().norm().item()
        runs.save_async(step, {"adam": optimizer, "model": model}, layout="packed")
    found = runs.stats(**where)
    assert found.first_nonfinite == (30, "model/1.bias")
    assert {step: found[step]["model/1.weight"].norm for step in found} == pytest.approx(norms)
    table = found.to_pandas()
    assert table.index.names == ["step", "name"]
    assert table["norm"].xs("model/1.weight", level="name").to_dict() == pytest.approx(norms)
    view = found._display()
    assert view.rows[0][:2] == ["model/1.weight", f"× {norms[30] / norms[10]:.4g}"]
    assert not any(row[0].endswith("step") for row in view.rows)
    assert dict(view.facts)["finite up to"] == "step 20"


@pytest.mark.parametrize(
    "states, first",
    [
        ([{"w": [1], "empty": []}, {"w": [2], "empty": []}], None),
        ([{"h.10.w": [1], "h.2.w": [1]}, {"h.10.w": [NAN], "h.2.w": [INF]}], (1, "h.2.w")),
        ([{"mask": [-INF], "w": [1]}, {"mask": [-INF], "w": [INF]}], (1, "w")),
        ([{"best": [INF], "w": [1]}, {"best": [2], "w": [NAN]}], (1, "w")),
        ([{"mask": [-INF], "w": [1]}, {"mask": [-INF], "w": [2]}], (0, "mask")),
        ([{"a": [1], "w": [INF, 1]}, {"a": [NAN], "w": [INF, INF]}], (0, "w")),
        ([{"a": [1], "w": [INF]}, {"a": [NAN], "w": [NAN]}], (0, "w")),
        ([{"a": [1]}, {"b": [-INF]}, {"a": [NAN]}], (1, "b")),
    ],
)
def test_first_nonfinite(tmp_path, states, first):
    assert run_of(tmp_path, *states).stats().first_nonfinite == first


def test_a_pattern_need_match_in_only_one_step(tmp_path):
    runs = run_of(tmp_path, {"a": [1]}, {"a": [1], "b": [2]}, {"c": [3]})
    assert {step: list(s) for step, s in runs.stats("b").items()} == {0: [], 1: ["b"], 2: []}
    with pytest.raises(zshard.MismatchError, match="matches nothing"):
        runs.stats(["a", "d"], progress=lambda *_: pytest.fail("nothing should be read"))


@on_linux
@pytest.mark.parametrize("layout", ["plain", "packed"])
def test_what_incremental_steps_share_is_read_once(tmp_path, layout):
    runs, calls = zshard.CheckpointManager(tmp_path, incremental=True), []
    frozen = np.ones(1 << 19)
    for step in range(4):
        runs.save(step, {"frozen": frozen, "w": np.full(4, step)}, layout=layout)
    found = runs.stats(progress=lambda *call: calls.append(call))
    assert [(s["frozen"].mean, s["w"].mean) for s in found.values()] == [(1, n) for n in range(4)]
    assert calls[-1] == (frozen.nbytes + 4 * 32,) * 2
    assert bytes_read_by(runs.stats) < 1.5 * frozen.nbytes


def test_steps_may_go_or_be_replaced_meanwhile(tmp_path):
    state, zeros = {"a": [1], "b": [1]}, {"a": np.zeros(1), "b": np.zeros(1)}
    runs, changes = run_of(tmp_path, *[state] * 4), []

    def change(done, total):
        if not changes:  # between the two tensors of step 0
            changes.append(zshard.save_sharded(runs.path(0), zeros, overwrite=True))
            shutil.rmtree(tmp_path / "2")

    found = runs.stats(progress=change)
    means = {step: [record.mean for record in stats.values()] for step, stats in found.items()}
    assert means == {0: [0, 0], 1: [1, 1], 3: [1, 1]}
    with pytest.raises(zshard.CheckpointNotFoundError, match="every step went"):
        runs.stats(progress=lambda *_: shutil.rmtree(tmp_path, ignore_errors=True))
    with pytest.raises(zshard.CheckpointNotFoundError, match="no step has been saved"):
        runs.stats()


def test_a_damaged_step_is_left_out_with_a_warning(tmp_path):
    runs = run_of(tmp_path, {"w": [1]}, {"w": [1]}, {"w": [NAN]})
    flip_bit(tmp_path / "0/w/c.0", 0)
    flip_bit(tmp_path / "1/zarr.json", 200)
    with pytest.warns(zshard.ZshardWarning, match="step [01] is damaged") as warnings:
        found = runs.stats()
    assert (list(found), found.first_nonfinite, len(warnings)) == ([2], (2, "w"), 2)
    assert "damaged" in repr(found) and 0 not in found
    runs.delete(2)
    with pytest.raises(zshard.CorruptCheckpointError):
        runs.stats()


def test_the_plot_names_the_fastest_growth_and_marks_the_divergence(tmp_path):
    name = "_$\\bad$<b>\x1b"
    others = {f"h.{n}.w": [1, n] for n in range(9)}
    states = [{name: [0, value], **others} for value in (1, 40, NAN, NAN)]
    found, ax = run_of(tmp_path, *states).stats(), Figure(layout="constrained").subplots()
    assert found.plot(ax=ax) is ax
    ax.figure.savefig(io.BytesIO(), format="raw", dpi=30)
    crowd, grown, _, crosses = ax.lines
    assert np.isfinite(crowd.get_ydata()).sum() == 9 * 4
    np.testing.assert_equal(grown.get_ydata(), [1, 40, NAN, NAN])
    assert list(crosses.get_xdata()) == [2, 3] and ax.get_xlim()[1] >= 3
    assert ax.legend_.texts[1].get_text() == "_$\\bad$<b>\\x1b"
    assert "<b>" not in found._repr_html_() and "\x1b" not in repr(found)


def test_a_few_values_below_zero_are_marked_and_do_not_take_half_the_plot(tmp_path):
    weights = {f"h.{n}.w": [0, 2.0**-n] for n in range(21)}
    states = [{**weights, "bias": [bias] * 2, "counter": 1e9} for bias in (-1, 1)]
    ax = run_of(tmp_path, *states).stats().plot("max", ax=Figure().subplots())
    assert ax.get_yscale() == "log" and ax.get_ylim()[1] < 10
    assert ax.legend_.texts[-1].get_text() == "zero or less"
    assert list(ax.lines[-1].get_xdata()) == [0]
