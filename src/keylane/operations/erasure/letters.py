"""Which dead letters are a person's. Most are not even JSON, so their text has to do."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from keylane.messages.dead_letters import Letter
from keylane.operations.dead_letters import Stored
from keylane.operations.erasure.framed import Framed, is_in_framed
from keylane.operations.erasure.naming import Naming, Namings, decimals_in
from keylane.operations.erasure.signals import suspect_sent
from keylane.operations.letters.salvage import fields_in, text_of
from keylane.operations.letters.topic import stored_letters
from keylane.project.annotations import ORIGIN
from keylane.settings import Settings


class _Result(msgspec.Struct):
    agent_name: str


def letters_of(
    settings: Settings,
    framed: Framed,
    namings: Namings,
    spellings: frozenset[str],
    agents: Mapping[str, str],
) -> dict[str, list[Letter]]:
    """By agent. `agents` has that of each of the person's runs."""
    found = defaultdict(list)
    for stored in stored_letters(settings):
        letter, key = stored.letter, stored.key_text
        run_id = letter.run_id or (key or "").rpartition("/")[2]  # a receipt's key ends in it
        if agent := agents.get(run_id):
            found[agent].append(letter)
        elif stored.envelope and stored.envelope.signal:
            naming = namings.of(stored.envelope.agent)
            with suppress(ValueError, RecursionError):
                each = suspect_sent(naming, spellings, stored.envelope, stored.value)
                if each and each.named:
                    found[naming.agent].append(letter)
        elif letter.emitted:  # its run is gone, or is another's
            naming = namings.of("".join(letter.agents))
            if key in spellings or _is_theirs(stored, key, naming, spellings):
                found[naming.agent].append(letter)
        elif letter.outbound_topic:  # its run may be gone, and then only its key is left
            with suppress(ValueError, RecursionError):
                naming = namings.of(msgspec.json.decode(stored.value, type=_Result).agent_name)
                if key in spellings and not naming.subject:
                    found[naming.agent].append(letter)
        else:
            views = [decoded] if letter.agents and (decoded := framed.decoded(stored)) else []
            # Without a `key_format`, its lane went by the key's bytes.
            views += [stored] if key in spellings or not views else []
            for naming in dict.fromkeys(map(namings.of, letter.agents)):
                if any(_is_theirs(each, each.key_text, naming, spellings) for each in views):
                    found[naming.agent].append(letter)
    return found


def _is_theirs(stored: Stored, key: str | None, naming: Naming, spellings: frozenset[str]) -> bool:
    payload = stored.payload() if naming.known else None
    is_decimal = decimals_in(stored.headers)
    named = set(naming.people_in(payload.text, is_decimal)) if payload else set()
    if named:
        return not named.isdisjoint(spellings)
    if payload:
        return key in spellings and not naming.subject
    named = set(naming.people_in(stored.origin_only().text, is_decimal))
    if not named.isdisjoint(spellings):
        return True
    if named and all(path.startswith(f"{ORIGIN}.") for path in naming.paths):
        return False
    in_text = is_named_in(stored.readable, key, naming.paths, spellings)
    return in_text or is_in_framed(stored, spellings)


def is_named_in(value: bytes, key: str | None, paths: list[str], spellings: frozenset[str]) -> bool:
    """For an event that cannot be read. Its field decides, if it can be made out."""
    if "_kafka.key" in paths and key is not None:
        return key in spellings
    text = text_of(value)
    wanted = {tuple(name for name in path.split(".") if not name.isdigit()) for path in paths}
    # `customer=7` names the customer too, where the path is `customer.id`.
    wanted |= {path[:-1] for path in wanted}
    of_other_fields = 0
    naming = []
    for field in fields_in(text):
        if field.path in wanted:
            naming.append(field)
        else:
            of_other_fields += field.text.isdigit() and field.text in spellings
    if any(field.text in spellings for field in naming if not field.cut):
        return True
    starts = tuple(field.text for field in naming if field.cut)
    if naming and not any(each.startswith(starts) for each in spellings):
        return False
    return key in spellings or sum(_count_word(text, each) for each in spellings) > of_other_fields


def _count_word(text: str, word: str) -> int:
    """42 is not in 142, 42.5, 12:42 or order-42."""
    before, after = r"(?<![\w@])(?<!\w[-.+])(?<!\d[:/])", r"(?![\w@]|[-.+]\w|[:/]\d)"
    return len(re.findall(before + re.escape(word) + after, text))
