import pytest
from hypothesis import given
from hypothesis import strategies as st

from keylane.project.conditions import Condition, ConditionError

EVENT = {
    "op": "u",
    "before": None,
    "after": {"status": "paid", "total": 120, "items": [{"sku": "é"}], "a-b": True},
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("input.after.status == 'paid'", True),
        ("input.before.status == 'paid'", False),
        ("input.before.status != 'paid'", True),
        ("input.before == null and input.nothing.deep is None", True),
        ("input.before.total > 100 or input.before.total <= 100", False),
        ("'x' in input.before.tags", False),
        ("'x' not in input.before.tags", True),
        ("input.nothing in 'text'", False),
        ("input.op in ['c', 'u'] and input.op not in ('d',)", True),
        ("-1 < input.after.total <= 120", True),
        ("input.after.items[0].sku == 'é' == input.after.items[-1]['sku']", True),
        ("input.after.items[1] == null", True),
        ("input.after['a-b'] == true", True),
        ("not input.before\n  and input.after  # spans lines", True),
        ("(input.nothing or 5) == 5", True),
        ("\n(input.before) or (input.op)", True),
        ("input.after.keys or input.op.upper or input.__class__", False),
    ],
)
def test_reads_events(text, expected):
    assert Condition(text).holds(input=EVENT) is expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "input.a = 5",
        "input.a; input.b",
        "input.a == 1, input.b == 2",
        "input.a.lower() == 'x'",
        "input.a + 1 > 2",
        "input.a == paid",
        "param.a",
        "[x for x in input]",
        "input[input.a]",
        "'a'.b",
        "f'{input}'",
        "(x := 1)",
        "input.a == 1) or (input.b",
        "not " * 500 + "input",
        "(" * 4000 + ")" * 4000,
        "input" + ".a" * 4000,
    ],
    ids=lambda text: text[:30],
)
def test_anything_else_is_refused(text):
    with pytest.raises(ConditionError):
        Condition(text, ["input"])


def test_unlike_types_are_an_error_that_quotes_no_value():
    with pytest.raises(ConditionError) as error:
        Condition("input.total > 5").holds(input={"total": "private"})
    assert "private" not in str(error.value)


@pytest.mark.parametrize("param", [{}, {"to": None}, {"to": {}}, {"to": {"limit": None}}])
def test_a_strict_condition_does_not_guess(param):
    with pytest.raises(ConditionError):
        Condition("param.to.limit > 5", strict=True).holds(param=param)


terms = st.sampled_from(["input['a']", "input['b']", "0", "-1", "2.5"])
signs = st.sampled_from([" == ", " != ", " < ", " <= ", " > ", " >= "])
expressions = st.recursive(
    st.tuples(terms, signs, terms).map("".join)
    | st.tuples(terms, signs, terms, signs, terms).map("".join),
    lambda inner: (
        inner.map("not {}".format)
        | st.tuples(inner, st.sampled_from(["and", "or"]), inner).map(lambda p: f"({' '.join(p)})")
    ),
    max_leaves=6,
)


@given(expressions, st.integers(-2, 3), st.integers(-2, 3))
def test_agrees_with_python_where_every_key_is_present(text, a, b):
    event = {"a": a, "b": b}
    assert Condition(text).holds(input=event) == eval(text, {"input": event})
