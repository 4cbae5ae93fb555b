"""Trains a small network on scikit-learn's digits, with each batch split among the ranks.

    paradev run -n 2 mpirun_examples/train_digits.py
    mpirun -n 2 python mpirun_examples/train_digits.py
    python mpirun_examples/train_digits.py

Any number of ranks gives the same weights, within rounding. It needs the extra `examples`.
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits

import paradev

EPOCHS, BATCH_SIZE, LEARNING_RATE = 20, 100, 0.5
PIXELS, HIDDEN, CLASSES, HELD_OUT = 64, 64, 10, 397


def load_data(rng):
    """Training and held-out pairs of images and one-hot labels."""
    digits = load_digits()
    order = rng.permutation(len(digits.data))
    images, labels = digits.data[order] / 16, np.eye(CLASSES)[digits.target[order]]
    return (images[HELD_OUT:], labels[HELD_OUT:]), (images[:HELD_OUT], labels[:HELD_OUT])


def initial_weights(rng):
    return {
        "w1": rng.normal(0, PIXELS**-0.5, (PIXELS, HIDDEN)),
        "b1": np.zeros(HIDDEN),
        "w2": rng.normal(0, HIDDEN**-0.5, (HIDDEN, CLASSES)),
        "b2": np.zeros(CLASSES),
    }


def forward(weights, images):
    """A score for each class. On tensors, numpy's functions are ops."""
    hidden = np.tanh(images @ weights["w1"] + weights["b1"])
    return hidden @ weights["w2"] + weights["b2"]


@paradev.value_and_grad
def loss_and_gradients(weights, images, labels):
    """A sum over the samples, not a mean, so that shards of any length simply add up."""
    scores = forward(weights, images)
    return paradev.logsumexp(scores, axis=1).sum() - np.vdot(labels, scores)


def train_one_epoch(device, weights, images, labels, rng):
    """The new weights and the mean loss."""
    total_loss = 0.0
    for rows in rng.permutation(len(images)).reshape(-1, BATCH_SIZE):
        batch = device.shard((images[rows], labels[rows]))
        loss, gradients = device.all_reduce(loss_and_gradients(weights, *batch))
        weights = {k: w - LEARNING_RATE / BATCH_SIZE * gradients[k] for k, w in weights.items()}
        total_loss += loss.item()
    return weights, total_loss / len(images)


def accuracy(device, weights, images, labels):
    own_images, own_labels = device.shard((images, labels))
    hits = (forward(weights, own_images).argmax(axis=1) == own_labels.argmax(axis=1)).sum()
    return device.all_reduce(hits).item() / len(images)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--save", metavar="FILE.npz", help="where to write the final weights")
    arguments = parser.parse_args()

    rng = np.random.default_rng(0)  # The same on every rank, so all draw the same batches.
    training, held_out = load_data(rng)
    with paradev.ParallelDevice() as device:

        def show(line):
            if device.rank == 0:
                print(line, flush=True)

        show(f"training on {device}")
        weights = device.mirror(initial_weights(rng))
        for epoch in range(1, EPOCHS + 1):
            weights, loss = train_one_epoch(device, weights, *training, rng)
            show(f"epoch {epoch:2}/{EPOCHS} [{'#' * epoch:{EPOCHS}}] loss {loss:.4f}")
        show(f"held-out accuracy: {accuracy(device, weights, *held_out):.1%}")
        if arguments.save and device.rank == 0:
            np.savez(arguments.save, **{name: w.numpy() for name, w in weights.items()})


if __name__ == "__main__":
    main()
