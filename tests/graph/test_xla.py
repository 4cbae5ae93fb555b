"""global_jit_level, with JAX and without. JAX starts threads, so it gets a process of its own."""

import sys
from pathlib import Path

import numpy as np
import pytest
from graph.support import XLA
from ranks.launching import assert_all_pass

import paradev


@pytest.mark.slow
@pytest.mark.job
def test_stretches_are_compiled(tmp_path):
    assert_all_pass(tmp_path, 2, Path(__file__).with_name("ranks") / "xla_cases.py")


def test_without_jax_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with (
        paradev.ParallelDevice(config=XLA),
        pytest.raises(paradev.FailedPreconditionError, match=r"pip install 'paradev\[xla\]'"),
    ):
        paradev.function(np.sin)(np.ones(2))
