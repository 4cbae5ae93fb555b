"""The pages on the device, its ops and plugins say what is so."""

import re
from pathlib import Path

import pytest
from jobs import run_script

from paradev.ops import registry

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.job
@pytest.mark.parametrize(
    "page",
    [
        "blocks.md",
        "device.md",
        "map.md",
        "ops.md",
        "pending.md",
        pytest.param("plugins.md", marks=[pytest.mark.torch, pytest.mark.slow]),
    ],
)
def test_the_examples_run(tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert blocks
    result = run_script(tmp_path, "\n".join(blocks), 2)
    assert (result.code, result.stderr) == (0, ""), result


def test_every_built_in_op_is_listed():
    listed = set(re.findall(r"`(\w+)`", (DOCS / "reference" / "builtin-ops.md").read_text()))
    assert {name for name, op in registry._ops.items() if op.is_builtin} <= listed
