"""A Hugging Face Accelerate loop that resumes where it stopped.

accelerate launch examples/train_accelerate.py run --steps 20
"""

import argparse

import torch
from accelerate import Accelerator
from model import Transformer, loss_on_batch

import zshard

parser = argparse.ArgumentParser()
parser.add_argument("run", help="a folder or URL for checkpoints")
parser.add_argument("--steps", type=int, default=20)
args = parser.parse_args()

accelerator = Accelerator()
device, rank = accelerator.device, accelerator.process_index
torch.manual_seed(rank)
model = Transformer()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)

# In place of accelerator.save_state and load_state. The prepared objects go in as they are.
on_gpu = device.type == "cuda"
rng = (
    torch.cuda.default_generators[torch.cuda.current_device()]
    if on_gpu
    else torch.default_generator
)
state = {
    "model": model,
    "optim": optimizer,
    "sched": schedule,
    "rng": zshard.PerRank(rng),
    "step": 0,
}
if accelerator.scaler is not None:
    state["scaler"] = accelerator.scaler
runs = zshard.CheckpointManager(args.run, keep_last=2)
if runs.latest() is not None:
    runs.load(state)

while state["step"] < args.steps:
    loss = loss_on_batch(model, state["step"], rank, device)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    state["step"] += 1
    if state["step"] % 10 == 0 or state["step"] == args.steps:
        runs.save_async(state["step"], state)
        accelerator.print(f"step {state['step']}: loss {loss.item():.6f}", flush=True)

runs.wait()
accelerator.end_training()
