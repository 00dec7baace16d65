"""The manual names what the product has, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import typer.main
from prometheus_client.metrics import MetricWrapperBase

from keylane import metrics
from keylane.cli.main import app
from keylane.settings import Settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]
MANUAL = "\n".join(page.read_text() for page in PAGES)
REFERENCE = (ROOT / "docs/reference.md").read_text()
COMMANDS = typer.main.get_command(app).commands


def test_every_setting_is_documented():
    names = [f"KEYLANE_{name.upper()}" for name in Settings.model_fields]
    missing = [name for name in names if not re.search(rf"\b{name}\b", MANUAL)]
    assert missing == ["KEYLANE_DIRECTORY", "KEYLANE_VARIABLES"]  # fields, but not variables


def test_every_metric_is_in_the_reference():
    every = [each for each in vars(metrics).values() if isinstance(each, MetricWrapperBase)]
    assert every
    named = re.findall(r"`(keylane_\w+?)(?:_total)?`", REFERENCE)
    assert {each._name for each in every} == set(named)


def test_every_command_is_in_the_reference():
    for name, command in COMMANDS.items():
        rows = " ".join(
            line for line in REFERENCE.splitlines() if re.search(rf"`keylane {name}[ `]", line)
        )
        assert rows, name
        assert set(getattr(command, "commands", ())) <= set(re.findall(r"[\w-]+", rows))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_and_commands_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for name, rest in re.findall(r"(?:^|`)keylane ([a-z-]+)([^`|#\n]*)", text, re.MULTILINE):
        command = COMMANDS[name]
        if (words := rest.split()) and hasattr(command, "commands"):
            command = command.commands[words[0].rstrip("\\")]
        options = {option for parameter in command.params for option in parameter.opts}
        assert set(re.findall(r"(?<= )--[a-z-]+", rest)) <= options | {"--help"}, (name, rest)
