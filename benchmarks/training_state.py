"""What a ShardedOptimizer and a list of frozen weights save in a loop of steps.

A rank's peak memory includes its share of what safe points hold.
"""

import argparse

from launching import measure_supervised
from run import duration, table

TABLES = {
    "sharded": (
        "AdamW in a loop of steps",
        {"plain": "`torch.optim.AdamW`", "sharded": "`ShardedOptimizer`"},
    ),
    "frozen": (
        "Adapters of rank 8 on frozen weights",
        {"copied": "the weights are copied", "listed": "`frozen=[model]`"},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--steps", type=int, default=100, help="how many to time")
    parser.add_argument("--width", type=int, default=1000, help="of each of the 20 layers")
    options = parser.parse_args()
    for title, variants in map(TABLES.get, options.only):
        job = ["-n", "4"], "training_state.py"
        found = [measure_supervised(*job, v, options.width, options.steps)[""] for v in variants]
        rows = (
            [
                *(name, duration(own["seconds"]), f"{own['seconds'] / found[0]['seconds']:.2f}"),
                *(f"{own[when] / 2**20:.0f} MiB" for when in ("in steps", "in all")),
            ]
            for name, own in zip(variants.values(), found, strict=True)
        )
        header = ["With", "Step", "Time ratio", "A rank's peak in later steps", "In the whole run"]
        table(f"{title}, {20 * options.width**2 / 1e6:.3g} million weights, 4 ranks", header, rows)


if __name__ == "__main__":
    main()
