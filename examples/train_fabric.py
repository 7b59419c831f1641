"""A Lightning Fabric loop that resumes where it stopped.

python examples/train_fabric.py run --steps 20 --devices 2
"""

import argparse

import torch
from lightning_fabric import Fabric
from model import Transformer, loss_on_batch

import zshard

parser = argparse.ArgumentParser()
parser.add_argument("run", help="a folder or URL for checkpoints")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--devices", type=int, default=1)
args = parser.parse_args()

fabric = Fabric(accelerator="cuda" if torch.cuda.is_available() else "cpu", devices=args.devices)
fabric.launch()
device, rank = fabric.device, fabric.global_rank
torch.manual_seed(rank)
model = Transformer()
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=3e-3))

# In place of fabric.save and fabric.load. The wrapped objects go in as they are.
rng = (
    torch.cuda.default_generators[device.index]
    if device.type == "cuda"
    else torch.default_generator
)
state = {"model": model, "optim": optimizer, "rng": zshard.PerRank(rng), "step": 0}
runs = zshard.CheckpointManager(args.run, keep_last=2)
if runs.latest() is not None:
    runs.load(state)

for step in range(state["step"] + 1, args.steps + 1):
    loss = loss_on_batch(model, step, rank, device)
    fabric.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0 or step == args.steps:
        runs.save_async(step, {**state, "step": step})
        fabric.print(f"step {step}: loss {loss.item():.6f}", flush=True)

runs.wait()
