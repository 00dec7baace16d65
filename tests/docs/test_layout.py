"""What the architecture page says of the source, beyond the import contracts."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE, TESTS = ROOT / "src/keylane", ROOT / "tests"
PAGE = (ROOT / "docs/architecture.md").read_text()
ACROSS_THE_SOURCE = "benchmarks brokers chaos debezium deploy docs outages security support upgrade"


def folders(root):
    return [path for path in root.iterdir() if path.is_dir() and any(path.rglob("*.py"))]


def test_no_folder_has_more_than_25_files():
    every = [SOURCE, *SOURCE.rglob("*/"), *TESTS.rglob("*/")]
    every.remove(SOURCE / "store" / "migrations")  # one numbered sequence, which only grows
    sizes = {path: sum(each.is_file() for each in path.glob("*")) for path in every}
    assert not [path for path, size in sizes.items() if size > 25 and path.name != "__pycache__"]


def test_the_folders_of_the_tests_mirror_those_of_the_source():
    own = {path.name for path in folders(TESTS)} - set(ACROSS_THE_SOURCE.split())
    assert own - {"node"} == {path.name for path in folders(SOURCE)} - {"demo"}


def test_the_page_names_every_folder_and_only_files_that_exist():
    assert not [path.name for path in folders(SOURCE) if f"`{path.name}/`" not in PAGE]
    named = re.findall(r"`([\w/]+(?:\.py|\.sql|\.html|/))`", PAGE)
    assert not [name for name in named if not ((SOURCE / name).exists() or (ROOT / name).exists())]


@pytest.mark.parametrize("name", ["record", "execution"])
def test_nothing_outside_it_assigns_to(name):
    def is_named(node):
        return (getattr(node, "id", None) or getattr(node, "attr", "")).lstrip("_") == name

    assert not [
        f"{path}:{node.lineno}"
        for path in SOURCE.rglob("*.py")
        if path.name != "logs.py" and path.name != "uncaught.py"  # theirs is a log record
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store and is_named(node.value)
    ]
