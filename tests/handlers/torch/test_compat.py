"""Only compat.py uses torch's private names."""

import ast
import re

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "zshard"
COMPAT = PACKAGE / "handlers/torch/compat.py"
NAMED_TUPLE_API = {"_replace", "_asdict", "_fields", "_make"}
# Names that are stored in files, and are never looked up in torch.
STORED = {
    "browse/parts.py": {"_extra_state"},
    "spec/values.py": {"_metadata"},
    "handlers/torch/optimizers.py": {"_group"},
    "formats/deepspeed/reader.py": {"_extra_state"},
    "formats/dcp/folder.py": {"_shard", "_get_layout"},
    "formats/pickled/torch_save.py": {
        "_utils",
        "_tensor",
        "_rebuild_tensor",
        "_rebuild_from_type",
        "_rebuild_tensor_v2",
        "_rebuild_tensor_v3",
        "_rebuild_parameter",
        "_rebuild_parameter_with_state",
        "_rebuild_from_type_v2",
    },
}
TRANSFORMERS = {
    "_MAPPING_NAMES",
    "_adjust_missing_and_unexpected_keys",
    "_init_weights",
    "_keys_to_ignore_on_save",
}


def imported_paths(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def dotted_names(tree):
    """Imports from other packages, attributes of other objects, and strings that are names."""
    yield from (path for path in imported_paths(tree) if not path.startswith("zshard."))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") not in ("self", "cls"):
            yield node.attr
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            yield str(node.value)


def private_parts(name):
    return {part for part in name.split(".") if re.match(r"_[A-Za-z]", part)} - NAMED_TUPLE_API


def own_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            yield node.attr
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name


FILES = sorted(set(PACKAGE.rglob("*.py")) - {COMPAT})
IN_COMPAT = set().union(*map(private_parts, dotted_names(ast.parse(COMPAT.read_text()))))
OURS = {name for file in FILES for name in own_names(ast.parse(file.read_text()))}


def private_torch_names(source):
    """Those known to be torch's and, in a file that imports torch, any that are not zshard's."""
    tree = ast.parse(source)
    uses_torch = any("torch" in path.split(".") for path in imported_paths(tree))
    return {
        part
        for name in dotted_names(tree)
        for part in private_parts(name)
        if part in IN_COMPAT or name.startswith("torch.") or (uses_torch and part not in OURS)
    }


def test_no_other_file_uses_a_private_name_of_torch():
    found = {str(f.relative_to(PACKAGE)): private_torch_names(f.read_text()) for f in FILES}
    strays = {file: names - STORED.get(file, set()) - TRANSFORMERS for file, names in found.items()}
    assert {file: names for file, names in strays.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import torch._inductor", "_inductor"),
        ("def f():\n from torch.nn.modules.conv import _ConvNd", "_ConvNd"),
        ("import torch\ntorch._foreach_add_", "_foreach_add_"),
        ("from zshard.handlers.torch import tensors\ngetattr(t, '_grad_fn')", "_grad_fn"),
        ("is_a(t, 'torch._subclasses', 'FakeTensor')", "_subclasses"),
        ("self.tensor._local_tensor", "_local_tensor"),
        ("f'{prefix}_extra_state'", "_extra_state"),
    ],
)
def test_each_way_to_use_one_is_noticed(source, name):
    assert private_torch_names(source) == {name}
