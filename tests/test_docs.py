"""The examples in the README and the docs are run, and their links are followed.

A page's `python` blocks run in order, as one script, in an empty folder; a page whose code mentions Slurm gets a real
one. A comment on the line before a block changes that:

    <!-- not run: the reason -->    the block is only compiled
    <!-- file: relative/path -->    the block, in any language, is saved under that name first, and is not run
"""

import ast
import os
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import run_script

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"(?:^ *<!-- (?P<mark>not run|file): (?P<detail>\S[^\n]*?) -->\s*?\n)?"
    r"^ *```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^ *```",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    line: int
    language: str
    code: str
    mark: str | None
    detail: str | None


def blocks_of(text):
    return [
        Block(
            text.count("\n", 0, found.start("code")),
            found["language"],
            textwrap.dedent(found["code"]),
            *found.group("mark", "detail"),
        )
        for found in BLOCK.finditer(text)
    ]


def script_of(blocks):
    """The blocks that run, each on its own lines of the page, so that a traceback points into the page."""
    script = ""
    for block in blocks:
        if block.language == "python" and block.mark is None:
            script += "\n" * (block.line - script.count("\n")) + block.code
    return script


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "tutorial.md"], ids=lambda page: page.name)
def test_the_examples_work(page, tmp_path, request):
    run_page(page, tmp_path, request)


def run_page(page, tmp_path, request):
    blocks = blocks_of(page.read_text(encoding="utf-8"))
    for block in blocks:
        if block.language == "python":
            compile("\n" * block.line + block.code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if block.mark == "file":
            (tmp_path / block.detail).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / block.detail).write_text(block.code, encoding="utf-8")
    if script := script_of(blocks):
        saved = "".join(block.code for block in blocks if block.mark == "file")
        if "slurm" in (script + saved).lower():
            request.getfixturevalue("slurm")
        return run_script(tmp_path, script, env=os.environ | {"HOME": str(tmp_path), "XDG_STATE_HOME": ""})


def test_only_unmarked_python_blocks_are_run():
    page = (
        "```python\nfirst\n```\n"
        "<!-- not run: it needs a GPU -->\n\n```python\nskipped\n```\n"
        "<!-- file: a.py -->\n```python\nsaved\n```\n"
        "```sh\nshell\n```\n"
        "- a list\n  ```python\n  second\n  ```\n"
    )
    script = script_of(blocks_of(page))
    assert script.split() == ["first", "second"]
    assert script.splitlines().index("second") == page.splitlines().index("  second")


@pytest.mark.slow
def test_the_tutorial_prints_what_it_shows(tmp_path, request):
    page = ROOT / "docs" / "tutorial.md"
    shown = [
        line
        for block in blocks_of(page.read_text(encoding="utf-8"))
        if block.language == "text"
        for line in block.code.splitlines()
    ]
    printed = run_page(page, tmp_path, request).stdout.splitlines()
    assert {line for line in shown if not line.startswith(("lyapunov:", "hpc-workers:"))} <= set(printed)


def prose_of(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, start):
    path, _, anchor = link.partition("#")
    target = start.parent / path if path else start
    return target.exists() and (not anchor or anchor in anchors_of(target))


def broken_links(page):
    links = re.findall(r"\]\(([^)\s]+)\)", prose_of(page))
    return [link for link in links if "://" not in link and not leads_somewhere(link, page)]


def test_every_link_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
    assert [(page.name, link) for page in pages for link in broken_links(page)] == []


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# The `map=` option\n```sh\n# code\n```\n[1](#the-map-option) [2](a.md#code) [3](b.md) [4](a.md)")
    assert broken_links(page) == ["a.md#code", "b.md"]


def test_every_page_that_the_source_names_exists():
    folders = ("workers", "managers", "hydra_plugins", "examples", "benchmarks")
    named = [
        (str(path.relative_to(ROOT)), link)
        for folder in folders
        for path in (ROOT / folder).rglob("*.py")
        for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", path.read_text(encoding="utf-8"))
    ]
    assert named and [(path, link) for path, link in named if not leads_somewhere(link, ROOT / "README.md")] == []


def test_the_readme_lists_every_page():
    readme = prose_of(ROOT / "README.md")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
