import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import ROOT


def notebook_case(file):
    downloads = "huggingface_hub" in file.read_text()
    return pytest.param(file, id=file.stem, marks=[pytest.mark.slow] if downloads else [])


@pytest.mark.parametrize("file", [*map(notebook_case, sorted(ROOT.glob("notebooks/*.ipynb")))])
def test_notebook_runs_and_shows_tables_and_plots(tmp_path, file, request):
    if ".visualize(" in file.read_text():
        request.getfixturevalue("graphviz")
    notebook = nbformat.read(file, as_version=4)
    NotebookClient(notebook, timeout=500, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert {"text/html", "image/png"} <= {
        kind for output in outputs for kind in output.get("data", ())
    }
    assert not any("ZshardWarning" in output.get("text", "") for output in outputs)
