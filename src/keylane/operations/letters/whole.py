"""One dead letter, with all its bytes and headers."""

from base64 import b64encode

from confluent_kafka.admin import AdminClient
from msgspec import structs

from keylane.clock import to_datetime
from keylane.lanes.headers import is_credential, is_ours
from keylane.messages.dead_letters import Content, Header, WholeLetter
from keylane.operations.dead_letters import Stored, letter_fields, read_letter
from keylane.operations.letters import index, topic
from keylane.operations.letters.expiry import read_expiry
from keylane.operations.letters.marks import Mark, no_such_letter, parse_id, place_of
from keylane.operations.letters.outcomes import outcomes_of
from keylane.operations.letters.shelves import named, open_shelf
from keylane.scrubbing import HIDDEN
from keylane.settings import Settings
from keylane.store.database import Database
from keylane.streams import clients


def fetch(
    settings: Settings,
    db: Database | None,
    letter_id: str,
    *,
    kept_up: bool = False,
    admin: AdminClient | None = None,
) -> tuple[Stored, Mark | None]:
    """`kept_up`: this process keeps the index up to date, so a letter that it has is believed."""
    place = parse_id(letter_id)
    if not (db and kept_up and place and (found := index.get_letter(db, *place))):
        with open_shelf(settings, db, final=True) as shelf:
            found = named(shelf, letter_id)
    letter, mark = found
    for message in topic.records_around(settings, [place_of(letter)[:2]], admin):
        if (stored := read_letter(settings, message)).letter.at == letter.at:
            return stored._replace(letter=letter), mark
    raise no_such_letter(letter_id)


def show_letter(
    settings: Settings, db: Database | None, letter_id: str, *, kept_up: bool = False
) -> WholeLetter:
    admin = clients.admin(settings)
    stored, mark = fetch(settings, db, letter_id, kept_up=kept_up, admin=admin)
    letter, outcomes = stored.letter, []
    if mark and letter.replayed:
        with clients.reaching(settings):
            [outcomes] = outcomes_of(settings, db, [(letter, mark)])
    return WholeLetter(
        **structs.asdict(letter),
        whole_key=None if stored.key is None else _content(stored.key),
        value=_content(stored.value),
        headers=[_header(name, value) for name, value in stored.headers],
        truncated="truncated" in letter_fields(stored.message),
        expires_at=read_expiry(settings, admin).earliest(letter.at),
        settled_at=to_datetime(mark.at) if mark and mark.at else None,
        settled_by=mark.by if mark else None,
        outcomes=outcomes,
    )


def _header(name: str, value: bytes | None) -> Header:
    if value is None:
        return Header(name, None)
    is_secret = is_credential(name, value) and not is_ours(name)
    return Header(name, _content(HIDDEN.encode() if is_secret else value))


def _content(data: bytes) -> Content:
    try:
        return Content("utf-8", data.decode())
    except UnicodeDecodeError:
        return Content("base64", b64encode(data).decode())
