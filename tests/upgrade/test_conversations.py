"""The release stored no question, no model with a request's usage, and no call with its step."""

from collections import defaultdict

from upgrade.samples import rows

from keylane.journal.entries import decode_journal
from keylane.journal.record import Record
from keylane.operations.conversation import conversation_of


def test_the_released_runs_show_their_replies_calls_and_tokens():
    journals = defaultdict(list)
    for row in sorted(rows("journal"), key=lambda row: row["n"]):
        journals[row["run_id"]].append(row["body"])
    records = [Record(decode_journal(bodies)) for bodies in journals.values()]
    shown = [(record, conversation_of(record, ())) for record in records]
    by_call = {it[1].arguments["what"]: (record, it) for record, it in shown if len(it) > 1}

    record, (asked, call, answer) = by_call["wish 1"]
    assert (asked.usage.model, asked.usage.input_tokens) == ("scripted/model", 10)
    assert (call.status, call.content) == ("completed", {"id": "chat-1", "wrote": "wish 1"})
    assert answer.content == "Done: wish 1."
    assert (record.usage.total_tokens, record.usage.cost) == (24, None)
    assert record.usage.by_model["unknown"].requests == 2
    assert by_call["wish 2"][1][-1].role == "summary"
    assert by_call["refund"][1][-1].status == "open"
