"""A library loads once, whole or not at all."""

import importlib
import sys

import numpy as np
import pytest
from executor.support import assert_same

import paradev


def op_source(name):
    return f"import paradev\nparadev.register_op({name!r})(lambda x: x + 1)\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("some_")]:
        del sys.modules[name]


def test_a_file_loads_once_by_any_spelling(folder, monkeypatch, device):
    path = folder / "my ops.v2.py"
    path.write_text(op_source("first") + "# é\n", encoding="utf-8-sig", newline="\r\n")
    monkeypatch.chdir(folder)
    library = paradev.load_library(path)
    assert library.ops == ("first",)
    assert paradev.load_library(path.name) is device.load_library(str(path)) is library
    assert_same(device.execute("first", np.arange(2)), [1, 2])


def test_a_library_lists_only_its_own_even_after_a_plain_import(folder):
    (folder / "some_base.py").write_text(op_source("base"))
    (folder / "some_top.py").write_text(op_source("top") + "paradev.load_library('some_base')")
    (folder / "some_early.py").write_text(op_source("early"))
    module = importlib.import_module("some_early")
    assert paradev.load_library("some_top").ops == ("top",)
    assert paradev.load_library("some_base").ops == ("base",)
    for source in module, "some_early", folder / "some_early.py":
        assert paradev.load_library(source).ops == ("early",)


def test_a_library_that_fails_leaves_nothing_and_can_be_mended(folder, device):
    package = folder / "some_package"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "part.py").write_text(op_source("part"))
    good = "from . import part\nimport paradev\nparadev.register_kernel('exp')(lambda x: x)\n"
    (package / "whole.py").write_text(good + op_source("add"))
    before = paradev.list_ops()
    with pytest.raises(paradev.AlreadyExistsError):
        device.load_library("some_package.whole")
    assert paradev.list_ops() == before
    assert_same(np.exp(device.tensor(0.0)), 1.0)
    (package / "whole.py").write_text(good)
    library = device.load_library("some_package.whole")
    assert (library.ops, [kernel.op for kernel in library.kernels]) == (("part",), ["exp"])


def test_a_function_may_do_the_registering(folder):
    source = "import paradev\ndef register():\n    paradev.register_op('late')(abs)\n"
    (folder / "some_late.py").write_text(source)
    for _ in range(2):
        assert paradev.load_library("some_late:register").ops == ("late",)


@pytest.mark.parametrize("source", ["some_thing", "some.thing", "some-thing", "no.py", "os:no"])
def test_a_missing_library_is_not_found(source):
    with pytest.raises(paradev.NotFoundError):
        paradev.load_library(source)


def test_a_missing_dependency_is_not_taken_for_a_missing_library(folder):
    (folder / "some_needy.py").write_text("import some_dependency")
    with pytest.raises(ModuleNotFoundError, match="some_dependency"):
        paradev.load_library("some_needy")
    with pytest.raises(paradev.InvalidArgumentError):
        paradev.load_library(3)


def test_what_a_failed_library_imported_loads_afresh(folder):
    (folder / "some_base.py").write_text(op_source("base"))
    source = "import some_base, paradev\nparadev.load_library(some_base)\n1 / 0"
    (folder / "some_top.py").write_text(source)
    with pytest.raises(ZeroDivisionError):
        paradev.load_library("some_top")
    assert [op.name for op in paradev.list_ops(paradev.load_library("some_base").ops)] == ["base"]


def test_a_library_cannot_load_itself(folder):
    path = folder / "some_loop.py"
    path.write_text("import paradev\nparadev.load_library(__file__)\n")
    with pytest.raises(paradev.FailedPreconditionError, match="loads itself"):
        paradev.load_library(path)


def test_a_file_must_be_python_source(folder):
    (folder / "some_ops.so").touch()
    with pytest.raises(paradev.InvalidArgumentError, match="Python source"):
        paradev.load_library(folder / "some_ops.so")
