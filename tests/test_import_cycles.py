"""The check for import cycles in `make lint`, on a package with one planted in it."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(
    ("importer", "statement"),
    [
        ("a.b.first", "import made.a.b.second"),
        ("a.b.first", "def later():\n    from made.a.b import second"),
        ("a.b.first", "if TYPE_CHECKING:\n    from . import second"),
        ("a.__init__", "import made.a.b.second"),
        ("top", "import made.a.b.second"),
    ],
)
def test_a_planted_cycle_fails_the_check(tmp_path, importer, statement):
    def write(module, text):
        (tmp_path / "made" / f"{module.replace('.', '/')}.py").write_text(f"{text}\n")

    def check():
        command = [sys.executable, ROOT / ".ci/import_cycles.py", "made"]
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    (tmp_path / "made/a/b").mkdir(parents=True)
    for module in ("__init__", "top", "a.__init__", "a.b.__init__", "a.b.first"):
        write(module, "")
    write("a.b.second", "import made.top, made.a, made.a.b.first")
    assert check().returncode == 0
    write(importer, statement)
    failed = check()
    assert failed.returncode == 1
    assert f"made.a.b.second -> made.{importer.removesuffix('.__init__')}" in failed.stderr
