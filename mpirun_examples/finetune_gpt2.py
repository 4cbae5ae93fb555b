"""Fine-tunes a causal language model on a text file of any size, and survives killed ranks.

    pip install ".[torch]" transformers
    paradev run -n 2 finetune_gpt2.py book.txt --output tuned
    paradev run -n 2 --fault kill:rank=0,step=5 finetune_gpt2.py book.txt --checkpoint runs/killed

It streams the text, evaluates on its beginning, and stops when that no longer improves. Then it
loads the best model, and lets it write. Run it again to resume, or give it another --checkpoint.
With OMP_NUM_THREADS fixed, the losses are the same on any number of ranks, whichever are lost.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import paradev
from paradev.torch import StepStream


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a file of UTF-8 text")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=positive, default=100, help="at most")
    parser.add_argument("--batch-size", type=positive, default=8, help="for all ranks together")
    parser.add_argument("--shards", type=positive, default=4, help="at least the number of ranks")
    parser.add_argument("--length", type=positive, default=128, help="tokens in an example")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--evaluate-every", type=positive, default=20, help="steps")
    parser.add_argument("--patience", type=positive, default=3, help="evaluations with no gain")
    parser.add_argument("--checkpoint", default="runs/finetune", help="a folder or a URL")
    parser.add_argument("--output", type=Path, help="a folder for the best model")
    return parser.parse_args()


class Text:
    """Endless rows of `length` inputs and one more target. The file's beginning is `held_out`."""

    def __init__(self, path, tokenizer, length):
        self.tokenizer, self.length, self.tokens = tokenizer, length, []
        try:
            self.file = path.open(encoding="utf-8-sig")
            tokens = self.encode(self.file.read(min(path.stat().st_size // 10, 20_000)))
        except (OSError, UnicodeError) as error:
            raise SystemExit(f"cannot read {path} as UTF-8 text: {error}") from None
        if len(tokens) < 2:
            raise SystemExit(f"{path} is too short to keep a tenth of it for evaluation")
        self.held_out = torch.tensor(tokens).unfold(0, min(length + 1, len(tokens)), length)
        self.start = self.file.tell()

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def __iter__(self):
        while True:
            while len(self.tokens) <= self.length:
                if not (text := self.file.read(4096)):
                    self.file.seek(self.start)
                self.tokens = self.tokens + self.encode(text)
            row, self.tokens = self.tokens[: self.length + 1], self.tokens[self.length :]
            yield row

    # With these two, a recovery need not read the file from its start.
    def state_dict(self):
        return {"place": self.file.tell(), "tokens": self.tokens}

    def load_state_dict(self, saved):
        self.file.seek(saved["place"])
        self.tokens = saved["tokens"]


def train(device, model, text, arguments):
    def summed_loss(rows):
        logits = model(rows[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
        return loss * len(rows)

    def backward(rows):
        loss = summed_loss(rows) / arguments.batch_size
        loss.backward()
        return loss

    @torch.no_grad()
    def evaluate(step):
        model.eval()
        total = step.sum(summed_loss, text.held_out.split(1))
        model.train()
        return total.item() / len(text.held_out)

    optimizer = torch.optim.AdamW(model.parameters(), arguments.learning_rate)
    fields = {"model": model.train(), "optimizer": optimizer, "stream": StepStream(text)}
    fields |= {"best_loss": torch.inf, "misses": 0}
    state = paradev.State(fields, checkpoint=arguments.checkpoint)
    for step in device.steps(state, arguments.steps):
        with step:  # Evaluation is inside too, so that it survives a lost rank.
            batch = torch.tensor(state.stream.take(step, arguments.batch_size))
            news = f"loss {step.sum(backward, batch.chunk(arguments.shards)):.6f}"
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            done = step.number + 1
            if done % arguments.evaluate_every == 0 or done == arguments.steps:
                loss = evaluate(step)
                news += f", held-out loss {loss:.6f}"
                state.misses += 1
                if loss < state.best_loss:
                    state.best_loss, state.misses = loss, 0
                    step.save("best")
                if state.misses >= arguments.patience:
                    step.stop(final=True)
        if device.rank == 0:
            outcome = news if step.committed else "lost a rank, trying again"
            print(f"step {step.number}: {outcome}", flush=True)


def write_with_best(model, tokenizer, text, arguments):
    """Needs no device, so it could be a script of its own."""
    best = paradev.load_checkpoint(arguments.checkpoint, "best")
    model.load_state_dict(best["model"])
    prompt = text.held_out[:1, : text.held_out.shape[1] // 2]
    options = {"attention_mask": torch.ones_like(prompt), "pad_token_id": tokenizer.eos_token_id}
    [tokens] = model.eval().generate(prompt, max_new_tokens=prompt.shape[1], **options)
    print(f"best held-out loss {best['best_loss']:.6f}, writes {tokenizer.decode(tokens)!r}")
    if arguments.output:
        model.save_pretrained(arguments.output)
        tokenizer.save_pretrained(arguments.output)


def main():
    arguments = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = Text(arguments.text, tokenizer, arguments.length)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    if arguments.length > (limit := getattr(model.config, "max_position_embeddings", torch.inf)):
        raise SystemExit(f"--length is {arguments.length}, but the model takes at most {limit}")
    with text.file, paradev.ParallelDevice() as device:
        train(device, model, text, arguments)
        if device.rank == 0:
            write_with_best(model, tokenizer, text, arguments)


if __name__ == "__main__":
    main()
