"""A run's usage is the sum of its requests', and no partial sum passes for the whole."""

from decimal import Decimal
from functools import reduce

from hypothesis import given, settings
from hypothesis import strategies as st

from keylane.journal.usage import Spending, dollars, with_request
from keylane.messages.results import NO_USAGE, TokenUsage

TOKENS = st.integers(0, 10**6)
REQUESTS = st.lists(
    st.builds(
        TokenUsage,
        *[TOKENS] * 4,
        cost=st.none() | st.integers(0, 10**10).map(lambda each: each / 10**9),
        model=st.sampled_from(["a/one", "b/two", None]),
        members=st.sampled_from([(), ("first",), ("first", "inner"), ("second", "inner")]),
    ),
    max_size=8,
)
seeded = settings(derandomize=True, deadline=None, max_examples=60)


def price(requests):
    costs = [each.cost for each in requests]
    return None if None in costs else float(sum(Decimal(repr(each)) for each in costs))


@seeded
@given(REQUESTS)
def test_the_total_and_each_model_have_their_requests(requests):
    total = reduce(with_request, requests, NO_USAGE)
    parts = [(total, requests)]
    for name, usage in total.by_model.items():
        parts.append((usage, own := [it for it in requests if (it.model or "unknown") == name]))
        assert usage.requests == len(own)
    for usage, own in parts:
        assert usage.cost == price(own)
        for field in ("input_tokens", "output_tokens", "total_tokens", "cached_tokens"):
            assert getattr(usage, field) == sum(getattr(each, field) for each in own)
    assert sum(each.requests for each in total.by_model.values()) == len(requests)
    assert NO_USAGE.by_model == {}


@seeded
@given(REQUESTS)
def test_a_limit_counts_what_was_spent_for_its_agent(requests):
    spending = reduce(Spending.with_request, requests, Spending())
    counted = [each for each in requests if each.model]
    assert spending.of(None) == price(counted)
    for member in ("first", "second", "inner"):
        assert spending.of(member) == price([each for each in counted if member in each.members])


def test_dollars_keep_their_cents_and_have_no_exponent():
    shown = [dollars(each) for each in (0.0, 0.5, 1200.0, 4.5e-07, 1e22)]
    assert shown[:4] == ["$0.00", "$0.50", "$1,200.00", "$0.00000045"]
    assert shown[4].endswith(",000.00")
