"""The manual's links and its reference keep up with the code. `make docs` checks the anchors."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    *ROOT.glob("docs/**/*.md"),
    *ROOT.glob("benchmarks/*.md"),
    *ROOT.glob("mpirun_examples/*.md"),
]


def test_every_link_leads_to_a_file():
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_a_name_that_links_to_a_source_file_is_defined_there():
    links = [
        (name, page.parent / path)
        for page in PAGES
        for name, path in re.findall(r"\[`([\w.]+)`\]\((\S+\.(?:py|c))\)", page.read_text())
    ]
    assert links
    for name, path in links:
        for part in name.split("."):
            definition = rf"(def|class) {part}\b" if path.suffix == ".py" else rf"^\w.*\b{part}\("
            assert re.search(definition, path.read_text(), re.MULTILINE), f"{name} in {path.name}"


@pytest.mark.parametrize(
    "package",
    [
        "paradev",
        "paradev.guard",
        "paradev.testing",
        pytest.param("paradev.torch", marks=[pytest.mark.torch, pytest.mark.slow]),
    ],
)
def test_the_reference_lists_each_public_name_once(package):
    reference = "\n".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    listed = re.findall(rf"^::: {re.escape(package)}\.(\w+)$", reference, re.MULTILINE)
    assert sorted(listed) == sorted(pytest.importorskip(package).__all__)
