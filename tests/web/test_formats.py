"""How values read on a page."""

import json

from hypothesis import given
from hypothesis import strategies as st

from keylane.web.formats import HEIGHT, as_json, chart

values = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@given(values)
def test_shown_json_hides_nothing_and_means_the_same(value):
    shown = as_json(value)

    assert shown.replace("\n", "").isprintable()
    assert json.loads(shown) == value


@given(st.lists(st.integers(0, 10**9)))
def test_every_bar_fits_and_only_nothing_is_invisible(counts):
    drawn = chart(counts)

    assert drawn.top % 2 == 0 and drawn.top >= max(counts, default=0)
    assert all(height <= HEIGHT for height in drawn.heights)
    assert [height > 0 for height in drawn.heights] == [count > 0 for count in counts]


def test_a_deep_value_is_not_indented():
    text = "[" * 500 + ", ".join("0" * 10_000) + "]" * 500
    assert as_json(json.loads(text)) == text
