"""A small language model, written as for plain numpy."""

import numpy as np

WORDS, WIDTH, HEADS, LENGTH = 11, 8, 2, 5


def initial_weights(dtype=np.float64):
    rng = np.random.default_rng(0)
    shapes = {
        "words": (WORDS, WIDTH),
        "places": (LENGTH, WIDTH),
        "gain": (WIDTH,),
        "qkv": (WIDTH, 3 * WIDTH),
        "out": (WIDTH, WIDTH),
        "up": (WIDTH, 4 * WIDTH),
        "down": (4 * WIDTH, WIDTH),
    }
    return {name: rng.normal(0, 0.3, shape).astype(dtype) for name, shape in shapes.items()}


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / np.sum(e, axis=-1, keepdims=True)


def layer_norm(x, gain):
    return gain * (x - x.mean(-1, keepdims=True)) / np.sqrt(np.var(x, -1, keepdims=True) + 1e-5)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def attention(x, weights):
    batch, length, width = x.shape
    q, k, v = (
        part.reshape(batch, length, HEADS, -1).transpose(0, 2, 1, 3)
        for part in np.split(x @ weights["qkv"], 3, axis=-1)
    )
    scores = q @ k.swapaxes(-1, -2) / (width // HEADS) ** 0.5
    scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
    heads = np.einsum("bhqk,bhkd->hbqd", softmax(scores), v)
    return np.concatenate(list(heads), axis=-1) @ weights["out"]


def loss_of(weights, tokens):
    x = weights["words"][tokens[:, :-1]] + weights["places"]
    x = x + attention(layer_norm(x, weights["gain"]), weights)
    x = x + gelu(layer_norm(x, 1) @ weights["up"]) @ weights["down"]
    chances = softmax(x @ weights["words"].T)
    return -np.log(np.take_along_axis(chances, tokens[:, 1:, None], axis=-1)).mean()
