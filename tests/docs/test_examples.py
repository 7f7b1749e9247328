"""Runs the examples in the README and the manual, each page from top to bottom in an empty folder.

Python blocks share the page's namespace. Of shell blocks, the `stretto` commands are run. The first
line of a block may be a comment that tells both the reader and this test what it takes:

    # Needs a GPU.  # Needs a download.  # Takes minutes.     run with `-m gpu` or `-m slow`
    # Needs your own files.  # Excerpt.                      only syntax and options are checked
    # model.py                                               saved under that name, not run

A command that is meant to fail ends in `# Exits with 1.`
"""

import ast
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import typer
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from stretto.cli import app
from stretto.targets.tensorrt.converters.registry import CONVERTERS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PYTHON, SHELL = {"python", "py"}, {"sh", "bash", "shell", "console"}
NEEDS = {"a GPU": "gpu", "a download": "slow", "Takes minutes": "slow", "your own files": "never", "Excerpt": "never"}


@dataclass
class Block:
    page: Path
    line: int
    language: str
    code: str

    @property
    def needs(self):
        first = self.code.partition("\n")[0]
        declares = re.match(r"# (Needs|Takes minutes|Excerpt)", first)
        return frozenset(need for words, need in NEEDS.items() if declares and words in first)

    @property
    def commands(self):
        """The words of each `stretto` command, and its exit code."""
        for line in self.code.replace("\\\n", " ").splitlines():
            if re.match(r"(\$ )?stretto\b", line):
                words = shlex.split(line.removeprefix("$ "), comments=True)[1:]
                end = next((i for i, word in enumerate(words) if word in ("|", ">", "&&")), None)
                status = re.search(r"# Exits with (\d+)", line)
                yield words[:end], int(status[1]) if status else 0

    def compiled(self):
        return compile(ast.increment_lineno(ast.parse(self.code), self.line), str(self.page), "exec")

    def run(self, namespace):
        if self.language in SHELL:
            for words, status in self.commands:
                result = CliRunner().invoke(app, words, catch_exceptions=False)
                assert result.exit_code == status, f"{self.page.name}:{self.line}: {words}\n{result.output}"
        elif file := re.match(r"# (\w+\.py)\n", self.code):
            Path(file[1]).write_text(self.code)
        else:
            exec(self.compiled(), namespace)


def blocks(page):
    fences = [token for token in MarkdownIt().parse(page.read_text()) if token.type == "fence"]
    found = [Block(page, token.map[0] + 1, token.info.strip(), token.content) for token in fences]
    return [block for block in found if block.language in PYTHON or (block.language in SHELL and list(block.commands))]


def runs():
    """Each page as any machine can run it, then again for each set of needs that its blocks declare."""
    for page in PAGES:
        for needs in sorted({block.needs for block in blocks(page) if "never" not in block.needs}, key=sorted):
            marks = [getattr(pytest.mark, need) for need in needs]
            yield pytest.param(page, needs, marks=marks, id="-".join([page.name, *sorted(needs)]))


@pytest.fixture
def _afresh(tmp_path, monkeypatch):
    """Whatever a page imports from its folder or registers is forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    converters = dict(CONVERTERS)
    yield
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)
    CONVERTERS.clear()
    CONVERTERS.update(converters)
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.mark.usefixtures("_afresh")
@pytest.mark.parametrize(("page", "needs"), list(runs()))
def test_examples_run(page, needs):
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        if block.needs <= needs:
            block.run(namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_that_are_not_run_at_least_parse(page):
    commands = typer.main.get_command(app).commands
    for block in blocks(page):
        assert block.needs or not block.code.startswith("# Needs"), f"line {block.line}: none of {list(NEEDS)}"
        if block.language in PYTHON:
            block.compiled()
        for words, _ in block.commands if block.needs and block.language in SHELL else ():
            commands[words[0]].make_context(words[0], words[1:])


def test_every_option_of_the_command_is_in_the_manual():
    manual = (ROOT / "docs" / "cli.md").read_text()
    for name, command in typer.main.get_command(app).commands.items():
        assert f"stretto {name}" in manual
        for option in command.params:
            flags = [flag for flag in (*option.opts, *option.secondary_opts) if flag.startswith("--")]
            assert not flags or any(flag in manual for flag in flags), f"{name} {flags}"
