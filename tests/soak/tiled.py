"""The job of the soak with blocks, and the same sums in plain numpy on the whole grid.

All arithmetic is on integers and loses nothing, so one wrong element changes every later total.
The job notes its commits in a journal, since the output of a lost host may never arrive.
"""

import faulthandler
import hashlib
import itertools
import json
import os
import secrets
import signal
import socket
import sys
import time
from pathlib import Path

import numpy as np

PRIME = 2**31 - 1
BAGS = 7


def first_grid(rows, columns):
    return np.add.outer(np.uint32(rows) * np.uint32(40503), np.uint32(columns) ** np.uint32(3))


def stirred(padded, total):
    around = 2 * padded[:-2, 1:-1] + 4 * padded[2:, 2:] + 6 * padded[1:-1, :-2]
    return 3 * padded[1:-1, 1:-1] + around + np.uint32(total)


def weights_of(key):
    return np.arange(5) ** 2 + key


def letter(key, bag, weights, number):
    """Gives the bag to send to, and what."""
    return (key + number + 1) % BAGS, (sum(bag) + int(weights[number % 5])) % PRIME


def refill(key, bag, value, number):
    """Changes a list in place, and the later keys' only now and then. It grows and shrinks."""
    if number % (1 + key**2) == 0:
        bag.append(value)
        if value % 8 == 0:
            bag[:] = [sum(bag) % PRIME]


def fingerprint(grid, bags):
    content = grid.tobytes() + repr([bags[key] for key in range(BAGS)]).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def in_plain_numpy(plan):
    """Yields the total, the grid and the bags after each step."""
    grid = first_grid(range(sum(plan["heights"])), range(sum(plan["widths"])))
    bags, total = [[key] for key in range(BAGS)], 0
    for number in itertools.count():
        grid = stirred(np.pad(grid, 1, "wrap"), total)
        letters = dict(letter(key, bag, weights_of(key), number) for key, bag in enumerate(bags))
        for key, bag in enumerate(bags):
            refill(key, bag, letters[key], number)
        of_bags = sum(sum(bag) * (key + 1) for key, bag in enumerate(bags))
        total = (int(grid.sum(dtype=np.int64)) + of_bags) % PRIME
        yield total, grid, bags


def make_state(paradev, plan):
    def first_tile(key):
        cuts = zip(key, (plan["heights"], plan["widths"]), strict=True)
        return first_grid(*(range(sum(sizes[:at]), sum(sizes[: at + 1])) for at, sizes in cuts))

    fields = {
        "grid": paradev.Tiles((len(plan["heights"]), len(plan["widths"])), first_tile),
        "bags": paradev.Blocks(BAGS, lambda key: [key]),
        "weights": paradev.Blocks(BAGS, weights_of, constant=True),
        "total": 0,
    }
    options = {name: plan[name] for name in ("checkpoint", "save_every", "safe_every")}
    return paradev.State(fields, **options)


def advance(state, step):
    padded, number = step.padded(state.grid, 1, mode="wrap"), step.number
    for key in state.grid:
        state.grid[key] = stirred(padded[key], state.total)
    letters = {key: letter(key, state.bags[key], state.weights[key], number) for key in state.bags}
    mail = step.exchange(state.bags, {(key, to): value for key, (to, value) in letters.items()})
    for key in state.bags:
        [value] = mail[key].values()
        refill(key, state.bags[key], value, number)
    of_grid = step.sum(lambda key: state.grid[key].sum(dtype=np.int64), state.grid)
    of_bags = step.sum(lambda key: sum(state.bags[key]) * (key + 1), state.bags)
    state.total = (int(of_grid) + int(of_bags)) % PRIME


def main():
    import paradev

    plan, token = json.loads(sys.argv[1]), secrets.randbits(48)
    folder = Path(plan["folder"])
    journal = os.open(folder / "journal", os.O_WRONLY | os.O_APPEND)
    faulthandler.register(signal.SIGUSR1, os.open(folder / "stacks", os.O_WRONLY | os.O_APPEND))

    def note(*entry):
        os.write(journal, f"{json.dumps(entry)}\n".encode())

    with paradev.ParallelDevice(transport=plan["transport"]) as device:
        state = make_state(paradev, plan)
        note("opened", token, device.member, socket.gethostname(), os.getpid())
        for step in device.steps(state):
            with step:
                advance(state, step)
                time.sleep(plan["pause"])
                tokens = device.all_gather(token).tolist()
                if (folder / "stop").exists():
                    step.stop()
            if step.committed and device.rank == 0:
                note("committed", step.number, step.is_replay, state.total, tokens)
        grid, bags = state.grid.gather(), state.bags.gather()
        if device.rank == 0:
            note("finished", state.committed_steps, fingerprint(grid, bags))


if __name__ == "__main__":
    main()
