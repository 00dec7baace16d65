import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from keylane.errors import UsageError
from keylane.project import starter
from keylane.project.loader import load_project

AGENT = "name: a\ndescription: d\ntype: tool\ntool_name: t.f\n"
NOISY = {"agents/a.yaml": AGENT, "tools/t.py": "print('hello')\ndef f(payload): ..."}


def keylane(*arguments):
    command = [sys.executable, "-m", "keylane", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_init_makes_a_project_that_works(tmp_path):
    folder = tmp_path / "my shop"
    made = keylane("init", folder)
    assert (made.returncode, f"cd '{folder}'" in made.stdout) == (0, True)
    project = load_project(folder)
    agent = project.agents[starter.AGENT]
    assert (project.warnings, len(project.connectors)) == ([], 1)
    output = agent.tool.function(payload=json.loads(starter.EVENT))
    assert (output["total"], agent.deliverable(output, {})) == (12, True)
    assert load_project(folder).deployment == project.deployment
    (folder / "invoices" / output["file"]).unlink()
    assert agent.deliverable(output, {}) is False


def test_the_manuals_examples_load(load):
    page = (Path(__file__).parents[2] / "docs/project.md").read_text()
    blocks = re.findall(r"```(?:yaml|python)\n(.*?)```", page, re.DOTALL)
    agent, tool, lifespan, saving, connector, supplied = blocks
    examples = {"agents/s.yaml": agent, "tools/books.py": tool, "connectors/orders.yaml": connector}
    examples |= {"lifespan.py": lifespan, "tools/orders.py": saving, "tools/__init__.py": supplied}
    project = load(starter.FILES | examples)
    assert project.code.lifespan and project.function("tools", "orders.save")
    assert (sorted(project.agents), project.warnings) == (["orders", "support"], [])
    assert project.function("tools", "books.stock")("A-1") == 3
    assert "30 days" in project.function("tools", "web_search")("Returns?")[0]


def test_init_overwrites_nothing(write):
    folder = write({"tools/invoices.py": "mine"})
    with pytest.raises(UsageError, match="nothing was written"):
        starter.write_starter(folder)
    assert [path.read_text() for path in folder.rglob("*.*")] == ["mine"]
    repository = write({".gitignore": "mine"})
    starter.write_starter(repository)
    assert (repository / ".gitignore").read_text() == "mine"
    with pytest.raises(UsageError, match="cannot write"):
        starter.write_starter(repository / ".gitignore")


def test_check_passes_with_warnings(write):
    checked = keylane("check", write(NOISY), "--json")
    warning, summary = map(json.loads, checked.stdout.splitlines())
    assert (checked.returncode, summary["level"], summary["agents"]) == (0, "ok", ["a"])
    assert (warning["level"], warning["file"], warning["line"]) == ("warning", "tools/t.py", 2)
    assert "@tool(idempotent=True)" in warning["cause"]


def test_check_fails_with_problems(write):
    checked = keylane("check", write(NOISY | {"agents/a.yaml": AGENT + "timout: 9"}), "--json")
    assert (checked.returncode, json.loads(checked.stdout)["line"]) == (2, 5)
    assert "agents/a.yaml:5: unknown field 'timout'" in checked.stderr
    assert "Traceback" not in checked.stderr


@pytest.mark.parametrize("files", [{"notes.txt": ""}, {"agents/a.txt": ""}])
def test_a_folder_without_agents_is_no_project(write, files):
    with pytest.raises(UsageError, match="no agent"):
        load_project(write(files))
