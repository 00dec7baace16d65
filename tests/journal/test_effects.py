"""The pure rules of the effect table, and errors as text."""

from hypothesis import given
from hypothesis import strategies as st

from keylane.journal.effects import REMEDIES, backoff, stricter
from keylane.journal.failures import MAX_MESSAGE_LENGTH, describe
from keylane.scrubbing import declare

declarations = st.sampled_from(list(REMEDIES))
seconds = st.floats(0, 10_000)


@given(declarations, declarations, st.sampled_from(["cut_off", "raised"]))
def test_a_call_runs_again_unasked_only_if_both_declarations_allow_it(attempted, deployed, doubt):
    remedy = REMEDIES[stricter(attempted, deployed)][doubt]
    assert (remedy == "again") == ({attempted, deployed} <= {"read_only", "idempotent"})
    assert (remedy == "reconcile") == (deployed == "reconcile" and attempted != "undeclared")


@given(st.integers(1, 10), seconds, seconds, st.none() | seconds)
def test_backoff_grows_up_to_its_limit_and_never_undercuts_a_wish(failures, initial, longest, wish):
    delay = backoff(failures, initial, longest, wish)
    assert (wish or 0) <= delay <= max(longest, wish or 0)
    assert backoff(failures + 1, initial, longest, wish) >= delay


def test_backoff_doubles():
    assert [backoff(failures, 10, 30, None) for failures in (1, 2, 3)] == [10, 20, 30]


@given(st.text(st.characters()), st.integers(1, 3000))
def test_any_message_becomes_text_that_can_be_stored(message, times):
    assert len(describe(ValueError(message * times)).encode()) <= 6 * MAX_MESSAGE_LENGTH + 3


def test_an_error_does_not_show_secrets(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "key-0123456789")
    monkeypatch.setenv("DOOR_CODE", "open-sesame")
    declare(["DOOR_CODE"])
    error = OSError("GET /?key=key-0123456789&code=open-sesame")
    assert describe(error) == "OSError: GET /?key=[SHOP_API_KEY]&code=[DOOR_CODE]"
