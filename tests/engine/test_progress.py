"""Progress bars in a real kernel."""

import nbformat
from nbclient import NotebookClient

from notebooks.run import executed

SETUP = """
import numpy as np
import zshard
from zshard.engine import progress
progress._REDRAW_SECONDS = 0
"""
ASKED = "zshard.save_sharded('c', {'w': np.ones(3 << 20)}, progress=True);"
QUICK = """
progress._QUIET_SECONDS = 1000
zshard.load_sharded('c');
"""
LONG = """
progress._QUIET_SECONDS = 0
zshard.load_sharded('c');
"""
FAILED = """
try:
    with progress.reporting(True, 'copy', 4096) as advance:
        advance(1024)
        raise KeyError
except KeyError:
    pass
"""


class Recorder(NotebookClient):
    def process_message(self, message, cell, index):
        if message["msg_type"] in ("display_data", "update_display_data"):
            cell.setdefault("drawn", []).append(message["content"]["data"].get("text/html", ""))
        return super().process_message(message, cell, index)


def test_a_bar_is_one_ordinary_output_that_leaves_a_line_at_most(tmp_path):
    cells = [nbformat.v4.new_code_cell(code) for code in (SETUP, ASKED, QUICK, LONG, FAILED)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    executed(notebook, Recorder, timeout=150, resources={"metadata": {"path": tmp_path}})
    _, asked, quick, long, failed = notebook.cells
    for cell in (asked, long):
        assert [output.output_type for output in cell.outputs] == ["display_data"]
        assert any(f'<progress max="{24 << 20}" value="{24 << 20}"' in bar for bar in cell.drawn)
    assert list(asked.outputs[0].data) == ["text/plain"]
    assert asked.outputs[0].data["text/plain"].startswith("save: 24.00 MiB in ")
    assert quick.outputs == []
    assert not any(long.outputs[0].data.values())
    assert failed.outputs[0].data["text/plain"].startswith("copy: 1.00 kiB of 4.00 kiB in ")
