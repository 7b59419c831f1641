"""Runs each notebook and saves its outputs in it: `make notebooks`."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def executed(file):
    notebook = nbformat.read(file, as_version=4)
    return NotebookClient(notebook, timeout=500, record_timing=False).execute()


if __name__ == "__main__":
    for file in sys.argv[1:] or sorted(Path(__file__).parent.glob("*.ipynb")):
        nbformat.write(executed(file), file)
