"""Which side of a diff holds a NaN, and how its view folds."""

import math
import re

import ml_dtypes
import numpy as np
import pytest

import zshard
from tests.support import in_shards


@pytest.fixture
def diff(tmp_path):
    def diff(first, second, **options):
        zshard.save_sharded(tmp_path / "a", first)
        zshard.save_sharded(tmp_path / "b", second)
        return zshard.diff(tmp_path / "a", tmp_path / "b", **options)

    return diff


def table(report, folded=True):
    lines = report._display(folded).text().split("\n\n")[1].splitlines()
    return [re.split(r"  +", line) for line in lines]


def test_the_side_that_holds_a_nan_or_an_infinity(diff, where):
    nan, inf = math.nan, math.inf
    cases = {
        "first": ([nan, 1], [1, 1]),
        "second": ([1, 1], [1, nan]),
        "both": ([nan, 1], [1, nan]),
        None: ([1, 1], [1, 2]),
    }
    kinds = ["f2", "f4", "f8", "c8", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    first, second, expected = {}, {}, {}

    def add(name, side, a, b):
        first[name], second[name], expected[name] = a, b, side

    for kind in map(np.dtype, kinds):
        for side, pair in cases.items():
            add(f"{side}-{kind}", side, *(np.array(each, kind) for each in pair))
    masked = np.zeros((2, 300_000), "f4")
    masked[0, 0] = -inf
    moved = masked.copy()
    moved[1, -1] = 1
    add("mask", "both", in_shards(masked, [2]), moved)
    add("overflowed", "second", np.array([1e6], "f4"), np.array([inf], "f2"))
    add("far apart", None, np.array([1e308]), np.array([-1e308]))
    add("integers", None, np.arange(2), np.arange(2) + 1)
    add("0-d", "first", np.array(-inf), np.array(1.0))
    add("loss", "second", 1.5, nan)
    add("scalar", "first", ml_dtypes.bfloat16(nan), np.str_("nan"))
    add("reshaped", None, np.array([nan]), np.array([nan, nan]))
    alike = {"alike": np.array([nan])}

    report = diff(first | alike, second | alike, **where)

    assert {name: d.nonfinite for name, d in report.differences.items()} == expected
    assert (report.differences["mask"].max_abs, report.same) == (1, ["alike"])
    as_release_1_gave = zshard.Difference("data", "1 of 1 element", 1, inf, inf)
    assert report.differences["0-d"] == as_release_1_gave


def test_layers_fold_and_the_worst_keeps_its_name(diff):
    first = {f"h.{n}.{part}": np.full(4, 2.0) for n in range(12) for part in ("w", "b")}
    second = {name: w + 1 for name, w in first.items()}
    second["h.11.w"] += 9
    second["h.3.w"][0] = 2
    second["h.0.w"][0] = np.nan
    first |= {f"old.{n}": n for n in range(5)}

    report = diff(first, second)

    assert repr(report).startswith("29 differences\n")
    assert table(report) == [
        ["name", "count", "difference", "max abs", "relative", "NaN or inf in"],
        ["h.0.w", "1", "4 of 4 elements", "inf", "inf", "second"],
        ["old.{0…4}", "5", "only in the first"],
        ["h.11.w", "1", "4 of 4 elements", "10", "5"],
        ["h.{1…10}.w", "10", "4 of 4 elements at most", "≤ 1", "≤ 0.5"],
        ["h.{0…11}.b", "12", "4 of 4 elements", "1", "0.5"],
    ]
    assert sorted(row[0] for row in table(report, folded=False)[1:]) == sorted(first)


def test_layers_that_differ_in_other_ways_are_not_folded_together(diff):
    first = {f"h.{n}": np.ones(2, "f4") for n in range(4)}
    changed = [np.ones(2, "f2"), np.ones(2, "f8"), np.ones(3, "f4"), np.zeros(2, "f4")]
    rows = table(diff(first, dict(zip(first, changed, strict=True))))
    assert rows[0] == ["name", "difference", "max abs", "relative"]
    assert [row[0] for row in rows[1:]] == ["h.2", "h.3", "h.0", "h.1"]
