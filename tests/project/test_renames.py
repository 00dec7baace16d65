"""`renamed_from` in an agent's file, and the names that an environment keeps."""

import json

import pytest
from typer.testing import CliRunner

from keylane.cli.main import app
from keylane.errors import UsageError
from keylane.project.renames import Names


def agent(name, more=""):
    return {f"agents/{name}.yaml": f"name: {name}\ndescription: x\nmodel: openai/gpt\n{more}\n"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [("old", ("old",)), ("[a, b]", ("a", "b")), ("007", ("007",)), ("", ()), ("[]", ())],
)
def test_it_takes_one_name_or_a_list(load, text, expected):
    assert load(agent("new", f"renamed_from: {text}")).agents["new"].spec.renamed_from == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (agent("b", "renamed_from: b"), "b.yaml:4: renamed_from: b is this agent's own name"),
        (agent("b", "renamed_from: a") | agent("a"), "b.yaml:4: renamed_from: a is still an agent"),
        (agent("b", "renamed_from:\n- a\n- a"), "b.yaml:6: renamed_from: a is listed twice"),
        (
            agent("b", "renamed_from: a") | agent("c", "renamed_from: [x, a]"),
            "c.yaml:4: renamed_from: a was already renamed to b",
        ),
        (agent("b", "renamed_from: a, c"), "b.yaml:4: renamed_from: 'a, c' is not a name"),
        (agent("b", "renamed_from: {a: c}"), "b.yaml:4: renamed_from: expected a list"),
        (
            agent("b") | {"agents/_defaults.yaml": "renamed_from: a"},
            "_defaults.yaml:1: 'renamed_from' belongs in each agent's own file",
        ),
    ],
)
def test_what_is_ambiguous_is_refused(problems, files, expected):
    [problem] = problems(files)
    assert expected in problem


def test_whatever_still_uses_the_old_name_is_told_the_new_one(problems):
    found = problems(
        agent("dispatch", "renamed_from: ship")
        | {
            "agents/both.yaml": "name: both\ndescription: x\ntype: sequential\nagents: [ship]",
            "connectors/orders.yaml": "mode: inbound\nconfig: {topic: orders}\nagents: [ship]",
            "middleware/ship.py": "def before(content):\n    return content\n",
        }
    )
    assert [problem.partition("/")[0] for problem in found] == [
        "agents",
        "connectors",
        "middleware",
    ]
    assert all("; it was renamed to 'dispatch'" in problem for problem in found)


def test_check_names_each_rename(write):
    folder = str(write(agent("c", "renamed_from: [a, b]")))
    plain, as_json = (
        CliRunner().invoke(app, ["check", folder, *more]) for more in ([], ["--json"])
    )
    assert "c takes over the keys, runs and sessions of b." in plain.stdout
    assert json.loads(as_json.stdout)["renamed"] == {"a": "c", "b": "c"}


def test_the_original_name_is_the_one_under_which_the_environment_has_the_agent(load):
    project = load(agent("c", "renamed_from: [a, b]"))
    assert Names().after(project, []).original("c") == "a"
    assert Names().after(project, [["b"], ["a"]]).original("c") == "b"
    names = Names({"x": "x", "b": "x"}).after(project, [["b"]])
    assert (names.original("c"), names.others("c")) == ("x", ["a", "b", "x"])
    assert names.after(project, [["c"]]) == names == names.after(load(agent("c")), [["c"]])


def test_a_misspelt_name_can_be_corrected_and_a_rename_undone(load):
    names = Names().after(load(agent("b", "renamed_from: shpi")), [["ship"]])
    names = names.after(load(agent("b", "renamed_from: ship")), [["b"], ["ship"]])
    assert names.original("b") == "ship"
    assert names.after(load(agent("ship", "renamed_from: b")), [["b"]]) == names


def test_a_worker_refuses_no_rename_that_a_router_records(load):
    """A router knows only the last deployment, and what it has recorded stays."""
    renamed = load(agent("b", "renamed_from: a"))
    assert Names().after(renamed, [["b"], ["a", "b"]]) == Names().after(renamed, [["b"]])


def test_two_agents_never_become_one(load):
    renamed = load(agent("b", "renamed_from: a"))
    with pytest.raises(UsageError, match="one agent of a and b, but they were deployed side by"):
        Names().after(renamed, [["a", "b"], ["a"]])
    with pytest.raises(UsageError, match="a and b are names of one agent"):
        Names().after(renamed, []).after(load(agent("a") | agent("b")), [])
