import itertools
import sys
from textwrap import dedent

import pytest
from support.system import write_files
from testing.saga import Shop

from keylane.testing import Sandbox

IMPORTS = """
import asyncio, datetime, logging, pathlib, random, time, uuid
from keylane import *
seen = []
"""


@pytest.fixture
def project(tmp_path):
    """Writes a project whose agent `flow` is the function `flow`, and whose tools are beside it."""
    numbers = itertools.count()

    def write(code, fields="", files=None):
        folder = tmp_path / f"project-{next(numbers)}"
        agent = "name: flow\ndescription: A test.\ntype: workflow\nworkflow: main.flow\n"
        code = IMPORTS + dedent(code)
        main = {"agents/flow.yaml": agent + dedent(fields), "workflows/main.py": code}
        write_files(folder, main | (files or {}))
        return folder

    return write


@pytest.fixture
def sandbox(project):
    return lambda *arguments, **options: Sandbox(project(*arguments, **options))


class Seen:
    """The active project's `seen` list, which its tools use as their destination."""

    def __call__(self):
        return sys.modules["workflows.main"].seen

    @property
    def watched(self):
        return {"observe": self, "reset": lambda: self().clear()}


@pytest.fixture
def seen():
    return Seen()


@pytest.fixture
def shop(sandbox):
    return lambda *arguments, **options: Shop(sandbox, *arguments, **options)
