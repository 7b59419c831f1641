"""What a notebook shows."""

import itertools
import re
from html.parser import HTMLParser

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zshard
from tests.support import in_shards
from zshard.browse.display import Display, Section
from zshard.browse.folding import fold

matplotlib.use("agg")
HOSTILE = [
    "<script>alert(1)</script>",
    "[red]x",
    '"><img src=x onerror=y>',
    r"$\bad{$",
    r"\(x\) $$y$$",
    "</svg></details>{1…2}&amp;",
    "\x1b[31m\u202e",
]


TAGS = {"div", "style", "p", "strong", "small", "span", "b", "bdi", "br", "wbr", "code", "svg"}
TAGS |= {"path", "details", "summary", "table", "thead", "tbody", "tr", "th", "td"}
ATTRIBUTES = {"class", "dir", "open", "style", "width", "height", "d", "stroke", "fill"}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.runs = [], [], []
        self.feed(re.sub("<style>.*?</style>", "", html, count=1))
        self.text = "".join(self.runs)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.runs.append(data)


def assert_only_text(html, name):
    page = Page(html)
    assert set(page.tags) <= TAGS
    assert {key for key, _ in page.attributes} <= ATTRIBUTES | {"fill-opacity"}
    assert all(re.fullmatch(r"[\w .:%-]*", value or "") for _, value in page.attributes)
    assert (name if name.isprintable() else r"\x1b[31m\u202e") in page.text
    assert page.text.replace("\N{EN SPACE}", "").isprintable()
    # MathJax needs a whole formula in one run of text.
    assert all(len(run) == 1 for run in page.runs if "$" in run or "\\" in run)


@pytest.mark.parametrize("name", HOSTILE)
def test_names_and_attributes_stay_text(tmp_path, path, name):
    state = {name: np.ones((4, 4)), "value": name, f"{name}!": {"a.weight": np.ones(2)}}
    zshard.save_sharded(path, state, attrs={name: name})
    zshard.save_sharded(tmp_path / "other", {name: np.zeros((4, 4))})
    checkpoint = zshard.open(path)
    plan = checkpoint.plan(zshard.Sharding({name: 2}, {"*": [name]}))
    shown = [checkpoint, checkpoint[name], plan, plan.overlaps(name)]
    shown.append(zshard.diff(path, tmp_path / "other"))
    next(path.rglob("c.0.0")).unlink()
    for thing in [*shown, checkpoint.verify()]:
        forms = thing._repr_mimebundle_()
        assert_only_text(forms["text/html"], name)
        assert (repr(thing) + forms["text/plain"]).replace("\n", "").isprintable()
    for axes in (checkpoint[name].plot(), plan.plot(name)):
        axes.figure.canvas.draw()
        assert not axes.title.get_parse_math()
    plt.close("all")


@pytest.mark.parametrize("name", HOSTILE)
def test_every_place_in_a_view_takes_only_text(name):
    sections = [Section(name, name, [[name, name]]), Section(name, name, [[name]], header=[name])]
    view = Display(name, [(name, name)], ["name", name], [[name, name]], sections, [(name, name)])
    assert_only_text(view.html(), name)
    assert view.text().replace("\n", "").isprintable()


def test_a_long_name_can_wrap_without_styles():
    page = Page(Display("W" * 300, (), ["name"], [["a.b" * 100], ["W" * 5000]]).html())
    assert max(map(len, page.runs)) <= 40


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
    unfolded = checkpoint._display(folded=False).html()
    assert len(unfolded) < 100_000
    assert "… and 2,700 more rows" in unfolded


def test_a_plan_lists_its_patterns_apart_from_the_tensors(path):
    zshard.save_sharded(path, {name: np.ones((4, 2)) for name in ("a.0", "a.1", "b")})
    plan = zshard.open(path).plan(zshard.Sharding({"x": 2}, {"a.*": ["x"]}))
    assert [row[:5] for row in plan._display().rows] == [
        ["a.{0,1}", 2, ["x"], "4 × 2", "2 × 2"],
        ["b", 1, "replicated", "4 × 2", "4 × 2"],
    ]
    assert re.search(r"a\.\* +\['x'\] for 2 tensors", repr(plan))
    assert "a.*['x']2" in Page(plan._repr_html_()).text


def test_a_long_section_leaves_rows_for_the_others():
    sizes = {"long": 1000, "short": 4, "longer": 2000}
    sections = [Section(title, "", [[title]] * size) for title, size in sizes.items()]
    runs = Page(Display("", (), ["name"], (), sections).html(most=24)).runs
    assert [runs.count(title) - 1 for title in sizes] == [10, 4, 10]


@pytest.mark.parametrize(
    ("numbers", "label"),
    [
        ([*range(4), *range(5, 12)], "{0…3,5…11}"),
        ([2, 0, 1], "{0,1,2}"),
        (range(1, 24, 2), "{1…23 by 2}"),
        ([0, 2, 4, 6, 8, 11], "{0,2,4,6,8,11}"),
        (["08", "09", "10", "11"], "{08…11}"),
        (["1", "2", "03", "4", "5"], "{1,2,03,4,5}"),
        (["9" * 5000], "9" * 5000),
    ],
    ids=range(7),
)
def test_a_label_shows_its_gaps(numbers, label):
    assert list(fold({f"h.{n}.w": None for n in numbers})) == [f"h.{label}.w"]


def test_a_missing_expert_shows_in_both_forms(path):
    pairs = set(itertools.product(range(6), range(8))) - {(5, 3)}
    zshard.save_sharded(path, {f"{n}.e{e}": np.ones(1) for n, e in pairs}, layout="packed")
    checkpoint = zshard.open(path)
    for text in (repr(checkpoint), Page(checkpoint._repr_html_()).text):
        assert "{0…4}.e{0…7}" in text
        assert "5.e{0,1,2,4…7}" in text


def names_in(label):
    def numbers(span):
        for run in span.split(","):
            first, last, step = re.fullmatch(r"(\d+)(?:…(\d+))?(?: by (\d+))?", run).groups()
            yield from map(str, range(int(first), int(last or first) + 1, int(step or 1)))

    pieces = re.split(r"\{(.*?)\}", label)
    choices = [numbers(piece) if at % 2 else [piece] for at, piece in enumerate(pieces)]
    return sorted(map("".join, itertools.product(*choices)))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(*[st.sets(st.integers(0, n), min_size=1) for n in (60, 5, 1)]), max_size=3)
)
def test_labels_stand_for_exactly_the_names(blocks):
    names = {"a{}.b{}.c{}".format(*at) for block in blocks for at in itertools.product(*block)}
    folded = fold(dict.fromkeys(sorted(names)))
    assert sorted(itertools.chain(*folded.values())) == sorted(names)
    assert all(names_in(label) == sorted(members) for label, members in folded.items())


def test_the_picture_of_a_grid_is_to_scale_and_bounded(path):
    state = {"w": in_shards(np.ones((100, 50)), [25], [10, 30]), "empty": np.ones((0, 3))}
    state["fine"] = in_shards(np.ones(400), range(1, 400))
    zshard.save_sharded(path, state, layout="packed")
    checkpoint = zshard.open(path)

    def lines(thing):
        return [d for key, d in Page(thing._repr_html_()).attributes if key == "d"]

    assert lines(checkpoint["w"]) == ["M.5 .5h63v127H.5zM12.5 0v128M37.5 0v128M0 31.5h64"]
    assert 20 < lines(checkpoint["fine"])[0].count("M") <= 43
    assert lines(checkpoint["empty"]) == []
    assert len(lines(checkpoint)) == 2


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
    assert labels == {"rank 0\n+1 more": (2, 5), "rank 1\n+1 more": (6, 5)}
    assert plan.plot("bias").get_xlim() == (0, 3)
    with pytest.raises(zshard.UnsupportedValueError, match="nothing to draw"):
        checkpoint["s"].plot()
    plt.close("all")
