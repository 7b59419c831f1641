"""What `make gpu` runs, as far as it can run without a GPU. No time is judged here."""

import os
import re
import subprocess
import sys

from benchmarks import gpu
from tests.support import ROOT


def test_the_benchmark_times_every_contender(tmp_path, capsys):
    gpu.main(
        ["--device=cpu", "--workloads=tiny", "--ranks=2", "--rounds=1", f"--folder={tmp_path}"]
    )
    output = capsys.readouterr().out
    lines = dict(line.removeprefix("tiny: ").split(": ", 1) for line in output.splitlines())
    for what, peers in {
        "async save, time blocked": ["DCP", "DCP, kept stager", gpu.BARE],
        "durable save": ["DCP", "safetensors"],
        "cached load": ["DCP", "safetensors", gpu.BARE],
    }.items():
        for contender in ("zshard", *peers):
            assert re.search(rf"{contender} [\d.e-]+ s", lines[what])
    assert not list(tmp_path.iterdir())


def test_with_no_gpu_it_fails_and_says_why():
    run = subprocess.run(
        ["make", "gpu", f"GPU_PYTHON={sys.executable}"],
        cwd=ROOT,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert run.returncode
    assert re.search(r"need a CUDA GPU, and torch \S+ finds none", run.stderr)
