"""`import paradev` loads a name's module only when the name is used."""

import subprocess
import sys

import numpy as np
import pytest

import paradev


def modules_after(code):
    command = [sys.executable, "-c", f"import sys, paradev; {code}; print(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_the_import_loads_no_dependency():
    assert not modules_after("pass") & {"numpy", "mpi4py", "google.protobuf", "optree"}


def test_a_device_needs_neither_mpi_nor_the_launcher_until_it_is_opened():
    loaded = modules_after("paradev.ParallelDevice")
    assert "numpy" in loaded
    assert not loaded & {"mpi4py.MPI", "google.protobuf", "paradev.launcher", "paradev.graph"}


@pytest.mark.slow
def test_threads_may_use_their_first_names_at_once():
    race = (
        "import concurrent.futures as futures; sys.setswitchinterval(1e-5); "
        "pool = futures.ThreadPoolExecutor(len(paradev.__all__)); "
        "list(pool.map(lambda name: getattr(paradev, name), paradev.__all__))"
    )
    for _ in range(5):
        assert "paradev.graph" in modules_after(race)


def test_a_name_that_is_first_used_in_a_trace_costs_no_second_trace(monkeypatch, capsys):
    monkeypatch.delitem(vars(paradev), "logsumexp", raising=False)

    @paradev.function
    def spread(x):
        print("traced")
        return paradev.logsumexp(x)

    with paradev.ParallelDevice() as device:
        x = device.tensor([1.0, 2.0])
        spread(x)
        monkeypatch.setitem(sys.modules, "imported_later", np)  # The loader reads this table.
        assert float(spread(x)) == pytest.approx(np.logaddexp(1, 2))
    assert capsys.readouterr().out == "traced\n"


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="ParalelDevice"):
        paradev.ParalelDevice  # noqa: B018
