import itertools
import textwrap

import pytest

from keylane.errors import UsageError
from keylane.project.loader import load_project


@pytest.fixture
def write(tmp_path):
    """Writes files, given as text or bytes, into a new folder at each call."""
    numbers = itertools.count()

    def write(files, folder=None):
        folder = folder or tmp_path / f"project{next(numbers)}"
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            data = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
            (folder / name).write_bytes(data)
        return folder

    return write


@pytest.fixture
def load(write):
    return lambda files: load_project(write(files))


@pytest.fixture
def problems(load):
    """The `file:line: cause` lines with which a project is refused."""

    def problems(files):
        with pytest.raises(UsageError) as refusal:
            load(files)
        return str(refusal.value).splitlines()[1:]

    return problems
