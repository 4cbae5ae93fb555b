"""Runs each example in a JSON file, in a namespace and folder of its own, and prints its name."""

import contextlib
import importlib
import io
import json
import sys
from pathlib import Path

import numpy as np

import paradev

for number, (name, source) in enumerate(json.loads(Path(sys.argv[1]).read_text()).items()):
    given = {"__name__": "__main__", "np": np, "paradev": paradev}
    if "torch" in source:
        given["torch"] = importlib.import_module("torch")
        importlib.import_module("paradev.torch")
    folder = Path(str(number))
    folder.mkdir(exist_ok=True)
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
        paradev.ParallelDevice(timeout=60) as device,
    ):
        exec(compile(source, name, "exec"), given | {"device": device})
    print(name)
