"""The chart of loads in docs/performance.md."""

from statistics import median

import matplotlib
from matplotlib.figure import Figure

from benchmarks.round_trips import LOADS

_COLOURS = {"zshard": "#1f6feb", "zshard, packed": "#1f6feb", "floor": "#d0d7de"}


def draw(results, workloads, file):
    """A bar for each contender's median, and a line from its fastest round to its slowest."""
    times = {result.what: result.times for result in results if result.times}
    figure = Figure(figsize=(10, 5), layout="constrained")
    rows = figure.subplots(len(workloads), len(LOADS), sharey=True, squeeze=False)
    for name, row in zip(workloads, rows, strict=True):
        for panel, axes in zip(LOADS.values(), row, strict=True):
            axes.set_title(what := f"{name}: {panel}", fontsize=10, loc="left")
            for peer, rounds in reversed(times[what].items()):
                axes.barh(peer, median(rounds), color=_COLOURS.get(peer, "#8c959f"))
                axes.hlines(peer, min(rounds), max(rounds), color="black", linewidth=0.8)
                axes.text(max(rounds), peer, f" {median(rounds):.2f}", va="center", fontsize=8)
            axes.margins(x=0.15)
            axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("seconds on 2 ranks: the median, and the range of the rounds", fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "zshard"}):
        figure.savefig(file, metadata={"Date": None})
