"""The examples of docs/bursts.md run as they are written."""

import re
from pathlib import Path

from support.system import write_files

from keylane.project.loader import load_project
from keylane.testing import Sandbox

PAGE = (Path(__file__).parents[2] / "docs/bursts.md").read_text()
TRANSCRIPT = """
    name: transcript
    description: d
    type: tool
    tool_name: chat.transcript
    concurrency: {key: id, on_conflict: collect, debounce: 1}
"""


def test_the_examples_run(tmp_path, monkeypatch):
    [agent], (tool, test) = (
        re.findall(f"```{it}\n(.*?)```", PAGE, re.S) for it in ("yaml", "python")
    )
    files = {"agents/support.yaml": agent, "tools/chat.py": tool}
    write_files(tmp_path, files | {"agents/transcript.yaml": TRANSCRIPT})
    assert not load_project(tmp_path).warnings
    monkeypatch.chdir(tmp_path)
    exec(test, names := {})
    names["test_four_messages_get_one_reply"]()
    first, _ = Sandbox(".").burst("transcript", [{"id": 1, "text": text} for text in "ab"])
    assert first.output == "a\nb"
