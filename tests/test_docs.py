"""The examples in the documentation run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import click
import pytest

from daskelm._cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUICK_EXAMPLES = "api", "validation", "results", "serving"
SLOW_EXAMPLES = "tutorial", "forecasts", "pricing", "grids", "text", "recipes"


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in QUICK_EXAMPLES),
        *(pytest.param(f"docs/{name}.md", marks=pytest.mark.slow) for name in SLOW_EXAMPLES),
    ],
)
def test_examples_run(page, cli, monkeypatch):
    """Blocks marked ``python`` or ``bash`` are run; ``sh`` ones need the reader's own files."""
    blocks = re.findall(r"```(python|bash)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    names = {}
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for language, code in blocks:
        if language == "python":
            exec(code, names)
            continue
        for program, *arguments in map(shlex.split, code.splitlines()):
            assert program == "daskelm"
            cli(*arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_flag_is_documented():
    """Some spelling of each option appears as a whole word, and not only as part of another."""
    text = "\n".join(page.read_text() for page in PAGES)
    documented = set(re.findall(r"(?<![\w-])--?\w[\w-]*", text))
    spellings = [
        option.opts
        for command in main.commands.values()
        for option in command.params
        if isinstance(option, click.Option)
    ]
    assert [flags for flags in spellings if documented.isdisjoint(flags)] == []
