"""A job of two attempts, which shares one import of the libraries among all that needs them.

The first runs `ranks/test_libraries.py`, and then each recipe. Halfway through each file of a
recipe's second checkpoint, the writer copies the folder, which is what a kill would leave. At last
a rank is really killed there. The second attempt resumes from each of those folders.
"""

import contextlib
import io
import os
import shutil
import signal
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
from fsspec.implementations.local import LocalFileOpener

sys.path.append(str(Path(__file__).parents[1]))
from frameworks import recipes

HERE, TOP, RANK = Path(__file__).parent, Path.cwd(), int(os.environ["RANK"])
DROPOUT = 0.2


@contextlib.contextmanager
def halfway_through_writes(act):
    save, commit = torch.save, LocalFileOpener.commit

    def write(path, data):
        Path(path).write_bytes(data[: len(data) // 2])
        act(str(path))
        Path(path).write_bytes(data)

    def torn_save(value, path, **options):
        if isinstance(path, io.BytesIO):
            return save(value, path, **options)
        save(value, buffer := io.BytesIO(), **options)
        write(path, buffer.getvalue())

    def torn_commit(file):  # Lightning's move from the temporary folder, as between file systems.
        write(file.path, Path(file.temp).read_bytes())
        commit(file)

    with (
        mock.patch.object(torch, "save", torn_save),
        mock.patch.object(LocalFileOpener, "commit", torn_commit),
    ):
        yield


def train_and_keep_wrecks(name):
    writes = Counter()

    def copy(path):
        writes[file := Path(path).name] += 1
        if writes[file] == 2:
            with contextlib.suppress(shutil.Error):  # The other rank may be renaming a file.
                shutil.copytree(".", TOP / "wrecks" / name / file)

    with halfway_through_writes(copy):
        return recipes.run(name, TOP / "undisturbed" / name, recipes.build_model(DROPOUT))


def die_in_the_last_save(path):
    if RANK == 1 and "checkpoint-6" in path:
        signal.raise_signal(signal.SIGKILL)


def first_attempt():
    options = ["-qs", "--tb=short", "-p", "no:cacheprovider", "--disable-plugin-autoload"]
    assert pytest.main([*options, str(HERE / "ranks" / "test_libraries.py")]) == 0
    torch.save({name: train_and_keep_wrecks(name) for name in recipes.RECIPES}, f"{RANK}.pt")
    with halfway_through_writes(die_in_the_last_save):
        recipes.run("trainer", TOP / "wrecks/trainer/killed", recipes.build_model(DROPOUT))


def second_attempt():
    for name, expected in torch.load(f"{RANK}.pt").items():
        passes = set()
        for folder in sorted((TOP / "wrecks" / name).iterdir()):
            model, calls = recipes.build_model(DROPOUT), []
            model.register_forward_hook(lambda *_, calls=calls: calls.append(None))
            assert torch.equal(recipes.run(name, folder, model), expected), folder
            passes.add(len(calls))
        print(f"\n{name} resumed with {sorted(passes)} steps to go")


(first_attempt, second_attempt)[int(os.environ["PARADEV_ATTEMPT"])]()
