"""FSDP2 training that resumes where it stopped, on any number of CPU or GPU ranks.

On SIGTERM it saves the step that it is at, and ends.

torchrun --standalone --nproc-per-node 2 examples/train_fsdp2.py run --steps 20
torchrun --standalone --nproc-per-node 3 examples/train_fsdp2.py run --steps 40
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from model import Transformer, loss_on_batch
from torch.distributed.fsdp import fully_shard

import zshard

parser = argparse.ArgumentParser()
parser.add_argument("run", help="a folder or URL for checkpoints")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    device, rng = "cuda", torch.cuda.default_generators[torch.cuda.current_device()]
else:
    device, rng = "cpu", torch.default_generator
dist.init_process_group("nccl" if device == "cuda" else "gloo")
rank = dist.get_rank()

torch.manual_seed(0)
model = Transformer().to(device)
for module in (*model.layers, model):
    fully_shard(module)
torch.manual_seed(rank)  # each rank its own dropout
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

state = {
    "model": model,
    "optim": optimizer,
    "sched": schedule,
    "rng": zshard.PerRank(rng),
    "step": 0,
}
runs = zshard.CheckpointManager(
    args.run, keep_last=2, keep_best=1, metric="loss", every=10, signals=[signal.SIGTERM]
)
if runs.latest() is not None:
    runs.load(state, fallback=True)

while state["step"] < args.steps and not runs.preempted:
    loss = loss_on_batch(model, state["step"], rank, device)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    state["step"] += 1
    if runs.due(state["step"]) or state["step"] == args.steps:
        runs.save_async(state["step"], state, metrics={"loss": loss})
        if rank == 0:
            print(f"step {state['step']}: loss {loss.item():.6f}", flush=True)

runs.wait()
dist.destroy_process_group()
