"""Hooks for MkDocs, which let the pages read well both in the repository and on the site.

A page links to any file of the repository by its relative path. Each file outside docs/ that is
linked becomes a page of the site, and the README becomes its home page.
"""

import os
import posixpath
import re
import subprocess
import sys
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
# Code is matched too, so that what looks like a link inside it is passed over.
CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|\]\((?!https?:)(?P<path>[^)#]+)", re.DOTALL)
HELP = re.compile(r"^::: paradev (\w+) --help$", re.MULTILINE)
NOT_SEARCHED = "---\nsearch: {exclude: true}\n---\n"
LANGUAGES = {".py": "python", ".proto": "protobuf", ".c": "c", ".h": "c"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the README, and whatever a page links to outside docs/."""
    waiting = ["README.md", *(f"docs/{file.src_uri}" for file in files.documentation_pages())]
    while waiting:
        path = waiting.pop()
        if files.get_file_from_path(_place_on_site(path)) is None:
            files.append(_as_site_file(path, config))
        elif not path.startswith("docs/"):
            continue
        if path.endswith(".md"):
            waiting += [link for link in _links(path) if not link.startswith("docs/")]
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Points each link at its target's place on the site, and fills in the commands' help."""
    here = page.file.src_uri
    source = "README.md" if here == "index.md" else _place_in_repository(here)

    def redirect(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        target = _place_on_site(_resolve(source, match["path"]))
        return "](" + posixpath.relpath(target, posixpath.dirname(here) or ".")

    return HELP.sub(lambda match: _help(match[1]), CODE_OR_LINK.sub(redirect, markdown))


def _links(page: str) -> list[str]:
    matches = CODE_OR_LINK.finditer((ROOT / page).read_text())
    return [_resolve(page, match["path"]) for match in matches if match["path"]]


def _resolve(page: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def _place_on_site(path: str) -> str:
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"repository/{path}" + (".md" if Path(path).suffix in LANGUAGES else "")


def _place_in_repository(place: str) -> str:
    return place.removeprefix("repository/") if place.startswith("repository/") else f"docs/{place}"


def _as_site_file(path: str, config: MkDocsConfig) -> File:
    if not (ROOT / path).is_file():
        raise PluginError(f"a page links to {path}, which is not a file")
    content = (ROOT / path).read_text()
    if language := LANGUAGES.get(Path(path).suffix):
        content = f"{NOT_SEARCHED}# `{path}`\n\n````{language}\n{content}````\n"
    return File.generated(config, _place_on_site(path), content=content)


def _help(command: str) -> str:
    words = [sys.executable, "-m", "paradev", command, "--help"]
    text = subprocess.check_output(words, cwd=ROOT, env=os.environ | {"COLUMNS": "90"}, text=True)
    return f"```text\n{text}```"
