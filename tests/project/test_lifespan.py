"""What `keylane check` says of `lifespan.py`, and loading from a snapshot."""

import shutil
import sys

import pytest

from keylane.project.loader import load_project
from keylane.project.sources import read_snapshot

PROJECT = {
    "agents/a.yaml": "name: a\ndescription: A test.\ntype: tool\ntool_name: t.f",
    "tools/t.py": "def f(payload): ...",
}
HEAD = "from contextlib import *\n"


@pytest.mark.parametrize(
    ("code", "line", "cause"),
    [
        ("import no_such_package", 2, "ModuleNotFoundError"),
        ("async def life_span(): yield", 1, "there is no function 'lifespan'"),
        ("lifespan = 3", 1, "found a value of type int"),
        ("@contextmanager\ndef lifespan(): yield", 2, "this one is not async"),
        ("@asynccontextmanager\nasync def lifespan(): ...", 2, "this one has no `yield`"),
        ("@contextmanager\nasync def lifespan(): yield", 2, "this one is under @contextmanager"),
        ("@asynccontextmanager\nasync def lifespan(app): yield", 2, "found lifespan(app)"),
    ],
)
def test_a_wrong_lifespan_is_a_problem_with_a_place(problems, code, line, cause):
    [problem] = problems(PROJECT | {"lifespan.py": HEAD + code})

    assert problem.startswith(f"lifespan.py:{line}: ")
    assert cause in problem


@pytest.mark.parametrize("decorator", ["", "@asynccontextmanager\n"])
def test_loading_does_not_enter_it(load, decorator):
    code = f"{HEAD}seen = []\n{decorator}async def lifespan():\n    seen.append(1)\n    yield"

    assert load(PROJECT | {"lifespan.py": code}).code.lifespan
    assert sys.modules["lifespan"].seen == []


def test_a_snapshot_loads_and_imports_whatever_became_of_its_files(write):
    lazy = {"gone/deep/a.py": "N = 1", "package/__init__.py": "N = 2", "bare/b.py": "N = 3"}
    folder = write(PROJECT | lazy)
    snapshot = read_snapshot(folder)
    for name in ("agents", "tools", "gone", "package"):
        shutil.rmtree(folder / name)
    write({"bare/__init__.py": "broken(", "tools/__init__.py": "broken("}, folder)

    project = load_project(folder, snapshot)

    assert project.deployment == snapshot.deployment
    assert [project.code.module(n).N for n in ("gone.deep.a", "package", "bare.b")] == [1, 2, 3]
