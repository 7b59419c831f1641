"""average: the mean of several checkpoints, written as reshard writes one."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter

from zshard.browse.checkpoint import Checkpoint, contents_of
from zshard.cli.commands import resharded
from zshard.cli.folders import in_order
from zshard.cli.outcome import Outcome
from zshard.errors import CheckpointExistsError, UnsupportedValueError, listing, warn
from zshard.formats.contents import Contents
from zshard.formats.counters import names_in_models
from zshard.formats.roles import Roles
from zshard.jobs.average import average as average_job
from zshard.storage.locate import locate_output, second_options
from zshard.tree import trees
from zshard.tree.selection import Selection
from zshard.tree.trees import Tree


def average(args: Namespace) -> Outcome:
    if args.overwrite and args.dst_came_first:
        raise UnsupportedValueError(
            f"{args.dst!r} may be one of the checkpoints to average; with --overwrite, put "
            "--output after them"
        )
    target = locate_output(args.dst, second_options(args.dst_storage_options, args.storage_options))
    sources = [contents_of(path, args.storage_options) for path in args.path]
    urls = [source.store.url for source in sources]
    if target.url in urls:
        raise CheckpointExistsError(
            f"{target.where()} is one of the checkpoints to average; give --output another path"
        )
    _warn_of_a_glob([path.rstrip("/") for path in args.path], urls)
    if args.select is not None and (parts := _selected(sources, Selection(args.select))):
        sources, args.select = parts, None
    return resharded(average_job(map(Checkpoint, sources), args.weights), args)


def _warn_of_a_glob(paths: list[str], urls: list[str]) -> None:
    """`run/*` puts step 1000 before step 900, and also matches a link such as `latest`."""
    if twice := [url for url, times in Counter(urls).items() if times > 1]:
        warn(f"the paths name {listing(twice)} more than once, and it counts each time")
    elif paths == sorted(paths) != in_order(set(paths)):
        warn(
            "the paths are in alphabetical order, and not in the order of their numbers. Weights "
            f"go by that order, and all that is not averaged comes from {paths[-1]!r}"
        )


def _selected(sources: list[Contents], selection: Selection) -> list[Contents] | None:
    """Select before averaging, so that the sources need not agree in what is left out.

    None if that would hide what a tensor is, as leaving out a quantized weight's scale does.
    """
    wholes = [source.with_values(selection) for source in sources]
    parts = [*map(selection.prune, wholes[:-1]), selection.apply(wholes[-1])]
    if any(
        _special(whole, part) != _special(part, part)
        for whole, part in zip(wholes, parts, strict=True)
    ):
        return None
    return list(map(Contents.derived, sources, parts))


def _special(context: Tree, part: Tree) -> set[str]:
    """The tensors of a part that its context shows to be no ordinary weights."""
    roles = Roles(context, part, None)
    in_models = names_in_models(trees.name_of(path) for path, _ in trees.leaves(context))
    counters = roles.counters - {array.name for name, array in roles.arrays if name in in_models}
    special = {*counters, *roles.quantization.weights, *roles.quantization.companions}
    return special & {array.name for _, array in roles.arrays}
