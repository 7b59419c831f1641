"""Writes api.md from the docstrings: `make docs`."""

import inspect
import re
from functools import cached_property
from operator import attrgetter
from pathlib import Path

import zshard
import zshard.integrations.transformers
from zshard.browse.stats import Stats
from zshard.engine.statistics import TensorStats
from zshard.runs.stats import RunStats

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Only these names, the [frameworks' classes](frameworks.md) and
[the command's flags](command.md) are public. Every path may be a string, a `Path` or a
URL, and every source an opened `Checkpoint` too. [Errors](guarantees.md#errors) have a table of
their own.

<!-- Written by `make docs`. Change the docstrings, not this page. -->
"""
SECTIONS = {
    "Saving and loading": "save_sharded save_sharded_async SaveReport load_sharded "
    "CheckpointManager",
    "Describing a state": "Sharding Fused Sharded PerRank Merged Trainable",
    "Looking": "open Checkpoint LazyArray Plan VerifyReport diff DiffReport Difference",
    "Statistics": "Stats TensorStats RunStats",
    "Views": "concatenate stack average",
    "Batch jobs": "reshard export scatter copy delete",
    "Other libraries": "dcp.Writer dcp.Reader register_zarr_dtypes "
    "integrations.transformers.to_hub_names",
}
# zshard makes these, so their constructors are not public.
RESULTS = {
    "SaveReport",
    "Checkpoint",
    "LazyArray",
    "Plan",
    "VerifyReport",
    "DiffReport",
    "Difference",
}
# These results have no name in `zshard`.
UNNAMED = {kind.__name__: kind for kind in (Stats, TensorStats, RunStats)}


def signature(name, function):
    declared = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in declared if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def prose(thing):
    """A docstring as Markdown, with its Args or Attributes as a table."""
    text, *listed = re.split(r"\n+(Args|Attributes):\n", inspect.getdoc(thing))
    if not listed:
        return text
    rows = re.findall(r"(?m)^    (\w+): (.*(?:\n {8}.*)*)", listed[1])
    header = f"| {'argument' if listed[0] == 'Args' else 'attribute'} | |\n|---|---|"
    return "\n".join([text, "", header, *(f"| `{n}` | {' '.join(t.split())} |" for n, t in rows)])


def members(kind):
    for name, member in vars(kind).items():
        is_property = isinstance(member, property | cached_property)
        if name[0] != "_" and (is_property or inspect.isfunction(member)) and member.__doc__:
            label = name if is_property else signature(name, member)
            yield f"| `.{label}` | {' '.join(member.__doc__.split())} |"


def entry(name):
    thing = UNNAMED.get(name) or attrgetter(name)(zshard)
    parts = [f"### {name}"]
    if name not in RESULTS | UNNAMED.keys():
        parts.append(f"`zshard.{signature(name, thing)}`")
    parts.append(prose(thing))
    # The DCP back ends' methods are for DCP to call.
    if inspect.isclass(thing) and "." not in name and (rows := list(members(thing))):
        parts.append("\n".join(["| member | |", "|---|---|", *rows]))
    return "\n\n".join(parts) + "\n"


def reference():
    parts = [INTRODUCTION]
    for title, names in SECTIONS.items():
        parts += [f"## {title}\n", *map(entry, names.split())]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(reference())
