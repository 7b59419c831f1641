"""Runs each notebook and saves its outputs in it: `make notebooks`."""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config


def executed(notebook, client=NotebookClient, timeout=500, **options):
    # Unix sockets, since another process can take a TCP port before the kernel has bound it.
    with tempfile.TemporaryDirectory() as sockets:
        config = Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"})
        runner = client(notebook, config=config, timeout=timeout, record_timing=False, **options)
        return runner.execute()


if __name__ == "__main__":
    for file in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        nbformat.write(executed(nbformat.read(file, as_version=4)), file)
