"""Each example, stopped and resumed, ends exactly where an uninterrupted run does."""

import os
import subprocess
import sys

import pytest

import zshard
from tests.support import ROOT

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
FORKED = ["--start-method=fork", "--run-path"]  # so that the ranks need not import torch again
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "ACCELERATE_USE_CPU": "1", "OMP_NUM_THREADS": "1"}
ENVIRONMENT = {**os.environ, **ON_CPU, "PYTHONPATH": str(ROOT / "examples")}


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("fsdp2", []),
        pytest.param("accelerate", [], marks=pytest.mark.slow),
        pytest.param("fabric", ["--devices=2"], marks=pytest.mark.slow),
    ],
)
def test_example_resumes_exactly(tmp_path, script, flags):
    def train():
        command = [
            *TORCHRUN,
            *FORKED,
            ROOT / f"examples/train_{script}.py",
            tmp_path / "run",
            "--steps=13",
            *flags,
        ]
        done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "ZshardWarning" not in done.stderr
        return [line for line in done.stdout.splitlines() if line.startswith("step")]

    _, last = train()
    (tmp_path / "run/13").rename(tmp_path / "uninterrupted")
    assert train() == [last]
    assert zshard.diff(tmp_path / "uninterrupted", tmp_path / "run/13").equal
    checkpoint = zshard.open(tmp_path / "run/13")
    assert checkpoint.world_size == 2
    assert {"model/head.weight", "optim/state/head.weight/exp_avg"} <= set(checkpoint)


@pytest.mark.slow
def test_sigterm_to_torchrun_saves_a_last_step(tmp_path):
    """Not forked, since those ranks would inherit torchrun's own handler, which raises."""
    command = [*TORCHRUN, ROOT / "examples/train_fsdp2.py", tmp_path, "--steps=100000"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as torchrun:
        try:
            first = torchrun.stdout.readline()
        finally:
            torchrun.terminate()
        *_, last = torchrun.stdout
    runs = zshard.CheckpointManager(tmp_path)
    assert first.startswith("step 10:") and last.startswith(f"step {runs.latest()}:")
    assert runs.load(step=runs.latest(), select="step")["step"] > 10
