"""Incremental saves: of a LoRA fine-tune, and of a state in which everything changes."""

import gc
import os
import shutil
from functools import partial
from itertools import chain
from stat import S_ISREG
from statistics import median

import torch

import zshard
from benchmarks.measure import Result, in_turn, medians, on_ranks, ratio, seconds
from benchmarks.workloads import Workload, bits

MEASUREMENTS = ["lora", "changed"]
STEPS = 10
_LAYOUTS = ("plain", "packed")
_LORA_ROUNDS, _CHANGED_ROUNDS = 3, 5
_FRESH = 1 << 30
# Layers, widths, heads and vocabulary.
_MODELS = {"SmolLM2-135M": (30, 576, 1536, 9, 3, 49152), "tiny": (1, 64, 128, 2, 1, 256)}


def with_lora(model):
    """A training state, with PEFT's defaults: rank 8, on the query and value projections."""
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return {"model": model, "optim": torch.optim.AdamW(trained, lr=1e-3), "step": 0}


def train(state):
    tokens = torch.arange(8)[None] + state["step"]
    state["model"](input_ids=tokens, labels=tokens).loss.backward()
    state["optim"].step()
    state["optim"].zero_grad()
    state["step"] += 1


def _llama(layers, hidden, ffn, heads, kv_heads, vocabulary):
    import transformers

    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=ffn,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def space(folder):
    """The bytes in its files, and in the disk's blocks with its folders too. A file counts once."""
    paths = (f"{root}/{name}" for root, *names in os.walk(folder) for name in chain(*names))
    found = {status.st_ino: status for status in map(os.stat, paths)}.values()
    in_files = sum(status.st_size for status in found if S_ISREG(status.st_mode))
    return in_files, sum(status.st_blocks * 512 for status in found)


def _fine_tune(folder, state, layout, steps=STEPS):
    """Each save's seconds, and the run's space after it."""
    runs, saves = zshard.CheckpointManager(folder, incremental=True), []
    for step in range(steps):
        train(state)
        elapsed = seconds(
            partial(runs.save, step, state, layout=layout),
            fresh=_FRESH if not step else _FRESH >> 3,
        )
        saves.append((elapsed, *space(folder)))
    assert zshard.open(runs.path(step)).verify().ok
    shutil.rmtree(folder)
    return saves


def _at_most(what, shares, most):
    share, text = ratio(shares, [1] * len(shares))
    return Result(what, text, f"at most {most}×", share <= most)


def _lora(folder, name, options):
    state = with_lora(_llama(*_MODELS[name]))
    gc.freeze()
    _fine_tune(folder, state, "packed", steps=2)  # so that no first save pays for lazy imports
    contenders = {layout: partial(_fine_tune, folder, state, layout) for layout in _LAYOUTS}
    for layout, runs in in_turn(contenders, options.rounds or _LORA_ROUNDS).items():
        what = f"LoRA on {name}, {layout}"
        times, sizes, blocks = ([[save[n] for save in run] for run in runs] for n in range(3))
        first, later = [run[0] for run in times], [each for run in times for each in run[1:]]
        yield medians(what, {"the first save": first, "a later save": later})
        for which, pick in (("a later", median), ("the slowest later", max)):
            shares = [pick(run[1:]) / run[0] for run in times]
            yield _at_most(f"{what}, time of {which} save over the first", shares, 0.5)
        added = [max(map(int.__sub__, run[1:], run)) / run[0] for run in sizes]
        yield _at_most(f"{what}, bytes of the largest later save over the first", added, 0.05)
        for unit, spaces in (("bytes", sizes), ("disk blocks", blocks)):
            shares = [run[-1] / run[0] for run in spaces]
            yield _at_most(f"{what}, {unit} of {STEPS} steps over one", shares, 1.2)


def _save_changed(runs, workload, layout):
    for local in workload.locals.values():
        bits(local).add_(1)
    step, reports = runs.latest() or 0, []
    elapsed = seconds(lambda: reports.append(runs.save(step + 1, workload.state, layout=layout)))
    assert not reports[0].bytes_reused
    if step and torch.distributed.get_rank() == 0:  # off the clock, as retention would not be
        shutil.rmtree(runs.path(step))
    return elapsed


def _changed(folder, name, options):
    workload, layout = Workload(name, 0, filled=True), "packed"  # where a save is quickest
    contenders = {
        label: partial(
            _save_changed,
            zshard.CheckpointManager(f"{folder}/{label}", incremental=label == "incremental"),
            workload,
            layout,
        )
        for label in ("whole", "incremental")
    }
    contenders["incremental"]()  # the first has no base
    times = in_turn(contenders, options.rounds or _CHANGED_ROUNDS)
    yield medians(what := f"{name}: {layout} save in which everything changed", times)
    shares = [a / b for a, b in zip(times["incremental"], times["whole"], strict=True)]
    yield _at_most(f"{what}, time with incremental=True over without", shares, 1.25)


def run(folder, options):
    if "lora" in options.measurements:
        name = "tiny" if options.workloads == ["tiny"] else "SmolLM2-135M"
        yield from on_ranks(_lora, folder, [name], options, ranks=1)
    if "changed" in options.measurements:
        yield from on_ranks(_changed, folder, options.workloads[:1], options)
