"""The program that each rank of a sweep runs."""

import pickle
import sys
from pathlib import Path

from paradev.checkpoints import digest
from paradev.collectives import probes
from paradev.parallel_device import ParallelDevice
from paradev.testing.verdicts import RankFiles, Verdict

_SHOWN_LENGTH = 200


def main(folder: str, source: str) -> None:
    files = RankFiles.take(Path(folder))
    with open(source, "rb") as parcel:  # The memory of the process that started this job.
        sys.path[:] = pickle.load(parcel)
        function = pickle.load(parcel)
    collectives = 0

    def count(point: probes.Point, *_: object) -> bool:
        nonlocal collectives
        collectives += point is probes.Point.COLLECTIVE
        return False

    probes.observer = probes.observer or count
    with ParallelDevice() as device:
        result = function(device)
    shown = repr(result)[:_SHOWN_LENGTH]
    findings = {"collectives": collectives, "digest": digest(result), "shown": shown}
    files.write(Verdict(is_final=True, findings=findings))


if __name__ == "__main__":
    main(*sys.argv[1:])
