"""What a notebook shows."""

from html.parser import HTMLParser

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

import zshard
from tests.support import in_shards

matplotlib.use("agg")
HOSTILE = [
    "<script>alert(1)</script>",
    "[red]x",
    '"><img src=x onerror=y>',
    r"$\bad{$",
    "\x1b[31m\u202e",
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("name", HOSTILE)
def test_names_and_attributes_stay_text(tmp_path, path, name):
    zshard.save_sharded(path, {name: np.ones((4, 4)), "value": name}, attrs={name: name})
    zshard.save_sharded(tmp_path / "other", {name: np.zeros((4, 4))})
    checkpoint = zshard.open(path)
    plan = checkpoint.plan(zshard.Sharding({name: 2}, {"*": [name]}))
    shown = [checkpoint, checkpoint[name], plan, zshard.diff(path, tmp_path / "other")]
    next(path.glob("*/c.0.0")).unlink()
    for thing in [*shown, checkpoint.verify()]:
        page = Page(thing._repr_html_())
        assert set(page.tags) <= {
            "div",
            "style",
            "strong",
            "table",
            "thead",
            "tbody",
            "tr",
            "th",
            "td",
        }
        assert (name if name.isprintable() else r"\x1b[31m\u202e") in page.text
        assert repr(thing).replace("\n", "").isprintable()
    for axes in (checkpoint[name].plot(), plan.plot(name)):
        axes.figure.canvas.draw()
        assert not axes.title.get_parse_math()
    plt.close("all")


def test_3000_tensors_fold_into_a_few_rows(path):
    parts = ("gate", "up", "down")
    names = [
        f"layers.{n}.experts.{e}.{part}" for n in range(50) for e in range(20) for part in parts
    ]
    zshard.save_sharded(path, {name: np.ones(2) for name in names}, layout="packed")
    checkpoint = zshard.open(path)
    for thing in (checkpoint, checkpoint.plan(zshard.Sharding({"x": 2}, {"*": ["x"]}))):
        page = Page(thing._repr_html_())
        assert page.tags.count("tr") < 10
        assert "layers.{0…49}.experts.{0…19}.up1000" in page.text


def test_plots_show_the_grid_and_the_target_shards(path):
    zshard.save_sharded(
        path,
        {"w": in_shards(np.ones((2, 10, 8)), [], [4, 7]), "bias": np.ones(3), "s": np.array(1)},
    )
    checkpoint = zshard.open(path)
    axes = checkpoint["w"].plot()
    assert (list(axes.get_yticks()), axes.get_ylabel(), axes.get_xlabel()) == (
        [0, 4, 7, 10],
        "dim 1",
        "dim 2",
    )
    plan = checkpoint.plan(zshard.Sharding({"dp": 2, "tp": 2}, {"w": [None, None, "tp"]}))
    labels = {text.get_text(): text.get_position() for text in plan.plot("w").texts}
    assert labels == {"rank 0 +1": (2, 5), "rank 1 +1": (6, 5)}
    assert plan.plot("bias").get_xlim() == (0, 3)
    with pytest.raises(zshard.UnsupportedValueError, match="nothing to draw"):
        checkpoint["s"].plot()
    plt.close("all")
