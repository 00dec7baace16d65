"""Help and usage errors are drawn by typer, click and rich together, whose versions must agree."""

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from keylane.cli.main import app


def paths(command, path=()):
    yield path
    for name, inner in getattr(command, "commands", {}).items():
        yield from paths(inner, (*path, name))


@pytest.mark.parametrize("path", list(paths(get_command(app))), ids=" ".join)
def test_every_command_explains_itself(path):
    helped = CliRunner().invoke(app, [*path, "--help"], catch_exceptions=False)
    refused = CliRunner().invoke(app, [*path, "--nonsense"], catch_exceptions=False)

    assert helped.exit_code == 0 and "Usage" in helped.output
    assert refused.exit_code == 2 and "No such option" in refused.output


def test_a_missing_argument_and_a_wrong_choice_are_usage_errors():
    missing = CliRunner().invoke(app, ["runs", "show"], catch_exceptions=False)
    wrong = CliRunner().invoke(app, ["run", "--role", "cook"], catch_exceptions=False)

    assert missing.exit_code == 2 and "Missing argument" in missing.output
    assert wrong.exit_code == 2 and "'worker'" in wrong.output
