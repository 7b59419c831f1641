import nbformat
import pytest

from notebooks.run import executed
from tests.support import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def check_outputs(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    kinds = {kind for output in outputs for kind in output.get("data", ())}
    assert {"text/html", "image/png"} <= kinds
    assert not any("ZshardWarning" in output.get("text", "") for output in outputs)
    return outputs


@pytest.mark.parametrize("file", NOTEBOOKS, ids=lambda file: file.stem)
def test_a_notebook_is_committed_with_its_outputs(file):
    notebook = nbformat.read(file, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)), "run 'make notebooks'"
    assert [each for each in check_outputs(notebook) if each.get("name") == "stderr"] == []


@pytest.mark.parametrize(
    "file",
    [NOTEBOOKS[0], *(pytest.param(file, marks=pytest.mark.slow) for file in NOTEBOOKS[1:])],
    ids=lambda file: file.stem,
)
def test_a_notebook_runs(file, graphviz):
    check_outputs(executed(nbformat.read(file, as_version=4)))
