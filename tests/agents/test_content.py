"""What a model is asked, from a payload or from what middleware returns."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keylane.agents.content import content_of, question_of
from keylane.errors import StepFailed
from keylane.journal.conversation.headers import HiddenHeaders
from keylane.messages.conversations import File

FORMS = [
    lambda data: base64.b64encode(data).decode(),
    lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
    lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"),
    lambda data: f"data:image/png;base64,{base64.b64encode(data).decode()}",
]


def asked(payload):
    return question_of(content_of(json.dumps(payload).encode()), HiddenHeaders())


def test_where_an_event_was_read_is_left_out_and_its_numbers_keep_their_spelling():
    payload = b'{"total":1.10,"id":12345678901234567890123,"_kafka":{"key":"+4915112345678"}}'
    assert (
        question_of(content_of(payload), HiddenHeaders()).text
        == '{"total":1.10,"id":12345678901234567890123}'
    )


@given(st.binary(min_size=1, max_size=200), st.sampled_from(FORMS))
def test_base64_is_read_as_other_programs_write_it(data, form):
    question = asked({"files": [{"data": form(data), "mime_type": "Image/PNG; q=1"}]})
    assert question.files == (File("image/png", base64.b64encode(data).decode()),)
    assert "data" not in json.loads(question.text)["files"][0]


@pytest.mark.parametrize(
    "files",
    [
        "a.png",
        ["/etc/passwd", None],
        [{"path": "/etc/passwd", "mime_type": "text/plain"}],
        [{"data": "hello world", "mime_type": "text/plain"}],
        [{"data": "é", "mime_type": "text/plain"}],
        [{"data": "", "mime_type": "text/plain"}],
        [{"data": "aGk="}],
        [{"data": "aGk=", "mime_type": "png"}],
    ],
)
def test_anything_else_under_files_stays_text(files):
    question = asked({"files": files})
    assert (json.loads(question.text), question.files) == ({"files": files}, ())


def test_middleware_gives_files_as_parts_or_as_a_list():
    file = {"data": "aGk=", "mime_type": "text/plain"}
    for parts in ([file], [{"files": [file]}]):
        assert question_of({"parts": parts}, HiddenHeaders()).files == (File("text/plain", "aGk="),)
    with pytest.raises(StepFailed, match="needs Base64 `data` and `mime_type`"):
        question_of(
            {"parts": [{"text": "look"}, {"url": "http://127.0.0.1/a.png"}]}, HiddenHeaders()
        )
