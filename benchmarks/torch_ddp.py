"""A training step on 2 ranks against DistributedDataParallel over Gloo. Takes about two minutes.

FSDP2 on our backend is set against FSDP2 on Gloo. Times come from one job in which the rivals take
turns. Peak memory needs a job for each.
"""

import argparse

from launching import measure

RIVALS = {"gloo": "DDP, Gloo", "paradev": "DataParallel", "backend": 'DDP, "paradev"'}
ALONE = {"alone": "no communication"}
SHARDED = {"fsdp_gloo": "FSDP2, Gloo", "fsdp_backend": 'FSDP2, "paradev"'}
ROUNDS = {"small_network": 201, "wide_network": 21, "distilgpt2": 11}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", choices=ROUNDS, help="only this one")
    parser.add_argument("--rounds", type=int)
    arguments = parser.parse_args()
    print("| Network | Rival | Step | Speed-up | Peak memory | Against Gloo |\n" + "|---" * 6 + "|")
    for network in [arguments.network] if arguments.network else ROUNDS:
        job = "Open MPI", 2, "torch_steps.py", network
        rivals = RIVALS if network == "distilgpt2" else RIVALS | ALONE | SHARDED
        times = measure(*job, arguments.rounds or ROUNDS[network], *rivals)["seconds"]
        peaks = {}
        if network == "distilgpt2":
            peaks = {rival: measure(*job, 0, rival)["memory"]["MiB"] for rival in RIVALS}
        for rival, name in rivals.items():
            cells = [network, name, f"{times[rival] * 1e3:.4g} ms"]
            on_gloo = times["fsdp_gloo" if rival in SHARDED else "gloo"]
            cells.append(f"{on_gloo / times[rival]:.2f}")
            peak = peaks.get(rival)
            cells += [f"{peak:.0f} MiB", f"{peak / peaks['gloo']:.2f}"] if peak else ["", ""]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
