"""Whatever a session holds, every API accepts what is sent of it."""

import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.apis import APIS
from support.provider import says

from keylane.messages.conversations import File, Message, ToolSchema, ToolUse

LOOK = ToolSchema("look", "Look.", {"type": "object", "properties": {}})
QUESTION = Message("user", "Where?")

texts = st.sampled_from(["", " \n", "Words."])
ids = st.sampled_from(["", "call_0", "functions.post:0", "a|b", "é", "x" * 70, "abcDEF123"])


@st.composite
def exchanges(draw):
    kind = draw(st.sampled_from(["user", "assistant", "summary", "calls", "calls"]))
    if kind != "calls":
        return [Message(kind, draw(texts))]
    calls = [ToolUse(id, "post", "{}") for id in draw(st.lists(ids, min_size=1, max_size=3))]
    results = [Message("tool", draw(texts), call_id=call.id, tool="post") for call in calls]
    return [Message("assistant", draw(texts), tuple(calls)), *results]


@pytest.mark.parametrize("api", APIS)
@settings(max_examples=12)
@given(st.lists(exchanges(), min_size=3, max_size=8), st.sampled_from([[], [LOOK]]))
def test_any_history_is_accepted_and_grows_only_at_its_end(ask, api, history, tools):
    messages = [*(message for exchange in history for message in exchange), QUESTION]
    sent = []
    for each in (messages, [*messages, *history[0], QUESTION]):
        reply = ask(api, APIS[api].replies("Here."), *each, tools=tools)
        assert reply.fault is None
        sent.append(APIS[api].read(ask.sent.body))
    assert sent[1][: len(sent[0])] == sent[0]


def answered(message):
    return [message, *(Message("tool", "ok", call_id=c.id, tool=c.name) for c in message.calls)]


@pytest.mark.parametrize("api", APIS)
def test_ids_that_are_missing_or_repeated_are_stored_unique(ask, api):
    null = "" if api == "bedrock" else None  # its API requires the field
    wanted = [(id, "look", {"n": n}) for n, id in enumerate(["c", "c", "c_1", "", null, null])]
    messages = [QUESTION]
    for _ in range(2):
        reply = ask(api, APIS[api].replies("", *wanted), *messages, tools=[LOOK])
        assert [json.loads(c.arguments)["n"] for c in reply.message.calls] == [*range(6)], reply
        messages += answered(reply.message)
    stored = [call.id for message in messages for call in message.calls]
    assert all(stored) and len(set(stored)) == 12
    assert ask(api, APIS[api].replies("Here."), *messages).fault is None


@pytest.mark.parametrize("api", [api for api in APIS if api != "box"])
def test_a_reply_that_is_kept_whole_is_accepted_by_any_other_model_even_twice(ask, api):
    thinks = APIS["box"].replies("<think>Hm.</think>\n", ("functions.look:0", "look", {}))
    first = ask("box", thinks, tools=[LOOK]).message
    assert first.native
    reply = ask(api, APIS[api].replies("Here."), QUESTION, *answered(first), *answered(first))
    assert reply.fault is None


@pytest.mark.parametrize("api", APIS)
def test_a_call_to_a_tool_that_the_model_made_up_does_not_spoil_the_history(ask, api):
    call = Message("assistant", calls=(ToolUse("call_1", "made.up " + "x" * 70, "{}"),))
    assert ask(api, APIS[api].replies("Here."), QUESTION, *answered(call)).fault is None
    sent = json.dumps(ask.sent.body)
    assert ("made.up" in sent, f'"made_up_{"x" * 56}"' in sent) == (False, True)


def test_a_model_gets_its_own_ids_back_as_it_wrote_them(ask):
    first = ask("box", APIS["box"].replies("", ("functions.look:0", "look", {}))).message
    ask("box", says("Here."), QUESTION, *answered(first))
    assert ask.sent.messages[-1]["tool_call_id"] == "functions.look:0"


@pytest.mark.parametrize(("written", "stored"), [(None, "{}"), ({"at": 1}, '{"at": 1}')])
def test_arguments_that_are_not_text_are_read(ask, written, stored):
    call = {"id": 7, "function": {"name": "look", "arguments": written}}
    reply = ask("box", says(None, finish="tool_calls", tool_calls=[call]))
    assert reply.message.calls == (ToolUse("7", "look", stored),)


def file(mime_type, data, name=None):
    return File(mime_type, base64.b64encode(data).decode(), name)


def with_files(*files):
    return Message("user", "Look.", files=files)


PICTURE = file("image/png", b"a png file..", "bike.png")
INVOICE = file("application/pdf", b"a pdf file..")
# How each API marks an image, and a document.
FORMS = {
    "box": ('"url": "data:image/png;base64,', '"file_data": "data:application/pdf;base64,'),
    "openrouter": ('"url": "data:image/png;base64,', '"file_data": "data:application/pdf;base64,'),
    "azure": ('"type": "input_image"', '"type": "input_file"'),
    "anthropic": ('"type": "image"', '"type": "document"'),
    "google": ('"image/png"', '"application/pdf"'),
    "bedrock": ('"image": {"format": "png"', '"format": "pdf"'),
}


@pytest.mark.parametrize("api", FORMS)
def test_images_and_documents_reach_the_model(ask, api):
    assert ask(api, APIS[api].replies("A bike."), with_files(PICTURE, INVOICE)).fault is None
    sent = json.dumps(ask.sent.body)
    for expected in (*FORMS[api], PICTURE.data, INVOICE.data, "bike.png"):
        assert expected in sent


@pytest.mark.parametrize("api", APIS)
def test_text_files_are_text_and_a_file_with_no_data_is_only_named(ask, api):
    files = [file("text/csv", "größe;7".encode(each)) for each in ("utf-8-sig", "utf-16", "cp1252")]
    files += [file("application/json", b'{"a": 1}'), File("image/png", "", "http://x/a.png")]
    assert ask(api, APIS[api].replies("Seven."), with_files(*files)).fault is None
    [(_, [text], _, _)] = APIS[api].read(ask.sent.body)
    assert (text.count("\ngröße;7\n"), '{"a": 1}' in text) == (3, True)
    assert text.endswith('not included here: file "http://x/a.png" (image/png)]')


@pytest.mark.parametrize(
    ("api", "mime_type"),
    [
        *((api, "application/zip") for api in APIS),
        ("anthropic", "image/tiff"),
        ("anthropic", "application/msword"),
        ("deepseek", "application/pdf"),
    ],
)
def test_a_file_that_the_api_cannot_take_fails_its_own_turn_and_no_later_one(ask, api, mime_type):
    message = with_files(file(mime_type, b"bytes", "a"))
    fault = ask(api, APIS[api].replies("Seen."), message).fault
    assert (fault.kind, fault.error) == ("permanent", f'it cannot take the file "a" ({mime_type})')
    assert not ask.script.requests
    assert ask(api, APIS[api].replies("Here."), message, QUESTION).fault is None
    assert "not included here" in json.dumps(ask.sent.body)
