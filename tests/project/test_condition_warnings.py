import pytest

AGENT = "name: aa\ndescription: d\nmodel: x/y\n"
TOOLS = "from keylane import tool\n\n@tool(read_only=True)\ndef f(x: str): ...\n"
INBOUND = "type: kafka\nmode: inbound\nconfig: {topic: orders}\nagents: [aa]\n"


@pytest.mark.parametrize(
    ("condition", "advice"),
    [
        ("input.op == 'c' or 'u'", "'u' is compared with nothing"),
        ("input.n == 1 or -2", "-2 is compared with nothing"),
        ("input.a and (input.op != 'c' and 'u')", "'u' is compared with nothing"),
        ("not (input.op == 'c' or 'u')", "'u' is compared with nothing"),
        ("input.op == ('c' or 'u')", "'c' is compared with nothing"),
        ("input.a and 'x' and 'y' in input.tags", "'x' is compared with nothing"),
        ("input.status in ('paid')", "write ['paid']"),
        ('input.é == 1 or input.status not in ( "paid" )', "write ['paid']"),
        ("input._kafka.header['ce-type'] == 'x'", "did you mean 'headers'?"),
        ("input.op == 'c' or input.op == 'u'", None),
        ("input.op in ('c', 'u') and input.status in ('paid',)", None),
        ("(input.op in 'cu') and input.note == \"in ('x')\"", None),
        ("(input.total or 0) > 5 and (input.a or input.b or 'eu') == 'eu'", None),
        ("input.a or true or True", None),
        ("input._kafka.headers.type == 'x' and input.row._kafka.other and input._kafka", None),
    ],
)
def test_a_condition_that_does_not_say_what_it_seems_to_is_a_warning(load, condition, advice):
    files = {"agents/aa.yaml": AGENT, "connectors/in.yaml": f"{INBOUND}when: {condition}"}
    found = [(each.place.line, advice in each.cause) for each in load(files).warnings]
    assert found == ([(5, True)] if advice else [])


@pytest.mark.parametrize(
    "fields",
    [
        "tools:\n  - t.f: input.op == 'c' or 'u'",
        "discoverable_tools:\n  - t.f: context.op == 'c' or 'u'",
        "tools: [t.f]\napproval:\n  tools:\n    - t.f: param.x == ('u' or 'c')",
    ],
)
def test_an_agents_conditions_are_checked_too(load, fields):
    [warning] = load({"agents/aa.yaml": AGENT + fields, "tools/t.py": TOOLS}).warnings
    assert warning.place.line == len((AGENT + fields).splitlines())
    assert "'u' is compared with nothing" in warning.cause
