"""Today's zshard and a past commit's, side by side in one process."""

import ast
import compileall
import importlib
import io
import re
import subprocess
import sys
import sysconfig
import tarfile
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

_REPOSITORY = Path(__file__).resolve().parent.parent
_PAST = "zshard_past"


class Version(NamedTuple):
    label: str
    folder: Path  # of the package

    def imported(self):
        if (parent := str(self.folder.parent)) not in sys.path:
            sys.path.append(parent)
        package = importlib.import_module(self.folder.name)
        assert package.open  # the first use imports the rest, which must not happen on the clock
        return package


TODAY = Version("zshard", _REPOSITORY / "zshard")


def rename_imports(source):
    """Point a module's imports at the past package. Other strings stay, since files hold some."""
    lines = source.split("\n")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            old, new = r"\bfrom zshard\b", f"from {_PAST}"
        elif isinstance(node, ast.Import):
            old, new = r"\bimport zshard(?=\s*(#|$))", f"import {_PAST} as zshard"
        elif isinstance(node, ast.Call):
            old, new = r'(?<=import_module\(")zshard\b', _PAST
        else:
            continue
        lines[node.lineno - 1] = re.sub(old, new, lines[node.lineno - 1])
    return "\n".join(lines)


def _compile(sources):
    flags = "-std=gnu11 -O3 -fvisibility=hidden -shared -fPIC"
    output, headers = sources[0].with_name("_compiled.abi3.so"), sysconfig.get_path("include")
    subprocess.run(["cc", *flags.split(), "-I", headers, "-o", output, *sources], check=True)


def unpack(commit, folder):
    """A commit's package, under another name. Raises LookupError if git does not have it."""
    command = ["git", "-C", _REPOSITORY, "archive", "--end-of-options", f"{commit}:zshard"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        raise LookupError(f"git has no zshard at {commit}: {archive.stderr.decode().strip()}")
    past = Version(f"zshard at {commit}", Path(folder, _PAST).resolve())
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(past.folder, filter="data")
    for file in past.folder.rglob("*.py"):
        file.write_text(rename_imports(file.read_text()))
    if sources := list(past.folder.glob("engine/kernel/*.c")):
        _compile(sources)
    for version in (TODAY, past):  # or a new process would compile lazy imports on the clock
        compileall.compile_dir(version.folder, quiet=1)
    return past


@contextmanager
def running_only(version, versions):
    """Assert that the block, with the threads it starts, runs this version's code and no other's.

    Threads that outlive the block stay slow, so time nothing in the process afterwards.
    """
    files = set()

    def record(frame, event, argument):
        files.add(frame.f_code.co_filename)

    threading.setprofile(record)
    sys.setprofile(record)
    try:
        yield
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    folders = {folder for file in files.copy() for folder in Path(file).resolve().parents}
    ran = [each.label for each in versions if each.folder in folders]
    assert ran == [version.label], f"{version.label} ran the code of {ran}"
