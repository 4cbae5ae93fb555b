"""Runs the recipes of docs/frameworks.md on a tiny GPT-2."""

import contextlib
import re
import sys
from pathlib import Path

import torch
from accelerate.state import AcceleratorState, GradientState
from transformers import GPT2Config, GPT2LMHeadModel

PAGE = (Path(__file__).parents[2] / "docs" / "frameworks.md").read_text()
BLOCKS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
RECIPES = dict(zip(["plain", "trainer", "accelerate", "lightning"], BLOCKS, strict=True))

TOKENS = torch.randint(32, (16, 6), generator=torch.Generator().manual_seed(0))
DATASET = [{"input_ids": row, "labels": row} for row in TOKENS]


def build_model(dropout=0.0):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 6, "n_embd": 8, "n_layer": 1, "n_head": 2}
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0)
    # In single precision, Adam would magnify the rounding of gradients that should be zero.
    return GPT2LMHeadModel(config).double()


def forget_the_last_script():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def run(name, folder, model):
    """Gives the weights with which the recipe ends."""
    forget_the_last_script()
    Path(folder).mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(folder):
        exec(compile(RECIPES[name], name, "exec"), {"model": model, "dataset": DATASET})
    return weights_of(model)


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


if __name__ == "__main__":
    sys.modules["mpi4py"] = None  # Lightning would start MPI, which leaves files when it is alone.
    names = ["trainer", "accelerate", "lightning"]
    alone = {name: run(name, f"alone/{name}", build_model()) for name in names}
    # Their samplers and optimisers are the same, and the plain recipe needs a launcher.
    torch.save(alone | {"plain": alone["lightning"]}, "alone.pt")
