"""Train on 2 CPU ranks, load on 3 and in one plain process, and check the results."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from model import Transformer, loss_on_batch

import zshard


def torchrun(ranks, script, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    on_cpu = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    subprocess.run([*command, Path(__file__).with_name(script), *arguments], check=True, env=on_cpu)


def heading(text):
    print(f"\n== {text}", flush=True)


def check(passed, claim):
    if not passed:
        sys.exit(f"FAILED: {claim}")
    print(f"checked: {claim}", flush=True)


with tempfile.TemporaryDirectory() as run:
    heading("Train under FSDP2 on 2 ranks")
    torchrun(2, "train_fsdp2.py", run, "--steps=20")
    checkpoint = zshard.open(f"{run}/20")
    print(checkpoint)
    check(checkpoint.verify().ok, "every stored byte matches its checksum")

    heading("Load in one plain process")
    model = Transformer().eval()
    untrained = loss_on_batch(model, 99, 0, "cpu").item()
    zshard.load_sharded(f"{run}/20", {"model": model})
    trained = loss_on_batch(model, 99, 0, "cpu").item()
    check(trained < untrained / 2, f"the loss falls from {untrained:.2f} to {trained:.2f}")

    heading("What 3 ranks read of the model")
    rows = zshard.Sharding({"dp": 3}, {"*": ["dp"]})
    print(checkpoint.plan(rows, select="model"))
    parts = [
        zshard.load_sharded(f"{run}/20", sharding=rows, rank=r, select="model") for r in range(3)
    ]
    joined = {
        name: torch.cat([part["model"][name] for part in parts]) for name in model.state_dict()
    }
    same = all(torch.equal(joined[name], weight) for name, weight in model.state_dict().items())
    check(same, "the three parts join to the same bits")

    heading("Resume under FSDP2 on 3 ranks, which warn that they cannot share 2 ranks' RNG states")
    torchrun(3, "train_fsdp2.py", run, "--steps=30")
    zshard.load_sharded(f"{run}/30", {"model": model})
    check(loss_on_batch(model, 99, 0, "cpu").item() < trained, "training went on from where it was")
    steps = zshard.open(f"{run}/30")["optim/state/head.weight/step"][()]
    check(steps == 30, "the optimizer has taken 30 steps")
