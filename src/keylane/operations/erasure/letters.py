"""Which dead letters are a person's. Most are not even JSON, so their text has to do."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from keylane.lanes.keys import decode_exactly, key_text
from keylane.lanes.payloads import kafka_key_text
from keylane.messages.dead_letters import Letter
from keylane.operations.dead_letters import Stored
from keylane.operations.erasure.naming import Naming, Namings
from keylane.operations.letters.topic import stored_letters
from keylane.settings import Settings


class _Result(msgspec.Struct):
    agent_name: str


def letters_of(
    settings: Settings, namings: Namings, spellings: frozenset[str], agents: Mapping[str, str]
) -> dict[str, list[Letter]]:
    """By agent. `agents` has that of each of the person's runs."""
    found = defaultdict(list)
    for stored in stored_letters(settings):
        letter, key = stored.letter, kafka_key_text(stored.key)
        run_id = letter.run_id or (key or "").rpartition("/")[2]  # a receipt's key ends in it
        if agent := agents.get(run_id):
            found[agent].append(letter)
        elif letter.outbound_topic:  # its run may be gone, and then only its key is left
            with suppress(ValueError, RecursionError):
                naming = namings.of(msgspec.json.decode(stored.value, type=_Result).agent_name)
                if key in spellings and not naming.subject:
                    found[naming.agent].append(letter)
        else:
            for naming in dict.fromkeys(map(namings.of, letter.agents)):
                if _is_theirs(stored, key, naming, spellings):
                    found[naming.agent].append(letter)
    return found


def _is_theirs(stored: Stored, key: str | None, naming: Naming, spellings: frozenset[str]) -> bool:
    payload = stored.payload() if naming.known else None
    named = set(naming.people_in(payload.text)) if payload else set()
    if named:
        return not named.isdisjoint(spellings)
    if payload:
        return key in spellings and not naming.subject
    return is_named_in(stored.value, key, naming.paths, spellings)


def is_named_in(value: bytes, key: str | None, paths: list[str], spellings: frozenset[str]) -> bool:
    """For an event that cannot be read. Its field decides, if it can be made out."""
    if "_kafka.key" in paths and key is not None:
        return key in spellings
    text = value.decode(errors="replace")
    if named := {each for path in paths for each in _values_of(path, text)}:
        return not named.isdisjoint(spellings)
    return key in spellings or any(_has_word(text, each) for each in spellings)


def _values_of(path: str, text: str) -> list[str]:
    """Those of the path's last field, after the names of the fields that lead to it."""
    *parents, field = [name for name in path.split(".") if not name.isdigit()] or [path]
    start = 0
    for name in parents:
        if not (parent := re.compile(_label(name)).search(text, start)):
            return []
        start = parent.end()
    pattern = re.compile(
        _label(field) + r"""("(?:[^"\\]|\\.)*"|'[^']*'|[^\s,;&\[\]{}"']+(?=[\s,;&\]}]))"""
    )
    found = pattern.search(text, start) if parents else None
    matches = ([found] if found else []) if parents else pattern.finditer(text)
    return [_as_key(each[1]) for each in matches]


def _label(name: str) -> str:
    return rf"""(?<!\w){re.escape(name)}["']?\s*[:=]\s*"""


def _as_key(written: str) -> str:
    try:
        return key_text(decode_exactly(written.encode()))
    except ValueError:
        return written.strip("'\"")


def _has_word(text: str, word: str) -> bool:
    """42 is not in 142, 42.5 or order-42."""
    return bool(re.search(rf"(?<![\w@])(?<!\w[-.+]){re.escape(word)}(?![\w@]|[-.+]\w)", text))
