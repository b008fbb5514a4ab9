"""The examples in the documentation run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import click
import fsspec
import pytest

from daskelm._cli.main import main
from tests.helpers import commands_in, examples_in, write_sales

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUICK_PAGES = "api.md", "validation.md", "results.md", "serving.md"


@pytest.fixture
def sales(cli):
    """Write the files that the examples take the reader to have."""
    write_sales()


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[] if page.name in QUICK_PAGES else pytest.mark.slow)
        for page in PAGES
        if examples_in(page, "python", "bash")
    ],
)
def test_examples_run(page, cli, sales, monkeypatch):
    """Blocks marked ``python`` or ``bash`` are run here. The tests below take the ``sh`` ones."""
    names = {}
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for language, code in examples_in(page, "python", "bash"):
        if language == "python":
            exec(code, names)
            continue
        for program, *arguments in commands_in(code):
            assert program == "daskelm"
            cli(*arguments)


def shell_commands():
    blocks = (code for page in PAGES for _, code in examples_in(page, "sh"))
    return [command for code in blocks for command in commands_in(code)]


def test_the_examples_of_object_storage_run(cli, sales, tmp_path):
    commands = [command for command in shell_commands() if "s3://" in " ".join(command)]
    assert commands
    bucket = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put_file("sales.parquet", f"{bucket}/sales.parquet")
    for _, *arguments in commands:
        cli(*(argument.replace("s3://bucket", bucket) for argument in arguments))


@pytest.mark.slow
@pytest.mark.parametrize("script", ["benchmark.py", "reproduce.py"])
def test_the_benchmarks_commands_are_valid(script, monkeypatch, tmp_path):
    """They take too long to run, so they are only parsed."""
    monkeypatch.syspath_prepend(ROOT / "scripts")
    program = runpy.run_path(ROOT / "scripts" / script)["main"]
    commands = [command[2:] for command in shell_commands() if f"scripts/{script}" in command]
    assert commands
    for arguments in commands:
        arguments = [str(tmp_path) if argument == "DIR" else argument for argument in arguments]
        command = program.commands[arguments.pop(0)] if script == "benchmark.py" else program
        command.make_context(script, arguments)


def test_no_example_is_left_out():
    """The commands for hosts are run with the cluster tests, and the rest install or test."""
    tried = "s3://|tls|scripts/(benchmark|reproduce).py|^pip install|^scripts/(demo|test)$"
    assert [line for line in map(" ".join, shell_commands()) if not re.search(tried, line)] == []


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
