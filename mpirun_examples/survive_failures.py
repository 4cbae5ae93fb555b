"""Trains on the digits data, and ends with the same weights whichever ranks are lost on the way.

paradev run -n 4 survive_failures.py
paradev run -n 4 --fault kill:rank=0,step=40 --fault kill:rank=2,step=90 survive_failures.py
paradev run -n 4 --restarts 1 --fault kill:rank=1,step=75 survive_failures.py --checkpoint runs/a
"""

import argparse
import hashlib

import numpy as np
from sklearn.datasets import load_digits

import paradev

LEARNING_RATE, MOMENTUM, KEEP_PROBABILITY = 0.1, 0.9, 0.9


def initial_params():
    rng = np.random.default_rng(0)
    return {
        "w1": rng.normal(0, 0.15, (64, 64)),
        "b1": np.zeros(64),
        "w2": rng.normal(0, 0.15, (64, 10)),
        "b2": np.zeros(10),
    }


def forward(params, x, mask=1.0):
    hidden = np.maximum(x @ params["w1"] + params["b1"], 0) * mask
    return hidden, hidden @ params["w2"] + params["b2"]


def shard_totals(params, x, y, rng):
    """The gradient and the loss, summed over these samples."""
    mask = (rng.random((len(x), 64)) < KEEP_PROBABILITY) / KEEP_PROBABILITY
    hidden, logits = forward(params, x, mask)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = odds / odds.sum(axis=1, keepdims=True)
    d_logits = probabilities - np.eye(10)[y]
    d_hidden = d_logits @ params["w2"].T * (hidden > 0) * mask
    gradient = {
        "w1": x.T @ d_hidden,
        "b1": d_hidden.sum(axis=0),
        "w2": hidden.T @ d_logits,
        "b2": d_logits.sum(axis=0),
    }
    loss = -np.log(probabilities[np.arange(len(y)), y]).sum()
    return {"gradient": gradient, "loss": loss, "samples": len(y)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--checkpoint", help="a folder or URL to save to and resume from")
    arguments = parser.parse_args()

    images, labels = load_digits(return_X_y=True)
    held_out = np.arange(len(labels)) % 5 == 0
    x, y = images[~held_out] / 16, labels[~held_out]

    params = initial_params()
    velocity = {name: np.zeros_like(value) for name, value in params.items()}
    state = paradev.State(
        {"params": params, "velocity": velocity}, checkpoint=arguments.checkpoint, save_every=50
    )

    with paradev.ParallelDevice() as device:
        for step in device.steps(state, count=arguments.steps):
            with step:
                shards = step.shards(len(x), batch_size=128, count=8)
                totals = step.sum(
                    lambda rows, step=step: shard_totals(state.params, x[rows], y[rows], step.rng),
                    shards,
                )
                for name, gradient in totals["gradient"].items():
                    speed = MOMENTUM * state.velocity[name] + gradient / totals["samples"]
                    state.velocity[name] = speed
                    state.params[name] = state.params[name] - LEARNING_RATE * speed
            if device.rank == 0 and not step.committed:
                print(f"step {step.number} did not commit; trying again on {device.size} ranks")
            elif device.rank == 0 and step.number % 50 == 0:
                print(f"step {step.number}: loss {totals['loss'] / totals['samples']:.3f}")

        if device.rank == 0:
            guesses = forward(state.params, images[held_out] / 16)[1].argmax(axis=1)
            weights = b"".join(state.params[name].tobytes() for name in sorted(state.params))
            print(f"held-out accuracy: {np.mean(guesses == labels[held_out]):.1%}")
            print(f"weights: {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
