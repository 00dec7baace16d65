"""Sending, dead letters and replay, with Kafka alone."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.system import System
from support.waiting import wait_until

from keylane.errors import Conflict, NotFound, UsageError
from keylane.jsonlines import read_lines, read_values
from keylane.operations.events import Sender
from keylane.operations.letters.settling import Choice, replay
from keylane.operations.letters.topic import stored_letters
from keylane.streams.clients import read_to_end

PROJECT = {
    "agents/echo.yaml": "{name: echo, description: Echoes., type: tool, tool_name: echo.echo}",
    "tools/echo.py": "def echo(payload: dict):\n    return payload\n",
}


@pytest.fixture
def system(services, tmp_path):
    with System(services, tmp_path, env={"KEYLANE_DATABASE_URL": None}) as system:
        yield system


def sent(settings):
    return [message.value() for message in read_to_end(settings, settings.topic("events"))]


def test_lines_keep_their_numbers(tmp_path):
    path = tmp_path / "events.jsonl"
    path.write_bytes('\ufeff{"a": "é\u2028"}\r\n\r\n \t\n\ufeff2\r3'.encode())
    assert list(read_lines(path)) == [(1, '{"a": "é\u2028"}'.encode()), (4, b"2"), (5, b"3")]


TEXTS = st.text('[]{},"\\ é\n\u2028', max_size=5)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(VALUES, max_size=4), st.sampled_from([None, 0, 2, "\t"]), st.booleans())
def test_an_array_and_a_series_give_the_same_events(tmp_path_factory, values, indent, windows):
    path = tmp_path_factory.getbasetemp() / "events.json"

    def read(*written):
        text = "\n".join(json.dumps(it, indent=indent, ensure_ascii=False) for it in written)
        path.write_text("\ufeff" * windows + text, "utf-8", newline="\r\n" if windows else "\n")
        return [json.loads(text) for _, text in read_values(path, 10_000)]

    assert read(values) == values
    events = [{"event": value} for value in values]
    assert read(*events) == events


@pytest.mark.parametrize(
    ("content", "events"),
    [
        ('{\n  "price": 1.10\n}\n', [b'{ "price": 1.10 }']),
        ('[{"a": 1}, {"a": NaN}]', [b'{"a": 1}', b'{"a": NaN}']),
        ("[1, 2]\n[3]\n", [b"[1, 2]", b"[3]"]),
        ("[[1, 2]]\n", [b"[1, 2]"]),
        ("[\n1\n]\n[\n2\n,3]", [b"1", b"2", b"3"]),
    ],
)
def test_a_file_holds_pretty_values_or_an_array(tmp_path, content, events):
    (tmp_path / "events.json").write_text(content)
    found = read_values(tmp_path / "events.json", 100)
    assert [text.replace(b"\n", b" ") for _, text in found] == events


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"1\n" * 3000 + b'\n{"a": }\n', "line 3002: the event is not JSON"),
        (b'1\n"caf\xe9"\n', "line 2: not UTF-8"),
        ("{}\n".encode("utf-16"), "line 1: not UTF-8"),
        ("{}\n".encode("utf-16-le"), "line 1: not UTF-8"),
        (b'1\n"' + b"x" * 2**21 + b'"', "line 2: the event has 2,097,154 bytes"),
        (b'[\n {"a": 1},\n {\n "a": }\n]', "line 3: the event is not JSON"),
        (b'[\n {"a": 1},\n]', "line 3: the event is empty"),
        (b'[\n {"a": 1}\n {"a": 2}\n]', "line 2: the event is not JSON: trailing"),
        (b'[\n {"a": 1},\n {"a": 2}\n', "line 3: the array is not closed"),
        (b"[1] [2]", "line 1: text follows the array"),
        (b'{"a": "b\nc"}', "line 1: the event is not JSON"),
        (b'{"a": 1\n' + b'{"a": 2}\n' * 200_000, "line 1: the event has 1,0"),
        (None, "cannot read .*events.jsonl: No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_and_nothing_is_sent(sender, tmp_path, content, cause):
    if content:
        (tmp_path / "events.jsonl").write_bytes(content)
    sender, settings = sender
    with pytest.raises(UsageError, match=cause):
        list(sender.send_file("echo", tmp_path / "events.jsonl"))
    assert sent(settings) == []


@pytest.fixture(scope="module")
def sender(services, tmp_path_factory):
    with System(services, tmp_path_factory.mktemp("sender")) as system:
        yield Sender(system.settings), system.settings


def test_send_reads_standard_input_in_order_and_checks_its_arguments(system):
    system.write(PROJECT)
    lines = [json.dumps({"n": n, "fill": "x" * 1000}) for n in range(1500)]
    done = system.cli("send", "echo", "--file", "-", input="\n".join(lines))
    assert (done.returncode, len(set(done.stdout.split()))) == (0, 1500)

    for arguments, cause in [
        (("echo", "{'a': 1}"), "not JSON"),
        (("eco", "{}"), "Did you mean 'echo'?"),
        (("echo", "--file", "-", "--event-id", "a"), "names one event"),
        (("echo", "{}", "--wait"), "KEYLANE_DATABASE_URL is not set"),
    ]:
        refused = system.cli("send", *arguments, input="1\n2\n")
        assert (refused.returncode, cause in refused.stderr) == (2, True), refused.stderr
    assert sent(system.settings) == [line.encode() for line in lines]

    done = system.cli("send", "echo", "--file", "-", input='[\n  {\n    "a": 1.10\n  },\n  2\n]')
    assert len(done.stdout.split()) == 2
    assert sent(system.settings)[1500:] == [b'{ "a": 1.10 }', b"2"]


def list_letters(settings, include_replayed=False):
    letters = [each.letter for each in stored_letters(settings)]
    return [each for each in letters if include_replayed or not each.replayed]


def replay_letters(settings, letter_ids):
    with replay(settings, None, Choice(letter_ids), "me"):
        pass


def test_a_letter_is_replayed_once_and_keeps_its_origin(system):
    settings, topic = system.settings, system.topic("source")
    connector = f"{{type: kafka, mode: inbound, config: {{topic: {topic}}}, agents: [echo]}}"
    system.write(PROJECT | {"connectors/source.yaml": connector})
    system.start("router", "health")
    system.produce(topic, [b"\x1b[31m[bold]"], key="k", partition=1)
    system.produce("health", [b"{}"])
    Sender(settings).send("absent", b"{}")

    def open_letters(count):
        def found():
            letters = {each.topic: each for each in list_letters(settings)}
            return len(letters) == count and letters

        return wait_until(found, f"{count} letters")

    first = open_letters(3)
    event, receipt = first[topic], first[settings.topic("health")]
    assert (event.partition, event.offset, event.key, event.agents) == (1, 0, "k", ["echo"])
    assert "no agent named 'absent'" in first[settings.topic("events")].reason
    assert event.letter_id in system.cli("dead-letters", "list", "--agent", "echo").stdout

    with pytest.raises(NotFound):
        replay_letters(settings, [event.letter_id, "9-9"])
    assert len(system.json("dead-letters", "replay", event.letter_id, receipt.letter_id)) == 2
    with pytest.raises(Conflict, match="already been replayed"):
        replay_letters(settings, [event.letter_id])

    again = open_letters(3)[topic]
    assert again.letter_id != event.letter_id
    assert (again.partition, again.offset, again.key, again.preview) == (1, 0, "k", event.preview)
    assert [message.value() for message in system.messages("health", 2)] == [b"{}"] * 2
    replayed = [each.replayed for each in list_letters(settings, include_replayed=True)]
    assert sorted(replayed) == [False] * 3 + [True] * 2
