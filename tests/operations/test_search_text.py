"""Where a payload has a text, and the part of the text that PostgreSQL looks for first."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keylane.errors import UsageError
from keylane.operations.search.text import id_end, path_to, plain_part, trimmed


@given(st.text(), st.text(min_size=1), st.text(), st.booleans())
def test_a_value_is_found_however_it_is_escaped(before, text, after, ascii_only):
    payload = json.dumps({"a": [None, {"b": before + text + after}]}, ensure_ascii=ascii_only)

    assert plain_part(text) in payload.encode().lower().decode()
    assert path_to(text, payload.encode()) == "a.1.b"


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("19.90", "total"),
        ("36893488147419103232", "id"),
        ("ZOË", "name"),
        ("true", "paid"),
        ("eu-7", "_kafka.key"),
        ("orders", None),
        ("total", None),
        ("null", None),
    ],
)
def test_values_are_searched_as_written_and_names_are_not(text, path):
    payload = """{"total": 19.90, "id": 36893488147419103232, "name": "Zo\\u00eb", "paid": true,
        "note": null, "_kafka": {"topic": "orders", "key": "eu-7"}}"""

    assert path_to(text, payload.encode()) == path


@pytest.mark.parametrize("typed", ["…0123456ABC", "...0123456abc", "\u00a00123456abc\u200b\n"])
def test_a_short_id_is_read_as_it_is_copied(typed):
    assert id_end(trimmed(typed)) == "0123456abc"


@pytest.mark.parametrize("typed", ["", " \t", "x" * 10_001, "\udcff"])
def test_a_text_that_cannot_be_searched_for_is_refused(typed):
    with pytest.raises(UsageError):
        trimmed(typed)
