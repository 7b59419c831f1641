"""LazyArray.hist and LazyArray.imshow."""

import re

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

import zshard
from tests.support import in_shards, noise, on_linux, peak_memory_of
from zshard.spec import dtypes

matplotlib.use("agg")

pytestmark = pytest.mark.filterwarnings("error")
NUMERIC = [name for name in dtypes.TORCH_NAMES if dtypes.named(name).family != "opaque"]
both_plots = pytest.mark.parametrize("plot", ["hist", "imshow"])


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture
def stored(path):
    def store(value, name="w"):
        zshard.save_sharded(path, {name: value}, overwrite=True)
        return zshard.open(path)[name]

    return store


def pixels(ax):
    """What is drawn inside the axes, as RGB."""
    ax.figure.canvas.draw()
    left, bottom, right, top = np.round(ax.bbox.extents).astype(int)
    return np.asarray(ax.figure.canvas.buffer_rgba())[::-1][bottom:top, left:right, :3]


def counts_and_edges(ax):
    return ax.patches[0].get_data()[:2]


def block_of(ax):
    title = ax.get_title().replace(",", "")
    return tuple(map(int, re.search(r"in each (\d+) × (\d+) block", title).groups()))


def test_a_histogram_equals_numpys_and_counts_what_it_leaves_out(stored):
    data = np.random.default_rng(0).normal(size=(700, 400)).astype("bfloat16")
    data[3, :2], data[600, 300] = np.nan, -np.inf
    values = data.astype("float64")
    ax = stored(in_shards(data, [350], [9])).hist(30)
    expected = np.histogram(values[np.isfinite(values)], 30)
    np.testing.assert_equal(counts_and_edges(ax), expected)
    assert "3 non-finite: 2 NaN, 1 infinite" in ax.get_title()


def test_each_bin_takes_as_many_integers_as_the_next(stored):
    counts, edges = counts_and_edges(stored(np.arange(-125, 127, dtype="int8").repeat(2)).hist())
    assert counts.tolist() == [6] * 84
    assert (edges[0], edges[-1]) == (-125.5, 126.5)


@pytest.mark.parametrize("dtype", NUMERIC)
def test_any_bits_of_any_dtype_are_all_accounted_for(stored, dtype):
    data = noise((40, 50), dtypes.named(dtype).numpy)
    with np.errstate(all="ignore"):
        wide = np.abs(data.astype("complex128")) if "complex" in dtype else data.astype("float64")
    w, is_finite = stored(data), np.isfinite(wide)
    left, right = plt.subplots(1, 2, figsize=(8, 4))[1]
    assert (w.hist(ax=left), w.imshow(ax=right)) == (left, right)
    assert counts_and_edges(left)[0].sum() == is_finite.sum()
    cells, label = right.images[0].get_array(), left.get_xlabel()
    np.testing.assert_array_equal(np.ma.getmaskarray(cells), ~is_finite)
    unit = float(label.partition("/")[2] or 1)
    np.testing.assert_allclose(cells.compressed(), wide[is_finite] / unit, atol=1e-300)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (np.array(3), "int64 scalar, only 3, all finite"),
        (np.zeros((0, 4)), "float64 0 × 4, no values"),
        (np.zeros(5), "only 0"),
        (np.full((2, 2), np.finfo("float64").min), "only -1.798e+308"),
        (np.array([-1.7e308, 1.7e308]), "from -1.7e+308 to 1.7e+308"),
        (np.array([5e-324, 1e-322]), "from 4.941e-324"),
        (np.array([1, 1 + 2e-16]), "from 1 to 1"),
        (np.array([2**63, 2**63 + 1], "uint64"), "9.223e+18"),
        (np.full((300, 3), np.nan), "900 NaN, 0 infinite"),
        (np.array([np.inf, -np.inf]), "0 NaN, 2 infinite"),
    ],
)
def test_odd_tensors_are_drawn_and_described(stored, data, said):
    w, (figure, (left, right)) = stored(data), plt.subplots(1, 2)
    assert said in w.hist(ax=left).get_title()
    assert said in w.imshow(ax=right).get_title()
    figure.draw_without_rendering()
    if np.isfinite(data).any():
        assert counts_and_edges(left)[0].sum() == right.images[0].get_array().count() == data.size


@pytest.mark.parametrize(
    ("shape", "cuts", "matrix"),
    [
        ((1001, 703), ([333, 500], [1, 350]), (1001, 703)),
        ((3, 211, 503), ([1], [100], [77]), (633, 503)),
        ((400, 50, 3, 3), ([], [7]), (400, 450)),
        ((300_007,), ([1000],), (1, 300_007)),
    ],
)
def test_each_cell_is_the_value_in_its_block_furthest_from_the_mean(stored, shape, cuts, matrix):
    data = np.random.default_rng(0).normal(1, 0.1, shape)
    ax = stored(in_shards(data, *cuts)).imshow()
    (tall, wide), cells = block_of(ax), ax.images[0].get_array()
    assert cells.shape == (-(-matrix[0] // tall), -(-matrix[1] // wide))
    padded = np.full((cells.shape[0] * tall, cells.shape[1] * wide), mean := data.mean())
    padded[: matrix[0], : matrix[1]] = data.reshape(matrix)
    blocks = padded.reshape(len(cells), tall, -1, wide).swapaxes(1, 2).reshape(*cells.shape, -1)
    furthest = np.abs(blocks - mean).argmax(-1, keepdims=True)
    np.testing.assert_array_equal(cells, np.take_along_axis(blocks, furthest, -1)[..., 0])


@pytest.mark.parametrize(
    ("place", "value"), [((0, 0), np.nan), ((-1, -1), -np.inf), ((0, -1), 50), ((517, 1203), 0)]
)
def test_one_odd_value_reaches_the_screen_even_on_small_axes(stored, place, value):
    data = np.ones((1001, 1499), "float32")
    data[place] = value
    ax = stored(data).imshow(ax=plt.subplots(figsize=(2, 1.5))[1])
    for ring in ax.collections:
        ring.remove()
    colours = matplotlib.colormaps["coolwarm"].with_extremes(bad="black")
    wanted = colours(float(value > 1) if np.isfinite(value) else np.nan, bytes=True)[:3]
    assert 0 < (pixels(ax) == wanted).all(-1).sum() < 50


@both_plots
def test_a_name_stays_text(stored, plot):
    ax = getattr(stored(np.ones(3), "$\\nonsense^$\x1b"), plot)()
    ax.figure.canvas.draw()
    assert ax.get_title().startswith("$\\nonsense^$\\x1b\n")


@both_plots
def test_what_is_not_numbers_is_refused_before_a_figure_is_made(stored, plot):
    with pytest.raises(zshard.UnsupportedValueError, match="no values to draw"):
        getattr(stored(np.array(["text"])), plot)()
    assert not plt.get_fignums()


@pytest.mark.parametrize("bins", [0, 2.5, "auto", [0, 1], 10**9])
def test_bad_bins_are_refused(stored, bins):
    with pytest.raises(zshard.UnsupportedValueError, match="bins="):
        stored(np.ones(3)).hist(bins)


@on_linux
@both_plots
def test_memory_does_not_grow_with_the_tensor(stored, plot):
    w = stored(np.ones((512, 2048)))
    w._array.store.read_threads = 2  # each has buffers of its own
    large = zshard.concatenate([w] * 16)
    getattr(w, plot)()
    assert peak_memory_of(getattr(large, plot)) < large.nbytes / 2
