"""The examples in the public docstrings compile, and those that stand alone run."""

import builtins
import dis
import inspect
import json
import re
import textwrap
from pathlib import Path
from types import CodeType

import pytest
from jobs import start_program

RUNNER = Path(__file__).with_name("ranks") / "run_examples.py"
# An example stands alone if it defines every other name that it uses.
GIVEN = {"device", "np", "paradev", "torch", *vars(builtins)}
PACKAGES = [
    "paradev",
    "paradev.testing",
    pytest.param("paradev.torch", marks=[pytest.mark.torch, pytest.mark.slow]),
]


def examples(package):
    """The source of each example, by the name that it documents and its number there."""
    module = pytest.importorskip(package)
    documented = {package: module}
    for name in module.__all__:
        value = documented[f"{package}.{name}"] = getattr(module, name)
        if inspect.isclass(value):
            members = inspect.getmembers_static(value)
            documented |= {f"{package}.{name}.{n}": member for n, member in members if n[0] != "_"}
    found = {}
    for name, value in documented.items():
        blocks = re.findall(r"```python\n(.*?)```", value.__doc__ or "", re.DOTALL)
        for number, block in enumerate(blocks, 1):
            source = textwrap.dedent(block)
            if source not in found.values():  # An enum's members share its docstring.
                found[f"{name} #{number}"] = source
    return found


def names(code, *instructions):
    """The names that these instructions use, in the code and in all that it defines."""
    found = {each.argval for each in dis.get_instructions(code) if each.opname in instructions}
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return found.union(*(names(each, *instructions) for each in inner))


def stands_alone(source):
    code = compile(source, "example", "exec")
    used = names(code, "LOAD_NAME", "LOAD_GLOBAL")
    return used <= GIVEN | names(code, "STORE_NAME", "STORE_GLOBAL")


def test_an_example_stands_alone_unless_it_lacks_a_name():
    assert stands_alone("def f(x):\n    return np.sum(x) + y\ny = len([device.rank])")
    assert not stands_alone("def f(x):\n    return model(x)")


@pytest.mark.parametrize("package", PACKAGES)
def test_every_example_compiles(package):
    found = examples(package)
    assert found
    for name, source in found.items():
        compile(source, name, "exec")


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.parametrize("package", PACKAGES)
def test_the_examples_that_stand_alone_run(tmp_path, package):
    chosen = {name: source for name, source in examples(package).items() if stands_alone(source)}
    (tmp_path / "examples.json").write_text(json.dumps(chosen))
    env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path}  # An optimiser makes torch leave that folder.
    with start_program(tmp_path, [RUNNER, "examples.json"], 2, env=env) as job:
        result = job.finish()
    assert result.code == 0, result
    assert result.lines(0) == result.lines(1) == list(chosen), result
