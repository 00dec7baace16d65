"""Migration functions, and the examples of the manual."""

import re
from pathlib import Path

import pytest
from support.system import write_files

from keylane.testing import Sandbox

DOCS = Path(__file__).parents[2] / "docs"
OLD = """
    def send(text: str):
        seen.append(text)
        return text

    async def flow(run, payload):
        first = await run.call(send, "a")
        await run.signal("wake")
        return [first, await run.approval("Go?")]
"""
MIGRATIONS = """
    def rename(steps, payload):
        steps[0].name, steps[0].arguments = "workflows.main.post", {"body": "a"}
        return steps

    def drop_first(steps, payload):
        return steps[1:]

    def keep_none(steps, payload):
        return []
"""


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    code = blocks("workflows.md", "python")[0]
    files = {"agents/publish.yaml": blocks("workflows.md", "yaml")[0], "workflows/publish.py": code}
    write_files(tmp_path / "v1", files)
    review = '    score = await run.call(review, text=payload["text"])\n    try:'
    files["workflows/publish.py"] = code.replace("    try:", review) + "def review(text): ...\n"
    files["migrations/publish.py"] = blocks("deployments.md", "python")[0]
    write_files(tmp_path / "v2", files)
    first, *_, deploy = blocks("testing.md", "python")

    monkeypatch.chdir(tmp_path / "v1")
    exec(first, names := {})
    names["test_a_text_is_published_once_approved"]()
    names["test_no_crash_does_harm"]()
    monkeypatch.chdir(tmp_path)
    exec(deploy, names)
    assert names["run"].output == {"url": "/posts/5"}


@pytest.mark.parametrize(
    ("function", "new", "first", "calls"),
    [
        ("rename", OLD.replace("send", "post").replace("text", "body"), "a", []),
        ("drop_first", OLD.replace('await run.call(send, "a")', "None"), None, []),
        (
            "keep_none",
            OLD.replace("first =", "await run.call(new)\n        first =", 1)
            + "\n    def new():\n        seen.append('new')\n",
            "a",
            ["new"],
        ),
    ],
    ids=["rename", "drop", "insert"],
)
def test_a_migration_repeats_no_call(project, seen, function, new, first, calls):
    box = Sandbox(project(OLD))
    run = box.run("flow")
    box.deploy(project(new, files={"migrations/m.py": MIGRATIONS}))
    assert run.signal("wake").status == "quarantined"
    if not run.migrate(f"m.{function}").approvals:
        run.signal("wake")  # its first wait was dropped
    assert (run.approve().output[0], seen()) == (first, calls)
