"""Fine-tunes a causal language model on a text file, and survives killed ranks.

    pip install ".[torch]" transformers
    paradev run -n 2 finetune_gpt2.py book.txt --output tuned
    paradev run -n 2 --fault kill:rank=0,step=5 finetune_gpt2.py book.txt

With OMP_NUM_THREADS fixed, these and `python finetune_gpt2.py book.txt` print the same losses.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import paradev
from paradev.torch import StepLoader


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a file of UTF-8 text")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--batch-size", type=positive, default=8, help="for all ranks together")
    parser.add_argument("--shards", type=positive, default=4, help="at least the number of ranks")
    parser.add_argument("--length", type=positive, default=128, help="tokens in an example")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--checkpoint", help="a folder or URL to save to and resume from")
    parser.add_argument("--output", type=Path, help="a folder for the tuned model")
    return parser.parse_args()


def read_text(path):
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"cannot read {path} as UTF-8 text: {error}") from None


def cut_into_examples(tokens, length):
    """Rows of `length` inputs and one more target. The last overlaps, so no text is left out."""
    if len(tokens) < 2:
        raise SystemExit("the text has fewer than two tokens, so there is nothing to learn")
    tokens, length = torch.tensor(tokens), min(length, len(tokens) - 1)
    rows = tokens.unfold(0, length + 1, length)
    return torch.cat([rows, tokens[None, -length - 1 :]]) if (len(tokens) - 1) % length else rows


def main():
    arguments = parse_arguments()
    text = read_text(arguments.text)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).train()
    if arguments.length > (limit := getattr(model.config, "max_position_embeddings", torch.inf)):
        raise SystemExit(f"--length is {arguments.length}, but the model takes at most {limit}")
    examples = cut_into_examples(tokenizer.encode(text, verbose=False), arguments.length)
    loader = StepLoader(examples, arguments.batch_size, arguments.shards)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.learning_rate)

    def backward(rows):
        logits = model(rows[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
        loss = loss * len(rows) / shards.examples
        loss.backward()
        return loss

    with paradev.ParallelDevice() as device:
        fields = {"model": model, "optimizer": optimizer}
        state = paradev.State(fields, checkpoint=arguments.checkpoint)
        for step in device.steps(state, arguments.steps):
            with step:
                shards = loader.shards(step)
                loss = step.sum(backward, shards)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
            if device.rank == 0:
                outcome = f"loss {loss:.6f}" if step.committed else "lost a rank, trying again"
                print(f"step {step.number}: {outcome}", flush=True)
        if arguments.output and device.rank == 0:
            model.save_pretrained(arguments.output)
            tokenizer.save_pretrained(arguments.output)


if __name__ == "__main__":
    main()
