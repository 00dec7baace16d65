"""Which charges a run's refunds have undone."""

from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from keylane.journal import entries as e
from keylane.journal.undoing import undone
from keylane.journal.values import encode


def call(number, name, arguments, result=None):
    asked = e.Asked(number + 1, number, "tool", name, None, f"{name}-{number}")
    request, stored = (e.Stored(Raw(encode(each, "it"))) for each in (arguments, result))
    return e.StepState(asked, effect="verified", request=request, result=stored)


@given(st.lists(st.none() | st.integers(0, 9), max_size=12), st.booleans())
def test_no_charge_is_taken_for_undone_that_was_not(moves, refunds_name_their_charge):
    """A move is a charge, or else picks the standing charge to refund."""
    calls, standing, truth = [], [], set()
    for number, move in enumerate(moves):
        if move is None or not standing:
            calls.append(call(number, "charge", {"amount": 5}, f"payment-{number}"))
            standing.append(number)
        else:
            charge = standing.pop(move % len(standing))
            arguments = {"payment": f"payment-{charge}"} if refunds_name_their_charge else {}
            calls.append(call(number, "refund", arguments))
            truth |= {f"charge-{charge}", f"refund-{number}"}
    found = set(undone(calls, {"refund": ("charge",)}, b"{}"))
    assert found == truth if refunds_name_their_charge else found <= truth
