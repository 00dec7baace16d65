"""From bytes that anyone may have written to a receipt that is safe to fold."""

import hashlib
from datetime import UTC, datetime

import msgspec

from keylane.messages.receipts import MAX_RECEIPT_BYTES, Receipt, Status, Wait

EARLIEST = datetime(2000, 1, 1, tzinfo=UTC)
LATEST = datetime(9000, 1, 1, tzinfo=UTC)
MAX_TEXT = 256
# Text past MAX_TEXT does not fit in a smaller receipt, beside the fields that every one has.
_ROOM_FOR_LONG_TEXT = MAX_TEXT + 64

_decode = msgspec.json.Decoder(Receipt).decode


class BadReceipt(ValueError):
    """These bytes are no receipt. The text says why."""


def read_receipt(data: bytes | None) -> Receipt:
    """The receipt, with its times in UTC and its long texts shortened."""
    if not data:
        raise BadReceipt("the receipt is empty")
    size = len(data)
    if size > MAX_RECEIPT_BYTES:
        raise BadReceipt(f"the receipt has {size} bytes; the limit is {MAX_RECEIPT_BYTES}")
    try:
        receipt: Receipt = _decode(data)
    except msgspec.ValidationError as error:
        raise BadReceipt(f"not a receipt: {_abridged(str(error))}") from None
    except (ValueError, RecursionError) as error:
        raise BadReceipt(f"not JSON: {error}") from None
    if size > _ROOM_FOR_LONG_TEXT or not _is_plain(receipt.at):
        return _tidied(receipt)
    if isinstance(receipt, (Status, Wait)) and receipt.deadline and not _is_plain(receipt.deadline):
        return _tidied(receipt)
    return _tidied(receipt) if isinstance(receipt, Status) and receipt.restarted_at else receipt


def _is_plain(moment: datetime) -> bool:
    return moment.tzinfo is UTC and EARLIEST <= moment < LATEST


def _tidied(receipt: Receipt) -> Receipt:
    changes: dict[str, object] = {}
    for name, value in msgspec.structs.asdict(receipt).items():
        if isinstance(value, datetime):
            if not EARLIEST <= value < LATEST:
                raise BadReceipt(f"`{name}` is out of range: {value.isoformat()}")
            changes[name] = value.astimezone(UTC)
        elif isinstance(value, tuple):
            changes[name] = tuple(map(_shortened, value))
        elif isinstance(value, str) and not name.endswith(("workflow_id", "run_id")):
            changes[name] = _shortened(value)
    return msgspec.structs.replace(receipt, **changes)


def _shortened(text: str) -> str:
    """Ends in a digest, so that texts which differ stay different."""
    if len(text) <= MAX_TEXT:
        return text
    return f"{text[: MAX_TEXT - 17]}…{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"


def _abridged(message: str) -> str:
    """Keeps the end, which names the field."""
    return message if len(message) <= 200 else f"{message[:100]}…{message[-99:]}"
