"""What a letter is found by. The index holds only digests of these."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from hashlib import blake2b
from typing import Literal

from keylane.lanes.keys import DotPath
from keylane.lanes.payloads import kafka_key_text
from keylane.messages.dead_letters import Letter
from keylane.messages.events import EVENT_ID_HEADER
from keylane.messages.results import Source
from keylane.operations.dead_letters import Stored, letter_fields

KeyPaths = Mapping[str, list[str]]  # for each agent, those of its concurrency keys
_SHORT_ID = 10

_path = lru_cache(maxsize=1024)(DotPath)


def term(kind: Literal["agent", "run", "source", "name"], text: str) -> int:
    digest = blake2b(text.encode(errors="surrogatepass"), digest_size=8, person=kind.encode())
    return int.from_bytes(digest.digest(), signed=True)


def source_term(source: Source | Letter) -> int:
    return term("source", f"{source.topic} {source.partition} {source.offset}")


def terms_of(stored: Stored, key_paths: KeyPaths) -> list[int]:
    letter = stored.letter
    terms = {term("name", name.strip()) for name in _names(stored, key_paths) if name}
    terms.update(term("agent", agent) for agent in letter.agents)
    terms.add(term("run", stored.envelope.run_id) if stored.envelope else source_term(letter))
    return list(terms)


def _names(stored: Stored, key_paths: KeyPaths) -> Iterator[str | None]:
    letter, envelope = stored.letter, stored.envelope
    yield stored.key_text
    yield envelope.signal.key if envelope and envelope.signal else None
    yield letter.run_id
    yield letter.run_id and letter.run_id[-_SHORT_ID:]
    event_id = envelope.event_id if envelope else dict(stored.headers).get(EVENT_ID_HEADER)
    yield kafka_key_text(event_id)
    paths = ["run_id"]  # of a receipt
    if letter.role == "router":
        paths = [path for agent in letter.agents for path in key_paths.get(agent, ())]
        paths += filter(None, letter_fields(stored.message).get("event-id-path", "").split(","))
    elif letter.outbound_topic and not letter.emitted:  # of a result, which names its lane
        paths.append("key")
    if paths:
        payload = stored.payload() or stored.origin_only()
        for path in paths:
            yield (found := payload.key_at(_path(path)))
            if found and path == "run_id":
                yield found[-_SHORT_ID:]
