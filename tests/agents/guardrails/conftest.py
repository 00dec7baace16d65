import itertools
import json
from textwrap import dedent

import pytest
import yaml
from support.system import write_files

from keylane.testing import Sandbox


@pytest.fixture
def project(tmp_path):
    """Writes a project. A value that is a dict holds the fields of the agent of that name."""
    numbers = itertools.count()

    def write(files):
        folder, written = tmp_path / f"project-{next(numbers)}", {}
        for name, content in files.items():
            if isinstance(content, dict):
                model = {} if "type" in content else {"model": "openai/main"}
                fields = {"name": name, "description": "A test.", **model, **content}
                name, content = f"agents/{name}.yaml", yaml.safe_dump(fields)
            written[name] = dedent(content)
        write_files(folder, written)
        return folder

    return write


class Model:
    """Answers as `reply` and judges as `verdict`: each a value, or a function of the messages."""

    def __init__(self):
        self.reply, self.verdict = "Fine.", False
        self.asked, self.judged = [], []

    def __call__(self, messages):
        judging = (messages[0]["content"] or "").startswith("You are a guardrail")
        (self.judged if judging else self.asked).append(messages)
        answer = self.verdict if judging else self.reply
        answer = answer(messages) if callable(answer) else answer
        return json.dumps({"violation": answer}) if isinstance(answer, bool) else answer

    @property
    def conversation(self):
        return [each["content"] for each in self.asked[-1] if each["role"] != "system"]


@pytest.fixture
def model():
    return Model()


@pytest.fixture
def sandbox(project, model):
    return lambda files: Sandbox(project(files), model=model)
