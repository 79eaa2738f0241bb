"""Every `sh` and `python` block of the manual runs, from the top of its page, in a fresh folder.

A page has one shell and one interpreter, as its reader does. `console` blocks are not run.
"""

import re
import subprocess
import sys
import textwrap
from contextlib import ExitStack

import psutil
import pytest

from tests.processes import wait_until
from tests.tools import CHECKOUT, activated, succeeds, with_descendants

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
DEMO = "distcal demo --keep demo"
FENCE = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", re.MULTILINE | re.DOTALL)

# Each reads the names of blocks, runs them, and marks those that succeed.
SHELL = 'while read -r _block; do source "$_block" </dev/null; touch "$_block.done"; done'
PYTHON = """
import pathlib, sys
names = {"__name__": "__main__"}
for block in map(str.strip, sys.stdin):
    exec(compile(pathlib.Path(block).read_text("utf-8"), block, "exec"), names)
    pathlib.Path(block + ".done").touch()
"""
READERS = {
    "sh": ["bash", "-euo", "pipefail", "-c", SHELL],
    "python": [sys.executable, "-u", "-c", PYTHON],
}


def follow(page, tmp_path, demo=None):
    """`demo` is what that command has already made, for the pages that begin with it."""
    text, log = page.read_text(encoding="utf-8"), tmp_path / "log"
    (folder := tmp_path / "reader").mkdir()
    with ExitStack() as stack:
        output = stack.enter_context(log.open("w"))
        settings = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output, "text": True}
        readers = {
            language: stack.enter_context(
                with_descendants(command, cwd=folder, env=activated(), **settings)
            )
            for language, command in READERS.items()
        }
        for fence in FENCE.finditer(text):
            place = f"{page.name}:{len(text[: fence.start()].splitlines()) + 1}"
            assert fence[1] not in ("bash", "shell", "py"), f"{place}: use sh, python or console"
            if fence[1] in readers:
                code = textwrap.dedent(fence[2]).replace(f"{DEMO}\n", f"cp -r '{demo}' demo\n")
                (block := tmp_path / place).write_text(code, encoding="utf-8")
                assert runs(readers[fence[1]], block), f"{place} failed:\n{log.read_text()[-4000:]}"
    return folder


def runs(reader, block):
    print(block, file=reader.stdin, flush=True)
    done = block.with_name(f"{block.name}.done")
    wait_until(lambda: done.exists() or reader.poll() is not None, 380)
    return done.exists()


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    succeeds(DEMO.split(), cwd=(folder := tmp_path_factory.mktemp("demo")))
    assert "The totals are met" in (folder / "demo" / "distcal-demo.html").read_text("utf-8")
    return folder / "demo"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_commands_run(page, tmp_path, demo):
    follow(page, tmp_path, demo)


def broken_links(page):
    """The page's links to files, or to headings, that do not exist."""

    def prose(path):
        return FENCE.sub("", path.read_text("utf-8"))

    def anchors(path):
        headings = re.findall(r"^#+ (.+)", prose(path), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]

    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", [*PAGES, CHECKOUT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_a_page_s_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_broken_link_is_named(tmp_path):
    (page := tmp_path / "page.md").write_text("# A `b` (c)\n[1](#a-b-c) [2](page.md#d) [3](e.md)\n")
    assert broken_links(page) == ["page.md#d", "e.md"]


def page_of(tmp_path, *blocks):
    text = "".join(f"Prose.\n\n```{language}\n{code}\n```\n" for language, code in blocks)
    (page := tmp_path / "page.md").write_text(text)
    return page


def test_blocks_share_their_state_and_leave_nothing_running(tmp_path):
    page = page_of(
        tmp_path,
        ("sh", "sleep 300 &\npid=$!"),
        ("python", "import pathlib"),
        ("console", "false"),
        ("sh", 'kill -0 "$pid"\necho "$pid" > pid'),
        ("python", "pathlib.Path('pid').rename('moved')"),
    )
    pid = int((follow(page, tmp_path) / "moved").read_text())

    def ended():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(ended, 20)


@pytest.mark.parametrize("block", [("sh", "false | cat\ntrue"), ("python", "1 / 0"), ("bash", "")])
def test_a_failing_block_is_named(tmp_path, block):
    with pytest.raises(AssertionError, match=r"page\.md:3"):
        follow(page_of(tmp_path, block), tmp_path)
