import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT


@pytest.mark.parametrize(
    "file", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda file: file.stem
)
def test_notebook_runs_and_shows_tables_and_plots(tmp_path, file):
    notebook = nbformat.read(file, as_version=4)
    NotebookClient(notebook, timeout=500, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert {"text/html", "image/png"} <= {
        kind for output in outputs for kind in output.get("data", ())
    }
    assert not any("ZshardWarning" in output.get("text", "") for output in outputs)
